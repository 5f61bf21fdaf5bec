"""The episode table: the rows of all the chosen episodes of all datasets, end to end in memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from paceline.data.lerobot.catalog import Entry
from paceline.data.lerobot.rows import RowReader, Rows
from paceline.data.lerobot.source import Source


@dataclass(frozen=True, slots=True, eq=False)
class Episode:
    source: Source
    entry: Entry
    start: int
    length: int
    positions: slice | np.ndarray | None
    """Where its rows are in their file; None if that is unreadable."""
    timestamps: np.ndarray | None

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.length)


@dataclass(frozen=True)
class Table:
    episodes: list[Episode]
    vectors: dict[str, np.ndarray]
    """float32 (rows, …) for each feature that isn't a camera."""
    task_ids: np.ndarray
    tasks: list[str]

    def values(self, key: str, episodes: list[Episode]) -> np.ndarray:
        """A feature's rows in some of the episodes."""
        if len(episodes) == len(self.episodes):
            return self.vectors[key]
        return np.concatenate([self.vectors[key][episode.rows] for episode in episodes])

    def check_finite(self, keys: Iterable[str], episodes: list[Episode], *, are_read: bool = True) -> None:
        """`are_read`: a policy is known to need these features, so leaving one out is no remedy."""
        for key in keys:
            for episode in episodes:
                finite = np.isfinite(values := self.vectors[key][episode.rows])
                if finite.all():
                    continue
                frames = np.flatnonzero(~finite.reshape(episode.length, -1).all(axis=1))
                index, path = episode.entry.index, episode.source.root / episode.entry.table
                more = f" and {len(frames) - 1} more" if len(frames) > 1 else ""
                message = (
                    f"{key} is non-finite ({values[~finite][0]}) in episode {index}, "
                    f"frame {frames[0]}{more} ({path})."
                )
                findings, remedy = episode.source.findings, "Mend the rows"
                if are_read:
                    findings.fault("non_finite", message, remedy, file=path, feature=key, episodes=[index])
                else:
                    findings.feature_fault("non_finite", message, remedy, key, path, [index])


def load_table(sources: list[Source], advance: Callable[[], None] = lambda: None) -> Table:
    """What can't be read is reported to its source's findings, and filled with zeros."""
    shapes = {key: r.feature.shape for key, r in sources[0].specs.items() if not r.is_camera}
    listed = sum(entry.length for source in sources for entry in source.entries)
    vectors = {key: np.zeros((listed, *shape), np.float32) for key, shape in shapes.items()}
    task_ids = np.zeros(listed, np.int32)
    tasks: dict[str, int] = {}
    episodes: list[Episode] = []
    end = 0
    for source in sources:
        for rows in RowReader(source.catalog, source.files, source.findings).read(source.entries):
            texts, numbers = _tasks(source, rows)
            entry = rows.entry if rows.entry.task else replace(rows.entry, task=texts[np.ravel(numbers)[0]])
            episode = Episode(source, entry, end, rows.length, rows.positions, rows.timestamps)
            episodes.append(episode)
            end += rows.length
            if end > len(task_ids):  # the listed lengths were stale
                for array in (task_ids, *vectors.values()):
                    array.resize((end + end // 8, *array.shape[1:]), refcheck=False)
            task_ids[episode.rows] = np.array([tasks.setdefault(text, len(tasks)) for text in texts])[numbers]
            for key, array in vectors.items():
                parts = [rows.values.get(column.name) for column in source.specs[key].columns]
                flat = [part.reshape(rows.length, -1) for part in parts if part is not None]
                if len(flat) == len(parts):
                    joined = source.specs[key].ordered(np.hstack(flat) if flat[1:] else flat[0])
                    array[episode.rows] = joined.reshape(-1, *array.shape[1:])
            advance()
        source.files.forget()
    table = Table(episodes, {key: array[:end] for key, array in vectors.items()}, task_ids[:end], list(tasks))
    return _in_episode_order(table, sources)


def _tasks(source: Source, rows: Rows) -> tuple[list[str], np.ndarray | int]:
    """The episode's tasks, and which of them each row has."""
    own, findings = rows.entry.task, source.findings
    if rows.task_indices is None:
        return [own], 0
    indices = rows.task_indices[:1]
    inverse: np.ndarray | int = 0
    if (rows.task_indices != indices).any():
        indices, inverse = np.unique(rows.task_indices, return_inverse=True)
    texts = [source.catalog.tasks.get(index) for index in indices.tolist()]
    if not all(texts):
        used = "its own task is used" if own else "its prompt is empty"
        message = f"Episode {rows.entry.index} has a task_index with no text; {used}."
        findings.notice("unknown_task" if own else "no_task", message, warn=not own)
    return [text or own for text in texts], inverse


def _in_episode_order(table: Table, sources: list[Source]) -> Table:
    """Rows arrive file by file, but how episodes are spread over files mustn't change a run."""
    ordered = sorted(table.episodes, key=lambda e: (sources.index(e.source), e.entry.index))
    if ordered == table.episodes:
        return table
    rows = np.concatenate([np.arange(e.start, e.start + e.length) for e in ordered])
    starts = np.cumsum([0, *(episode.length for episode in ordered)]).tolist()
    episodes = [replace(episode, start=start) for episode, start in zip(ordered, starts, strict=False)]
    vectors = {key: array[rows] for key, array in table.vectors.items()}
    return Table(episodes, vectors, table.task_ids[rows], table.tasks)
