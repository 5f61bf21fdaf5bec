"""What a VLA's frozen weights make of a frame is computed once, and then loaded in place of its images.

A micro-batch is loaded from the cache if all of its samples are there. Otherwise it is computed whole, so
that shapes stay fixed and rounding doesn't depend on what was cached. Ranks need not agree on which it is.
"""

import hashlib
import logging
import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.config.train import TrainConfig
from paceline.data.cache.colours import open_frame_cache
from paceline.data.cache.entries import FeatureCache, entry_size
from paceline.data.cache.folder import Cache, NotCached
from paceline.data.interface import Dataset, Samples
from paceline.device.precision import Precision
from paceline.distributed.shards import whole
from paceline.features import Batch, Windows
from paceline.policies.interface import WANTED, FrozenStage, Policy
from paceline.policies.processor import Processor
from paceline.training.setup.extra_losses import training_windows

logger = logging.getLogger(__name__)

_VERSION = 2  # raise it whenever a stage's values or layout change
_INDICES = "frozen.indices"
_MOST_PENDING = 4


class FrozenCache:
    """Stands in for `Samples.gather`, and keeps what the policy computes for the batches that it gave out."""

    def __init__(
        self, rows: FeatureCache, stage: FrozenStage, dtype: torch.dtype, samples: Samples, blind: Samples
    ) -> None:
        """`blind` are the same samples without their cameras."""
        self._rows, self._stage, self._dtype = rows, stage, dtype
        self._samples, self._blind, self.key = samples, blind, stage.key
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="frozen")
        self._pending: deque[Future[None]] = deque()
        self._can_write = True
        self.acts_empty = False

    def watch(self, policy: Policy) -> None:
        policy.register_forward_pre_hook(self._look_again)
        policy.register_forward_hook(self._keep)

    def describe(self) -> str:
        size_gb = self._rows.size / 1e9
        return f"{self._stage.description} of each frame, once it has been seen ({size_gb:.3g} GB)"

    def gather(self, indices: np.ndarray) -> Batch:
        listed = indices.tolist()
        if (found := self._read(listed)) is not None:
            return self._blind.gather(indices) | {self._stage.key: found}
        return self._samples.gather(indices) | {WANTED: self._stage.key, _INDICES: listed}

    def blank(self, indices: np.ndarray) -> Batch:
        """Shaped as these samples will be once they are cached, for counting a step's arithmetic."""
        zeros = torch.zeros(len(indices), *self._stage.shape, dtype=self._dtype)
        return self._blind.gather(indices) | {self._stage.key: zeros}

    def close(self) -> None:
        self._writer.shutdown()
        self._rows.close()

    def _read(self, indices: list[int]) -> Tensor | None:
        rows = None if self.acts_empty else self._rows.read(indices)
        return None if rows is None else torch.from_numpy(rows).view(self._dtype).view(-1, *self._stage.shape)

    def _look_again(self, _policy: Policy, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The loader runs ahead, so the steps in between may have filled the gap."""
        batch, draws = arguments
        if _INDICES not in batch or (found := self._read(batch[_INDICES])) is None:
            return arguments
        rest = {key: value for key, value in batch.items() if key not in (WANTED, _INDICES)}
        noise = draws["noise"]
        return rest | {self._stage.key: found.to(noise.device, non_blocking=noise.is_cuda)}, draws

    def _keep(self, _policy: Policy, arguments: tuple[Any, ...], outputs: dict[str, Tensor]) -> None:
        if (values := outputs.pop(self._stage.key, None)) is None:
            return
        indices, values = arguments[0][_INDICES], values.to(self._dtype).contiguous()
        if not values.is_cuda:
            self._write(indices, values.cpu(), None)
            return
        on_host = values.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event()
        self._pending.append(self._writer.submit(self._write, indices, on_host, copied))
        if len(self._pending) > _MOST_PENDING:
            self._pending.popleft().result()

    def _write(self, indices: list[int], values: Tensor, copied: torch.cuda.Event | None) -> None:
        if copied is not None:
            torch.cuda.set_device(copied.device)  # or this thread would give every rank a context on GPU 0
            copied.synchronize()
        try:
            if self._can_write:
                self._rows.write(indices, values.flatten(1).view(torch.uint8).numpy())
        except OSError as error:
            self._can_write = False
            logger.warning("No more frozen outputs are cached: %s.", error.strerror)


def open_frozen_cache(
    config: TrainConfig,
    dataset: Dataset,
    samples: Samples,
    policy: Policy,
    processor: Processor,
    precision: Precision,
) -> tuple[FrozenCache | None, str]:
    """The cache, or else the frames'; and the banner's words about either. All ranks must call this."""
    frozen, refusal = find_frozen_cache(config, dataset, samples, policy, processor, precision)
    if frozen is not None:
        frozen.watch(policy)
        return frozen, frozen.describe()  # each frame is decoded once, so its pixels need no cache
    open_frame_cache(config, samples, precision.device_type)
    return None, samples.describe() + refusal


def find_frozen_cache(
    config: TrainConfig,
    dataset: Dataset,
    samples: Samples,
    policy: Policy,
    processor: Processor,
    precision: Precision,
) -> tuple[FrozenCache | None, str]:
    """The cache, which keeps nothing until it watches a policy; or why there is none."""
    frozen, refusal = None, ""
    if dataset.is_cacheable or dataset.stream:  # others don't know all their tasks
        processor.expect(dataset.tasks)
    if dataset.is_cacheable:
        try:
            frozen = _open(config, dataset, samples, policy, processor, precision)
        except NotCached as reason:
            refusal = f"; the vision tower's output isn't cached, because {reason}"
    return frozen, refusal


def _open(
    config: TrainConfig,
    dataset: Dataset,
    samples: Samples,
    policy: Policy,
    processor: Processor,
    precision: Precision,
) -> FrozenCache | None:
    if (stages := policy.frozen_stages(processor.prompt_length)) is None:
        return None
    if not stages:
        raise NotCached("the tower trains")
    if config.dataset.image_transforms.enable:
        raise NotCached("images are augmented")
    if precision.device_type != "cpu":
        # A prefix is over ten times the size of its image tokens, and a GPU needs milliseconds to compute it.
        stages = [stage for stage in stages if not stage.reads_prompt]
    folder = Cache(config.dataset.cache_dir, config.dataset.cache_gb)
    row_bytes = {stage.key: math.prod(stage.shape) * precision.dtype.itemsize for stage in stages}
    folder.check_fits(entry_size(len(samples), min(row_bytes.values())))

    # All before any entry is opened, which may fail on some ranks alone: gathering a weight is a collective.
    digests = {id(weight): _digest(whole(weight.detach())) for weight in stages[0].weights}
    windows = training_windows(config, dataset).offsets
    blind = Windows({key: offsets for key, offsets in windows.items() if key not in policy.config.cameras})
    for stage in stages:
        identity = [
            (_VERSION, dataset.fingerprint, str(precision.dtype), precision.device_type),
            [dataset.frames_identity(key) for key in policy.config.cameras],
            (stage.key, stage.shape, stage.settings),
            [digests[id(weight)] for weight in stage.weights],
            processor.describe_prompts(dataset.tasks) if stage.reads_prompt else None,
        ]
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        try:
            rows = FeatureCache(folder, f"{key}.features", len(samples), row_bytes[stage.key])
        except NotCached as reason:
            refusal = reason
        else:
            return FrozenCache(rows, stage, precision.dtype, samples, dataset.samples(blind))
    raise refusal


def _digest(weight: Tensor) -> str:
    return hashlib.sha256(weight.cpu().contiguous().view(torch.uint8).numpy().data).hexdigest()
