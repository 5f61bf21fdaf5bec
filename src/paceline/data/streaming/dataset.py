"""LeRobot datasets whose cameras are streamed. Rows, statistics and the split are those of a download."""

import logging
import math
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config.dataset import DatasetConfig, SourceConfig
from paceline.data.cache.folder import cache_home
from paceline.data.interface import Ranks, Samples
from paceline.data.lerobot.dataset import LeRobotDataset, Opener
from paceline.data.lerobot.samples import LeRobotSamples
from paceline.data.lerobot.stored_stats import Pixels
from paceline.data.lerobot.table import Episode
from paceline.data.sampler import apportion
from paceline.data.storage.files import INFO
from paceline.data.streaming.budget import divide_budget
from paceline.data.streaming.downloads import Downloads
from paceline.data.streaming.folder import StreamedFolder
from paceline.data.streaming.order import Lane
from paceline.data.streaming.remote import look_up
from paceline.data.streaming.samples import OutOfTurnSamples, StreamedSamples
from paceline.data.streaming.shards import Shards, runs
from paceline.data.streaming.store import Store
from paceline.errors import UserError
from paceline.features import Windows

log = logging.getLogger(__name__)

_SURVEYED_BYTES, _FEWEST_SURVEYED_SHARDS = 2e9, 8


def open_stream(
    config: DatasetConfig,
    run: Path,
    settled: Mapping[str, Any],
    ranks: Ranks,
    timeout_s: float,
    stack: ExitStack,
) -> Opener:
    """What `open_dataset` needs to stream. `settled` is the `stream` of the dataset that this `run` began with."""
    sources = config.each_source()
    names = {number: _name(each) for number, each in enumerate(sources) if _is_on_the_hub(each)}
    if not names:
        log.info("--dataset.streaming has no effect: the data is on disk, and is read in place.")
        return Opener()
    repos, commits = {}, dict(settled.get("commits", {}))
    for number, name in names.items():
        repo_id, revision = str(sources[number].repo_id), commits.get(name, sources[number].revision)
        repos[number] = repo = ranks.from_main(partial(look_up, repo_id, revision, timeout_s))
        commits[name] = repo.commit

    budget = round(config.streaming_byte_budget_gb * 1e9)
    roots = {
        number: f"{repo.repo_id.replace('/', '--')}@{repo.commit[:12]}" for number, repo in repos.items()
    }
    copies = {number: f"{root}/.rows-{number}.zip" for number, root in roots.items()}
    sizes = {
        f"{roots[n]}/{name}": file.size for n, repo in repos.items() for name, file in repo.files.items()
    }
    sizes |= dict.fromkeys(copies.values(), budget // 4 // len(copies))
    parent = Path(config.cache_dir).expanduser() if config.cache_dir else cache_home() / "streams"
    store = Store(parent, f"{socket.gethostname()} {run.resolve()}", sizes, budget)
    stack.callback(store.close)
    store.label(", ".join(repo.repo_id for repo in repos.values()))

    downloads = Downloads(store, {roots[number]: repo for number, repo in repos.items()}, ranks)
    folders = {
        number: StreamedFolder(repo, downloads, roots[number], copies[number])
        for number, repo in repos.items()
    }
    stream = {"commits": commits, "pool": config.streaming_episode_pool_size or settled.get("pool")}
    return Opener(folders, partial(StreamedDataset, _downloads=downloads, stream=stream))


def _name(source: SourceConfig) -> str:
    return f"{source.repo_id}@{source.revision or ''}"


def _is_on_the_hub(source: SourceConfig) -> bool:
    if source.repo_id is None or source.root is None:
        return source.repo_id is not None
    root = Path(source.root).expanduser()
    if not (root / INFO).exists() or (root / ".cache/paceline").exists():
        raise UserError(
            f"--dataset.root={source.root} would receive a download of {source.repo_id}, which --dataset.streaming "
            "doesn't make. Leave it out; --dataset.cache_dir says where the stream's files go."
        )
    return False


@dataclass(frozen=True)
class _Frames:
    shards: Shards
    key: str

    def read(self, slots: np.ndarray) -> np.ndarray:
        return self.shards.read(self.key, slots)


class _Survey(_Frames):
    """A camera for its statistics."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.shards.sizes[self.key], 3)

    def __len__(self) -> int:
        return self.shards.slots

    def read(self, slots: np.ndarray) -> np.ndarray:
        shards, parts = self.shards.of_slots(slots), []
        for run in runs(shards):
            with self.shards.holding(shards.item(run.start)):
                parts.append(super().read(slots[run]))
        return np.concatenate(parts)


@dataclass(eq=False, repr=False, kw_only=True)
class StreamedDataset(LeRobotDataset):
    _downloads: Downloads
    stream: dict[str, Any] = field(default_factory=dict)
    is_cacheable = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._grouped: dict[tuple[str, ...], Shards] = {}

    def samples(self, windows: Windows) -> Samples:
        whole = super().samples(windows)
        assert isinstance(whole, LeRobotSamples)
        if not (cameras := tuple(key for key in windows.offsets if key not in self._table.vectors)):
            return whole
        shards = self._shards(cameras)
        if self._training is not None:
            return OutOfTurnSamples(whole, shards)

        draws = whole.anchors.draws
        counts = np.bincount(shards.of_episode, draws).astype(np.int64)
        members = [
            np.flatnonzero((counts > 0) & [each is source for each in shards.sources])
            for source in self._sources
        ]
        quotas = [int(counts[own].sum()) for own in members]
        if whole.mixture:
            quotas = apportion(sum(quotas), [weight for _, weight in whole.mixture])
        lanes = list(map(Lane, members, quotas))
        held_out = self.held_out._shards(cameras) if isinstance(self.held_out, StreamedDataset) else None
        rows_bytes = sum(array.nbytes for array in self._table.vectors.values()) + 8 * len(
            self._table.task_ids
        )
        division = divide_budget(shards, draws, lanes, held_out, rows_bytes, self.stream["pool"])
        self.stream["pool"] = division.pool
        return StreamedSamples(whole, shards, lanes, division)

    def _frames(self, keys: list[str]) -> Mapping[str, Any]:
        return {key: _Frames(self._shards(tuple(keys)), key) for key in keys}

    def _pixels(self, key: str) -> Pixels:
        """From files that are spread over the dataset, since each frame might otherwise cost a download."""
        shards = self._group((key,), self._episodes)
        count = len(shards.episodes)
        wanted = max(
            _FEWEST_SURVEYED_SHARDS, math.floor(count * _SURVEYED_BYTES / max(shards.costs.sum(), 1))
        )
        if wanted < count:
            chosen = (2 * np.arange(wanted) + 1) * count // (2 * wanted)
            shards = self._group((key,), [episode for shard in chosen for episode in shards.episodes[shard]])
        return _Survey(shards, key)

    def _shards(self, keys: tuple[str, ...]) -> Shards:
        if keys not in self._grouped:
            self._grouped[keys] = self._group(keys, self._episodes)
        return self._grouped[keys]

    def _group(self, keys: tuple[str, ...], episodes: list[Episode]) -> Shards:
        sizes = {key: self.features[key].shape[1:] for key in keys}
        return Shards(episodes, sizes, self._tolerance_s, self._downloads)
