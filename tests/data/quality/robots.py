"""Demonstrations by a make-believe arm, with all that real ones have to trip a detector."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from paceline.features import ACTION, STATE, TASK

FPS = 10
TOP, WRIST = "observation.images.top", "observation.images.wrist"
NAMES = ["shoulder", "elbow", "wrist", "unused", "noisy", "tool"]


def demonstrate(seed, *, task="stack", length=60, deltas=False, cameras=()):
    """Three joints that swing, a constant one, one that shows only noise, and a gripper that isn't called so."""
    rng = np.random.default_rng(seed)
    length = round(length * rng.uniform(0.9, 1.1))
    time = np.linspace(0, 1, length + 2)[:, None]
    phases = np.array([0.2, 2.2, 3.6]) + (task != "stack") * 2 + rng.normal(0, 0.1, 3)
    arm = np.sin(time * [7, 9, 11] + phases) * [90, 0.5, 1] * rng.uniform(0.9, 1.1, 3) + [0, 2, -3]
    tool = (time > rng.uniform(0.3, 0.4)) & (time < rng.uniform(0.7, 0.8))
    path = np.hstack([arm, np.full_like(time, 7), rng.normal(0, 1e-3, time.shape), tool])
    state, action = path[:-2], path[2:].copy()
    if deltas:
        action[:, :5] = np.diff(path, axis=0)[:-1, :5]
    episode = {STATE: state.astype(np.float32), ACTION: action.astype(np.float32), TASK: task}
    return episode | {camera: film(state, camera) for camera in cameras}


def film(state, camera):
    """A bright spot that two of the joints move, over a background of the camera's own."""
    y, x = np.mgrid[0:32, 0:32] / 32
    centre_x, centre_y = (0.5 + 0.35 * each[:, None, None] for each in (state[:, 0] / 90, state[:, 2] + 3))
    spot = np.exp(-((x - centre_x) ** 2 + (y - centre_y) ** 2) / 0.02)
    background = np.stack([x, y, x * y] if camera == TOP else [1 - y, 0 * x, 1 - x], axis=-1)
    return (40 + 90 * background + 120 * spot[..., None]).astype(np.uint8)


def replayed(episode, frames):
    """With these frames of it, in this order."""
    return {key: value if key == TASK else value[frames] for key, value in episode.items()}


def waiting(episode, before=0, after=0):
    length = len(episode[ACTION])
    return replayed(episode, np.arange(-before, length + after).clip(0, length - 1))


def write_score(root, name, *, seed=0, episodes=None):
    """As `lerobot-score` does. Progress stalls and slips now and then; `steady` never does."""
    rows = pq.read_table(root / "data", columns=["index", "episode_index", "frame_index"])
    rows = rows if episodes is None else rows.filter(pc.field("episode_index").isin(episodes))
    steps = np.random.default_rng(seed).normal(0.001, 0.004, len(rows))
    signals = {"progress": steps.cumsum(), "steady": np.arange(len(rows)) / 10, "cost": steps}
    info = {"signals": {signal: {"greater_is_better": signal != "cost"} for signal in signals}}
    metadata = {"lerobot.scores.info": json.dumps(info), "lerobot.scores.dataset": "{}"}
    table = pa.table(
        rows.to_pydict() | {key: np.float32(each) for key, each in signals.items()}, metadata=metadata
    )
    (root / "scores").mkdir(exist_ok=True)
    pq.write_table(table, root / f"scores/{name}.parquet")
