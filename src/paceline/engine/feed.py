"""This rank's micro-batches, loaded ahead of the loop, with their random numbers and the loss's counts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from paceline.config.train import TrainConfig
from paceline.data.augment import Augmenter
from paceline.data.prefetch import prefetch
from paceline.data.sampler import SampleStream
from paceline.data.samples import Samples
from paceline.draws import draw
from paceline.engine.frozen_cache import FrozenCache
from paceline.engine.plan import Plan, Progress
from paceline.engine.world import World
from paceline.features import Batch
from paceline.policies.interface import LossTerm, Policy
from paceline.policies.processor import Processor


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    draws: dict[str, Tensor]
    counts: dict[str, int]
    """The elements of each loss term in the whole global batch."""


class Feed:
    def __init__(
        self,
        config: TrainConfig,
        samples: Samples,
        policy: Policy,
        processor: Processor,
        plan: Plan,
        start: Progress,
        world: World,
        frozen: FrozenCache | None = None,
    ) -> None:
        self._gather = (frozen or samples).gather
        self._samples, self._processor, self._world = samples, processor.to(world.device), world
        self._seed, self._batching, self._start = config.seed, plan.batching, replace(start)
        self._stream = SampleStream(samples, config.seed)
        self._augmenter = Augmenter(config.dataset.image_transforms, config.policy.cameras)
        self._specs = policy.loss_draws() | self._augmenter.draws()
        self._terms = policy.loss_terms()
        self._copy_stream = torch.cuda.Stream() if world.device.type == "cuda" else None
        depth = config.num_workers * config.prefetch_factor
        self._loaded = prefetch(self._load, self._jobs(plan), workers=config.num_workers, depth=depth)

    def take(self) -> MicroBatch:
        """The next micro-batch, on the device, with its images still bytes."""
        loaded: MicroBatch = next(self._loaded)
        if self._copy_stream is None:
            return loaded
        compute = torch.cuda.current_stream()

        def transfer(tensor: Tensor) -> Tensor:
            moved = tensor.to(self._world.device, non_blocking=True)
            moved.record_stream(compute)
            return moved

        # The host runs ahead of the device, so this copy overlaps with the previous step.
        with torch.cuda.stream(self._copy_stream):
            loaded = _on_tensors(loaded, transfer)
        compute.wait_stream(self._copy_stream)
        return loaded

    def inputs(self, micro: MicroBatch) -> Batch:
        """Augmented and normalized."""
        return self._processor(self._augmenter(micro.batch, micro.draws))

    def example(self) -> MicroBatch:
        """The first micro-batch, without consuming it."""
        return _on_tensors(
            self._load((self._start.step + 1, 0)), lambda tensor: tensor.to(self._world.device)
        )

    def close(self) -> None:
        self._loaded.close()

    def _jobs(self, plan: Plan) -> Iterator[tuple[int, int]]:
        for step in range(self._start.step + 1, plan.steps + 1):
            for part in range(self._batching.accumulation):
                yield step, part

    def _load(self, job: tuple[int, int]) -> MicroBatch:
        step, part = job
        size, total = self._batching.size, self._batching.total
        indices = self._stream.take(self._start.samples + (step - self._start.step - 1) * total, total)
        first = (part * self._world.size + self._world.rank) * size
        loaded = MicroBatch(
            self._processor.on_host(self._gather(indices[first : first + size])),
            draw(self._specs, seed=self._seed, step=step, first=first, count=size),
            {name: self._count(term, indices) for name, term in self._terms.items()},
        )
        if self._copy_stream is None:
            return loaded
        # A new thread starts on GPU 0, where pinning would create a context.
        with torch.cuda.device(self._world.device):
            return _on_tensors(loaded, Tensor.pin_memory)

    def _count(self, term: LossTerm, indices: np.ndarray) -> int:
        entries = len(indices) if term.unpadded is None else self._samples.unpadded(term.unpadded, indices)
        return max(1, term.elements * entries)


def _on_tensors(micro: MicroBatch, change: Callable[[Tensor], Tensor]) -> MicroBatch:
    batch, draws = (
        {key: change(value) if isinstance(value, Tensor) else value for key, value in values.items()}
        for values in (micro.batch, micro.draws)
    )
    return MicroBatch(batch, draws, micro.counts)
