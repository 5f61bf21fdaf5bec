"""The real LIBERO, here and in LeRobot. `make test-libero` puts it on the path."""

import contextlib
import json
import os
import subprocess
import sys

import av
import numpy as np
import pytest

from paceline.config.evaluation import EnvConfig
from paceline.envs.interface import EpisodeStart
from paceline.envs.registry import open_simulator
from paceline.envs.suites import libero_files
from paceline.features import ACTION, STATE, Feature, FeatureType
from tests.eval.support import make_predictor, save
from tests.oracle.test_suites import assert_same_results, score_on_both_sides

pytestmark = pytest.mark.oracle

SMALL = {"observation_height": 48, "observation_width": 64}
SUITES = "libero_spatial,libero_object,libero_goal,libero_10,libero_90"


def lerobot_env(suite, task, number, **settings):
    """As in a batch that holds all of a task's episodes."""
    from lerobot.envs.configs import LiberoEnvConfig
    from lerobot.sim.integrations.libero import env_fns

    kwargs = LiberoEnvConfig(task=suite, task_ids=[task], **settings).sim_settings()["kwargs"]
    return env_fns(suite, number + 1, **kwargs)[suite][task][number]()


def test_all_130_tasks_have_lerobots_names_instructions_limits_and_start_states():
    from lerobot.envs.configs import LiberoEnvConfig
    from lerobot.sim.integrations.libero import env_fns

    spec = open_simulator(EnvConfig("libero", SUITES)).spec
    made = env_fns(SUITES, 1)
    theirs = {(suite, place): make() for suite in made for place, (make,) in made[suite].items()}
    assert [(task.group, task.id) for task in spec.tasks] == list(theirs)
    assert len(theirs) == 130
    for task, env in zip(spec.tasks, theirs.values(), strict=True):
        assert task[:3] == (env.task, env._max_episode_steps, env.task_description)
        np.testing.assert_array_equal(libero_files.start_states(task.group, task.name), env._init_states)
    defaults = LiberoEnvConfig()
    assert open_simulator(EnvConfig("libero")).spec.tasks[0].group == defaults.task
    assert spec.fps == defaults.fps
    size = (3, defaults.observation_height, defaults.observation_width)
    assert spec.features["observation.images.image2"].shape == size


ONE_CAMERA = {
    "camera_name": "robot0_eye_in_hand_image",
    "camera_name_mapping": {"robot0_eye_in_hand_image": "wrist"},
}


@pytest.mark.parametrize(
    ("suite", "task", "settings"),
    [
        ("libero_spatial", 4, {}),  # a bowl in an open drawer, and furniture that the seed places
        ("libero_spatial", 4, {"init_states": False}),
        ("libero_10", 8, {"fps": 10, **ONE_CAMERA}),  # a stove that is on
        ("libero_object", 0, {"control_mode": "absolute", "hard_reset": True}),
    ],
)
def test_the_same_actions_give_the_same_trajectory_and_pictures_after_any_other_episode(
    suite, task, settings
):
    from lerobot.sim.integrations.libero import canonical_observation

    actions = np.random.default_rng(0).uniform(-1, 1, (6, 7)).astype(np.float32)
    with contextlib.closing(lerobot_env(suite, task, 2, **SMALL, **settings)) as env:
        theirs = [(env.reset(seed=1002)[0], None), *(env.step(action)[:2] for action in actions)]
        end = env._env.get_sim_state()

    config = EnvConfig("libero", suite, [task], **SMALL, **settings)
    with contextlib.closing(open_simulator(config)) as simulator:
        simulator.reset(EpisodeStart(7, number=7))
        for _ in range(3):
            simulator.step(np.ones(7, np.float32))
        simulator.reset(EpisodeStart(1002, number=2))
        for step, (raw, reward) in enumerate(theirs):
            if step:
                assert simulator.step(actions[step - 1]).reward == reward
            expected = canonical_observation(raw)
            assert expected.keys() == simulator.spec.features.keys() - {ACTION}
            ours = simulator.observe(expected if step % 3 == 0 else [STATE])
            np.testing.assert_allclose(ours.pop(STATE), expected[STATE], rtol=0, atol=1e-6)
            for key, pixels in ours.items():
                assert pixels.std() > 10
                np.testing.assert_array_equal(pixels, expected[key])
        np.testing.assert_array_equal(simulator._scene._outer.get_sim_state(), end)


