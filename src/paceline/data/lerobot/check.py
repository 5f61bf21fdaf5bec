"""Reads all of a dataset, every frame included, and collects each fault instead of stopping at the first.

The same pass reviews the demonstrations, whose flaws are advice and don't stop a run.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from paceline.config.dataset import DatasetConfig
from paceline.data.findings import Findings, Unreadable
from paceline.data.lerobot import stored_stats
from paceline.data.lerobot.cameras.camera import Camera
from paceline.data.lerobot.cameras.clips import Clip
from paceline.data.lerobot.dataset import recording_of, takes_of
from paceline.data.lerobot.joints import match_joints
from paceline.data.lerobot.mixing import check_flags_matched, shared_features, warn_of_unmatched
from paceline.data.lerobot.source import Source, check_limits, open_source
from paceline.data.lerobot.table import Table, load_table
from paceline.data.prefetch import on_all_cores
from paceline.data.quality.cameras import Footage, watch
from paceline.data.quality.review import Film, Review, train_flags
from paceline.data.quality.weights import Weights
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE
from paceline.robot import Robot

Progress = Callable[[int, str], AbstractContextManager[Callable[[], None]]]
"""Takes a total and a label, and yields what to call after each unit of work."""

_SEVERITIES = ("fault", "warning", "notice")


@dataclass
class Report:
    trainable: bool = True
    datasets: list[dict[str, Any]] = field(default_factory=list)
    findings: list[dict[str, Any]] = field(default_factory=list)
    exclude_flags: list[str] = field(default_factory=list)
    """For each dataset with faulty episodes, the flag that leaves them all out."""
    reviews: list[Review] = field(default_factory=list)
    train_flags: list[str] = field(default_factory=list)
    """Those that act on the reviews."""
    roots: list[Path] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        """What `paceline check --json` prints."""
        return {
            "trainable": self.trainable,
            "datasets": self.datasets,
            "findings": self.findings,
            "exclude_flags": self.exclude_flags,
            "advice": [review.described(flaw) for review in self.reviews for flaw in review.flaws],
            "train_flags": self.train_flags,
        }

    def add(self, findings: Findings) -> None:
        for finding in sorted(findings.all, key=lambda f: (_SEVERITIES.index(f.severity), f.episodes)):
            remedy = findings.remedy(finding)
            self.findings.append({"dataset": findings.name} | asdict(replace(finding, remedy=remedy)))
        self.trainable &= not findings.faults
        episodes = {episode for fault in findings.faults for episode in fault.episodes}
        if episodes and findings.leaves_some(episodes):
            self.exclude_flags.append(findings.exclude_flag(episodes))


def check_dataset(
    config: DatasetConfig,
    *,
    rename_map: Mapping[str, str] | None = None,
    tolerance_s: float = 1e-4,
    quality: bool = False,
    progress: Progress = lambda total, label: nullcontext(lambda: None),
) -> Report:
    report, sources = Report(), []
    for each in config.each_source():
        findings = Findings(each, config)
        try:
            source = open_source(each, config, rename_map or {}, findings=findings)
            check_limits([source])
            source.fetch()
            report.roots.append(source.root)
            film = Film() if quality else None
            table = _check_source(source, config, tolerance_s, progress, film)
            report.datasets.append(_summary(source, table))
            if film is not None and (review := _review(source, table, film)):
                report.reviews.append(review)
            _check_inputs(source, config, rename_map or {})
            sources.append(source)
        except UserError as error:
            if not any(fault.message in str(error) for fault in findings.faults):
                findings.fault("unreadable", str(error), "")
        report.add(findings)

    report.train_flags = train_flags(config, report.reviews)
    if len(sources) == len(config.each_source()):
        together = Findings(config)
        for check in (
            lambda: check_flags_matched(config, sources),
            lambda: (shared_features(sources, config.image_size), match_joints(sources, config, Robot())),
        ):
            try:
                check()
            except UserError as error:
                together.fault("conflict", str(error), "")
        report.add(together)
        warn_of_unmatched(rename_map or {}, {name for source in sources for name in source.known_names})
    return report


def _check_source(
    source: Source, config: DatasetConfig, tolerance_s: float, progress: Progress, film: Film | None
) -> Table:
    with progress(len(source.entries), "rows: episode") as advance:
        table = load_table([source], advance)
    table.check_finite(table.vectors, table.episodes, are_read=False)
    _check_statistics(source, table, config)
    if table.episodes and ACTION in table.vectors:  # weights are refused here as training would refuse them
        Weights(config, None, source.info.fps, [recording_of(source, table, table.episodes)])
    for key, spec in source.specs.items():
        if spec.is_camera:
            camera = Camera(key, spec.feature.shape[1:], table.episodes, tolerance_s)
            _check_camera(camera, source, config, progress, film)
    return table


def _review(source: Source, table: Table, film: Film) -> Review | None:
    """Of the episodes without faults. A feature that is faulty in all of them has no say."""
    findings = source.findings
    faulty = {episode for fault in findings.faults for episode in fault.episodes}
    refused = {findings.keys.get(fault.feature or "") for fault in findings.faults if not fault.episodes}
    sound = [episode for episode in table.episodes if episode.entry.index not in faulty]
    vectors = {key: values for key, values in table.vectors.items() if key not in refused}
    if not sound or ACTION not in vectors:
        return None
    for camera, footage in list(film.footage.items()):
        if any(episode.entry.index not in footage for episode in sound):
            del film.footage[camera]
    names = [
        f"{key}[{joint}]" for key in (ACTION, STATE) if key in vectors for joint in source.specs[key].joints
    ]
    return Review(findings, takes_of(replace(table, vectors=vectors), sound), names, source.info.fps, film)


def _summary(source: Source, table: Table) -> dict[str, Any]:
    return {
        "name": source.findings.name,
        "version": source.info.version,
        "fps": source.info.fps,
        "episodes": len(table.episodes),
        "frames": len(table.task_ids),
        "features": {key: list(spec.feature.shape) for key, spec in source.specs.items()},
    }


def _check_inputs(source: Source, config: DatasetConfig, rename_map: Mapping[str, str]) -> None:
    findings, inputs = source.findings, [key for key in source.specs if key != ACTION]
    if not inputs and ACTION in source.specs:
        message = f"{findings.name} has no camera, and no numeric feature whose name starts with observation."
        findings.fault("no_observation", message, "Give one such a name with --rename_map")
    elif inputs and ENV_STATE not in inputs and not any(source.specs[key].is_camera for key in inputs):
        name = next((name for name, key in rename_map.items() if key == inputs[-1]), inputs[-1])
        flag = Findings(config).flag("rename_map", {**rename_map, name: ENV_STATE})
        message = f"The built-in policies need a camera or {ENV_STATE}. To make one of the latter, add {flag}"
        findings.notice("no_scene", message, warn=True)


def _check_statistics(source: Source, table: Table, config: DatasetConfig) -> None:
    """On the sound rows alone: the zeros that stand in for the others would look like constant joints."""
    findings = source.findings
    faulty = {episode for fault in findings.faults for episode in fault.episodes}
    refused = {fault.feature for fault in findings.faults if not fault.episodes}
    sound = [episode for episode in table.episodes if episode.entry.index not in faulty]
    stored = None if faulty else stored_stats.read_stored(source, config)
    for key in table.vectors:
        spec = source.specs[key]
        if sound and not refused & {column.name for column in spec.columns}:
            stored_stats.of_vectors(key, table.values(key, sound), stored, source)


def _check_camera(
    camera: Camera, source: Source, config: DatasetConfig, progress: Progress, film: Film | None
) -> None:
    def decode(clip: Clip) -> tuple[Footage, dict[int, bytes]] | None:
        frames = (pixels for _, pixels in camera.pixels(clip, enumerate(range(len(clip.frames)))))
        try:
            if film is not None:
                return watch(frames, len(clip.frames), source.info.fps)
            for _ in frames:
                pass
        except Unreadable as error:
            source.findings.unreadable(error, clip.media.path, [clip.episode.entry.index], camera.key)
        return None

    with progress(len(camera.clips), f"{camera.key}: episode") as advance:
        for clip, seen in zip(camera.clips, on_all_cores(decode, camera.clips), strict=True):
            if film is not None and seen is not None:
                film.add(camera.key, clip.episode.entry.index, *seen)
            advance()
    if not config.use_imagenet_stats and not source.findings.faults:
        stored = stored_stats.read_stored(source, config)
        stored_stats.of_camera(camera.key, lambda: camera, stored, source, imagenet=False)
