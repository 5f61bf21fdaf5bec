"""This rank's micro-batches, loaded ahead of the loop, with their random numbers and the loss's counts."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.config.parallel import AUTO
from paceline.config.train import TrainConfig
from paceline.data.cache.background import Background
from paceline.data.cache.colours import DeviceColours, device_planes
from paceline.data.cache.resident_frames import ResidentFrames, is_ready, spare_bytes
from paceline.data.interface import Samples
from paceline.data.prefetch import prefetch
from paceline.data.transforms.augment import Augmenter
from paceline.data.transforms.state_noise import StateNoise
from paceline.device.cuda_graphs import WARM_UP_CALLS, refusal
from paceline.device.transfer import moved, on_gpu, pinned
from paceline.distributed.world import World
from paceline.features import Batch
from paceline.policies.interface import LossTerm, Policy
from paceline.policies.processor import Processor
from paceline.rng import draw
from paceline.training.frozen_cache import FrozenCache
from paceline.training.plan import Plan, Progress

_SETTLING_STEPS = WARM_UP_CALLS + 3
"""By then the steps have taken all the memory that they will, a CUDA graph's too."""
_STEPS_AHEAD = 2
_STEPS_BETWEEN_CHECKS = 100
_MOST_FILLERS = 8
"""More threads would hold the training's own up, since each needs the GIL between frames."""


class MicroBatch(NamedTuple):
    batch: Batch
    draws: dict[str, Tensor]
    scales: dict[str, float]
    """Turns each loss term's sum into an estimate of its mean over the global batch.

    The average of all passes' estimates is that mean, however padding falls.
    """


