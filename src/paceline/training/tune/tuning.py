"""`tune`: the trials of `auto` for every variant and precision, and what else there is to know before a run.

These processes only keep the deadlines. They take no GPU, so each trial has all of it.
"""

import itertools
import logging
import pickle
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from paceline.checkpoint.run_folder import CHECKPOINTS
from paceline.config.train import TrainConfig
from paceline.distributed.world import World, join_world
from paceline.errors import UserError
from paceline.launch.placement import find_placement
from paceline.tracking.console import console
from paceline.training.setup.user_inputs import UserInputs
from paceline.training.speedups import verdicts
from paceline.training.speedups.agreement import Evidence
from paceline.training.speedups.choice import builds_on_a_failure, fastest
from paceline.training.speedups.isolation import run_isolated
from paceline.training.speedups.runner import limit_for, run_trial
from paceline.training.speedups.trial import Result, Trial, settling_steps
from paceline.training.speedups.variants import COMPILE, PLAIN, Variant, candidates
from paceline.training.speedups.verdicts import Results
from paceline.training.tune.batch_search import LARGEST_BATCH, search_batch
from paceline.training.tune.installation import check_collectives, check_resume
from paceline.training.tune.survey import Survey, take_survey

logger = logging.getLogger(__name__)

PRECISION = "accelerator.mixed_precision"
_PRECISION_MARGIN = 0.1
"""Another precision is another training, so it must gain more than a speed-up."""
_FILLED = 0.92
_COLLECTIVE_LIMIT_S = 120.0


def tune_rank(config: TrainConfig, minutes: float, scratch: Path, destination: Path) -> None:
    """Rank 0 pickles the report to `destination`."""
    with console(find_placement().rank), join_world("cpu", config.parallelism.timeout_s) as world:
        scratch = world.from_main(lambda: scratch)
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            report = _Tuning(config, 60 * minutes, scratch, world).report()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        if world.is_main:
            destination.write_bytes(pickle.dumps(report))


