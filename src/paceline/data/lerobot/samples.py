"""Training samples: windows of rows and frames around each anchor frame, gathered a batch at a time."""

import copy
from collections import Counter
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch

from paceline.config.dataset import MixedSourceConfig
from paceline.data.cache.background import Work
from paceline.data.interface import Sampler, Samples
from paceline.data.quality.anchors import Anchors, Runs
from paceline.data.sampler import EpochSampler
from paceline.errors import UserError
from paceline.features import SAMPLE_WEIGHT, TASK, Batch, Windows, pad_key

if TYPE_CHECKING:
    from paceline.data.lerobot.cameras.frames import Frames
    from paceline.data.lerobot.table import Episode, Table
    from paceline.data.media.planes import Planes


class LeRobotSamples(Samples):
    """Numbered episode by episode."""

    _as_planes: Container[str] = ()

    def __init__(
        self,
        table: "Table",
        episodes: list["Episode"],
        windows: Windows,
        frames: Mapping[str, "Frames"],
        runs: Runs | None = None,
        loss_weights: np.ndarray | None = None,
    ) -> None:
        """`runs` say how often frames are drawn. `loss_weights` are for the episodes' frames, end to end."""
        self._table, self._episodes, self._frames = table, episodes, frames
        self._offsets = {
            key: None if offsets is None else np.array(offsets, dtype=np.int64)
            for key, offsets in windows.offsets.items()
        }
        self._tasks = np.array(table.tasks, dtype=object)
        self._lengths = np.array([episode.length for episode in episodes])
        self._first_rows = np.array([episode.start for episode in episodes])
        self._first_slots = self._lengths.cumsum() - self._lengths
        sizes = Counter(episode.source for episode in episodes)
        shares = {
            source: source.config.weight
            for source in sizes
            if isinstance(source.config, MixedSourceConfig) and source.config.weight is not None
        }
        mixed = [(sizes[source], share) for source, share in shares.items()]
        self.anchors, self._loss_weights = (
            Anchors(self._lengths, windows.drop_last, runs, mixed),
            loss_weights,
        )

        self.mixture: list[tuple[int, float]] = []
        firsts = np.cumsum([0, *sizes.values()])[:-1]
        for source, count in zip(sizes, np.add.reduceat(self.anchors.draws, firsts).tolist(), strict=True):
            if not count and any(e.length > windows.drop_last for e in episodes if e.source is source):
                raise UserError(
                    f"No frame of {source.findings.name} is left to train or validate on: all are idle, or have "
                    "the weight 0. Change --dataset.trim_idle, episode_weights or frame_weights."
                )
            if not count:
                raise UserError(
                    f"No episode of {source.findings.name} is longer than the {windows.drop_last} frames "
                    "that the policy leaves out at the end of each. Lower --policy.drop_n_last_frames."
                )
            if source in shares:
                self.mixture.append((count, shares[source]))

    def __len__(self) -> int:
        return len(self.anchors)

    def sampler(self, seed: int) -> Sampler:
        return self.anchors.weighted(EpochSampler(int(self.anchors.draws.sum()), seed, self.mixture), seed)

    def prepare(self) -> None:
        if unprepared := [frames for frames in self._frames.values() if not frames.is_cached]:
            from paceline.data.lerobot.cameras.allotment import open_entries

            open_entries(unprepared, self._as_planes)

    def fill(self, part: int, parts: int) -> Work:
        for frames in self._frames.values():
            yield from frames.fill(part, parts)

    def describe(self) -> str:
        if not self._frames:
            return "no cameras; all rows in memory"
        from paceline.data.lerobot.cameras.allotment import describe

        return describe(list(self._frames.values()))

    def corrections(self) -> list[str]:
        sources = dict.fromkeys(episode.source for episode in self._episodes)
        reordered = dict.fromkeys(key for each in sources for key, r in each.specs.items() if r.order)
        found = [
            f"the joints of {key} are now matched by name, and no longer by position" for key in reordered
        ]
        for key, frames in self._frames.items():
            if changes := frames.camera.corrections():
                found.append(f"the video of {key} is now {' and '.join(changes)}")
        return found

    def cached_frames(self) -> dict[str, "Frames"]:
        return {key: frames for key, frames in self._frames.items() if frames.is_cached}

    def planes(self) -> dict[str, "Planes"]:
        return {key: frames.planes for key, frames in self._frames.items() if frames.planes}

    def with_planes(self, keys: Container[str]) -> Samples:
        view = copy.copy(self)
        view._as_planes = keys
        return view

    def gather(
        self, indices: np.ndarray, position: int | None = None, as_slots: Container[str] = ()
    ) -> Batch:
        """`index` numbers the anchor among all the rows, held-out ones included."""
        episodes, anchors = self.anchors.locate(indices)
        first_rows, last = self._first_rows[episodes], self._lengths[episodes, None] - 1
        batch: Batch = {}
        for key, offsets in self._offsets.items():
            wanted = anchors[:, None] if offsets is None else anchors[:, None] + offsets
            steps = np.minimum(np.maximum(wanted, 0), last)
            if key in as_slots:
                values = self._first_slots[episodes, None] + steps
            elif key in self._frames:
                read = self._frames[key].read_planes if key in self._as_planes else self._frames[key].read
                frames = read((self._first_slots[episodes, None] + steps).ravel())
                values = np.moveaxis(frames.reshape(*steps.shape, *frames.shape[1:]), -1, 2)
            else:
                values = self._table.vectors[key].take(first_rows[:, None] + steps, axis=0)
            batch[key] = torch.from_numpy(values[:, 0] if offsets is None else values)
            if offsets is not None:
                batch[pad_key(key)] = torch.from_numpy(steps != wanted)
        rows = first_rows + anchors
        batch[TASK] = self._tasks[self._table.task_ids[rows]].tolist()
        batch["index"] = torch.from_numpy(rows)
        if self._loss_weights is not None:
            batch[SAMPLE_WEIGHT] = torch.from_numpy(self._loss_weights[self._first_slots[episodes] + anchors])
        return batch

    def episodes_of(self, indices: np.ndarray) -> np.ndarray:
        return self.anchors.locate(indices)[0]

    def unpadded(self, key: str, indices: np.ndarray) -> int:
        offsets = self._offsets[key]
        if offsets is None or self._loss_weights is not None:  # a weighted sample's entries count as one
            return len(indices)
        episodes, anchors = self.anchors.locate(indices)
        wanted = anchors[:, None] + offsets
        return int(np.count_nonzero((wanted >= 0) & (wanted < self._lengths[episodes, None])))

    def close(self) -> None:
        for frames in self._frames.values():
            frames.close()
