"""Training steps per second: `paceline train` against `lerobot-train`, with the same flags, in fp32 on the CPU.

    python -m benchmarks.training [--cases keypoints pixels act] [--rounds 3]

Both sides run their real command. The first steps are left out as warm-up, and a step includes its wait for data.
LeRobot has its fused optimizer. In the first round it tries several worker and thread counts, and on keypoints
its compiled U-Net too, and it keeps the fastest.
Paceline loads inside the step, since its threads would have so short a run's batches ready before the clock starts.
Backbones start from random weights, so that nothing is downloaded.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import harness

SMALL_DIFFUSION = (
    "--policy.type=diffusion --policy.horizon=16 --policy.n_action_steps=8 --policy.down_dims=[64,128,256]"
)
COMMON = (
    "--policy.device=cpu --policy.push_to_hub=false --policy.pretrained_backbone_weights=null "
    "--save_checkpoint=false"
)


@dataclass(frozen=True)
class Case:
    title: str
    dataset: str
    flags: str
    warmup: int
    steps: int
    """A multiple of `warmup`."""
    floor: float
    lerobot_settings: tuple[str, ...]
    """Each is workers:threads, where 0 threads means one for each core, and perhaps :compiled."""

    def arguments(self, steps: int, folder: Path) -> list[str]:
        dataset = [f"--dataset.repo_id=local/{self.dataset}", f"--dataset.root={harness.DATA / self.dataset}"]
        return [*dataset, *self.flags.split(), *COMMON.split(), f"--steps={steps}", f"--output_dir={folder}"]


CASES = {
    "keypoints": Case(
        "Small Diffusion on pusht_keypoints, batch 64",
        "pusht_keypoints",
        f"{SMALL_DIFFUSION} --batch_size=64",
        warmup=10,
        steps=40,
        floor=1.8,
        lerobot_settings=("0:0", "1:0", "2:0", "1:1", "0:0:compiled"),
    ),
    "pixels": Case(
        "Small Diffusion on pusht, batch 32",
        "pusht",
        f"{SMALL_DIFFUSION} --batch_size=32",
        warmup=2,
        steps=4,
        floor=1.3,
        lerobot_settings=("0:0", "1:0"),
    ),
    "act": Case(
        "Full ACT on g1_v30, batch 4",
        "g1_v30",
        "--policy.type=act --batch_size=4",
        warmup=2,
        steps=2,
        floor=1.2,
        lerobot_settings=("0:0",),  # loading is a small part of its step, and workers only add to its memory
    ),
}


def time_paceline(case: Case, peak_tflops: float) -> harness.Figures:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        arguments = case.arguments(case.warmup + case.steps, folder)
        extra = ["--num_workers=0", f"--log_freq={case.warmup}", f"--profiler.peak_tflops={peak_tflops}"]
        finished = harness.run("paceline", "-m", "paceline", "train", *arguments, *extra)
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    before, *timed = lines
    step_s = (timed[-1]["elapsed_s"] - before["elapsed_s"]) / case.steps
    return {
        "step_s": step_s,
        "data_share": statistics.mean(line["time/data_s"] for line in timed) / step_s,
        "share_of_peak": timed[0]["mfu"] * timed[0]["step_s"] / step_s,
        "peak_memory_gb": finished.peak_memory_gb,
    }


class LeRobotSide:
    def __init__(self, name: str) -> None:
        self.name, self.settings = name, CASES[name].lerobot_settings

    def __call__(self) -> harness.Figures:
        command = ("-m", "benchmarks.training", "--cases", self.name, "--as-lerobot", *self.settings)
        figures = harness.run("lerobot", *command).figures
        best = min(self.settings, key=figures.__getitem__)
        self.settings = (best,)
        return {"step_s": figures[best], **figures}


def run_lerobot(case: Case, settings: list[str]) -> None:
    """Runs in LeRobot's environment: its own command, with the time noted after each update."""
    import torch
    from lerobot.scripts import lerobot_train

    update, cores, ends = lerobot_train.update_policy, torch.get_num_threads(), []

    def timed_update(*arguments: object, **keywords: object) -> object:
        result = update(*arguments, **keywords)
        ends.append(time.perf_counter())
        return result

    lerobot_train.update_policy = timed_update
    for setting in settings:
        workers, threads, *compiled = setting.split(":")
        torch.set_num_threads(int(threads) or cores)
        with tempfile.TemporaryDirectory() as scratch:
            sys.argv[1:] = harness.for_lerobot(case.arguments(case.warmup + case.steps, Path(scratch, "run")))
            sys.argv += [f"--num_workers={workers}", "--dataloader_multiprocessing_context=fork"]
            sys.argv += ["--policy.compile_model=true"] * len(compiled)
            lerobot_train.train()
        harness.report(**{setting: (ends[-1] - ends[-1 - case.steps]) / case.steps})


def compare(name: str, rounds: int, peak_tflops: float) -> str:
    case, lerobot = CASES[name], LeRobotSide(name)
    print(case.title, flush=True)
    results = harness.alternate(
        {"lerobot": lerobot, "paceline": partial(time_paceline, case, peak_tflops)}, rounds
    )
    theirs, ours = results["lerobot"], results["paceline"]
    ratio = harness.median_ratio(theirs, ours, "step_s")
    memory = max(each["peak_memory_gb"] for each in ours), min(each["peak_memory_gb"] for each in theirs)
    return (
        f"{case.title}: {ratio:.2f}× LeRobot's steps per second (floor {case.floor}×)\n"
        f"  s/step {harness.median(ours, 'step_s'):.3f} against {harness.median(theirs, 'step_s'):.3f} "
        f"(workers:threads {lerobot.settings[0]}); peak memory {memory[0]:.2f} GB against {memory[1]:.2f}\n"
        f"  {harness.median(ours, 'data_share'):.1%} of the step is data; the plain model's arithmetic would be "
        f"{harness.median(ours, 'share_of_peak'):.0%} of the matrix-product peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as-lerobot", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_lerobot:
        run_lerobot(CASES[options.cases[0]], options.as_lerobot)
        return
    harness.print_hardware()
    peak_tflops = harness.measure_peak_tflops()
    print("", *[compare(name, options.rounds, peak_tflops) for name in options.cases], sep="\n")


if __name__ == "__main__":
    main()