class _Tuning:
    def __init__(self, config: TrainConfig, budget_s: float, scratch: Path, world: World) -> None:
        self._config, self._budget_s, self._scratch, self._world = config, budget_s, scratch, world
        self._started = time.monotonic()
        self._positions = itertools.count(0, 20_000)
        """Each trial reads other samples, since those of the last are now cached."""
        self._results: dict[str, Results] = {}
        """By precision."""
        self._references: dict[str, Evidence] = {}
        self._checks: dict[str, dict[str, str]] = {}
        self._changes: dict[str, Any] = {}
        self._notes: list[str] = []
        self._report: dict[str, Any] = {"machine": None, "run": None, "variants": [], "best": None}
        self._report |= {"largest_batch": None, "expected_s": None}

    def report(self) -> dict[str, Any]:
        """`changes` are the flags to add, by name."""
        if self._check_collectives() and (survey := self._open()) is not None:
            self._measure(survey)
        return self._report | {"checks": self._checks, "notes": self._notes, "changes": self._changes}

    def _measure(self, survey: Survey) -> None:
        """What matters most comes first, since time may run out."""
        own, steps, variants = survey.precisions[0], survey.run["steps"], candidates(survey.switches)
        self._settling = settling_steps(self._config, variants)
        survey = self._try_plain(survey)
        self._report |= {"machine": survey.machine, "run": survey.run}
        plain = self._results[own][PLAIN.name]
        if plain.status != "ok":
            self._report["variants"] = [self._row(survey, own, PLAIN)]
            self._notes += [f"The plain path doesn't fit. {survey.remedies}"] * (
                plain.status == "out of memory"
            )
            return
        self._check(
            "save_and_resume", partial(check_resume, self._config, self._scratch), 2 * limit_for(PLAIN, plain)
        )
        quick = [variant for variant in variants if COMPILE not in variant.switches]
        for precision in survey.precisions:
            for variant in [*[PLAIN] * (precision != own), *quick]:
                self._try(survey, precision, variant)
        precision = self._best_precision(survey, variants)
        self._report["largest_batch"] = self._largest_batch(
            survey, precision, fastest(quick, self._results[precision], steps)
        )
        for variant in variants:
            if variant not in quick:
                self._try(survey, precision, variant)

        self._world.from_main(partial(verdicts.store, survey.key, self._results[own]))
        best = fastest(variants, self._results[precision], steps)
        rows = [
            (own, PLAIN),
            *((each, variant) for each in survey.precisions for variant in (PLAIN, *variants)),
        ]
        self._report["variants"] = [
            self._row(survey, each, variant)
            for each, variant in dict.fromkeys(rows)
            if each == precision or COMPILE not in variant.switches
        ]
        self._report["best"] = (row := self._row(survey, precision, best))["name"]
        self._report["expected_s"] = row["expected_s"]
        # What there was no time to try stays at auto.
        tried = {
            switch for each in variants if each.name in self._results[precision] for switch in each.switches
        }
        self._changes |= {switch: switch in best.switches for switch in sorted(tried)}
        self._changes |= {PRECISION: precision} if precision != own else {}
        if row["data_wait"] > 0.1:
            self._notes.append(
                f"Steps wait {row['data_wait']:.0%} of their time for data. Raise --num_workers or --dataset.cache_gb."
            )

    def _left_s(self) -> float:
        return self._world.from_main(lambda: self._budget_s - (time.monotonic() - self._started))

    def _trial(self, precision: str, variant: Variant = PLAIN, **options: Any) -> Trial:
        config = replace(
            self._config, accelerator=replace(self._config.accelerator, mixed_precision=precision)
        )
        return Trial(config, UserInputs(), self._scratch / "trial", None, variant, self._settling, **options)

    def _check(self, name: str, job: Callable[[], str], limit_s: float) -> bool:
        logger.info("Testing %s.", name.replace("_", " "))
        outcome = run_isolated(self._world, job, limit_s)
        if outcome.status == "refused" and name == "collectives" and self._world.size > 1:
            raise UserError(outcome.detail)  # such as more ranks than GPUs
        self._checks[name] = {"status": outcome.status, "detail": outcome.value or outcome.detail}
        return outcome.status == "ok"

    def _check_collectives(self) -> bool:
        """Whether the run's ranks can work together."""
        device, ranks = self._config.policy.device, 1
        if self._world.size == 1:
            device, ranks = "cuda", 0 if device in ("cpu", "mps") else torch.cuda.device_count()
            if ranks < 2:
                self._checks["collectives"] = {
                    "status": "skipped",
                    "detail": "one process, and no second GPU",
                }
                return True
        job = partial(check_collectives, device, ranks, self._scratch)
        return self._check("collectives", job, _COLLECTIVE_LIMIT_S) or self._world.size == 1

    def _open(self) -> Survey | None:
        logger.info("Opening the data.")
        trial = Trial(self._config, UserInputs(), self._scratch / "trial")
        outcome = run_isolated(self._world, partial(take_survey, trial), max(120, self._budget_s))
        if outcome.status == "refused":
            raise UserError(outcome.detail)
        if outcome.value is None:
            hint = ". If it is still being downloaded, let `paceline train --dry_run` finish that first"
            detail = outcome.detail + hint * (outcome.status == "timed out")
            self._checks["data"] = {"status": outcome.status, "detail": detail}
            return None
        self._started = time.monotonic()  # so a download doesn't use up the trials' time
        return self._world.from_main(lambda: outcome.value)

    def _try_plain(self, survey: Survey) -> Survey:
        """If the batch doesn't fit, it is split until it does."""
        own = survey.precisions[0]
        while True:
            logger.info("Trying %s.", _name(own, PLAIN))
            result, evidence = run_trial(
                self._world, self._trial(own, feeds_from=next(self._positions)), max(120, self._budget_s)
            )
            self._results[own] = {PLAIN.name: result}
            if result.status == "refused":
                raise UserError(result.detail)
            if evidence is not None:
                self._references[own] = evidence
            old, new = survey.batching, survey.batching.split()
            if result.status != "out of memory" or new == old or self._left_s() < 0:
                return survey
            size = new.size
            self._notes.append(f"A batch of {old.size} doesn't fit. {size} at a time give the same training.")
            self._changes |= {"batch_size": size, "accelerator.gradient_accumulation.steps": new.accumulation}
            self._changes["global_batch_size"] = new.total
            accelerator = self._config.accelerator
            accumulation = replace(accelerator.gradient_accumulation, steps=new.accumulation)
            accelerator = replace(accelerator, gradient_accumulation=accumulation)
            self._config = replace(self._config, batch_size=size, accelerator=accelerator)
            survey = replace(survey, batching=new, run=survey.run | {"batch": str(new)}, key=None)

    def _try(self, survey: Survey, precision: str, variant: Variant) -> None:
        """A speed-up must agree with its precision's plain path, and that with the run's."""
        own, results = survey.precisions[0], self._results.setdefault(precision, {})
        reference = self._references.get(own if variant == PLAIN else precision)
        plain, left_s = results.get(PLAIN.name, self._results[own][PLAIN.name]), self._left_s()
        if reference is None or builds_on_a_failure(variant, candidates(survey.switches), results):
            return
        if left_s < plain.trial_s:
            self._ran_out()
            return
        logger.info("Trying %s.", _name(precision, variant))
        limit_s = limit_for(variant, plain)
        trial = self._trial(precision, variant, feeds_from=next(self._positions))
        result, evidence = run_trial(self._world, trial, min(limit_s, left_s), reference)
        if result.status == "timed out" and left_s < limit_s:
            self._ran_out()
            return
        results[variant.name] = result
        if variant == PLAIN and evidence is not None:
            self._references[precision] = evidence

    def _ran_out(self) -> None:
        if (note := "Time ran out before all was tried. Raise --minutes.") not in self._notes:
            self._notes.append(note)

    def _best_precision(self, survey: Survey, variants: list[Variant]) -> str:
        own, steps, output_dir = survey.precisions[0], survey.run["steps"], self._config.output_dir
        resumes = output_dir and any(Path(output_dir).expanduser().glob(f"{CHECKPOINTS}/[0-9]*"))
        if resumes or not survey.is_precision_open:
            return own

        def seconds(precision: str) -> float:
            results = self._results[precision]
            run_s = results[fastest(variants, results, steps).name].run_s(steps)
            return run_s * (1 - _PRECISION_MARGIN if precision == own else 1)

        return min(self._references, key=seconds)

    def _largest_batch(self, survey: Survey, precision: str, variant: Variant) -> dict[str, Any] | None:
        """On a GPU it is tried. The host's memory isn't ours to exhaust, so there it is estimated."""
        result, size = self._results[precision][variant.name], survey.batching.size
        room_gb, found = _FILLED * result.capacity_gb, {"variant": _name(precision, variant)}
        if not survey.is_gpu:
            if not survey.sample_gb:
                return None
            size += max(0, int((room_gb - result.peak_gb) / survey.sample_gb))
            return found | {"size": min(size, LARGEST_BATCH), "tried": False}
        limit_s = limit_for(variant, self._results[precision][PLAIN.name])

        def peak_gb(size: int) -> float | None:
            logger.info("Trying a batch of %d.", size)
            probe, _ = run_trial(self._world, self._trial(precision, variant, batch_size=size), limit_s)
            return probe.peak_gb if probe.status == "ok" else None

        def has_time() -> bool:
            if not (enough := self._left_s() > result.trial_s):
                self._ran_out()
            return enough

        return found | {"size": search_batch(size, result.peak_gb, room_gb, peak_gb, has_time), "tried": True}

    def _row(self, survey: Survey, precision: str, variant: Variant) -> dict[str, Any]:
        result = self._results.get(precision, {}).get(variant.name)
        settings = dict.fromkeys(sorted(variant.switches), "true") | {PRECISION: precision}
        row: dict[str, Any] = {
            "name": _name(precision, variant),
            "precision": precision,
            "flags": " ".join(f"--{name}={value}" for name, value in settings.items()),
            "status": result.status if result else "not tried",
            "detail": result.detail if result else "",
        }
        figures = _figures(result if result and result.status == "ok" else None, survey)
        return row | figures


def _figures(result: Result | None, survey: Survey) -> dict[str, float | None]:
    names = ("samples_per_s", "peak_memory_gb", "data_wait", "warm_up_s", "gradient_difference", "expected_s")
    if result is None:
        return dict.fromkeys(names)
    steps = survey.run["steps"]
    first = min(steps, survey.epoch_steps)
    seconds = first * result.first_step_s + (steps - first) * result.later_step_s
    wait = (first * result.first_wait_s + (steps - first) * result.later_wait_s) / seconds
    rate = survey.batching.total * steps / seconds
    values = (rate, result.peak_gb, wait, result.warm_up_s, result.difference, result.warm_up_s + seconds)
    return dict(zip(names, values, strict=True))


def _name(precision: str, variant: Variant) -> str:
    return f"{variant.name}, {'fp32' if precision == 'no' else precision}"
