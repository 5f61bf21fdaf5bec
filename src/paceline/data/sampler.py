"""The order of the samples: one endless stream, which is a function of the seed."""

import threading
from collections.abc import Sequence

import numpy as np

_EPOCHS_KEPT = 2
_ORDER_KEY = 2**32  # above the key of any named draw


class EpochSampler:
    """Each epoch holds every sample once, in an order of its own.

    A `mixture` lists several datasets' sizes and weights. Each then fills its share of an epoch from its own
    endless stream, so none repeats a sample before it has shown all the others, give or take an epoch.
    """

    def __init__(self, size: int, seed: int, mixture: Sequence[tuple[int, float]] = ()) -> None:
        self._size, self._seed = size, seed
        self._counts = [count for count, _ in mixture]
        self._quotas = _apportion(self._size, [weight for _, weight in mixture]) if mixture else []
        self._epochs: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def take(self, position: int, count: int) -> np.ndarray:
        parts = [np.empty(0, np.int64)]
        while count > 0:
            epoch, offset = divmod(position, self._size)
            parts.append(self._epoch(epoch)[offset : offset + count])
            position, count = position + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)

    def _epoch(self, epoch: int) -> np.ndarray:
        with self._lock:
            if epoch not in self._epochs:
                if len(self._epochs) == _EPOCHS_KEPT:
                    del self._epochs[next(iter(self._epochs))]
                order = self._shuffles(0, self._size, epoch, 1)
                self._epochs[epoch] = self._members(epoch)[order] if self._quotas else order
            return self._epochs[epoch]

    def _members(self, epoch: int) -> np.ndarray:
        members, first = [], 0
        for number, (count, quota) in enumerate(zip(self._counts, self._quotas, strict=True), start=1):
            first_pass, offset = divmod(epoch * quota, count)
            passes = self._shuffles(number, count, first_pass, -(-(offset + quota) // count))
            members.append(first + passes[offset : offset + quota])
            first += count
        return np.concatenate(members)

    def _shuffles(self, stream: int, size: int, first: int, count: int) -> np.ndarray:
        """Successive permutations of range(size), end to end.

        They sort Philox's raw words, because NumPy may change its own shuffle from release to release.
        """
        stride = -(-size // 4)  # Philox gives four words for each count
        source = np.random.Philox(
            key=np.array([self._seed % 2**64, _ORDER_KEY + stream], dtype=np.uint64), counter=first * stride
        )
        words = source.random_raw((count, 4 * stride))[:, :size]
        # Carrying the index in the low bits makes this a plain sort, several times faster than argsort.
        mask = np.uint64(2 ** size.bit_length() - 1)
        words &= ~mask
        words |= np.arange(size, dtype=np.uint64)
        words.sort(axis=1)
        words &= mask
        return words.ravel().view(np.int64)


def _apportion(total: int, weights: list[float]) -> list[int]:
    """Whole shares in proportion to the weights, none of them zero."""
    exact = np.array(weights) / sum(weights) * total
    shares = np.maximum(exact.astype(np.int64), 1)
    while shares.sum() < total:
        shares[(exact - shares).argmax()] += 1
    while shares.sum() > total:
        shares[shares.argmax()] -= 1
    return shares.tolist()
