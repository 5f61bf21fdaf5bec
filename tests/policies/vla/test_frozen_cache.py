import errno
import os
from functools import partial
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

from paceline.data.cache.entries import FeatureCache
from paceline.data.cache.folder import Cache
from tests.data.synthetic import make_dataset
from tests.policies.vla.runs import BF16, UNCACHED, counting_tower, flags, tower_runs, write_base
from tests.policies.vla.tiny import CAMERAS, TASKS
from tests.training.support import AUGMENT, NOISY_STATE, assert_identical, metrics, run


def counted(data, base, folder, *extra):
    run(flags(data, base, folder, *extra), partial(counting_tower, folder))
    return tower_runs(folder)


@pytest.mark.parametrize(
    ("kind", "extra", "kept"),
    [
        ("smolvla", [NOISY_STATE], "the frozen prefix"),
        ("smolvla", [BF16], "the frozen prefix"),
        ("smolvla", ["--dataset.cache_gb=5e-5"], "frozen image tokens"),
        ("smolvla", ["--policy.train_expert_only=false"], "the frozen tower's output"),
        ("pi05", ["--policy.train_expert_only=true"], "frozen image tokens"),
    ],
)
def test_cached_equals_uncached_bit_for_bit(kind, extra, kept, data, bases, tmp_path, capsys):
    assert counted(data, bases[kind], tmp_path / "plain", *extra, UNCACHED) == 8
    assert "isn't cached, because" in capsys.readouterr().out
    assert counted(data, bases[kind], tmp_path / "first", *extra, "--num_workers=2") == 4
    assert f"{kept} of each frame" in capsys.readouterr().out
    assert counted(data, bases[kind], tmp_path / "second", *extra) == 0
    assert_identical(tmp_path / "first", tmp_path / "plain")
    assert_identical(tmp_path / "second", tmp_path / "plain")


def test_whatever_changes_the_output_changes_the_key(data, bases, vlm, tmp_path):
    def misses(name, *extra, data=data, base=bases["smolvla"]):
        return counted(data, base, tmp_path / name, "--steps=4", "--save_checkpoint=false", *extra)

    content = {"lengths": (5, 4, 7), "cameras": tuple(CAMERAS), "size": (24, 40)}
    top, wrist = CAMERAS
    assert misses("fills") == 4
    assert misses("shuffled", "--seed=3") == 0
    assert misses("trained", base=run(flags(data, bases["smolvla"], tmp_path / "tuned"))) == 0
    assert misses("weights", base=write_base(tmp_path / "base", "smolvla", vlm, seed=1)) == 4
    assert misses("dtype", BF16) == 4
    assert misses("size", "--policy.resize_imgs_with_padding=[48,48]") == 4
    assert misses("cameras", f'--rename_map={{"{top}": "{wrist}", "{wrist}": "{top}"}}') == 4
    assert misses("frames", data=make_dataset(tmp_path / "a", seed=1, tasks=TASKS, **content)) == 4
    assert misses("tasks", data=make_dataset(tmp_path / "b", tasks=TASKS[::-1], **content)) == 4


def test_repaired_timestamps_are_not_served_the_old_frames(bases, tmp_path):
    data = make_dataset(tmp_path / "data", lengths=(4, 4), cameras=tuple(CAMERAS))
    assert counted(data, bases["smolvla"], tmp_path / "before", "--steps=2") == 2
    (path,) = data.glob("meta/episodes/*/*.parquet")
    episodes = pq.ParquetFile(path).read()
    for index, name in enumerate(episodes.column_names):
        if name.startswith("videos/") and name.endswith("_timestamp"):
            episodes = episodes.set_column(index, name, episodes[name].take([1, 0]))
    pq.write_table(episodes, path)
    assert counted(data, bases["smolvla"], tmp_path / "after", "--steps=2") == 2


@pytest.mark.parametrize(
    ("kind", "extra", "reason"),
    [("smolvla", [AUGMENT], "images are augmented"), ("pi0", [], "the tower trains")],
)
def test_the_banner_says_why_the_cache_is_off(kind, extra, reason, data, bases, tmp_path, capsys):
    assert counted(data, bases[kind], tmp_path / "run", "--steps=5", *extra) == 5
    assert f"isn't cached, because {reason}" in capsys.readouterr().out


def test_a_full_disk_only_ends_the_caching(data, bases, tmp_path, capsys):
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("paceline.data.cache.entries.write_at", side_effect=full):
        assert counted(data, bases["smolvla"], tmp_path / "run") == 8
    assert capsys.readouterr().err.count("No more frozen outputs are cached: No space left") == 1


def test_cached_work_is_left_out_of_the_flops(data, bases, tmp_path):
    def flops(name, *extra):
        folder = run(flags(data, bases["smolvla"], tmp_path / name, "--profiler.peak_tflops=1", *extra))
        return metrics(folder)[-1]["tflops"] / metrics(folder)[-1]["samples_per_s"]

    cold, warm, uncached = flops("cold"), flops("warm"), flops("uncached", UNCACHED)
    assert cold == pytest.approx(warm) and warm < 0.8 * uncached


def test_a_torn_row_is_a_miss(tmp_path):
    writer, reader = (
        FeatureCache(Cache(str(tmp_path), 1), "a" * 32 + ".features", rows=3, row_bytes=4) for _ in range(2)
    )
    rows = np.array([[0, 0, 0, 0], [1, 2, 3, 4]], np.uint8)
    writer.write([0, 2], rows)
    assert reader.read([0, 1]) is None
    assert np.array_equal(reader.read([0, 2]), rows)
    (path,) = tmp_path.glob("*.features")
    with path.open("r+b") as file:
        file.seek(11)
        file.write(b"\0")
    assert reader.read([2]) is None and reader.read([0]) is not None
    writer.close()
    reader.close()


def test_an_idle_entry_makes_room_for_a_new_one(tmp_path):
    for key in "ab":
        FeatureCache(Cache(str(tmp_path), 1e-6), key * 32 + ".features", rows=6, row_bytes=100).close()
    assert [path.stem for path in tmp_path.glob("*.features")] == ["b" * 32]


@pytest.mark.parametrize("left", [0, 6, 11])
def test_an_entry_cut_under_a_run_misses_and_fills_again(tmp_path, left):
    cache = FeatureCache(Cache(str(tmp_path), 1), "a" * 32 + ".features", rows=3, row_bytes=4)
    rows = np.arange(1, 13, dtype=np.uint8).reshape(3, 4)
    cache.write(range(3), rows)
    os.truncate(cache.path, left)
    assert cache.read(range(3)) is None
    cache.write(range(3), rows)
    assert np.array_equal(cache.read(range(3)), rows)
    cache.close()
