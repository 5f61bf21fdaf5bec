"""One dataset, opened: its chosen episodes and features."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paceline.config.dataset import DatasetConfig, MixedSourceConfig, SourceConfig
from paceline.data.findings import Findings
from paceline.data.lerobot.catalog import Catalog, Entry, read_catalog
from paceline.data.lerobot.info import Info, read_info
from paceline.data.lerobot.locate import locate
from paceline.data.lerobot.rows import DataFiles
from paceline.data.lerobot.selection import FeatureSpec, select_features
from paceline.data.storage.files import INFO, Folder
from paceline.errors import UserError
from paceline.formatting import abridge
from paceline.launch.resources import usable_memory
from paceline.robot import Robot

MAX_FRAMES = 1_000_000_000

_BYTES_PER_ROW = 32  # times, tasks, and room to compute statistics
_BYTES_PER_VIDEO_FRAME = 20


@dataclass(eq=False)
class Source:
    config: SourceConfig
    folder: Folder
    info: Info
    catalog: Catalog
    entries: list[Entry]
    specs: dict[str, FeatureSpec]
    known_names: set[str]
    findings: Findings
    files: DataFiles

    @property
    def root(self) -> Path:
        return self.folder.root

    def fetch(self) -> None:
        """Find the chosen episodes' files, and download them if the dataset is on the Hub."""
        cameras = [spec.columns[0] for spec in self.specs.values() if spec.is_camera]
        self.catalog = locate(self.files, self.catalog, self.info, cameras, self.findings)
        self.entries = [entry for entry in self.catalog.entries if entry.index in self.findings.chosen]
        check_limits([self])  # again, for the lengths that weren't listed
        videos = [camera.name for camera in cameras if camera.kind == "video" and not self.folder.is_streamed]
        self.folder.fetch({entry.videos[name].file for entry in self.entries for name in videos} - {""})


def open_source(
    config: SourceConfig,
    shared: DatasetConfig,
    rename_map: Mapping[str, str],
    robot: Robot | None = None,
    *,
    findings: Findings | None = None,
    folder: Folder | None = None,
) -> Source:
    """Reads metadata alone. `shared` holds what applies to each of several datasets."""
    findings = findings or Findings(config, shared)
    if shared.streaming and folder is None and config.repo_id and not config.root:
        raise UserError(
            "--dataset.streaming is for `paceline train`; this reads every frame from disk. Leave it out, and "
            "choose what fits with --dataset.episodes."
        )
    folder = folder or find_folder(config)
    names = folder.names()
    folder.fetch(name for name in names if name.startswith("meta/"))
    info = read_info(folder.root, names, findings)
    catalog = read_catalog(folder.root, names, info, findings)

    renames = [config.rename_map, rename_map] if isinstance(config, MixedSourceConfig) else [rename_map]
    drop = config.drop_features + shared.drop_features
    concat = shared.concat_features | config.concat_features
    specs, known_names = select_features(info.columns, drop, concat, renames, findings, robot)
    entries = _choose(catalog.entries, config, findings)
    findings.chosen = {entry.index for entry in entries}
    findings.keys = {column.name: key for key, r in specs.items() for column in r.columns}
    files = DataFiles(
        folder, (each for spec in specs.values() if not spec.is_camera for each in spec.columns)
    )
    return Source(config, folder, info, catalog, entries, specs, known_names, findings, files)


def check_limits(sources: list[Source]) -> None:
    """Refuse, from the metadata alone, data whose rows can't be held in memory."""
    frames = needed = 0
    for source in sources:
        rows = sum(entry.length for entry in source.entries)
        indexed = 0 if source.folder.is_streamed else _BYTES_PER_VIDEO_FRAME
        widths = (
            indexed if spec.is_camera else 4 * math.prod(spec.feature.shape) for spec in source.specs.values()
        )
        frames, needed = frames + rows, needed + rows * (_BYTES_PER_ROW + sum(widths))
    remedy = "Choose fewer with --dataset.episodes"
    if frames > MAX_FRAMES:
        raise UserError(f"The data has {frames:,} frames, and the limit is {MAX_FRAMES:,}. {remedy}.")
    if needed > (memory := usable_memory()) / 2:
        raise UserError(
            f"The rows of {frames:,} frames need {needed / 1e9:.1f} GB, over half of the {memory / 1e9:.1f} GB "
            f"that this job may use. {remedy}, or leave wide features out with --dataset.drop_features."
        )


def find_folder(config: SourceConfig) -> Folder:
    if config.repo_id is not None:
        from paceline.data.storage.hub import locate_repo

        return locate_repo(config.repo_id, config)
    if config.root is None:
        raise UserError("No dataset is given. Add --dataset.root=FOLDER or --dataset.repo_id=NAME.")
    if config.revision is not None:
        raise UserError(
            "--dataset.revision is a revision on the Hub. Add --dataset.repo_id, or leave it out."
        )
    root = Path(config.root).expanduser()
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Give --dataset.root the folder that holds {INFO}.")
    if not (root / INFO).exists():
        near = [path.parents[1] for depth in ("*", "*/*") for path in sorted(root.glob(f"{depth}/{INFO}"))]
        near += [parent for parent in root.absolute().parents if (parent / INFO).exists()]
        remedy = f"Did you mean {abridge(near, 3)}?" if near else "Give --dataset.root a LeRobot dataset."
        raise UserError(f"{root} has no {INFO}. {remedy}")
    return Folder(root)


def _choose(entries: list[Entry], config: SourceConfig, findings: Findings) -> list[Entry]:
    listed = {entry.index for entry in entries}
    for field in ("episodes", "exclude_episodes"):
        if unknown := sorted(set(getattr(config, field) or ()) - listed):
            findings.report()  # it may be in a part of the listing that can't be read
            raise UserError(
                f"--dataset.{field} names {abridge(unknown)}, but {findings.name} has {len(listed)} "
                f"episodes, numbered from {min(listed)} to {max(listed)}. Choose among those."
            )
    chosen = set(config.episodes or listed) - set(config.exclude_episodes or ())
    if not chosen:
        raise UserError(f"--dataset.exclude_episodes leaves no episode of {findings.name}. Exclude fewer.")
    return [entry for entry in entries if entry.index in chosen]
