"""`auto`: which speed-ups a run takes. It is decided before the model is built, so a trial has the GPU to itself."""

import logging
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from paceline.errors import Interrupted
from paceline.formatting import counted
from paceline.training.context import RunContext
from paceline.training.setup.starting_point import Resume, fetch_weights
from paceline.training.speedups import verdicts
from paceline.training.speedups.runner import limit_for, run_trial
from paceline.training.speedups.trial import Trial, settling_steps
from paceline.training.speedups.variants import PLAIN, Variant, candidates, is_static, open_switches
from paceline.training.speedups.verdicts import Results

logger = logging.getLogger(__name__)

FEWEST_STEPS, FEWEST_LARGE_STEPS = 5000, 2000
"""A trial starts two processes. Shorter runs would be over before the best speed-up had made up for that."""
PLAIN_LIMIT_S = 600.0
MARGIN = 0.03
"""A gain that is smaller may be noise, and isn't worth leaving a simpler path."""


@dataclass(frozen=True)
class Verdict:
    """A checkpoint holds it."""

    variant: str
    reason: str
    is_final: bool = False
    """Otherwise no speed-up was tried, and a run that is made longer may try."""
    layout: str = ""
    steps: int = 0


def choose_speedups(context: RunContext, resume: Resume | None, done: int, steps: int) -> None:
    """Give `context` the variant to run with. All ranks call it, and all get the same."""
    if reason := _without_trial(context):
        context.adopt(asdict(Verdict(PLAIN.name, reason)), reason)
        return
    variants = {variant.name: variant for variant in (PLAIN, *candidates(open_switches(context)))}
    layout = verdicts.layout_key(context.asked, context)
    verdict = _kept(resume, layout, steps, variants)
    origin = "; kept from the checkpoint" if verdict else ""
    if verdict is None:
        verdict = replace(_decide(context, resume, steps - done), layout=layout, steps=steps)
    variants[verdict.variant].apply(context.config)
    context.adopt(asdict(verdict), verdict.reason + origin)


def times_may_decide(context: RunContext) -> bool:
    return context.world.device.type == "cuda"


def _without_trial(context: RunContext) -> str | None:
    if not times_may_decide(context):
        return "auto adds none without an NVIDIA GPU, so that runs repeat"
    if context.config.cudnn_deterministic:
        return "auto adds none in the deterministic mode, so that runs repeat"
    if not is_static(context.config):
        return "auto adds none, since the policy doesn't declare a static step, or has extra losses"
    return None if candidates(open_switches(context)) else "the flags leave auto nothing to try"


def _kept(resume: Resume | None, layout: str, steps: int, variants: dict[str, Variant]) -> Verdict | None:
    if resume is None or resume.changed:
        return None
    saved: dict[str, Any] | None = resume.saved.speedups
    if saved is None:
        return Verdict(PLAIN.name, "auto adds none to a run that began without it", True, layout)
    verdict = Verdict(**saved)
    has_grown = not verdict.is_final and verdict.steps < steps
    return verdict if verdict.layout == layout and verdict.variant in variants and not has_grown else None


def _decide(context: RunContext, resume: Resume | None, remaining: int) -> Verdict:
    world, variants = context.world, candidates(open_switches(context))
    key = verdicts.cache_key(context.asked, context)
    cached = world.from_main(partial(verdicts.load, key))
    results = dict(cached)
    if remaining >= (FEWEST_LARGE_STEPS if context.config.policy.large else FEWEST_STEPS):
        try:
            _run_trials(context, resume, remaining, results, key)
        except Interrupted as error:
            raise Interrupted(
                f"{error} Nothing is lost: repeat the command.", error.exit_code - 128
            ) from None
    if not results:
        return Verdict(PLAIN.name, f"none: {counted(remaining, 'step')} wouldn't repay a trial")
    if (plain := results[PLAIN.name]).status != "ok":
        logger.warning("No speed-up was tried, since the trial of the plain path ended so: %s.", plain)
        return Verdict(PLAIN.name, "none, since the plain path's own trial failed")
    if world.device.type == "cuda":
        # Another program may have moved in since.
        free_gb = min(world.gather(torch.cuda.mem_get_info(world.device)[0] / 1e9))
        for name in cached.keys() - {PLAIN.name}:
            if results[name].status == "ok" and results[name].peak_gb > free_gb:
                results[name] = replace(results[name], status="out of memory")
    best = fastest(variants, results, remaining)
    reason = _explain(best, variants, results) + ("; cached" if results == cached else "")
    return Verdict(best.name, reason, is_final=len(results) > 1)


