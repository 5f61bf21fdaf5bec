import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.config.dataset import DatasetConfig, MixedSourceConfig
from paceline.config.evaluation import EnvConfig
from paceline.config.optimizer import OptimizerConfig
from paceline.config.serialization import decode, encode
from paceline.config.text import Text
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.features import Feature, FeatureType
from paceline.policies.act.config import ACTConfig


def through_json(config):
    return decode(type(config), json.loads(json.dumps(encode(config))))


def test_a_config_survives_json():
    config = TrainConfig(
        ACTConfig(input_features={"observation.image": Feature(FeatureType.VISUAL, (3, 8, 8))}),
        DatasetConfig(sources=[MixedSourceConfig(root="a", weight=2.0)], image_size=(4, 6)),
        optimizer=OptimizerConfig(betas=(0.5, 0.6), lr_by_name={"backbone.*": 1e-6}),
        env=EnvConfig("gym", task="m:Id-v0", kwargs={"flag": "true", "size": [1, 2.5], "none": None}),
        seed=2**63 + 1,
    )
    assert encode(config)["policy"]["type"] == "act"
    assert through_json(config) == config


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.one_of(st.text(), st.sampled_from(["null", "None", "", "1e-4", "no", "[1]", "{a: b}"])))
def test_any_text_survives_json(text):
    config = TrainConfig(ACTConfig(), job_name=text, rename_map={text: text})
    assert through_json(config) == config


@pytest.mark.parametrize(
    ("annotation", "typed", "value"),
    [
        (int, "1e5", 100_000),
        (int, "100_000", 100_000),
        (int, "010", 10),
        (float, "1e-4", 1e-4),
        (float, "3", 3.0),
        (bool, "True", True),
        (bool, "no", False),
        (str, "no", "no"),
        (str, "007", "007"),
        (str, "a: b # c", "a: b # c"),
        (str | None, "none", "none"),
        (str | None, "null", None),
        (list[str] | str, "[a, 1]", ["a", "1"]),
        (list[str] | str, "all-linear", "all-linear"),
        (tuple[int, ...], "(64,128)", (64, 128)),
        (tuple[float, float], "[0.9, 1e-3]", (0.9, 1e-3)),
        (dict[str, str], "{'a.b': no}", {"a.b": "no"}),
        (
            dict[str, Any],
            '{"a": 1e-4, "b": "1", c: [true, null, x]}',
            {"a": 1e-4, "b": "1", "c": [True, None, "x"]},
        ),
        (Literal["a", "b"], "b", "b"),
        (Path, "2024", Path("2024")),
    ],
)
def test_the_type_decides_what_text_means(annotation, typed, value):
    decoded = decode(annotation, Text(typed), "x")
    assert decoded == value
    assert type(decoded) is type(value)


@pytest.mark.parametrize(
    ("annotation", "typed", "remedy"),
    [
        (int, "1.5", "a whole number"),
        (int, "10k", "a whole number"),
        (int, "null", "a whole number"),
        (float, "nan", "a number"),
        (float, "1e999", "a number"),
        (float, "0,5", "a number"),
        (bool, "maybe", "true or false"),
        (list[int], "0,1", "in brackets"),
        (list[int], "[0, x]", r"--x\[1\]=x"),
        (list[int], "[0,", "not valid YAML"),
        (tuple[int, int], "[1]", "a list of 2"),
        (dict[str, str], "a=b", "in braces"),
        (FeatureType, "IMAGE", "one of STATE, VISUAL"),
    ],
)
def test_a_wrong_value_is_named(annotation, typed, remedy):
    with pytest.raises(UserError, match=remedy) as raised:
        decode(annotation, Text(typed), "x")
    assert str(raised.value).startswith("--x")


def test_null_leaves_a_section_at_its_default():
    @dataclass
    class Outer:
        optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
        episodes: list[int] | None = field(default_factory=list)

    assert decode(Outer, {"optimizer": None, "episodes": None}) == Outer(episodes=None)
