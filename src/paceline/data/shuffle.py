"""Seeded permutations. They sort Philox's raw words, because NumPy may change its own shuffle with a release."""

import math
import threading

import numpy as np

_ORDER_KEY = 2**32  # above the key of any named draw
_PART = 2**22
_PARTS_KEPT = 2
_WORDS_AT_ONCE = 2**16


def permutations(size: int, seed: int, stream: int, first: int, count: int) -> np.ndarray:
    """Successive permutations of range(size), end to end, from the one numbered `first` of a stream on."""
    words = _generator(size, seed, stream, first).random_raw((count, -(-size // 4) * 4))[:, :size]
    return _sorted_indices(words, np.arange(size, dtype=np.uint64), size).ravel()


class Shuffle:
    """One of `permutations`, of which only the parts in use are in memory. Thread-safe."""

    def __init__(self, size: int, seed: int, stream: int, number: int) -> None:
        self._size, self._name = size, (seed, stream, number)
        self._parts: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def take(self, start: int, stop: int) -> np.ndarray:
        """At least one entry, and none past the end."""
        with self._lock:
            firsts = range(start - start % _PART, min(stop, self._size), _PART)
            return np.concatenate([self._part(at)[max(start - at, 0) : stop - at] for at in firsts])

    def _part(self, first: int) -> np.ndarray:
        if first not in self._parts:
            if len(self._parts) == _PARTS_KEPT:
                del self._parts[next(iter(self._parts))]
            is_whole = self._size <= _PART
            self._parts[first] = permutations(self._size, *self._name, 1) if is_whole else self._sift(first)
        return self._parts[first]

    def _sift(self, first: int) -> np.ndarray:
        """The words are uniform, so a word's value tells its rank, and only those near the part need sorting."""
        size, bits = self._size, self._size.bit_length()
        margin = 8 * math.isqrt(size)  # 16 standard deviations of that rank, or more
        low = (max(first - margin, 0) << 64) // size >> bits << bits
        high = min(((first + _PART + margin) << 64) // size | (2**bits - 1), 2**64 - 1)
        generator, below, kept, indices = _generator(size, *self._name), 0, [], []
        for start in range(0, size, _WORDS_AT_ONCE):
            words = generator.random_raw(min(_WORDS_AT_ONCE, size - start))
            below += int(np.count_nonzero(is_below := words < low))
            places = np.flatnonzero(~is_below & (words <= high))
            kept.append(words[places])
            indices.append(start + places)
        order = _sorted_indices(np.concatenate(kept), np.concatenate(indices).view(np.uint64), size)
        assert below <= first and below + len(order) >= min(first + _PART, size)
        return order[first - below :][:_PART]


def _generator(size: int, seed: int, stream: int, number: int) -> np.random.Philox:
    key = np.array([seed % 2**64, _ORDER_KEY + stream], dtype=np.uint64)
    return np.random.Philox(key=key, counter=number * -(-size // 4))  # it gives four words for each count


def _sorted_indices(words: np.ndarray, indices: np.ndarray, size: int) -> np.ndarray:
    """Carrying the index in the low bits makes this a plain sort, several times faster than argsort."""
    mask = np.uint64(2 ** size.bit_length() - 1)
    words &= ~mask
    words |= indices
    words.sort()
    words &= mask
    return words.view(np.int64)
