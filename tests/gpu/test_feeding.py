"""Resident frames and double buffering give the batches that the host has."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

from paceline.device.resident_frames import ResidentFrames
from paceline.device.transfer import on_gpu, pinned
from paceline.training.frozen_cache import FrozenCache
from tests.gpu.support import tiny_rig


def taken(kind, world, steps=100, **accelerator):
    """Twelve batches, and how many frames the host read for them."""
    with tiny_rig(kind, world, settings={"steps": steps}, **accelerator) as rig:
        (frames,) = rig.samples._frames.values()
        with mock.patch.object(frames, "read", wraps=frames.read) as read:
            batches = [rig.loader.take().batch for _ in range(12)]
        uploads = len(rig.loader._resident.cameras)  # each is one more read, of the whole camera
        return batches, read.call_count - uploads


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_resident_frames_are_the_hosts(world, kind):
    (theirs, all_reads), (ours, reads) = (taken(kind, world, resident_gb=budget) for budget in (0, 1))
    assert all_reads >= 12 > 8 > reads
    for batch, reference in zip(ours, theirs, strict=True):
        assert list(batch) == list(reference)
        assert batch.pop("task") == reference.pop("task")
        torch.testing.assert_close(batch, reference, rtol=0, atol=0)
        assert [each.squeeze().stride() for each in batch.values()] == [
            each.squeeze().stride() for each in reference.values()
        ]


def test_by_default_frames_take_the_spare_memory_of_a_gpu(world):
    assert (taken("act", world)[1] < 12) == (world.device.type == "cuda")
    size = 8 * 40 * 40 * 3
    for spare, resides in ((size, True), (size - 1, False)):
        with mock.patch("paceline.training.loader.spare_bytes", return_value=spare):
            assert (taken("act", world)[1] < 12) == resides


def test_cameras_that_do_not_fit_stay_on_the_host(world, caplog):
    def frames(count):
        pixels = np.full((count, 2, 2, 3), count, np.uint8)
        return mock.Mock(shape=pixels.shape, size=pixels.nbytes, read=pixels.__getitem__)

    cached = {key: frames(count) for key, count in {"a": 5, "b": 6, "c": 4}.items()}
    resident = ResidentFrames(world.device)
    with mock.patch("paceline.device.resident_frames._CHUNK_BYTES", 24):
        resident.upload(cached, budget_bytes=10 * 12)
    assert {key: frames.unique().tolist() for key, frames in resident.cameras.items()} == {"a": [5], "c": [4]}
    with mock.patch("torch.empty", side_effect=torch.OutOfMemoryError):
        resident.upload({"b": cached["b"]}, budget_bytes=1e9)
    assert list(resident.cameras) == ["a", "c"]
    assert "b stays on the host" in caplog.text


@pytest.mark.gpu
def test_frames_beyond_the_reach_of_32_bits_are_found():
    device, shape = torch.device("cuda", 0), (5000, 480, 640, 3)
    shades = (torch.arange(shape[0], device=device) % 251).byte()
    resident = ResidentFrames(device)
    resident.cameras = {"top": shades.view(-1, 1, 1, 1).expand(shape).contiguous()}
    for count in (8, 64):  # few and many take different kernels
        slots = torch.linspace(0, shape[0] - 1, count, device=device).long()
        assert (resident.fill({"top": slots})["top"].flatten(1) == shades[slots, None]).all()


def test_the_next_copy_starts_before_a_step_and_the_host_stays_near():
    """The order of the calls to CUDA, whose streams are stand-ins here."""
    log, current = [], ["compute"]

    def stream(name):
        def record_event():
            label = f"{name} {sum(entry == f'record on {name}' for entry in log)}"
            log.append(f"record on {name}")
            return mock.Mock(label=label, synchronize=lambda: log.append(f"host waits for {label}"))

        return mock.Mock(
            record_event=record_event, wait_event=lambda event: log.append(f"{name} waits for {event.label}")
        )

    @contextlib.contextmanager
    def switch(_):
        current.append("copies")
        yield
        current.pop()

    compute = stream("compute")

    def record_stream(tensor, user):
        assert user is compute
        log.append(f"copy {int(tensor)} on {current[-1]}")

    streams = {"Stream": lambda _: stream("copies"), "current_stream": lambda _: compute, "stream": switch}
    with (
        mock.patch.multiple(torch.cuda, **streams),
        mock.patch.object(torch.Tensor, "record_stream", record_stream),
    ):
        for batch in on_gpu(({"x": torch.tensor(n)} for n in range(3)), torch.device("cpu"), lead=2):
            log.append(f"step {int(batch['x'])}")
    assert [entry for entry in log if not entry.startswith("record")] == [
        "copy 0 on copies",
        *("compute waits for copies 0", "copy 1 on copies", "step 0"),
        *("compute waits for copies 1", "copy 2 on copies", "step 1"),
        *("compute waits for copies 2", "host waits for compute 0", "step 2"),
    ]


def test_the_writer_of_frozen_outputs_turns_to_its_ranks_gpu_before_it_waits():
    cuda = mock.Mock()
    cache = FrozenCache(mock.Mock(), None, torch.float32, None, None)
    with mock.patch("torch.cuda.set_device", cuda.set_device):
        cache._write([0], torch.ones(1, 2), cuda.event)
    assert cuda.mock_calls == [mock.call.set_device(cuda.event.device), mock.call.event.synchronize()]


@pytest.mark.gpu
@pytest.mark.parametrize("busy_cycles", [0, 10**7])
def test_no_batch_is_read_early_or_overwritten(busy_cycles):
    device = torch.device("cuda", 0)
    batches = (pinned({"x": torch.full((2**25,), number, dtype=torch.uint8)}, device) for number in range(40))
    ranges = []
    for batch in on_gpu(batches, device, lead=2):
        torch.cuda._sleep(busy_cycles)
        ranges.append(torch.stack(batch["x"].aminmax()))
    assert torch.stack(ranges).tolist() == [[number, number] for number in range(40)]
