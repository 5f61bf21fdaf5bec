"""Flaws that show against the other episodes of the same task: duplicates, and outliers in length or path."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from paceline.data.quality.flaws import Flaw
from paceline.data.quality.joints import Joints
from paceline.data.quality.motion import Take, despiked, spans, spread

_FEWEST_PEERS = 4
_MANY_PEERS = 10
_LANDMARKS = 4
_SAME_SHARE = 0.01  # of a joint's reach
_POSES = 32
_REFERENCES = 64


def far_above(values: np.ndarray, deviations: float, least: float) -> float:
    """The median plus so many robust deviations, or plus `least` if that is more."""
    median = float(np.median(values))
    return median + max(deviations * 1.4826 * float(np.median(np.abs(values - median))), least)


def duplicates(
    takes: Sequence[Take], joints: Joints, look_alike: Callable[[Take, Take], bool]
) -> Iterator[Flaw]:
    """The shorter or later of two takes, if it is the other again: whole or cut, exact or rounded."""
    motion, found = joints.motion, set()
    allowed = np.where(motion.jitters, motion.tolerance, _SAME_SHARE * motion.scale)
    for one, other, shift in _candidates(takes, allowed):
        if (len(one), -one.index) < (len(other), -other.index):
            one, other, shift = other, one, -shift
        first, end = max(0, -shift), min(len(other), len(one) - shift)
        if other.index in found or end - first < 0.8 * len(other):
            continue
        theirs, ours = slice(first + shift, end + shift), slice(first, end)
        same_scene = one.scene is None or np.allclose(one.scene[theirs], other.scene[ours], 1e-2, 1e-3)  # type: ignore[index]
        same_rows = (np.abs(one.joints[theirs] - other.joints[ours]) <= allowed).all()
        if same_rows and same_scene and (len(one) != len(other) or shift or look_alike(one, other)):
            found.add(other.index)
            yield Flaw("duplicate", other.index, first, end, f"It repeats episode {one.index}.", "exclude")


def _candidates(takes: Sequence[Take], allowed: np.ndarray) -> Iterator[tuple[Take, Take, int]]:
    """Pairs that may be the same, and how many frames later a moment comes in the first. Few, and not all."""
    seen: dict[int, tuple[Take, int]] = {}
    keys = []
    mixing = np.random.default_rng(0).integers(1, 2**63, len(allowed), np.uint64)
    for take in takes:
        joints = take.joints
        keys.append((len(take), float((joints / allowed).mean())))
        # Min-hashing: of its pairs of successive rows, a cut copy keeps some with the least hashes.
        rows = ((joints.view(np.uint64) >> np.uint64(29)) * mixing).sum(axis=1)
        moving = np.flatnonzero(rows[1:] != rows[:-1])
        hashes = rows[moving] * mixing[0] + rows[moving + 1]
        for place in hashes.argsort(kind="stable")[:_LANDMARKS]:
            earlier, frame = seen.setdefault(int(hashes[place]), (take, int(moving[place])))
            if earlier is not take:
                yield earlier, take, frame - int(moving[place])
    ordered = sorted(range(len(takes)), key=keys.__getitem__)
    for gap in (1, 2, 3):
        for one, other in zip(ordered, ordered[gap:], strict=False):
            if keys[one][0] == keys[other][0] and keys[other][1] - keys[one][1] <= 1:
                yield takes[one], takes[other], 0


def odd_lengths(active: dict[Take, tuple[int, int]], fps: float) -> Iterator[Flaw]:
    """Without the idle frames, which are a flaw of their own."""
    if len(active) < _FEWEST_PEERS:
        return
    lengths = np.array([end - first for first, end in active.values()])
    logs, usual = np.log(lengths), float(np.median(lengths))
    limit = far_above(logs, 3, math.log(1.6 if len(active) >= _MANY_PEERS else 2.5)) - np.median(logs)
    for take, length in zip(active, lengths.tolist(), strict=True):
        if abs(math.log(length / usual)) > limit and abs(length - usual) > fps:
            message = (
                f"The robot is at work for {length / fps:.1f} s; this task usually takes {usual / fps:.1f} s."
            )
            yield Flaw("odd_length", take.index, *active[take], message, "lower_weight")


def odd_paths(
    active: dict[Take, tuple[int, int]], joints: Joints, oddness: dict[int, float]
) -> Iterator[Flaw]:
    """Episodes that go where no other does at that stage, or that move far more restlessly.

    `oddness` gets each episode's distance from its peers, where 1 would be flagged.
    """
    motion, used = joints.motion, joints.pose
    if len(active) < _FEWEST_PEERS or not used.any():
        return
    paths = (despiked(take.joints)[:, used] for take in spread(list(active), _REFERENCES))
    # The median, which unlike `Motion.reach` a few wild episodes don't widen.
    reach = np.maximum(np.median([np.ptp(path, axis=0) for path in paths], axis=0), motion.floor[used] + 1e-9)
    poses, speeds = [], []
    for take, (first, end) in active.items():
        path = despiked(take.joints)[first:end, used]
        poses.append(path[np.linspace(0, len(path) - 1, _POSES).round().astype(int)])
        stride = motion.frames(0.2)  # longer than a sensor's jitter
        moves = (path[stride:] - path[:-stride]) / reach
        speeds.append(np.linalg.norm(moves, axis=1).mean() if len(path) > 5 * stride else math.nan)
    few = len(active) < _MANY_PEERS
    distances = _distances(np.array(poses), reach)
    scores = np.quantile(distances, 0.85, axis=1)
    limit = far_above(scores, 5, max(0.1, (1.5 if few else 1) * float(np.median(scores))))
    rates = np.log(np.maximum(speeds, 1e-9))
    known = rates[~np.isnan(rates)]
    fastest = (
        far_above(known, 3.5, math.log(2.2 if few else 1.8)) if len(known) >= _FEWEST_PEERS else math.inf
    )
    for (take, (first, end)), own, score, rate in zip(active.items(), distances, scores, rates, strict=True):
        oddness[take.index] = float(score / limit)
        if rate > fastest:
            message = f"The robot moves {math.exp(rate - np.median(known)):.1f} times as fast as is usual in this task."
            yield Flaw("odd_path", take.index, first, end, message, "lower_weight")
        elif score > limit:
            away = spans(own > limit)
            start, stop = (
                first + round(place / _POSES * (end - first)) for place in (away[0][0], away[-1][1])
            )
            message = "The robot goes where the other episodes of this task don't."
            yield Flaw("odd_path", take.index, start, max(stop, start + 1), message, "lower_weight")


def _distances(poses: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """(episodes, poses): how near the other episodes come to each pose, at about the same stage."""
    # A joint that rests somewhere else in each episode has a wider range than its reach.
    centres = np.quantile(poses.mean(axis=1), [0.25, 0.75], axis=0)
    scaled = (poses - centres.mean(axis=0)) / np.maximum(reach, 2 * (centres[1] - centres[0]))
    stages = np.broadcast_to(np.linspace(0, 1, _POSES)[:, None], (len(poses), _POSES, 1))
    points = np.concatenate([scaled / len(reach) ** 0.25, stages], axis=2).astype(np.float32)
    chosen = np.array(spread(range(len(points)), _REFERENCES))
    references = points[chosen].reshape(-1, points.shape[2])
    sizes, rank = (
        np.square(references).sum(axis=1),
        len(chosen) // 12,
    )  # so that a few alike can't hide each other
    distances = []
    for place, own in enumerate(points):
        squares = np.square(own).sum(axis=1)[:, None] + sizes - 2 * own @ references.T
        nearest = squares.reshape(_POSES, len(chosen), _POSES).min(axis=2)[:, chosen != place]
        distances.append(np.partition(nearest, rank, axis=1)[:, rank])
    return np.sqrt(np.maximum(distances, 0))


def by_task(takes: Sequence[Take]) -> list[list[Take]]:
    groups = defaultdict(list)
    for take in takes:
        groups[take.task].append(take)
    return list(groups.values())
