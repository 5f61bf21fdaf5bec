"""The real Meta-World, here and in LeRobot. tests/libero has the same for LIBERO."""

import contextlib
import json
import sys

import numpy as np
import pytest

from paceline.cli.main import main
from paceline.config.evaluation import EnvConfig
from paceline.envs.interface import EpisodeStart
from paceline.envs.registry import open_simulator
from paceline.envs.suites.metaworld import IMAGE, MetaWorld
from paceline.envs.suites.metaworld_tasks import NAMES
from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType
from tests.eval.support import make_predictor, save

pytestmark = pytest.mark.oracle


@pytest.fixture(autouse=True)
def headless(monkeypatch):
    import triton  # noqa: F401 (it crashes if it is imported after MuJoCo has rendered)

    monkeypatch.setenv("MUJOCO_GL", "egl")


def score_on_both_sides(tmp_path, monkeypatch, flags):
    from lerobot.scripts import lerobot_eval

    flags = [*flags, "--eval.use_async_envs=false", "--eval.batch_size=1"]
    main(["eval", *flags, "--eval.n_videos=0", f"--output_dir={tmp_path / 'ours'}"])
    monkeypatch.setattr(sys, "argv", ["lerobot-eval", *flags, f"--output_dir={tmp_path / 'theirs'}"])
    evaluate = lerobot_eval.eval_policy_all
    unfilmed = {"max_episodes_rendered": 0}
    monkeypatch.setattr(lerobot_eval, "eval_policy_all", lambda **settings: evaluate(**settings | unfilmed))
    lerobot_eval.main()
    return [json.loads((tmp_path / name / "eval_info.json").read_text()) for name in ("ours", "theirs")]


def assert_same_results(ours, theirs, where="eval_info"):
    """All that LeRobot's file holds, but for the times."""
    if isinstance(theirs, dict):
        for key in theirs.keys() - {"eval_s", "eval_ep_s"}:
            assert_same_results(ours[key], theirs[key], f"{where}.{key}")
    elif isinstance(theirs, list):
        for own, other in zip(ours, theirs, strict=True):
            assert_same_results(own, other, where)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6), where
    else:
        assert ours == theirs, where


def test_the_tasks_have_lerobots_groups_ids_instructions_and_limits():
    from lerobot.envs.configs import MetaworldEnvConfig
    from lerobot.sim.integrations.metaworld import env_fns, sim_settings

    for names in ("easy, medium,hard,very_hard", "hard,reach-v3", MetaworldEnvConfig.task):
        spec = open_simulator(EnvConfig("metaworld", names if "," in names else None)).spec
        made = env_fns(names, 1)
        theirs = [(make(), group, place) for group in made for place, (make,) in made[group].items()]
        given = MetaWorld.instructions(spec.tasks, trained=())  # as for a checkpoint of LeRobot's
        assert [
            task._replace(instruction=text)[:5] for task, text in zip(spec.tasks, given, strict=True)
        ] == [
            (env.task, env._max_episode_steps, env.task_description, group, place)
            for env, group, place in theirs
        ]
    settings = sim_settings("easy")
    assert spec.fps == settings["fps"]
    assert spec.joints == {STATE: settings["state_names"], ACTION: settings["action_names"]}


QUICK = ("door-open-v3", "peg-insert-side-v3")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in NAMES]
)
def test_the_same_actions_give_the_same_trajectory_after_any_other_episode(name, monkeypatch):
    from lerobot.sim.integrations.metaworld import MetaworldEnv

    monkeypatch.setattr(MetaworldEnv, "_format_raw_obs", lambda _, raw: raw)  # all 39 numbers, and no picture
    monkeypatch.setattr("metaworld._N_GOALS", 1)  # it uses only the first
    ours, theirs = open_simulator(EnvConfig("metaworld", name)), MetaworldEnv(name)
    ours.reset(EpisodeStart(7))
    for _ in range(60):
        ours.step(ours.expert_action())
    ours.reset(EpisodeStart(1003))
    raw, _ = theirs.reset(seed=1003)
    for drawn in ("site_xpos", "geom_xpos"):
        np.testing.assert_array_equal(getattr(ours.env.data, drawn), getattr(theirs._env.data, drawn))
    for _ in range(150):
        np.testing.assert_array_equal(ours.observe([ENV_STATE])[ENV_STATE][:39], np.float32(raw))
        raw, reward, ended, _, info = theirs.step(action := ours.expert_action())
        assert ours.step(action) == (reward, ended, info["is_success"])
        if ended:
            break


def test_the_pictures_are_lerobots():
    from lerobot.sim.integrations.metaworld import MetaworldEnv, canonical_observation

    action = np.float32([1, -1, 0.5, 1])
    with contextlib.closing(MetaworldEnv("push-v3", obs_type="pixels_agent_pos")) as env:
        theirs = [canonical_observation(each[0]) for each in (env.reset(seed=3), env.step(action))]
    with contextlib.closing(open_simulator(EnvConfig("metaworld"))) as simulator:
        simulator.reset(EpisodeStart(3))
        for expected in theirs:
            assert expected[IMAGE].std() > 10
            np.testing.assert_equal(simulator.observe([IMAGE, STATE]), expected)
            simulator.step(action)


def test_the_same_flags_give_lerobots_eval_info(tmp_path, monkeypatch):
    features = {
        STATE: Feature(FeatureType.STATE, (4,)),
        IMAGE: Feature(FeatureType.VISUAL, (3, 480, 480)),
        ACTION: Feature(FeatureType.ACTION, (4,)),
    }
    folder = save(make_predictor("act", features), tmp_path / "pretrained_model")
    flags = [f"--policy.path={folder}", "--env.type=metaworld", "--env.task=reach-v3,metaworld-push-v3"]
    ours, theirs = score_on_both_sides(
        tmp_path, monkeypatch, [*flags, "--eval.n_episodes=2", "--eval.max_episode_steps=3"]
    )
    assert min(theirs["per_task"][0]["metrics"]["sum_rewards"]) > 0
    assert_same_results(ours, theirs)
