"""The samples of a dataset on disk, in a stream's order, each gathered while its files are there."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch

from paceline.data.interface import Sampler, Samples
from paceline.data.lerobot.samples import LeRobotSamples
from paceline.data.streaming.budget import Division
from paceline.data.streaming.order import Lane, WindowSampler
from paceline.data.streaming.reader import Reader
from paceline.data.streaming.shards import Shards, runs
from paceline.features import Batch
from paceline.formatting import counted


class OutOfTurnSamples(Samples):
    """Each shard is downloaded when it is asked for. That suits validation, which goes through them in order."""

    def __init__(self, whole: LeRobotSamples, shards: Shards) -> None:
        """`whole` reads its frames from the `shards`."""
        self._whole, self._shards = whole, shards

    def __len__(self) -> int:
        return len(self._whole)

    def sampler(self, seed: int) -> Sampler:
        return self._whole.sampler(seed)

    def gather(
        self, indices: np.ndarray, position: int | None = None, as_slots: Container[str] = ()
    ) -> Batch:
        shards, parts = self._shards.of_episode[self._whole.anchors.locate(indices)[0]], []
        for run in runs(shards):
            with self._shards.holding(shards.item(run.start)):
                parts.append(self._whole.gather(indices[run]))
        return _joined(parts)

    def unpadded(self, key: str, indices: np.ndarray) -> int:
        return self._whole.unpadded(key, indices)

    def describe(self) -> str:
        return "streamed"

    def corrections(self) -> list[str]:
        return []  # format 1 had no streaming


class StreamedSamples(OutOfTurnSamples):
    def __init__(self, whole: LeRobotSamples, shards: Shards, lanes: list[Lane], division: Division) -> None:
        super().__init__(whole, shards)
        self._lanes, self._division = lanes, division
        self._reader: Reader | None = None

    def sampler(self, seed: int) -> Sampler:
        return self._whole.anchors.weighted(self._order(seed), seed)

    def read_ahead(self, seed: int, positions: range, count: int) -> Callable[[], None] | None:
        if not positions:
            return None
        self._reader = Reader(self._shards, self._order(seed), self._division.limit, positions, count)
        return self._reader.close

    def gather(
        self, indices: np.ndarray, position: int | None = None, as_slots: Container[str] = ()
    ) -> Batch:
        if (reader := self._reader) is None or position is None:
            assert reader is None or reader.is_closed, "the windows may leave no room for a shard out of turn"
            return super().gather(indices)
        # One window after the other, since the disk may have no room for both.
        parts = []
        for window, start, stop in reader.order.split(position, len(indices)):
            with reader.reading(window, start, stop):
                parts.append(self._whole.gather(indices[start - position : stop - position]))
        return _joined(parts)

    def example(self, indices: np.ndarray, position: int, as_slots: Container[str] = ()) -> Batch:
        batch, generator = self._whole.gather(indices, as_slots=self._shards.sizes), torch.Generator()
        for key, size in self._shards.sizes.items():
            noise = torch.randint(256, (*batch[key].shape, *size, 3), generator=generator, dtype=torch.uint8)
            batch[key] = noise.movedim(-1, -3)
        return batch

    def describe(self) -> str:
        store, shards = self._shards.downloads.store, self._shards
        total = store.cost(shards.files_of(range(len(shards.files))))
        return (
            f"{total / 1e9:.3g} GB streamed through {store.budget / 1e9:g} GB of disk, "
            f"in windows of about {counted(self._division.pool, 'episode')}"
        )

    def _order(self, seed: int) -> WindowSampler:
        draws = self._whole.anchors.draws
        return WindowSampler(self._shards.of_episode, draws, self._lanes, self._division.windows, seed)


def _joined(parts: list[Batch]) -> Batch:
    def join(values: list[Any]) -> Any:
        if isinstance(values[0], list):
            return [item for value in values for item in value]
        # Unlike torch's, NumPy's keeps the channels of stacked frames last in memory.
        return torch.from_numpy(np.concatenate([value.numpy() for value in values]))

    return {key: join([part[key] for part in parts]) for key in parts[0]} if parts[1:] else parts[0]
