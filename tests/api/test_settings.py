"""Settings that Python code passes or assigns."""

from pathlib import Path

import numpy as np
import pytest
import torch

import paceline
from paceline import UserError
from tests.api.support import Net, Pairs, settings


def assign(config, name, value):
    *sections, last = name.split(".")
    for section in sections:
        config = getattr(config, section)
    setattr(config, last, value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("optimizer.learning_rate", "OptimizerConfig has no setting learning_rate"),
        ("lr", r"Did you mean optimizer\.lr\?"),
        ("policy.chunk_sise", r"Did you mean chunk_size\?"),
    ],
)
def test_a_wrong_name_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        assign(paceline.TrainConfig(paceline.ACTConfig()), name, 3)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("policy.type", "diffusion", "Its class decides"),
        ("optimizer.lr", "1e-3", "OptimizerConfig.lr takes float, not str"),
        ("steps", 2.5, "takes int, not float"),
        ("wandb", True, "takes WandbConfig, not bool"),
        ("env", "pusht", "takes EnvConfig, not str"),
        ("dataset", Pairs(), r"train\(config, dataset=data\)"),
        ("policy", Net(), r"train\(config, policy=model\)"),
        ("policy", paceline.ACTConfig, "not the class ACTConfig"),
    ],
)
def test_a_wrong_type_is_refused_at_once(name, value, message):
    with pytest.raises(UserError, match=message):
        assign(paceline.TrainConfig(paceline.ACTConfig()), name, value)


def test_what_plainly_stands_for_a_value_is_converted():
    config = paceline.TrainConfig(steps=1e5, output_dir=Path("runs/a"), seed=np.int64(3))
    config.policy.device, config.dataset.episodes = torch.device("cpu"), range(2)
    values = config.steps, config.output_dir, config.seed, config.policy.device, config.dataset.episodes
    assert repr(values) == "(100000, 'runs/a', 3, 'cpu', [0, 1])"
    config.dataset.episodes, config.save_checkpoint, config.ema.enable = np.arange(2), 0, np.True_
    assert (
        repr((config.dataset.episodes, config.save_checkpoint, config.ema.enable)) == "([0, 1], False, True)"
    )


def test_a_misspelt_hook_is_refused(tmp_path):
    class Mine(paceline.Callback):
        def on_step_end(self, run):
            raise AssertionError

    with pytest.raises(UserError, match=r"Mine\.on_step_end would never be called.*on_step"):
        paceline.train(settings(tmp_path), policy=Net(), dataset=Pairs(), callbacks=[Mine()])


def test_an_assigned_value_is_checked_before_training(tmp_path):
    config = settings(tmp_path)
    config.optimizer.type = "Adamw"
    with pytest.raises(UserError, match="Use one of: adam"):
        paceline.train(config, policy=Net(), dataset=Pairs())


def test_an_assigned_setting_of_the_average_turns_it_on_unless_it_is_turned_off(tmp_path, capsys):
    for enable in (None, False):
        config = settings(tmp_path / str(enable), steps=1)
        config.ema.decay = 0.9
        if enable is not None:
            config.ema.enable = enable
        folder = paceline.train(config, policy=Net(), dataset=Pairs())
        assert (folder / "checkpoints/last/pretrained_model_ema").exists() == (enable is None)
        assert ("--ema.decay has no effect" in "".join(capsys.readouterr())) == (enable is False)


def test_settings_that_contradict_are_refused_as_flags_are(tmp_path):
    with pytest.raises(UserError, match=r"optimizer_lr=0\.001 contradicts --optimizer\.lr=0\.05"):
        paceline.train(settings(tmp_path, policy=paceline.ACTConfig(optimizer_lr=1e-3)))
    with pytest.raises(UserError, match="save_freq=5 contradicts --save_epochs"):
        paceline.train(settings(tmp_path, save_freq=5, save_epochs=1), policy=Net(), dataset=Pairs())


def test_a_notebook_can_complete_the_public_names():
    assert {"train", "TrainConfig", "load_policy"} <= set(dir(paceline))
