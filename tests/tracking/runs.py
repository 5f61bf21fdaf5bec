"""Run folders made by hand, with the values that a test wants to see again."""

import json

import numpy as np

from paceline.config.serialization import encode
from paceline.config.train import TrainConfig
from paceline.envs.video import VideoWriter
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


def make_run(folder, rows, **settings):
    write_json(folder / "config.json", encode(TrainConfig(ACTConfig(), **settings)))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def add_rollouts(folder, step, prompt):
    episodes = {"successes": [True, False, False], "seeds": [7, 8, 9], "prompts": [prompt] * 3}
    write_json(folder / f"eval/step_{step:06d}/eval_info.json", {"per_task": [{"metrics": episodes}]})
    for index in (0, 1):
        write_video(folder / f"eval/step_{step:06d}/videos/eval_episode_{index}.mp4")


def add_validation(folder, step, task, joints):
    example = {"index": 0, "task": task, "predicted": [[0, 1], [1, None]], "demonstrated": [[0, 2], [2, 2]]}
    record = {
        "joints": joints,
        "action_error": dict(zip(joints, (0.5, None), strict=True)),
        "examples": [example],
    }
    write_json(folder / f"validation/step_{step:06d}.json", record)
