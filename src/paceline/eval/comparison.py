"""Whether checkpoints that were scored on the same episodes differ by more than chance."""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

LEVEL = 0.05
_MOST_ENUMERATED, _DRAWS, _DRAWS_AT_ONCE = 16, 100_000, 1000


class Scores(NamedTuple):
    """One checkpoint's score in each episode."""

    metric: str
    values: list[float]
    lower_is_better: bool = False


def paired_p_value(differences: Sequence[float]) -> float:
    """Two-sided, by the permutation test that flips each episode's sign. On successes it is McNemar's exact test."""
    nonzero = np.array([each for each in differences if each], float)
    count, sizes = len(nonzero), np.abs(nonzero)
    if len(set(sizes)) <= 1:
        fewer = int(min((nonzero > 0).sum(), (nonzero < 0).sum()))
        return min(1.0, 2 * sum(math.comb(count, k) for k in range(fewer + 1)) / 2**count)
    observed = abs(nonzero.sum()) - 1e-12 * sizes.sum()  # so that rounding loses no tie
    if count <= _MOST_ENUMERATED:
        signs = (np.arange(2**count)[:, None] >> np.arange(count) & 1) * 2 - 1
        return float(np.mean(np.abs(signs @ sizes) >= observed))
    random = np.random.default_rng(0)
    batches = (random.choice([-1.0, 1.0], (_DRAWS_AT_ONCE, count)) for _ in range(_DRAWS // _DRAWS_AT_ONCE))
    return (1 + sum(int((np.abs(signs @ sizes) >= observed).sum()) for signs in batches)) / (1 + _DRAWS)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding, among all of them, stays within the level."""
    adjusted, floor = [0.0] * len(p_values), 0.0
    for rank, place in enumerate(np.argsort(p_values)):
        adjusted[place] = floor = min(1.0, max(floor, (len(p_values) - rank) * p_values[place]))
    return adjusted


def short_names(paths: Sequence[str]) -> list[str]:
    """Each path without the folders that all have in common."""
    parts = [Path(os.path.normpath(path)).parts for path in paths]
    shared = set.intersection(*map(set, parts))
    names = ["/".join(part for part in each if part not in shared) or Path(*each).name for each in parts]
    return names if len(set(names)) == len(names) else list(paths)


def compare(checkpoints: Sequence[dict[str, Any]], scores: Sequence[Scores]) -> dict[str, Any]:
    """What comparison.json holds. Each of `checkpoints` has a name."""
    pairs: list[dict[str, Any]] = []
    for (first, ours), (second, theirs) in itertools.combinations(zip(checkpoints, scores, strict=True), 2):
        gains = _gains(ours, theirs)
        pairs.append(
            {
                "first": first["name"],
                "second": second["name"],
                "difference": fmean(theirs.values) - fmean(ours.values),
                "better": (second if gains.sum() > 0 else first)["name"] if gains.sum() else None,
                "first_wins": int((gains < 0).sum()),
                "second_wins": int((gains > 0).sum()),
                "p_value": paired_p_value(gains.tolist()),
            }
        )
    for pair, adjusted in zip(pairs, holm([pair["p_value"] for pair in pairs]), strict=True):
        pair |= {"p_adjusted": adjusted, "significant": adjusted < LEVEL}
    return {
        "metric": scores[0].metric,
        "n_episodes": len(scores[0].values),
        "checkpoints": [
            each | {"score": fmean(own.values)} for each, own in zip(checkpoints, scores, strict=True)
        ],
        "pairs": pairs,
    }


def _gains(first: Scores, second: Scores) -> np.ndarray:
    """How much better the second is in each episode. If a score isn't finite it loses, and only wins are counted."""
    merits = np.array([first.values, second.values]) * (-1 if first.lower_is_better else 1)
    if np.isfinite(merits).all():
        return merits[1] - merits[0]
    before, after = np.where(np.isfinite(merits), merits, -np.inf)
    return (after > before).astype(float) - (after < before)


def comparison_lines(comparison: dict[str, Any]) -> list[str]:
    pairs, width = comparison["pairs"], max(len(each["name"]) for each in comparison["checkpoints"])
    lines = [f"{comparison['metric']} on the same {comparison['n_episodes']} episodes"]
    lines += [f"  {each['name']:{width}}  {each['score']:.4g}" for each in comparison["checkpoints"]]
    corrected = f", with Holm's correction for {len(pairs)} pairs" if len(pairs) > 1 else ""
    lines.append(f"Paired test at the {LEVEL:.0%} level{corrected}")
    for pair in pairs:
        verdict = f"{pair['better']} is better beyond chance" if pair["significant"] else "this may be chance"
        lines.append(
            "  {second} against {first}: {difference:+.3g}, better in {second_wins} episodes and worse in "
            "{first_wins}, p = {p_adjusted:.2g}: {0}".format(verdict, **pair)
        )
    return lines
