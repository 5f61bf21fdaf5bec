"""What a run makes of each frame: how often it is drawn, and how much its loss counts."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paceline.config.dataset import DatasetConfig, SampleWeightingConfig, SourceConfig
from paceline.data.quality import rabc
from paceline.data.quality.anchors import Runs
from paceline.data.quality.frame_values import read_frames
from paceline.data.quality.motion import Motion, Take
from paceline.data.storage.files import Folder
from paceline.errors import UserError
from paceline.features import ACTION, Windows
from paceline.formatting import abridge


class Recording(NamedTuple):
    """One of a run's datasets."""

    config: SourceConfig
    folder: Folder
    lengths: dict[int, int]
    """Of all its episodes, in use or not."""
    takes: list[Take]
    """Those to give weights to."""
    every_take: list[Take]
    """The training and the held-out ones, by which idleness is judged alike."""


class Weights:
    def __init__(
        self,
        config: DatasetConfig,
        weighting: SampleWeightingConfig | None,
        fps: float,
        recordings: Iterable[Recording],
    ) -> None:
        """`recordings` are looked at only if a flag asks for weights."""
        sources = (config, *config.sources)
        weights_draws = any(each.trim_idle or each.episode_weights or each.frame_weights for each in sources)
        listed = list(recordings) if weights_draws or weighting else []
        self._weighting, self._lengths = weighting, [len(take) for each in listed for take in each.takes]
        frames = itertools.chain.from_iterable(_frame_weights(each, fps, config.trim_idle) for each in listed)
        self.runs = _as_runs(frames) if weights_draws else None
        self._progress: list[rabc.Progress] = []
        if weighting and weighting.type == "rabc":
            self._progress = rabc.read_progress(
                weighting, listed[0].folder, listed[0].takes, listed[0].lengths
            )

    def of_losses(self, windows: Windows) -> np.ndarray | None:
        """float32, for the episodes' frames end to end."""
        if self._weighting is None:
            return None
        if not self._progress:
            return np.ones(sum(self._lengths), np.float32)
        chunk = max(windows.offsets.get(ACTION) or (0,)) + 1
        return np.concatenate(rabc.loss_weights(self._weighting, self._progress, self._lengths, chunk))

    def identity(self) -> bytes:
        """Empty without weights, so that such a run's fingerprint is that of its data alone."""
        arrays = [*(self.runs or ()), *itertools.chain.from_iterable(self._progress)]
        return b"".join(hashlib.sha256(each.tobytes()).digest() for each in arrays)

    def describe(self) -> str:
        """To follow the banner's count of frames."""
        if self.runs is None:
            return ""
        unused = sum(self._lengths) - int((self.runs.end - self.runs.first).sum())
        is_weighted = len(np.unique(self.runs.weight)) > 1
        return f", {unused:,} of them trimmed or of weight 0" + "; drawn by weight" * is_weighted


def _frame_weights(recording: Recording, fps: float, trims: bool) -> Iterator[np.ndarray]:
    """For each take in turn."""
    config, takes, lengths = recording.config, recording.takes, recording.lengths
    _check_listed("episode_weights", config.episode_weights, lengths)
    stretches = defaultdict(list)
    if isinstance(config.frame_weights, str):
        path = Path(config.frame_weights).expanduser()
        by_episode = read_frames(path, "weight", "--dataset.frame_weights")
        if not all((np.isfinite(values) & (values >= 0)).all() for _, values in by_episode.values()):
            raise UserError(f"{path} has a weight that is negative, infinite or missing. Use 0 or more.")
    else:
        by_episode = {}
        for episode, first, end, weight in config.frame_weights or ():
            stretches[episode].append((first, end, weight))
    _check_listed("frame_weights", [*by_episode, *stretches], lengths)

    motion = Motion(recording.every_take, fps) if trims or config.trim_idle else None
    for take in takes:
        weights = np.full(len(take), float(config.episode_weights.get(take.index, 1)))
        if take.index in by_episode:
            frames, values = by_episode[take.index]
            _check_inside(int(frames[-1]), take)
            weights[frames] *= values
        for first, end, weight in stretches[take.index]:
            _check_inside(end - 1, take)
            weights[first:end] *= weight
        if motion is not None:
            first, end = motion.trimmed(take)
            weights[:first] = weights[end:] = 0
        yield weights


def _as_runs(weights: Iterable[np.ndarray]) -> Runs:
    """From each episode's weights in turn."""
    parts = []
    for place, each in enumerate(weights):
        firsts = np.flatnonzero(np.diff(each, prepend=-1))
        runs = np.full(len(firsts), place), firsts, np.append(firsts[1:], len(each)), each[firsts]
        parts.append([part[each[firsts] > 0] for part in runs])
    return Runs(*map(np.concatenate, zip(*parts, strict=True)))


def _check_inside(frame: int, take: Take) -> None:
    if frame >= len(take):
        raise UserError(
            f"--dataset.frame_weights names frame {frame} of episode {take.index}, which has {len(take)} frames, "
            "counted from 0. Was it made for another version of the dataset?"
        )


def _check_listed(field: str, episodes: Iterable[int], lengths: Mapping[int, int]) -> None:
    if unknown := sorted(set(episodes) - lengths.keys()):
        raise UserError(
            f"--dataset.{field} names episode {abridge(unknown)}, but the dataset's {len(lengths)} episodes are "
            f"numbered from {min(lengths)} to {max(lengths)}. Choose among those."
        )
