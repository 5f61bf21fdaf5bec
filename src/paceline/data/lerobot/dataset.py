"""One LeRobot dataset or several, read in place."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np

from paceline.config.dataset import DatasetConfig, SampleWeightingConfig
from paceline.data.cache.folder import Cache
from paceline.data.interface import Dataset, Inherited, Samples
from paceline.data.lerobot import stored_stats
from paceline.data.lerobot.cameras.camera import Camera
from paceline.data.lerobot.cameras.clips import media_file
from paceline.data.lerobot.cameras.frames import Frames
from paceline.data.lerobot.catalog import Catalog, Entry
from paceline.data.lerobot.joints import match_joints
from paceline.data.lerobot.mixing import check_flags_matched, shared_features
from paceline.data.lerobot.source import Source, check_limits, open_source
from paceline.data.lerobot.split import identify, split
from paceline.data.lerobot.table import Episode, Table, load_table
from paceline.data.quality.motion import Take
from paceline.data.quality.weights import Recording, Weights
from paceline.data.statistics import FeatureStats, as_float32
from paceline.data.storage.files import Folder
from paceline.data.storage.sharing import Sharing
from paceline.device.heap import trim_heap
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType, Stats, Windows
from paceline.formatting import abridge, counted
from paceline.robot import Robot

log = logging.getLogger(__name__)

_MOST_TASKS = 1000


@dataclass(frozen=True)
class Opener:
    """What a stream puts in place of the usual."""

    folders: Mapping[int, Folder] = field(default_factory=dict)
    """By the source's number."""
    kind: Callable[..., "LeRobotDataset"] | None = None


def open_dataset(
    config: DatasetConfig,
    *,
    rename_map: Mapping[str, str] | None = None,
    tolerance_s: float = 1e-4,
    inherited: Inherited | None = None,
    weighting: SampleWeightingConfig | None = None,
    sharing: Sharing | None = None,
    opener: Opener | None = None,
) -> "LeRobotDataset":
    """Read the metadata and the rows. Cameras are left alone until `samples` asks for them."""
    if config.video_backend not in (None, "pyav"):
        log.info("Video is decoded with PyAV, not with %s.", config.video_backend)
    inherited, each = inherited or Inherited(), config.each_source()
    sharing, opener, rename_map = sharing or Sharing(), opener or Opener(), rename_map or {}
    if inherited.sets_features and config.image_size is None and (size := inherited.robot.image_size):
        log.info("Cameras are resized to %d×%d, as they were for the checkpoint.", *size)
        config = replace(config, image_size=size)
    sources = [
        open_source(
            source, config, rename_map, inherited.robot_for(n, len(each)), folder=opener.folders.get(n)
        )
        for n, source in enumerate(each)
    ]
    check_flags_matched(config, sources)
    _report(sources)
    check_limits(sources)  # before anything is made for each joint
    features = shared_features(sources, config.image_size)
    sizes = {key: feature.shape[0] for key, feature in features.items() if inherited.may_resize}
    kept = {
        key: names for key, names in inherited.robot.joints.items() if sizes.get(key) in (None, len(names))
    }
    joints = match_joints(sources, config, replace(inherited.robot, joints=kept), inherited.is_own)
    recordings = tuple({key: spec.origin for key, spec in each.specs.items()} for each in sources)
    base = inherited.robot if inherited.sets_features and not config.new_robot else Robot()
    known = {name for source in sources for name in source.known_names}
    renames = base.renames_beside(known, rename_map)
    table, located = sharing.once(partial(_read_rows, sources), sources)
    for source, (catalog, entries) in zip(sources, located, strict=True):
        source.catalog, source.entries = catalog, entries

    tasks = tuple(table.tasks[:_MOST_TASKS])
    robot = Robot(sources[0].info.fps, config.image_size, joints, recordings, renames, tasks)
    training, held_out, has_moved = split(table, sources, config, inherited.held_out)
    kind = opener.kind or LeRobotDataset
    dataset = kind(features, robot, config, table, training, tolerance_s, sharing, weighting)
    if held_out:
        dataset.held_out = replace(dataset, _episodes=held_out, _weighting=None, _training=dataset)
        dataset.split_has_moved = has_moved
        dataset.held_out_episodes = [identify(episode, table, sources) for episode in held_out]
    return dataset


