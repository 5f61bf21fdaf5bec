"""The order of the samples: one endless stream, which is a function of the seed."""

import threading
from collections.abc import Sequence

import numpy as np

from paceline.data.shuffle import Shuffle, permutations

_EPOCHS_KEPT = 2


class EpochSampler:
    """Each epoch holds every sample once, in an order of its own.

    A `mixture` lists several datasets' sizes and weights. Each then fills its share of an epoch from its own
    endless stream, so none repeats a sample before it has shown all the others, give or take an epoch.
    """

    def __init__(self, size: int, seed: int, mixture: Sequence[tuple[int, float]] = ()) -> None:
        self._size, self._seed = size, seed
        self._counts = [count for count, _ in mixture]
        self._quotas = apportion(self._size, [weight for _, weight in mixture]) if mixture else []
        self._epochs: dict[int, tuple[Shuffle, np.ndarray | None]] = {}
        self._lock = threading.Lock()

    def take(self, position: int, count: int) -> np.ndarray:
        parts = [np.empty(0, np.int64)]
        while count > 0:
            epoch, offset = divmod(position, self._size)
            shuffle, members = self._epoch(epoch)
            order = shuffle.take(offset, offset + count)
            parts.append(order if members is None else members[order])
            position, count = position + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)

    def _epoch(self, epoch: int) -> tuple[Shuffle, np.ndarray | None]:
        with self._lock:
            if epoch not in self._epochs:
                if len(self._epochs) == _EPOCHS_KEPT:
                    del self._epochs[next(iter(self._epochs))]
                members = self._members(epoch) if self._quotas else None
                self._epochs[epoch] = Shuffle(self._size, self._seed, 0, epoch), members
            return self._epochs[epoch]

    def _members(self, epoch: int) -> np.ndarray:
        members, first = [], 0
        for number, (count, quota) in enumerate(zip(self._counts, self._quotas, strict=True), start=1):
            first_pass, offset = divmod(epoch * quota, count)
            passes = permutations(count, self._seed, number, first_pass, -(-(offset + quota) // count))
            members.append(first + passes[offset : offset + quota])
            first += count
        return np.concatenate(members)


def apportion(total: int, weights: list[float]) -> list[int]:
    """Whole shares in proportion to the weights, none of them zero."""
    exact = np.array(weights) / sum(weights) * total
    shares = np.maximum(exact.astype(np.int64), 1)
    while shares.sum() < total:
        shares[(exact - shares).argmax()] += 1
    while shares.sum() > total:
        shares[shares.argmax()] -= 1
    return shares.tolist()
