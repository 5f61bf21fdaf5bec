"""Does `paceline check` find flaws that are planted in real data, and leave the rest alone?

    python -m benchmarks.quality [--rounds=2] [--seed=1000] [DATASET …]

Each round spoils copies of the real datasets, writes them to disk with lossy video, and checks them. A flaw counts as
found if its episode gets advice of its kind, and that advice covers the planted time. Any advice on an episode that
was left alone is a false alarm. The thresholds were tuned on seeds below 1000. Exits 1 if an aim is missed.
"""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import DATA
from paceline.config.dataset import DatasetConfig
from paceline.data.lerobot.cameras.camera import Camera
from paceline.data.lerobot.check import check_dataset
from paceline.data.lerobot.source import open_source
from paceline.data.lerobot.table import load_table
from paceline.data.lerobot.writer import DatasetWriter, Encoding
from paceline.eval.results import success_interval
from paceline.features import ACTION, STATE, TASK

LEAST_RECALL, MOST_FALSE_ALARMS = 0.9, 0.05
TOP, CLOSE = "observation.images.top", "observation.images.close"
# The camera, and the joints of the state that the task moves. The action's have the same places.
DATASETS = {
    "pusht": ("observation.image", [0, 1]),
    "g1_v30": ("observation.images.cam_high", [7, 8, 9, 10, 11, 12, 13]),
    "gr1_v20": ("observation.images.ego_view", [22, 23, 24, 25, 26, 27, 28]),
}
LOSSY = Encoding(options={"g": "2", "crf": "28", "preset": "ultrafast", "threads": "1"})

Episode = dict[str, Any]
Span = tuple[int, int]


