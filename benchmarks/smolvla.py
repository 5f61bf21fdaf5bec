"""Full SmolVLA on pusht_png_v30, batch 4: `paceline train` against `lerobot-train`, in fp32 on the CPU.

    python -m benchmarks.smolvla [--rounds 3] [--steps 2]

Both sides run their real command from the published SmolVLM2 weights, and the first step is a warm-up.
LeRobot has its fused optimizer. Its bf16 layers are cast to fp32, since a CPU without bf16 would emulate them.
Paceline runs twice with one seed, and so on the same frames: with an empty cache, as in a first epoch, and then
as in later ones. Each round has another seed, since Paceline's time depends on how many actions lie
past an episode's end.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import harness

FLAGS = (
    "--policy.type=smolvla --policy.load_vlm_weights=true --policy.device=cpu --policy.push_to_hub=false "
    "--batch_size=4 --save_checkpoint=false --log_freq=1 --dataset.repo_id=local/pusht_png_v30"
)


def arguments(timed_steps: int, folder: Path) -> list[str]:
    root = harness.DATA / "pusht_png_v30"
    return [*FLAGS.split(), f"--dataset.root={root}", f"--steps={1 + timed_steps}", f"--output_dir={folder}"]


def time_paceline(steps: int, seeds: Iterator[int], peak_tflops: float) -> harness.Figures:
    figures, seed = {"peak_memory_gb": 0.0, "seconds": 0.0}, next(seeds)
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("first_epoch_s", "seen_s"):
            folder, own = Path(scratch, name), (f"--dataset.cache_dir={scratch}/cache", f"--seed={seed}")
            command = ("-m", "paceline", "train", f"--profiler.peak_tflops={peak_tflops}")
            finished = harness.run("paceline", *command, *arguments(steps, folder), *own)
            lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
            figures[name] = (lines[-1]["elapsed_s"] - lines[0]["elapsed_s"]) / steps
            figures["peak_memory_gb"] = max(figures["peak_memory_gb"], finished.peak_memory_gb)
            figures["seconds"] += finished.seconds
    return figures | {"share_of_peak": lines[-1]["mfu"] * lines[-1]["step_s"] / figures["seen_s"]}


def time_lerobot(steps: int) -> harness.Figures:
    figures = harness.run("lerobot", "-m", "benchmarks.smolvla", "--as-lerobot", f"--steps={steps}").figures
    return figures | {"first_epoch_s": figures["step_s"], "seen_s": figures["step_s"]}


def run_lerobot(steps: int) -> None:
    """Runs in LeRobot's environment. Four small images load at once, so workers would only take cores."""
    from lerobot.scripts import lerobot_train

    make, update, ends = lerobot_train.make_policy, lerobot_train.update_policy, []

    def timed_update(*given: object, **keywords: object) -> object:
        result = update(*given, **keywords)
        ends.append(time.perf_counter())
        return result

    lerobot_train.make_policy = lambda *given, **keywords: make(*given, **keywords).float()
    lerobot_train.update_policy = timed_update
    with tempfile.TemporaryDirectory() as scratch:
        sys.argv[1:] = harness.for_lerobot([*arguments(steps, Path(scratch, "run")), "--num_workers=0"])
        lerobot_train.train()
    harness.report(step_s=(ends[-1] - ends[0]) / steps)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each run")
    parser.add_argument("--as-lerobot", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_lerobot:
        run_lerobot(options.steps)
        return
    harness.print_hardware()
    sides = {
        "lerobot": partial(time_lerobot, options.steps),
        "paceline": partial(
            time_paceline, options.steps, itertools.count(1000), harness.measure_peak_tflops()
        ),
    }
    theirs, ours = harness.alternate(sides, options.rounds).values()
    for key, title, floor in (("first_epoch_s", "First epoch", 1), ("seen_s", "Frames seen once", 5)):
        print(
            f"{title}: {harness.median_ratio(theirs, ours, key):.2f}× LeRobot's steps per second "
            f"(floor {floor}×); s/step {harness.median(ours, key):.2f} against {harness.median(theirs, key):.2f}"
        )
    print(f"What isn't cached runs at {harness.median(ours, 'share_of_peak'):.0%} of the matrix-product peak")
    memory = max(each["peak_memory_gb"] for each in ours), min(each["peak_memory_gb"] for each in theirs)
    print(f"Peak memory {memory[0]:.2f} GB against {memory[1]:.2f}")


if __name__ == "__main__":
    main()
