"""Flaws in the joints' values: idleness, jumps, saturation and lag."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paceline.data.quality.flaws import Flaw
from paceline.data.quality.motion import Motion, Take, despiked, spans
from paceline.formatting import counted

_GRIPPER = re.compile("grip|finger|jaw|claw|thumb|pinky|hand.?(index|middle|ring)", re.IGNORECASE)
_IDLE_S = 1.0
_JUMP_SHARE = 0.15  # of a joint's reach
_FLICK_SHARE = 0.5
_JUMP_OVER_ROUGHNESS = 5
_JUMP_OVER_SPEED = 3
_SATURATED_S = 0.7
_FLAT_SHARE = 0.002
_MOST_LAG_S = 1.5
_ODD_LAG_S = 0.15
_LONG_LAG_S = 0.5


class Follower(NamedTuple):
    """The joint of the state that does what a joint of the action says."""

    joint: int
    integrates: bool
    """The action is its velocity or delta, and not its position."""


class Joints:
    """What kind of joint each of `Take.joints` is, since a gripper may do what an elbow may not."""

    def __init__(self, motion: Motion, names: Sequence[str]) -> None:
        self.motion, self.names = motion, names
        takes = [(take, motion.active(take)) for take in motion.surveyed]
        paths = [take.joints[first:end] for take, (first, end) in takes if end - first >= 4]
        paths = paths or [np.zeros((4, len(names)))]
        self.followers = _followers(paths, motion) if motion.has_state else {}
        is_command = np.arange(len(names)) < motion.n_actions
        self.deltas = is_command & motion.centred
        for joint, follower in self.followers.items():
            self.deltas[joint] = follower.integrates
        self.switches = np.array([bool(_GRIPPER.search(name)) for name in names]) | _switches(paths, motion)
        for joint, follower in self.followers.items():
            self.switches[follower.joint] |= self.switches[joint] and not follower.integrates
        self.positions = ~(self.deltas | self.switches | motion.jitters) & (motion.reach > motion.scale / 2)
        """Those that do the work, and can be expected to move smoothly."""
        moving = ~self.deltas & (motion.reach > motion.scale / 2)
        choices = self.positions & ~is_command, moving & ~is_command, self.positions
        self.pose = next((each for each in choices if each.any()), self.positions)
        """Those that best say where the robot is."""
        self._roughness = np.median([_roughness(path) for path in paths], axis=0)
        self._holds = np.median([_longest_holds(path, motion) for path in paths], axis=0)

    def flaws(self, takes: Sequence[Take], active: Sequence[tuple[int, int]]) -> Iterator[Flaw]:
        saturations = []
        for take, span in zip(takes, active, strict=True):
            yield from self._idleness(take, *span)
            yield from self._jumps(take)
            saturations += [(take, *found) for found in self._saturations(take, *span)]
        yield from _uncommon(saturations, takes)
        yield from self._lags(takes)

    def _idleness(self, take: Take, first: int, end: int) -> Iterator[Flaw]:
        least, length = self.motion.frames(_IDLE_S, 3), len(take)
        if not end:
            yield Flaw("idle_start", take.index, 0, length, "The robot never moves.", "exclude")
            return
        if first >= least:
            yield Flaw("idle_start", take.index, 0, first, "The robot waits before it sets off.", "trim")
        if length - end >= least:
            yield Flaw("idle_end", take.index, end, length, "The robot has come to rest.", "trim")

    def _jumps(self, take: Take) -> Iterator[Flaw]:
        if len(take) < 5:
            return
        joints = take.joints
        _, spikes, steps = _jerks(joints)
        reach = np.maximum(self.motion.scale, np.ptp(despiked(joints), axis=0))
        least = np.maximum(_JUMP_SHARE * reach, _JUMP_OVER_ROUGHNESS * self._roughness)
        # A gripper or a delta may leap, but not far out of its range and straight back.
        is_wild = spikes > np.maximum(3 * reach, 20 * self.motion.floor)
        spikes[-1] /= 3  # it may be a motion that the recording's end cuts short
        self._forgive_flicks(joints, steps, reach)
        sizes = np.maximum(spikes, steps)
        found = (sizes > least) & (is_wild & (self.motion.reach > 0) | ~(self.deltas | self.switches))
        for first, end in spans(found.any(axis=1)):
            shares = np.where(found[first:end], sizes[first:end] / reach, 0).max(axis=0)
            joint, others = int(shares.argmax()), int(np.count_nonzero(shares)) - 1
            more = f", along with {counted(others, 'other joint')}" if others else ""
            message = f"{self.names[joint]} jumps by {sizes[first:end, joint].max():.3g} in one frame{more}."
            # A bad action is in the chunks of many earlier frames too.
            in_action = shares[: self.motion.n_actions].any()
            remedy = "exclude" if in_action else "skip_frames"
            yield Flaw("jump", take.index, first, min(end + 1, len(take)), message, remedy, joint)  # type: ignore[arg-type]

    def _forgive_flicks(self, joints: np.ndarray, steps: np.ndarray, reach: np.ndarray) -> None:
        """An operator's quick command, which the robot then carries out, is no jump unless it is vast."""
        horizon = self.motion.frames(3)
        for frame, joint in np.argwhere(
            (steps > _JUMP_SHARE * reach) & (steps < _FLICK_SHARE * reach)
        ).tolist():
            if (follower := self.followers.get(joint)) is not None:
                gaps = joints[:, joint] - joints[:, follower.joint]
                change = gaps[frame : frame + horizon] - np.median(gaps[:frame])
                if np.quantile(np.abs(change), 0.3) < steps[frame, joint] / 2:
                    steps[frame, joint] = 0

    def _saturations(self, take: Take, first: int, end: int) -> Iterator[tuple[Flaw, bool]]:
        """A joint runs into its extreme and stays, while the robot moves on. With it, whether it is pushed."""
        motion, joints = self.motion, despiked(take.joints)
        least = np.maximum(motion.frames(_SATURATED_S, 4), 2 * self._holds)
        commands = {each.joint: joint for joint, each in self.followers.items() if not each.integrates}
        taken = np.zeros(len(take), bool)
        for side, sign, extreme in (("lowest", -1, joints.min(axis=0)), ("highest", 1, joints.max(axis=0))):
            gaps = np.abs(joints - extreme) / motion.scale
            flat = gaps <= _FLAT_SHARE
            for joint in np.flatnonzero(self.positions & (flat.sum(axis=0) >= least)).tolist():
                for start, stop in spans(flat[:, joint]):
                    if stop - start < least[joint] or start <= first + 1 or stop >= end - 1:
                        continue  # at either end it is a joint that hasn't yet moved, or is done
                    moves = np.ptp(joints[start:stop], axis=0) > motion.tolerance
                    command = commands.get(joint, joint)
                    beyond = (sign * (joints[start:stop, command] - extreme[joint])).max()
                    is_pushed = bool(moves[command] and beyond > motion.tolerance[joint])
                    sides = gaps[stop - 1 :, joint], gaps[start::-1, joint]
                    is_cut = (any if is_pushed else all)(
                        _leaves_abruptly(each, stop - start) for each in sides
                    )
                    if moves.any() and is_cut and not taken[start:stop].any():
                        taken[start:stop] = True
                        why = "the action asks for more" if is_pushed else "the robot moves on"
                        message = (
                            f"{self.names[joint]} is stuck at its {side}, {extreme[joint]:.4g}, while {why}."
                        )
                        yield (
                            Flaw("saturation", take.index, start, stop, message, "skip_frames", joint),
                            is_pushed,
                        )

    def _lags(self, takes: Sequence[Take]) -> Iterator[Flaw]:
        motion = self.motion
        most = motion.frames(_MOST_LAG_S, 3)
        fits = {take: fit for take in takes if (fit := self._fit(take, most)) is not None and fit.max() > 0.5}
        if not fits:
            return
        usual = int(np.quantile([fit.argmax() for fit in fits.values()], 0.5, method="lower"))
        shown = max(self.followers, key=lambda joint: self.positions[self.followers[joint].joint])

        def told(place: int) -> str:
            frames = place - most
            return f"{abs(frames) / motion.fps:.2f} s {'ahead of' if frames < 0 else 'behind'}"

        if not -motion.frames(0.05) < usual - most <= motion.frames(_LONG_LAG_S, 4):
            message = f"In most episodes the state is {told(usual)} the action. Check the recorder's clocks."
            yield Flaw("lag", None, 0, 0, message, "none")
        for take, fit in fits.items():
            best = int(fit.argmax())
            is_clear = 1 - fit[usual] > 1.3 * (1 - fit[best])
            if len(fits) > 2 and abs(best - usual) >= motion.frames(_ODD_LAG_S, 2) and is_clear:
                message = f"The state is {told(best)} the action; in most episodes it is {told(usual)}."
                yield Flaw("lag", take.index, 0, len(take), message, "exclude", shown)

    def _fit(self, take: Take, most: int) -> np.ndarray | None:
        """The correlation of commanded with actual velocities, for each delay from -most to most frames."""
        pairs = [(joint, *each) for joint, each in self.followers.items() if self.positions[each.joint]]
        if not pairs or len(take) < 2 * most:
            return None
        commands, states, integrates = map(np.array, zip(*pairs, strict=True))
        joints = despiked(take.joints)
        steps = np.diff(joints, axis=0)
        asked, done = np.where(integrates, joints[:-1, commands], steps[:, commands]), steps[:, states]
        # Each joint has the say that its travel earns it, and no single leap decides.
        say = np.ptp(joints[:, states], axis=0) / self.motion.reach[states]
        asked, done = (
            _standard(_smooth(each, self.motion.frames(0.15))).clip(-3, 3) * say for each in (asked, done)
        )
        fits = []
        for lag in range(-most, most + 1):
            early, late = _shifted(asked, done, lag)
            fits.append(np.vdot(early, late) / max(np.linalg.norm(early) * np.linalg.norm(late), 1e-9))
        return np.array(fits)


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-9)


