"""Episodes, grouped by the files that hold their frames, and the cameras of the groups that are on disk.

Each camera's files may end at other episodes. The camera with the most bytes decides the groups, and a group
also needs every other camera's file that it overlaps. A dataset on disk is one group, with nothing to download.
"""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from paceline.data.lerobot.cameras.camera import Camera
from paceline.data.lerobot.cameras.clips import media_file
from paceline.data.lerobot.catalog import Entry
from paceline.data.lerobot.source import Source
from paceline.data.lerobot.table import Episode
from paceline.data.streaming.downloads import Downloads
from paceline.data.streaming.folder import StreamedFolder
from paceline.errors import UserError

_RECENT = 2


class Cameras(dict[str, Camera]):
    """A shard's. It is readable for as long as someone keeps this, and a pin on its files."""


class Shards:
    def __init__(
        self,
        episodes: list[Episode],
        sizes: Mapping[str, tuple[int, ...]],
        tolerance_s: float,
        downloads: Downloads,
    ) -> None:
        """`sizes` are the height and width of the cameras to read. Slots number the episodes' rows, end to end."""
        self.sizes, self.downloads, self._tolerance_s = sizes, downloads, tolerance_s
        self.sources: list[Source] = []
        self.episodes: list[list[Episode]] = []
        self.files: list[list[str]] = []
        self._listed: dict[tuple[Source, str, str], list[Entry]] = defaultdict(list)
        by_source = defaultdict(list)
        for episode in episodes:
            by_source[episode.source].append(episode)
        for source, own in by_source.items():
            self._add(source, own)
        self.costs = np.array([downloads.store.cost(names) for names in self.files])

        places = {}
        for shard, members in enumerate(self.episodes):
            slot = 0
            for episode in members:
                places[episode], slot = (shard, slot), slot + episode.length
        self.of_episode, own_slots = np.array([places[episode] for episode in episodes]).T
        self._ends = np.cumsum([episode.length for episode in episodes])
        self._shifts = own_slots - [0, *self._ends[:-1]]

        self._open: WeakValueDictionary[int, Cameras] = WeakValueDictionary()
        self._recent: deque[Cameras] = deque(maxlen=_RECENT)
        self._lock = threading.Lock()
        self._local = [self.open(shard) for shard, names in enumerate(self.files) if not names]

    @property
    def slots(self) -> int:
        return int(self._ends[-1])

    def of_slots(self, slots: np.ndarray) -> np.ndarray:
        return self.of_episode[self._ends.searchsorted(slots, "right")]

    def files_of(self, shards: Iterable[int]) -> set[str]:
        return {name for shard in shards for name in self.files[shard]}

    def open(self, shard: int) -> Cameras:
        """Its files must be on disk. Any fault in them is refused here."""
        with self._lock:
            if (cameras := self._open.get(shard)) is None:
                cameras = Cameras({key: self._camera(key, self.episodes[shard]) for key in self.sizes})
                self._open[shard] = cameras
            return cameras

    @contextmanager
    def holding(self, shard: int) -> Iterator[None]:
        """Download a shard now, out of turn."""
        with self.downloads.holding(self.files[shard]):
            self._recent.append(cameras := self.open(shard))
            yield
            del cameras

    def read(self, key: str, slots: np.ndarray) -> np.ndarray:
        """uint8 (len(slots), H, W, 3), from shards that are open."""
        episodes = self._ends.searchsorted(slots, "right")
        shards, own = self.of_episode[episodes], slots + self._shifts[episodes]
        pixels = np.empty((len(slots), *self.sizes[key], 3), np.uint8)
        for run in runs(shards):
            self._open[shards.item(run.start)][key].read(own[run], pixels[run])
        return pixels

    def _add(self, source: Source, episodes: list[Episode]) -> None:
        if not isinstance(folder := source.folder, StreamedFolder):
            self.sources.append(source)
            self.episodes.append(episodes)
            self.files.append([])
            return
        files, remote = {}, folder.repo.files
        for key in self.sizes:
            column = source.specs[key].columns[0]
            for entry in source.catalog.entries if column.kind == "video" else ():
                self._listed[source, key, entry.videos[column.name].file].append(entry)
            files[key] = {episode: media_file(episode, column) for episode in episodes}
            # What the listing already shows to be wrong mustn't wait for its window.
            if faulty := [each for each, file in files[key].items() if column.is_depth or file not in remote]:
                self._camera(key, faulty)
        largest = max(files.values(), key=lambda own: sum(remote[file].size for file in set(own.values())))
        groups = defaultdict(list)
        for episode, file in largest.items():
            groups[file].append(episode)
        for members in groups.values():
            self.sources.append(source)
            self.episodes.append(members)
            self.files.append(
                sorted({f"{folder.name}/{own[each]}" for own in files.values() for each in members})
            )

    def _camera(self, key: str, episodes: list[Episode]) -> Camera:
        source = episodes[0].source
        if source.folder.is_streamed:
            # Which other files happen to be on disk mustn't sway how these are judged.
            files = dict.fromkeys(media_file(episode, source.specs[key].columns[0]) for episode in episodes)
            entries = [entry for file in files for entry in self._listed.get((source, key, file), ())]
            catalog = replace(source.catalog, entries=entries)
            source = replace(source, catalog=catalog, findings=source.findings.apart())
            episodes = [replace(episode, source=source) for episode in episodes]
        camera = Camera(key, self.sizes[key], episodes, self._tolerance_s)
        lacks_images = any(fault.kind == "damaged_image" for fault in source.findings.faults)
        if lacks_images and any(name.startswith("images/") for name in source.catalog.names):
            raise UserError(
                f"{source.findings.name} keeps {key} as a file for each frame, which can't be streamed. "
                "Leave out --dataset.streaming."
            )
        source.findings.report()
        return camera


def runs(values: np.ndarray) -> list[slice]:
    """The stretches of equal values."""
    bounds = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
