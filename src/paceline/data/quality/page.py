"""One offline HTML page: the episodes from worst to best, with their plots and thumbnails."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paceline.data.quality.flaws import KINDS
from paceline.data.quality.motion import Take
from paceline.data.quality.review import OUTLIER_WEIGHT, Review

MOST_PICTURE_BYTES = 25_000_000
MOST_PLOTTED = 5000
_PLOTS, _POINTS = 3, 150
_REMEDIES = {
    "trim": "trimmed",
    "skip_frames": "frames skipped",
    "lower_weight": f"weight {OUTLIER_WEIGHT}",
    "exclude": "left out",
    "drop_camera": "camera left out",
    "none": "no flag helps",
}


def render(reviews: Sequence[Review], findings: Sequence[dict[str, Any]], flags: Sequence[str]) -> str:
    """The page builds itself from JSON, a few episodes at a time, so that thousands stay quick."""
    content = {
        "kinds": {name: kind.title for name, kind in KINDS.items()},
        "remedies": _REMEDIES,
        "findings": [each for each in findings if each["severity"] != "notice"],
        "flags": flags,
        "datasets": [_dataset(review, len(reviews)) for review in reviews],
    }
    folder = Path(__file__).parent
    script = (folder / "page.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = (folder / "page.html").read_text(encoding="utf-8").replace("SCRIPT_HASH", digest)
    # Without a "<", no text of the dataset's can end the element that holds it.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return page.replace("SCRIPT_TEXT", script).replace("CONTENT_JSON", data)


def _dataset(review: Review, sharers: int) -> dict[str, Any]:
    tasks: dict[str, int] = {}
    episodes, room = [], MOST_PICTURE_BYTES // sharers
    for rank, take in enumerate(review.ranked):
        flaws = review.by_episode.get(take.index, [])
        episode: dict[str, Any] = {
            "index": take.index,
            "task": tasks.setdefault(take.task, len(tasks)),
            "length": len(take),
            "flaws": [
                [each.kind, each.first, each.end, each.message, each.remedy, each.camera] for each in flaws
            ],
        }
        if rank < MOST_PLOTTED // sharers:
            episode["plots"] = _plots(review, take)
        if room > 0:
            episode["cameras"] = {
                camera: [(frame, _text(jpeg)) for frame, jpeg in review.film.thumbnails(camera, take.index)]
                for camera in review.film.footage
            }
            room -= sum(len(text) for strip in episode["cameras"].values() for _, text in strip)
        episodes.append(episode)
    return {
        "name": review.findings.name,
        "fps": review.fps,
        "notes": [flaw.message for flaw in review.by_episode.get(None, ())],
        "tasks": list(tasks),
        "episodes": episodes,
    }


def _plots(review: Review, take: Take) -> list[dict[str, Any]]:
    """The joints with flaws, and then those that move most. An action is drawn with the state that follows it."""
    joints, values = review.joints, take.joints
    motion = joints.motion
    leaders = {follower.joint: joint for joint, follower in joints.followers.items()}
    travel = np.ptp(values, axis=0) / motion.scale * np.where(joints.positions, 1, 0.3)
    flawed = [flaw.joint for flaw in review.by_episode.get(take.index, ()) if flaw.joint is not None]
    wanted = dict.fromkeys(leaders.get(joint, joint) for joint in [*flawed, *(-travel).argsort().tolist()])
    plots = []
    for joint in list(wanted)[:_PLOTS]:
        follower = joints.followers.get(joint)
        shown = [joint, follower.joint] if follower else [joint]
        curves = values[:, shown]
        is_apart = follower is not None and follower.integrates  # they have different units
        low, high = curves.min(axis=0 if is_apart else None), curves.max(axis=0 if is_apart else None)
        levels = _thinned((curves - low) / np.maximum(high - low, 1e-9))
        plots.append(
            {
                "range": [f"{np.ravel(bound)[-1]:.3g}" for bound in (low, high)],
                "curves": [
                    (
                        joints.names[each],
                        each < motion.n_actions,
                        _text((255 * own).round().astype(np.uint8).tobytes()),
                    )
                    for each, own in zip(shown, levels.T, strict=True)
                ],
            }
        )
    return plots


def _thinned(curves: np.ndarray) -> np.ndarray:
    """Each point is the extreme that lies further from its stretch's mean, so that a spike still shows."""
    if len(curves) <= _POINTS:
        return curves
    starts = np.arange(_POINTS) * len(curves) // _POINTS
    low, high = np.minimum.reduceat(curves, starts), np.maximum.reduceat(curves, starts)
    around = np.pad((low + high) / 2, ((1, 1), (0, 0)), "edge")
    return np.where(low + high > around[:-2] + around[2:], high, low)


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()
