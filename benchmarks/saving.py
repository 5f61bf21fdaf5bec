"""How long a checkpoint of full ACT holds up the real training loop, against LeRobot's.

python -m benchmarks.saving [--rounds=3]
"""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from unittest import mock

from benchmarks import harness

SAVE_FREQ, STEPS = 12, 36
FLAGS = [
    "--policy.type=act",
    "--policy.pretrained_backbone_weights=null",
    "--policy.push_to_hub=false",
    "--policy.device=cpu",
    "--dataset.repo_id=local/pusht",
    f"--dataset.root={harness.DATA / 'pusht_png_v30'}",
    "--batch_size=2",
    "--num_workers=0",
    f"--steps={STEPS}",
    f"--save_freq={SAVE_FREQ}",
]


def timed(owner, name, spans):
    function = getattr(owner, name)

    def wrapper(*arguments, **keywords):
        began = time.perf_counter()
        result = function(*arguments, **keywords)
        spans.append((began, time.perf_counter()))
        return result

    return mock.patch.object(owner, name, wrapper)


def measure(side):
    steps, saves = [], []
    with tempfile.TemporaryDirectory(dir=harness.ROOT) as folder:
        flags = [*FLAGS, f"--output_dir={folder}/run"]
        if side == "paceline":
            from paceline.cli.train import run
            from paceline.training.checkpointer import Checkpointer
            from paceline.training.step import TrainStep

            with timed(TrainStep, "run", steps), timed(Checkpointer, "save", saves):
                run(flags)
        else:
            from lerobot.scripts import lerobot_train

            sys.argv[1:] = harness.for_lerobot(flags)
            with timed(lerobot_train, "update_policy", steps), timed(lerobot_train, "save_checkpoint", saves):
                lerobot_train.main()
    # A background write competes with the steps that follow it, so also count all that they lose.
    ends = [end for _, end in steps]
    quiet_step = (ends[SAVE_FREQ - 1] - ends[2]) / (SAVE_FREQ - 3)
    followed = saves[:-1]
    harness.report(
        held_up_s=statistics.mean(end - began for began, end in followed),
        lost_s=(ends[-1] - ends[SAVE_FREQ - 1] - quiet_step * (STEPS - SAVE_FREQ)) / len(followed),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=harness.PYTHON, help="measure one side in this process")
    options = parser.parse_args()
    if options.side:
        return measure(options.side)

    def figures(side):
        return harness.run(side, "-m", "benchmarks.saving", f"--side={side}").figures

    harness.print_hardware()
    results = harness.alternate({side: partial(figures, side) for side in harness.PYTHON}, options.rounds)
    for key, label in (("held_up_s", "The loop waits"), ("lost_s", "With the slower steps that follow")):
        ours, theirs = (harness.median(results[side], key) for side in ("paceline", "lerobot"))
        ratio = harness.median_ratio(results["paceline"], results["lerobot"], key)
        print(f"{label}: {ours:.3f} s a save, against {theirs:.3f} s; ratio {ratio:.2f}")
    return None


if __name__ == "__main__":
    main()
