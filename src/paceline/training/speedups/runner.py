"""Runs a trial against a deadline, and has the ranks agree on its result."""

from dataclasses import replace
from functools import partial

from paceline.distributed.world import World
from paceline.training.speedups.agreement import Evidence, compare
from paceline.training.speedups.isolation import run_isolated
from paceline.training.speedups.rehearsal import rehearse
from paceline.training.speedups.trial import Result, Trial
from paceline.training.speedups.variants import Variant


def limit_for(variant: Variant, plain: Result) -> float:
    """The seconds after which its trial is taken to hang."""
    return 3 * plain.trial_s + 30 + 10 * variant.warm_up_s


def run_trial(
    world: World, trial: Trial, limit_s: float, reference: Evidence | None = None
) -> tuple[Result, Evidence | None]:
    """Each rank checks its own share against its `reference`, and all must agree."""
    outcome = run_isolated(world, partial(rehearse, trial), limit_s)
    if outcome.value is None:
        return Result(outcome.status, outcome.detail, outcome.seconds), None
    result, evidence = outcome.value
    fault, difference = None, 0.0
    if evidence is not None and reference is not None:
        fault, difference = compare(reference, evidence)
    elif evidence is not None and not evidence.is_finite:
        fault = "its loss or gradients aren't finite"
    ranks = world.gather((fault, difference, vars(result)))
    figures = [name for name, value in vars(result).items() if isinstance(value, float)]
    worst = {
        name: (min if name == "capacity_gb" else max)(each[2][name] for each in ranks) for name in figures
    }
    worst |= {"trial_s": outcome.seconds, "difference": min(max(each[1] for each in ranks), 1e9)}
    result = replace(result, **worst)
    if fault := next(filter(None, (each[0] for each in ranks)), None):
        return replace(result, status="disagrees" if reference else "failed", detail=fault), None
    return result, evidence
