"""Repeated timing of a call."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class BenchmarkResult:
    """Seconds per call: `results` has the mean of each repeat, and the rest summarise those."""

    results: tuple[float, ...]

    @property
    def mean(self) -> float:
        return float(np.mean(self.results))

    @property
    def median(self) -> float:
        return float(np.median(self.results))

    @property
    def min(self) -> float:
        return min(self.results)

    @property
    def max(self) -> float:
        return max(self.results)

    @property
    def std(self) -> float:
        return float(np.std(self.results))

    def __str__(self) -> str:
        names = ("mean", "median", "min", "max", "std")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4g} ms" for name in names)


def measure(
    call: Callable[[], object],
    number: int,
    repeat: int,
    min_repeat_ms: float,
    pause_ms: float = 0,
    between_pauses: int = 1,
) -> BenchmarkResult:
    """Warm up once, then time `repeat` batches of `number` calls, or more to last long enough.

    Each result is held until the next one exists, as in a loop that assigns it to a variable.
    """
    _held = call()
    results: list[float] = []
    while len(results) < repeat:
        start = time.perf_counter()
        for _ in range(number):
            _held = call()
        seconds = time.perf_counter() - start
        if seconds * 1e3 >= min_repeat_ms:
            results.append(seconds / number)
            if pause_ms > 0 and len(results) % between_pauses == 0:
                time.sleep(pause_ms / 1e3)
        else:
            number = math.ceil(1.2 * number * min_repeat_ms / (seconds * 1e3))
    return BenchmarkResult(tuple(results))