@pytest.mark.parametrize(("suite", "task"), [("libero_goal", 0), ("libero_object", 3)])
def test_a_long_episode_with_contacts_is_robosuites_bit_for_bit(suite, task):
    """The hand presses down, which saturates motors, while the fingers open and close."""
    actions = np.random.default_rng(0).uniform(-1, 1, (12, 7)).astype(np.float32).repeat(8, axis=0)
    actions[:, 2] = -1
    with contextlib.closing(open_simulator(EnvConfig("libero", suite, [task], **SMALL))) as simulator:
        ends = []
        for is_plain in (False, True):
            simulator.reset(EpisodeStart(0))
            if is_plain:
                del simulator._scene._env._pre_action
            for action in actions:
                simulator.step(action)
            ends.append(simulator._scene._outer.get_sim_state())
    np.testing.assert_array_equal(*ends)


def test_two_scenes_share_a_process_and_only_what_is_read_is_drawn(monkeypatch):
    import mujoco

    drawn, draw = [], mujoco.mjr_render
    monkeypatch.setattr(mujoco, "mjr_render", lambda *arguments: (drawn.append(1), draw(*arguments)))
    first, second = (open_simulator(EnvConfig("libero", "libero_object", [0], **SMALL)) for _ in range(2))
    key = "observation.images.image"
    for simulator in (first, second):
        simulator.reset(EpisodeStart(0))
        simulator.step(np.zeros(7))
        simulator.observe([STATE])
    assert not drawn
    pixels = first.observe([key])[key]
    assert first.film() is pixels
    second.observe([f"{key}2"])
    first.close()
    np.testing.assert_array_equal(second.film(), pixels)
    assert len(drawn) == 3

    # Training chooses its checkpoint on other starts than the reported ones, and a goal that is met ends an episode.
    env = second._scene._env
    places = []
    for start in (EpisodeStart(0), EpisodeStart(0, number=1), EpisodeStart(0, in_training=True)):
        second.reset(start)
        places.append(tuple(env.sim.data.qpos))
    assert len(set(places)) == 3
    ((_, thing, region),) = env.parsed_problem["goal_state"]
    env.sim.data.set_joint_qpos(f"{thing}_joint0", [*env.sim.data.get_site_xpos(region), 1, 0, 0, 0])
    outcomes = [second.step(np.zeros(7)) for _ in range(3)]
    assert outcomes[-1] == (1, True, True)
    second.close()


@pytest.fixture
def checkpoint(tmp_path):
    features = {
        STATE: Feature(FeatureType.STATE, (8,)),
        "observation.images.image": Feature(FeatureType.VISUAL, (3, 48, 64)),
        ACTION: Feature(FeatureType.ACTION, (7,)),
    }
    return save(make_predictor("act", features), tmp_path / "pretrained_model")


FLAGS = ["--env.type=libero", "--env.task=libero_object", "--env.task_ids=[3]", "--env.episode_length=4"]
FLAGS += [f"--env.{name}={value}" for name, value in SMALL.items()]


def test_the_same_flags_give_lerobots_eval_info(checkpoint, tmp_path, monkeypatch):
    flags = [f"--policy.path={checkpoint}", *FLAGS, "--eval.n_episodes=1"]
    assert_same_results(*score_on_both_sides(tmp_path, monkeypatch, flags))


def test_the_command_films_a_failure_and_leaves_the_home_folder_alone(checkpoint, tmp_path):
    (home := tmp_path / "home").mkdir()
    unset = ("LIBERO_CONFIG_PATH", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MUJOCO_GL")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    env |= {"HOME": str(home), "MESA_SHADER_CACHE_DISABLE": "true"}  # the graphics driver's own
    flags = [f"--policy.path={checkpoint}", *FLAGS, f"--output_dir={tmp_path / 'out'}", "--eval.n_videos=0"]
    command = [sys.executable, "-m", "paceline", "eval", *flags, "--eval.film_failures=true"]
    done = subprocess.run([*command, "--eval.n_episodes=2"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not [*home.iterdir()]
    refused = subprocess.run([*command, "--eval.n_episodes=51"], env=env, capture_output=True, text=True)
    assert (refused.returncode, "has 50 start states" in refused.stderr) == (2, True)
    (task,) = json.loads((tmp_path / "out/eval_info.json").read_text())["per_task"]
    assert task["metrics"]["prompts"] == ["pick up the bbq sauce and place it in the basket"] * 2
    with av.open(task["failure_video"]) as video:
        assert video.streams.video[0].frames == 5
