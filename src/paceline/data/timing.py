"""Which frame of a video belongs to each row of an episode."""

import numpy as np

from paceline.data.catalog import Span
from paceline.data.findings import Unreadable

_SAME_RATE = 0.01


def match_frames(
    shown: np.ndarray, span: Span, timestamps: np.ndarray, fps: float, tolerance_s: float
) -> tuple[np.ndarray, tuple[str, str] | None]:
    """The frame of each row, given when each frame is shown, and a notice if that took a judgement."""
    period = float(shown[-1] - shown[-2]) if len(shown) > 1 else 1 / fps
    margin = min(period, 1 / fps) / 2
    first, end = shown.searchsorted([max(span.start - margin, 0), span.end - margin])
    times, rows = shown[first:end], len(timestamps)
    if not len(times):
        raise Unreadable(
            "truncated_file", f"is truncated: it ends before the episode starts at {span.start:g} s"
        )

    # float32 timestamps are coarser than the default tolerance once an episode is half an hour long.
    slack = tolerance_s + np.abs(np.spacing(timestamps.astype(np.float32)))
    wanted = timestamps.astype(np.float64)
    frames, errors = _nearest(times, span.start + wanted)
    if (errors <= slack).all() and (len(times) != rows or (frames == np.arange(rows)).all()):
        return first + frames, None

    rate = (len(times) - 1) / (times[-1] - times[0]) if times[-1] > times[0] else fps
    other_rate = abs(rate / fps - 1) > _SAME_RATE
    if len(times) == rows:
        if other_rate:
            notice = "video_rate", f"runs at {rate:.4g} fps, not {fps:g}, with a frame for each row"
        else:
            notice = (
                "timestamps",
                "has a frame for each row, and they are paired in order despite the timestamps",
            )
        return first + np.arange(rows), notice

    step = 1 / min(rate, fps)
    if other_rate and abs(len(times) / rate - rows / fps) <= 2 * step:
        elapsed = wanted - wanted[0] if wanted[0] > 2 * step else wanted
        frames, distances = _nearest(times, times[0] + elapsed)
        if (distances <= 2 * step).all():
            return first + frames, (
                "video_rate",
                f"runs at {rate:.4g} fps, not {fps:g}; rows take the nearest frame",
            )

    counts = f"has {len(times)} frames at {rate:.4g} fps for {rows} rows at {fps:g} fps"
    if len(times) / rate < (rows - 0.5) / fps:
        raise Unreadable("truncated_file", f"is truncated: it {counts}")
    row = int(np.argmin(errors <= slack))
    raise Unreadable(
        "unmatched_frames",
        f"{counts}, and none within {errors[row]:.3g} s of row {row}",
        "Raise --tolerance_s to take the nearest",
    )


def _nearest(times: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    frames = ((times[1:] + times[:-1]) / 2).searchsorted(wanted)
    return frames, np.abs(times[frames] - wanted)
