"""The order of a stream, which is a function of the seed and the size of a window, and of nothing on disk.

A shard is the episodes that share a file. Each dataset's shards are shuffled and laid end to end, again and
again. A window takes the next stretch of each dataset's, and shuffles the samples. A stretch may end within a
shard, of which it then has a random part. So all windows are of one size, and mix the datasets as an epoch does.
"""

import bisect
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from paceline.data.shuffle import Shuffle, permutations

# Streams of random words, to each of which the number of a dataset, a shard or a window is added.
_SHARDS, _WITHIN_SHARD, _WITHIN_WINDOW = 2**60, 2**61, 2**62
_WINDOWS_KEPT = 4


class Lane(NamedTuple):
    """One dataset of a mixture."""

    shards: np.ndarray
    quota: int
    """Its samples in an epoch."""


class _Piece(NamedTuple):
    shard: int
    lap: int
    start: int
    stop: int


class WindowSampler:
    def __init__(
        self, shard_of: np.ndarray, draws: np.ndarray, lanes: Sequence[Lane], windows: int, seed: int
    ) -> None:
        """`shard_of` and `draws` give each episode's shard and its number of samples. An epoch has `windows`."""
        self._lanes, self._windows, self._seed = lanes, windows, seed
        self._counts = np.bincount(shard_of, draws).astype(np.int64)
        self._firsts = self._counts.cumsum() - self._counts
        # From a numbering shard by shard to the dataset's, which is episode by episode.
        episodes = shard_of.argsort(kind="stable")
        self._ends = draws[episodes].cumsum()
        self._shifts = draws.cumsum()[episodes] - self._ends
        self._lock = threading.Lock()
        self._lap = lru_cache(2 * len(lanes))(self._shuffle_shards)
        self._inside = lru_cache(2 * len(lanes))(self._shuffle_shard)
        self._samples = lru_cache(_WINDOWS_KEPT)(self._shuffle_window)

    def take(self, position: int, count: int) -> np.ndarray:
        with self._lock:
            parts = [
                self._samples(window)[start - self.start_of(window) :][: stop - start]
                for window, start, stop in self.split(position, count)
            ]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def start_of(self, window: int) -> int:
        return sum(window * lane.quota // self._windows for lane in self._lanes)

    def window_at(self, position: int) -> int:
        epochs = position // self.start_of(self._windows) + 1
        return bisect.bisect_right(range(epochs * self._windows), position, key=self.start_of) - 1

    def split(self, position: int, count: int) -> Iterator[tuple[int, int, int]]:
        """Each window that these positions lie in, with the first of them there and the one after the last."""
        end = position + count
        while position < end:
            window = self.window_at(position)
            yield window, position, (position := min(self.start_of(window + 1), end))

    def shards_of(self, window: int) -> list[int]:
        return sorted({piece.shard for piece in self._pieces(window)})

    def _pieces(self, window: int) -> Iterator[_Piece]:
        for number, lane in enumerate(self._lanes):
            at, end = (each * lane.quota // self._windows for each in (window, window + 1))
            size = int(self._counts[lane.shards].sum())
            while at < end:
                lap, offset = divmod(at, size)
                shards, ends = self._lap(number, lap)
                place = ends.searchsorted(offset, "right")
                count = self._counts.item(shard := shards.item(place))
                start = offset - ends.item(place) + count
                stop = min(count, start + end - at)
                yield _Piece(shard, lap, start, stop)
                at += stop - start

    def _shuffle_shards(self, number: int, lap: int) -> tuple[np.ndarray, np.ndarray]:
        shards = self._lanes[number].shards
        shards = shards[permutations(len(shards), self._seed, _SHARDS + number, lap, 1)]
        return shards, self._counts[shards].cumsum()

    def _shuffle_shard(self, shard: int, lap: int) -> Shuffle:
        return Shuffle(self._counts.item(shard), self._seed, _WITHIN_SHARD + shard, lap)

    def _shuffle_window(self, window: int) -> np.ndarray:
        parts = []
        for shard, lap, start, stop in self._pieces(window):
            is_whole = stop - start == self._counts[shard]
            own = np.arange(stop) if is_whole else self._inside(shard, lap).take(start, stop)
            parts.append(self._firsts[shard] + own)
        numbers = np.concatenate(parts)
        numbers += self._shifts[self._ends.searchsorted(numbers, "right")]
        return numbers[permutations(len(numbers), self._seed, _WITHIN_WINDOW + window, 0, 1)]


def most_bytes(counts: np.ndarray, costs: np.ndarray, samples: int) -> int:
    """A bound on the shards that a stretch of so many samples touches: one at each end, and the densest between."""
    densest = (counts / np.maximum(costs, 1)).argsort(kind="stable")
    between = max(samples - 2, 0)
    inner = np.interp(between, [0, *counts[densest].cumsum()], [0, *costs[densest].cumsum()])
    return int(np.sort(costs)[-2:].sum() + (np.ceil(inner) if between >= counts.min() else 0))
