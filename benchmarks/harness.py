"""What the benchmarks share: each side runs in a process of its own, in turns, and the ratio is a median.

A machine's speed drifts within minutes, so only figures from neighbouring runs are ever divided.
"""

import json
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("PACELINE_BENCHMARK_DATA", ROOT.parent / "shared" / "data"))
PYTHON = {"paceline": ROOT / ".venv/bin/python", "lerobot": ROOT / ".venv-oracle/bin/python"}
_MARK = "benchmark figures: "

Figures = dict[str, float]

# Diffusion's preset has no flag for a fused optimizer, so this spells the preset out.
_FUSED_DIFFUSION = (
    "--use_policy_training_preset=false --optimizer.type=adam --optimizer.fused=true --optimizer.lr=1e-4 "
    "--optimizer.betas=[0.95,0.999] --optimizer.weight_decay=1e-6 "
    "--scheduler.type=diffuser --scheduler.num_warmup_steps=500"
)


def for_lerobot(flags: Sequence[str]) -> list[str]:
    """`flags` of `lerobot-train`, with its fused optimizer and without its tracker, which is on by default."""
    fused = _FUSED_DIFFUSION if "--policy.type=diffusion" in flags else "--policy.optimizer_fused=true"
    return [*flags, *fused.split(), "--trackio.enable=false"]


@dataclass(frozen=True)
class Finished:
    output: str
    started: float
    """The time of the launch, by time.time()."""
    seconds: float
    peak_memory_gb: float

    @property
    def figures(self) -> Figures:
        """What the process passed to `report`, with its duration and peak memory."""
        figures = {"seconds": self.seconds, "peak_memory_gb": self.peak_memory_gb}
        for line in self.output.splitlines():
            if _MARK in line:
                figures |= json.loads(line.partition(_MARK)[2])
        return figures


def report(**figures: float) -> None:
    """Called in the measured process."""
    print(f"\n{_MARK}{json.dumps(figures)}", flush=True)


def run(side: str, *arguments: object, env: Mapping[str, str] | None = None) -> Finished:
    """Run the Python of `side`, paceline or lerobot, with `arguments`, from the repository's root."""
    if not PYTHON[side].exists():
        sys.exit(f"{PYTHON[side]} is missing. `make benchmark` creates both environments.")
    command = [str(PYTHON[side]), *map(str, arguments)]
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started, peak = time.time(), 0
        process = psutil.Popen(command, cwd=ROOT, env=inherited | dict(env or {}), stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, _private_bytes(process))
            time.sleep(0.25)
        seconds = time.time() - started
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{output[-4000:]}")
    return Finished(output, started, seconds, peak / 1e9)


def _private_bytes(process: psutil.Process) -> int:
    """Anonymous and shared memory of a process and its children. Mapped files are page cache."""
    kilobytes = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{each.pid}/status").read_text().splitlines()
                kilobytes += sum(
                    int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem"))
                )
    return 1024 * kilobytes


def alternate(sides: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, list[Figures]]:
    """Each side's figures for each round. Every other round runs in the opposite order."""
    results: dict[str, list[Figures]] = {name: [] for name in sides}
    for index in range(rounds):
        for name in reversed(list(sides)) if index % 2 else sides:
            results[name].append(figures := sides[name]())
            shown = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
            print(f"  round {index + 1}, {name}: {shown}", flush=True)
    return results


def median(rounds: Sequence[Figures], key: str) -> float:
    return statistics.median(figures[key] for figures in rounds)


def median_ratio(above: Sequence[Figures], below: Sequence[Figures], key: str) -> float:
    return statistics.median(a[key] / b[key] for a, b in zip(above, below, strict=True))


def measure_peak_tflops() -> float:
    """The best that MKL or oneDNN reaches on a large fp32 matrix product."""
    import torch

    from paceline.device.kernels.onednn import faster_products

    matrix, seconds = torch.randn(2048, 2048), []
    for library in 6 * (nullcontext, faster_products):
        with library():
            start = time.perf_counter()
            torch.mm(matrix, matrix)
            seconds.append(time.perf_counter() - start)
    peak = 2 * 2048**3 / min(seconds) / 1e12
    print(f"Matrix products peak at {1000 * peak:.0f} GFLOP/s", flush=True)
    return peak


def print_hardware() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    print(f"{cpu}, {len(os.sched_getaffinity(0))} cores, {psutil.virtual_memory().total / 1e9:.0f} GB")
    for side in PYTHON:
        script = f"from importlib.metadata import version as v; print(v('{side}'), 'on torch', v('torch'))"
        print(side, run(side, "-c", script).output.strip(), flush=True)
