"""Paceline at its defaults against LeRobot at its best, on one GPU, with synthetic data and no network.

    python -m benchmarks.gpu [--cases act diffusion smolvla pi0] [--minutes 9]
    python -m benchmarks.gpu --paths baseline eager graphed compiled compiled+graphed     # each speed-up by itself
    python -m benchmarks.gpu --device cpu --tiny     # only shows that the code runs

`default` is a real `paceline train`, after its first epoch. LeRobot's batches lie ready in pinned memory, and its
best is the fastest of its precisions and its compile_model. Without LeRobot, the baseline is Paceline's plain
eager path: no frames on the GPU, no cache of frozen outputs, no channels-last kernels.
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

from benchmarks.gpu import null_gpu
from benchmarks.gpu.cases import CASES, Case
from benchmarks.gpu.rig import PREDICTED_AT_ONCE

Job = tuple[str, str, str]
"""The policy, the path and the precision."""
Results = dict[Job, dict[str, Any]]

_PRECISIONS = {"bf16": "bf16", "no": "fp32", "fp16": "fp16", "own": "own"}
_PATHS = ("baseline", "default", "eager", "graphed", "compiled", "compiled+graphed")
_LEROBOT_COMPILES = ("diffusion", "smolvla")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}


def has_lerobot() -> bool:
    command = [sys.executable, "-c", "import benchmarks.gpu.lerobot_side"]
    finished = subprocess.run(command, env=os.environ | _OFFLINE, capture_output=True, text=True)
    if finished.returncode:
        print(f"LeRobot can't be imported: {finished.stderr.strip().splitlines()[-1]}", flush=True)
    return not finished.returncode


def plan(options: argparse.Namespace, lerobot: bool) -> list[Job]:
    jobs = []
    for kind, path, precision in itertools.product(options.cases, options.paths, options.precisions):
        large = kind.startswith("pi0")
        is_first = precision == options.precisions[0]
        if path == "default":
            jobs += [(kind, path, "own")] * is_first
        elif path != "baseline":
            jobs += [(kind, path, precision)] * (
                is_first or path == "eager" or not (large or "compiled" in path)
            )
        elif not large:  # pi0's aim is no ratio
            jobs.append((kind, "LeRobot" if lerobot else "plain", precision))
            jobs += [(kind, "LeRobot+compiled", precision)] * (
                is_first and lerobot and kind in _LEROBOT_COMPILES
            )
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
    own, exact = results[job], results[kind, "eager", "no"]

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
    counted = own if path == "default" else results[kind, "eager", "bf16"]
    ideal_s = not path.startswith(baseline) and "step_s" in own and counted.get("mfu_s")
    mfu = f"{ideal_s * (2 if precision == 'no' else 1) / own['step_s']:.0%}" if ideal_s else ""
    training, predicting = [*timing("step_s"), mfu, gap("loss")], [*timing("predict_s"), gap("actions")]
    return [path, _PRECISIONS[precision], *training, *predicting, own.get("problem", "")]


def show(case: Case, jobs: list[Job], results: Results) -> None:
    baseline = "LeRobot" if any(path == "LeRobot" for _, path, _ in jobs) else "plain"
    against = "LeRobot" if baseline == "LeRobot" else "Paceline's plain eager path"
    print(f"\n{case}: against {against}")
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


def headline(case: Case, jobs: list[Job], results: Results) -> str:
    """The default against the fastest form of LeRobot, with a word on any that is missing."""
    ours, aim = results[case.kind, "default", "own"], f" Aim on an H100: {case.aim}." * bool(case.aim)
    if "step_s" not in ours:
        return f"{case.kind}: not measured.{aim}"
    line = f"{case.kind}: {1000 * ours['step_s']:.1f} ms a step ({ours['layout']})"
    line += f", {ours['mfu_s'] / ours['step_s']:.0%} MFU" if ours["mfu_s"] else ""
    theirs = {
        f"{job[1]}, {_PRECISIONS[job[2]]}": results[job] for job in jobs if job[1].startswith("LeRobot")
    }
    times = {name: figures["step_s"] for name, figures in theirs.items() if "step_s" in figures}
    if times:
        best = min(times, key=times.__getitem__)
        line += f", {times[best] / ours['step_s']:.2f}× LeRobot's best ({best}: {1000 * times[best]:.1f} ms)"
    missing = "; ".join(f"{name} ({theirs[name].get('problem')})" for name in theirs if name not in times)
    return f"{line}.{aim}" + f" Not measured: {missing}." * bool(missing)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["act", "diffusion", "smolvla", "pi0"])
    parser.add_argument("--paths", nargs="+", choices=_PATHS, default=["baseline", "default"])
    parser.add_argument("--precisions", nargs="+", choices=("bf16", "no", "fp16"), default=["bf16", "no"])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="the smallest models and batches")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--peak-tflops", type=float, help="in bf16, for MFU; known for common GPUs")
    parser.add_argument("--minutes", type=float, default=9)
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
    headlines = []
    for kind in options.cases:
        case, own = (
            CASES[kind].shrunk() if options.tiny else CASES[kind],
            [job for job in jobs if job[0] == kind],
        )
        show(case, own, results)
        headlines += [headline(case, own, results)] * ("default" in options.paths)
    print(
        "\nRatios are speeds. Gaps are relative, from the eager path in fp32. A GPU's fp32 is TF32 on all sides."
    )
    print("", *headlines, sep="\n")
    if null_gpu.is_loaded():
        print(
            "This was the null GPU, which shows no values and no GPU times: these are the host's times alone."
        )
    sys.exit(any(figures.get("problem") == "FAILED" for figures in results.values()))


if __name__ == "__main__":
    main()
