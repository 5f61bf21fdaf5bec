"""How start-up, memory and the cost of a batch grow with the data, on one rank and on several.

    python -m benchmarks.scale [--episodes 1000 10000] [--ranks 1 2] [--joints 14] [--cameras 2] [--rounds 3]

The data is generated: episodes of 1,000 frames, with a video file for each episode and camera (links to one
file). Frames are decoded as needed, as they are on any dataset of this size. Start-up runs from opening the
dataset to the first batch, with statistics and fingerprint, and without imports. It is given as the CPU time
of all ranks together. Memory is what their proportional set sizes have grown by then, added up.
"""

import argparse
import itertools
import json
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness
from paceline.launch.supervisor import run_on_ranks

LENGTH, EPISODES_PER_TABLE = 1000, 100
CAMERAS = ("observation.images.top", "observation.images.wrist")
BATCH_SIZE, BATCHES, WORKERS = 32, 100, 4
SHARED_FILES = 2  # the rows and the videos' indexes, in memory
NOISE = 1.25
"""The ratio by which two timings of the same work differ on a busy machine."""


def write_template(root: Path, joints: int, cameras: tuple[str, ...]) -> Path:
    from paceline.data.lerobot.writer import DatasetWriter

    rng = np.random.default_rng(0)
    stripes = (np.arange(LENGTH)[:, None, None, None] + np.arange(64 * 3).reshape(64, 3)).astype(np.uint8)
    episode = {
        key: rng.normal(size=(LENGTH, joints)).astype(np.float32) for key in ("observation.state", "action")
    }
    episode |= dict.fromkeys(cameras, stripes.repeat(64, axis=1))
    return DatasetWriter(root, fps=30).write([episode | {"task": "sort"}])


def multiply(template: Path, root: Path, episodes: int) -> Path:
    """A dataset that repeats the template's one episode."""

    def place(name: str) -> Path:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    info = json.loads((template / "meta/info.json").read_text())
    listing = "meta/episodes/chunk-000/file-000.parquet"
    (record,) = pq.read_table(template / listing).to_pylist()
    rows, records = pq.read_table(next(template.glob("data/*/*"))), []
    for number, first in enumerate(range(0, episodes, EPISODES_PER_TABLE)):
        count = min(EPISODES_PER_TABLE, episodes - first)
        table = pa.concat_tables([rows] * count).drop_columns(["index", "episode_index"])
        index = first * LENGTH + np.arange(count * LENGTH)
        table = table.append_column("index", [index]).append_column("episode_index", [index // LENGTH])
        name = info["data_path"].format(chunk_index=0, file_index=number)
        pq.write_table(table, place(name), use_dictionary=False, compression="zstd")
    for episode in range(episodes):
        own = {"episode_index": episode, "data/file_index": episode // EPISODES_PER_TABLE}
        own |= {"dataset_from_index": episode * LENGTH, "dataset_to_index": (episode + 1) * LENGTH}
        for camera in filter(info["features"].get, CAMERAS):
            numbers = dict(zip(("chunk_index", "file_index"), divmod(episode, 1000), strict=True))
            own |= {f"videos/{camera}/{name}": value for name, value in numbers.items()}
            video = template / f"videos/{camera}/chunk-000/file-000.mp4"
            place(info["video_path"].format(video_key=camera, **numbers)).symlink_to(video)
        records.append(record | own)
    pq.write_table(pa.Table.from_pylist(records), place(listing))
    place("meta/info.json").write_text(
        json.dumps(info | {"total_episodes": episodes, "total_frames": episodes * LENGTH})
    )
    for name in ("meta/stats.json", "meta/tasks.parquet"):
        place(name).symlink_to(template / name)
    return root


def measure(root: str) -> None:
    """On each rank. Rank 0 alone computes the statistics, as in training."""
    from paceline.config.dataset import DatasetConfig
    from paceline.data.lerobot.dataset import open_dataset
    from paceline.data.prefetch import prefetch
    from paceline.data.storage.sharing import Sharing
    from paceline.distributed.world import join_world
    from paceline.features import Windows

    def memory_gb() -> float:
        world.barrier()  # a page's share depends on how many have mapped it
        return sum(world.gather(process.memory_full_info().pss)) / 1e9

    with join_world("cpu") as world:
        process = psutil.Process()
        files, before, start = process.num_fds(), memory_gb(), time.process_time()
        with world.patient(), (sharing := Sharing()).together(world.gather, world.rank):
            dataset = open_dataset(DatasetConfig(root=root, cache_gb=0), sharing=sharing)
            samples = dataset.samples(
                Windows(dict.fromkeys(dataset.features) | {"action": tuple(range(100))})
            )
            samples.prepare()
        assert world.from_main(lambda: dataset.stats_of(dataset.features) and dataset.fingerprint)
        stream = samples.sampler(seed=0)
        positions = itertools.count(world.rank * BATCH_SIZE, world.size * BATCH_SIZE)
        batches = prefetch(
            lambda p: samples.gather(stream.take(p, BATCH_SIZE)), positions, workers=WORKERS, depth=16
        )
        next(batches)
        ready, loaded, most_files = time.process_time(), memory_gb(), 0
        resumed = time.process_time()
        for _ in itertools.islice(batches, BATCHES):
            most_files = max(most_files, process.num_fds() - files)
        figures = {
            "batch_ms": 1000 * (time.process_time() - resumed) / BATCHES,
            "startup_s": sum(world.gather(ready - start)),
            "data_gb": loaded - before,
            "growth_mb": 1000 * (memory_gb() - loaded) / world.size,
            "builder_peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
            "open_files": most_files,
        }
        batches.close()
        if world.is_main:
            harness.report(**figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--episodes", type=int, nargs=2, default=[1000, 10_000])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--joints", type=int, default=14)
    parser.add_argument("--cameras", type=int, choices=range(len(CAMERAS) + 1), default=len(CAMERAS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return run_on_ranks(partial(measure, args.measure), args.ranks[0])

    def side(root: Path, ranks: int) -> harness.Figures:
        return harness.run("paceline", "-m", "benchmarks.scale", "--measure", root, "--ranks", ranks).figures

    missed = False
    with tempfile.TemporaryDirectory() as folder:
        template = write_template(Path(folder, "template"), args.joints, CAMERAS[: args.cameras])
        roots = {f"{n * LENGTH:,} frames": multiply(template, Path(folder, str(n)), n) for n in args.episodes}
        for ranks in args.ranks:
            print(f"Ranks: {ranks}")
            sides = {name: partial(side, root, ranks) for name, root in roots.items()}
            small, large = harness.alternate(sides, args.rounds).values()
            missed |= judge(small, large, args.episodes[1] / args.episodes[0])
    sys.exit(missed)


def judge(small: list[harness.Figures], large: list[harness.Figures], more: float) -> bool:
    """Prints the figures. True if one is over its limit."""
    ratios = {"startup_s": more * NOISE, "data_gb": more, "batch_ms": NOISE}
    ceilings = {"open_files": WORKERS + SHARED_FILES, "growth_mb": 50}
    missed = False
    for key, limit in (ratios | ceilings).items():
        value = harness.median_ratio(large, small, key) if key in ratios else harness.median(large, key)
        verdict = (
            f"{value:.2f}× for {more:g}× the data, limit {limit:g}×" if key in ratios else f"limit {limit}"
        )
        print(f"{key}: {harness.median(small, key):.3g} and {harness.median(large, key):.3g} ({verdict})")
        missed |= value > limit
    return missed


if __name__ == "__main__":
    main()
