"""Which episodes are held out: those that the user names, those that the run has always held out, or a share."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence

from paceline.config.dataset import DatasetConfig
from paceline.data.interface import EpisodeId
from paceline.data.lerobot.source import Source
from paceline.data.lerobot.table import Episode, Table
from paceline.errors import UserError
from paceline.features import ACTION, STATE
from paceline.formatting import abridge


def identify(episode: Episode, table: Table, sources: list[Source]) -> EpisodeId:
    return sources.index(episode.source), episode.entry.index, _digest(episode, table)


def split(
    table: Table, sources: list[Source], config: DatasetConfig, kept: Sequence[EpisodeId]
) -> tuple[list[Episode], list[Episode], bool]:
    """The episodes to train on, the held-out ones, and whether the settings would now hold out others.

    `kept` are those that a resumed run has held out.
    """
    chosen = _named(table, sources) or _share(table, config.eval_split)
    held = _found_again(kept, table, sources) or chosen
    training = [episode for episode in table.episodes if episode not in held]
    if emptied := {episode.source for episode in held} - {episode.source for episode in training}:
        name = emptied.pop().findings.name
        if not config.eval_split:
            raise UserError(f"--dataset.eval_episodes holds out every episode of {name}. Name fewer.")
        raise UserError(
            f"--dataset.eval_split={config.eval_split} holds out every episode of {name}, since "
            "it takes at least one of each task. Lower it, or use more episodes of each task."
        )
    return training, [episode for episode in table.episodes if episode in held], held != chosen


def _found_again(kept: Sequence[EpisodeId], table: Table, sources: list[Source]) -> set[Episode]:
    """Deleting or merging episodes renumbers the others, so the content decides."""
    by_place = {(sources.index(each.source), each.entry.index): each for each in table.episodes if kept}
    held, moved = set(), set()
    for source, index, digest in kept:
        episode = by_place.get((source, index))
        if episode is not None and _digest(episode, table) == digest:
            held.add(episode)
        else:
            moved.add(digest)
    return held | {episode for episode in table.episodes if moved and _digest(episode, table) in moved}


def _named(table: Table, sources: list[Source]) -> set[Episode]:
    wanted = {source: set(source.config.eval_episodes or ()) for source in sources}
    for source, indices in wanted.items():
        if unknown := sorted(indices - {entry.index for entry in source.entries}):
            raise UserError(
                f"--dataset.eval_episodes names {abridge(unknown)}, not among the episodes in use of "
                f"{source.findings.name}. Choose from: {abridge((entry.index for entry in source.entries), 12)}."
            )
    return {episode for episode in table.episodes if episode.entry.index in wanted[episode.source]}


def _share(table: Table, share: float) -> set[Episode]:
    """As in LeRobot, the last episodes of each task, rounding up."""
    groups = defaultdict(list)
    for episode in table.episodes:
        groups[episode.source, episode.entry.task].append(episode)
    return {e for group in groups.values() for e in group[len(group) - math.ceil(len(group) * share) :]}


def _digest(episode: Episode, table: Table) -> str:
    rows = (table.vectors[key][episode.rows].tobytes() for key in (ACTION, STATE) if key in table.vectors)
    return hashlib.sha256(b"".join(rows)).hexdigest()[:16]