def _read_rows(sources: list[Source]) -> tuple[Table, list[tuple[Catalog, list[Entry]]]]:
    """With where each source's episodes have turned out to be."""
    for source in sources:
        source.fetch()
    table = load_table(sources)
    _report(sources)
    return table, [(source.catalog, source.entries) for source in sources]


@dataclass(eq=False, repr=False)
class LeRobotDataset(Dataset):
    features: dict[str, Feature]
    robot: Robot
    _config: DatasetConfig
    _table: Table
    _episodes: list[Episode]
    _tolerance_s: float
    _sharing: Sharing
    _weighting: SampleWeightingConfig | None = None
    _training: "LeRobotDataset | None" = None
    cuts_windows = is_cacheable = True

    def __post_init__(self) -> None:
        self._sources = list(dict.fromkeys(episode.source for episode in self._episodes))
        self._cameras: dict[str, Camera] = {}
        self._stats: Stats = {}
        self.num_episodes = len(self._episodes)
        self.num_frames = sum(episode.length for episode in self._episodes)
        fps = self._sources[0].info.fps
        self.fps = int(fps) if fps.is_integer() else fps

    @cached_property
    def tasks(self) -> list[str]:
        """In order of first appearance."""
        ids = (i for e in self._episodes for i in np.unique(self._table.task_ids[e.rows]).tolist())
        return [self._table.tasks[i] for i in dict.fromkeys(ids)]

    @property
    def known_names(self) -> set[str]:
        return {name for source in self._sources for name in source.known_names}

    def describe(self) -> str:
        mixed = len(self._sources) > 1
        names = [f"{index} of dataset {n}" if mixed else index for n, index, _ in self.held_out_episodes]
        held_out = f", and {len(names)} held out ({abridge(names, 12)})" if names else ""
        frames = f"{self.num_frames:,} frames at {self.fps:g} fps{self._weights.describe()}"
        return f"{counted(self.num_episodes, 'episode')}{held_out}; {frames}"

    def names(self, key: str) -> list[str]:
        return self._sources[0].specs[key].joints

    def stats_of(self, keys: Iterable[str]) -> Stats:
        """Held-out episodes have the training episodes'."""
        if self._training is not None:
            return self._training.stats_of(keys)
        keys = list(keys)
        for key in keys:
            if key not in self._stats:
                self._stats[key] = as_float32(self._find_stats(key))
        trim_heap()  # the sorted copies of 100 million rows take gigabytes
        _report(self._sources)
        return {key: self._stats[key] for key in keys}

    @cached_property
    def fingerprint(self) -> str:
        """Video and images count by samples of their files."""
        table, tasks = self._table, {task: number for number, task in enumerate(sorted(self.tasks))}
        shapes = [(key, feature.shape) for key, feature in self.features.items()]
        digest = hashlib.sha256(repr((self.fps, shapes, list(tasks))).encode())
        task_numbers = np.array([tasks.get(task, -1) for task in table.tasks], np.int32)
        for episode in self._episodes:
            digest.update(b"%d" % episode.length)
            digest.update(task_numbers[table.task_ids[episode.rows]].data)
            for values in table.vectors.values():
                digest.update(values[episode.rows].data)
        media = (
            (episode.source, media_file(episode, episode.source.specs[key].columns[0]))
            for episode in self._episodes
            for key in self.features
            if key not in table.vectors
        )
        for source, name in dict.fromkeys(media):
            digest.update(source.folder.mark(name))
        digest.update(self._weights.identity())
        return digest.hexdigest()[:32]

    def samples(self, windows: Windows) -> Samples:
        from paceline.data.lerobot.samples import LeRobotSamples  # a refusal needn't wait for torch to load

        if unknown := [key for key in windows.offsets if key not in self.features]:
            raise UserError(
                f"The policy reads {abridge(unknown)}, but the data has only {abridge(self.features, 30)}. "
                "Match them with --rename_map."
            )
        vectors = [key for key in windows.offsets if key in self._table.vectors]
        self._table.check_finite(vectors, self._episodes)
        frames = self._frames([key for key in windows.offsets if key not in vectors])
        _report(self._sources)
        weights = self._weights.runs, self._weights.of_losses(windows)
        return LeRobotSamples(self._table, self._episodes, windows, frames, *weights)

    def episode_digests(self) -> list[str]:
        """Of the actions alone, in any order of the joints: copies differ in what else they keep, and how."""
        bits = self._table.vectors[ACTION].view(np.uint32)
        rows = (bits[episode.rows].reshape(episode.length, -1).sum(1) for episode in self._episodes)
        return [hashlib.sha256(each.astype("<u8").data).hexdigest()[:16] for each in rows]

    def holding_out(self, is_unseen: Callable[[str], bool]) -> "LeRobotDataset":
        """Split anew, by the episodes' digests. If all are unseen, they stand for the training episodes too."""
        unseen = dict.fromkeys(itertools.compress(self._episodes, map(is_unseen, self.episode_digests())))
        dataset = replace(self, _episodes=[e for e in self._episodes if e not in unseen] or self._episodes)
        if unseen:
            dataset.held_out = replace(self, _episodes=list(unseen), _training=dataset)
            dataset.held_out_episodes = [identify(episode, self._table, self._sources) for episode in unseen]
        return dataset

    def frames_identity(self, key: str) -> str:
        """Unlike the fingerprint, it changes even with a copy."""
        return self._camera(key).identity()

    def _frames(self, keys: list[str]) -> Mapping[str, Frames]:
        # Held-out episodes are opened first, and must leave the others their part of the room.
        share = self.num_frames / (self.num_frames + (self._training.num_frames if self._training else 0))
        folder = Cache(self._config.cache_dir, self._config.cache_gb, share)
        return {camera.key: Frames(camera, folder) for camera in self._open_cameras(keys)}

    def _camera(self, key: str) -> Camera:
        return self._open_cameras([key])[0]

    def _pixels(self, key: str) -> stored_stats.Pixels:
        return self._camera(key)

    def _open_cameras(self, keys: list[str]) -> list[Camera]:
        def build() -> dict[str, Camera]:
            size = {key: self.features[key].shape[1:] for key in new}
            cameras = {key: Camera(key, size[key], self._episodes, self._tolerance_s) for key in new}
            _report(self._sources)
            return cameras

        if new := [key for key in keys if key not in self._cameras]:
            self._cameras |= self._sharing.once(build, self._episodes)
        return [self._cameras[key] for key in keys]

    @cached_property
    def _weights(self) -> Weights:
        recordings = (recording_of(source, self._table, self._episodes) for source in self._sources)
        return Weights(self._config, self._weighting, self.fps, recordings)

    @cached_property
    def _stored_stats(self) -> stored_stats.Stored | None:
        return stored_stats.read_stored(self._sources[0], self._config)

    def _find_stats(self, key: str) -> FeatureStats:
        first, stored = self._sources[0], self._stored_stats
        if self.features[key].type is not FeatureType.VISUAL:
            return stored_stats.of_vectors(key, self._table.values(key, self._episodes), stored, first)
        pixels = cache(partial(self._pixels, key))
        return stored_stats.of_camera(key, pixels, stored, first, self._config.use_imagenet_stats)


def recording_of(source: Source, table: Table, episodes: list[Episode]) -> Recording:
    lengths = {entry.index: entry.length for entry in source.catalog.entries}
    own, every = (
        takes_of(table, (episode for episode in each if episode.source is source))
        for each in (episodes, table.episodes)
    )
    return Recording(source.config, source.folder, lengths, own, every)


def takes_of(table: Table, episodes: Iterable[Episode]) -> list[Take]:
    actions, others = table.vectors[ACTION], [table.vectors.get(key) for key in (STATE, ENV_STATE)]
    return [
        Take(e.entry.index, e.entry.task, actions[e.rows], *(v if v is None else v[e.rows] for v in others))
        for e in episodes
    ]


def _report(sources: list[Source]) -> None:
    for source in sources:
        source.findings.report()
