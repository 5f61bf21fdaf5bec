"""The base of the config dataclasses, which checks what Python code puts in them as `serialization` checks flags."""

import numbers
import os
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, cast, get_origin

from paceline.config.fields.schema import alternatives, declared, own_settings, retired, settings, suggest
from paceline.errors import UserError

_ARGUMENTS = {
    "policy": " A model is an argument of its own: paceline.train(config, policy=model).",
    "dataset": " A Dataset is an argument of its own: paceline.train(config, dataset=data).",
}


class Section:
    _flag_prefix: ClassVar[str] = ""

    def __init_subclass__(cls, prefix: str | None = None) -> None:
        """`prefix` starts the names of the class's flags. A class that gives one has its assignments checked.

        Others don't: a user's may keep attributes of its own, and LeRobot's defaults don't all fit their types.
        """
        if prefix is not None:
            cls._flag_prefix = prefix

    def __post_init__(self) -> None:
        for name, properties in declared(cast(type, type(self))).items():
            if "min" in properties:
                at_least(properties["min"], self, self._flag_prefix, name)
            if "choices" in properties:
                one_of(properties["choices"], self, self._flag_prefix, name)

    if not TYPE_CHECKING:  # a type checker would take this as leave to assign anything

        def __setattr__(self, name: str, value: Any) -> None:
            is_checked = "_flag_prefix" in vars(type(self))
            super().__setattr__(name, _fitted(type(self), name, value) if is_checked else value)


def at_least(minimum: float, section: object, prefix: str, name: str) -> None:
    """Refuse a field that is set and lies below `minimum`, or is NaN."""
    value = getattr(section, name)
    if value is not None and not isinstance(value, StrEnum) and not value >= minimum:
        raise UserError(f"--{prefix}{name}={value} is out of range. Use {minimum} or more.")


def one_of(choices: Collection[object], section: object, prefix: str, name: str) -> None:
    """Refuse a field that is set to none of `choices`."""
    value = getattr(section, name)
    if value is not None and value not in choices:
        raise UserError(f"--{prefix}{name}={value} is unknown. Use one of: {', '.join(map(str, choices))}.")


def check_sections(config: Any) -> None:
    """Repeat the checks of each section in `config`, whose fields may have been assigned since."""
    for name, section in vars(config).items():
        # The policy's are repeated when it is given the data's features.
        if isinstance(section, Section) and name != "policy":
            section.__post_init__()
            check_sections(section)


def _fitted(cls: type, name: str, value: Any) -> Any:
    if (setting := own_settings(cls).get(name)) is None:
        if name == "type":
            raise UserError(
                f"{cls.__name__}.type can't be assigned. Its class decides: use another config class."
            )
        if hasattr(cls, name) and name not in retired(cls):  # such as a hidden field
            return value
        hint = "".join(f" Did you mean {other}?" for other in suggest(name, settings(cls))[:1])
        raise UserError(f"{cls.__name__} has no setting {name}.{hint}")
    kinds = [get_origin(option) or option for option in alternatives(setting.annotation)]
    if any(not isinstance(kind, type) or kind is Any or isinstance(value, kind) for kind in kinds):
        return value
    if (converted := _converted(kinds, value)) is not None:
        return converted
    wanted = " or ".join(kind.__name__ for kind in kinds if kind is not type(None))
    found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
    hint = _ARGUMENTS.get(name, "") if not isinstance(value, str | dict | type) else ""
    raise UserError(f"{cls.__name__}.{name} takes {wanted}, not {found}.{hint}")


def _converted(kinds: list[type], value: Any) -> Any:
    """What plainly stands for one of `kinds`, such as 1e5 for an int, or None."""
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars
        value = value.tolist()
    if isinstance(value, numbers.Real):
        if bool in kinds and value in (0, 1):
            return bool(value)
        if float in kinds:
            return value if isinstance(value, int) else float(value)
        if int in kinds and float(value).is_integer():
            return int(float(value))
    for kind in kinds:
        if issubclass(kind, StrEnum) and value in list(kind):
            return kind(value)
    if str in kinds and (isinstance(value, os.PathLike) or type(value).__name__ == "device"):
        return str(value)
    for kind in {list, tuple}.intersection(kinds):
        if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
            return kind(value)
    return dict(value) if dict in kinds and isinstance(value, Mapping) else None
