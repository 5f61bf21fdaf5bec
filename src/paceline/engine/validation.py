"""Held-out samples, split over the ranks. Every rank gets the same scores, and rank 0 writes them."""

import contextlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.config.policy import PolicyConfig
from paceline.config.train import TrainConfig
from paceline.data.prefetch import prefetch
from paceline.engine.plan import DEFAULT_BATCH_SIZE
from paceline.engine.run_folder import validation_file, write_json
from paceline.engine.shared_work import Stopping, on_all_ranks
from paceline.engine.world import World
from paceline.eval.agent import Predictor
from paceline.eval.validation import Tally, evenly_spaced, tally_batches
from paceline.features import ACTION, Batch

if TYPE_CHECKING:
    from paceline.data.dataset import Dataset
    from paceline.data.items import ItemDataset

_EXAMPLES = 4


class Validation:
    def __init__(
        self,
        config: TrainConfig,
        world: World,
        policy_config: PolicyConfig,
        held_out: "Dataset | ItemDataset",
    ) -> None:
        self._config, self._world = config, world
        self._joints = held_out.names(ACTION)
        self._samples = held_out.samples(policy_config.windows())
        with world.patient():
            self._samples.prepare()
        self._indices = evenly_spaced(len(self._samples), config.max_eval_samples)
        # Whole batches are dealt out, so each holds the same samples on any number of ranks.
        size = config.batch_size or DEFAULT_BATCH_SIZE
        positions = range(len(self._indices))
        self._own = [positions[first : first + size] for first in positions[::size]][world.rank :: world.size]

    def score(self, predictor: Predictor, step: int, run_dir: Path, stopping: Stopping) -> dict[str, float]:
        policy, processor = predictor.policy, predictor.processor

        def load(positions: range) -> tuple[range, Batch]:
            return positions, processor.on_host(self._samples.gather(self._indices[positions]))

        predictor = replace(predictor, graphs=self._config.accelerator.cuda_graphs)
        shown = set(evenly_spaced(len(self._indices), _EXAMPLES).tolist())
        batches = prefetch(load, self._own, workers=self._config.num_workers, depth=2)
        with contextlib.closing(batches):
            work = partial(tally_batches, predictor, batches, self._config.seed, shown)
            tally = sum(on_all_ranks(self._world, work, stopping), Tally())
        if policy.predicts:
            record = {
                "step": step,
                "n_samples": len(self._indices),
                "joints": self._joints,
                "action_error": tally.joint_errors(self._joints),
                "examples": sorted(tally.examples, key=lambda example: example["index"]),
            }
            self._world.from_main(partial(write_json, validation_file(run_dir, step), record))
        return tally.metrics(policy.loss_terms(), self._joints)

    def close(self) -> None:
        self._samples.close()
