"""One variant's figures. `python -m benchmarks.gpu` starts this as a process, which a CUDA error may end."""

import contextlib
import gc
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu.cases import CASES, EPOCH_STEPS, Case
from benchmarks.gpu.rig import open_rig
from benchmarks.gpu.tape import graphs_on
from paceline.config.dataset import DatasetConfig
from paceline.config.parallel import AcceleratorConfig, CompileConfig, ProfilerConfig
from paceline.device.cuda_graphs import WARM_UP_CALLS
from paceline.device.selection import tune_kernels
from paceline.distributed.world import World, join_world
from paceline.training.measure.flops import arithmetic

Figures = dict[str, Any]
_WORKERS = 2
_MOST_LEFT_OVER_BYTES = 2e9
# An epoch fills the cache of frozen outputs. Then the batches that were loaded ahead pass, and a graph warms up.
_WARM_UP_STEPS = EPOCH_STEPS + _WORKERS + 3 + WARM_UP_CALLS + 1


def seconds_each(work: Callable[[], object], count: int, device: torch.device) -> float:
    """The median of three rounds."""
    synchronize, rounds = torch.get_device_module(device).synchronize, []
    for _ in range(3):
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            work()
        synchronize()
        rounds.append((time.perf_counter() - start) / count)
    return statistics.median(rounds)


def measure(
    case: Case, path: str, precision: str, world: World, scratch: Path, order: dict[str, Any]
) -> Iterator[Figures]:
    """Prediction comes first, while every variant has the same weights."""
    plain = path == "plain"
    accelerator = AcceleratorConfig(
        precision,
        compile=CompileConfig(enable=True, backend=order["backend"])
        if "compiled" in path
        else CompileConfig(enable=False),
        cuda_graphs="graphed" in path,
        resident_gb=0 if plain else None,
    )
    settings = {
        "dataset": DatasetConfig(cache_gb=0) if plain else DatasetConfig(),
        "profiler": ProfilerConfig(peak_tflops=order["peak_tflops"]),
        "num_workers": _WORKERS,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(graphs_on(world.device))
        if plain:
            stack.enter_context(mock.patch("paceline.distributed.parallelize.store_channels_last"))
        rig = stack.enter_context(open_rig(case, world, scratch, accelerator, **settings))
        if "compiled" not in path:  # compiling once more, for evaluation, would double the wait
            predictor, (batch, draws) = rig.predictor(), rig.observations(seed=0)

            def predict() -> torch.Tensor:
                return predictor.actions(predictor.to_device(batch), draws).cpu()

            with predictor.evaluating():
                actions = [predict() for _ in range(WARM_UP_CALLS + 1 if predictor.graphs else 1)][-1]
                yield {"predict_s": seconds_each(predict, 1, world.device), "actions": actions[0].tolist()}
            predictor = None  # its graph holds memory
        for _ in range(_WARM_UP_STEPS):
            rig.step()
        loss = rig.train_step.meter.read()["loss"]
        step_s = seconds_each(rig.step, case.steps, world.device)
        yield {"step_s": step_s, "loss": loss}
        if path == "eager" and precision == "bf16" and (counted := arithmetic(rig.train_step, rig.loader)):
            yield {"mfu_s": counted[0] * case.batch / (counted[1] * 1e12)}


def measure_default(
    case: Case, device: torch.device, scratch: Path, order: dict[str, Any]
) -> Iterator[Figures]:
    from benchmarks.gpu.real_run import run_for  # which needs all of Paceline's dependencies

    times = []

    def mark(step: int) -> None:
        if step % case.steps == 0:
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter())

    peak = [f"--profiler.peak_tflops={order['peak_tflops']}"] * bool(order["peak_tflops"])
    seen = run_for(case, scratch, 3 * case.steps, mark, f"--policy.device={device.type}", *peak)
    step_s = statistics.median(end - start for start, end in itertools.pairwise(times)) / case.steps
    yield {"step_s": step_s, "layout": seen["layout"], "mfu_s": seen.get("mfu", 0) * seen["step_s"]}


def main() -> None:
    """Appends each job's figures to a file as they come, and leaves at the first error."""
    order = json.loads(sys.argv[1])
    scratch = Path(order["scratch"])
    with join_world(order["device"]) as world, (scratch / "figures.jsonl").open("a", buffering=1) as file:
        for job in order["jobs"]:
            kind, path, precision = job
            case = CASES[kind].shrunk() if order["tiny"] else CASES[kind]
            tune_kernels(deterministic=False)
            if path.startswith("LeRobot"):
                from benchmarks.gpu.lerobot_side import measure_lerobot

                results = measure_lerobot(
                    case, precision, "compiled" in path, world.device, scratch, seconds_each
                )
            elif path == "default":
                results = measure_default(case, world.device, scratch, order)
            else:
                results = measure(case, path, precision, world, scratch, order)
            for figures in results:
                print(json.dumps([job, figures]), file=file)
            print(json.dumps([job, {"done": True}]), file=file)
            gc.collect()
            torch.cuda.empty_cache()
            if torch.cuda.memory_reserved() > _MOST_LEFT_OVER_BYTES:
                return  # the next job gets a new process


if __name__ == "__main__":
    main()