def _shifted(early: np.ndarray, late: np.ndarray, lag: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row of the one beside the row of the other that comes `lag` frames after it."""
    return early[max(0, -lag) : len(early) - max(0, lag)], late[max(0, lag) : len(late) + min(0, lag)]


def _smooth(values: np.ndarray, frames: int) -> np.ndarray:
    sums = np.cumsum(values, axis=0)
    return sums[frames:] - sums[:-frames]


def _followers(paths: list[np.ndarray], motion: Motion) -> dict[int, Follower]:
    """By correlation, since an action and a state need have neither names nor order in common."""
    fits, n_actions, delay = [], motion.n_actions, motion.frames(0.4)
    for path in map(despiked, paths):
        actions, states = path[:-1, :n_actions], path[:, n_actions:]
        effects = states[1:], np.diff(states, axis=0)
        lags = (-delay, 0, delay) if len(path) > 5 * delay else (0,)
        pairs = [[_shifted(actions, effect, lag) for effect in effects] for lag in lags]
        fits.append(
            np.max([[_standard(a).T @ _standard(b) / len(a) for a, b in each] for each in pairs], axis=0)
        )
    fit = np.quantile(fits, 0.6, axis=0)  # (position or velocity, action, state)
    # A late velocity resembles a position, but not in its size.
    sizes = np.log(motion.reach + 1e-9)
    fit[0] -= 0.15 * (np.abs(sizes[:n_actions, None] - sizes[n_actions:]) > 1)
    fit += 0.1 * np.eye(*fit.shape[1:])  # joints that move together are told apart by their places
    found = {}
    for joint in range(n_actions):
        integrates, state = np.unravel_index(fit[:, joint].argmax(), fit[:, joint].shape)
        if fit[integrates, joint, state] > 0.7:
            found[joint] = Follower(n_actions + int(state), bool(integrates))
    return found


def _switches(paths: list[np.ndarray], motion: Motion) -> np.ndarray:
    """Joints that, in most episodes that use them, dwell at two ends or travel by leaps."""
    votes = used = np.zeros(len(motion.reach))
    for path in map(despiked, paths):
        low, size, steps = path.min(axis=0), np.ptp(path, axis=0), np.abs(np.diff(path, axis=0))
        dwells = (np.abs(path - low - size / 2) >= 0.45 * size).mean(axis=0) > 0.75
        leaps = (steps * (steps > 0.4 * size)).sum(axis=0) > 0.6 * steps.sum(axis=0)
        is_used = size > 0.3 * motion.reach
        votes, used = votes + (is_used & (dwells | leaps)), used + is_used
    return 2 * votes > used


def _jerks(joints: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each frame: how much of its motion is sudden; and the spike and the step, where either stands alone."""
    clean = despiked(joints)
    spikes = np.abs(joints - clean)
    moves = np.pad(np.abs(np.diff(clean, axis=0)), ((2, 2), (0, 0)))
    before, steps, after, later = (moves[shift : shift + len(joints)] for shift in range(4))
    around = np.maximum(before, after)
    is_spike = spikes > _JUMP_OVER_SPEED * np.maximum.reduce([around, steps, later]) / 1.5
    is_step = steps > _JUMP_OVER_SPEED * around
    return np.maximum(spikes, steps - around), spikes * is_spike, steps * is_step


def _roughness(path: np.ndarray) -> np.ndarray:
    """The third most sudden motion, which the two edges of a glitch leave alone; at least an ordinary step."""
    steps = np.abs(np.diff(path, axis=0))
    return np.maximum(np.sort(_jerks(path)[0], axis=0)[-3], 1.5 * np.median(steps, axis=0))


def _longest_holds(path: np.ndarray, motion: Motion) -> np.ndarray:
    """For how many frames each joint stands still away from its extremes, as under a keyboard it often does."""
    inside = np.minimum(path - path.min(axis=0), path.max(axis=0) - path) > 0.02 * motion.reach
    counts = (holds := (np.diff(path, axis=0) == 0) & inside[1:]).cumsum(axis=0)
    return (counts - np.maximum.accumulate(counts * ~holds, axis=0)).max(axis=0)


def _leaves_abruptly(gaps: np.ndarray, length: int) -> bool:
    """`gaps` lead away from a plateau of this length. A joint that stops of its own accord slows down first."""
    gaps = gaps[1 : 1 + max(3, length // 2)]
    early = max(2, len(gaps) // 4)
    is_steep = gaps[:early].max() / early >= 0.5 * gaps.max() / len(gaps)
    return bool(gaps.max() > 8 * _FLAT_SHARE and is_steep)


def _uncommon(found: list[tuple[Take, Flaw, bool]], takes: Sequence[Take]) -> Iterator[Flaw]:
    """What a joint does in half of a task's episodes is part of the task, unless it defies the action."""
    sizes, episodes = Counter(take.task for take in takes), defaultdict(set)
    for take, flaw, _ in found:
        episodes[take.task, flaw.joint].add(take.index)
    for take, flaw, is_pushed in found:
        count = len(episodes[take.task, flaw.joint])
        if is_pushed or count == 1 or 2 * count < sizes[take.task]:
            yield flaw
