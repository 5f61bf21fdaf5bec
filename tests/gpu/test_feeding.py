"""Resident frames and double buffering give the batches that the host has."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from paceline.data.cache.resident_frames import ResidentFrames
from paceline.device.transfer import on_gpu, pinned
from paceline.distributed.shards import copy_to_main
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
        with mock.patch("paceline.training.batch_loader.spare_bytes", return_value=spare):
            assert (taken("act", world)[1] < 12) == resides


def test_cameras_that_do_not_fit_stay_on_the_host(world, caplog):
    def frames(count):
        pixels = np.full((count, 2, 2, 3), count, np.uint8)
        return mock.Mock(shape=pixels.shape, size=pixels.nbytes, read=pixels.__getitem__)

    cached = {key: frames(count) for key, count in {"a": 5, "b": 6, "c": 4}.items()}
    resident = ResidentFrames(world.device)
    with mock.patch("paceline.data.cache.resident_frames._CHUNK_BYTES", 24):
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


def test_the_pinned_copies_of_a_save_keep_their_values_and_do_not_overlap(world):
    generator, empty = torch.Generator().manual_seed(0), torch.empty
    shapes = [(), (0,), (3,), (65,), (40, 33), (5, 4, 3, 3), (700,), (64,), ()]
    dtypes = itertools.cycle([torch.float32, torch.bfloat16, torch.int64, torch.bool])
    tensors = {
        str(number): (99 * torch.randn(shape, generator=generator)).to(world.device, next(dtypes))
        for number, shape in enumerate(shapes)
    }
    tensors["kernel"] = tensors["5"].contiguous(memory_format=torch.channels_last)
    pins = world.device.type == "cuda"
    with mock.patch("torch.empty", lambda *given, **named: empty(*given, **named | {"pin_memory": pins})):
        copies = copy_to_main(world, tensors, pinned=True)
    torch.get_device_module(world.device).synchronize()
    torch.testing.assert_close(load(save(copies)), tensors, rtol=0, atol=0, check_device=False)


class Stream:
    """CUDA's rules of order. `done` is the work that is sure to end before whatever is queued next."""

    def __init__(self, host=None):
        self.host, self.done = host, set()

    def record_event(self):
        done = frozenset(self.done)
        return SimpleNamespace(done=done, synchronize=lambda: self.host.done.update(done))

    def wait_event(self, event):
        self.done |= event.done


@pytest.mark.parametrize("lead", [1, 3])
def test_a_step_waits_for_its_own_copy_alone_and_the_host_stays_near(lead):
    host, count = Stream(), 6
    compute = Stream(host)
    current, started, users = [compute], set(), {}

    @contextlib.contextmanager
    def switch(stream):
        current.append(stream)
        yield
        current.pop()

    def copy(tensor, _device, non_blocking=False):
        started.add(int(tensor))
        current[-1].done.add(("copy", int(tensor)))
        if not non_blocking:
            host.wait_event(current[-1].record_event())
        return tensor

    def record_stream(tensor, stream):
        users[int(tensor)] = stream

    cuda = {"Stream": lambda _: Stream(host), "current_stream": lambda _: current[-1], "stream": switch}
    batches = ({"x": torch.tensor(step)} for step in range(count))
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch.Tensor, to=copy, record_stream=record_stream),
    ):
        for step, batch in zip(range(count), on_gpu(batches, torch.device("cpu"), lead), strict=True):
            assert int(batch["x"]) == step
            assert ("copy", step) in compute.done, "the step could read its batch too early"
            assert users.get(step) is compute, "the next copy could overwrite the batch"
            assert started == set(range(min(step + 2, count))), "one more batch is on its way"
            assert ("copy", step + 1) not in compute.done | host.done, "the step waits for the next batch"
            assert {number for work, number in host.done if work == "step"} == set(range(step - lead))
            compute.done.add(("step", step))


def test_frozen_outputs_are_written_once_they_have_arrived_from_their_own_gpu():
    values, written, contexts, current = torch.zeros(1, 2), [], [], [0]

    def arrive():
        contexts.append(current[-1])  # CUDA makes one on the current device, which is GPU 0 in a new thread
        values.fill_(7)

    rows = mock.Mock(write=lambda _, data: written.append(data.view(np.float32).tolist()))
    cache = FrozenCache(rows, mock.Mock(), torch.float32, None, None)
    with mock.patch("torch.cuda.set_device", current.append):
        cache._write([0], values, SimpleNamespace(device=3, synchronize=arrive))
    assert (written, contexts) == ([[[7, 7]]], [3])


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
