"""The statistics that features are normalized with: stored ones where they can be trusted, or computed."""

from typing import Any

import numpy as np

from paceline.config.dataset import DatasetConfig
from paceline.data.camera import Camera
from paceline.data.findings import Findings, Unreadable, abridge
from paceline.data.info import read_json
from paceline.data.moments import MOMENTS, QUANTILES, pixel_histogram, pixel_stats, vector_stats
from paceline.data.source import Source

FeatureStats = dict[str, np.ndarray]

IMAGENET = {
    "mean": np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1),
    "std": np.array([0.229, 0.224, 0.225]).reshape(3, 1, 1),
}
FULL_RANGE = {"min": np.zeros((3, 1, 1)), "max": np.ones((3, 1, 1))}
BOUND = 50
"""No training value normalizes to much more than this."""

_CONSTANT = 1e-4
_STILL_ACTION_SCALE = 1e-3
_SAMPLED_ROWS = 200_000
_SAMPLED_FRAMES = 500
_SAMPLED_PIXELS_ACROSS = 150


def read_stored(source: Source, config: DatasetConfig) -> dict[str, Any] | None:
    """What the dataset says about all its episodes, by column; nothing where that can't be read.

    None if that covers episodes which training must not learn from, or only a part of the data.
    """
    if len(config.sources) > 1 or config.eval_split or source.config.exclude_episodes:
        return None
    meta = source.root / "meta"
    try:
        if source.catalog.layout == 2 and (meta / "episodes_stats.jsonl").exists():
            records = read_json(meta / "episodes_stats.jsonl", lines=True)
            by_episode = {record["episode_index"]: record["stats"] for record in records}
            episodes = [by_episode[entry.index] for entry in source.catalog.entries]
            columns = {column.name for recipe in source.recipes.values() for column in recipe.columns}
            return {name: _pool([stats[name] for stats in episodes]) for name in columns & set(episodes[0])}
        return dict(read_json(meta / "stats.json"))
    except (Unreadable, LookupError, TypeError, ValueError, ZeroDivisionError):
        return {}


def _pool(episodes: list[dict[str, Any]]) -> FeatureStats:
    parts = {name: np.array([stats[name] for stats in episodes], np.float64) for name in (*MOMENTS, "count")}
    counts = parts["count"].ravel()
    with np.errstate(invalid="ignore"):
        mean = np.average(parts["mean"], axis=0, weights=counts)
        variance = np.average(parts["std"] ** 2 + (parts["mean"] - mean) ** 2, axis=0, weights=counts)
    return {"min": parts["min"].min(0), "max": parts["max"].max(0), "mean": mean, "std": np.sqrt(variance)}


def usable(stored: dict[str, Any] | None, source: Source, key: str) -> FeatureStats | None:
    """Those stored statistics of a feature that are finite and of the right size."""
    if stored is None:
        return None
    recipe = source.recipes[key]
    shape = (3, 1, 1) if recipe.is_camera else recipe.feature.shape
    stats = {}
    for name in (*MOMENTS, *QUANTILES):
        try:
            parts = [np.array(stored[column.name][name], np.float64).ravel() for column in recipe.columns]
            values = np.concatenate(parts).reshape(shape)
        except (LookupError, TypeError, ValueError):
            continue
        if not np.isfinite(values).all() or (recipe.is_camera and values.max() > 1.001):
            return {}
        stats[name] = values
    return stats


