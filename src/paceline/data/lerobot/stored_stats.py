"""A dataset's stored statistics, used as far as its rows and frames bear them out."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from paceline.config.dataset import DatasetConfig
from paceline.data import statistics
from paceline.data.findings import Unreadable
from paceline.data.lerobot.source import Source
from paceline.data.statistics import CONSTANT, FULL_RANGE, MOMENTS, QUANTILES, FeatureStats, vector_stats
from paceline.data.storage.files import parse_line, read_json, read_lines

Stored = dict[str, Any]

_SLACK = 0.1  # of the deviation, since tools estimate statistics from a sample
_SAMPLED_FRAMES = 500
_FRAMES_TO_CONFIRM = 48
_SAMPLED_PIXELS_ACROSS = 150


class Pixels(Protocol):
    """A camera's frames."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def read(self, slots: np.ndarray) -> np.ndarray: ...


def read_stored(source: Source, config: DatasetConfig) -> Stored | None:
    """What the dataset says about all its episodes, by column; nothing where that can't be read.

    None if that covers episodes which training must not learn from, or only a part of the data.
    """
    if len(config.sources) > 1 or config.holds_out or source.config.exclude_episodes:
        return None
    meta = source.root / "meta"
    try:
        if source.catalog.layout == 2 and (meta / "episodes_stats.jsonl").exists():
            columns = {column.name for spec in source.specs.values() for column in spec.columns}
            by_episode = {}
            for line in read_lines(meta / "episodes_stats.jsonl"):
                record = parse_line(*line)
                by_episode[record["episode_index"]] = {
                    n: s for n, s in record["stats"].items() if n in columns
                }
            episodes = [by_episode[entry.index] for entry in source.catalog.entries]
            return {name: _pool([stats[name] for stats in episodes]) for name in episodes[0]}
        return dict(read_json(meta / "stats.json"))
    except (Unreadable, LookupError, TypeError, ValueError, ArithmeticError, AttributeError):
        return {}


def _pool(episodes: list[dict[str, Any]]) -> FeatureStats:
    parts = {name: np.array([stats[name] for stats in episodes], np.float64) for name in (*MOMENTS, "count")}
    counts = parts["count"].ravel()
    with np.errstate(all="ignore"):
        mean = np.average(parts["mean"], axis=0, weights=counts)
        variance = np.average(parts["std"] ** 2 + (parts["mean"] - mean) ** 2, axis=0, weights=counts)
    return {"min": parts["min"].min(0), "max": parts["max"].max(0), "mean": mean, "std": np.sqrt(variance)}


def _usable(stored: Stored | None, source: Source, key: str) -> FeatureStats | None:
    """Those stored statistics of a feature that are finite and of the right size."""
    if stored is None:
        return None
    spec = source.specs[key]
    shape = (3, 1, 1) if spec.is_camera else spec.feature.shape
    stats = {}
    for name in (*MOMENTS, *QUANTILES):
        try:
            parts = [np.array(stored[column.name][name], np.float64).ravel() for column in spec.columns]
            values = np.concatenate(parts)
            if values.size != np.prod(shape):
                continue
        except (LookupError, TypeError, ValueError, OverflowError):
            continue
        if not (np.abs(values) <= (1.001 if spec.is_camera else np.finfo(np.float32).max)).all():
            if name in MOMENTS:
                return {}
            continue
        stats[name] = spec.ordered(values).reshape(shape)
    return stats


def of_vectors(key: str, rows: np.ndarray, stored: Stored | None, source: Source) -> FeatureStats:
    stats = _confirmed(key, rows, _usable(stored, source, key), source)
    return statistics.bounded(key, stats, source.specs[key].joints, source.findings)


