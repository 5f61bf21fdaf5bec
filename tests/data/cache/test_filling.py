"""Which episodes the cache takes, how it fills, and that no sample depends on either."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.data.cache.colours import DeviceColours
from paceline.data.cache.resident_frames import ResidentFrames
from paceline.data.lerobot.writer import Encoding
from paceline.data.media import video
from paceline.errors import UserError
from paceline.features import Windows
from tests.data.cache.support import opened, prepared
from tests.data.support import EPISODES, FPS, b_frames, decode_plainly, load, make_v2, video_file
from tests.data.synthetic import CAMERA, make_dataset, write_video
from tests.training.support import ROOT, around_steps, assert_identical, flags, run, run_all

WRIST = "observation.images.wrist"
EVERY = np.arange(36)
STARTS = [0, 12, 21, 36]
PLANES_GB = (32 * 32 * 3 // 2 + 8 + 0.01) / 1e9
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """In YUV, with one long group of pictures in episode 1, groups of 4 in episode 2, and of 1 in episode 0."""
    root = make_v2(tmp_path_factory.mktemp("yuv") / "data")
    for number, encoding in enumerate([Encoding(options={"g": "1"}), b_frames("100"), b_frames("4")]):
        write_video(video_file(root, number), EPISODES[number][CAMERA], FPS, encoding)
    return root


@pytest.fixture
def yuv(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "yuv")


@pytest.fixture(autouse=True)
def past_the_first_step(monkeypatch):
    monkeypatch.setattr("paceline.data.lerobot.cameras.frames._URGENT_READS", 0)


def pixels_of(root):
    frames = np.concatenate([decode_plainly(video_file(root, number)) for number in range(3)])
    return torch.from_numpy(frames).permute(0, 3, 1, 2)


def cached_in(samples):
    """The samples that need no decoder."""

    def is_cached(index):
        try:
            return bool(samples.gather(np.array([index])))
        except UserError:
            return False

    with mock.patch.object(video.Video, "decode", side_effect=UserError("decoded")):
        return list(filter(is_cached, range(len(samples))))


def episodes(*numbers):
    return [index for number in numbers for index in range(*STARTS[number : number + 2])]


def test_opening_decodes_nothing_and_a_batch_leaves_its_groups_of_pictures(yuv, folder):
    samples = opened(yuv, folder)
    assert samples.describe() == "1 camera being cached (0.1 MB)" and not cached_in(samples)
    samples.gather(np.array([3, 14, 26]))
    assert cached_in(samples) == [3, *episodes(1), 25, 26, 27, 28]
    assert cached_in(opened(yuv, folder)) == cached_in(samples)


def test_the_first_steps_batches_decode_only_their_own_frames(yuv, folder, monkeypatch):
    monkeypatch.undo()
    samples = opened(yuv, folder)
    for index in range(12, 16):
        samples.gather(np.array([index]))
    assert cached_in(opened(yuv, folder)) == [12, 13, 14, 15]
    samples.gather(np.array([16]))
    assert cached_in(samples) == episodes(1)


def test_an_epoch_decodes_each_frame_once(yuv, folder):
    samples, packets = opened(yuv, folder), mock.Mock(wraps=av.Packet)
    with mock.patch.object(video.av, "Packet", packets):
        for index in np.random.default_rng(0).permutation(36):
            samples.gather(np.array([index]))
    # B-frames make a decoder read up to two packets of the next group.
    assert 36 <= packets.call_count <= 36 + 3 * 2
    assert samples.describe() == "1 camera cached (0.1 MB)"


@pytest.mark.parametrize(
    ("frames", "held"), [(9, [1]), (23, [1]), (24, [1, 2]), (35, [1, 2]), (36, [0, 1, 2])]
)
def test_the_costliest_episodes_come_first(yuv, folder, frames, held):
    samples = prepared(yuv, folder, frames * PLANES_GB)
    assert cached_in(samples) == episodes(*held)
    assert (f"cached in {len(held)} of 3 episodes" in samples.describe()) == (len(held) < 3)
    assert sum(path.stat().st_size for path in folder.glob("*.frames")) <= frames * PLANES_GB * 1e9


def test_cameras_compete_for_the_room(tmp_path, folder):
    root = make_dataset(tmp_path / "data", cameras=(CAMERA, WRIST), episodes_per_file=1)
    for number, episode in enumerate(EPISODES):
        path = root / f"videos/{WRIST}/chunk-000/file-{number:03d}.mp4"
        write_video(path, episode[CAMERA], FPS, b_frames("100"))
    words = opened(root, folder, 36 * PLANES_GB).describe()
    assert words.startswith(f"1 camera being cached (0.1 MB); {CAMERA} decoded as needed")


def test_another_budget_keeps_what_was_decoded(yuv, folder):
    prepared(yuv, folder, 24 * PLANES_GB).close()
    for frames, held in [(36, [1, 2]), (9, [1]), (24, [1])]:
        samples = opened(yuv, folder, frames * PLANES_GB)
        assert cached_in(samples) == episodes(*held)
        assert len(list(folder.glob("*.frames"))) == 1
        samples.close()


def test_a_run_takes_an_entry_in_use_as_it_is(yuv, folder):
    first, second = prepared(yuv, folder, 9 * PLANES_GB), prepared(yuv, folder)
    assert cached_in(first) == cached_in(second) == episodes(1)


def test_held_out_episodes_leave_the_others_their_part(yuv, folder):
    dataset = load(yuv, cache_dir=str(folder), cache_gb=24 * PLANES_GB, eval_episodes=[0, 1])
    held_out, training = (each.samples(Windows({CAMERA: None})) for each in (dataset.held_out, dataset))
    held_out.prepare()
    training.prepare()
    assert "1 of 2 episodes" in held_out.describe() and "1 camera being cached" in training.describe()


def test_room_that_is_promised_counts_as_taken(yuv, folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * 25 * PLANES_GB * 1e9))
    first, second = opened(yuv, folder), opened(yuv, folder, episodes=[0])
    assert "2 of 3 episodes" in first.describe()
    assert "decoded as needed, because no more fits in half of the free disk" in second.describe()


def test_the_host_keeps_rgb_only_while_all_of_it_fits(yuv, tmp_path):
    def size(name, *arguments, **options):
        prepared(yuv, tmp_path / name, *arguments, **options)
        return next((tmp_path / name).glob("*.frames")).stat().st_size / 36 - 8

    assert size("roomy") == 32 * 32 * 3
    assert size("tight", 70 * PLANES_GB) == size("device", as_planes=True) == 32 * 32 * 3 / 2
    assert size("resized", as_planes=True, image_size=(8, 12)) == 8 * 12 * 3
    with mock.patch("paceline.data.lerobot.cameras.allotment.usable_memory", return_value=200_000):
        assert size("little memory") == 32 * 32 * 3 / 2


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(
    budgets=st.lists(st.integers(0, 80), min_size=2, max_size=2),
    as_planes=st.booleans(),
    batches=st.lists(st.lists(st.integers(0, 35), min_size=1, max_size=6), min_size=1, max_size=5),
)
def test_samples_do_not_depend_on_what_is_cached(recorded, tmp_path_factory, budgets, as_planes, batches):
    folder, wanted = tmp_path_factory.mktemp("cache"), pixels_of(recorded)
    for frames in budgets:
        samples = opened(recorded, folder, frames * PLANES_GB, as_planes)
        for batch in [*batches, *batches]:
            assert samples.gather(np.array(batch))[CAMERA].equal(wanted[batch])
        samples.close()


def test_the_device_gives_the_hosts_pixels_in_the_hosts_layout(yuv, folder):
    host = load(yuv).samples(Windows({CAMERA: (-1, 0)})).gather(EVERY)[CAMERA]
    colours = DeviceColours(opened(yuv, folder, 0).planes(), CPU)
    for frames in (0, 9, 36):
        dataset = load(yuv, cache_dir=str(folder), cache_gb=frames * PLANES_GB)
        samples, resident = (
            dataset.samples(Windows({CAMERA: (-1, 0)})).with_planes([CAMERA]),
            ResidentFrames(CPU),
        )
        samples.prepare()
        sent = samples.gather(EVERY)
        assert sent[CAMERA].nbytes == host.nbytes // 2
        resident.upload(samples.cached_frames(), host.nbytes // 4, colours.cameras)
        assert list(resident.cameras) == [CAMERA] * (frames == 36)
        for batch in (sent, resident.fill(samples.gather(EVERY, as_slots=resident.cameras))):
            assert (got := colours(batch)[CAMERA]).equal(host) and got.stride() == host.stride()
        samples.close()


def test_a_video_that_changes_its_range_midway_keeps_its_pixels(tmp_path, folder):
    root = make_dataset(tmp_path / "data", lengths=(4,))
    (path,) = root.glob("videos/*/*/*.mp4")
    with av.open(str(path), "w") as joined:
        for number, full in enumerate(("off", "on")):
            options = {"g": "1", "x264-params": f"repeat-headers=1:fullrange={full}:colormatrix=smpte170m"}
            write_video(
                part := tmp_path / "part.mp4", EPISODES[0][CAMERA][:2], FPS, Encoding(options=options)
            )
            with av.open(str(part)) as source:
                if not number:
                    stream = joined.add_stream_from_template(source.streams.video[0], opaque=True)
                for packet in (each for each in source.demux() if each.size):
                    packet.pts = packet.dts = packet.pts + 2 * number * packet.duration
                    packet.stream = stream
                    joined.mux(packet)
    wanted = opened(root, folder, 0).gather(EVERY[:4])[CAMERA]
    samples = prepared(root, folder, as_planes=True)
    assert samples.planes() and cached_in(samples) == [0, 1]
    for each in (samples, samples.with_planes([CAMERA])):
        assert each.gather(EVERY[:4])[CAMERA].equal(wanted)
    (resident := ResidentFrames(CPU)).upload(samples.cached_frames(), 1e9, [CAMERA])
    assert not resident.cameras


def test_a_fault_stops_only_the_batch_that_needs_it(yuv, folder):
    path = video_file(yuv, 1)
    write_video(path, EPISODES[1][CAMERA], FPS, Encoding(options={"g": "100", "bf": "0"}))
    wanted, packets = pixels_of(yuv), video.open_video(path)[0]
    with path.open("r+b") as file:
        file.seek(int(packets.offsets[6]))
        file.write(b"\xff" * int(packets.sizes[6]))
    samples = opened(yuv, folder)
    assert samples.gather(EVERY[12:14])[CAMERA].equal(wanted[12:14])
    list(samples.fill(0, 1))
    assert cached_in(samples) == [*range(18), *episodes(2)]
    with pytest.raises(UserError, match="is damaged"):
        samples.gather(np.array([18]))


def test_a_full_disk_is_given_back_by_all_who_share_it(yuv, folder, notices):
    first, second = opened(yuv, folder), opened(yuv, folder)
    first.gather(EVERY[:12])
    with next(folder.glob("*.frames")).open("rb") as entry:
        with mock.patch("os.pwrite", side_effect=OSError(errno.ENOSPC, "")):
            first.gather(EVERY)
        assert all(each.gather(EVERY)[CAMERA].equal(pixels_of(yuv)) for each in (first, second))
        assert os.fstat(entry.fileno()).st_size == 0
    assert len(notices("is on a full disk")) == 1 and not notices("is damaged")


def test_a_read_only_folder_gives_what_it_has(yuv, folder, monkeypatch):
    samples, refusal = opened(yuv, folder, as_planes=True), OSError(errno.EROFS, "Read-only file system")
    samples.gather(np.array([14]))
    samples.close()
    open_file = type(folder).open

    def only_to_read(path, mode="r", *rest, **options):
        if path.parent == folder and mode != "rb":
            raise refusal
        return open_file(path, mode, *rest, **options)

    monkeypatch.setattr(type(folder), "open", only_to_read)
    monkeypatch.setattr("filelock.FileLock.acquire", mock.Mock(side_effect=refusal))
    samples = prepared(yuv, folder)
    assert samples.gather(EVERY)[CAMERA].equal(pixels_of(yuv)) and cached_in(samples) == episodes(1)


KILLED = """
import os, sys
from tests.data.cache.support import opened
samples, write, writes = opened(sys.argv[1], sys.argv[2], as_planes=True), os.pwrite, []
def torn(descriptor, content, offset):
    writes.append(offset)
    if len(writes) == int(sys.argv[3]):
        write(descriptor, content[: len(content) // 2], offset)
        os.kill(os.getpid(), 9)
    return write(descriptor, content, offset)
os.pwrite = torn
list(samples.fill(0, 1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("write", [21, 22], ids=["in a frame", "in its checksum"])
def test_a_kill_while_filling_costs_one_frame(yuv, folder, write):
    killed = subprocess.run([sys.executable, "-c", KILLED, yuv, folder, str(write)], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    samples = opened(yuv, folder, as_planes=True)
    assert cached_in(samples) == [*episodes(1), 21]
    assert samples.gather(EVERY)[CAMERA].equal(pixels_of(yuv))


def test_spare_cores_fill_the_cache_beside_the_steps(yuv, folder, tmp_path):
    filled = []

    def before(train_step):
        for thread in threading.enumerate():
            if thread.name == "cache":
                thread.join()
        filled.append(opened(yuv, folder).describe())

    common = ["--steps=5", "--batch_size=8", "--num_workers=0", f"--dataset.cache_dir={folder}"]
    with mock.patch("paceline.distributed.world.core_count", return_value=torch.get_num_threads() + 2):
        run(flags(yuv, tmp_path / "run", *common), lambda: around_steps(before))
    assert filled[0] == "1 camera cached (0.1 MB)"


@pytest.mark.slow
def test_two_ranks_train_alike_whatever_is_cached(yuv, folder, tmp_path):
    def job(name, frames, *more):
        cache = [f"--dataset.cache_dir={folder / name}", f"--dataset.cache_gb={frames * PLANES_GB}"]
        return (flags(yuv, tmp_path / name, "--steps=10", "--batch_size=3", *cache, *more),)

    run_all(
        2,
        [
            job("none", 0),
            job("some", 24),
            job("all", 100),
            job("resident", 100, "--accelerator.resident_gb=1"),
            job("resumed", 9, "--steps=3"),
            job("resumed", 36),
        ],
    )
    for name in ("some", "all", "resident", "resumed"):
        assert len(list((folder / name).glob("*.frames"))) == 1
        assert_identical(tmp_path / name, tmp_path / "none")
