"""Which frame of a video belongs to each row of an episode."""

import math

import numpy as np

from paceline.data.findings import Unreadable
from paceline.data.lerobot.catalog import Span

Notice = tuple[str, str] | None

TAIL = "abandoned_take"
_IN_ORDER = "has a frame for each row, and they are paired in order"
_SAME_RATE = 0.01
_SPARE_FRAMES = 2


class Timeline:
    """One video file, judged as a whole: with all the episodes that are listed in it, chosen or not.

    Frames that no span accounts for, or that a span lacks, could be anywhere in the file. So any of its
    episodes could be shifted by that many.
    """

    def __init__(
        self,
        shown: np.ndarray,
        key_frames: np.ndarray,
        listed: list[tuple[Span, int]],
        fps: float,
        tolerance_s: float,
    ) -> None:
        """`shown` is the second of each frame; `listed` is each episode's span and length, in their order."""
        self._fps, self._tolerance_s = fps, tolerance_s
        starts, ends = np.array([(span.start, span.end) for span, _ in listed], np.float64).T
        rows = np.array([length for _, length in listed])
        # Some muxers start the clock late, which the spans know nothing of.
        self._times = shown - max(shown[0] - starts.min(), 0)
        self._rate = _rate(self._times, fps)
        self._step, self._margin = 1 / min(self._rate, fps), 0.5 / max(self._rate, fps)
        self._other_rate = abs(self._rate / fps - 1) > _SAME_RATE
        self._starts = starts
        self._ranges = self._times.searchsorted(np.stack([starts, ends], 1) - self._margin)

        self.doubted = np.zeros(len(listed), bool)
        """The episodes whose frames can't be told, for the reason in `doubt`."""
        self.doubt = ""
        self.recounted = np.zeros(len(listed), bool)
        """The episodes whose frames aren't where their spans say."""
        self._assign_frames(starts, ends, rows, key_frames)

    def _assign_frames(
        self, starts: np.ndarray, ends: np.ndarray, rows: np.ndarray, key_frames: np.ndarray
    ) -> None:
        total, fps = len(self._times), self._fps
        order = starts.argsort(kind="stable")
        has_a_frame_each = rows.sum() == total
        by_time = _end_to_end(rows[order])[order.argsort()]
        # Spans that merely count rows say nothing of the video's own clock.
        if has_a_frame_each and (np.abs(starts * fps - by_time[:, 0]) < 0.5).all():
            self._ranges = by_time
            return

        needed_until = np.minimum(ends, starts + rows / fps)
        overlap = (starts[order[1:]] < needed_until[order[:-1]] - self._margin).any()
        self._ranges[order[:-1], 1] = np.minimum(self._ranges[order[:-1], 1], self._ranges[order[1:], 0])
        lasts, listed_end = self._times[-1] + 1 / self._rate, ends[order[-1]]
        surplus = 0 if np.isinf(listed_end) else lasts - listed_end
        # An episode with a file to itself starts where that does, and a lack is its own.
        is_alone = len(rows) == 1 and starts[0] < self._margin
        forgiven = min(np.inf if is_alone else self._tolerance_s, _SPARE_FRAMES * self._step) + self._step / 2
        if not overlap and (surplus if is_alone else abs(surplus)) < forgiven:
            if has_a_frame_each and not self._other_rate:
                self.doubted = (self._ranges != by_time).any(axis=1)
                self.doubt = "has a frame for each row, but its episodes' spans divide them otherwise"
            return

        # A merge can get the offsets wrong, but it keeps the episodes' durations and their order.
        is_as_long = (np.abs((ends - starts) * fps - rows) < 0.5) | np.isinf(ends)
        if has_a_frame_each and is_as_long.all() and (overlap or (np.diff(order) > 0).all()):
            counted = _end_to_end(rows)
            self.recounted, self._ranges = (self._ranges != counted).any(axis=1), counted
        elif overlap or surplus < 0 or not _was_joined_at(np.unique(self._ranges), key_frames):
            self.doubted[:] = True
            rates = f"runs at {self._rate:.4g} fps, not {fps:g}, and " if self._other_rate else ""
            spans = "overlap" if overlap else f"end at {listed_end:.6g} s"
            self.doubt = (
                f"{rates}lasts {lasts:.6g} s, with {total} frames for {rows.sum()} rows, while its episodes' "
                f"spans {spans}, so any of them may be shifted"
            )

    def count(self, number: int) -> int:
        """How many frames the file has for the episode at this place in `listed`."""
        return int(np.diff(self._ranges[number])[0])

    def match(self, number: int, timestamps: np.ndarray) -> tuple[np.ndarray, Notice]:
        """The frame of each row, and a notice if that took a judgement."""
        (first, end), start, rows = self._ranges[number], self._starts[number], len(timestamps)
        if first >= end:
            raise Unreadable("truncated_file", f"has no frames where the episode starts, at {start:g} s")
        times = self._times[first:end] - (self._times[first] if self.recounted[number] else start)
        rates = f"runs at {self._rate:.4g} fps, not {self._fps:g}"

        # float32 timestamps are coarser than the default tolerance once an episode is half an hour long.
        rounding = np.minimum(np.abs(np.spacing(timestamps.astype(np.float32))), self._margin / 2)
        stamps, slack, notice = timestamps.astype(np.float64), self._tolerance_s + rounding, None
        if len(times) != rows and rows:
            frames, notice = self._look_up(times, stamps, slack)
            if self._other_rate:
                notice = "video_rate", f"{rates}; rows take the nearest frame"
            return first + frames, notice
        if self.recounted[number]:
            notice = "video_offsets", f"{_IN_ORDER} despite the spans"
        elif self._other_rate:
            notice = "video_rate", f"{rates}, with a frame for each row"
        elif not (np.abs(times[:rows] - stamps) <= slack).all():
            notice = "timestamps", f"{_IN_ORDER} despite the timestamps"
        return first + np.arange(rows), notice

    def _look_up(self, times: np.ndarray, stamps: np.ndarray, slack: np.ndarray) -> tuple[np.ndarray, Notice]:
        """By time, for an episode with more or fewer frames than rows."""
        rows, fps, step, other_rate = len(stamps), self._fps, self._step, self._other_rate
        counts = f"has {len(times)} frames at {self._rate:.4g} fps for {rows} rows at {fps:g} fps"
        notice: Notice = (
            "spare_frames",
            "has more frames than rows; each row takes the frame at its timestamp",
        )
        if len(times) / self._rate < rows / fps - (step if other_rate else step / 2):
            raise Unreadable("truncated_file", f"is truncated: it {counts}")
        if not (np.diff(stamps) > 0).all() or stamps[-1] - stamps[0] < 0.8 * (rows - 1) / fps:
            if not other_rate:
                raise Unreadable(
                    "unmatched_frames", f"{counts}, and the timestamps are too coarse to pair them"
                )
            stamps = np.arange(rows) / fps
        if not -step <= stamps[0] <= times[-1] + step:  # a wall clock
            stamps = stamps - stamps[0]
            notice = "timestamps", "is matched by the time since each episode's first timestamp"

        spare = times[-1] - stamps[-1]
        if spare < -(2 * step if other_rate else step):
            raise Unreadable(
                "truncated_file", f"is truncated: it {counts}, and ends {-spare:.3g} s before them"
            )
        if spare > (_SPARE_FRAMES + 0.5) * step:
            notice = TAIL, f"{counts}, and goes on for {spare:.3g} s after them"
            # At another rate, it is as likely that the video is stretched.
            if other_rate and spare > (_SPARE_FRAMES + 0.5) * step + self._tolerance_s:
                raise Unreadable("unmatched_frames", notice[1])
        frames = ((times[1:] + times[:-1]) / 2).searchsorted(stamps)
        errors = np.abs(times[frames] - stamps)
        if (errors > slack + (2 * step if other_rate else 0)).any():
            row = int(errors.argmax())
            problem = f"{counts}, and none within {errors[row]:.3g} s of row {row}"
            if np.array_equal(frames, np.arange(rows)):  # by time or in order, the pairs are the same
                remedy = f"Add --tolerance_s={math.ceil(step * 500) / 1000} to take the nearest"
                raise Unreadable("unmatched_frames", problem, remedy)
            raise Unreadable("unmatched_frames", problem)
        return frames, notice


def _end_to_end(rows: np.ndarray) -> np.ndarray:
    """The first and the end frame of episodes that have a frame for each row."""
    return np.stack([rows.cumsum() - rows, rows.cumsum()], 1)


def _was_joined_at(bounds: np.ndarray, key_frames: np.ndarray) -> bool:
    """Whether the key frames show that the episodes start at these frames, and that the rest comes after them.

    LeRobot encodes each episode alone and joins the results. So each starts with a key frame, and a group
    of pictures is cut short nowhere but at the end of one.
    """
    gaps = np.diff(key_frames)
    seams = key_frames[1:][gaps < gaps.max(initial=0)]
    inside = seams[(bounds[0] < seams) & (seams < bounds[-1])]
    return bool(
        np.isin(bounds, key_frames).all() and np.isin(inside, bounds).all() and (seams >= bounds[-1]).any()
    )


def _rate(times: np.ndarray, fps: float) -> float:
    """The mean rate, leaving out pauses such as those between episodes."""
    gaps = np.diff(times)
    usual = gaps[gaps <= 1.5 * np.median(gaps)] if len(gaps) else gaps
    return len(usual) / usual.sum() if usual.sum() > 0 else fps
