"""Settings by dotted name: the form in which flags, files and checkpoints are laid over one another."""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from paceline.config.text import MAX_DEPTH, Malformed, Text, is_null, load_yaml

Dotted: TypeAlias = dict[str, Any]
"""Flag name -> value. The order matters: a null for a whole section clears what came before it."""


def flatten(tree: Mapping[str, Any], known: Collection[str], prefix: str = "") -> Dotted:
    """Open every section of `tree`. A setting in `known`, or of a policy, keeps its mapping whole."""
    flat: Dotted = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if name not in known and not name.startswith("policy."):
            value = _mapping_or_same(value, name)
            if isinstance(value, Mapping):
                flat |= flatten(value, known, f"{name}.")
                continue
        flat[name] = value
    return flat


def nest(flat: Dotted) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *sections, key = name.split(".")
        if len(sections) > MAX_DEPTH:
            raise Malformed(f"--{name}", f"has more than {MAX_DEPTH} parts, which is the limit")
        node = tree
        for section in sections:
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[key] = value
    return tree


def override(base: Dotted, changes: Dotted) -> Dotted:
    """`changes` over `base`. As in LeRobot, a mapping adds to the one below it; null or {} clears it."""
    merged = dict(base)
    for name, value in changes.items():
        if is_null(value):
            merged = without(merged, f"{name}.")
        below = merged.pop(name, None)
        merged[name] = _merge(below, _mapping_or_same(value, name)) if isinstance(below, Mapping) else value
    return merged


def without(flat: Dotted, *names: str) -> Dotted:
    """All but `names`, of which those that end in a dot stand for whole sections."""
    sections = tuple(name for name in names if name.endswith("."))
    return {
        name: value for name, value in flat.items() if name not in names and not name.startswith(sections)
    }


def section(flat: Dotted, prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in flat.items() if name.startswith(prefix)}


def _merge(below: Any, above: Any) -> Any:
    if not (isinstance(below, Mapping) and isinstance(above, Mapping) and above):
        return above
    return {**below, **{key: _merge(below.get(key), value) for key, value in above.items()}}


def _mapping_or_same(value: Any, name: str) -> Any:
    is_mapping = isinstance(value, Text) and value.lstrip().startswith("{")
    return load_yaml(value, f"--{name}={value}") if is_mapping else value
