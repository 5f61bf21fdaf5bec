"""Scores of finished episodes, in the shape of LeRobot's eval_info.json."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any

from paceline.envs.player import Episode

_Z = NormalDist().inv_cdf(0.975)


def success_interval(successes: int, episodes: int) -> tuple[float, float]:
    """Wilson's 95% interval in percent. Unlike the normal one, it has a width at 0% and at 100%."""
    centre = successes + _Z**2 / 2
    spread = _Z * math.sqrt(successes * (episodes - successes) / episodes + _Z**2 / 4)
    low, high = (100 * bound / (episodes + _Z**2) for bound in (centre - spread, centre + spread))
    return (low if successes else 0.0), (high if successes < episodes else 100.0)


def eval_info(episodes: Sequence[Episode], group: str, task: str, seconds: float) -> dict[str, Any]:
    sums = [math.fsum(episode.rewards) for episode in episodes]
    maxima = [max(episode.rewards) for episode in episodes]
    successes = [bool(episode.success) for episode in episodes]
    low, high = success_interval(sum(successes), len(episodes))
    counts = {
        "n_episodes": len(episodes),
        "n_success": sum(successes),
        "pc_success": 100 * sum(successes) / len(episodes),
        "pc_success_ci95": [low, high],
    }
    videos = {
        "video_paths": [str(episode.video) for episode in episodes if episode.video],
        "predicted_video_paths": [],
    }
    per_episode: dict[str, list[Any]] = {
        "sum_rewards": sums,
        "max_rewards": maxima,
        "successes": successes,
        "seeds": [episode.seed for episode in episodes],
        "lengths": [len(episode.rewards) for episode in episodes],
        "prompts": [episode.prompt for episode in episodes],
        "per_episode": [
            {
                "episode_ix": i,
                "sum_reward": sums[i],
                "max_reward": maxima[i],
                "success": successes[i],
                "seed": each.seed,
            }
            for i, each in enumerate(episodes)
        ],
    }
    summary = {
        "avg_sum_reward": fmean(sums),
        "avg_max_reward": fmean(maxima),
        **counts,
        "pc_success_low": low,
        "pc_success_high": high,
        "reports_success": any(episode.success is not None for episode in episodes),
    }
    return {
        "per_task": [
            {"task_group": group, "task_id": 0, "task": task, "metrics": per_episode | videos, **counts}
        ],
        "per_group": {group: summary | videos},
        "overall": summary | {"eval_s": seconds, "eval_ep_s": seconds / len(episodes)} | videos,
    }
