"""Parquet files with a row for each of some frames: users' weights, and LeRobot's scores."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paceline.data.findings import Unreadable
from paceline.data.storage.files import opened_table
from paceline.errors import UserError
from paceline.formatting import abridge


def read_frames(path: Path, column: str, flag: str) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """By episode: the frames that a Parquet file has rows for, rising, and their values in a column."""
    wanted = ["episode_index", "frame_index", column]
    try:
        with opened_table(path) as file:
            if lacking := [name for name in wanted if name not in file.schema_arrow.names]:
                found = abridge(file.schema_arrow.names, 30)
                raise UserError(f"{path} has no column {lacking[0]}, which {flag} needs. It has: {found}.")
            table = file.read(wanted, use_threads=False)
    except Unreadable as error:
        raise UserError(
            f"{path} {error}. {flag} needs a Parquet file with the columns {', '.join(wanted)}."
        ) from None
    try:
        # By way of a null-free array, since Arrow's own to_numpy would import pandas.
        episodes, frames, values = (
            np.from_dlpack(table[name].cast("float64").fill_null(np.nan).combine_chunks()) for name in wanted
        )
    except (ValueError, NotImplementedError):
        raise UserError(f"In {path}, {', '.join(wanted)} must each hold one number in a row.") from None
    order = np.lexsort((frames, episodes))
    places = np.stack([episodes, frames], axis=1)[order]
    if not (np.isfinite(places) & (places >= 0) & (places == places.round())).all():
        raise UserError(f"{path} has an episode_index or a frame_index that is no whole number from 0 up.")
    if (twice := (places[1:] == places[:-1]).all(axis=1)).any():
        episode, frame = places[twice.argmax()]
        raise UserError(f"{path} has two rows for frame {frame:.0f} of episode {episode:.0f}. Keep one.")
    indices, starts = np.unique(places[:, 0], return_index=True)
    columns = (np.split(each, starts[1:]) for each in (places[:, 1].astype(np.int64), values[order]))
    return dict(zip(map(int, indices), zip(*columns, strict=True), strict=False))


def write_weights(beside: Path, stretches: Iterable[tuple], given: str | None) -> Path:
    """Each (episode, first, end, weight), times the weights of a `given` file.

    It is named by its content, so no run's file ever changes.
    """
    parts: list[tuple] = [
        (episode, np.arange(first, end), weight) for episode, first, end, weight in stretches
    ]
    known = read_frames(Path(given).expanduser(), "weight", "--dataset.frame_weights") if given else {}
    parts += [(episode, *columns) for episode, columns in known.items()]
    rows = np.concatenate([np.column_stack(np.broadcast_arrays(*part)) for part in parts])
    places, owners = np.unique(rows[:, :2].astype(np.int64), axis=0, return_inverse=True)
    np.multiply.at(weights := np.ones(len(places)), owners.ravel(), rows[:, 2])
    digest = hashlib.sha256(places.tobytes() + weights.tobytes()).hexdigest()[:8]
    path = beside.with_name(f"{beside.stem}-weights-{digest}.parquet")
    pq.write_table(
        pa.table({"episode_index": places[:, 0], "frame_index": places[:, 1], "weight": weights}), path
    )
    return path
