"""Which frames anchor a sample, and how often each is drawn."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paceline.data.interface import Sampler

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, whose multiples spread most evenly


class Runs(NamedTuple):
    """Stretches of frames that have one weight, above zero. In order of episode, and then of frame."""

    episode: np.ndarray
    """Its place in the list of episodes."""
    first: np.ndarray
    end: np.ndarray
    weight: np.ndarray


class Anchors:
    """Samples are numbered episode by episode. Without `runs`, all frames have the same weight."""

    def __init__(
        self,
        lengths: np.ndarray,
        drop_last: int,
        runs: Runs | None = None,
        mixture: Sequence[tuple[int, float]] = (),
    ) -> None:
        """A `mixture` gives each dataset's number of episodes and its share. Weights then act within each."""
        size = len(lengths)
        runs = runs or Runs(np.arange(size), np.zeros(size, np.int64), lengths, np.ones(size))
        sizes = np.minimum(runs.end, lengths[runs.episode] - drop_last) - runs.first
        self._runs, self._sizes = Runs(*(part[sizes > 0] for part in runs)), sizes[sizes > 0]
        self._ends = self._sizes.cumsum()
        self.counts: np.ndarray = np.bincount(self._runs.episode, self._sizes, size).astype(np.int64)
        """Each episode's samples."""
        self.draws = self.counts
        """How often an epoch draws from each episode."""
        self._is_weighted = bool((self._runs.weight != self._runs.weight[:1]).any())
        if self._is_weighted:
            members, shares = map(np.array, zip(*mixture or [(size, 1)], strict=True))
            datasets = np.repeat(np.arange(len(members)), members)
            masses, own = (
                self._sizes * (self._runs.weight / self._runs.weight.max()),
                datasets[self._runs.episode],
            )
            self._masses = masses / np.bincount(own, masses)[own] * np.bincount(own, self._sizes)[own]
            self._mass_ends = self._masses.cumsum()
            self._episode_masses = np.bincount(self._runs.episode, self._masses, size)
            ends = self._episode_masses.cumsum().round().astype(np.int64)
            self.draws = np.maximum(np.diff(ends, prepend=0), self.counts > 0)
            self._draw_ends = self.draws.cumsum()
            periods = np.bincount(datasets, self.draws) * (shares.sum() / shares)
            self._periods = periods.clip(max=self._draw_ends[-1]).astype(np.int64)[datasets]

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's episode, and its anchor's position in that."""
        indices = np.asarray(indices, dtype=np.int64)
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"Samples are numbered from 0 to {len(self) - 1}.")
        run = self._ends.searchsorted(indices, "right")
        return self._runs.episode[run], self._runs.first[run] + indices - self._ends[run] + self._sizes[run]

    def weighted(self, sampler: Sampler, seed: int) -> Sampler:
        """Turns a sampler of the `draws`, numbered episode by episode, into one of the samples."""
        return _Weighted(self, sampler, seed) if self._is_weighted else sampler

    def drawn(self, draws: np.ndarray, positions: np.ndarray, seed: int) -> np.ndarray:
        """Systematic resampling: an episode's draws are a comb, laid over its frames' weights end to end.

        So an epoch gives each frame its share, rounded up or down. The comb shifts from epoch to epoch,
        and as often as a dataset of a mixture repeats within one.
        """
        episodes = self._draw_ends.searchsorted(draws, "right")
        passes = (positions // self._periods[episodes]).astype(np.uint64)
        shifts = (passes + np.uint64(seed % 2**32)) * _GOLDEN / 2.0**64
        teeth = (draws - self._draw_ends[episodes] + shifts) / self.draws[episodes]  # from -1 to 0
        first, last = (self._runs.episode.searchsorted(episodes, side) for side in ("left", "right"))
        points = self._mass_ends[last - 1] + teeth * self._episode_masses[episodes]
        run = self._mass_ends.searchsorted(points, "right").clip(first, last - 1)
        back = np.ceil((self._mass_ends[run] - points) / self._masses[run] * self._sizes[run])
        return self._ends[run] - back.clip(1, self._sizes[run]).astype(np.int64)


class _Weighted(NamedTuple):
    anchors: Anchors
    sampler: Sampler
    seed: int

    def take(self, position: int, count: int) -> np.ndarray:
        return self.anchors.drawn(self.sampler.take(position, count), position + np.arange(count), self.seed)
