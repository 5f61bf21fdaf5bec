"""One dataset's flaws, its episodes from worst to best, and the flags that train around the flaws."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config.dataset import DatasetConfig, MixedSourceConfig
from paceline.data.findings import Findings
from paceline.data.quality import peers
from paceline.data.quality.cameras import Footage, camera_flaws
from paceline.data.quality.flaws import KINDS, Flaw
from paceline.data.quality.frame_values import write_weights
from paceline.data.quality.joints import Joints
from paceline.data.quality.motion import Motion, Take

OUTLIER_WEIGHT = 0.25
"""An unusual episode may be a rare and valuable one, so it is drawn less often, and not left out."""
_COMPRESSION_NOISE = 32  # of 255
_MOST_LISTED_STRETCHES = 100
"""More would be hard to paste, and Linux refuses an argument of over 128 kB."""


class Film:
    """What the one pass over the video keeps. Thumbnails wait on disk, since few will be shown."""

    def __init__(self) -> None:
        self.footage: dict[str, dict[int, Footage]] = defaultdict(dict)
        self._places: dict[tuple[str, int], np.ndarray] = {}
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (it goes with this object)

    def __del__(self) -> None:
        self._spool.close()

    def add(self, camera: str, episode: int, footage: Footage, thumbnails: Mapping[int, bytes]) -> None:
        self.footage[camera][episode] = footage
        places = [(frame, self._spool.tell(), self._spool.write(jpeg)) for frame, jpeg in thumbnails.items()]
        self._places[camera, episode] = np.array(places)

    def thumbnails(self, camera: str, episode: int) -> Iterator[tuple[int, bytes]]:
        self._spool.flush()
        for frame, offset, size in self._places[camera, episode].tolist():
            yield frame, os.pread(self._spool.fileno(), size, offset)


class Review:
    def __init__(
        self, findings: Findings, takes: Sequence[Take], names: Sequence[str], fps: float, film: Film
    ) -> None:
        """`takes` are the episodes without faults. `names` are those of `Take.joints`."""
        self.findings, self.fps, self.film = findings, fps, film
        self.joints = joints = Joints(Motion(takes, fps), names)
        active = {take: joints.motion.active(take) for take in takes}
        flaws = [*joints.flaws(takes, [*active.values()]), *camera_flaws(film.footage, takes, joints)]
        oddness: dict[int, float] = {}
        for group in peers.by_task([take for take, (_, end) in active.items() if end]):
            copies = [*peers.duplicates(group, joints, self._look_alike)]
            repeated = {flaw.episode for flaw in copies}
            originals = {take: active[take] for take in group if take.index not in repeated}
            flaws += [
                *copies,
                *peers.odd_lengths(originals, fps),
                *peers.odd_paths(originals, joints, oddness),
            ]

        self.by_episode: dict[int | None, list[Flaw]] = defaultdict(list)
        for flaw in sorted(self._affordable(flaws, len(takes)), key=lambda flaw: flaw.first):
            self.by_episode[flaw.episode].append(flaw)
        self.ranked = sorted(takes, key=lambda take: (-self.harm(take), -oddness.get(take.index, 0)))
        """The worst first. Among those without flaws, the most unusual."""

    @property
    def flaws(self) -> list[Flaw]:
        """In order of rank."""
        episodes = (None, *(take.index for take in self.ranked))
        return [flaw for episode in episodes for flaw in self.by_episode.get(episode, ())]

    def harm(self, take: Take) -> float:
        """Half of a kind's harm is for being there at all, and half for how long it lasts."""
        frames: dict[str, int] = defaultdict(int)
        for flaw in self.by_episode.get(take.index, ()):
            frames[flaw.kind] += flaw.end - flaw.first
        return sum(KINDS[kind].harm * (1 + min(1, count / len(take))) / 2 for kind, count in frames.items())

    def described(self, flaw: Flaw) -> dict[str, Any]:
        """As `paceline check --json` prints it."""
        return {
            "dataset": self.findings.name,
            "episode": flaw.episode,
            "kind": flaw.kind,
            "from_s": round(flaw.first / self.fps, 3),
            "to_s": round(flaw.end / self.fps, 3),
            "frames": [flaw.first, flaw.end],
            "message": flaw.message,
            "remedy": flaw.remedy,
        }

    def settings(self, page: Path | None) -> dict[str, Any]:
        """The fields of the dataset's config that act on its flaws and faults. Each includes what it held before.

        Frame weights that can't be listed are written beside the `page`.
        """
        findings, config, flaws = self.findings, self.findings.config, self.flaws
        excluded = {flaw.episode for flaw in flaws if flaw.remedy == "exclude" and flaw.episode is not None}
        remedies = defaultdict(list)
        for flaw in flaws:
            if flaw.episode not in excluded:
                remedies[flaw.remedy].append(flaw)
        excluded |= {episode for fault in findings.faults for episode in fault.episodes}
        settings: dict[str, Any] = {}
        if excluded:
            settings["exclude_episodes"] = sorted({*excluded, *(config.exclude_episodes or ())})
        if remedies["trim"]:
            settings["trim_idle"] = True
        if lowered := sorted({flaw.episode or 0 for flaw in remedies["lower_weight"]}):
            settings["episode_weights"] = dict.fromkeys(lowered, OUTLIER_WEIGHT) | config.episode_weights
        if skipped := {(flaw.episode, flaw.first, flaw.end, 0) for flaw in remedies["skip_frames"]}:
            given = config.frame_weights
            file, listed = (given, []) if isinstance(given, str) else (None, [*map(tuple, given or ())])
            settings["frame_weights"] = stretches = sorted([*skipped.difference(listed), *listed])
            if page and (file or len(stretches) > _MOST_LISTED_STRETCHES):
                settings["frame_weights"] = str(write_weights(page, stretches, file))
        return settings

    def _affordable(self, flaws: list[Flaw], n_episodes: int) -> list[Flaw]:
        """A remedy mustn't cost most of the data: a dead camera goes instead, and other such flaws are only told."""
        costs = defaultdict(set)
        for flaw in flaws:
            if flaw.remedy == "exclude" and flaw.kind != "duplicate":
                costs[flaw.camera or flaw.kind].add(flaw.episode)
        dear = {cause for cause, episodes in costs.items() if 2 * len(episodes) > n_episodes}
        dead = dear & self.film.footage.keys() if self.film.footage.keys() - dear else set()
        flaws = [replace(flaw, remedy="drop_camera") if flaw.camera in dead else flaw for flaw in flaws]
        if len({flaw.episode for flaw in flaws if flaw.remedy == "exclude"}) == n_episodes:
            dear = {*costs}
        return [
            replace(flaw, remedy="none")
            if flaw.remedy == "exclude" and (flaw.camera or flaw.kind) in dear
            else flaw
            for flaw in flaws
        ]

    def _look_alike(self, one: Take, other: Take) -> bool:
        """A script may make the same motion in another scene."""
        looks = (
            (each[one.index].glimpses, each[other.index].glimpses) for each in self.film.footage.values()
        )
        return all(np.abs(first.astype(int) - second).max() <= _COMPRESSION_NOISE for first, second in looks)


def train_flags(config: DatasetConfig, reviews: Sequence[Review], page: Path | None = None) -> list[str]:
    """Ready to paste. Each takes the place of the same flag in the command that was checked."""
    whole, settings = Findings(config), {id(each.findings.config): each.settings(page) for each in reviews}
    flags = [whole.flag(name, value) for name, value in settings.pop(id(config), {}).items()]
    if any(settings.values()):
        defaults = vars(MixedSourceConfig())
        sources = [
            {name: value for name, value in vars(each).items() if value != defaults[name]}
            | settings.get(id(each), {})
            for each in config.sources
        ]
        flags.append(whole.flag("sources", sources))
    dead = {
        flaw.camera for each in reviews for flaw in each.flaws if flaw.remedy == "drop_camera" and flaw.camera
    }
    return [*flags, whole.drop_flag(*sorted(dead))] if dead else flags
