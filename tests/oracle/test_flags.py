"""LeRobot's own parser, on our list of its flags and on the configs that we write."""

import dataclasses
import json
import sys
import typing
from pathlib import Path

import pytest
import torch

from paceline.cli.flags import parse_train
from paceline.compat.settings.train_config import write_train_config
from paceline.config.fields.schema import alternatives
from paceline.config.optimizer import OptimizerConfig, SchedulerConfig
from paceline.config.registry import POLICY_TYPES
from paceline.config.serialization import encode
from tests.compat.test_lerobot_flags import walk

pytestmark = pytest.mark.oracle

FLAG_LIST = Path(__file__).parents[1] / "compat" / "lerobot_flags.json"
# A section of any other type is bridged, or refused whole.
TYPES = {"policy": POLICY_TYPES, "env": ("pusht", "aloha", "libero", "metaworld")}


@pytest.fixture(autouse=True)
def lerobot():
    pytest.importorskip("lerobot.policies")


def collect(cls, prefix, context, found):
    import draccus

    hints = typing.get_type_hints(cls, localns={"torch": torch})
    for field in dataclasses.fields(cls):
        name, kind = prefix + field.name, alternatives(hints[field.name])[0]
        if not dataclasses.is_dataclass(kind):
            default = (
                field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            )
            value = None if default is dataclasses.MISSING else draccus.encode(default)
            found.setdefault(context, {})[name] = json.loads(json.dumps(value))
        elif issubclass(kind, draccus.ChoiceRegistry) and name != "reward_model":
            for choice, subclass in sorted(kind.get_known_choices().items()):
                found.setdefault(f"--{name}.type={choice}", {})
                if choice in TYPES.get(name, [choice]):
                    collect(subclass, f"{name}.", f"--{name}.type={choice}", found)
        else:
            collect(kind, f"{name}.", context, found)
    return found


def lerobot_flags():
    """Command -> the flag that selects a variant of a section -> its flags and their defaults."""
    from lerobot.configs.eval import EvalPipelineConfig
    from lerobot.configs.train import TrainPipelineConfig

    train, evaluate = (collect(cls, "", "", {}) for cls in (TrainPipelineConfig, EvalPipelineConfig))
    train[""]["dataset.video_backend"] = "pyav"  # the default depends on what is installed
    assert all(evaluate[context] == train[context] for context in evaluate if context)
    return {"train": train, "eval": {"": evaluate[""]}}


def test_our_list_of_its_flags_is_whole():
    assert json.loads(FLAG_LIST.read_text()) == lerobot_flags()


def test_no_flag_of_a_bridged_policy_is_unknown_or_silently_dropped(capsys):
    from lerobot.configs import PreTrainedConfig

    bridged = {k: v for k, v in PreTrainedConfig.get_known_choices().items() if k not in POLICY_TYPES}
    assert "vqbet" in bridged
    for name, theirs in bridged.items():
        context = f"--policy.type={name}"
        walk("train", context, collect(theirs, "policy.", context, {})[context], capsys)


def test_both_parsers_read_a_line_alike():
    import draccus
    from lerobot.configs.train import TrainPipelineConfig

    line = [
        *("--dataset.repo_id", "a/b", "--dataset.episodes=[0, 2]", "--dataset.image_transforms.enable=true"),
        *("--policy.type=diffusion", "--policy.down_dims", "[64,128]", "--policy.optimizer_lr=1e-3"),
        *("--policy.crop_shape=null", "--steps=5", "--steps", "7", "--batch_size=3", "--job_name=cube"),
        *(
            '--rename_map={"a.b": "c.d"}',
            "--env.type=pusht",
            "--env.episode_length=9",
            "--trackio.enable=False",
            "--ema.type=power",
            "--ema.sigma_rel=0.2",
            "--tf32=false",
        ),
    ]
    theirs, ours = draccus.encode(draccus.parse(TrainPipelineConfig, args=line)), encode(parse_train(line))
    for name in (word[2:].partition("=")[0] for word in line if word.startswith("--")):
        left, right = json.loads(json.dumps(theirs)), ours
        for key in name.split("."):
            left, right = left[key], right[key]
        assert left == right, name


@pytest.mark.parametrize("policy", POLICY_TYPES)
@pytest.mark.parametrize(
    ("flags", "optimizer", "scheduler"),
    [
        (["--env.type=pusht", "--wandb.enable=true", "--dataset.image_transforms.enable=true"], None, None),
        (
            ["--env.type=aloha", "--optimizer.type=sgd"],
            OptimizerConfig("sgd", 0.1),
            SchedulerConfig("constant"),
        ),
        (["--env.type=demo", "--ema.decay=0.9", "--dataset.exclude_episodes=[1]"], None, None),
    ],
)
def test_lerobot_reads_our_train_config_and_we_read_its_copy(
    tmp_path, monkeypatch, policy, flags, optimizer, scheduler
):
    from lerobot.configs.train import TrainPipelineConfig

    config = parse_train([f"--policy.type={policy}", "--dataset.root=data", "--epochs=1", "--seed=3", *flags])
    optimizer, scheduler = (
        optimizer or config.policy.optimizer_preset(),
        scheduler or config.policy.scheduler_preset(),
    )
    write_train_config(tmp_path, config, steps=77, batch_size=5, optimizer=optimizer, scheduler=scheduler)

    monkeypatch.setattr(sys, "argv", ["lerobot-train"])
    theirs = TrainPipelineConfig.from_pretrained(tmp_path)
    theirs.validate()
    assert (theirs.steps, theirs.batch_size, theirs.seed, theirs.policy.type) == (77, 5, 3, policy)
    assert (theirs.optimizer.type, theirs.optimizer.lr) == (optimizer.type, optimizer.lr)

    theirs.save_pretrained(tmp_path / "theirs")
    again = parse_train([f"--config_path={tmp_path / 'theirs'}"])
    assert (again.steps, again.dataset.image_transforms) == (77, config.dataset.image_transforms)
    assert (again.ema.enable, again.ema.decay) == (config.ema.enable, config.ema.decay)
    assert again.dataset.exclude_episodes == config.dataset.exclude_episodes
    assert again.policy == config.policy
    assert again.optimizer.lr == (0.1 if optimizer.type == "sgd" else None)
