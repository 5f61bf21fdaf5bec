"""Samples per second from the loader alone, against LeRobot's at its best decoder and worker count.

    python -m benchmarks.loading [--datasets g1_v30 pusht] [--rounds 3] [--seconds 2]

Both sides deliver shuffled batches with uint8 frames: ACT's windows on g1_v30, Diffusion's on pusht.
Each side's process stays alive and idle between its turns, so start-up isn't counted. Paceline runs with its
default threads; LeRobot with the best of each decoder and worker count, found in a trial before the rounds.

Paceline is timed uncached, over a first epoch that fills an empty cache, and cached. A GPU gets YUV and converts
it itself. A CPU keeps RGB while all frames fit, and otherwise YUV.
"""

import argparse
import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks import harness

WORKLOADS = {  # batch size, observation offsets, action offsets
    "g1_v30": (8, None, range(100)),
    "pusht": (64, (-1, 0), range(-1, 15)),
}
FLOORS = {"g1_v30": {"uncached": 2, "cached": 30}, "pusht": {"uncached": 1.5, "cached": 30}}
SETTINGS = ("uncached", "uncached for a GPU", "first epoch", "cached", "cached as YUV", "cached for a GPU")
PREFETCH_FACTOR = 4
WARM_UP_S = 0.5  # for workers to start and decoders to open, and for the first touch of the cache's pages


def measure(batches: Iterator, batch_size: int, seconds: float, ahead: int) -> float:
    """The clock starts once the loader is warm, and stops on a whole number of its workers' turns."""

    def rate(duration: float) -> float:
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < duration:
            count += sum(1 for _ in itertools.islice(batches, max(ahead, 1)))
        return count * batch_size / (time.perf_counter() - start)

    rate(WARM_UP_S)
    return rate(seconds)


