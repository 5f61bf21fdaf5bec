"""Each adapter against the package that it wraps, and what a player renders."""

import importlib
import subprocess
import sys

import av
import numpy as np
import pytest

from paceline.config.evaluation import EnvConfig
from paceline.envs.demo import IMAGE, INSTRUCTIONS, Discs
from paceline.envs.interface import EpisodeStart
from paceline.envs.player import Episode, Player
from paceline.envs.registry import open_simulator
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE

DRIFT = "tests.envs.toy_envs:Drift-v0"


def test_pusht_equals_the_package_in_pixels_keypoints_and_rewards():
    import gymnasium

    ours = open_simulator(EnvConfig("pusht"))
    pixels, keypoints = (
        gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type=kind)
        for kind in ("pixels_agent_pos", "environment_state_agent_pos")
    )
    ours.reset(EpisodeStart(3))
    pixels.reset(seed=3)
    block = keypoints.reset(seed=3)[0]["environment_state"]
    for _ in range(20):
        action = block.reshape(8, 2).mean(0).astype(np.float32)
        seen, reward, *_ = pixels.step(action)
        corners = keypoints.step(action)[0]["environment_state"]
        assert ours.step(action).reward == float(np.float32(reward))
        observation = ours.observe([IMAGE, STATE, ENV_STATE])
        np.testing.assert_array_equal(observation[IMAGE], seen["pixels"])
        np.testing.assert_array_equal(observation[STATE], seen["agent_pos"])
        np.testing.assert_array_equal(observation[ENV_STATE], corners)
    assert not np.allclose(corners, block), "the block was never touched"


def compare_aloha(task):
    from dm_control import mujoco

    ours = open_simulator(EnvConfig("aloha", task=task))
    stock = importlib.import_module("gymnasium").make(f"gym_aloha/{task}", obs_type="pixels_agent_pos")
    action = stock.reset(seed=5)[0]["agent_pos"].astype(np.float32) + 0.1
    seen, reward, *_ = stock.step(action)

    renders, render = [], mujoco.Physics.render
    mujoco.Physics.render = lambda *args, **kwargs: renders.append(kwargs) or render(*args, **kwargs)
    ours.reset(EpisodeStart(5))
    assert ours.step(action).reward == reward
    np.testing.assert_array_equal(ours.observe([STATE])[STATE], seen["agent_pos"])
    assert not renders
    top = ours.observe(["observation.images.top"])["observation.images.top"]
    np.testing.assert_array_equal(top, seen["pixels"]["top"])
    np.testing.assert_array_equal(ours.film(), top)
    assert len(renders) == 1
    assert ours.step(np.full(14, 1e30, np.float32)).success is False


