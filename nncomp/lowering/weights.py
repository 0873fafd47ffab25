"""The one pool of weights that all of a program's functions read. Equal ones are stored once."""

import hashlib
from collections.abc import Hashable

import numpy as np

from nncomp.runtime.memory import ALIGNMENT, round_up

_SAMPLES = 61  # a prime, so that they do not all fall into one column


class WeightPool:
    def __init__(self, merges: bool = True) -> None:
        self._merges = merges
        self.arrays: list[np.ndarray] = []  # in order of first use, which is that of prefetching
        self._end = 0
        self._lone: dict[Hashable, tuple[np.ndarray, int] | None] = {}
        self._offsets: dict[Hashable, int] = {}

    def add(self, data: np.ndarray) -> int:
        """Where its bytes start. Only weights whose samples agree are read in full."""
        if not self._merges:
            return self._append(data)
        positions = np.linspace(0, data.size - 1, min(data.size, _SAMPLES), dtype=np.int64)
        sample = data.dtype, data.size, data.flat[positions].tobytes()
        if sample not in self._lone:
            self._lone[sample] = data, self._end
            return self._append(data)
        if first := self._lone[sample]:
            self._offsets[sample, _digest(first[0])], self._lone[sample] = first[1], None
        if (key := (sample, _digest(data))) not in self._offsets:
            self._offsets[key] = self._append(data)
        return self._offsets[key]

    def _append(self, data: np.ndarray) -> int:
        self.arrays.append(data)
        start, self._end = self._end, self._end + round_up(data.nbytes, ALIGNMENT)
        return start


def _digest(data: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data).digest()
