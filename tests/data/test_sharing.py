"""The ranks of a machine hold one copy of the rows and of the videos' indexes."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from paceline.config.dataset import DatasetConfig
from paceline.data.lerobot.dataset import open_dataset
from paceline.data.storage import sharing
from paceline.data.storage.sharing import Sharing
from tests.data.support import all_samples, assert_batches_equal, assert_twins, load, make_v3
from tests.training.support import around_steps, complete, flags, run_all


def on_threads(count, work):
    """`work(sharing, rank)` on ranks that are threads."""
    values, barrier = [None] * count, threading.Barrier(count, timeout=120)

    def gather(rank, value):
        values[rank] = value
        barrier.wait()
        seen = list(values)
        barrier.wait()
        return seen

    def one(rank):
        with (shared := Sharing()).together(partial(gather, rank), rank):
            return work(shared, rank)

    with ThreadPoolExecutor(count) as ranks:
        return list(ranks.map(one, range(count)))


def mapped_file(array):
    """The name and the inode of the file that an array lies in."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *name = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= array.ctypes.data < end:
            return [*name[:1], int(inode)]
    raise AssertionError("it is nowhere")


def test_one_rank_of_each_machine_builds(monkeypatch):
    def work(shared, rank):
        own = threading.Event()
        built, known = shared.once(lambda: (np.full(1000, rank), own), [own])
        assert known is own
        return built

    machines = iter("abacb")
    monkeypatch.setattr(sharing, "_machine", lambda: next(machines))
    arrays = on_threads(5, work)
    builders = [int(array[0]) for array in arrays]
    assert sorted(map(builders.count, set(builders))) == [1, 2, 2]
    assert all(builders.index(builder) == builder for builder in builders)
    assert len({(builder, *mapped_file(array)) for builder, array in zip(builders, arrays, strict=True)}) == 3


def test_a_rank_that_cannot_reach_the_copy_builds_its_own(monkeypatch):
    real = sharing._map
    monkeypatch.setattr(sharing, "_map", lambda address: real(f"{address}/none"))
    assert on_threads(2, lambda shared, rank: shared.once(lambda: rank)) == [0, 1]


@pytest.mark.parametrize("layout", ["v3", "v2", "png"])
def test_shared_data_is_the_same_data(originals, layout):
    def work(shared, rank):
        dataset = open_dataset(DatasetConfig(root=str(originals / layout), **chosen), sharing=shared)
        return dataset, all_samples(dataset.held_out), all_samples(dataset)

    chosen = {"eval_episodes": [1], "cache_gb": 0}
    plain = load(originals / layout, **chosen)
    for dataset, held_out, _ in on_threads(2, work):
        assert_twins(dataset, plain)
        assert_batches_equal(held_out, all_samples(plain.held_out))
        assert (dataset.fingerprint, dataset.held_out_episodes) == (
            plain.fingerprint,
            plain.held_out_episodes,
        )


def note_files(folder, step):
    from paceline.training.loop import Loop

    (loop,) = (each for each in gc.get_objects() if type(each) is Loop)
    dataset = loop.context.dataset
    (camera,) = dataset._cameras.values()
    arrays = dataset._table.vectors["action"], camera.clips[0].media.sizes
    (folder / f"{step.world.rank}.json").write_text(json.dumps(list(map(mapped_file, arrays))))


@pytest.mark.slow
def test_real_ranks_map_the_same_memory(tmp_path):
    line = flags(make_v3(tmp_path / "data", lengths=(100,)), tmp_path / "run", "--steps=1")
    run_all(2, [(line, partial(around_steps, partial(note_files, tmp_path)))])
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and [name for name, _ in first] == ["/memfd:paceline"] * 2


@pytest.mark.slow
def test_a_fault_that_the_builder_finds_is_said_once(v3, tmp_path):
    next(v3.glob("videos/*/*/*")).unlink()
    code, output = complete(flags(v3, tmp_path / "run", "--nproc=2"))
    assert (code, output.count("is missing"), "Traceback" in output) == (2, 1, False), output
