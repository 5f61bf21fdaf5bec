"""`train`: start the ranks if nobody has, and run on each. The launcher's process never imports torch."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.checkpoint.run_folder import choose_folder
from paceline.compat.idle_flags import settle_assigned
from paceline.config.train import TrainConfig
from paceline.launch.output_folder import quiet_torch
from paceline.launch.placement import find_placement
from paceline.launch.supervisor import run_on_ranks
from paceline.tracking.console import console
from paceline.training.callbacks import Callback
from paceline.training.setup.user_inputs import UserInputs, accept

if TYPE_CHECKING:
    from torch import nn


def train(
    config: TrainConfig,
    *,
    policy: "nn.Module | None" = None,
    dataset: Any = None,
    held_out: Any = None,
    callbacks: Iterable[Callback] = (),
) -> Path:
    """Train, or resume the run in `config.output_dir`. Returns the run's folder.

    `policy` is a model to train in place of one that `config.policy` builds; it ends with the final weights.
    `dataset` is a map-style dataset in place of `config.dataset`, and `held_out` one to validate on.
    """
    quiet_torch()
    inputs = UserInputs(policy, dataset, held_out, tuple(callbacks))
    asked, config = config, accept(config, inputs)
    config.ema = replace(config.ema, enable=bool(config.ema.enable))
    # Named here, so that restarted ranks find the same folder.
    with choose_folder(config) as folder, console(find_placement().rank):
        if not asked.is_parsed:
            settle_assigned(config)
        if config.dry_run:
            from paceline.training.dry_run import dry_run

            dry_run(config, inputs, folder)
            return folder
        ran_here = run_on_ranks(
            partial(_train_rank, config, inputs, folder), config.nproc, config.max_restarts
        )
    if policy is not None and not ran_here:  # the ranks have trained copies
        from paceline.training.session import final_weights

        policy.load_state_dict(final_weights(config, folder))
    return ran_here or folder


def _train_rank(config: TrainConfig, inputs: UserInputs, own_choice: Path) -> Path:
    with console(find_placement().rank) as log_file:
        from paceline.distributed.world import join_world
        from paceline.training.context import RunContext
        from paceline.training.session import run_session

        with join_world(config.policy.device, config.parallelism.timeout_s) as world:
            folder = world.from_main(lambda: own_choice)
            stack = contextlib.ExitStack()
            try:
                run_session(RunContext(config, inputs, folder, world, stack, world.size), log_file)
            finally:
                # Trackers upload what they still hold, and a checkpoint may be half written.
                with world.patient():
                    stack.close()
    return folder
