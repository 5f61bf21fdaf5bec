"""How large a window is, and whether the disk budget holds one in any epoch, for any seed."""

import bisect
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paceline.data.streaming.order import Lane, most_bytes
from paceline.data.streaming.shards import Shards
from paceline.data.streaming.store import BUDGET, Store, in_gb
from paceline.errors import UserError
from paceline.formatting import counted

log = logging.getLogger(__name__)

_POOL = "--dataset.streaming_episode_pool_size"
_FEW_EPISODES = 32
_MOST_IMAGE_BYTES = 2 * 2**30
"""Of a window, if tables hold the frames: these are read from memory, by every rank."""


class Division(NamedTuple):
    pool: int
    """Episodes in a window, on average."""
    windows: int
    """In an epoch."""
    limit: int
    """The bytes that windows may take. The rest is for metadata, rows and held-out episodes."""


def divide_budget(
    shards: Shards,
    draws: np.ndarray,
    lanes: Sequence[Lane],
    held_out: Shards | None,
    rows_bytes: int,
    pool: int | None,
) -> Division:
    """Without a `pool`, it is the largest that lets the next window download while one is read."""
    store, episodes = shards.downloads.store, int(np.count_nonzero(draws))
    counts = np.bincount(shards.of_episode, draws)
    totals = [store.cost(shards.files_of(lane.shards)) for lane in lanes]

    def windows(size: int) -> int:
        return min(-(-episodes // size), sum(lane.quota for lane in lanes))

    def needed(size: int, in_a_row: int = 1) -> int:
        stretches = (-(-in_a_row * lane.quota // windows(size)) for lane in lanes)
        return in_a_row * store.largest_pin + sum(
            min(total, most_bytes(counts[lane.shards], shards.costs[lane.shards], samples))
            for lane, total, samples in zip(lanes, totals, stretches, strict=True)
        )

    held = held_out.files_of(range(len(held_out.files))) if held_out else set()
    held_bytes = store.cost(held) + store.largest_pin
    least_spare = int(held_out.costs.max()) + store.largest_pin if held_out else 0
    # What is read again and again stays, if a quarter of the budget holds it.
    spare = max(least_spare, min(held_bytes + rows_bytes, store.budget // 4))
    free = store.budget - store.fixed
    limit = max(free - spare, min(free - least_spare, needed(pool or 1, 2)))
    if pool is None:
        most = _MOST_IMAGE_BYTES if _has_images(shards) else math.inf
        sizes = range(1, episodes + 1)
        pool = (
            bisect.bisect(sizes, False, key=lambda size: needed(size, 2) > limit or needed(size) > most) or 1
        )
        if needed(pool) <= limit < (better := needed(few := min(_FEW_EPISODES, episodes), 2)):
            enough = in_gb(max(store.fixed + spare + better, (store.fixed + better) * 4 // 3))
            log.warning(
                "A window has only %s, so batches are poorly mixed. %s=%s gives it %d.",
                counted(pool, "episode"), BUDGET, enough, few,
            )  # fmt: skip

    one, two = (in_gb(store.fixed + least_spare + needed(pool, count)) for count in (1, 2))
    if needed(pool) > limit:
        smaller = f", or lower {_POOL}" if needed(1) < needed(pool) else ""
        ahead = f" With {two} the next window downloads during training." if two != one else ""
        raise UserError(
            f"{BUDGET}={store.budget / 1e9:g} can't hold the files of one window of {counted(pool, 'episode')}. "
            f"Use {BUDGET}={one} or more{smaller}.{ahead}"
        )
    if needed(pool, 2) > limit:
        log.warning("Training may wait for downloads. %s=%s holds the next window too.", BUDGET, two)
    if held_out and held_bytes > free - limit and sum(totals) + held_bytes > free:
        log.warning(
            "The held-out episodes' files don't stay on disk, so a validation downloads up to %s GB. "
            "Hold out fewer and neighbouring ones with --dataset.eval_episodes, or raise %s.",
            in_gb(held_bytes), BUDGET,
        )  # fmt: skip
    _check_disk(store, store.fixed + sum(totals) + held_bytes + rows_bytes)
    store.keep_longer(held)
    return Division(pool, windows(pool), limit)


def _has_images(shards: Shards) -> bool:
    streamed = (source for source in set(shards.sources) if source.folder.is_streamed)
    return any(source.specs[key].columns[0].kind == "image" for source in streamed for key in shards.sizes)


def _check_disk(store: Store, everything: int) -> None:
    if min(store.budget, everything) > (reachable := store.reachable()):
        raise UserError(
            f"{BUDGET}={store.budget / 1e9:g} is more than the {reachable / 1e9:.3g} GB that are free in "
            f"{store.folder.parent}. Lower it, or move the stream with --dataset.cache_dir."
        )
