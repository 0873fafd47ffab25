"""Times calls that take turns, so that all meet the same noise."""

import statistics
import time
from typing import Any, NamedTuple

import numpy as np


class Timed(NamedTuple):
    """What a call gives if it has timed itself, as another program does."""

    result: Any
    seconds: float


def timed(call):
    start = time.perf_counter()
    result = call()
    return result if isinstance(result, Timed) else Timed(result, time.perf_counter() - start)


def times_in_turns(calls, turns=7, seconds=0.2):
    """For each call, its median time in each turn."""
    medians = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            time.sleep(0.1)  # the last engine's threads stop spinning
            times, deadline = [], time.perf_counter() + seconds
            while not times or time.perf_counter() < deadline:
                times.append(timed(call).seconds)
            medians[name].append(statistics.median(times))
    return {name: np.array(each) for name, each in medians.items()}
