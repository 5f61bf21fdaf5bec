"""Seconds from typing the command to the end of the first update, for small Diffusion on Push-T's keypoints.

    python -m benchmarks.startup [--rounds=3]

LeRobot loads in its own process, which starts sooner than its workers do. Files and bytecode are cached on both sides.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.training import CASES

CASE = CASES["keypoints"]
LEROBOT = """
import sys
from pathlib import Path
from lerobot.scripts import lerobot_train

update, mark = lerobot_train.update_policy, Path(sys.argv.pop())
lerobot_train.update_policy = lambda *args, **kwargs: (update(*args, **kwargs), mark.touch())[0]
lerobot_train.main()
"""


def until_written(side: str, mark: Path, *arguments: object) -> harness.Figures:
    started = harness.run(side, *arguments).started
    return {"first_step_s": mark.stat().st_mtime - started}


def paceline() -> harness.Figures:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        command = ("-m", "paceline", "train", *CASE.arguments(1, folder), "--log_freq=1")
        return until_written("paceline", folder / "metrics.jsonl", *command)


def lerobot() -> harness.Figures:
    with tempfile.TemporaryDirectory() as scratch:
        flags, mark = harness.for_lerobot(CASE.arguments(1, Path(scratch, "run"))), Path(scratch, "updated")
        return until_written("lerobot", mark, "-c", LEROBOT, *flags, "--num_workers=0", mark)


def bare_torch() -> harness.Figures:
    with tempfile.TemporaryDirectory() as scratch:
        mark = Path(scratch, "imported")
        return until_written("paceline", mark, "-c", "import sys, torch; open(sys.argv[1], 'w')", mark)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    harness.print_hardware()
    sides = {"lerobot": lerobot, "paceline": paceline, "import torch": bare_torch}
    for warm_up in sides.values():
        warm_up()
    results = harness.alternate(sides, rounds)
    theirs, ours, bare = (harness.median(side, "first_step_s") for side in results.values())
    ratio = harness.median_ratio(results["lerobot"], results["paceline"], "first_step_s")
    print(f"To the first step: {ours:.2f} s against {theirs:.2f} s, {ratio:.2f}× (floor 2×)")
    print(f"That is {ours - bare:.2f} s more than `import torch`, which takes {bare:.2f} s")


if __name__ == "__main__":
    main()
