"""JSON and YAML past the stated limits are refused by name, and what lies within them is read."""

import json
import os

import pytest

from paceline.compat.files import read_json as read_checkpoint_json
from paceline.config import dotted, text
from paceline.config.serialization import decode
from paceline.config.text import MAX_DEPTH, Text
from paceline.errors import UserError


def aliases(first, next_one, count):
    lines = [f"a{n}: &a{n} {next_one.replace('@', f'*a{n - 1}')}" for n in range(1, count)]
    return "\n".join([f"a0: &a0 {first}", *lines])


YAMLS = {
    "deep": ("[" * 5000 + "]" * 5000, "levels deep"),
    "deep for the code that follows": ("{a: " * 100 + "}" * 100, "levels deep"),
    "deep by aliases": (aliases("[x]", "[@]", 100), "levels deep"),
    "cyclic": ("policy: &p {x: *p}", "contains itself"),
    "cyclic by a merge": ("&p {<<: *p}", "contains itself"),
    "cyclic and branching": ("&p [*p, *p, *p, *p, *p, *p, *p, *p, *p]", "aliases are written out"),
    "lists of aliases": (
        aliases(f"[{'x' * 99}]", "[@, @, @, @, @, @, @, @, @]", 12),
        "aliases are written out",
    ),
    "merges of aliases": (aliases(f"{{k: {'x' * 99}}}", "{<<: [@, @, @, @]}", 20), "aliases are written out"),
    "large": ("#" * (2**20 + 1), "limit of 1 MiB"),
    "a wrong tag": ("steps: !!int many", "not valid YAML"),
    "a list as text": ("steps: !!str [1]", "not valid YAML"),
    "a list as a key": ("[a]: 1", "not valid YAML"),
}


@pytest.mark.parametrize("case", YAMLS)
def test_yaml_past_a_limit(case):
    source, problem = YAMLS[case]
    with pytest.raises(UserError, match=f"^run.yaml .*{problem}"):
        text.load_yaml(source, "run.yaml")


@pytest.mark.parametrize("load", [text.load_yaml, text.load_json])
def test_the_depth_is_as_stated(load):
    deepest = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    assert load(deepest, "it") == json.loads(deepest)
    for source in (f"[{deepest}]", "[" * 100_000):
        with pytest.raises(UserError, match="more than 64 levels"):
            load(source, "it")


def test_too_many_values(monkeypatch):
    monkeypatch.setattr(text, "MAX_YAML_VALUES", 4)
    assert text.load_yaml("[a, b, c]", "it") == ["a", "b", "c"]
    with pytest.raises(UserError, match="limit of 4 values"):
        text.load_yaml("[a, b, c, d]", "it")


def test_aliases_as_people_use_them():
    tree = text.load_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: *a", "it")
    assert tree == {"a": {"x": "1", "y": "2"}, "b": {"x": "1", "y": "3"}, "c": {"x": "1", "y": "2"}}


@pytest.mark.parametrize("read", [text.read_json, text.read_yaml, read_checkpoint_json])
def test_a_huge_file_is_refused(tmp_path, read):
    (path := tmp_path / "config.json").touch()
    os.truncate(path, 4 * 2**30)
    with pytest.raises(UserError, match=r"config\.json .*larger than the limit"):
        read(path)


def test_flag_values_and_names():
    for kind, value in ((list[int], "[" * 9999), (int, "0" * 9999), (float, "1" * 99_999 + "x")):
        with pytest.raises(UserError, match=r"^--flag=.{,200}$"):
            decode(kind, Text(value), "flag")
    with pytest.raises(UserError, match="more than 64 parts"):
        dotted.nest({"policy" + ".x" * 2000: 1})
