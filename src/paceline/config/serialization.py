"""Config dataclasses to plain data and back, with errors that name the flag."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal, TypeVar, get_args, get_origin

from paceline.config.fields.properties import Retired
from paceline.config.fields.schema import alternatives, is_setting, own_settings, suggest
from paceline.config.policy import PolicyConfig
from paceline.config.registry import config_class
from paceline.config.text import Text, is_null, load_yaml
from paceline.errors import UserError

T = TypeVar("T")

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_NUMBER = re.compile(r"(?!.{400})[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")  # longer ones overflow
_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class _Mismatch(Exception):
    """The value is not of this type, though it may be of another in the same union."""


def encode(config: Any) -> Any:
    """`config` as JSON's types. A policy's settings carry its `type`."""
    if dataclasses.is_dataclass(config):
        tag = {"type": config.type} if isinstance(config, PolicyConfig) else {}
        fields = filter(is_setting, dataclasses.fields(config))
        return tag | {f.name: encode(getattr(config, f.name)) for f in fields}
    if isinstance(config, Enum):
        return config.value
    if isinstance(config, Mapping):
        return {encode(key): encode(value) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return [encode(item) for item in config]
    return str(config) if isinstance(config, PurePath) else config


def decode(cls: type[T], data: Any, name: str = "") -> T:
    """Build `cls` from plain data or `Text`. `name` is the flag that holds the data, for errors."""
    options = alternatives(cls)
    if type(None) in options and is_null(data):
        return None  # type: ignore[return-value]
    # Any bare word can be read as text, so its other readings come first. A quoted one is text first.
    options = tuple(option for option in options if option is not type(None))
    options = tuple(sorted(options, key=lambda option: (option is str) == isinstance(data, Text)))
    for option in options:
        try:
            return _decode_as(option, data, name)
        except _Mismatch:
            continue
    shown = data if isinstance(data, Text) else json.dumps(data, default=str, ensure_ascii=False)
    shown = shown if len(shown) < 500 else f"{shown[:80]}…"
    expected = " or ".join(map(_describe, options))
    raise UserError(f"--{name}={shown} is not valid. Give {expected}." if name else f"Expected {expected}.")


def _decode_as(annotation: Any, data: Any, name: str) -> Any:
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Any, object):
        return _guess(data)
    if kind in _SCALARS:
        return _scalar(kind, data)
    if choices := _choices(annotation):
        if str(data) not in choices:
            raise _Mismatch
        return choices[str(data)]
    if issubclass(kind, PurePath):
        return kind(_scalar(str, data))
    if isinstance(data, Text) and data.lstrip().startswith(("[", "{", "(")):
        source = re.sub(r"^\s*\((.*)\)\s*$", r"[\1]", data)  # Python's tuples are typed as often as lists
        data = load_yaml(source, f"--{name}={data}")
    if dataclasses.is_dataclass(kind) and isinstance(data, Mapping):
        return _section(kind, data, name)
    if kind in (dict, Mapping) and isinstance(data, Mapping):
        keys, values = arguments or (Any, Any)
        return {decode(keys, key, name): decode(values, item, f"{name}.{key}") for key, item in data.items()}
    if kind in (list, tuple, Sequence) and isinstance(data, list | tuple):
        fixed = kind is tuple and arguments and arguments[-1] is not Ellipsis
        item_types = arguments if fixed else (arguments or (Any,))[:1] * len(data)
        if len(item_types) == len(data):
            items = [decode(item_types[i], item, f"{name}[{i}]") for i, item in enumerate(data)]
            return tuple(items) if kind is tuple else items
    raise _Mismatch


def _section(cls: Any, data: Mapping[str, Any], name: str) -> Any:
    if issubclass(cls, PolicyConfig):
        name, data = name or "policy", dict(data)
        cls = _policy_class(cls, data.pop("type", None))
    prefix = f"{name}." if name else ""
    known = own_settings(cls)
    values = {}
    for key, value in data.items():
        if isinstance(getattr(cls, str(key), None), Retired):
            continue
        if key not in known:
            hint = "".join(f" Did you mean --{prefix}{other}?" for other in suggest(str(key), known)[:1])
            raise UserError(f"--{prefix}{key} is not a setting.{hint}")
        annotation, field = known[key].annotation, known[key].field
        # LeRobot writes null for a section or mapping that is left to be filled in.
        if not (is_null(value) and field.default_factory is not dataclasses.MISSING) or (
            type(None) in alternatives(annotation)
        ):
            values[key] = decode(annotation, value, prefix + key)
    for key, setting in known.items():
        if (
            key not in values
            and setting.field.default is setting.field.default_factory is dataclasses.MISSING
        ):
            is_section = dataclasses.is_dataclass(setting.annotation)
            flag = f"--{prefix}{key}" + (".type" if is_section else "")
            raise UserError(f"{flag} is missing. Add {flag}=…")
    return cls(**values)


def _policy_class(declared: type[PolicyConfig], type_name: Any) -> type[PolicyConfig]:
    if declared is not PolicyConfig and type_name in (None, declared.type):
        return declared
    if is_null(type_name):
        raise UserError(
            "No policy is named. Add --policy.type=act for a new one, or --policy.path=CHECKPOINT."
        )
    return config_class(str(type_name))


def _scalar(kind: type, data: Any) -> Any:
    if kind is str and isinstance(data, str):
        return str(data)
    if kind is bool and str(data).lower() in BOOLEANS:
        return BOOLEANS[str(data).lower()]
    if kind in (int, float) and _NUMBER.fullmatch(text := str(data).strip()) and math.isfinite(float(text)):
        if kind is float:
            return float(text)
        if float(text).is_integer():
            return int(float(text)) if re.search("[.eE]", text) else int(text)
    raise _Mismatch


def _guess(data: Any) -> Any:
    """The value of a field that declares no type, read as JSON would be."""
    if isinstance(data, Mapping):
        return {str(key): _guess(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_guess(item) for item in data]
    if not isinstance(data, Text):
        return data
    if _NUMBER.fullmatch(data):
        return float(data) if re.search("[.eE]", data) else int(data)
    return None if is_null(data) else {"true": True, "false": False}.get(data.lower(), str(data))


def _choices(annotation: Any) -> dict[str, Any]:
    if get_origin(annotation) is Literal:
        return {str(choice): choice for choice in get_args(annotation)}
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return {str(member.value): member for member in annotation}
    return {}


def _describe(annotation: Any) -> str:
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if choices := _choices(annotation):
        return "one of " * (len(choices) > 1) + ", ".join(choices)
    if kind in (list, tuple, Sequence):
        fixed = kind is tuple and arguments and arguments[-1] is not Ellipsis
        return f"a list {f'of {len(arguments)} ' if fixed else ''}in brackets, such as '[a, b]'"
    if kind in (dict, Mapping) or dataclasses.is_dataclass(kind):
        return """a mapping in braces, such as '{"key": "value"}'"""
    return _SCALARS.get(kind, "a path")
