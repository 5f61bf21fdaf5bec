"""A PyTorch profiler trace for each rank."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from paceline.config.parallel import ProfilerConfig
from paceline.distributed.world import World
from paceline.errors import UserError

logger = logging.getLogger(__name__)


def check_profiler(config: ProfilerConfig, steps: int) -> None:
    if config.nvtx and torch.version.cuda is None:
        raise UserError("--profiler.nvtx needs a CUDA build of PyTorch. Use --profiler.enable=true instead.")
    if config.enable and steps <= config.wait + config.warmup:
        raise UserError(
            f"The run's {steps} steps end before the profiler starts. "
            f"Lower --profiler.wait={config.wait} and --profiler.warmup={config.warmup}."
        )


@contextlib.contextmanager
def profiling(config: ProfilerConfig, folder: Path, world: World) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    if not config.enable:
        yield lambda: None
        return

    def export(profile: torch.profiler.profile) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(folder / f"rank{world.rank}.json"))
        logger.info("Wrote profiler traces to %s. Open one at ui.perfetto.dev.", folder)

    def step() -> None:
        with world.patient():
            profile.step()

    schedule = torch.profiler.schedule(wait=config.wait, warmup=config.warmup, active=config.active, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=export, record_shapes=True) as profile:
        yield step
