"""What a model's random ops start from in each call."""

import itertools
import os
from numbers import Integral

import numpy as np

from nncomp.runtime.errors import InputError


class RandomStates:
    """Gives the state of one call after another, to any number of threads."""

    def __init__(self, seed: int | None, first_call: int = 0) -> None:
        if seed is not None and not (isinstance(seed, Integral) and 0 <= int(seed) < 1 << 64):
            raise InputError(f"seed must be an integer from 0 to 2^64 - 1, got {seed!r}")
        self._seed, self._calls, self._next = seed, itertools.count(first_call), first_call

    def take(self) -> np.ndarray:
        """The kernels hash these two words. With no seed each call gets its own, so that forked
        and unpickled copies of a module do not repeat each other."""
        seed = int.from_bytes(os.urandom(8)) if self._seed is None else int(self._seed)
        call = next(self._calls)  # atomic
        self._next = call + 1
        return np.array([seed, call], np.uint64)

    def __reduce__(self) -> tuple[object, ...]:
        return RandomStates, (self._seed, self._next)
