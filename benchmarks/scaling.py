"""Full ACT on several ranks: memory under FSDP, and speed on two ranks.

python -m benchmarks.scaling [memory] [speed] [--rounds=3] [--batch=8]
"""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks import harness

PHASES = ("forward", "backward", "optimizer")
ACT = ["--policy.type=act", "--policy.pretrained_backbone_weights=null", "--policy.device=cpu"]
ONE_STEP = [f"--dataset.root={harness.DATA / 'pusht_png_v30'}", "--batch_size=1", "--steps=1"]


def report_bytes(flags):
    """On each rank: the storage behind the weights, gradients and optimizer state, just before an update."""
    import torch

    from paceline.cli.train import run
    from paceline.distributed.shards import local
    from paceline.distributed.world import join_world
    from paceline.optim.optimizer import Optimizer

    step = Optimizer.step

    def weigh(optimizer, *arguments, **keywords):
        weights = list(optimizer.parameters.values())
        tensors = [*weights, *(weight.grad for weight in weights), *optimizer.state.values()]
        with torch.no_grad():
            storages = {(held := local(each).untyped_storage()).data_ptr(): held.nbytes() for each in tensors}
        sizes = world.gather(sum(storages.values()))
        if world.is_main:
            harness.report(most_bytes=max(sizes))
        step(optimizer, *arguments, **keywords)

    with join_world("cpu") as world, mock.patch.object(Optimizer, "step", weigh):
        run(flags)


def memory():
    def weigh(ranks):
        with tempfile.TemporaryDirectory() as folder:
            flags = [
                *ACT,
                *ONE_STEP,
                "--parallelism.dp_shard=-1",
                "--save_checkpoint=false",
                f"--output_dir={folder}",
            ]
            program = (
                "from functools import partial; from benchmarks.scaling import report_bytes; "
                "from paceline.launch.supervisor import run_on_ranks; import sys; "
                "run_on_ranks(partial(report_bytes, sys.argv[2:]), int(sys.argv[1]))"
            )
            return harness.run("paceline", "-c", program, ranks, *flags).figures

    whole = weigh(1)
    print(f"Weights, gradients and optimizer state on one rank: {whole['most_bytes'] / 1e6:.1f} MB")
    for ranks in (2, 3, 4):
        most = weigh(ranks)["most_bytes"]
        print(
            f"  FSDP on {ranks}: at most {most / 1e6:.1f} MB a rank, {most * ranks / whole['most_bytes']:.3f} of 1/N"
        )


def timed_run(ranks, batch):
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--dataset.root={harness.DATA / 'g1_v30'}", f"--batch_size={batch}", f"--nproc={ranks}"]
        flags += ["--steps=4", "--log_freq=1", "--save_checkpoint=false"]
        command = ("-m", "paceline", "train", *ACT, *flags, f"--output_dir={folder}")
        harness.run("paceline", *command, env={"OMP_NUM_THREADS": "1"})
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()[2:]]
    step_s = statistics.mean(row["step_s"] for row in rows)
    return {
        "samples_per_s": ranks * batch / step_s,
        **{f"{phase}_s": statistics.mean(row[f"time/{phase}_s"] for row in rows) for phase in PHASES},
    }


def unconnected_pair(batch):
    """The machine's limit: two runs at once that exchange nothing, at the pace of the slower."""
    with ThreadPoolExecutor(2) as pool:
        return {
            "samples_per_s": 2
            * min(each["samples_per_s"] for each in pool.map(timed_run, (1, 1), (batch, batch)))
        }


def speed(rounds, batch):
    sides = {f"{n} ranks": partial(timed_run, n, batch) for n in (1, 2)}
    one, two, pair = harness.alternate(
        sides | {"unconnected": partial(unconnected_pair, batch)}, rounds
    ).values()
    rates = [harness.median(side, "samples_per_s") for side in (two, one)]
    ratio = harness.median_ratio(two, one, "samples_per_s")
    print(f"Two one-thread ranks: {rates[0]:.3f} samples/s against {rates[1]:.3f} on one; ratio {ratio:.2f}")
    print(f"Two unconnected runs at once: ratio {harness.median_ratio(pair, one, 'samples_per_s'):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["memory", "speed"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8, help="samples on each rank")
    options = parser.parse_args()
    harness.print_hardware()
    if "memory" in options.parts:
        memory()
    if "speed" in options.parts:
        speed(options.rounds, options.batch)


if __name__ == "__main__":
    main()
