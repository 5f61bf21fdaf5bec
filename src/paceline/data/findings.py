"""What reading a dataset turns up: faults that stop a run, and notices that don't."""

import copy
import json
import logging
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from paceline.config.dataset import MixedSourceConfig, SourceConfig
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE
from paceline.formatting import abridge

log = logging.getLogger(__name__)


class Unreadable(Exception):
    """A file that can't be used. The message follows the file's name: "is truncated"."""

    def __init__(self, kind: str, problem: str, remedy: str = "Restore it") -> None:
        super().__init__(problem)
        self.kind, self.remedy = kind, remedy


@dataclass(frozen=True)
class Finding:
    severity: Literal["fault", "warning", "notice"]
    kind: str
    message: str
    remedy: str = ""
    file: str | None = None
    feature: str | None = None
    episodes: tuple[int, ...] = ()
    """The episodes whose exclusion would get round a fault."""


class Findings:
    """The findings of one dataset. Reading goes on past a fault, so that one message can cover them all."""

    def __init__(self, config: SourceConfig, shared: SourceConfig | None = None) -> None:
        """`shared` holds what applies to each of several datasets."""
        self.config, self._shared = config, shared or config
        self.chosen: set[int] = set()
        self.keys: dict[str, str] = {}
        """Column -> the feature that it becomes, or is a part of."""
        self.name = config.root or config.repo_id
        self.all: list[Finding] = []
        self._noticed: set[tuple[str, str | None]] = set()
        self._reported = 0

    def apart(self) -> "Findings":
        """For what is read during training: a fault found ahead of need mustn't stop whatever reads next."""
        other = copy.copy(self)
        other.all, other._reported = [], 0
        return other

    def notice(self, kind: str, message: str, feature: str | None = None, *, warn: bool = False) -> None:
        """Only the first of each kind is kept for a feature."""
        if (kind, feature) not in self._noticed:
            self._noticed.add((kind, feature))
            self.all.append(Finding("warning" if warn else "notice", kind, message, feature=feature))

    def fault(
        self,
        kind: str,
        message: str,
        remedy: str,
        *,
        file: object = None,
        feature: str | None = None,
        episodes: Iterable[int] = (),
    ) -> Finding:
        path = None if file is None else str(file)
        self.all.append(fault := Finding("fault", kind, message, remedy, path, feature, tuple(episodes)))
        return fault

    def unreadable(
        self, error: Unreadable, file: object, episodes: list[int], feature: str | None = None
    ) -> Finding:
        message = f"{file} ({name_episodes(episodes)}) {error}."
        return self.fault(error.kind, message, error.remedy, file=file, feature=feature, episodes=episodes)

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.all if finding.severity == "fault"]

    def flag(self, field: str, value: object) -> str:
        """How the user sets one of this dataset's fields, ready to paste."""
        if isinstance(self.config, MixedSourceConfig):
            return f'"{field}":{_compact(value)} in the entry of {self.name} in --dataset.sources'
        text = value if isinstance(value, str) else _compact(value)
        return f"--{field if field == 'rename_map' else f'dataset.{field}'}={shlex.quote(text)}"

    def drop_flag(self, *columns: str) -> str:
        """For all the datasets at once, since they must keep the same features."""
        keys = [self.keys.get(column, column) for column in columns]
        return f"--dataset.drop_features={shlex.quote(_compact([*self._shared.drop_features, *keys]))}"

    def feature_fault(
        self, kind: str, message: str, remedy: str, column: str, file: object, episodes: list[int]
    ) -> None:
        """A fault in a vector, in these episodes or else in all.

        Most policies read only the action and the states, so any other vector is no reason to lose an episode.
        """
        key = self.keys.get(column, column)
        if key != ACTION and (not episodes or key not in (STATE, ENV_STATE)):
            remedy, episodes = f"{remedy}, or leave the feature out with {self.drop_flag(column)}", []
        self.fault(kind, message, remedy, file=file, feature=column, episodes=episodes)

    def is_chosen(self, episode: int) -> bool:
        wanted, unwanted = self.config.episodes, self.config.exclude_episodes or ()
        return (wanted is None or episode in wanted) and episode not in unwanted

    def leaves_some(self, episodes: set[int]) -> bool:
        """Whether anything is left to train on without these episodes."""
        return not self.chosen or not episodes >= self.chosen

    def exclude_flag(self, episodes: Iterable[int]) -> str:
        return self.flag("exclude_episodes", sorted({*(self.config.exclude_episodes or ()), *episodes}))

    def remedy(self, fault: Finding, others: Iterable[Finding] = ()) -> str:
        """The fault's remedy, with the flag that leaves out its episodes and those of the other faults."""
        if not fault.remedy:
            return ""
        episodes = {episode for finding in (fault, *others) for episode in finding.episodes}
        if not fault.episodes or not self.leaves_some(episodes):
            # A full stop after a flag would be pasted with it.
            return fault.remedy if re.search(r"='.*'$", fault.remedy) else f"{fault.remedy}."
        which = "the episode" if len(episodes) == 1 else "the faulty episodes"
        return f"{fault.remedy}, or leave {which} out with {self.exclude_flag(episodes)}"

    def report(self) -> None:
        """Log what is new, and refuse the dataset if it has a fault."""
        news, self._reported = self.all[self._reported :], len(self.all)
        if faults := self.faults:
            more = f"\n`paceline check` lists all {len(faults)} faults." if len(faults) > 1 else ""
            raise UserError(f"{faults[0].message} {self.remedy(faults[0], faults)}".rstrip() + more)
        for finding in news:
            level = logging.WARNING if finding.severity == "warning" else logging.INFO
            log.log(level, "%s: %s", self.name, finding.message)


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def name_episodes(episodes: list[int]) -> str:
    return f"episode{'s' * (len(episodes) > 1)} {abridge(episodes)}"
