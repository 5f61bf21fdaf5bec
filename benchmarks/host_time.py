"""What a training step asks of a GPU's host, on the null GPU: a mock that shows no values and no GPU times.

    python -m benchmarks.host_time [--cases act diffusion smolvla] [--variants default eager fp32] [--rounds 3]

Each variant is a real `paceline train` at full size. The time is the CPU time of the thread that launches
kernels, for which a GPU can't make up. Real launches would add some microseconds each.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import null_gpu
from benchmarks.harness import report, run

_PLAIN = ["--accelerator.cuda_graphs=false", "--accelerator.compile.enable=false"]
VARIANTS = {"default": [], "eager": _PLAIN, "fp32": [*_PLAIN, "--accelerator.mixed_precision=no"]}
TARGET_MS = 2.0
_STEPS = 12


def measure(kind: str, variant: str, rounds: int, scratch: Path) -> None:
    import torch

    from benchmarks.gpu.cases import CASES
    from benchmarks.gpu.real_run import run_for

    torch.autograd.set_multithreading_enabled(False)  # so that this thread's clock has the backward pass too
    marks = []

    def mark(step: int) -> None:
        if step % _STEPS == 0:
            marks.append({"ms": 1000 * time.thread_time(), **null_gpu.counts()})

    run_for(CASES[kind], scratch, rounds * _STEPS, mark, *VARIANTS[variant])
    spans = list(itertools.pairwise(marks))
    names = ("ms", "launches", "replays", "syncs")
    report(**{name: statistics.median(b[name] - a[name] for a, b in spans) / _STEPS for name in names})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", default=["act", "diffusion", "smolvla"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--rounds", type=int, default=3, help=f"of {_STEPS} steps")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scratch:
        return measure(options.cases[0], options.variants[0], options.rounds, options.scratch)
    if reason := null_gpu.obstacle():
        sys.exit(f"{reason}, so nothing was measured.")
    print(f"{'':22}{'host ms':>9}{'launches':>10}{'replays':>9}{'syncs':>7}")
    with tempfile.TemporaryDirectory() as scratch:
        for kind in options.cases:
            for variant in options.variants:
                own = [
                    f"--cases={kind}",
                    f"--variants={variant}",
                    f"--rounds={options.rounds}",
                    f"--scratch={scratch}",
                ]
                on_the_mock = ("-m", "benchmarks.gpu.null_gpu", "-m", "benchmarks.host_time")
                seen = run("paceline", *on_the_mock, *own, env={"HF_HUB_OFFLINE": "1"}).figures
                target = f"  (target: under {TARGET_MS:g} ms)" * (variant == "default")
                print(
                    f"{kind:11}{variant:11}{seen['ms']:9.2f}{seen['launches']:10.0f}{seen['replays']:9.0f}"
                    f"{seen['syncs']:7.0f}{target}",
                    flush=True,
                )
    return print("The null GPU shows no values and no GPU times.")


if __name__ == "__main__":
    main()
