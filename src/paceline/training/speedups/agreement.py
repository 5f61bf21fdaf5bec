"""Whether a variant trains as the plain path does.

How far two correct paths may differ depends on the model and its precision, so it is measured: the plain path
repeats a step with each weight moved by one rounding, and a variant may be twice as far off as that repeat.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

Gradients = dict[str, np.ndarray]
"""For each parameter, evenly spaced elements, scaled to stand for all. The last entry is the norm of the whole."""

LOSS_BOUNDS, GRADIENT_BOUNDS = (1e-4, 0.05), (1e-3, 0.3)
"""The relative differences that always pass, and those that never do, however much rounding matters."""
_UPDATE_BOUND = 0.25


@dataclass(frozen=True)
class Reading:
    """Of one step, without dropout."""

    loss: float
    gradients: Gradients


@dataclass(frozen=True)
class Evidence:
    before: Reading
    updating: Reading
    """On another batch, at the same weights, which this step is the first to change."""
    after: Reading
    """The first batch again."""
    update: dict[str, np.ndarray]
    """How the same elements of each weight moved."""
    rounding: float
    """The relative size of one rounding."""
    nudged: Reading | None = None
    """`after`, with each weight moved by that much. Only a plain path has it."""
    random: np.ndarray | None = None
    """(steps, 2): the loss and the gradient's norm of one batch under changing dropout masks, if there are any."""

    @property
    def is_finite(self) -> bool:
        readings = [each for each in (self.before, self.updating, self.after, self.nudged) if each]
        values: list[Any] = [value for each in readings for value in (each.loss, *each.gradients.values())]
        values += [*self.update.values(), *([] if self.random is None else [self.random])]
        return all(np.isfinite(value).all() for value in values)


def compare(plain: Evidence, tried: Evidence) -> tuple[str | None, float]:
    """What is wrong with `tried`, if anything, and the largest relative difference of its gradients."""
    if not tried.is_finite:
        return "its loss or gradients aren't finite", 0.0
    if tried.after.gradients.keys() != plain.after.gradients.keys():
        return "it trains other parameters", 0.0
    # Between two precisions, the coarser one sets the scale.
    scale = tried if tried.nudged and tried.rounding > plain.rounding else plain
    assert scale.nudged is not None
    loss_noise = _ratio(abs(scale.nudged.loss - scale.after.loss), abs(scale.after.loss))
    noise = _distances(scale.nudged, scale.after)
    loss_bound = float(np.clip(2 * loss_noise + scale.rounding, *LOSS_BOUNDS))
    noise_share = _ratio(_length(noise), _length(_norms(scale.after)))
    bound = float(np.clip(2 * noise_share + scale.rounding, *GRADIENT_BOUNDS))

    faults, largest = [], 0.0
    for name in ("before", "updating", "after"):
        ours, theirs = getattr(tried, name), getattr(plain, name)
        # The two updates differ by rounding, and so does all that follows from them.
        drift = 0.1 * (name == "after")
        moved, loss_moved = _distances(plain.before, plain.after), abs(plain.before.loss - plain.after.loss)
        loss_gap = abs(ours.loss - theirs.loss)
        if loss_gap > loss_bound * abs(theirs.loss) + drift * loss_moved:
            faults.append(f"its loss is {ours.loss:.6g} where the plain path's is {theirs.loss:.6g}")
        gaps, norms = _distances(ours, theirs), _norms(theirs)
        gap = _ratio(_length(gaps), _length(norms))
        largest = max(largest, gap)
        if _length(gaps) > bound * _length(norms) + drift * _length(moved):
            faults.append(f"its gradients differ by {gap:.2%}, and rounding explains {bound:.2%}")
        # Adam moves a parameter as far however small its gradient, which the total wouldn't show.
        allowed = min(0.5, 10 * bound) * norms + 10 * noise + 5 * drift * moved + 1e-6 * _length(norms)
        faults += [
            f"the gradient of {parameter} is wrong"
            for parameter, is_wrong in zip(theirs.gradients, gaps > allowed, strict=True)
            if is_wrong
        ]
    return next(iter(faults), None) or _update_fault(plain, tried) or _dropout_fault(plain, tried), largest


def _update_fault(plain: Evidence, tried: Evidence) -> str | None:
    """Weighted by the gradient: where that is mere rounding, Adam's direction is a coin's toss."""
    weights = np.concatenate([plain.updating.gradients[name][:-1] for name in plain.update])
    ours, theirs = (np.concatenate([each.update[name] for name in plain.update]) for each in (tried, plain))
    gap = _ratio(_length((ours - theirs) * weights), _length(theirs * weights))
    return f"its update differs by {gap:.0%}" if gap > _UPDATE_BOUND else None


def _dropout_fault(plain: Evidence, tried: Evidence) -> str | None:
    """A compiler draws other masks, so only their effect can be compared."""
    if plain.random is None or tried.random is None:
        return None
    ours, theirs = np.ptp(tried.random, axis=0), np.ptp(plain.random, axis=0)
    if theirs[0] > 0 and ours[0] == 0:
        return "it draws the same random numbers in every step"
    middle = plain.random.mean(axis=0)
    if (abs(tried.random.mean(axis=0) - middle) > 0.2 * abs(middle) + 5 * theirs).any():
        return "with dropout, its loss or gradients are far from the plain path's"
    return None


def _distances(ours: Reading, theirs: Reading) -> np.ndarray:
    gaps = (ours.gradients[name] - values for name, values in theirs.gradients.items())
    return np.array([max(_length(gap[:-1]), abs(gap[-1])) for gap in gaps])


def _norms(reading: Reading) -> np.ndarray:
    return np.array([values[-1] for values in reading.gradients.values()])


def _length(values: np.ndarray) -> float:
    return float(np.linalg.norm(values))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else np.inf if part else 0.0
