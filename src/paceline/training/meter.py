"""Metrics and timers that gather on the device, and are read only when a step is logged or saved."""

import contextlib
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from paceline.config.parallel import ProfilerConfig
from paceline.device.precision import widest_float
from paceline.distributed.world import World

Totals = dict[str, list[float]]
"""Name -> [sum, count]."""


class Meter:
    def __init__(self, world: World, profiler: ProfilerConfig) -> None:
        self._world, self._profiler = world, profiler
        self._on_gpu = world.device.type == "cuda"
        self.totals: Totals = {}
        """What has been collected from all ranks since the last logged step. A checkpoint keeps it."""
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._events: deque[tuple[str, torch.cuda.Event, torch.cuda.Event]] = deque()
        self._steps = 0
        self._since = time.perf_counter()

    def add(self, values: Mapping[str, Tensor]) -> None:
        """Non-finite values are left out: their steps count as skipped."""
        # A user's module may make a metric on the host.
        device = self._world.device
        moved = [value.detach().to(device, non_blocking=self._on_gpu) for value in values.values()]
        row = torch.stack([value.to(widest_float(device)).reshape(()) for value in moved])
        entry = torch.stack([row.nan_to_num(0, 0, 0), row.isfinite()])
        names = tuple(values)
        self._sums[names] = self._sums[names] + entry if names in self._sums else entry

    def count_step(self) -> None:
        self._steps += 1
        while self._events and self._events[0][2].query():
            self._read_event()

    def restart_clock(self) -> None:
        """Leave the time since the last collection, spent on evaluation, out of the steps'."""
        self._since = time.perf_counter()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """On a GPU this is the device's time, so `data` is how long the device itself went without."""
        self._world.mark(f"the {name} phase")
        with contextlib.ExitStack() as ranges:
            if self._profiler.enable:
                ranges.enter_context(torch.profiler.record_function(name))
            if self._profiler.nvtx:
                ranges.enter_context(torch.cuda.nvtx.range(name))
            if self._on_gpu:
                start = _record_event()
                yield
                self._events.append((name, start, _record_event()))
            else:
                began = time.perf_counter()
                yield
                self._seconds[name] += time.perf_counter() - began

    def collect(self) -> None:
        """Move every rank's values into `totals`. This waits for the device, and for the other ranks."""
        if not self._steps:
            return
        values = [
            (name, total, count)
            for names, sums in self._sums.items()
            for name, total, count in zip(names, *sums.tolist(), strict=True)
        ]
        while self._events:
            self._read_event()
        now = time.perf_counter()
        ranks = self._world.gather((values, dict(self._seconds), now - self._since))
        for name, total, count in (entry for entries, _, _ in ranks for entry in entries):
            self._count(name, total, count)
        self._count("step_s", max(wall for _, _, wall in ranks), self._steps)
        for name in self._seconds:
            seconds = [timers[name] for _, timers, _ in ranks]
            self._count(f"time/{name}_s", sum(seconds) / len(seconds), self._steps)
            self._count(f"time/{name}_s_min", min(seconds), self._steps)
            self._count(f"time/{name}_s_max", max(seconds), self._steps)
        self._sums.clear()
        self._seconds.clear()
        self._steps, self._since = 0, now

    def read(self) -> dict[str, float]:
        """The means since the last reading, over the steps and ranks that had each value."""
        self.collect()
        totals, self.totals = self.totals, {}
        return {name: total / count if count else math.nan for name, (total, count) in totals.items()}

    def _count(self, name: str, total: float, count: float) -> None:
        before = self.totals.get(name, [0.0, 0.0])
        self.totals[name] = [before[0] + total, before[1] + count]

    def _read_event(self) -> None:
        name, start, end = self._events.popleft()
        end.synchronize()
        self._seconds[name] += start.elapsed_time(end) / 1000


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
