"""What training and validation ask of a dataset, whatever its format.

A `Dataset` describes the data. Told which frames a policy reads, it gives `Samples`, which load batches and
supply the `Sampler` that orders them. An implementation subclasses these to inherit the defaults.
"""

from collections.abc import Callable, Container, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from paceline.features import Batch, Feature, Stats, Windows
from paceline.robot import Robot

if TYPE_CHECKING:
    from paceline.data.media.planes import Planes

T = TypeVar("T")
EpisodeId = tuple[int, int, str]
"""An episode's dataset by its place in the mixture, its index, and a digest by which it is known if renumbered."""


class Ranks(Protocol):
    """What a dataset that downloads during training needs of the job."""

    def from_main(self, compute: Callable[[], T]) -> T:
        """Rank 0's result, on all ranks."""

    def patient(self) -> AbstractContextManager[None]:
        """Within it the other ranks wait for this one, however long."""

    def stop_signal(self) -> int:
        """The number of a signal that has asked any rank to stop, or 0."""


class Sampler(Protocol):
    def take(self, position: int, count: int) -> np.ndarray:
        """The int64 indices of the samples from this position on, in an endless stream that the seed decides.

        Every rank and thread asks for itself, in any order, and a resume knows nothing but the position.
        """


class CachedFrames(Protocol):
    shape: tuple[int, ...]
    """(slots, H, W, 3)."""

    @property
    def planes(self) -> "Planes | None": ...

    @property
    def is_filled(self) -> bool:
        """Whether reading them all would decode none."""

    def read(self, slots: np.ndarray) -> np.ndarray:
        """uint8 (len(slots), H, W, 3)."""

    def read_planes(self, slots: np.ndarray) -> np.ndarray:
        """uint8 (len(slots), planes.size); or what `read` gives, if any of these frames has other planes."""


class Samples(Protocol):
    """All methods but `prepare` and `close` are thread-safe."""

    def __len__(self) -> int: ...

    def sampler(self, seed: int) -> Sampler: ...

    def gather(
        self, indices: np.ndarray, position: int | None = None, as_slots: Container[str] = ()
    ) -> Batch:
        """A raw batch on the CPU.

        `position` is that of the first in the sampler's stream. Without one, a sample never varies.
        The cameras in `as_slots` give their frames' places in `cached_frames`, and no pixels.
        """

    def unpadded(self, key: str, indices: np.ndarray) -> int:
        """How many entries of these samples' windows of `key` aren't padding."""

    def describe(self) -> str:
        """The banner's words about the cache."""

    def episodes_of(self, indices: np.ndarray) -> np.ndarray:
        """The place of each sample's episode. Where there are none, each sample counts as one."""
        return indices

    def corrections(self) -> list[str]:
        """How these samples differ from those that a run of format 1 was given."""

    def prepare(self) -> None:
        """Open any cache. `gather` gives the same without."""
        return

    def read_ahead(self, seed: int, positions: range, count: int) -> Callable[[], None] | None:
        """From now on this rank gathers `count` samples at each of these positions, once, and nothing else.

        Samples that have to be downloaded begin with that at the first `gather`, which no rank may call
        before all have called this. They return what ends it.
        """
        return None

    def example(self, indices: np.ndarray, position: int, as_slots: Container[str] = ()) -> Batch:
        """Like `gather`, at any time, but pictures that would have to be downloaded are made up."""
        return self.gather(indices, position, as_slots)

    def fill(self, part: int, parts: int) -> Generator[None, None, None]:
        """Decode this part of what the cache has room for, ahead of the batches. Yields where it may stop."""
        yield from ()

    def cached_frames(self) -> Mapping[str, CachedFrames]:
        """The cameras that the cache has room for whole, and that can be kept on the device."""
        return {}

    def planes(self) -> Mapping[str, "Planes"]:
        """The cameras whose colours can be converted later."""
        return {}

    def with_planes(self, keys: Container[str]) -> "Samples":
        """The same samples, in which these cameras give what `CachedFrames.read_planes` does."""
        return self

    def close(self) -> None:
        """Let go of what `prepare` opened."""
        return


class Dataset(Protocol):
    features: dict[str, Feature]
    robot: Robot
    cuts_windows: bool
    """`samples` can give any frames around an anchor. Otherwise each sample comes with its own."""
    is_cacheable: bool
    """A sample never varies and `tasks` is complete, so what is computed from them can be kept."""
    held_out: "Dataset | None" = None
    held_out_episodes: Sequence[EpisodeId] = ()
    split_has_moved: bool = False
    """The run holds out other episodes than its settings would choose today."""
    stream: Mapping[str, Any] = {}
    """What a streamed run has settled on, for its resume. It is complete once `samples` has been called."""

    @property
    def tasks(self) -> list[str]: ...

    @property
    def known_names(self) -> set[str]:
        """Every name that a feature had along the way."""

    @property
    def fingerprint(self) -> str:
        """Identifies the content, wherever it lies."""

    def samples(self, windows: Windows) -> Samples:
        """Refuses any fault in what these windows read."""

    def names(self, key: str) -> list[str]:
        """The names of a vector's joints."""

    def stats_of(self, keys: Iterable[str]) -> Stats:
        """The statistics that these features are normalized with."""

    def describe(self) -> str:
        """The banner's words about the data."""

    def episode_digests(self) -> list[str] | None:
        """By which a checkpoint knows what it was trained on, in any dataset. None if there are no episodes."""
        return None

    def frames_identity(self, key: str) -> str:
        """Changes whenever a camera's pixels might. Asked only if `is_cacheable`."""
        return self.fingerprint


@dataclass(frozen=True)
class Inherited:
    """What the data must agree with: the checkpoint that is fine-tuned, or the run's own last one."""

    robot: Robot = field(default_factory=Robot)
    is_own: bool = False
    sets_features: bool = True
    """Whether what the flags leave open is joined, renamed and resized as it was for the robot."""
    held_out: Sequence[EpisodeId] = ()
    may_resize: bool = False
    """The user has said that a vector may have another size, and so other joints."""
    stream: Mapping[str, Any] = field(default_factory=dict)

    def robot_for(self, source: int, sources: int) -> Robot | None:
        if not self.sets_features:
            return None
        return self.robot.of_source(source, sources) if self.is_own else self.robot