class BatchLoader:
    def __init__(
        self,
        config: TrainConfig,
        samples: Samples,
        policy: Policy,
        processor: Processor,
        plan: Plan,
        start: Progress,
        world: World,
        frozen: FrozenCache | None,
    ) -> None:
        self._samples, self._frozen, self._world = samples, frozen, world
        self._processor = processor.to(world.device)
        self._seed, self._batching, self._start = config.seed, plan.batching, replace(start)
        self._sampler = samples.sampler(config.seed)
        self._augmenter = Augmenter(config.dataset.image_transforms, config.policy.cameras)
        if config.accelerator.cuda_graphs and self._augmenter.on_host:
            raise refusal(
                f"can't record the image transform {self._augmenter.on_host[0]}, which needs the CPU"
            )
        self._noise = StateNoise(config.dataset.state_noise, config.policy.input_features, processor.stats)
        self._specs = policy.loss_draws() | self._augmenter.draws()
        self._terms = policy.loss_terms()

        self._resident = ResidentFrames(world.device)
        self._resident_gb, self._taken = config.accelerator.resident_gb, 0
        weights = sum(parameter.numel() for parameter in policy.parameters())
        self._spare_bytes = partial(spare_bytes, world.device, weights, bool(config.accelerator.cuda_graphs))
        # Uploading costs as much as feeding this rank one epoch.
        pays = (plan.steps - start.step) * plan.batching.total > world.size * len(samples)
        wanted = pays if self._resident_gb in (None, AUTO) else bool(self._resident_gb)
        self._may_reside = wanted and frozen is None and config.policy.capabilities.resident_frames
        planes = device_planes(config, samples, world.device.type) if frozen is None else {}
        self._colours = DeviceColours(planes, world.device)
        self._samples = samples.with_planes(self._colours.cameras)
        self._filling = _fill_ahead(samples, config.num_workers, world) if pays else Background()

        size, end = plan.batching.size, start.samples + (plan.steps - start.step) * plan.batching.total
        positions = range(start.samples + world.rank * size, end, world.size * size)
        self._end_stream = samples.read_ahead(config.seed, positions, size)
        if self._end_stream is not None:
            world.barrier()  # a rank that ran ahead could take the room of another's first window
        depth = config.num_workers * config.prefetch_factor
        self._loaded = prefetch(self._load, self._jobs(plan), workers=config.num_workers, depth=depth)
        self._error: Exception | None = None
        self._n_loaded = 0
        self._arriving = self._a_step_ahead()
        if world.device.type == "cuda":
            self._arriving = on_gpu(self._arriving, world.device, _STEPS_AHEAD * plan.batching.accumulation)
        elif world.device.type == "mps":
            self._arriving = (moved(micro, world.device) for micro in self._arriving)

    @property
    def fault(self) -> Exception | None:
        """Between steps: the error that the next one would meet. No rank may begin a step that one can't end."""
        return self._error if self._n_loaded - self._taken < self._batching.accumulation else None

    def wait_for_stream(self) -> bool:
        """Until the first step's data has been downloaded, or a stop is asked for. False without a stream."""
        if self._end_stream is None:
            return False
        self._arriving = chain(list(islice(self._arriving, self._batching.accumulation)), self._arriving)
        return True

    def take(self) -> MicroBatch:
        """The next micro-batch, on the device, with its images still bytes."""
        if self._may_reside and self._is_upload_due():
            self._upload_frames()
        self._taken += 1
        if (micro := next(self._arriving, None)) is None:
            raise self._error or StopIteration
        return self._with_images(micro)

    def inputs(self, micro: MicroBatch) -> Batch:
        """Augmented and normalized."""
        return self._processor(self._augmenter(micro.batch, micro.draws))

    def example(self) -> MicroBatch:
        """Shaped as most micro-batches are: with frozen outputs in place of images, if those get cached."""
        micro = moved(self._load((self._start.step + 1, 0), as_example=True), self._world.device)
        return self._with_images(micro)

    def close(self) -> None:
        if self._end_stream is not None:
            self._end_stream()  # first, since the loader's threads may be waiting for it
        self._filling.close()
        self._loaded.close()

    def _with_images(self, micro: MicroBatch) -> MicroBatch:
        return micro._replace(batch=self._colours(self._resident.fill(micro.batch)))

    def _a_step_ahead(self) -> Iterator[MicroBatch]:
        """Holds one step's batches back on the host, which is how an error is known before its step begins."""
        waiting: deque[MicroBatch] = deque()
        try:
            for micro in self._loaded:
                self._n_loaded += 1
                waiting.append(micro)
                if len(waiting) > self._batching.accumulation:
                    yield waiting.popleft()
        except Exception as error:
            self._error = error
            if self._end_stream is not None:
                self._end_stream()  # or the other ranks would wait for this one's files to go
        yield from waiting

    def _is_upload_due(self) -> bool:
        """Once the cache is filled, or an epoch has left little to decode. No step is to wait for that."""
        step, part = divmod(self._taken, self._batching.accumulation)
        if part or step < _SETTLING_STEPS:
            return False
        if self._taken * self._batching.size * self._world.placement.local_size >= len(self._samples):
            return True
        is_checked = step == _SETTLING_STEPS or step % _STEPS_BETWEEN_CHECKS == 0
        return is_checked and all(map(is_ready, self._samples.cached_frames().values()))

    def _upload_frames(self) -> None:
        asked, self._may_reside = self._resident_gb, False
        budget = float(asked) * 1e9 if asked else self._spare_bytes()
        with self._world.patient():
            self._resident.upload(self._samples.cached_frames(), budget, self._colours.cameras)

    def _jobs(self, plan: Plan) -> Iterator[tuple[int, int]]:
        for step in range(self._start.step + 1, plan.steps + 1):
            for part in range(self._batching.accumulation):
                yield step, part

    def _load(self, job: tuple[int, int], as_example: bool = False) -> MicroBatch:
        step, part = job
        size, total = self._batching.size, self._batching.total
        position = self._start.samples + (step - self._start.step - 1) * total
        indices = self._sampler.take(position, total)
        first = (part * self._world.size + self._world.rank) * size
        batch = self._gather(indices[first : first + size], position + first, as_example)
        drawn = partial(draw, seed=self._seed, step=step, first=first, count=size)
        loaded = MicroBatch(
            self._processor.on_host(self._noise(batch, drawn(self._noise.draws))),
            drawn(self._specs),
            {name: total // size / self._count(term, indices) for name, term in self._terms.items()},
        )
        return pinned(loaded, self._world.device) if self._world.device.type == "cuda" else loaded

    def _gather(self, indices: np.ndarray, position: int, as_example: bool) -> Batch:
        if self._frozen is not None:
            return (self._frozen.blank if as_example else self._frozen.gather)(indices)
        gather = self._samples.example if as_example else self._samples.gather
        return gather(indices, position, as_slots=self._resident.cameras)

    def _count(self, term: LossTerm, indices: np.ndarray) -> int:
        entries = len(indices) if term.unpadded is None else self._samples.unpadded(term.unpadded, indices)
        return max(1, term.elements * entries)


def _fill_ahead(samples: Samples, workers: int, world: World) -> Background:
    """On the cores that neither the steps nor the loader need. The ranks of a machine share the episodes out."""
    busy = workers + (torch.get_num_threads() if world.device.type == "cpu" else 1)
    count, ranks = min(world.cores - busy, _MOST_FILLERS), world.placement.local_size
    first = world.placement.local_rank
    return Background(samples.fill(first + ranks * thread, ranks * count) for thread in range(count))
