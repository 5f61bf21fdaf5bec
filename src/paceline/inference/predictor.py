"""The predictor for a policy that has `predict`."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.device.cuda_graphs import Graphed, require_static
from paceline.device.transfer import moved
from paceline.features import ACTION, TASK, Batch
from paceline.inference.interface import Autocast, Predictor, Situation
from paceline.inference.translation import observed_keys
from paceline.policies.flow.rtc import LEFT_OVER_WEIGHTS
from paceline.policies.interface import Draws, Policy
from paceline.policies.processor import Processor
from paceline.rng import draw


@dataclass
class PolicyPredictor(Predictor):
    policy: Policy
    processor: Processor
    device: torch.device
    autocast: Autocast = nullcontext
    graphs: bool = False

    def __post_init__(self) -> None:
        if self.graphs:
            require_static(self.policy.config.capabilities)

    def with_graphs(self, graphs: bool) -> Predictor:
        return self if graphs == self.graphs else replace(self, graphs=graphs)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.policy.modules()]
        self.policy.eval()
        # The autotuner may pick other kernels on each rank, and they round differently.
        autotunes, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        gpus = [self.device] if self.device.type in ("cuda", "mps") else []
        try:
            # Not inference_mode: a tensor that the policy cached under it couldn't be used in training.
            with (
                torch.no_grad(),
                torch.random.fork_rng(gpus, device_type=self.device.type if gpus else "cuda"),
            ):
                yield
        finally:
            torch.backends.cudnn.benchmark = autotunes
            for module, training in modes:
                module.training = training

    def to_device(self, batch: Mapping[str, Any]) -> Batch:
        return {
            key: moved(item, self.device) if isinstance(item, Tensor) else item for key, item in batch.items()
        }

    def actions(self, raw_batch: Batch, draws: Draws) -> Tensor:
        if not self.graphs:
            return _predict(self.policy, self.processor, self.autocast, raw_batch, self.to_device(draws))
        tensors = {key: value for key, value in raw_batch.items() if key != TASK}
        return self._graphed(tensors, dict(draws)).clone()

    @cached_property
    def _graphed(self) -> Graphed:
        # Not a method, which would keep the graph's memory until the next garbage collection.
        return Graphed(partial(_predict, self.policy, self.processor, self.autocast), self.device)

    def chunks(self, situations: Sequence[Situation], width: int = 1) -> list[np.ndarray]:
        # Kernels round differently for each size of batch, and contacts magnify that until an episode ends
        # otherwise. So the policy always gets `width` situations at a time, padded with repeats.
        chunks: list[np.ndarray] = []
        for first in range(0, len(situations), width):
            group = list(situations[first : first + width])
            padded = group + group[:1] * (width - len(group))
            if not self.policy.config.capabilities.seeded_by_draws:
                # `evaluating` puts the generators back, so without a seed it would repeat one noise for ever.
                seed_generators(f"{group[0].seed}/{group[0].step}")
            raw_batch = self.to_device(self.processor.on_host(self._batch(padded)))
            chunks.extend(self.actions(raw_batch, self._draws(padded))[: len(group)].cpu().numpy())
        return chunks

    def _batch(self, situations: Sequence[Situation]) -> Batch:
        config = self.policy.config
        windows = config.windows().offsets
        batch: Batch = {TASK: [situation.prompt for situation in situations]}
        for key in observed_keys(config):
            offsets = windows[key]
            frames = [[each.history[offset - 1][key] for offset in offsets or (0,)] for each in situations]
            values = torch.from_numpy(np.array(frames))
            values = values.movedim(-1, -3) if key in config.cameras else values.float()
            batch[key] = values if offsets else values[:, 0]
        return batch | self._left_overs(situations)

    def _left_overs(self, situations: Sequence[Situation]) -> Batch:
        """As raw actions, so that the processor normalizes them, and anchors relative ones at the new state."""
        config, left_overs = self.policy.config, [each.left_over for each in situations]
        if not any(left_overs) or (rtc := config.real_time_chunking()) is None:
            return {}
        size = len(config.windows().offsets[ACTION] or ())
        actions = np.zeros((len(situations), size, config.action_dim), np.float32)
        weights = np.zeros(actions.shape[:2], np.float32)
        for row, each in enumerate(left_overs):
            if each is not None:
                actions[row] = each.actions[np.minimum(range(size), len(each.actions) - 1)]
                weights[row] = rtc.weights(each.delay, len(each.actions), size)
        return {ACTION: torch.from_numpy(actions), LEFT_OVER_WEIGHTS: torch.from_numpy(weights)}

    def _draws(self, situations: Sequence[Situation]) -> Draws:
        specs = self.policy.predict_draws()
        rows = [draw(specs, seed=each.seed, step=each.step, first=0, count=1) for each in situations]
        return {name: torch.cat([row[name] for row in rows]) for name in specs}


def seed_generators(key: str) -> None:
    """For models that draw numbers of their own. Only inside `evaluating`, which puts the generators back."""
    seed = zlib.crc32(key.encode())
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def _predict(
    policy: Policy, processor: Processor, autocast: Autocast, raw_batch: Batch, draws: Draws
) -> Tensor:
    batch = processor(raw_batch)
    with autocast():
        chunk = policy.predict(batch, draws)
    return processor.actions(chunk, raw_batch)
