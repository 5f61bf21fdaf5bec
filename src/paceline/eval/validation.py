"""Held-out samples, split over the ranks. Every rank gets the same scores, and rank 0 writes them."""

import contextlib
import logging
from collections.abc import Callable
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from paceline.checkpoint.run_folder import validation_file, write_json
from paceline.config.policy import PolicyConfig
from paceline.config.train import DEFAULT_BATCH_SIZE, TrainConfig
from paceline.data.interface import Dataset, Samples
from paceline.data.prefetch import prefetch
from paceline.distributed.shared_work import Stopping, on_all_ranks
from paceline.distributed.world import World
from paceline.eval.action_error import HeldOutBatch, MetricSums, evenly_spaced, score_batch
from paceline.eval.baseline import Baseline, around_now, fit_baseline, frames_of
from paceline.features import ACTION, STATE, Windows
from paceline.formatting import abridge
from paceline.inference.interface import Predictor

logger = logging.getLogger(__name__)

_EXAMPLES = 4
_SURVEYED_ROWS, _SURVEYED_ITEMS, _SURVEY_BATCHES = 100_000, 1024, 32


class Validation:
    def __init__(
        self,
        config: TrainConfig,
        world: World,
        policy_config: PolicyConfig,
        dataset: Dataset,
        windows: Windows | None = None,
    ) -> None:
        """Scores `dataset.held_out`, by default in the policy's own `windows`."""
        held_out = dataset.held_out
        assert held_out is not None
        self._config, self._world, self._held_out = config, world, held_out
        self._dataset = dataset
        self._joints, self._windows = held_out.names(ACTION), windows or policy_config.windows()
        self._samples = held_out.samples(self._windows)
        with world.patient():
            self._samples.prepare()
        self._indices = evenly_spaced(len(self._samples), config.max_eval_samples)
        # Whole batches are dealt out, so each holds the same samples on any number of ranks.
        size = config.batch_size or DEFAULT_BATCH_SIZE
        positions = range(len(self._indices))
        self._own = [positions[first : first + size] for first in positions[::size]][world.rank :: world.size]

    @property
    def measure(self) -> dict[str, Any]:
        """What two scores must share to be compared."""
        return {"held_out": self._held_out.fingerprint, "n_samples": len(self._indices)}

    def score(self, predictor: Predictor, step: int, run_dir: Path, stopping: Stopping) -> dict[str, float]:
        metrics, record, _ = self._score(predictor, stopping)
        if record is not None:
            self._world.from_main(
                partial(write_json, validation_file(run_dir, step), {"step": step} | record)
            )
        return metrics

    def score_by_episode(self, predictor: Predictor) -> tuple[dict[str, Any], dict[int, float]]:
        """All the scores, and the action error of each held-out episode that has samples, by its place."""
        metrics, record, totals = self._score(predictor, lambda: False)
        positions, errors, counts = map(np.concatenate, zip(*totals.by_sample, strict=True))
        episodes = self._samples.episodes_of(self._indices[positions])
        by_episode = {
            place: self._baseline.error(errors[episodes == place].sum(0) / counts[episodes == place].sum())
            for place in np.unique(episodes).tolist()
        }
        return {"metrics": metrics, **(record or {})}, by_episode

    def _score(
        self, predictor: Predictor, stopping: Stopping
    ) -> tuple[dict[str, float], dict[str, Any] | None, MetricSums]:
        policy, processor = predictor.policy, predictor.processor
        baseline = self._baseline if policy.predicts else None
        around, windows = self._around(self._held_out) if baseline else (None, self._windows)

        def load(positions: range) -> HeldOutBatch:
            indices = self._indices[positions]
            batch, still = self._samples.gather(indices), None
            if baseline is not None:
                frames = frames_of(batch if around is None else around.gather(indices), windows)
                still = baseline.still(frames)
            return HeldOutBatch(positions, processor.on_host(batch), still)

        predictor = predictor.with_graphs(bool(self._config.accelerator.cuda_graphs))
        shown = set(evenly_spaced(len(self._indices), _EXAMPLES).tolist())
        batches = prefetch(load, self._own, workers=self._config.num_workers, depth=2)

        def work(check: Callable[[], None]) -> MetricSums:
            total = MetricSums()
            with predictor.evaluating():
                for batch in batches:
                    check()
                    total += score_batch(predictor, batch, self._config.seed, shown)
            return total

        with contextlib.closing(batches):
            totals = sum(on_all_ranks(self._world, work, stopping), MetricSums())
        record = None
        if baseline is not None:
            state = self._held_out.names(STATE) if STATE in self._windows.offsets else []
            errors, still = (dict(zip(self._joints, each, strict=True)) for each in totals.joint_errors())
            record = {
                "n_samples": len(self._indices),
                "joints": self._joints,
                "action_error": errors,
                "action_error_still": still,
                "still": [f"{STATE}: {state[h]}" if isinstance(h, int) else h for h in baseline.holds],
                "scales": baseline.scales.tolist(),
                "examples": sorted(totals.examples, key=lambda example: example["index"]),
            }
        return totals.metrics(policy.loss_terms(), self._joints, baseline), record, totals

    def close(self) -> None:
        self._samples.close()

    def _around(self, dataset: Dataset) -> tuple[Samples | None, Windows]:
        """A reader of the frames around each sample's anchor. None if samples come with their own frames."""
        if not dataset.cuts_windows:
            return None, self._windows
        return dataset.samples(windows := around_now(self._windows)), windows

    @cached_property
    def _baseline(self) -> Baseline:
        """From all episodes, since a joint may rest throughout the few that are held out."""
        parts = []
        with self._world.patient():
            for dataset in (self._dataset, self._held_out):
                around, windows = self._around(dataset)
                samples = dataset.samples(windows) if around is None else around
                surveyed = evenly_spaced(len(samples), _SURVEYED_ITEMS if around is None else _SURVEYED_ROWS)
                for indices in np.array_split(surveyed, min(len(surveyed), _SURVEY_BATCHES)):
                    parts.append(frames_of(samples.gather(indices), windows))
        baseline = fit_baseline(parts, self._joints)
        if idle := list(compress(self._joints, baseline.scales == np.inf)):
            logger.info("val/action_error leaves out what is constant or only jitters: %s.", abridge(idle))
        return baseline