def test_aloha_equals_the_package_and_renders_only_on_demand():
    # In a process of its own: importing triton after MuJoCo has rendered would crash pytest.
    code = (
        "import os; os.environ.setdefault('MUJOCO_GL', 'egl')\n"
        "from tests.envs.test_simulators import compare_aloha\n"
        "compare_aloha('AlohaInsertion-v0'); compare_aloha('AlohaTransferCube-v0')"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_gym_observations_get_lerobots_names_and_survive_later_steps():
    simulator = open_simulator(EnvConfig("gym", task=DRIFT))
    shapes = {key: feature.shape for key, feature in simulator.spec.features.items()}
    assert shapes == {
        STATE: (2,),
        "observation.images.wrist": (3, 8, 12),
        "observation.goal.pose": (6,),
        ACTION: (2,),
    }
    simulator.reset(EpisodeStart(0))
    before = simulator.observe([STATE, "observation.goal.pose"])
    assert simulator.step(np.float32([5, 0])).success is True
    np.testing.assert_allclose(simulator.observe([STATE])[STATE] - before[STATE], [5, 0])
    assert before["observation.goal.pose"].shape == (6,)


def test_gym_takes_a_bare_vector_and_discrete_actions():
    simulator = open_simulator(EnvConfig("gym", task="CartPole-v1"))
    assert simulator.spec.can_film
    assert simulator.spec.features[ENV_STATE].shape == (4,)
    velocities = []
    for action in (-3.0, 0.4, 0.6):
        simulator.reset(EpisodeStart(0))
        assert simulator.step(np.float32([action])).success is None
        velocities.append(simulator.observe([STATE])[STATE][1])
    assert velocities[0] == velocities[1] < 0 < velocities[2]


@pytest.mark.parametrize(("length", "steps"), [(None, 5), (3, 3), (9, 9)])
def test_episode_length_replaces_the_registered_limit(length, steps):
    player = Player(EnvConfig("gym", task=DRIFT, episode_length=length))
    player.start(Episode(EpisodeStart(0)), [STATE], 1)
    assert len(player.advance(np.zeros((20, 2))).rewards) == steps


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "xarm"}, "Use one of: pusht, aloha, demo, gym"),
        ({"type": "gym"}, "needs a Gymnasium id"),
        ({"type": "gym", "task": "Pendlum-v1"}, "Did you mean: `Pendulum`"),
        ({"type": "gym", "task": "no_such_package:Thing-v0"}, "no_such_package"),
        ({"type": "gym", "task": "tests.envs.toy_envs:EndlessDrift-v0"}, "--env.episode_length"),
        ({"type": "gym", "task": DRIFT, "kwargs": {"colour": 1}}, "colour"),
        ({"type": "pusht", "task": "PushT-v9"}, "Use one of: PushT-v0"),
        ({"type": "pusht", "obs_type": "keypoints"}, "environment_state_agent_pos"),
        ({"type": "pusht", "kwargs": {"obs_type": "pixels"}}, "--env.obs_type"),
        ({"type": "demo", "obs_type": "pixels"}, "doesn't take --env.obs_type"),
        ({"type": "demo", "kwargs": {"size": 3}}, "image_size"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        open_simulator(EnvConfig(**settings))


def count_draws(monkeypatch):
    sizes, draw = [], Discs._draw
    monkeypatch.setattr(Discs, "_draw", lambda self, size: sizes.append(size) or draw(self, size))
    return sizes


@pytest.mark.parametrize(("keys", "depth", "frames"), [([IMAGE], 1, 3), ([IMAGE], 2, 5), ([STATE], 2, 0)])
def test_only_frames_that_the_policy_reads_are_rendered(monkeypatch, keys, depth, frames):
    sizes = count_draws(monkeypatch)
    player = Player(EnvConfig("demo"))
    player.start(Episode(EpisodeStart(0)), keys, depth)
    for _ in range(3):
        result = player.advance(np.zeros((8, 2)))
    assert len(result.rewards) == 24
    assert len(sizes) == frames


def test_history_starts_with_repeats_and_spans_short_chunks():
    player = Player(EnvConfig("gym", task=DRIFT))
    _, history = player.start(Episode(EpisodeStart(0)), [STATE], 3)
    start = history[0][STATE]
    for expected in ([0, 0, 1], [0, 1, 2], [1, 2, 3]):
        history = player.advance(np.ones((1, 2)))
        np.testing.assert_allclose([frame[STATE][0] - start[0] for frame in history], expected)


def test_a_video_holds_every_frame_of_its_own_episode(tmp_path):
    player = Player(
        EnvConfig("pusht", fps=25, visualization_height=97, visualization_width=129, episode_length=6)
    )
    for seed in (0, 1):
        player.start(Episode(EpisodeStart(seed), tmp_path / f"{seed}.mp4"), [STATE], 1)
        player.advance(np.full((6, 2), 100.0))
    player.flush()
    reference = open_simulator(EnvConfig("pusht", visualization_height=98, visualization_width=130))
    reference.reset(EpisodeStart(1))
    errors = []
    for seed in (0, 1):
        with av.open(tmp_path / f"{seed}.mp4") as video:
            assert video.streams.video[0].average_rate == 25
            frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        assert np.shape(frames) == (7, 98, 130, 3)
        errors.append(np.abs(frames[0] - reference.film().astype(float)).mean())
    assert errors[1] < 0.75 * errors[0]


def test_a_non_finite_action_fails_the_episode_before_the_simulator_sees_it():
    player = Player(EnvConfig("pusht"))
    player.start(Episode(EpisodeStart(0)), [STATE], 1)
    episode = player.advance(np.array([[100, 100], [np.nan, 0], [100, 100]]))
    assert (len(episode.rewards), episode.success) == (2, False)
    assert "wasn't finite" in episode.fault


def test_the_flags_prompt_beats_the_simulators_which_beats_the_datasets():
    def prompt(env):
        return Player(env).start(Episode(EpisodeStart(0), prompt="dataset"), [STATE], 1)[0]

    assert prompt(EnvConfig("demo", prompt="flag")) == "flag"
    assert prompt(EnvConfig("demo")) == INSTRUCTIONS[0]
    assert prompt(EnvConfig("gym", task=DRIFT)) == "dataset"
