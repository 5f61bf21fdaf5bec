"""Run folders made by hand, with the values that a test wants to see again."""

import json
from types import SimpleNamespace

import numpy as np

from paceline.config.serialization import encode
from paceline.config.train import TrainConfig
from paceline.envs.interface import Task
from paceline.envs.video import VideoWriter
from paceline.eval.results import eval_info
from paceline.policies.act.config import ACTConfig


def write_video(path, size=(48, 64)):
    writer = VideoWriter(10)
    for shade in range(0, 250, 50):
        writer.add(path, np.full((*size, 3), shade, np.uint8))
    writer.end_video()
    writer.flush()
    writer.close()
    return path


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def make_run(folder, rows, policy=None, **settings):
    write_json(folder / "config.json", encode(TrainConfig(policy or ACTConfig(), **settings)))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_rollouts(folder, outcomes, prompt="", filmed=2):
    """`outcomes` has the successes of each (suite, task), of which the first episodes are filmed."""
    tasks, episodes = [], []
    for place, ((suite, name), successes) in enumerate(outcomes.items()):
        tasks.append(Task(name, 1, group=suite, id=place))
        for number, success in enumerate(successes):
            video = folder / f"videos/{suite}_{place}/eval_episode_{number}.mp4"
            episodes.append(
                SimpleNamespace(
                    start=SimpleNamespace(task=place, number=number, seed=7 + number),
                    rewards=[float(success)],
                    success=bool(success),
                    prompt=prompt,
                    video=write_video(video) if number < filmed else None,
                )
            )
    write_json(folder / "eval_info.json", eval_info(episodes, tasks, seconds=1))
    return folder


def add_rollouts(folder, step, prompt):
    write_rollouts(folder / f"eval/step_{step:06d}", {("toy", "reach"): [1, 0, 0]}, prompt)


def add_validation(folder, step, task, joints):
    example = {"index": 0, "task": task, "predicted": [[0, 1], [1, None]], "demonstrated": [[0, 2], [2, 2]]}
    record = {
        "joints": joints,
        "action_error": dict(zip(joints, (0.5, None), strict=True)),
        "examples": [example],
    }
    write_json(folder / f"validation/step_{step:06d}.json", record)
