"""`train`: start the ranks if nobody has, and run on each. The launcher's process never imports torch."""

import contextlib
import os
from functools import partial
from pathlib import Path

from paceline.config.train import TrainConfig
from paceline.engine.placement import find_placement
from paceline.engine.run_folder import choose_folder
from paceline.engine.supervisor import run_on_ranks
from paceline.tracking.console import console


def train(config: TrainConfig) -> Path:
    """Train, or resume the run in `config.output_dir`. Returns the run's folder."""
    # Without this, torch's C++ warnings come from every rank, past the console.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Named here, so that restarted ranks find the same folder.
    folder = choose_folder(config)
    with console(find_placement().rank):
        if config.dry_run:
            from paceline.engine.dry_run import dry_run

            dry_run(config, folder)
            return folder
        return run_on_ranks(partial(_train_rank, config, folder), config.nproc, config.max_restarts) or folder


def _train_rank(config: TrainConfig, own_choice: Path) -> Path:
    with console(find_placement().rank) as log_file:
        from paceline.engine.assemble import Run
        from paceline.engine.world import join_world

        with join_world(config.policy.device, config.parallelism.timeout_s) as world:
            folder = world.from_main(lambda: own_choice)
            stack = contextlib.ExitStack()
            try:
                Run(config, folder, world, stack).train(log_file)
            finally:
                # Trackers upload what they still hold, and a checkpoint may be half written.
                with world.patient():
                    stack.close()
    return folder
