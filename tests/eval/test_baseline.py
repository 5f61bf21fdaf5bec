"""val/action_error doesn't depend on units, and its baseline is what a robot at rest would score."""

import contextlib

import numpy as np
import pytest

from paceline.config.dataset import DatasetConfig
from paceline.config.train import TrainConfig
from paceline.data.lerobot.dataset import open_dataset
from paceline.distributed.world import join_world
from paceline.eval.validation import Validation
from paceline.features import ACTION, ENV_STATE, STATE
from tests.data.synthetic import all_stats, write_dataset
from tests.eval.support import make_predictor

LENGTH, EXECUTED = 150, 4
TIME = np.arange(LENGTH + 1)[:, None]


def paths(episode):
    """The positions of three joints, which go far from zero and never in step."""
    return np.sin(TIME * [0.05, 0.11, 0.17] + episode) * [1, 2, 3] + [5, -7, 11]


def scores_of(root, make, names=None):
    """`make` gives an episode's action and state. The last of two episodes is held out."""
    episodes = []
    for number in range(2):
        action, state = make(paths(number))
        vectors = {ACTION: action, ENV_STATE: paths(number)[:-1], **({} if state is None else {STATE: state})}
        episodes.append({key: value.astype(np.float32) for key, value in vectors.items()} | {"task": "go"})
    write_dataset(root, episodes, fps=10, names={ACTION: names} if names else {})
    source = DatasetConfig(root=str(root), eval_split=0.5)
    dataset = open_dataset(source)
    predictor = make_predictor("act", dataset.features, all_stats(dataset))
    config = TrainConfig(predictor.policy.config, source, batch_size=64)
    assert config.policy.n_action_steps == EXECUTED
    with (
        join_world("cpu") as world,
        contextlib.closing(Validation(config, world, config.policy, dataset)) as validation,
    ):
        scores = validation.score(predictor, 1, root / "run", lambda: False)
    return scores, [episode[ACTION].astype(float) for episode in episodes]


def noise(columns):
    return np.random.default_rng(0).normal(size=(LENGTH, columns))


def previous(path):
    return np.vstack([path[1:2], path[1:-1]])


CASES = {
    "targets": (lambda p: (p[1:], p[:-1]), lambda p: p[:-1]),
    "a longer state in another order": (
        lambda p: (p[1:], np.hstack([noise(2), p[:-1, ::-1]])),
        lambda p: p[:-1],
    ),
    "a state in other units": (lambda p: (p[1:], np.degrees(p[:-1])), previous),
    "no state": (lambda p: (p[1:], None), previous),
    "deltas": (lambda p: (np.diff(p, axis=0), p[:-1]), lambda p: 0 * p[1:]),
    "quick deltas without a state": (lambda p: (noise(3), None), lambda p: 0 * p[1:]),
}


def by_hand(actions, held):
    ahead = [actions[1][step:] - held[: LENGTH - step] for step in range(EXECUTED)]
    return (np.abs(np.vstack(ahead)).mean(0) / np.vstack(actions).std(0)).mean()


@pytest.mark.parametrize("case", CASES)
def test_standing_still(tmp_path, case):
    make, held = CASES[case]
    scores, actions = scores_of(tmp_path, make)
    assert scores["val/action_error_still"] == pytest.approx(by_hand(actions, held(paths(1))), rel=1e-4)


def test_a_velocity_is_known_by_its_name_even_beside_a_measured_one(tmp_path):
    def make(path):
        return (speed := np.diff(path, axis=0) + 1), speed

    scores, actions = scores_of(tmp_path, make, ["x.vel", "joint_1_vel", "delta_z"])
    assert scores["val/action_error_still"] == pytest.approx(by_hand(actions, 0 * actions[1]), rel=1e-4)


def test_units_dont_matter(tmp_path):
    units = [1000, 1, 0.01]
    plain, _ = scores_of(tmp_path / "plain", lambda p: (p[1:], p[:-1]))
    scaled, _ = scores_of(tmp_path / "scaled", lambda p: (p[1:] * units, p[:-1] * units))
    for name in ("val/action_error", "val/action_error_still"):
        assert scaled[name] == pytest.approx(plain[name], rel=1e-3)
    assert scaled["val/action_error/0"] == pytest.approx(1000 * plain["val/action_error/0"], rel=1e-3)


def test_joints_that_are_constant_or_only_jitter_dont_count(tmp_path):
    def make(path):
        idle = np.hstack([np.zeros((LENGTH, 1)), np.full((LENGTH, 1), 90), 1e-3 * noise(2)])
        return np.hstack([idle, path[1:, :1]]), path[:-1]

    scores, actions = scores_of(tmp_path, make)
    moving = scores["val/action_error/4"] / np.vstack(actions)[:, 4].std()
    assert scores["val/action_error"] == pytest.approx(moving, rel=1e-4)


def test_where_no_joint_moves_all_count(tmp_path):
    scores, _ = scores_of(tmp_path, lambda p: (np.full((LENGTH, 2), 3), p[:-1]))
    assert scores["val/action_error_still"] == 0 < scores["val/action_error"] < 0.1
