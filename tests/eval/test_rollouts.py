"""Agents and rollouts: an episode depends on its seed alone."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from paceline.compat.pretrained import save_pretrained
from paceline.config.evaluation import EnvConfig, EvalConfig
from paceline.config.module import ModuleConfig
from paceline.envs.interface import EpisodeStart
from paceline.envs.player import Episode
from paceline.envs.registry import open_simulator
from paceline.errors import UserError
from paceline.eval.matching import match_features
from paceline.eval.results import success_interval
from paceline.eval.rollout import Simulators
from paceline.features import ACTION, ENV_STATE, STATE
from paceline.inference.agent import Agent, Executor
from paceline.inference.loading import choose_weights, load_policy, load_predictor
from paceline.policies.features import bind_features
from paceline.robot import Robot
from tests.eval.support import (
    DRIFT,
    DRIFT_FEATURES,
    DRIFT_NAMES,
    KEYPOINT_FEATURES,
    make_predictor,
    pusht_stats,
)
from tests.policies.tiny import make_config, make_features, make_stats

ENSEMBLING = {"n_action_steps": 1, "temporal_ensemble_coeff": 0.3}
POLICIES = [("act", {}), ("act", ENSEMBLING), ("diffusion", {}), ("diffusion", {"n_action_steps": 1})]


def play(predictor, seeds, env=DRIFT, names=DRIFT_NAMES, processes=1, **settings):
    settings = EvalConfig(**{"use_async_envs": False} | settings)
    with contextlib.closing(Simulators(env, settings, processes)) as simulators:
        translator = match_features(predictor.policy.config, env, simulators.spec, Robot(), names)
        episodes = simulators.play(predictor, [Episode(EpisodeStart(seed)) for seed in seeds], translator)
        return [each.rewards for each in episodes]


@pytest.mark.parametrize(("kind", "fields"), POLICIES)
def test_rewards_are_bit_for_bit_the_same_in_any_company(kind, fields):
    predictor = make_predictor(kind, **fields)
    together = play(predictor, range(19))
    assert len({tuple(rewards) for rewards in together}) == 19
    assert play(predictor, range(19), batch_size=19) == together
    assert play(predictor, range(2, 9), batch_size=3) == together[2:9]
    assert play(predictor, [5, 17], batch_size=1) == [together[5], together[17]]


def test_whole_pusht_episodes_are_the_same_in_processes_and_for_any_batch_size():
    predictor = make_predictor("diffusion", KEYPOINT_FEATURES, pusht_stats(KEYPOINT_FEATURES))
    env = EnvConfig("pusht", episode_length=100)
    seeds = (0, 6, 20, 21, 23)  # the block starts on part of the goal, so that any touch changes the reward
    together = play(predictor, seeds, env)
    assert any(len(set(rewards)) > 10 for rewards in together), "the block was hardly touched"
    assert play(predictor, seeds, env, processes=2, batch_size=3, use_async_envs=True) == together


def test_a_slot_that_ends_early_takes_the_next_episode_afresh():
    predictor = make_predictor("diffusion", make_features(state=4, env_state=4, action=1), n_action_steps=3)
    env = EnvConfig("gym", task="CartPole-v1")
    alone = play(predictor, range(8), env, batch_size=1)
    assert len({len(rewards) for rewards in alone}) > 2
    assert play(predictor, range(8), env, batch_size=3) == alone


@pytest.mark.parametrize(
    ("kind", "fields", "cameras"),
    [*((*policy, ()) for policy in POLICIES), ("act", {}, ["wrist"]), ("diffusion", {}, ["wrist"])],
)
def test_an_agent_that_sees_every_frame_acts_as_the_rollouts_do(kind, fields, cameras):
    features = make_features(cameras=cameras, size=(8, 12), state=2, env_state=6)
    predictor = make_predictor(kind, features, **fields)
    env = replace(DRIFT, episode_length=7)
    simulator, agent = open_simulator(env), Agent(predictor, Robot(rename_map=DRIFT_NAMES))
    keys = simulator.spec.features.keys() - {ACTION}
    for seed, expected in zip((3, 4), play(predictor, (3, 4), env), strict=True):
        simulator.reset(EpisodeStart(seed))
        agent.reset(seed)
        rewards = [simulator.step(agent.act(simulator.observe(keys))).reward for _ in expected]
        np.testing.assert_allclose(rewards, expected, rtol=1e-4)


class Noisy(torch.nn.Linear):
    """A user's module that draws its own noise."""

    def __init__(self):
        super().__init__(2, 2)

    def predict(self, batch):
        return super().forward(batch[STATE]) + torch.randn_like(batch[STATE])


def save_noisy(folder):
    config = bind_features(ModuleConfig(module=Noisy()), DRIFT_FEATURES)
    save_pretrained(folder, config, config.module.state_dict(), make_stats(DRIFT_FEATURES))
    return config


