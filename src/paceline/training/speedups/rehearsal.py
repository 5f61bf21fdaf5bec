"""What a trial does in its process: it takes steps, and reads their results, time and memory."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from paceline.data.cache.colours import open_frame_cache
from paceline.device.cuda_graphs import WARM_UP_CALLS
from paceline.device.selection import tune_kernels
from paceline.features import ACTION, Batch, pad_key
from paceline.inference.loading import make_predictor
from paceline.inference.translation import observed_keys
from paceline.launch.resources import usable_memory
from paceline.rng import draw
from paceline.training.batch_loader import BatchLoader, MicroBatch
from paceline.training.context import RunContext
from paceline.training.frozen_cache import find_frozen_cache
from paceline.training.measure.memory import peak_memory_gb
from paceline.training.plan import Plan, Progress
from paceline.training.setup.lora import merged
from paceline.training.setup.model import build_model, whole_copy
from paceline.training.setup.starting_point import first_processor, first_weights
from paceline.training.speedups.agreement import Evidence, Reading
from paceline.training.speedups.isolation import Disagreement
from paceline.training.speedups.probe import ProbedStep, without_dropout
from paceline.training.speedups.trial import Result, Trial, opened, predicts_in_run
from paceline.training.speedups.variants import PLAIN

_ROUNDS, _ROUND_S, _MOST_IN_A_ROUND = 3, 0.5, 200
_MOST_FED_S = 8.0
_ROOM = 10_000
"""More steps than a trial takes."""


def rehearse(trial: Trial) -> tuple[Result, Evidence | None]:
    with opened(trial) as context:
        rehearsal = _Rehearsal(trial, context)
        if trial.batch_size is None:
            return rehearsal.measure()
        return rehearsal.fit(trial.batch_size), None


class _Held:
    """In a loader's place: gives one micro-batch, which is on the device already, until it is handed another."""

    micro: MicroBatch

    def __init__(self, loader: BatchLoader) -> None:
        self.inputs = loader.inputs

    def take(self) -> MicroBatch:
        return self.micro._replace(batch=dict(self.micro.batch))


