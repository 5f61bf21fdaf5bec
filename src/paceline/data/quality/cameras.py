"""Flaws in the pictures: a black, frozen or swapped camera. Each frame is seen once, and little is kept of it."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from paceline.data.quality.flaws import Flaw
from paceline.data.quality.joints import Joints
from paceline.data.quality.motion import Take, despiked, spans, spread
from paceline.data.quality.peers import by_task, far_above

_CELLS = 36
_DARK = 20  # of 255, in the brightest cell
_BLANK = 2
_UNCHANGED = 12  # compression alone can move a cell by some levels
_LEAP = 28
_FROZEN_S = 0.8
_UNSEEN_SHARE = 0.08  # of a joint's reach
_GLIMPSES = 16
_THUMBNAILS, _THUMBNAIL_SIZE = 8, (128, 96)
_SURVEYED = 300
_FOLDS = 5
_RIDGE = 0.01


class Still(NamedTuple):
    """A stretch in which the picture doesn't change."""

    first: int
    end: int
    may_be_frozen: bool
    """It ends with a leap, or never. A picture that only changed slowly goes on so."""


@dataclass(frozen=True, slots=True)
class Footage:
    """What is kept of one episode in one camera: about 7 kB, however long it is."""

    glimpses: np.ndarray
    """uint8 (frames, 12 × 12 × 3), evenly spaced."""
    dark: list[tuple[int, int]]
    still: list[Still]
    never_changes: bool


