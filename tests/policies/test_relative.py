"""Relative actions in ACT and Diffusion. The VLAs' are in vla/."""

import json

import numpy as np
import pytest
import torch

import paceline
from paceline.compat.pretrained import read_pretrained
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE
from tests.data.synthetic import make_dataset
from tests.policies.tiny import make_batch, make_config, make_features, make_stats
from tests.training.support import assert_identical, flags, run

KINDS = ("act", "diffusion")
RELATIVE = ("--policy.use_relative_actions=true", "--policy.relative_exclude_joints=[_1]")


@pytest.mark.parametrize("kind", KINDS)
def test_a_chunk_is_counted_from_the_present_state_and_back(kind):
    modes = {"STATE": "MEAN_STD", "ACTION": "IDENTITY"}
    names = ["elbow", "Gripper"]
    config = make_config(
        kind, use_relative_actions=True, action_feature_names=names, normalization_mapping=modes
    )
    processor, raw = config.build_processor(make_stats(config.features)), make_batch(config)
    present = raw[STATE][:, -1] if kind == "diffusion" else raw[STATE]
    moves = processor(raw)[ACTION]
    assert torch.equal(moves[..., 0], raw[ACTION][..., 0] - present[:, :1])
    assert torch.equal(moves[..., 1], raw[ACTION][..., 1])
    torch.testing.assert_close(processor.actions(moves, raw), raw[ACTION])


@pytest.mark.parametrize(("kind", "state"), [("act", 0), ("diffusion", 1)])
def test_a_state_that_is_too_short_is_refused(kind, state):
    with pytest.raises(UserError, match=f"the state has {state} values and the action 2"):
        make_config(kind, make_features(state=state), use_relative_actions=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("relative") / "data"
    make_dataset(root, cameras=(), env_state=True)
    return root


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_keeps_them_in_its_processors(data, kind, tmp_path):
    whole = run(flags(data, tmp_path / "whole", *RELATIVE, "--save_freq=3", kind=kind))
    saved = read_pretrained(whole)
    assert saved.config.relative_joints == [True, False, True]
    assert "use_relative_actions" not in json.loads((saved.folder / "config.json").read_text())
    assert "--policy.use_relative_actions" in (saved.folder / "train_config.json").read_text()

    absolute = read_pretrained(run(flags(data, tmp_path / "absolute", "--steps=1", kind=kind)))
    assert absolute.config.relative_joints == [False] * 3
    assert np.abs(saved.stats[ACTION]["mean"] - absolute.stats[ACTION]["mean"])[[0, 2]].min() > 1e-3
    for folder, wrong in ((whole, False), (absolute.folder, True)):
        with pytest.raises(UserError, match="Other joints are relative than in the checkpoint"):
            paceline.load_policy(folder, use_relative_actions=wrong)

    (whole / "checkpoints/000006").rename(tmp_path / "aside")
    reference = run(flags(data, tmp_path / "reference", *RELATIVE, kind=kind))
    assert_identical(run(flags(data, whole, *RELATIVE, kind=kind)), reference)


def test_a_temporal_ensemble_averages_absolute_actions_which_lerobot_cannot(data, tmp_path, capsys):
    ensemble = ("--policy.n_action_steps=1", "--policy.temporal_ensemble_coeff=0")
    folder = run(flags(data, tmp_path, *RELATIVE, *ensemble, "--steps=1"))
    assert "LeRobot will refuse this policy: LeRobot's temporal ensemble" in "".join(capsys.readouterr())
    first, second = ({STATE: np.full(4, value), ENV_STATE: np.zeros(5)} for value in (0.0, 9.0))
    plain = paceline.load_policy(folder, temporal_ensemble_coeff=None, n_action_steps=2)
    plain.act(first)
    expected = (plain.act(second) + plain.act(second)) / 2  # the rest of one chunk, and the next one's start
    agent = paceline.load_policy(folder)
    agent.act(first)
    assert agent.act(second) == pytest.approx(expected)
