"""Which frame of a video belongs to each row of an episode."""

import itertools

import numpy as np

from paceline.data.catalog import Span
from paceline.data.findings import Unreadable

Notice = tuple[str, str] | None

_SAME_RATE = 0.01
_SPARE_FRAMES = 2.5


class Timeline:
    """One video file, and the episodes that the dataset places in it."""

    def __init__(self, shown: np.ndarray, listed: list[tuple[Span, int]], fps: float) -> None:
        """`shown` is the second of each frame; `listed` is the span and length of every episode in the file."""
        self._fps, self._hidden = fps, int(shown.searchsorted(0))
        listed = sorted(listed, key=lambda pair: pair[0].start)
        times = shown[self._hidden :]
        # Some muxers start the clock late, which the spans know nothing of.
        self._times = times - max(times[0] - listed[0][0].start, 0) if len(times) else times
        self._rate = _rate(self._times, fps)
        self._step = 1 / min(self._rate, fps)
        self._listed_end = max(span.end for span, _ in listed)

        # Spans that merely count rows say nothing of the video's own clock. With a frame for each row of
        # the whole file, counting is right whatever that clock says.
        bounds = [0, *itertools.accumulate(length for _, length in listed)]
        counted = all(
            abs(span.start * fps - first) < 0.5 for (span, _), first in zip(listed, bounds, strict=False)
        )
        spans = (span for span, _ in listed)
        self._ranges = (
            dict(zip(spans, itertools.pairwise(bounds), strict=True))
            if counted and bounds[-1] == len(times)
            else {}
        )

    def match(self, span: Span, timestamps: np.ndarray, tolerance_s: float) -> tuple[np.ndarray, Notice]:
        """The frame of each row, and a notice if that took a judgement."""
        margin = 0.5 / max(self._rate, self._fps)
        first, end = self._ranges.get(span) or self._times.searchsorted(
            [span.start - margin, span.end - margin]
        )
        if first == end:
            raise Unreadable(
                "truncated_file", f"is truncated: it ends before the episode starts at {span.start:g} s"
            )
        times, rows = self._times[first:end] - span.start, len(timestamps)
        other_rate = abs(self._rate / self._fps - 1) > _SAME_RATE
        rates = f"runs at {self._rate:.4g} fps, not {self._fps:g}"
        if (
            other_rate
            and not self._ranges
            and self._times[-1] > self._listed_end + _SPARE_FRAMES * self._step
        ):
            problem = f"{rates}, and lasts {self._times[-1]:.4g} s where its episodes end at {self._listed_end:.4g} s"
            raise Unreadable("unmatched_frames", problem)

        # float32 timestamps are coarser than the default tolerance once an episode is half an hour long.
        slack = tolerance_s + np.minimum(np.abs(np.spacing(timestamps.astype(np.float32))), margin / 2)
        stamps, notice = timestamps.astype(np.float64), None
        if len(times) == rows or not rows:
            frames = np.arange(rows)
            if other_rate:
                notice = "video_rate", f"{rates}, with a frame for each row"
            elif not (np.abs(times[:rows] - stamps) <= slack).all():
                notice = (
                    "timestamps",
                    "has a frame for each row, and they are paired in order despite the timestamps",
                )
        else:
            frames = self._look_up(times, stamps, slack, tolerance_s, other_rate)
            if other_rate:
                notice = "video_rate", f"{rates}; rows take the nearest frame"
            elif not 0 <= stamps[0] <= times[-1] + self._step:
                notice = "timestamps", "is matched by the time since each episode's first timestamp"
        return self._hidden + first + frames, notice

    def _look_up(
        self, times: np.ndarray, stamps: np.ndarray, slack: np.ndarray, tolerance_s: float, other_rate: bool
    ) -> np.ndarray:
        """By time, for an episode with more or fewer frames than rows."""
        rows, fps, step = len(stamps), self._fps, self._step
        counts = f"has {len(times)} frames at {self._rate:.4g} fps for {rows} rows at {fps:g} fps"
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

        spare = times[-1] - stamps[-1]
        if spare < -(2 * step if other_rate else step):
            raise Unreadable(
                "truncated_file", f"is truncated: it {counts}, and ends {-spare:.3g} s before them"
            )
        if spare > _SPARE_FRAMES * step + tolerance_s:
            problem = f"{counts}, and goes on for {spare:.3g} s after them"
            raise Unreadable(
                "unmatched_frames", problem, "Raise --tolerance_s above that if the rest is surplus"
            )
        frames = ((times[1:] + times[:-1]) / 2).searchsorted(stamps)
        errors = np.abs(times[frames] - stamps)
        if (far := errors > slack + (2 * step if other_rate else 0)).any():
            row = int(far.argmax())
            problem = f"{counts}, and none within {errors[row]:.3g} s of row {row}"
            raise Unreadable("unmatched_frames", problem, "Raise --tolerance_s to take the nearest")
        return frames


def _rate(times: np.ndarray, fps: float) -> float:
    """The mean rate, leaving out pauses such as those between episodes."""
    gaps = np.diff(times)
    usual = gaps[gaps <= 1.5 * np.median(gaps)] if len(gaps) else gaps
    return len(usual) / usual.sum() if usual.sum() > 0 else fps
