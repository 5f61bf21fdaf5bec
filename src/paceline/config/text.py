"""YAML whose scalars stay text until a field's type says what they are.

YAML's own guesses are wrong for settings: `no` becomes false, `1e-4` a string and `010` eight.
"""

from typing import Any, ClassVar

from paceline.errors import UserError

NULLS = ("null", "Null", "NULL", "None", "~", "")


class Text(str):
    """What a user typed without quotes, and so may mean a number, a boolean, null, a list or a mapping."""


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Text) and value in NULLS)


def load_yaml(source: str | bytes, origin: str) -> Any:
    """Mappings, lists, quoted strings and `Text`. `origin` names the source in an error."""
    import yaml

    class Loader(yaml.SafeLoader):
        yaml_implicit_resolvers: ClassVar = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # type: ignore[misc]

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            keys = [key.value for key, _ in node.value]
            for index, (key, _) in enumerate(node.value):
                if key.value in keys[:index]:  # PyYAML would drop the first, and with it a whole section
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", key.start_mark)
            return node

        def construct_text(self, node: Any) -> str:
            return node.value if node.style else Text(node.value)

    Loader.add_constructor("tag:yaml.org,2002:str", Loader.construct_text)
    try:
        return yaml.load(source, Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{origin} is not valid YAML or JSON: {problem}{place}.") from None
