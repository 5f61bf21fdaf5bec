"""Datasets of many files, a Hub that watches the disk, and a stream read without a model."""

import contextlib
import fcntl
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from paceline.config.dataset import DatasetConfig
from paceline.data.lerobot.dataset import open_dataset
from paceline.data.prefetch import prefetch
from paceline.data.streaming.dataset import open_stream
from paceline.features import Windows
from tests.data.support import TASKS, edit_info, lossless, write_lines
from tests.data.synthetic import make_episodes, write_dataset
from tests.mock_hub import Trouble

TOP, WRIST = CAMERAS = ("observation.images.top", "observation.images.wrist")
LISTING = "meta/episodes/chunk-000/file-000.parquet"


def noisy_episodes(count, cameras=CAMERAS):
    """Noise doesn't compress, so a few small frames make a file much larger than its table."""
    rng = np.random.default_rng(0)
    episodes = make_episodes(lengths=rng.integers(5, 9, count).tolist(), cameras=(), tasks=TASKS)
    for episode in episodes:
        episode |= {
            key: rng.integers(256, size=(len(episode["action"]), 32, 32, 3), dtype=np.uint8)
            for key in cameras
        }
    return episodes


def write_uneven(root, count):
    """v3, with files of 7 episodes for the rows, of 2 for one camera and of 3 for the other."""
    episodes = noisy_episodes(count)
    write_dataset(root, _without(episodes, *CAMERAS), fps=10, episodes_per_file=7)
    listing = pq.read_table(root / LISTING)
    for key, other, per_file in ((TOP, WRIST, 2), (WRIST, TOP, 3)):
        part = root.with_name("part")
        write_dataset(
            part, _without(episodes, other), fps=10, encoding=lossless(), episodes_per_file=per_file
        )
        shutil.move(part / "videos" / key, _place(root / "videos" / key))
        own = pq.read_table(part / LISTING)
        for name in filter(lambda name: name.startswith("videos/"), own.column_names):
            listing = listing.append_column(name, own[name])
        with edit_info(root) as info, edit_info(part) as theirs:
            info["features"][key], info["video_path"] = theirs["features"][key], theirs["video_path"]
        shutil.rmtree(part)
    pq.write_table(listing, root / LISTING)
    return root


def write_v2(root, count):
    episodes = noisy_episodes(count, [TOP])
    write_dataset(root, episodes, fps=10, encoding=lossless(), episodes_per_file=1)
    for path in [*root.glob("data/*/*"), *root.glob("videos/*/*/*")]:
        path.rename(path.with_stem(f"episode_{int(path.stem[5:]):06d}"))
    shutil.rmtree(root / "meta/episodes")
    listed = [
        {"episode_index": n, "tasks": [e["task"]], "length": len(e[TOP])} for n, e in enumerate(episodes)
    ]
    write_lines(root / "meta/episodes.jsonl", listed)
    with edit_info(root) as info:
        info["codebase_version"] = "v2.1"
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/{video_key}/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.mp4"
    return root


def write_images(root, count):
    return write_dataset(root, noisy_episodes(count, [TOP]), fps=10, storage="png", episodes_per_file=3)


def _without(episodes, *keys):
    return [{key: value for key, value in episode.items() if key not in keys} for episode in episodes]


def _place(path):
    path.parent.mkdir(exist_ok=True)
    return path


def size_of(root):
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


class DiskWatch:
    """For `MockHub.trouble`: at each request it notes what `du` would say of the streams' folder."""

    def __init__(self, folder, trouble=lambda method, path: Trouble()):
        self.folder, self.trouble, self.peak = Path(folder), trouble, 0

    def __call__(self, method, path):
        self.look()
        return self.trouble(method, path)

    def look(self):
        """Under the streams' locks, since a file that is counted and then deleted would count beside its heir."""
        blocks = {}
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            for lock in self.folder.glob("*/lock"):
                fcntl.flock(stack.enter_context(lock.open()), fcntl.LOCK_EX)
            for path in self.folder.rglob("*"):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    blocks[status.st_ino] = max(512 * status.st_blocks, status.st_size)
        self.peak = max(self.peak, sum(blocks.values()))
        return self.peak


class Alone:
    signal = 0

    def from_main(self, compute):
        return compute()

    def patient(self):
        return contextlib.nullcontext()

    def stop_signal(self):
        return self.signal


@contextlib.contextmanager
def streamed(cache, budget, *, run="run", settled=None, ranks=None, timeout_s=60.0, **flags):
    config = DatasetConfig(
        streaming=True, streaming_byte_budget_gb=budget / 1e9, cache_dir=str(cache), **flags
    )
    with contextlib.ExitStack() as stack:
        opener = open_stream(config, Path(run), settled or {}, ranks or Alone(), timeout_s, stack)
        yield open_dataset(config, opener=opener)


def samples_of(dataset):
    return dataset.samples(Windows(dict.fromkeys(dataset.features, (-1, 0))))


def batches(samples, positions, count, *, seed=0, workers=2, started=lambda: None):
    """(indices, batch) at each position, loaded as training does."""

    def load(position):
        indices = sampler.take(position, count)
        return indices, samples.gather(indices, position)

    sampler, end = samples.sampler(seed), samples.read_ahead(seed, positions, count)
    loaded = prefetch(load, positions, workers=workers, depth=8)
    started()
    try:
        yield from loaded
    finally:
        end()
        loaded.close()


def media_sent(hub):
    return {path: size for path, size in hub.sent.items() if path.endswith(".mp4")}
