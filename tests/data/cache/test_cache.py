"""The frame cache: its budget, its lock, and what invalidates it."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from paceline.data.cache.folder import Cache, NotCached
from paceline.data.cache.resident_frames import ResidentFrames
from paceline.data.media import pictures
from tests.data.cache.support import opened, prepared
from tests.data.support import (
    EPISODES,
    FPS,
    V3_EPISODES,
    all_samples,
    assert_twins,
    load,
    lossless,
    make_v3,
    set_column,
    video_file,
)
from tests.data.synthetic import CAMERA, write_dataset, write_video

FRAME_GB = 32 * 32 * 3 / 1e9


def frames_in(folder):
    return sorted(round(path.stat().st_size / 1e9 / FRAME_GB) for path in folder.glob("*.frames*"))


def test_runs_that_start_together_share_one_entry(v3, folder, clean):
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: opened(v3, folder), range(4)))
    for number, samples in enumerate(runs):
        list(samples.fill(number, 4))
    assert frames_in(folder) == [36]
    shutil.rmtree(v3 / "videos")
    for samples in runs:
        assert samples.describe() == "1 camera cached (0.1 MB)"
        assert samples.gather(np.arange(36))[CAMERA].equal(all_samples(clean)[CAMERA][:, 1])


def test_the_default_folder_follows_xdg(v3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    all_samples(load(v3, cache_gb=1))
    assert frames_in(tmp_path / "xdg/paceline/frames") == [36]


def test_a_changed_video_is_decoded_again(v2, folder):
    prepared(v2, folder).close()
    write_video(video_file(v2, 0), EPISODES[0][CAMERA][::-1], FPS, lossless())
    first = prepared(v2, folder).gather(np.array([0]))[CAMERA][0].permute(1, 2, 0)
    assert (first.numpy() == EPISODES[0][CAMERA][-1]).all()


def test_a_changed_image_beside_the_table_is_decoded_again(png, folder):
    Image.new("RGB", (32, 32), "red").save(png / "frame.png")
    set_column(png, CAMERA, lambda table: [{"bytes": None, "path": "frame.png"}] * len(table))
    prepared(png, folder).close()
    Image.new("RGB", (32, 32), "blue").save(png / "frame.png")
    assert prepared(png, folder).gather(np.array([0]))[CAMERA][0, :, 0, 0].tolist() == [0, 0, 255]


def test_changed_spans_are_decoded_again(tmp_path, folder):
    root = make_v3(tmp_path / "data", lengths=(5, 5))
    before = prepared(root, folder).gather(np.arange(10))[CAMERA]
    for name in ("from", "to"):
        column = f"videos/{CAMERA}/{name}_timestamp"
        set_column(root, column, lambda table, c=column: table[c].to_pylist()[::-1], V3_EPISODES)
    assert prepared(root, folder).gather(np.arange(10))[CAMERA].equal(before.roll(5, 0))


def test_if_no_episode_fits_frames_are_decoded(v3, folder, clean, notices):
    assert_twins(load(v3, cache_dir=str(folder), cache_gb=8 * FRAME_GB), clean)
    assert len(notices("no more fits in --dataset.cache_gb")) == 1 and not frames_in(folder)
    assert "decoded as needed, because" in prepared(v3, folder, 0).describe()


def test_the_budget_bounds_the_folder_and_spares_what_is_in_use(v3, folder):
    budget = 28 * FRAME_GB
    folder.mkdir()
    (folder / "someone else's.txt").write_text("kept")
    for episode in (0, 1, 0):
        prepared(v3, folder, budget, episodes=[episode]).close()
        time.sleep(0.02)  # files' times advance in ticks of up to 10 ms
    live = prepared(v3, folder, budget, episodes=[2])
    assert frames_in(folder) == [12, 15]  # episode 1, with 9 frames, was used longest ago
    assert "frames in use fill" in prepared(v3, folder, 20 * FRAME_GB, episodes=[0, 1]).describe()
    assert frames_in(folder) == [12, 15]
    live.close()
    prepared(v3, folder, 16 * FRAME_GB, episodes=[0]).close()
    assert frames_in(folder) == [12] and (folder / "someone else's.txt").exists()


def test_a_killed_build_is_never_used_and_leaves_no_lock(folder):
    name = "0" * 32 + ".frames"
    script = (
        "import os, sys; from paceline.data.cache.folder import Cache;"
        f"Cache(sys.argv[1], 1).open('{name}', 4, lambda fd: (os.write(fd, b'ba'), os.kill(os.getpid(), 9)))"
    )
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == -signal.SIGKILL
    assert (folder / f"{name}.partial").stat().st_size == 4
    with Cache(str(folder), 1).open(name, 4, lambda descriptor: os.write(descriptor, b"good")) as entry:
        assert entry.read() == b"good"
    assert not list(folder.glob("*.partial"))


def test_a_footer_is_parsed_once_however_many_row_groups_it_lists(tmp_path, folder, monkeypatch):
    root = make_v3(tmp_path / "data", storage="png", lengths=(1,) * 9, episodes_per_file=9)
    dataset, footers, parquet_file = load(root, cache_gb=1, cache_dir=str(folder)), [], pq.ParquetFile

    def recording(path, metadata, **options):
        footers.append(metadata)
        return parquet_file(path, metadata=metadata, **options)

    monkeypatch.setattr(pq, "ParquetFile", recording)
    all_samples(dataset)
    assert len(footers) > 9 and sum(footer is None for footer in footers) == 1


def test_a_shortened_entry_is_rebuilt(v3, folder):
    prepared(v3, folder).close()
    os.truncate(next(folder.glob("*.frames")), 100)
    samples = prepared(v3, folder)
    shutil.rmtree(v3 / "videos")
    assert frames_in(folder) == [36] and samples.gather(EVERY)[CAMERA].equal(PIXELS)


def test_a_disk_that_fills_up_falls_back_to_decoding(v3, folder, clean, notices, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    assert_twins(load(v3, cache_dir=str(folder), cache_gb=1), clean)
    assert len(notices("is on a full disk")) == 1 and not frames_in(folder)


def test_room_is_left_for_checkpoints(folder):
    size = shutil.disk_usage(folder.parent).free * 3 // 4
    with pytest.raises(NotCached, match="half of the free disk"):
        Cache(str(folder), size).open("0" * 32 + ".frames", size, pytest.fail)


def test_an_unusable_folder_falls_back_to_decoding(v3, folder):
    folder.write_text("a file")
    assert "can't be used" in prepared(v3, folder).describe()


def test_image_columns_too_large_to_keep_decoded_are_packed(tmp_path, folder, monkeypatch, notices):
    stills = [
        episode | {CAMERA: episode[CAMERA][np.arange(len(episode[CAMERA])) // 4]} for episode in EPISODES
    ]
    root = write_dataset(tmp_path / "data", stills, fps=FPS, storage="png", episodes_per_file=2)
    wanted = all_samples(load(root, exclude_episodes=[0]))[CAMERA][:, 1]
    monkeypatch.setattr(pictures, "ROW_GROUP_BYTES", 1000)
    assert prepared(root, folder, 0, exclude_episodes=[0]).gather(np.arange(24))[CAMERA].equal(wanted)
    assert len(notices("straight from Parquet")) == 1
    samples = prepared(root, folder, 20 * FRAME_GB, exclude_episodes=[0])
    shutil.rmtree(root / "data")
    assert samples.gather(np.arange(24))[CAMERA].equal(wanted)


def overwrite(path, change):
    with path.open("r+b") as file:
        content = bytearray(file.read())
        change(content)
        file.seek(0)
        file.write(content)


def flip(at):
    def change(content):
        content[at] ^= 1

    return lambda path: overwrite(path, change)


def zero(content):
    content[:] = bytes(len(content))


def swap_frames_and_their_checksums(content):
    for start, size in ((0, 32 * 32 * 3), (len(content) - 16, 8)):
        first, second = slice(start, start + size), slice(start + size, start + 2 * size)
        content[first], content[second] = content[second], content[first]


HARM = {
    "a bit": flip(5000),
    "the first bit": flip(0),
    "the last bit": flip(-1),
    "zeroed": lambda path: overwrite(path, zero),
    "swapped": lambda path: overwrite(path, swap_frames_and_their_checksums),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": lambda path: shutil.rmtree(path.parent),
}
EVERY = np.arange(36)
PIXELS = torch.from_numpy(np.concatenate([episode[CAMERA] for episode in EPISODES])).permute(0, 3, 1, 2)


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("harm", HARM)
def test_a_damaged_entry_gives_the_right_pixels_and_is_mended(v3, folder, harm, when):
    samples = prepared(v3, folder)
    assert samples.gather(EVERY)[CAMERA].equal(PIXELS)
    HARM[harm](next(folder.glob("*.frames")))
    if when == "before":
        samples.close()
        samples = prepared(v3, folder)
    assert samples.gather(EVERY)[CAMERA].equal(PIXELS)
    shutil.rmtree(v3 / "videos")
    assert samples.gather(EVERY)[CAMERA].equal(PIXELS)


def test_damage_is_told_once_and_mended_for_all_who_share_the_entry(v3, folder, notices):
    first, second = prepared(v3, folder), prepared(v3, folder)
    HARM["emptied"](next(folder.glob("*.frames")))
    for half in np.split(EVERY, 2):
        first.gather(half)
    shutil.rmtree(v3 / "videos")
    assert second.gather(EVERY)[CAMERA].equal(PIXELS)
    assert len(notices("is damaged")) == 1


def test_an_entry_that_can_be_neither_read_nor_mended_is_bypassed(v3, folder, monkeypatch):
    samples, preadv = prepared(v3, folder), os.preadv
    entry = next(folder.glob("*.frames")).stat()

    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    os.truncate(next(folder.glob("*.frames")), 0)
    monkeypatch.setattr(os, "pwrite", fail)
    monkeypatch.setattr(
        os, "preadv", lambda fd, *rest: fail() if os.path.samestat(os.fstat(fd), entry) else preadv(fd, *rest)
    )
    assert samples.gather(EVERY)[CAMERA].equal(PIXELS)


def test_readers_outlast_an_entry_that_is_cut_again_and_again(v3, folder):
    runs, path = [prepared(v3, folder) for _ in range(2)], next(folder.glob("*.frames"))
    with ThreadPoolExecutor(4) as pool:
        batches = [pool.submit(samples.gather, EVERY) for samples in runs * 15]
        while not batches[-1].done():
            os.truncate(path, 10_000)
            time.sleep(0.001)
    assert all(batch.result()[CAMERA].equal(PIXELS) for batch in batches)


def test_frames_are_checked_on_their_way_to_the_device(v3, folder):
    samples, resident = prepared(v3, folder), ResidentFrames(torch.device("cpu"))
    HARM["a bit"](next(folder.glob("*.frames")))
    resident.upload(samples.cached_frames(), budget_bytes=1e9)
    assert resident.fill(samples.gather(EVERY, as_slots=[CAMERA]))[CAMERA].equal(PIXELS)


def only_packed(root, folder):
    size = opened(root, folder, 0)._frames[CAMERA].packing.size
    return prepared(root, folder, (size + 1) / 1e9)


@pytest.mark.parametrize("harm", ["a bit", "the first bit", "halved", "emptied"])
def test_damaged_packed_images_are_read_from_the_dataset(png, folder, harm, monkeypatch, notices):
    monkeypatch.setattr(pictures, "ROW_GROUP_BYTES", 1000)
    samples = only_packed(png, folder)
    HARM[harm](next(folder.glob("*.images")))
    assert samples.gather(EVERY)[CAMERA].equal(PIXELS)
    assert len(notices("is damaged")) == 1 and not list(folder.glob("*.images"))


def test_images_that_are_not_packed_yet_are_read_from_the_dataset(png, folder, monkeypatch, notices):
    monkeypatch.setattr(pictures, "ROW_GROUP_BYTES", 1000)
    samples = only_packed(png, folder)
    HARM["zeroed"](next(folder.glob("*.images")))
    assert samples.gather(EVERY)[CAMERA].equal(PIXELS) and not notices("is damaged")
    samples.close()
    samples = only_packed(png, folder)
    shutil.rmtree(png / "data")
    assert samples.gather(EVERY)[CAMERA].equal(PIXELS)