def watch(frames: Iterable[np.ndarray], length: int, fps: float) -> tuple[Footage, dict[int, bytes]]:
    """Also gives JPEG thumbnails by frame: evenly spaced ones, and the first of a few dark stretches."""
    dark, glimpses = np.zeros(length, bool), []
    thumbnails: dict[int, bytes] = {}
    glimpsed, shown = (set(spread(range(length), most)) for most in (_GLIMPSES, _THUMBNAILS))
    changes, held = {}, None
    for number, pixels in enumerate(frames):
        stride = max(1, min(pixels.shape[:2]) // _THUMBNAIL_SIZE[1])
        image = Image.fromarray(pixels[::stride, ::stride])
        small = image.resize((_CELLS, _CELLS), Image.Resampling.BOX)
        cells = np.asarray(small).astype(np.int16)
        dark[number] = cells.max() < _DARK or np.abs(cells - cells[0, 0]).max() < _BLANK
        # Against the first frame of the stretch, so that a slow motion adds up.
        if (change := 255 if held is None else int(np.abs(cells - held).max())) > _UNCHANGED:
            held, changes[number] = cells, change
        if number in glimpsed:
            glimpses.append(np.asarray(small.reduce(3)).ravel())
        if number in shown or (dark[number] and not dark[number - 1] and len(thumbnails) < _THUMBNAILS):
            thumbnails[number] = _jpeg(image)
    still = [
        Still(first, end, end + 3 > length or max(changes.get(end + late, 0) for late in range(3)) > _LEAP)
        for first, end in itertools.pairwise([*changes, length])
        if end - first >= max(4, _FROZEN_S * fps) and not dark[first:end].any()
    ]
    never_changes = any(each.end - each.first >= 0.95 * length for each in still)
    return Footage(np.array(glimpses), spans(dark), still, never_changes), thumbnails


def _jpeg(image: Image.Image) -> bytes:
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(buffer := io.BytesIO(), "JPEG", quality=60, optimize=True)
    return buffer.getvalue()


def camera_flaws(
    cameras: Mapping[str, Mapping[int, Footage]], takes: Sequence[Take], joints: Joints
) -> list[Flaw]:
    """`cameras` have the footage of each take, by its index."""
    flaws: list[Flaw] = []
    for camera, footage in cameras.items():
        flaws += [*_black(camera, footage, takes), *_frozen(camera, footage, takes, joints)]
    blind = {flaw.episode for flaw in flaws if flaw.remedy == "exclude"}
    for pair in itertools.combinations(cameras, 2):
        flaws += _exchanged(pair, cameras, [take for take in takes if take.index not in blind])
    flawed = {flaw.episode for flaw in flaws}
    for camera, footage in cameras.items():
        flaws += _foreign(camera, footage, [take for take in takes if take.index not in flawed], joints)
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
    used = joints.pose
    reach = joints.motion.reach[used]
    travels, moved = {}, {}
    for take in takes:
        path = despiked(take.joints)[:, used] / reach
        travels[take] = np.array([np.ptp(path[a:b], axis=0) for a, b, _ in footage[take.index].still])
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
    overall = np.full(len(reach), 0.3) if is_dead else limits(spread(takes, _SURVEYED))
    for group in by_task(takes):
        limit = overall if len(group) < 3 or is_dead else limits(spread(group, _SURVEYED))
        needed = max(1, np.count_nonzero(limit < 1) / 5)
        for take in group:
            for still, travel in zip(footage[take.index].still, travels[take], strict=True):
                if np.count_nonzero(travel > limit) >= needed and still.may_be_frozen:
                    yield _flaw(
                        "frozen_camera", camera, take, still[:2], "shows one picture while the robot moves"
                    )


def _exchanged(
    pair: tuple[str, str], cameras: Mapping[str, Mapping[int, Footage]], takes: Sequence[Take]
) -> Iterator[Flaw]:
    """Two cameras differ in the opposite of their usual way. What both see of a scene cancels."""

    def difference(take: Take) -> np.ndarray:
        one, other = (cameras[camera][take.index].glimpses.mean(axis=0) for camera in pair)
        return one - other

    if len(takes) < 3:
        return
    usual = np.median([difference(take) for take in spread(takes, _SURVEYED)], axis=0)
    if np.abs(usual).mean() < 1:
        return  # the two can't be told apart
    likeness = np.array([difference(take) @ usual for take in takes]) / (
        usual @ usual
    )  # 1 as usual, -1 swapped
    if np.mean(np.abs(likeness) < 0.4) > 0.1:
        return  # too many episodes lie in between
    for take in itertools.compress(takes, likeness < -0.5):
        yield _flaw("swapped_camera", pair[0], take, (0, len(take)), f"and {pair[1]} have changed places")


def _foreign(
    camera: str, footage: Mapping[int, Footage], takes: Sequence[Take], joints: Joints
) -> Iterator[Flaw]:
    """Where the other episodes teach how to read the joints off the picture, a video may show another motion.

    The reader is a ridge regression, which never judges an episode that it was fitted to.
    """
    used = joints.pose
    if len(takes) < 2 * _FOLDS or not used.any():
        return

    def examples(group: Sequence[Take]) -> tuple[np.ndarray, np.ndarray]:
        poses = [take.joints[spread(range(len(take)), _GLIMPSES)][:, used] for take in group]
        pictures = np.concatenate([footage[take.index].glimpses for take in group])
        return pictures / 255, np.concatenate(poses) / joints.motion.reach[used]

    errors, guesses = {}, []
    for fold in range(_FOLDS):
        pictures, poses = examples(spread([t for i, t in enumerate(takes) if i % _FOLDS != fold], _SURVEYED))
        picture, pose = pictures.mean(axis=0), poses.mean(axis=0)
        gram = (pictures - picture).T @ (pictures - picture)
        ridge = (_RIDGE * gram.diagonal().mean() + 1e-9) * np.eye(len(gram))
        reader = np.linalg.solve(gram + ridge, (pictures - picture).T @ (poses - pose))
        for take in takes[fold::_FOLDS]:
            seen, recorded = examples([take])
            errors[take] = np.median(np.linalg.norm((seen - picture) @ reader + pose - recorded, axis=1))
            guesses.append(np.median(np.linalg.norm(pose - recorded, axis=1)))
    usual, blind = np.median([*errors.values()]), np.median(guesses)
    if usual > 0.55 * blind:
        return  # this camera tells too little of the joints
    limit = max(0.6 * blind, 2 * usual, far_above(np.array([*errors.values()]), 5, 0))
    for take in takes:
        if errors[take] > limit:
            what = "doesn't show the recorded motion: it is another episode's video, or another view"
            yield _flaw("swapped_camera", camera, take, (0, len(take)), what)
