"""Rollouts of one ACT checkpoint, here and in lerobot-eval."""

import json
import statistics
import sys
from contextlib import closing
from functools import partial

import pytest

from paceline.cli.main import main
from paceline.config.evaluation import EnvConfig, EvalConfig
from paceline.eval.results import success_interval
from paceline.eval.rollout import Simulators
from paceline.features import STATE, Feature, FeatureType
from tests.eval.support import KEYPOINT_FEATURES, make_predictor, pusht_stats, save

pytestmark = pytest.mark.oracle

PIXEL_FEATURES = {
    STATE: KEYPOINT_FEATURES[STATE],
    "observation.image": Feature(FeatureType.VISUAL, (3, 96, 96)),
    "action": KEYPOINT_FEATURES["action"],
}
KEYPOINTS = "--env.obs_type=environment_state_agent_pos"


def _without_videos(evaluate, **settings):
    return evaluate(**settings | {"max_episodes_rendered": 0})


def both(tmp_path, monkeypatch, features, flags):
    """Our eval_info.json and LeRobot's, from the same flags."""
    lerobot_eval = pytest.importorskip("lerobot.scripts.lerobot_eval")
    predictor = make_predictor("act", features, pusht_stats(features))
    predictor.policy.action_head.weight.data *= 2  # wider sweeps, and so more contacts
    folder = save(predictor, tmp_path / "pretrained_model")
    flags = [f"--policy.path={folder}", "--env.type=pusht", "--eval.use_async_envs=false", *flags]
    flags += ["--env.visualization_width=96", "--env.visualization_height=96"]
    main(["eval", *flags, "--eval.n_videos=0", f"--output_dir={tmp_path / 'ours'}"])
    theirs = ["lerobot-eval", *flags, "--eval.batch_size=1", f"--output_dir={tmp_path / 'theirs'}"]
    monkeypatch.setattr(sys, "argv", theirs)
    # It has no flag to do without videos, for which keypoints give it no picture.
    unfilmed = partial(_without_videos, lerobot_eval.eval_policy_all)
    monkeypatch.setattr(lerobot_eval, "eval_policy_all", unfilmed)
    lerobot_eval.main()
    return [json.loads((tmp_path / name / "eval_info.json").read_text()) for name in ("ours", "theirs")]


@pytest.mark.parametrize(
    ("features", "flags"),
    [
        (PIXEL_FEATURES, []),
        (KEYPOINT_FEATURES, [KEYPOINTS]),
        (KEYPOINT_FEATURES, [KEYPOINTS, "--policy.n_action_steps=1", "--policy.temporal_ensemble_coeff=0.2"]),
    ],
)
def test_the_first_24_steps_agree_to_rounding(tmp_path, monkeypatch, features, flags):
    flags = [*flags, "--env.episode_length=24", "--seed=20", "--eval.n_episodes=20"]
    ours, theirs = (info["per_task"][0]["metrics"] for info in both(tmp_path, monkeypatch, features, flags))
    # A block that nothing touches earns the same reward at every step, whatever the policy.
    pairs = zip(theirs["sum_rewards"], theirs["max_rewards"], strict=True)
    assert sum(total < 0.99 * 24 * best for total, best in pairs) >= 3
    for name in ("sum_rewards", "max_rewards"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-5)
    assert ours["successes"] == theirs["successes"]


def test_whole_episodes_agree_within_the_interval_and_the_file_has_lerobots_shape(tmp_path, monkeypatch):
    ours, theirs = both(tmp_path, monkeypatch, KEYPOINT_FEATURES, [KEYPOINTS, "--eval.n_episodes=20"])
    assert (
        ours["overall"]["pc_success_low"]
        <= theirs["overall"]["pc_success"]
        <= ours["overall"]["pc_success_high"]
    )
    # An untrained policy never succeeds, so its rewards have to show the agreement.
    for name in ("sum", "max"):
        rewards = ours["per_task"][0]["metrics"][f"{name}_rewards"]
        margin = 1.96 * statistics.stdev(rewards) / len(rewards) ** 0.5
        assert margin < ours["overall"][f"avg_{name}_reward"]
        assert theirs["overall"][f"avg_{name}_reward"] == pytest.approx(statistics.fmean(rewards), abs=margin)

    assert theirs.keys() == ours.keys()
    assert theirs["overall"].keys() <= ours["overall"].keys()
    # LeRobot names the group after the task, and we after --env.type.
    assert theirs["per_group"]["PushT-v0"].keys() <= ours["per_group"]["pusht"].keys()
    (our_task,), (their_task,) = ours["per_task"], theirs["per_task"]
    assert their_task.pop("metrics").keys() <= our_task.pop("metrics").keys()
    assert their_task.pop("pc_success_ci95") == pytest.approx(our_task.pop("pc_success_ci95"), abs=1e-6)
    assert our_task.pop("failure_video") is None
    assert their_task | {"task": their_task["task_group"], "task_group": "pusht"} == our_task


@pytest.mark.parametrize("successes", [0, 3, 20])
def test_the_interval_is_lerobots(successes):
    from lerobot.utils.eval_stats import success_summary

    theirs = success_summary([True] * successes + [False] * (20 - successes))
    assert success_interval(successes, 20) == pytest.approx(theirs["pc_success_ci95"], abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "task"),
    [("pusht", "PushT-v0"), ("aloha", "AlohaInsertion-v0"), ("aloha", "AlohaTransferCube-v0")],
)
def test_the_usual_prompt_is_lerobots(kind, task):
    from lerobot.envs.configs import EnvConfig as Theirs

    theirs = Theirs.get_choice_class(kind)(task=task).sim_settings()["kwargs"]["instruction"]
    with closing(Simulators(EnvConfig(kind, task), EvalConfig())) as simulators:
        assert simulators.spec.usual_prompt == theirs
