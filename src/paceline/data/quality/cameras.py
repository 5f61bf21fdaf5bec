"""Flaws in the pictures: a black, frozen or swapped camera. Each frame is seen once, and little is kept of it."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from paceline.data.quality.flaws import Flaw
from paceline.data.quality.joints import Joints
from paceline.data.quality.motion import Take, despiked, spans, spread
from paceline.data.quality.peers import by_task, far_above

_CELLS = 32
_DARK = 20  # of 255, in the brightest cell
_BLANK = 2
_UNCHANGED = 12  # compression alone can move a cell by some levels
_FROZEN_S = 0.5
_UNSEEN_SHARE = 0.05  # of a joint's reach
_THUMBNAILS, _THUMBNAIL_SIZE = 8, (128, 96)


@dataclass(frozen=True, slots=True)
class Footage:
    """What is kept of one episode in one camera."""

    look: np.ndarray
    """uint8: the mean picture, in 8×8 cells."""
    change: np.ndarray
    """float16: how much each frame differs from the one before."""
    dark: list[tuple[int, int]]
    still: list[tuple[int, int]]

    @property
    def never_changes(self) -> bool:
        return any(end - first >= 0.95 * len(self.change) for first, end in self.still)

    def leaps_at(self, frame: int) -> bool:
        """A frozen camera catches up at once, or never. A picture that only changed slowly goes on so."""
        following = self.change[frame + 1 : frame + 5]
        return not len(following) or bool(self.change[frame] > 1.5 * np.median(following))


def watch(frames: Iterable[np.ndarray], length: int, fps: float) -> tuple[Footage, dict[int, bytes]]:
    """Also gives JPEG thumbnails by frame: evenly spaced ones, and the first of the few dark stretches."""
    change, dark = np.zeros(length, np.float16), np.zeros(length, bool)
    total = np.zeros((_CELLS, _CELLS, 3), np.int64)
    wanted, thumbnails, changes = set(spread(range(length), _THUMBNAILS)), {}, [0]
    held = previous = total
    for number, pixels in enumerate(frames):
        stride = max(1, min(pixels.shape[:2]) // _THUMBNAIL_SIZE[1])
        image = Image.fromarray(pixels[::stride, ::stride])
        cells = np.asarray(image.resize((_CELLS, _CELLS), Image.Resampling.BOX)).astype(np.int16)
        dark[number] = cells.max() < _DARK or np.abs(cells - cells[0, 0]).max() < _BLANK
        if not number:
            held = previous = cells
        # Against the first frame of the stretch, so that a slow motion adds up.
        elif np.abs(cells - held).max() > _UNCHANGED:
            held = cells
            changes.append(number)
        change[number], previous = np.abs(cells - previous).mean(), cells
        total += cells
        if number in wanted or (dark[number] and not dark[number - 1] and len(thumbnails) < _THUMBNAILS):
            thumbnails[number] = _jpeg(image)
    look = (total.reshape(8, 4, 8, 4, 3).mean(axis=(1, 3)) / length).astype(np.uint8)
    stretches = itertools.pairwise([*changes, length])
    still = [(a, b) for a, b in stretches if b - a >= max(4, _FROZEN_S * fps) and not dark[a:b].any()]
    return Footage(look, change, spans(dark), still), thumbnails


def _jpeg(image: Image.Image) -> bytes:
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(buffer := io.BytesIO(), "JPEG", quality=60, optimize=True)
    return buffer.getvalue()


def camera_flaws(
    cameras: Mapping[str, Mapping[int, Footage]], takes: Sequence[Take], joints: Joints
) -> list[Flaw]:
    """`cameras` have the footage of each take, by its index."""
    flaws = []
    for camera, footage in cameras.items():
        own = [*_black(camera, footage, takes), *_frozen(camera, footage, takes, joints)]
        flawed = {flaw.episode for flaw in own}
        flaws += [
            *own,
            *_unrelated(camera, footage, [take for take in takes if take.index not in flawed], joints),
        ]
    flawed = {flaw.episode for flaw in flaws if flaw.remedy == "exclude" and flaw.kind != "swapped_camera"}
    for pair in itertools.combinations(cameras, 2):
        flaws += _exchanged(pair, cameras, [take for take in takes if take.index not in flawed])
    return flaws


def _flaw(kind: str, camera: str, take: Take, span: tuple[int, int], what: str) -> Flaw:
    is_most = 2 * (span[1] - span[0]) > len(take)
    return Flaw(
        kind, take.index, *span, f"{camera} {what}.", "exclude" if is_most else "skip_frames", None, camera
    )


def _black(camera: str, footage: Mapping[int, Footage], takes: Sequence[Take]) -> Iterator[Flaw]:
    for take in takes:
        for span in footage[take.index].dark:
            yield _flaw("black_camera", camera, take, span, "is black or blank")


def _frozen(
    camera: str, footage: Mapping[int, Footage], takes: Sequence[Take], joints: Joints
) -> Iterator[Flaw]:
    """The picture stands still while joints move that this camera usually shows. One arm's may not show the other."""
    used = _watched(joints)
    reach = joints.motion.reach[used]
    travels, moved = {}, {}
    for take in takes:
        path = despiked(take.joints)[:, used] / reach
        travels[take] = np.array([np.ptp(path[a:b], axis=0) for a, b in footage[take.index].still])
        moved[take] = np.ptp(path, axis=0) > 0.3

    def limits(group: Sequence[Take]) -> np.ndarray:
        alive = [take for take in group if not footage[take.index].never_changes]
        unseen = [
            [travels[t][:, j].max() if len(travels[t]) else 0 for t in alive if moved[t][j]]
            for j in range(len(reach))
        ]
        usual = np.array([np.quantile(each, 0.5, method="lower") if each else np.inf for each in unseen])
        return np.maximum(_UNSEEN_SHARE, 3 * usual)

    is_dead = all(footage[take.index].never_changes for take in takes)
    overall = np.full(len(reach), 0.3) if is_dead else limits(spread(takes, 200))
    for group in by_task(takes):
        limit = overall if len(group) < 3 or is_dead else limits(spread(group, 200))
        needed = max(1, np.count_nonzero(limit < 1) / 5)
        for take in group:
            for span, travel in zip(footage[take.index].still, travels[take], strict=True):
                if np.count_nonzero(travel > limit) >= needed and footage[take.index].leaps_at(span[1]):
                    yield _flaw(
                        "frozen_camera", camera, take, span, "shows one picture while the robot moves"
                    )