def _run_trials(
    context: RunContext, resume: Resume | None, remaining: int, results: Results, key: str | None
) -> None:
    """Adds to `results` each variant that is new to them and worth its trial."""
    world, variants, reference = context.world, candidates(open_switches(context)), None
    inputs = replace(context.inputs, callbacks=())
    trial = Trial(
        context.asked, inputs, context.folder, resume, settling=settling_steps(context.config, variants)
    )
    for variant in variants:
        if variant.name in results or (results and not _is_promising(variant, variants, results, remaining)):
            continue
        if reference is None:
            fetch_weights(context.config, resume, world)  # or a deadline would cover the download
            logger.info(
                "Trying speed-ups in other processes, the plain path first. Later runs reuse the result."
            )
            results[PLAIN.name], reference = run_trial(world, trial, PLAIN_LIMIT_S)
            if reference is None:
                return
        if _is_promising(variant, variants, results, remaining):
            logger.info("Trying %s.", variant.name)
            limit_s = limit_for(variant, results[PLAIN.name])
            results[variant.name], _ = run_trial(world, replace(trial, variant=variant), limit_s, reference)
            logger.debug("%s: %r", variant.name, results[variant.name])
        world.from_main(partial(verdicts.store, key, results))


def builds_on_a_failure(variant: Variant, variants: list[Variant], results: Results) -> bool:
    tried = [other for other in variants if other.name in results]
    return any(other.switches < variant.switches and results[other.name].status != "ok" for other in tried)


def _is_promising(variant: Variant, variants: list[Variant], results: Results, remaining: int) -> bool:
    best = fastest(variants, results, remaining)
    sound = [other for other in variants if other.name in results and results[other.name].status == "ok"]
    # Once graphs pay, compilation alone can't beat compilation with them.
    is_outdone = best != PLAIN and any(variant.switches < other.switches for other in sound)
    if is_outdone or builds_on_a_failure(variant, variants, results):
        return False
    cost_s = results[PLAIN.name].trial_s + 2 * variant.warm_up_s  # it warms up in its trial, and in the run
    return variant.saving * remaining * results[best.name].step_s > cost_s


def fastest(variants: list[Variant], results: Results, steps: int) -> Variant:
    """Over that many steps, with its warm-up."""
    best = PLAIN
    for variant in sorted(variants, key=lambda variant: len(variant.switches)):
        result = results.get(variant.name)
        if (
            result
            and result.status == "ok"
            and result.run_s(steps) < (1 - MARGIN) * results[best.name].run_s(steps)
        ):
            best = variant
    return best


def _explain(best: Variant, variants: list[Variant], results: Results) -> str:
    plain, chosen = results[PLAIN.name], results[best.name]
    parts = ["none" if len(results) > 1 else "none would repay its trial"]
    if best != PLAIN:
        parts = [
            f"{best.name}, {chosen.step_s * 1e3:.3g} ms a step against {plain.step_s * 1e3:.3g}, "
            f"gradients within {chosen.difference:.2%}"
        ]
    for variant in variants:
        if variant != best and (result := results.get(variant.name)):
            is_faster = result.step_s < (1 - MARGIN) * chosen.step_s
            slow = "wouldn't repay its warm-up" if is_faster else "no faster"
            parts.append(f"{variant.name}: {slow if result.status == 'ok' else result}")
    return "; ".join(parts)
