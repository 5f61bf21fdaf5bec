"""Small, real datasets for every area's tests."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from paceline.data.lerobot.writer import DatasetWriter, Encoding, VideoFile, is_camera

CAMERA = "observation.images.top"


class PngWriter(DatasetWriter):
    """Keeps the cameras as images in the tables."""

    def _declare(self, key, values):
        declared = super()._declare(key, values)
        return declared | {"dtype": "image"} if declared.pop("info", None) else declared

    def _column(self, values):
        if not is_camera(values):
            return super()._column(values)
        cells = []
        for pixels in values:
            buffer = io.BytesIO()
            Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
            cells.append({"bytes": buffer.getvalue(), "path": None})
        return pa.array(cells, pa.struct([("bytes", pa.binary()), ("path", pa.string())]))


def write_dataset(root, episodes, *, fps, storage="video", names=None, encoding=None, episodes_per_file=100):
    writer = {"video": DatasetWriter, "png": PngWriter}[storage]
    return writer(Path(root), fps, names or {}, encoding or Encoding(), episodes_per_file).write(episodes)


def write_video(path, frames, fps, encoding):
    video = VideoFile(path, fps, encoding)
    video.append(frames)
    video.close()


def all_stats(dataset):
    return dataset.stats_of(dataset.features)


def make_frames(rng, length, size):
    """Drifting colour waves: smooth enough to survive compression, and no two frames are alike."""
    y, x = np.meshgrid(np.linspace(0, 1, size[0]), np.linspace(0, 1, size[1]), indexing="ij")
    slope_y, slope_x = rng.uniform(-5, 5, (2, 3))
    drift = rng.uniform(0, 6, 3) + np.arange(length)[:, None] * rng.uniform(0.4, 0.9, 3)
    phase = y[..., None] * slope_y + x[..., None] * slope_x + drift[:, None, None, :]
    return (128 + 100 * np.sin(phase)).astype(np.uint8)


def make_episodes(
    *,
    lengths=(12, 9, 15),
    cameras=(CAMERA,),
    size=(32, 32),
    env_state=False,
    state_dim=4,
    action_dim=3,
    env_dim=5,
    tasks=("pick up the cube",),
    seed=0,
):
    """Episodes for `write_dataset`. The action follows from the state, and the tasks alternate."""
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(state_dim, action_dim))
    episodes = []
    for number, length in enumerate(lengths):
        state = rng.normal(size=state_dim) + rng.normal(scale=0.3, size=(length, state_dim)).cumsum(axis=0)
        episode = {"observation.state": (2 * state + 1).astype(np.float32)}
        if env_state:
            episode["observation.environment_state"] = rng.uniform(0, 50, (length, env_dim)).astype(
                np.float32
            )
        episode |= {camera: make_frames(rng, length, size) for camera in cameras}
        episode["action"] = (state @ mixing - 2).astype(np.float32)
        episodes.append(episode | {"task": tasks[number % len(tasks)]})
    return episodes


def make_dataset(root, *, storage="video", fps=10, episodes_per_file=2, encoding=None, **content) -> Path:
    """A v3.0 dataset. `content` goes to `make_episodes`; cameras are full keys, and () is state only."""
    episodes = make_episodes(**content)
    names = {
        key: [f"joint_{i}" for i in range(episodes[0][key].shape[1])]
        for key in ("observation.state", "action")
    }
    return write_dataset(
        root,
        episodes,
        fps=fps,
        storage=storage,
        names=names,
        encoding=encoding,
        episodes_per_file=episodes_per_file,
    )
