import shlex
from dataclasses import dataclass

import pytest

from paceline.cli.flags import parse, parse_train
from paceline.cli.output import FlagError
from paceline.config.dataset import DatasetConfig
from paceline.config.train import TrainConfig
from paceline.policies.act.config import ACTConfig


def train(line):
    return parse_train(["--policy.type=act", *shlex.split(line)])


def test_both_spellings_and_the_last_one_wins():
    config = train("--steps 5 --dataset.root 'my data/é' --steps=7 --policy.dropout 0 --batch-size=2")
    assert config == TrainConfig(
        ACTConfig(dropout=0.0), DatasetConfig(root="my data/é"), steps=7, batch_size=2
    )


def test_text_stays_text():
    config = train("--accelerator.mixed_precision=no --job_name 1e3 --wandb.notes '{a: b' --output_dir a=b")
    assert config.accelerator.mixed_precision == "no"
    assert (config.job_name, config.wandb.notes, config.output_dir) == ("1e3", "{a: b", "a=b")


def test_structured_values():
    config = train("""--dataset.episodes '[0, 2]' --rename_map='{"a.b": "c.d"}' --optimizer='{lr: 1e-3}'""")
    assert (config.dataset.episodes, config.rename_map, config.optimizer.lr) == ([0, 2], {"a.b": "c.d"}, 1e-3)


def test_a_boolean_needs_no_value_and_a_number_may_be_negative():
    config = train("--ema.enable --parallelism.dp_shard -1 --resume")
    assert (config.ema.enable, config.parallelism.dp_shard, config.resume) == (True, -1, True)


def test_the_simulator_is_optional():
    assert train("").env is None
    assert train("--env.type=pusht").env.type == "pusht"
    assert train("--env.type=pusht --env=null").env is None


def test_aliases():
    assert train("--env_eval_freq=1 --eval_freq=30").env_eval_freq == 30
    assert train("--eval_freq=30 --env_eval_freq=1").env_eval_freq == 1
    assert train("--eval_freq=-1").env_eval_freq == 0
    for flag in ("gradient_accumulation_steps", "policy.gradient_accumulation_steps"):
        assert train(f"--{flag}=4").accelerator.gradient_accumulation.steps == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--stesp=3", "--stesp is not a flag. Did you mean --steps?"),
        ("--policy.chunk_sise=3", "Did you mean --policy.chunk_size?"),
        ("--lr=1e-3", "Did you mean --optimizer.lr?"),
        ("--mixed_precision=bf16", "Did you mean --accelerator.mixed_precision?"),
        ("--env=pusht", "Did you mean --env.type?"),
        ("--policy.remarks=1", "--help lists them"),
        ("--rename_map.a=b", "Give all of --rename_map at once"),
        ("--output_dir", "--output_dir needs a value"),
        ("--policy.path --steps=1", "--policy.path needs a value"),
        ("--dataset.episodes=[0, 1]", "after --dataset.episodes"),
        ("–-steps=3", "two hyphens: --steps=3"),
        ("' '", "a space after a backslash"),
        ("--steps=0", "--steps=0 is out of range"),
        ("--policy.type=atc", "Use one of: act"),
        ("--ema.type=warmup --ema.decay=0.9", "set --ema.type to constant"),
        ("--ema.type=power --ema.sigma_rel=0.3", "0.2886 or less"),
        ("--optimizer.type=praxis_adamw", "they train in fp32"),
        ("--env.discover_packages_path=mine", "--env.task=module:ID"),
        ("--env.task=PushT-v0", "--env.type"),
        ("--env.type=robocasa --env.split=test", "--env.type=robocasa is not supported"),
    ],
)
def test_a_mistake_gets_its_remedy(line, message):
    with pytest.raises(FlagError) as raised:
        train(line)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_missing_or_mistyped_policy():
    with pytest.raises(FlagError, match=r"Add --policy\.type=act"):
        parse_train(["--steps=1"])
    with pytest.raises(FlagError, match=r"Did you mean --policy\.type"):
        parse_train(["--policy.tpye=act"])
    with pytest.raises(FlagError, match="trains policies only"):
        parse_train(["--reward_model.type=sarm"])


@dataclass
class Options:
    size: int = 3
    """How large."""


def test_any_dataclass(capsys):
    assert parse(Options, ["--size", "4"]) == Options(4)
    with pytest.raises(SystemExit):
        parse(Options, ["--help"])
    assert capsys.readouterr().out == "--size=3\n    How large.\n"


@pytest.mark.parametrize(
    ("line", "precision"),
    [
        ("", None),
        ("--policy.dtype=float32", "no"),
        ("--policy.dtype=float32 --accelerator.mixed_precision=bf16", "bf16"),
        ("--policy.dtype=float32 --policy.use_amp=true", None),
    ],
)
def test_a_typed_dtype_of_float32_sets_the_precision(line, precision):
    assert train(f"--policy.type=pi0 {line}").accelerator.mixed_precision == precision


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", None),
        ("--ema.use_for_eval=false", None),
        ("--ema.power=0.5 --ema.enable=false", None),
        ("--ema.type=power --ema=null", None),
        ("--ema.enable=true", ("warmup", None, None)),
        ("--ema={}", ("warmup", None, None)),
        ("--ema.update_after_step=0", ("warmup", None, None)),
        ("--ema='{type: constant}'", ("constant", 0.999, None)),
        ("--ema.decay=0.5", ("constant", 0.5, None)),
        ("--ema.type=power", ("power", None, 0.1)),
    ],
)
def test_any_setting_of_the_average_turns_it_on(line, expected):
    ema = train(line).ema
    assert ((ema.kind, ema.decay, ema.sigma_rel) if ema.enable else None) == expected


def test_flags_change_or_turn_off_the_average_in_a_file(tmp_path):
    (file := tmp_path / "a.yaml").write_text("ema: {type: constant, decay: 0.5, update_after_step: 3}")
    ema = train(f"--config_path={file} --ema.type=power").ema
    assert (ema.enable, ema.decay, ema.sigma_rel, ema.update_after_step) == (True, None, 0.1, 3)
    assert not train(f"--config_path={file} --ema.enable=false").ema.enable
    file.write_text("ema: {}")
    assert train(f"--config_path={file}").ema.enable


def test_use_amp_false_means_fp32_unless_something_else_decides(monkeypatch):
    assert train("--policy.use_amp=false").accelerator.mixed_precision == "no"
    assert (
        train("--policy.use_amp=false --policy.type=pi0 --policy.dtype=bfloat16").accelerator.mixed_precision
        is None
    )
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert train("--policy.use_amp=false").accelerator.mixed_precision is None