def _confirmed(key: str, rows: np.ndarray, stored: FeatureStats | None, source: Source) -> FeatureStats:
    """`stored` is None where the stored statistics don't apply. Their quantiles never do.

    LeRobot pools those from each episode's own, which gives too narrow a range or, since 0.7, too wide a one.
    """
    if not (finite := np.isfinite(rows)).all():
        # Such rows are refused if the policy reads this feature.
        rows = rows[finite.reshape(len(rows), -1).all(axis=1)]
        rows = rows if len(rows) else np.zeros((1, *rows.shape[1:]))
    own, notice = vector_stats(rows), source.findings.notice
    if stored is None:
        return own
    if not set(MOMENTS) <= set(stored) or ((stored["std"] <= 0) & (own["std"] > CONSTANT)).any():
        notice("missing_stats", f"The statistics of {key} are missing or unusable, and are computed.", key)
        return own
    slack = 1e-3 * (stored["max"] - stored["min"]) + 1e-5 * np.maximum(1, np.abs(stored["mean"]))
    if (own["min"] < stored["min"] - slack).any() or (own["max"] > stored["max"] + slack).any():
        notice("stale_stats", f"{key} exceeds its stored range, so its statistics are computed.", key)
        return own
    is_whole = len(source.entries) == len(source.catalog.entries)
    share = len(rows) / max(len(rows), sum(entry.length for entry in source.catalog.entries))
    if not (_agree(stored, own, MOMENTS) if is_whole else _could_include(stored, own, share)):
        notice("stale_stats", f"The stored statistics of {key} don't fit its rows, and are computed.", key)
        return own
    if not set(QUANTILES) <= set(stored):
        notice("missing_quantiles", "Missing quantiles are computed from the rows.")
    elif is_whole and not _agree(stored, own, QUANTILES):
        low, high = (stored[name].astype(rows.dtype) for name in ("q01", "q99"))
        outside = np.count_nonzero((rows < low) | (rows > high)) / rows.size
        message = f"The stored q01 and q99 of {key} leave {outside:.1%} of its values outside"
        notice("stale_quantiles", f"{message}; quantiles are computed from the rows.", key)
    return own | {name: stored[name] for name in MOMENTS}


def _agree(stored: FeatureStats, own: FeatureStats, names: Iterable[str]) -> bool:
    slack = _SLACK * own["std"] + CONSTANT * np.maximum(1, np.abs(own["mean"]))
    return all((np.abs(stored[name] - own[name]) <= slack).all() for name in names)


def _could_include(whole: FeatureStats, part: FeatureStats, share: float) -> bool:
    """Whether any data has these moments, if `part` describes this share of its rows."""
    least = share * (part["std"] ** 2 + (part["mean"] - whole["mean"]) ** 2)
    most = (whole["max"] - whole["mean"]) * (whole["mean"] - whole["min"])  # the Bhatia-Davis inequality
    variance, slack = whole["std"] ** 2, (CONSTANT * np.maximum(1, np.abs(part["mean"]))) ** 2
    return bool(((least <= 1.25 * variance + slack) & (variance <= 1.25 * most + slack)).all())


def of_camera(
    key: str, camera: Callable[[], Pixels], stored: Stored | None, source: Source, imagenet: bool
) -> FeatureStats:
    """The camera is opened only if its own statistics are wanted."""
    claimed = {
        name: values for name, values in (_usable(stored, source, key) or {}).items() if name in MOMENTS
    }
    if imagenet:
        return FULL_RANGE | claimed | statistics.IMAGENET
    is_complete = {"mean", "std"} <= set(claimed)
    # A few frames confirm what is right, and only what they don't is worth decoding more for.
    for count in (_FRAMES_TO_CONFIRM, _SAMPLED_FRAMES)[not is_complete :]:
        own = _sampled(camera(), count)
        if is_complete and _agree(claimed, own, ("mean", "std")):
            own |= {name: claimed[name] for name in ("mean", "std")}
            own |= {name: claimed.get(name, FULL_RANGE[name]) for name in FULL_RANGE}
            break
    else:
        if is_complete:
            message = f"The stored statistics of {key} don't fit its frames, and are computed."
            source.findings.notice("stale_stats", message, key)
        elif stored is not None:
            source.findings.notice("missing_stats", f"The statistics of {key} are computed.", key)
    return own | {"std": np.maximum(own["std"], 1 / statistics.BOUND)}


def _sampled(camera: Pixels, count: int) -> FeatureStats:
    """From a sample of frames and pixels."""
    # By the golden ratio, since an even stride can meet the same moment of every episode.
    spread = np.arange(count) * (5**0.5 - 1) / 2 % 1
    slots = np.arange(len(camera)) if len(camera) <= count else np.unique((spread * len(camera)).astype(int))
    stride = max(1, camera.shape[1] // _SAMPLED_PIXELS_ACROSS)
    batches = np.array_split(slots, -(-len(slots) // 32))
    histograms = [statistics.pixel_histogram(camera.read(batch)[:, ::stride, ::stride]) for batch in batches]
    return statistics.pixel_stats(np.sum(histograms, axis=0))
