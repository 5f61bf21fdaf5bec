"""What a folder of `paceline eval` holds: scores by task, videos, and the settings behind them."""

import base64
import contextlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

from paceline.config import text
from paceline.errors import UserError

logger = logging.getLogger(__name__)

EVAL_INFO, HELD_OUT, EVAL_CONFIG = "eval_info.json", "held_out.json", "eval_config.json"
FIRST_VIDEOS = 4
VIDEO_BYTES = 20_000_000
_READ_OR_IDLE = (
    *("checkpoint", "training", "policy", "env", "eval", "ema"),
    *("compare", "nproc", "output_dir", "job_name"),
)
"""Of eval_config.json, what is read by name or leaves the scores alone. All else parts two evaluations."""


def read_json(file: Path) -> dict[str, Any]:
    if not isinstance(content := text.read_json(file), dict):
        raise UserError(f"{file} is damaged: it holds no JSON object. Mend it or take it out.")
    return content


@contextlib.contextmanager
def reading(file: Path) -> Iterator[dict[str, Any]]:
    """The file's content. What turns out to be missing from it is blamed on the file."""
    content = read_json(file)
    try:
        yield content
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{file} is damaged: {error!r}. Mend it or take it out.") from None


@dataclass(frozen=True)
class Success:
    percent: float
    episodes: int
    interval: tuple[float, ...]
    """95%. Empty in files that are older than the intervals."""


@dataclass(frozen=True)
class Video:
    file: Path
    task: str
    success: bool
    seed: int | None
    prompt: str

    @property
    def data(self) -> str:
        return base64.b64encode(self.file.read_bytes()).decode()


@dataclass(frozen=True)
class Rollouts:
    successes: dict[tuple[str, ...], Success]
    """() is the whole, (suite,) a suite and (suite, task) a task."""
    rewards: dict[str, float]
    failures: list[Video]
    """One for each task that has one."""
    first_episodes: list[Video]


def read_rollouts(file: Path) -> Rollouts:
    with reading(file) as info:
        tasks, overall = info["per_task"], info["overall"]
        successes: dict[tuple[str, ...], Success] = {(): _success(overall, tasks)}
        for suite, summary in info["per_group"].items():
            own = [task for task in tasks if task["task_group"] == suite]
            successes[suite,] = _success(summary, own)
            successes |= {(suite, _name(task, own)): _success(task, [task]) for task in own}
        filmed = [
            [_video(file, task, path) for path in task["metrics"].get("video_paths", ())] for task in tasks
        ]
        failures = [_video(file, task, task["failure_video"]) for task in tasks if task.get("failure_video")]
        # Each task's first video comes before any task's second.
        firsts = [video for turn in zip_longest(*filmed) for video in turn if video and video not in failures]
        shown = _within_limit([*filter(None, failures), *firsts[:FIRST_VIDEOS]])
        return Rollouts(
            successes if overall.get("reports_success", True) else {},
            {name: float(overall[name]) for name in ("avg_max_reward", "avg_sum_reward")},
            [video for video in shown if video in failures],
            [video for video in shown if video not in failures],
        )


def _name(task: dict[str, Any], suite: list[dict[str, Any]]) -> str:
    """With its number only where the name is missing or repeated."""
    name = task.get("task")
    is_unique = name and [other.get("task") for other in suite].count(name) == 1
    return str(name) if is_unique else f"{task['task_id']} {name or ''}".strip()


def _success(summary: dict[str, Any], tasks: list[dict[str, Any]]) -> Success:
    won = [bool(each) for task in tasks for each in task["metrics"]["successes"]]
    low_and_high = summary.get("pc_success_ci95")
    interval = (float(low_and_high[0]), float(low_and_high[1])) if low_and_high else ()
    return Success(100 * fmean(won), len(won), interval)


def _video(file: Path, task: dict[str, Any], written: str) -> Video | None:
    """Looked for in this folder alone, which may have moved, or come from someone else."""
    if not (found := re.search(r"(?:^|/)videos/((?:[^/]+/)?\w+_episode_(\d+)\.mp4)$", written)):
        return None
    videos, episodes, index = file.parent / "videos", task["metrics"], int(found[2])
    if ".." in PurePath(found[1]).parts or not (path := videos / found[1]).is_file():
        return None
    seed, prompt = (episodes[name][index] if name in episodes else None for name in ("seeds", "prompts"))
    return Video(path, _name(task, [task]), bool(episodes["successes"][index]), seed, prompt or "")


def _within_limit(videos: list[Video]) -> list[Video]:
    room = VIDEO_BYTES
    for count, video in enumerate(videos):
        if (room := room - video.file.stat().st_size) < 0:
            logger.warning("%s and the videos after it are left out, to keep the page small.", video.file)
            return videos[:count]
    return videos


def scores_of(folder: Path, rollouts: Rollouts | None) -> dict[str, Any]:
    """By the names that a run logs them under."""
    if rollouts is None:
        with reading(folder / HELD_OUT) as results:
            return dict(results["metrics"])
    suites = sum(len(key) == 1 for key in rollouts.successes)
    tasks = sum(len(key) == 2 for key in rollouts.successes)
    successes = {
        "/".join(("eval/pc_success", *key)): success.percent
        for key, success in rollouts.successes.items()
        if not key or (suites, tasks)[len(key) - 1] > 1
    }
    return successes | {f"eval/{name}": value for name, value in rollouts.rewards.items()}


def settings_of(folder: Path) -> dict[str, Any]:
    """Those of the checkpoint's training, under those of the evaluation."""
    if not (folder / EVAL_CONFIG).is_file():
        return {"checkpoint": f"that of {folder}"}  # unknown, and so like no other
    with reading(folder / EVAL_CONFIG) as asked:
        training, weights = asked.get("training") or {}, PurePath(asked["checkpoint"])
        # An evaluation's pretrained_path is the checkpoint, where the training's is what that was tuned from.
        policy = {
            name: value for name, value in asked["policy"].items() if not name.startswith("pretrained_")
        }
        checkpoint = str(weights)
        if training and weights.parent.name.isdecimal():
            # Each seed has its best at another step.
            is_best = PurePath(asked["policy"]["pretrained_path"]).parts[-2:].count("best")
            checkpoint = "best" if is_best else f"step {int(weights.parent.name):,}"
            checkpoint += ", averaged" * weights.name.endswith("_ema")
        own = {name: asked.get(name) for name in ("env", "eval")}
        own["evaluation"] = {name: value for name, value in asked.items() if name not in _READ_OR_IDLE}
        return training | own | {"policy": training.get("policy", {}) | policy, "checkpoint": checkpoint}
