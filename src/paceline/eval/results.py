"""Scores of finished episodes, in the shape of LeRobot's eval_info.json."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any

from paceline.envs.interface import Task
from paceline.envs.player import Episode

_Z = NormalDist().inv_cdf(0.975)


def success_interval(successes: int, episodes: int) -> tuple[float, float]:
    """Wilson's 95% interval in percent. Unlike the normal one, it has a width at 0% and at 100%."""
    centre = successes + _Z**2 / 2
    spread = _Z * math.sqrt(successes * (episodes - successes) / episodes + _Z**2 / 4)
    low, high = (100 * bound / (episodes + _Z**2) for bound in (centre - spread, centre + spread))
    return (low if successes else 0.0), (high if successes < episodes else 100.0)


def eval_info(episodes: Sequence[Episode], tasks: Sequence[Task], seconds: float) -> dict[str, Any]:
    """`tasks` have their groups and ids."""
    by_task: dict[int, list[Episode]] = {}
    by_group: dict[str | None, list[Episode]] = {}
    for episode in episodes:
        by_task.setdefault(episode.start.task, []).append(episode)
        by_group.setdefault(tasks[episode.start.task].group, []).append(episode)
    timing = {"eval_s": seconds, "eval_ep_s": seconds / len(episodes)}
    return {
        "per_task": [_task_info(task, by_task[place]) for place, task in enumerate(tasks)],
        "per_group": {group: _summary(own) | _videos(own) for group, own in by_group.items()},
        "overall": _summary(episodes) | timing | _videos(episodes),
    }


def table_lines(info: dict[str, Any]) -> list[str]:
    """The success in each task and in each suite, where there is more than one of them."""
    tasks, rows = info["per_task"], []
    for suite, summary in info["per_group"].items():
        own = [task for task in tasks if task["task_group"] == suite]
        rows += [
            ("Task", task, f"{task['task_id']} {task['task']}" if own[1:] else task["task"]) for task in own
        ]
        rows += [("Suite", summary, suite)] * (1 < len(own) < len(tasks))
    if len(tasks) == 1 or not info["overall"]["reports_success"]:
        return []
    width = len(str(info["overall"]["n_episodes"]))
    lines = []
    for kind, scores, name in rows:
        low, high = scores["pc_success_ci95"]
        count = f"{scores['n_success']:{width}} of {scores['n_episodes']:<{width}}"
        lines.append(f"{kind:11}{scores['pc_success']:5.1f}% ({low:5.1f} to {high:5.1f})  {count}  {name}")
    return lines


def success_line(overall: dict[str, Any]) -> str:
    return "Success    {pc_success:.1f}% (95% interval {pc_success_low:.1f} to {pc_success_high:.1f})".format(
        **overall
    )


def _task_info(task: Task, episodes: Sequence[Episode]) -> dict[str, Any]:
    rows = [
        {
            "episode_ix": episode.start.number,
            "sum_reward": math.fsum(episode.rewards),
            "max_reward": max(episode.rewards),
            "success": bool(episode.success),
            "seed": episode.start.seed,
        }
        for episode in episodes
    ]
    metrics = {
        "sum_rewards": [row["sum_reward"] for row in rows],
        "max_rewards": [row["max_reward"] for row in rows],
        "successes": [row["success"] for row in rows],
        "seeds": [row["seed"] for row in rows],
        "lengths": [len(episode.rewards) for episode in episodes],
        "prompts": [episode.prompt for episode in episodes],
        "per_episode": rows,
    }
    names = {"task_group": task.group, "task_id": task.id, "task": task.name}
    failures = (str(each.video) for each in episodes if each.video and each.success is False)
    failure = {"failure_video": next(failures, None)}
    return names | {"metrics": metrics | _videos(episodes)} | _counts(episodes) | failure


def _summary(episodes: Sequence[Episode]) -> dict[str, Any]:
    counts = _counts(episodes)
    low, high = counts["pc_success_ci95"]
    return {
        "avg_sum_reward": fmean(math.fsum(episode.rewards) for episode in episodes),
        "avg_max_reward": fmean(max(episode.rewards) for episode in episodes),
        **counts,
        "pc_success_low": low,
        "pc_success_high": high,
        "reports_success": any(episode.success is not None for episode in episodes),
    }


def _counts(episodes: Sequence[Episode]) -> dict[str, Any]:
    successes = sum(bool(episode.success) for episode in episodes)
    return {
        "n_episodes": len(episodes),
        "n_success": successes,
        "pc_success": 100 * successes / len(episodes),
        "pc_success_ci95": list(success_interval(successes, len(episodes))),
    }


def _videos(episodes: Sequence[Episode]) -> dict[str, Any]:
    return {"video_paths": [str(each.video) for each in episodes if each.video], "predicted_video_paths": []}