def _unrelated(
    camera: str, footage: Mapping[int, Footage], takes: Sequence[Take], joints: Joints
) -> Iterator[Flaw]:
    """Where the picture usually changes as the robot moves, a video that doesn't is another episode's."""
    used, fits = _watched(joints), {}
    window = np.ones(joints.motion.frames(0.3, 2))
    for take in takes:
        if len(take) > 10 * len(window):
            steps = np.diff(despiked(take.joints)[:, used], axis=0) / joints.motion.reach[used]
            series = np.linalg.norm(steps, axis=1), footage[take.index].change[1:].astype(float)
            # By rank, since a picture changes more with speed, but by no fixed law.
            ranks = [np.convolve(each, window, "valid").argsort().argsort() for each in series]
            fits[take] = float(np.corrcoef(ranks)[0, 1])
    if len(fits) < 3 or np.median(values := np.array([*fits.values()])) < 0.6:
        return
    least = min(0.4, -far_above(-values, 4, 0.35))
    for take, fit in fits.items():
        if fit < least:
            what = "doesn't move when the robot does: the video may be another episode's"
            yield _flaw("swapped_camera", camera, take, (0, len(take)), what)


def _exchanged(
    pair: tuple[str, str], cameras: Mapping[str, Mapping[int, Footage]], takes: Sequence[Take]
) -> Iterator[Flaw]:
    """Each of two cameras looks as the other usually does."""
    if len(takes) < 3:
        return
    looks = np.array(
        [[cameras[camera][take.index].look.ravel() for camera in pair] for take in takes], np.int16
    )
    usual = np.median(looks, axis=0).astype(np.int16)
    straight, crossed = (np.abs(looks - each).mean(axis=(1, 2)) for each in (usual, usual[::-1]))
    if np.abs(usual[0] - usual[1]).mean() <= 1.5 * np.median(straight):
        return  # the two can't be told apart
    for take in itertools.compress(takes, crossed < 0.7 * straight):
        yield _flaw("swapped_camera", pair[0], take, (0, len(take)), f"and {pair[1]} have changed places")


def _watched(joints: Joints) -> np.ndarray:
    """The joints whose motion a camera might show: the state's, if it has any that move."""
    in_state = joints.positions & (np.arange(len(joints.positions)) >= joints.motion.n_actions)
    return in_state if in_state.any() else joints.positions
