"""Rollouts of one ACT checkpoint, here and in lerobot-eval."""

import json
import statistics
import sys

import pytest

from paceline.cli.main import main
from paceline.features import STATE, Feature, FeatureType
from tests.eval.support import KEYPOINT_FEATURES, make_predictor, pusht_stats, save

pytestmark = pytest.mark.oracle

PIXEL_FEATURES = {
    STATE: KEYPOINT_FEATURES[STATE],
    "observation.image": Feature(FeatureType.VISUAL, (3, 96, 96)),
    "action": KEYPOINT_FEATURES["action"],
}
KEYPOINTS = "--env.obs_type=environment_state_agent_pos"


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
    assert theirs["per_group"]["pusht"].keys() <= ours["per_group"]["pusht"].keys()
    (our_task,), (their_task,) = ours["per_task"], theirs["per_task"]
    assert their_task.pop("metrics").keys() <= our_task.pop("metrics").keys()
    assert their_task | {"task": "PushT-v0"} == our_task