def of_vectors(key: str, rows: np.ndarray, stored: FeatureStats | None, source: Source) -> FeatureStats:
    """`stored` is None where the stored statistics don't apply."""
    findings = source.findings
    low, high = _extremes(rows)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        # Such rows are refused if the policy reads this feature.
        rows = rows[np.isfinite(rows.reshape(len(rows), -1)).all(axis=1)]
        rows = rows if len(rows) else np.zeros((1, *rows.shape[1:]))
        low, high = _extremes(rows)
    if stored is None:
        return vector_stats(rows)
    if not set(MOMENTS) <= set(stored) or ((stored["std"] <= 0) & (high - low > _CONSTANT)).any():
        findings.notice(
            "missing_stats", f"The statistics of {key} are missing or unusable, and are computed.", key
        )
        return vector_stats(rows)
    slack = 1e-3 * (stored["max"] - stored["min"]) + 1e-5 * np.maximum(1, np.abs(stored["mean"]))
    if (low < stored["min"] - slack).any() or (high > stored["max"] + slack).any():
        findings.notice(
            "stale_stats", f"{key} exceeds its stored range, so its statistics are computed.", key
        )
        return vector_stats(rows)
    if len(source.entries) == len(source.catalog.entries) and not _describes(stored, rows):
        findings.notice(
            "stale_stats", f"The stored statistics of {key} don't fit its rows, and are computed.", key
        )
        return vector_stats(rows)
    if not set(QUANTILES) <= set(stored):
        findings.notice("missing_quantiles", "Missing quantiles are computed from the rows.")
        return vector_stats(rows) | stored
    return stored


def _describes(stored: FeatureStats, rows: np.ndarray) -> bool:
    """Loosely, since tools estimate statistics from a sample."""
    sample = rows[:: 1 + len(rows) // _SAMPLED_ROWS].astype(np.float64)
    mean, std = sample.mean(axis=0), sample.std(axis=0)
    slack = _CONSTANT * np.maximum(1, np.abs(mean))
    wider, narrower = np.maximum(std, stored["std"]), np.minimum(std, stored["std"])
    return bool(((np.abs(stored["mean"] - mean) <= std + slack) & (wider <= 3 * narrower + slack)).all())


def _extremes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # NumPy reduces a long, narrow array many times faster once it is folded into a wide one.
    whole = len(rows) - len(rows) % 256
    parts = [rows[whole:]]
    if whole:
        folded = rows[:whole].reshape(-1, 256, *rows.shape[1:])
        parts += [folded.min(axis=0), folded.max(axis=0)]
    candidates = np.concatenate(parts)
    return candidates.min(axis=0), candidates.max(axis=0)


def of_camera(camera: Camera) -> FeatureStats:
    """From evenly spaced frames and pixels."""
    slots = np.unique(np.linspace(0, len(camera) - 1, _SAMPLED_FRAMES).astype(np.int64))
    stride = max(1, camera.shape[1] // _SAMPLED_PIXELS_ACROSS)
    batches = np.array_split(slots, -(-len(slots) // 32))
    return pixel_stats(
        np.sum([pixel_histogram(camera.read(b)[:, ::stride, ::stride]) for b in batches], axis=0)
    )


def bounded(
    key: str, stats: FeatureStats, joints: list[str], is_action: bool, findings: Findings
) -> FeatureStats:
    """Widen the scale of joints that hardly move, which would otherwise magnify noise without limit.

    Doing it in the statistics means that LeRobot normalizes the exported policy's inputs in the same way.
    """
    stats = dict(stats)
    mean, low, high = stats["mean"], stats["min"], stats["max"]
    magnitude = np.maximum(1, np.abs(mean))
    reach = np.maximum(high - mean, mean - low)
    constant = np.minimum(stats["std"], high - low) < _CONSTANT * magnitude
    # A wide scale makes the policy ignore an input; a narrow one keeps a commanded joint still.
    scale = np.maximum(magnitude * (_STILL_ACTION_SCALE if is_action else 1), reach)

    if (still := constant | (reach > BOUND * stats["std"])).any():
        names = abridge(
            f"joint {name}" if name.isdigit() else name for name in np.array(joints)[still.ravel()]
        )
        message = f"{key} is constant or nearly so in {names}; its normalized values are kept bounded."
        findings.notice("constant_joint", message, key, warn=True)
    stats["std"] = np.where(constant, scale, np.maximum(stats["std"], reach / BOUND))
    low, high = np.where(constant, mean - scale, low), np.where(constant, mean + scale, high)
    stats["min"], stats["max"] = low, high
    for lower, upper in (("q01", "q99"), ("q10", "q90")):
        narrow = constant | (BOUND * (stats[upper] - stats[lower]) < high - low)
        stats[lower], stats[upper] = np.where(narrow, low, stats[lower]), np.where(narrow, high, stats[upper])
    return stats
