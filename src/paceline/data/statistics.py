"""The statistics that features are normalized with, computed from their values."""

from collections.abc import Iterator

import numpy as np

from paceline.config.dataset import SourceConfig
from paceline.data.findings import Findings
from paceline.features import ACTION
from paceline.formatting import abridge

FeatureStats = dict[str, np.ndarray]

IMAGENET = {
    "mean": np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1),
    "std": np.array([0.229, 0.224, 0.225]).reshape(3, 1, 1),
}
FULL_RANGE = {"min": np.zeros((3, 1, 1)), "max": np.ones((3, 1, 1))}
BOUND = 50
"""No training value normalizes to much more than this."""
CONSTANT = 1e-4
QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}
MOMENTS = ("min", "max", "mean", "std")

_STILL_ACTION_SCALE = 1e-3
_TILE_ROWS, _TILE_COLUMNS = 2048, 8


def vector_stats(rows: np.ndarray) -> FeatureStats:
    """Exact statistics over the first axis, in float64."""
    flat = rows.reshape(len(rows), -1)
    table = np.empty((len(MOMENTS) + len(QUANTILES), flat.shape[1]))
    places = np.array(list(QUANTILES.values())) * (len(flat) - 1)
    below, above = np.floor(places).astype(int), np.ceil(places).astype(int)
    for joint, column in enumerate(_columns(flat)):
        column.sort()  # faster than np.quantile's partial sorts
        values = column.astype(np.float64)
        quantiles = values[below] + (places - below) * (values[above] - values[below])
        low, high, mean = values[0], values[-1], values.mean()
        values -= mean
        table[:, joint] = low, high, mean, np.sqrt(np.square(values, out=values).mean()), *quantiles
    names = (*MOMENTS, *QUANTILES)
    return {name: row.reshape(rows.shape[1:]) for name, row in zip(names, table, strict=True)}


def _columns(flat: np.ndarray) -> Iterator[np.ndarray]:
    """A copy of each column, good until the next. Copying by tiles saves a pass over all rows for each."""
    copies = np.empty((min(_TILE_COLUMNS, flat.shape[1]), len(flat)), flat.dtype)
    for first in range(0, flat.shape[1], _TILE_COLUMNS):
        part = flat[:, first : first + _TILE_COLUMNS].T
        for row in range(0, len(flat), _TILE_ROWS):
            copies[: len(part), row : row + _TILE_ROWS] = part[:, row : row + _TILE_ROWS]
        yield from copies[: len(part)]


def pixel_histogram(frames: np.ndarray) -> np.ndarray:
    """How often each level occurs in each channel of uint8 frames (..., C), as (C, 256)."""
    return np.stack([np.bincount(frames[..., c].ravel(), minlength=256) for c in range(frames.shape[-1])])


def pixel_stats(histogram: np.ndarray) -> FeatureStats:
    """Statistics (C, 1, 1) of pixels scaled to [0, 1]."""
    levels = np.arange(256) / 255
    shares = histogram / histogram.sum(axis=1, keepdims=True)
    mean = shares @ levels
    stats = {
        "min": levels[(histogram > 0).argmax(axis=1)],
        "max": levels[::-1][(histogram > 0)[:, ::-1].argmax(axis=1)],
        "mean": mean,
        "std": np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1)),
    }
    stats |= {name: levels[(shares.cumsum(axis=1) >= q).argmax(axis=1)] for name, q in QUANTILES.items()}
    return {name: values.reshape(-1, 1, 1) for name, values in stats.items()}


def of_rows(key: str, rows: np.ndarray, joints: list[str], origin: str) -> FeatureStats:
    """Bounded, in float32. A warning names the `origin` of the rows."""
    findings = Findings(SourceConfig(root=origin))
    stats = bounded(key, vector_stats(rows), joints, findings)
    findings.report()
    return as_float32(stats)


def as_float32(stats: FeatureStats) -> FeatureStats:
    return {name: values.astype(np.float32) for name, values in stats.items()}


def bounded(key: str, stats: FeatureStats, joints: list[str], findings: Findings) -> FeatureStats:
    """Widen the scale of joints that hardly move, which would otherwise magnify noise without limit.

    Doing it in the statistics means that LeRobot normalizes the exported policy's inputs in the same way.
    """
    stats = dict(stats)
    mean, low, high = stats["mean"], stats["min"], stats["max"]
    magnitude = np.maximum(1, np.abs(mean))
    reach = np.maximum(high - mean, mean - low)
    constant = np.minimum(stats["std"], high - low) < CONSTANT * magnitude
    # A wide scale makes the policy ignore an input; a narrow one keeps a commanded joint still.
    scale = np.maximum(magnitude * (_STILL_ACTION_SCALE if key == ACTION else 1), reach)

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
