"""The search for the largest batch that fits."""

import math
from collections.abc import Callable

LARGEST_BATCH = 2**16
_MOST_PROBES = 5


def search_batch(
    size: int,
    used_gb: float,
    room_gb: float,
    peak_gb: Callable[[int], float | None],
    has_time: Callable[[], bool],
) -> int:
    """The largest size that was seen to fit. Memory grows in a line, so each guess follows the last two that did."""
    slope, too_large = used_gb / size, LARGEST_BATCH + 1
    for _ in range(_MOST_PROBES):
        guess = size + int((room_gb - used_gb) / max(slope, 1e-9))
        guess = (
            min(guess, LARGEST_BATCH) if too_large > LARGEST_BATCH else min(guess, (size + too_large) // 2)
        )
        if guess < math.ceil(1.05 * size) or not has_time():
            break
        if (peak := peak_gb(guess)) is None:
            too_large = guess
        else:
            size, used_gb, slope = guess, peak, (peak - used_gb) / (guess - size)
    return size
