"""--dataset.state_noise: what it adds, and what a run's policy then gets."""

import contextlib
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from paceline.data.transforms.state_noise import StateNoise
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE
from paceline.policies.diffusion.model import DiffusionPolicy
from paceline.rng import draw
from tests.data.synthetic import make_dataset
from tests.policies.tiny import make_features
from tests.training.support import AUGMENT, NOISY_STATE, flags, run, series

STATS = {STATE: {"std": np.array([2.0, 0.0, 100.0])}}


@pytest.mark.parametrize("window", [(), (2,)])
def test_each_joint_gets_its_share_and_a_window_one_offset(window):
    noise, state = StateNoise(0.1, make_features(), STATS), torch.full((4000, *window, 3), 7.0)
    offsets = noise({STATE: state}, draw(noise.draws, seed=0, step=1, first=0, count=4000))[STATE] - 7
    offsets = offsets.view(4000, -1, 3)
    assert offsets[:, 0].std(0).tolist() == pytest.approx([0.2, 0, 10], rel=0.05)
    assert torch.equal(offsets[:, 0], offsets[:, -1])
    assert (state == 7).all()


@pytest.mark.parametrize(
    ("features", "stats", "cause"),
    [
        (make_features(state=0), STATS, "the policy reads no observation.state"),
        (make_features(), {STATE: {"min": np.zeros(3)}}, "needs the statistic 'std'"),
        (make_features(state=4), STATS, "needs the statistic 'std'"),
        (make_features(), {STATE: {"std": np.array([1, np.nan, 1])}}, "needs the statistic 'std'"),
    ],
)
def test_it_is_refused_where_it_has_no_meaning(features, stats, cause):
    with pytest.raises(UserError, match=cause):
        StateNoise(0.1, features, stats)


@contextlib.contextmanager
def recording(batches):
    forward = DiffusionPolicy.forward

    def recorded(policy, batch, draws):
        if policy.training and type(batch[STATE]) is torch.Tensor and not batch[STATE].is_meta:
            batches.append(batch)
        return forward(policy, batch, draws)

    with mock.patch.object(DiffusionPolicy, "forward", recorded):
        yield


def test_relative_actions_lead_back_to_the_demonstration_and_validation_is_clean(tmp_path):
    data = make_dataset(tmp_path / "data", cameras=(), env_state=True)
    common = ["--steps=1", "--optimizer.lr=0", "--dataset.eval_split=0.3", "--eval_steps=1"]
    common += ["--policy.use_relative_actions=true", "--policy.clip_sample=false"]
    common += ["--policy.normalization_mapping={STATE: IDENTITY, ENV: IDENTITY, ACTION: IDENTITY}"]
    seen = {"clean": [], "noisy": []}
    for name, extra in (("clean", []), ("noisy", [NOISY_STATE])):
        run(flags(data, tmp_path / name, *common, *extra, kind="diffusion"), partial(recording, seen[name]))
    clean, noisy = (batches[-1] for batches in seen.values())
    offsets = (noisy[STATE] - clean[STATE])[:, -1:, :3]
    assert offsets.abs().min() > 0
    torch.testing.assert_close(noisy[ACTION], clean[ACTION] - offsets)
    assert torch.equal(noisy[ENV_STATE], clean[ENV_STATE])
    assert series(tmp_path / "noisy", "val/loss") == series(tmp_path / "clean", "val/loss")
    assert (
        "--dataset.state_noise"
        in (tmp_path / "noisy/checkpoints/last/pretrained_model/train_config.json").read_text()
    )


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ([NOISY_STATE, f"--dataset.drop_features=[{STATE}]"], "the policy reads no observation.state"),
        ([AUGMENT, "--dataset.image_transforms.tfs={a: {type: Sepia}}"], "unknown type Sepia"),
    ],
)
def test_a_dry_run_refuses_the_augmentation_that_the_run_would(extra, cause, tmp_path):
    data = make_dataset(tmp_path / "data", cameras=(), env_state=True)
    with pytest.raises(UserError, match=cause):
        run(flags(data, tmp_path / "run", "--dry_run=true", *extra))