class Planter:
    """Each method spoils a copy of an episode, and gives the frames concerned; None if that episode can't have it."""

    def __init__(self, episodes: list[Episode], fps: float, joints: list[int], seed: list[int]) -> None:
        self.episodes, self.fps, self.joints = episodes, fps, joints
        self.random = np.random.default_rng(seed)
        self.ranges = np.median([np.ptp(episode[STATE], axis=0) for episode in episodes], axis=0)
        self.donors: list[int] = []

    def idle_start(self, episode: Episode) -> Span:
        frames = self._frames(1.5, 4)
        _replay(episode, np.arange(-frames, _length(episode)).clip(0))
        self._tremble(episode, slice(frames))
        return 0, frames

    def idle_end(self, episode: Episode) -> Span:
        frames, length = self._frames(1.5, 4), _length(episode)
        _replay(episode, np.arange(length + frames).clip(0, length - 1))
        self._tremble(episode, slice(length, None))
        return length, length + frames

    def frozen_camera(self, episode: Episode) -> Span:
        first, end = self._stretch(episode, 1, 4)
        camera = self.random.choice([TOP, CLOSE])
        episode[camera][first:end] = episode[camera][first]
        return first, end

    def black_camera(self, episode: Episode) -> Span:
        first, end = self._stretch(episode, 0.2, 3)
        frames = episode[self.random.choice([TOP, CLOSE])][first:end]
        frames[:] = self.random.integers(0, self.random.integers(1, 16), frames.shape)
        return first, end

    def swapped_camera(self, episode: Episode) -> Span:
        episode[TOP], episode[CLOSE] = episode[CLOSE], episode[TOP]
        return 0, _length(episode)

    def foreign_video(self, episode: Episode) -> Span:
        other = self._donor()
        frames = np.linspace(0, _length(other) - 1, _length(episode)).round().astype(int)
        episode |= {camera: other[camera][frames] for camera in (TOP, CLOSE)}
        return 0, _length(episode)

    def jump(self, episode: Episode) -> Span:
        """A glitch of one frame, or an offset that stays."""
        values, joint = episode[self.random.choice([ACTION, STATE])], self.random.choice(self.joints)
        frame = int(self.random.integers(2, _length(episode) - 2))
        size = self.random.choice([-1, 1]) * self.random.uniform(0.3, 1.5) * self.ranges[joint]
        values[frame : self.random.choice([frame + 1, len(values)]), joint] += size
        return frame, frame + 1

    def saturation(self, episode: Episode) -> Span | None:
        """A peak inside the episode is cut off, in the state alone or in the action too."""
        for _ in range(20):
            joint, sign = self.random.choice(self.joints), self.random.choice([-1, 1])
            values = sign * episode[STATE][:, joint]
            level = np.sort(values)[-min(self._frames(1, 2.5), len(values))]
            cut = np.flatnonzero(values >= level)
            is_one_peak = (
                cut[-1] - cut[0] < len(cut) and self.fps / 2 < cut[0] < cut[-1] < len(values) - self.fps / 2
            )
            if is_one_peak and values.max() - level > 0.05 * self.ranges[joint]:
                for key in (STATE, ACTION)[: self.random.integers(1, 3)]:
                    episode[key][:, joint] = sign * np.minimum(sign * episode[key][:, joint], level)
                return int(cut[0]), int(cut[-1]) + 1
        return None

    def lag(self, episode: Episode) -> Span:
        frames, length = self.random.choice([-1, 1]) * self._frames(0.3, 0.8), _length(episode)
        episode[ACTION] = episode[ACTION][(np.arange(length) + frames).clip(0, length - 1)]
        return 0, length

    def duplicate(self, episode: Episode) -> Span:
        """Another episode again: exact, rounded to half precision, or with its ends cut off."""
        episode |= _copy(self._donor())
        how, length = self.random.integers(3), _length(episode)
        if how == 1:
            episode |= {key: episode[key].astype(np.float16).astype(np.float32) for key in (ACTION, STATE)}
        elif how == 2:
            _replay(episode, np.arange(self.random.integers(1, length // 8), length - length // 10))
        return 0, _length(episode)

    def odd_length(self, episode: Episode) -> Span:
        """It is broken off early, or the robot goes back and forth over its path."""
        usual, length = np.median([_length(each) for each in self.episodes]), _length(episode)
        share = self.random.uniform(*[(0.15, 0.3), (3, 5)][self.random.integers(2)])
        frames = np.arange(round(usual * share)) % (2 * length - 2)
        _replay(episode, np.minimum(frames, 2 * length - 2 - frames))
        return 0, _length(episode)

    def odd_path(self, episode: Episode) -> Span:
        """A detour in the middle half, or an operator who weaves about throughout."""
        length = _length(episode)
        time, shape = np.linspace(0, 1, length)[:, None], (len(self.joints),)
        if self.random.integers(2):
            signs = self.random.choice([-1, 1], shape) * self.random.uniform(1, 2, shape)
            extra = signs * np.sin(np.pi * (2 * time - 0.5).clip(0, 1)) ** 2
        else:
            turns = self.random.uniform(0.4, 0.8, shape) * length / self.fps
            extra = self.random.uniform(0.25, 0.5, shape) * np.sin(2 * np.pi * turns * time)
        for key in (ACTION, STATE):
            episode[key][:, self.joints] += extra * self.ranges[self.joints]
        return 0, length

    def _frames(self, least_s: float, most_s: float) -> int:
        return round(self.random.uniform(least_s, most_s) * self.fps)

    def _stretch(self, episode: Episode, least_s: float, most_s: float) -> Span:
        """One time in four, the whole episode."""
        length = _length(episode)
        frames = length if self.random.integers(4) == 0 else min(self._frames(least_s, most_s), length)
        first = int(self.random.integers(length - frames + 1))
        return first, first + frames

    def _tremble(self, episode: Episode, rows: slice) -> None:
        """A robot at rest still has its sensors' noise."""
        for key in (ACTION, STATE):
            episode[key][rows] += self.random.normal(0, 0.002, episode[key][rows].shape) * self.ranges

    def _donor(self) -> Episode:
        return self.episodes[self.donors.pop()]


# The planting, the kind of advice that it should get, and whether it takes video.
PLANTINGS: dict[str, tuple[str, bool]] = {
    "idle_start": ("idle_start", False),
    "idle_end": ("idle_end", False),
    "frozen_camera": ("frozen_camera", True),
    "black_camera": ("black_camera", True),
    "swapped_camera": ("swapped_camera", True),
    "foreign_video": ("swapped_camera", True),
    "jump": ("jump", False),
    "saturation": ("saturation", False),
    "lag": ("lag", False),
    "duplicate": ("duplicate", False),
    "odd_length": ("odd_length", False),
    "odd_path": ("odd_path", False),
}


def _length(episode: Episode) -> int:
    return len(episode[ACTION])


def _copy(episode: Episode) -> Episode:
    return {key: value if key == TASK else value.copy() for key, value in episode.items()}


def _replay(episode: Episode, frames: np.ndarray) -> None:
    episode |= {key: value[frames] for key, value in episode.items() if key != TASK}


def load(name: str) -> tuple[list[Episode], float, dict[str, list[str]]]:
    """The datasets have one camera each, so a second is cut from the middle of the first. Both are small."""
    config, key = DatasetConfig(root=str(DATA / name)), DATASETS[name][0]
    source = open_source(config, config, {})
    source.fetch()
    table = load_table([source])
    height, width = size = source.specs[key].feature.shape[1:]
    camera, episodes = Camera(key, size, table.episodes, 1e-4), []
    boxes = {TOP: None, CLOSE: (width // 8, height // 8, width - width // 8, height - height // 8)}
    for clip in camera.clips:
        views = defaultdict(list)
        for _, pixels in camera.decode(clip, enumerate(range(len(clip.frames)))):
            for view, box in boxes.items():
                views[view].append(
                    np.asarray(Image.fromarray(pixels).resize((64, 64), Image.Resampling.BOX, box))
                )
        rows = {key: np.array(table.vectors[key][clip.episode.rows]) for key in (ACTION, STATE)}
        # GR1's five tasks differ only in the object that is moved, and outliers need peers.
        episodes.append(rows | {view: np.stack(frames) for view, frames in views.items()} | {TASK: name})
    return episodes, source.info.fps, {key: source.specs[key].joints for key in (ACTION, STATE)}


def spoiled_copies(
    episodes: list[Episode], planter: Planter, has_video: bool
) -> Iterator[tuple[list[Episode], dict[int, tuple[str, Span]], dict[int, int]]]:
    """Each has flaws in a quarter of its episodes. With it: what was planted where, and whom each duplicate repeats."""
    waiting = [name for name, (_, takes_video) in PLANTINGS.items() if takes_video == has_video]
    quarter = len(episodes) // 4
    waiting *= max(1, quarter // len(waiting))
    while waiting:
        copy = [{k: v for k, v in each.items() if has_video or k not in (TOP, CLOSE)} for each in episodes]
        order = planter.random.permutation(len(copy)).tolist()
        planter.episodes, planter.donors, planted, twins = list(copy), order[quarter:], {}, {}
        for index, name in zip(order[:quarter], waiting, strict=False):
            plant: Callable[[Episode], Span | None] = getattr(planter, name)
            donor = planter.donors[-1]
            if (span := plant(spoiled := _copy(copy[index]))) is not None:
                copy[index], planted[index] = spoiled, (name, span)
                twins |= {index: donor} if name == "duplicate" else {}
        yield copy, planted, twins
        waiting = waiting[quarter:]


def advice_on(episodes: list[Episode], fps: float, names: dict[str, list[str]]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        root = DatasetWriter(Path(folder, "data"), round(fps), names, LOSSY).write(episodes)
        return check_dataset(DatasetConfig(root=str(root)), quality=True).as_json()["advice"]


def is_found(advice: list[dict[str, Any]], episodes: set[int], kind: str, span: Span) -> bool:
    """Advice must cover half of the planted frames; for a path, which has no sharp ends, any."""
    own = [each["frames"] for each in advice if each["episode"] in episodes and each["kind"] == kind]
    covered = sum(max(0, min(end, span[1]) - max(first, span[0])) for first, end in own)
    return covered > 0 if kind == "odd_path" else 2 * covered >= span[1] - span[0]


def share(hits: int, total: int) -> str:
    return "{}/{} = {:.1f}% ({:.0f}–{:.0f})".format(
        hits, total, 100 * hits / total, *success_interval(hits, total)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("datasets", nargs="*", default=list(DATASETS), help=", ".join(DATASETS))
    parser.add_argument(
        "--rounds", type=int, default=2, help="with video; those without are five times as many"
    )
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    found: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    alarms: dict[str, list[set[str]]] = defaultdict(list)
    for name in arguments.datasets:
        episodes, fps, names = load(name)
        for number in range(6 * arguments.rounds):
            planter = Planter(episodes, fps, DATASETS[name][1], [arguments.seed, number])
            for copy, planted, twins in spoiled_copies(episodes, planter, has_video=number % 6 == 0):
                advice = advice_on(copy, fps, names)
                for index, (planting, span) in planted.items():
                    either = {index, twins.get(index, index)}
                    found[planting][name].append(is_found(advice, either, PLANTINGS[planting][0], span))
                if number % 6 == 0:  # with video, so that every kind of advice has its chance to be wrong
                    for index in set(range(len(copy))) - {*planted}:
                        alarms[name].append({each["kind"] for each in advice if each["episode"] == index})

    print(f"| Planted | Found (95% interval) | {' | '.join(arguments.datasets)} |")
    recalls = []
    for planting in PLANTINGS:
        every = [hit for hits in found[planting].values() for hit in hits]
        each = [f"{sum(found[planting][name])}/{len(found[planting][name])}" for name in arguments.datasets]
        print(f"| {planting} | {share(sum(every), len(every))} | {' | '.join(each)} |")
        recalls.append(np.mean(every))
    clean = [kinds for each in alarms.values() for kinds in each]
    each = [f"{sum(map(bool, alarms[name]))}/{len(alarms[name])}" for name in arguments.datasets]
    print(f"| false alarms | {share(sum(map(bool, clean)), len(clean))} | {' | '.join(each)} |")
    print("False alarms by kind:", dict(Counter(kind for kinds in clean for kind in kinds)))
    sys.exit(0 if min(recalls) >= LEAST_RECALL and np.mean([*map(bool, clean)]) < MOST_FALSE_ALARMS else 1)


if __name__ == "__main__":
    main()
