"""The settings of a config dataclass, by the dotted names that flags give them."""

import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any

from paceline.config.fields.properties import Properties, Retired


@dataclasses.dataclass(frozen=True)
class Setting(Properties):
    owner: type
    field: dataclasses.Field[Any]
    annotation: Any

    @property
    def default(self) -> Any:
        field = self.field
        return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()

    def under(self, outer: Mapping[str, Any]) -> "Setting":
        """With the properties that its section gives it."""
        return dataclasses.replace(self, **{**outer, "rules": (*outer.get("rules", ()), *self.rules)})


def hidden(default: Any) -> Any:
    """A field that is neither a flag nor saved, but which `dataclasses.replace` keeps."""
    return dataclasses.field(default=default, repr=False, compare=False, metadata={"hidden": True})


def is_setting(field: dataclasses.Field[Any]) -> bool:
    return field.init and not field.metadata.get("hidden")


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union; any other type alone."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


@functools.cache
def own_settings(cls: type) -> dict[str, Setting]:
    annotations = typing.get_type_hints(cls)
    for base in cls.__mro__:
        # A script's classes are copied to the ranks without its globals, which annotations in text would need.
        if base.__module__ == "__main__":
            base.__annotations__ = {name: annotations[name] for name in base.__annotations__}
    fields = filter(is_setting, dataclasses.fields(cls))
    return {f.name: Setting(cls, f, annotations[f.name], **declared(cls)[f.name]) for f in fields}


@functools.cache
def declared(cls: type) -> dict[str, dict[str, Any]]:
    """For each field, the properties that `cls` or one of its bases has given it."""
    found: dict[str, dict[str, Any]] = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        for field in dataclasses.fields(base):
            found.setdefault(field.name, {}).update(field.metadata.get("flag", {}))
    return found


def settings(cls: type, prefix: str = "") -> dict[str, Setting]:
    """Every setting of `cls` and of the sections inside it, in order."""
    found: dict[str, Setting] = {}
    for name, setting in own_settings(cls).items():
        if section := _section(setting):
            inner = settings(section, f"{prefix}{name}.")
            found |= {key: each.under(declared(cls)[name]) for key, each in inner.items()}
        else:
            found[prefix + name] = setting
    return found


def retired(cls: type, prefix: str = "") -> dict[str, Retired]:
    """The settings that `cls` and the sections inside it once had."""
    found = {prefix + name: each for name in dir(cls) if isinstance(each := getattr(cls, name), Retired)}
    for name, setting in own_settings(cls).items():
        if section := _section(setting):
            found |= retired(section, f"{prefix}{name}.")
    return found


def _section(setting: Setting) -> type | None:
    kind = alternatives(setting.annotation)[0]
    return kind if isinstance(kind, type) and dataclasses.is_dataclass(kind) else None


def suggest(name: str, known: Collection[str], *, loose: bool = True) -> list[str]:
    """What `name` may have meant: a very near spelling or, if `loose`, the same word in another section."""
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.6)
    if nearest and difflib.SequenceMatcher(None, name, nearest[0]).ratio() >= 0.88:
        return nearest
    if not loose:
        return []
    word = name.rpartition(".")[2]
    moved = [other for other in known if other.rpartition(".")[2] == word or other == f"{name}.type"]
    # A long section's name makes any two of its flags look alike.
    alike = [other for other in nearest if difflib.get_close_matches(word, [other.rpartition(".")[2]])]
    return moved[:3] or alike
