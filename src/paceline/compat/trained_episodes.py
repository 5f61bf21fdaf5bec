"""Which episodes have shaped a checkpoint's weights, by digests of their content. LeRobot ignores the file."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from paceline.compat.files import damaged, read_json
from paceline.errors import UserError

_FILE = "paceline_episodes.json"


class TrainedEpisodes(NamedTuple):
    digests: list[str]
    is_complete: bool
    """False if the training started from weights without such a file."""


def read_trained_episodes(folder: Path) -> TrainedEpisodes | None:
    if not (file := folder / _FILE).exists():
        return None
    content = read_json(file)
    try:
        return TrainedEpisodes([*map(str, content["digests"])], bool(content["is_complete"]))
    except (KeyError, TypeError) as error:
        raise damaged(file, repr(error)) from error


def after_training(own: Iterable[str], earlier: Iterable[Path | None]) -> TrainedEpisodes:
    """`earlier` are the folders of the weights that the training went on from; None for one that is out of reach."""
    records = [_if_readable(folder) for folder in earlier]
    digests = {*own, *(digest for record in records if record for digest in record.digests)}
    return TrainedEpisodes(sorted(digests), all(record and record.is_complete for record in records))


def _if_readable(folder: Path | None) -> TrainedEpisodes | None:
    """A damaged file must not keep a run from saving."""
    with contextlib.suppress(UserError):
        return read_trained_episodes(folder) if folder else None
    return None


def write_trained_episodes(folder: Path, trained: TrainedEpisodes) -> None:
    (folder / _FILE).write_text(json.dumps(trained._asdict()) + "\n")
