"""What a checkpoint knows of its robot: how the recorded columns became the policy's features."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias


@dataclass(frozen=True)
class Origin:
    """One feature, as it was recorded."""

    columns: dict[str, tuple[int, ...] | None]
    """What is laid end to end, with each shape where that is known. A camera's is (C, H, W)."""
    joints: tuple[str, ...] = ()
    """The recorded names, in the policy's order."""
    order: tuple[int, ...] | None = None
    """For each of the policy's joints, its place among the recorded ones. None if those are the same."""

    @property
    def places(self) -> list[int] | None:
        """The inverse of `order`."""
        return None if self.order is None else sorted(range(len(self.order)), key=self.order.__getitem__)


Recording: TypeAlias = dict[str, Origin]
"""One dataset's form of each feature, by the policy's name for it."""


@dataclass(frozen=True)
class Robot:
    """The defaults say nothing, as a checkpoint of LeRobot's does."""

    fps: float | None = None
    image_size: tuple[int, int] | None = None
    """What every camera was resized to."""
    joints: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The policy's own names, in its order, for the vectors that have names."""
    recordings: tuple[Recording, ...] = ()
    """One for each dataset of the run."""
    rename_map: dict[str, str] = field(default_factory=dict)
    """The run's, which may also name a simulator's observations."""
    tasks: tuple[str, ...] = ()
    """The instructions in the data, or the first thousand."""

    def only(self, source: int) -> "Robot":
        return replace(self, recordings=self.recordings[source : source + 1])

    def of_source(self, source: int, sources: int) -> "Robot":
        """Of a run's own robot, what it knows of one of its datasets; all, if their number has changed."""
        return self.only(source) if len(self.recordings) == sources else self

    @property
    def made(self) -> list[str]:
        """The policy's names for all that was recorded or renamed."""
        return [
            *dict.fromkeys([*(key for each in self.recordings for key in each), *self.rename_map.values()])
        ]

    def renames_beside(self, names: Collection[str], typed: Mapping[str, str]) -> dict[str, str]:
        """The map of a fine-tune on data with these `names`: its own, and those of ours that are a simulator's.

        A column of the earlier data must not displace the new data's, on a robot that has both.
        """
        recorded = {name for each in self.recordings for origin in each.values() for name in origin.columns}
        taken = {new for old, new in typed.items() if old in names and not self.origins(new)}
        kept = {old: new for old, new in self.rename_map.items() if old not in {*names, *recorded}}
        return {old: new for old, new in kept.items() if new not in taken} | dict(typed)

    def origins(self, key: str) -> list[Origin]:
        return [recording[key] for recording in self.recordings if key in recording]

    def readings(
        self, offered: Collection[str], keys: Collection[str], typed: Mapping[str, str] | None = None
    ) -> list[Recording]:
        """How to make those of `keys` that can be made from the `offered` names, by each recording that fits best.

        `typed` are renames that the user has just given, which come before all that is saved.
        """
        recordings = self.recordings or ({},)
        fits = [sum({*each[key].columns} <= {*offered} for key in keys if key in each) for each in recordings]
        best = [each for each, fit in zip(recordings, fits, strict=True) if fit == max(fits)]
        return [self._reading(each, offered, keys, typed or {}) for each in best]

    def _reading(
        self, recording: Recording, offered: Collection[str], keys: Collection[str], typed: Mapping[str, str]
    ) -> Recording:
        recorded = {name for origin in recording.values() for name in origin.columns}
        saved = {old: new for old, new in self.rename_map.items() if old not in recorded}
        renames = {old: new for old, new in (saved | dict(typed)).items() if old in offered}
        sources = {new: old for old, new in renames.items()}
        free = {*offered} - renames.keys()
        reading = {}
        for key in keys:
            origin = recording.get(key, Origin({}))
            if key in sources:
                reading[key] = replace(origin, columns={sources[key]: None})
            elif origin.columns and {*origin.columns} <= free:
                reading[key] = origin
            elif key in free and (key in origin.columns or key not in recorded):
                # Under the policy's own name: never renamed, or joined and renamed by the caller.
                reading[key] = replace(origin, columns={key: None})
        return reading
