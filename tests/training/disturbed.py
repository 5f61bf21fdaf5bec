"""`paceline`, with the disturbances that DISTURB names, for tests that need a real launcher in between."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import torch

from paceline.cli.main import main
from paceline.data.lerobot.samples import LeRobotSamples
from tests.training.support import around_steps

RANK = int(os.environ.get("RANK", "0"))


def observe(train_step):
    """Record the dtypes that the layers compute in. Rank 1 alone overflows, in step 11."""
    seen = {}

    def note(name):
        def hook(_module, _inputs, output):
            seen[name] = str(output.dtype)
            seen["cores"] = sorted(os.sched_getaffinity(0))
            seen["debug"] = torch.distributed.get_debug_level().name
            Path(train_step.config.output_dir, f"seen{RANK}.json").write_text(json.dumps(seen))
            return output * 1e6 if (name, RANK, train_step.progress.step) == ("layer", 1, 11) else output

        return hook

    if train_step.progress.step == 0:
        train_step.policy.latent_in.register_forward_hook(note("layer"))
        train_step.policy.action_head.register_forward_hook(note("head"))


def hang(train_step):
    if (RANK, train_step.progress.step) == (1, 3):
        time.sleep(600)


def prepare_slowly(samples, prepare=LeRobotSamples.prepare):
    time.sleep(7 if RANK == 1 else 0)
    prepare(samples)


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        for name in os.environ["DISTURB"].split():
            if name == "slow_cache":
                LeRobotSamples.prepare = prepare_slowly
            else:
                stack.enter_context(around_steps(globals()[name]))
        main(sys.argv[1:])
