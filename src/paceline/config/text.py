"""The JSON and YAML that users bring, read within limits.

YAML's scalars stay text until a field's type says what they are. Its own guesses are wrong for settings:
`no` becomes false, `1e-4` a string and `010` eight.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

from paceline.errors import UserError

NULLS = ("null", "Null", "NULL", "None", "~", "")

MAX_DEPTH = 64
MAX_JSON_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2**20
"""Also with every alias written out. It is less than JSON's because PyYAML is a hundred times slower."""
MAX_YAML_VALUES = 100_000

_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, which is the limit"


class Text(str):
    """What a user typed without quotes, and so may mean a number, a boolean, null, a list or a mapping."""


class Malformed(UserError):
    """Text that can't be read. `problem` follows its name: "isn't valid JSON"."""

    def __init__(self, origin: object, problem: str = "") -> None:
        name = str(origin)
        super().__init__(f"{name if len(name) < 500 else name[:80] + '…'} {problem}." if problem else name)
        self.problem = problem


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Text) and value in NULLS)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # 0 for a pipe
            if size <= limit and len(content := file.read(size or limit + 1)) <= limit:
                return content
    except OSError as error:
        raise Malformed(path, f"can't be read: {error.strerror}") from None
    raise Malformed(path, _too_large(limit))


def read_json(path: Path) -> Any:
    return load_json(read_bytes(path, MAX_JSON_BYTES), path)


def read_yaml(path: Path) -> Any:
    return load_yaml(read_bytes(path, MAX_YAML_BYTES), path)


def load_json(source: str | bytes, origin: object, first_line: int = 1) -> Any:
    """`origin` names the source in an error."""
    if len(source) > MAX_JSON_BYTES:
        raise Malformed(origin, _too_large(MAX_JSON_BYTES))
    try:
        tree = json.loads(source)
    except RecursionError:
        raise Malformed(origin, _TOO_DEEP) from None
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise Malformed(origin, f"isn't valid JSON: {error.msg.removesuffix(' at')} at {place}") from None
    except ValueError as error:  # another encoding, or a number of thousands of digits
        raise Malformed(origin, f"isn't valid JSON from line {first_line} on: {error}") from None

    def inner(node: Any) -> Iterable[Any]:
        return [x for x in (node.values() if type(node) is dict else node) if type(x) in (dict, list)]

    _check_tree(inner([tree]), inner, origin)
    return tree


def load_yaml(source: str | bytes, origin: object) -> Any:
    """Mappings, lists, quoted strings and `Text`. `origin` names the source in an error."""
    import yaml

    if len(source) > MAX_YAML_BYTES:
        raise Malformed(origin, _too_large(MAX_YAML_BYTES))

    class Loader(yaml.SafeLoader):
        yaml_implicit_resolvers: ClassVar = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # type: ignore[misc]
        size = values = depth = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            self.values, self.depth = self.values + 1, self.depth + 1
            if self.depth > MAX_DEPTH + 1:
                raise Malformed(origin, _TOO_DEEP)
            if self.values > MAX_YAML_VALUES:
                raise Malformed(origin, f"has more than the limit of {MAX_YAML_VALUES:,} values. Use JSON")
            node = super().compose_node(parent, index)
            self.depth -= 1
            return node

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node, seen = super().compose_mapping_node(anchor), set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:  # PyYAML would drop the first, and with it a whole section
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", key.start_mark)
                seen.add(key.value)
            return node

        def construct_document(self, node: yaml.Node) -> Any:
            _check_tree([node], self.inner, origin)  # before `<<` copies what it refers to
            return super().construct_document(node)

        def inner(self, node: yaml.Node) -> list[yaml.Node]:
            nodes = node.value if isinstance(node, yaml.CollectionNode) else []
            nodes = [x for pair in nodes for x in pair] if isinstance(node, yaml.MappingNode) else nodes
            self.size += sum(1 + len(x.value) * isinstance(x, yaml.ScalarNode) for x in nodes)
            if self.size > MAX_YAML_BYTES:
                raise Malformed(origin, f"{_too_large(MAX_YAML_BYTES)}, once its aliases are written out")
            return [x for x in nodes if isinstance(x, yaml.CollectionNode)]

        def construct_text(self, node: Any) -> str:
            return self.construct_scalar(node) if getattr(node, "style", True) else Text(node.value)

    Loader.add_constructor("tag:yaml.org,2002:str", Loader.construct_text)
    try:
        return yaml.load(source, Loader)
    except (
        yaml.YAMLError,
        ValueError,
        LookupError,
        AttributeError,
    ) as error:  # the last three from `!!int x`
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise Malformed(origin, f"is not valid YAML or JSON: {problem}{place}") from None


def _check_tree(level: Iterable[Any], inner: Callable[[Any], Iterable[Any]], origin: object) -> None:
    """What passes can be walked by recursion. `inner` gives the lists and mappings within one."""
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in inner(node)]):
            return
    raise Malformed(origin, f"{_TOO_DEEP}, or contains itself")


def _too_large(limit: int) -> str:
    return f"is larger than the limit of {limit // 2**20} MiB"