def paceline_rate(name: str, setting: str, seconds: float, cache_dir: str) -> float:
    from paceline.config.dataset import DatasetConfig
    from paceline.config.train import TrainConfig
    from paceline.data.cache.background import Background
    from paceline.data.lerobot.dataset import open_dataset
    from paceline.data.prefetch import prefetch
    from paceline.features import Windows

    size, observed, actions = WORKLOADS[name]
    budget = {"cache_gb": 0} if setting.startswith("uncached") else {}
    if setting == "first epoch":
        shutil.rmtree(cache_dir := f"{cache_dir}/new", ignore_errors=True)
    dataset = open_dataset(DatasetConfig(root=str(harness.DATA / name), cache_dir=cache_dir, **budget))
    samples = dataset.samples(Windows(dict.fromkeys(dataset.features, observed) | {"action": tuple(actions)}))
    with_planes, cores = samples.with_planes(samples.planes()), len(os.sched_getaffinity(0))
    (with_planes if setting.endswith(("YUV", "GPU")) else samples).prepare()
    if is_cached := setting.startswith("cached"):
        Background(samples.fill(part, cores) for part in range(cores)).wait()
    assert ("camera cached" in samples.describe()) == is_cached, samples.describe()
    samples = with_planes if setting.endswith("GPU") else samples
    stream, workers = samples.sampler(seed=0), TrainConfig.num_workers
    batches = prefetch(
        lambda position: samples.gather(stream.take(position, size)),
        itertools.count(0, size),
        workers=workers,
        depth=workers * PREFETCH_FACTOR,
    )
    if setting == "first epoch":
        start = time.perf_counter()
        count = sum(1 for _ in itertools.islice(batches, len(samples) // size))
        rate = count * size / (time.perf_counter() - start)
    else:
        rate = measure(batches, size, seconds, workers)
    batches.close()
    samples.close()
    return rate


def lerobot_rate(name: str, setting: str, seconds: float, cache_dir: str) -> float:
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    size, observed, actions = WORKLOADS[name]
    backend, workers = setting.split()[0], int(setting.split()[1])
    info = json.loads((harness.DATA / name / "meta/info.json").read_text())
    windows = {key: observed for key in info["features"] if observed and key.startswith("observation")}
    deltas = {
        key: [i / info["fps"] for i in offsets] for key, offsets in (windows | {"action": actions}).items()
    }
    dataset = LeRobotDataset(
        "a/b", harness.DATA / name, delta_timestamps=deltas, video_backend=backend, return_uint8=True
    )
    warnings.filterwarnings("ignore", "This DataLoader will create")
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
    ahead = {"prefetch_factor": PREFETCH_FACTOR, "multiprocessing_context": "fork"} if workers else {}
    loader = torch.utils.data.DataLoader(dataset, size, sampler=sampler, num_workers=workers, **ahead)
    return measure(iter(loader), size, seconds, workers)


def copy_rate(name: str, seconds: float) -> harness.Figures:
    """The cache's limit: samples a second that all cores can copy within memory, doing nothing else."""
    size, observed, _ = WORKLOADS[name]
    features = json.loads((harness.DATA / name / "meta/info.json").read_text())["features"].values()
    pixels = sum(math.prod(each["shape"]) for each in features if each["dtype"] == "video")
    batch_bytes = size * pixels * (len(observed) if observed else 1)
    source = np.ones((2**30 // batch_bytes, batch_bytes), np.uint8)
    cores = len(os.sched_getaffinity(0))

    def copies(part: np.ndarray) -> Iterator[None]:
        targets = itertools.cycle(np.ones_like(part[: PREFETCH_FACTOR * 2]))
        return map(np.copyto, targets, itertools.cycle(part))

    with ThreadPoolExecutor(cores) as pool:
        rates = pool.map(lambda part: measure(copies(part), size, seconds, 1), np.array_split(source, cores))
        return {"samples_per_s": sum(rates)}


def decoder_rate(name: str, seconds: float) -> harness.Figures:
    """The limit without a cache: all cores decoding each sample from its key frame on, doing nothing else."""
    import av

    _, observed, _ = WORKLOADS[name]
    with av.open(str(min((harness.DATA / name).rglob("*.mp4")))) as container:
        stream = container.streams.video[0]
        codec, extradata = stream.codec_context.name, stream.codec_context.extradata
        packets = [packet for packet in container.demux(stream) if packet.size]
    keys = np.maximum.accumulate([number * packet.is_keyframe for number, packet in enumerate(packets)])
    reach, cores = -min(observed or [0]), len(os.sched_getaffinity(0))

    def decodes(seed: int) -> Iterator[list]:
        decoder = av.CodecContext.create(codec, "r")
        decoder.extradata, decoder.thread_count = extradata, 1
        for last in itertools.cycle(np.random.default_rng(seed).permutation(np.arange(reach, len(packets)))):
            yield [decoder.decode(packet) for packet in packets[keys[last - reach] : last + 1]]

    with ThreadPoolExecutor(cores) as pool:
        return {
            "samples_per_s": sum(pool.map(lambda seed: measure(decodes(seed), 1, seconds, 1), range(cores)))
        }


def serve(side: str, cache_dir: str) -> None:
    """Answer each request on standard input with a rate. LeRobot's decoders can't cross a fork once open."""
    rate = {"paceline": paceline_rate, "lerobot": lerobot_rate}[side]
    for line in sys.stdin:
        harness.report(samples_per_s=rate(*json.loads(line), cache_dir))
        if side == "lerobot":
            from lerobot.datasets.video_utils import _default_decoder_cache

            _default_decoder_cache.clear()


def start(side: str, cache_dir: str) -> tuple[subprocess.Popen, Callable[..., harness.Figures]]:
    command = [harness.PYTHON[side], "-m", "benchmarks.loading", "--serve", side, cache_dir]
    process = subprocess.Popen(
        command, cwd=harness.ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def ask(*request: object) -> harness.Figures:
        print(json.dumps(request), file=process.stdin, flush=True)
        for line in process.stdout:
            if "samples_per_s" in line:
                return json.loads(line[line.index("{") :])
        sys.exit(f"The {side} side failed.")

    return process, ask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--datasets", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*args.serve)

    harness.print_hardware()
    counts = sorted({0, 4, len(os.sched_getaffinity(0))})
    settings = [f"{backend} {workers}" for backend in ("torchcodec", "pyav") for workers in counts]
    missed = False
    with tempfile.TemporaryDirectory() as cache_dir:
        (ours, paceline), (theirs, lerobot) = (start(side, cache_dir) for side in ("paceline", "lerobot"))
        with ours, theirs:
            for name in args.datasets:
                trial = {
                    setting: lerobot(name, setting, args.seconds / 2)["samples_per_s"] for setting in settings
                }
                best = max(trial, key=trial.get)
                print(f"{name}: LeRobot by decoder and workers:", {k: round(v) for k, v in trial.items()})
                sides = {mode: partial(paceline, name, mode, args.seconds) for mode in SETTINGS}
                sides["copying"] = partial(copy_rate, name, args.seconds / 2)
                sides["decoding"] = partial(decoder_rate, name, args.seconds / 2)
                results = harness.alternate(
                    {"lerobot": partial(lerobot, name, best, args.seconds)} | sides, args.rounds
                )
                for mode in SETTINGS:
                    floor = FLOORS[name].get(mode)
                    ratio = harness.median_ratio(results[mode], results["lerobot"], "samples_per_s")
                    rates = (harness.median(results[side], "samples_per_s") for side in (mode, "lerobot"))
                    missed |= ratio < (floor or 0)
                    print("{} {}: {:.0f} samples/s against {:.0f}".format(name, mode, *rates), end="")
                    print(f" ({best}): {ratio:.1f}×" + f" (floor {floor}×)" * bool(floor), flush=True)
                share = harness.median_ratio(results["cached"], results["copying"], "samples_per_s")
                print(f"{name} cached: {share:.0%} of the rate at which memory can be copied")
                share = harness.median_ratio(results["uncached"], results["decoding"], "samples_per_s")
                most = harness.median_ratio(results["decoding"], results["lerobot"], "samples_per_s")
                print(f"{name} uncached: {share:.0%} of the rate of the decoder alone, which is {most:.1f}×")
    sys.exit(missed)


if __name__ == "__main__":
    main()