def test_a_module_that_draws_its_own_noise_plays_the_same_in_any_company(tmp_path):
    config = save_noisy(tmp_path)
    predictor = load_predictor(choose_weights(str(tmp_path)), config, torch.device("cpu"))
    together = play(predictor, range(5))
    torch.rand(1)
    assert play(predictor, range(2, 5), batch_size=2) == together[2:]


@pytest.mark.parametrize("draws_its_own", [False, True])
def test_noise_differs_between_seeds_and_between_predictions(tmp_path, draws_its_own):
    if draws_its_own:
        save_noisy(tmp_path)
        agent = load_policy(tmp_path, policy=Noisy(), device="cpu")
    else:
        agent = Agent(make_predictor("diffusion", n_action_steps=1))
    observation = {STATE: np.zeros(2), ENV_STATE: np.zeros(6)}
    actions = []
    for seed in (0, 1, 0):
        agent.reset(seed)
        actions.append([agent.act(observation).tolist() for _ in range(2)])
    assert actions[0] == actions[2] != actions[1]
    assert actions[0][0] != actions[0][1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({STATE: np.zeros(3)}, r"shape \(3,\). The policy reads \(2,\)"),
        ({"observation.images.wrist": np.zeros((8, 12, 3))}, "is float64"),
        ({"observation.images.wrist": np.zeros((3, 8, 12), np.uint8)}, r"Pass uint8 \(8, 12, 3\)"),
        ({STATE: None}, "lacks observation.state"),
        ({STATE: np.array([0, np.nan])}, "isn't finite"),
    ],
)
def test_an_agent_refuses_a_wrong_observation(change, message):
    agent = Agent(make_predictor("act", make_features(cameras=["wrist"], size=(8, 12), state=2, env_state=0)))
    observation = {STATE: np.zeros(2), "observation.images.wrist": np.zeros((8, 12, 3), np.uint8)} | change
    with pytest.raises(UserError, match=message):
        agent.act({key: value for key, value in observation.items() if value is not None})


def test_ensembling_weighs_the_oldest_prediction_most():
    config = make_config("act", chunk_size=3, n_action_steps=1, temporal_ensemble_coeff=np.log(2))
    executor = Executor(config)
    # Chunk c predicts 10 c + t for its t-th step.
    actions = [executor.take(10.0 * c + np.arange(3.0)[:, None]).item() for c in range(4)]
    assert actions == pytest.approx(
        [0, (2 * 1 + 10) / 3, (4 * 2 + 2 * 11 + 20) / 7, (4 * 12 + 2 * 21 + 30) / 7]
    )


def test_the_autotuner_is_off_for_evaluation_alone(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with make_predictor("act").evaluating():
        assert not torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.benchmark


def test_playing_leaves_modes_and_generators_alone():
    predictor = make_predictor("act", dropout=0.5)
    next(predictor.policy.children()).eval()
    modes, state = [module.training for module in predictor.policy.modules()], torch.get_rng_state()
    assert play(predictor, [0]) == play(predictor, [0])
    assert [module.training for module in predictor.policy.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("features", "env", "message"),
    [
        (make_features(state=2, env_state=16, action=14), {}, "actions of 14 numbers.*takes 2"),
        (
            make_features(state=3, env_state=16),
            {},
            r"observation.state has the shape \(2,\) in the simulator",
        ),
        (
            KEYPOINT_FEATURES,
            {"obs_type": "pixels_agent_pos"},
            "reads observation.environment_state.*obs_type",
        ),
        (
            make_features(cameras=["top"], state=2, env_state=0),
            {},
            """--rename_map='{"observation.image": "observation.images.top"}'""",
        ),
    ],
)
def test_a_mismatch_is_refused_by_name(features, env, message):
    env = EnvConfig("pusht", **env)
    with pytest.raises(UserError, match=message):
        match_features(make_config("act", features), env, open_simulator(env).spec, Robot(), {})


def test_a_camera_of_another_size_is_refused_with_a_remedy_that_works():
    features = make_features(cameras=["top"], size=(48, 64), state=2, env_state=0)

    def match(config, **kwargs):
        env = EnvConfig("pusht", kwargs=kwargs)
        offered = open_simulator(env).spec
        return match_features(
            config, env, offered, Robot(), {"observation.image": "observation.images.top"}
        ).names

    with pytest.raises(
        UserError, match=r"""--env.kwargs='{"observation_height": 48, "observation_width": 64}'"""
    ):
        match(make_config("act", features))
    names = [STATE, "observation.image"]
    assert match(make_config("act", features), observation_height=48, observation_width=64) == names
    assert match(make_config("diffusion", features, resize_shape=(32, 32))) == names


@pytest.mark.parametrize(
    ("successes", "episodes", "interval"),
    [(81, 263, (25.53, 36.62)), (1, 29, (0.61, 17.18)), (0, 20, (0, 16.11)), (20, 20, (83.89, 100))],
)
def test_the_interval_is_wilsons(successes, episodes, interval):
    assert success_interval(successes, episodes) == pytest.approx(interval, abs=0.005)
