"""The simulator notices what would race or hang on a card."""

import numpy as np
import pytest

# Each of two warps passes two rounds of numbers to the other.
SOURCE = """
def swap(result):
    thread, shared = cuda.threadIdx.x, shared_memory(0, result)
    for turn in range(2):
        shared[thread] = thread + 100 * turn
        {after_writing}
        result[64 * turn + thread] = shuffle(shared[thread ^ 32], 1)
        {after_reading}
"""
EXPECTED = (np.arange(64) ^ 33) + np.array([[0], [100]])


def swapped(after_writing="barrier()", after_reading="barrier()"):
    pytest.importorskip("numba_cuda", reason="needs nncomp's `cuda` extra")
    import simulator

    source = SOURCE.format(after_writing=after_writing, after_reading=after_reading)
    simulator.launch(source, "swap", 2, 64, 256, [result := np.zeros(128, np.float32)])
    return result.reshape(2, 64)


def test_each_missing_barrier_changes_the_result():
    assert np.array_equal(swapped(), EXPECTED)
    assert not np.array_equal(swapped(after_writing="pass"), EXPECTED)
    assert not np.array_equal(swapped(after_reading="pass"), EXPECTED)


@pytest.mark.parametrize(
    ("statement", "error", "cause"),
    [
        ("thread < 32 and barrier()", RuntimeError, "never come"),
        ("barrier(); store(result, 3 * thread, 0, True)", IndexError, "outside"),
    ],
)
def test_a_thread_that_stops_does_not_hang_the_others(statement, error, cause):
    with pytest.raises(error, match=cause):
        swapped(after_reading=statement)
