"""Training steps and predictions on one GPU, from synthetic data in memory and with no network.

    python -m benchmarks.gpu [--cases act diffusion smolvla pi0] [--minutes 7.5]
    python -m benchmarks.gpu --device cpu --tiny     # only shows that the code runs

The baseline is LeRobot where it can be imported; elsewhere, and for pi0, it is Paceline's plain eager path:
no frames on the GPU, no cache of frozen outputs, no channels-last kernels. Neither side decodes video.
Compiled variants come last, and what is left when the time is up is skipped.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.cases import CASES, Case
from benchmarks.gpu.rig import PREDICTED_AT_ONCE

Job = tuple[str, str, str]
"""The policy, the path and the precision."""
Results = dict[Job, dict[str, Any]]

_PRECISIONS = {"bf16": "bf16", "no": "fp32", "fp16": "fp16"}
_PATHS = ("baseline", "default", "graphed", "compiled", "compiled+graphed")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}


def has_lerobot() -> bool:
    command = [sys.executable, "-c", "import benchmarks.gpu.lerobot_side"]
    return subprocess.run(command, env=os.environ | _OFFLINE, capture_output=True).returncode == 0


def plan(options: argparse.Namespace, lerobot: bool) -> list[Job]:
    jobs = []
    for kind, path, precision in itertools.product(options.cases, options.paths, options.precisions):
        large = kind.startswith("pi0")
        if precision == options.precisions[0] or path == "default" or not (large or "compiled" in path):
            baseline = "LeRobot" if lerobot and not large else "plain"
            jobs.append((kind, baseline if path == "baseline" else path, precision))
    # The VLAs have the fewest kinds of block to compile.
    waits = ("pi0", "pi05", "smolvla", "act", "diffusion")
    return sorted(jobs, key=lambda job: waits.index(job[0]) if "compiled" in job[1] else -1)


def run(jobs: list[Job], options: argparse.Namespace, deadline: float) -> Results:
    """One process takes the jobs in turn. If one ends it, the next process goes on after that one."""
    results: Results = defaultdict(dict)
    with tempfile.TemporaryDirectory() as scratch:
        figures = Path(scratch, "figures.jsonl")
        while jobs and (remaining := deadline - time.monotonic()) > 0:
            figures.write_text("")
            order = vars(options) | {"jobs": jobs, "scratch": scratch}
            command = [sys.executable, "-m", "benchmarks.gpu.measure", json.dumps(order)]
            # A file, since a compiler's workers would keep a pipe open after the timeout.
            with Path(scratch, "log").open("w+", errors="replace") as log:
                try:
                    code = subprocess.call(
                        command, env=os.environ | _OFFLINE, stdout=log, stderr=log, timeout=remaining
                    )
                except subprocess.TimeoutExpired:
                    code = None
                log.seek(0)
                output = log.read()
            for job, values in map(json.loads, figures.read_text().splitlines()):
                results[tuple(job)] |= values
            jobs = [job for job in jobs if "done" not in results[job]]
            if jobs and code:
                failed = jobs.pop(0)
                results[failed]["problem"] = "FAILED"
                print(
                    f"{' '.join(failed)} failed with exit code {code}:\n{output[-3000:]}",
                    file=sys.stderr,
                    flush=True,
                )
    for job in jobs:
        results[job]["problem"] = "out of time"
    return results


def row(job: Job, results: Results, baseline: str) -> list[str]:
    kind, path, precision = job
    own, exact = results[job], results[kind, "default", "no"]

    def ratio(key: str, other: Job) -> str:
        return f"{results[other][key] / own[key]:.2f}×" if key in own and key in results[other] else ""

    def timing(key: str) -> list[str]:
        shown = f"{1000 * own[key]:.1f}" if key in own else ""
        return [shown, ratio(key, (kind, baseline, precision)), ratio(key, (kind, path, "no"))]

    def gap(key: str) -> str:
        if key not in own or key not in exact:
            return ""
        return f"{np.linalg.norm(np.subtract(own[key], exact[key])) / np.linalg.norm(exact[key]):.1e}"

    # The baselines don't cache frozen outputs, so their arithmetic differs.
    ideal_s = path != baseline and "step_s" in own and results[kind, "default", "bf16"].get("mfu_s")
    mfu = f"{ideal_s * (2 if precision == 'no' else 1) / own['step_s']:.0%}" if ideal_s else ""
    training, predicting = [*timing("step_s"), mfu, gap("loss")], [*timing("predict_s"), gap("actions")]
    return [path, _PRECISIONS[precision], *training, *predicting, own.get("problem", "")]


def show(case: Case, jobs: list[Job], results: Results) -> None:
    baseline = "LeRobot" if any(path == "LeRobot" for _, path, _ in jobs) else "plain"
    against = "LeRobot" if baseline == "LeRobot" else "Paceline's plain eager path"
    print(f"\n{case}: against {against}" + (f" (aim on an H100: {case.aim})" if case.aim else ""))
    ratios = [f"vs {baseline}", "vs fp32"]
    table = [
        [
            "",
            "",
            "ms/step",
            *ratios,
            "MFU",
            "loss gap",
            f"ms/{PREDICTED_AT_ONCE} chunks",
            *ratios,
            "action gap",
            "",
        ]
    ]
    table += [row(job, results, baseline) for job in jobs]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.rjust, cells, widths)).rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["act", "diffusion", "smolvla", "pi0"])
    parser.add_argument("--paths", nargs="+", choices=_PATHS, default=list(_PATHS))
    parser.add_argument("--precisions", nargs="+", choices=_PRECISIONS, default=list(_PRECISIONS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="the smallest models and batches")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--peak-tflops", type=float, help="in bf16, for MFU; known for common GPUs")
    parser.add_argument("--minutes", type=float, default=7.5)
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            "PyTorch sees no GPU, so nothing was measured. `--device cpu --tiny` shows that the code runs."
        )
    device = (
        torch.cuda.get_device_name() if options.device == "cuda" else "A CPU, where graphs are only acted out"
    )
    lerobot = "baseline" in options.paths and has_lerobot()
    print(f"{device}; torch {torch.__version__}; LeRobot {'is' if lerobot else 'is not'} in use.", flush=True)
    jobs = plan(options, lerobot)
    results = run(jobs, options, deadline)
    for kind in options.cases:
        show(
            CASES[kind].shrunk() if options.tiny else CASES[kind],
            [job for job in jobs if job[0] == kind],
            results,
        )
    print(
        "\nRatios are speeds. Gaps are relative, from the default path in fp32. A GPU's fp32 is TF32 on all sides."
    )
    sys.exit(any(figures.get("problem") == "FAILED" for figures in results.values()))


if __name__ == "__main__":
    main()