class _Rehearsal:
    def __init__(self, trial: Trial, context: RunContext) -> None:
        config, world, precision = context.config, context.world, context.precision
        self._trial, self._context, self._world = trial, context, world
        if world.device.type == "cuda":
            tune_kernels(config.cudnn_deterministic, config.tf32)
        self._processor = first_processor(config, context.dataset, trial.resume, world)
        weights = first_weights(config, trial.resume)
        policy, model = build_model(config, weights, context.layout, precision, world, trial.inputs.policy)
        policy.start_at(trial.resume.saved.step if trial.resume else 0, context.batching.accumulation)
        plan = Plan(config, context.batching, len(context.samples), Progress())
        plan.steps = max(plan.steps, _ROOM)
        self._step = ProbedStep(config, policy, model, context.layout, precision, plan, Progress(), world)
        # It is only read: what a faulty variant computes must never reach the run.
        self._frozen, _ = find_frozen_cache(
            config, context.dataset, context.samples, policy, self._processor, precision
        )
        self._outputs: dict[str, Tensor] = {}
        if self._frozen is not None:
            # A short run may have cached the first batches, and the others take more memory.
            self._frozen.acts_empty = True
            policy.register_forward_hook(self._take_frozen_output)
        elif trial.feeds_from is not None:
            open_frame_cache(config, context.samples, precision.device_type)
        with contextlib.closing(self._loader()) as loader:
            self._source, self._raw = _Held(loader), [loader.take() for _ in range(2)]
            self._example = None if self._frozen is None else loader.example()
        self._held = self._raw

    def measure(self) -> tuple[Result, Evidence]:
        step, settling = self._step, self._trial.settling
        with without_dropout(step) as is_random:
            first_s = self._seconds(self._settle)
            evidence = self._examine()
        step.samples_gradients = False
        step.start_afresh()
        second_s = self._seconds(self._settle)
        if is_random:
            evidence = replace(evidence, random=np.array([self._totals() for _ in range(3)]))
        step_s = self._step_s(self._held[0])
        self._use_all_memory()
        result = replace(
            self._memory(),
            step_s=step_s,
            warm_up_s=max(0.0, max(first_s, second_s) - settling * step_s),
        )
        return result if self._trial.feeds_from is None else self._fed(result), evidence

    def fit(self, size: int) -> Result:
        def repeated(micro: MicroBatch) -> MicroBatch:
            rows = [row % self._context.batching.size for row in range(size)]
            listed = {
                key: [value[row] for row in rows] for key, value in micro.batch.items() if type(value) is list
            }
            return tree_map_only(
                Tensor, lambda value: value[rows], micro._replace(batch=micro.batch | listed)
            )

        self._held = self._raw = [repeated(micro) for micro in self._raw]
        self._step.samples_gradients = False
        self._settle()
        # cuDNN's search for kernels takes whatever is free.
        self._step.start_afresh()
        self._settle()
        self._use_all_memory()
        return self._memory()

    def _loader(self, position: int = 0) -> BatchLoader:
        context, step = self._context, self._step
        return BatchLoader(
            context.config,
            context.samples,
            step.policy,
            self._processor,
            step.plan,
            Progress(samples=position),
            self._world,
            self._frozen,
        )

    def _take_frozen_output(self, _policy: Any, _arguments: Any, outputs: dict[str, Tensor]) -> None:
        assert self._frozen is not None
        if (values := outputs.pop(self._frozen.key, None)) is not None:
            self._outputs = {self._frozen.key: values.detach().to(self._context.precision.dtype)}

    def _settle(self) -> None:
        if self._example is not None:
            self._held = [self._as_cached(micro, self._example.batch) for micro in self._raw]
        for number in range(self._trial.settling):
            self._run(self._held[number % 2])

    def _as_cached(self, micro: MicroBatch, example: Batch) -> MicroBatch:
        """The batch as it will be from the second epoch on, by way of the step that it gets in the first."""
        self._outputs = {}
        self._run(micro)
        batch = micro.batch | self._outputs
        return micro._replace(batch={key: batch[key] for key in example})

    def _examine(self) -> Evidence:
        step, (first, second) = self._step, self._held
        before, start = self._reading(first), step.sampled_weights()
        step.rate = 1.0
        updating = self._reading(second)
        step.rate = 0.0
        update = {name: value - start[name] for name, value in step.sampled_weights().items()}
        evidence = Evidence(before, updating, self._reading(first), update, self._rounding())
        if self._trial.variant != PLAIN:
            return evidence
        number = step.progress.step
        step.nudge(evidence.rounding)
        self._run(second)
        step.progress.step = number - 1  # which seeds what the policy draws itself
        return replace(evidence, nudged=self._reading(first))

    def _rounding(self) -> float:
        dtype = self._context.precision.dtype
        uses_tf32 = dtype == torch.float32 and self._world.device.type == "cuda" and self._context.config.tf32
        return torch.finfo(torch.float16 if uses_tf32 else dtype).eps  # both keep ten bits

    def _run(self, micro: MicroBatch, steps: int = 1) -> None:
        self._source.micro = micro
        for _ in range(steps):
            self._step.run(self._source)
            self._world.barrier()  # as the loop has one

    def _reading(self, micro: MicroBatch) -> Reading:
        self._run(micro)
        return self._step.reading()

    def _totals(self) -> tuple[float, float]:
        self._run(self._held[0])
        return self._step.totals()

    def _seconds(self, work: Callable[[], None]) -> float:
        def now() -> float:
            if self._world.device.type != "cpu":
                torch.accelerator.synchronize()
            return time.perf_counter()

        began = now()
        work()
        return now() - began

    def _step_s(self, micro: MicroBatch) -> float:
        first_s = self._seconds(partial(self._run, micro))
        (steps,) = self._world.largest(min(math.ceil(_ROUND_S / first_s), _MOST_IN_A_ROUND))
        return (
            statistics.median(self._seconds(partial(self._run, micro, steps)) for _ in range(_ROUNDS)) / steps
        )

    def _fed(self, result: Result) -> Result:
        rough_s = max(self._world.gather(result.step_s))
        steps = min(max(3, math.ceil(2 * _ROUNDS * _ROUND_S / rough_s)), _MOST_IN_A_ROUND)
        steps, first_step_s, first_wait_s = self._feed(steps)
        later_step_s, later_wait_s = first_step_s, first_wait_s
        if self._frozen is not None:  # the held batches are those of a later epoch
            later_step_s, later_wait_s = result.step_s, 0.0
        elif self._context.config.policy.cameras and self._context.config.dataset.cache_gb:
            _, later_step_s, later_wait_s = self._feed(steps)
        return replace(
            result,
            first_step_s=first_step_s,
            first_wait_s=first_wait_s,
            later_step_s=later_step_s,
            later_wait_s=later_wait_s,
        )

    def _feed(self, most: int) -> tuple[int, float, float]:
        """The steps that there was time for, and the means of a step and of its wait, since every stall counts."""
        step, taken, late = self._step, 0, 0
        step.start_afresh()
        with contextlib.closing(self._loader(self._trial.feeds_from or 0)) as loader:
            # On a GPU, until cached frames have moved there.
            for _ in range(self._trial.settling + 3 * (self._world.device.type == "cuda")):
                step.run(loader)
            step.meter.read()
            began = time.monotonic()
            while taken < most and not late:
                step.run(loader)
                (late,), taken = self._world.largest(time.monotonic() - began > _MOST_FED_S), taken + 1
            means = step.meter.read()
        return taken, means["step_s"], min(means["time/data_s_max"], means["step_s"])

    def _use_all_memory(self) -> None:
        """A graph keeps its own, so all else that the run will do must fit beside it."""
        if not self._context.layout.graphs:
            return
        self._run(self._raw[0])
        if predicts_in_run(self._trial.config, self._context) and self._step.policy.predicts:
            self._check_predictions()

    def _check_predictions(self) -> None:
        context, world = self._context, self._world
        config, size = context.config, self._trial.batch_size or context.batching.size
        policy = whole_copy(config.policy, merged(self._step.weights(), config.peft), world)
        plain = make_predictor(policy, self._processor, world.device, context.precision.autocast)
        graphed = plain.with_graphs(True)
        unseen = {ACTION, *(pad_key(key) for key in (ACTION, *observed_keys(config.policy)))}

        def inputs(number: int) -> tuple[Batch, dict[str, Tensor]]:
            indices = np.arange(number * size, (number + 1) * size) % len(context.samples)
            batch = plain.to_device(self._processor.on_host(context.samples.gather(indices)))
            draws = draw(policy.predict_draws(), seed=0, step=number, first=0, count=size)
            return {key: value for key, value in batch.items() if key not in unseen}, draws

        first, second = inputs(0), inputs(1)
        with plain.evaluating():
            for _ in range(WARM_UP_CALLS + 1):
                graphed.actions(*first)
            ours, theirs = (self._actions(each, second) for each in (graphed, plain))
        if not (ours - theirs).norm() <= max(1e-4, 2 * self._rounding()) * theirs.norm():
            raise Disagreement("its predictions differ from the plain path's")

    def _actions(self, predictor: Any, inputs: tuple[Batch, dict[str, Tensor]]) -> Tensor:
        torch.manual_seed(0)
        return predictor.actions(*inputs).cpu().double()

    def _memory(self) -> Result:
        device = self._world.device
        if device.type != "cuda":
            share = usable_memory() / 1e9 / self._world.placement.local_size
            return Result("ok", peak_gb=peak_memory_gb(device), capacity_gb=share)
        capacity = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return Result("ok", peak_gb=torch.cuda.max_memory_reserved(device) / 1e9, capacity_gb=capacity / 1e9)
