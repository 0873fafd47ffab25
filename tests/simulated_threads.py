"""The order in which the simulator's threads run, and how they meet."""

import ctypes
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.simulator.kernel import FakeCUDAKernel

WARP = 32
current = threading.local()


class _Abandoned(Exception):
    """Another thread of the block has failed."""


class _Block:
    """One thread runs at a time, until it has to wait for others. So a warp gets as far ahead as
    the barriers allow, which shows up any that is missing."""

    def __init__(self, threads: int, shared_bytes: int) -> None:
        self.shared = np.full(-(-shared_bytes // 16) * 16, 0xFF, np.uint8)
        self.barrier = _Meeting(threads)
        self.warps = [_Meeting(WARP) for _ in range(threads // WARP)]
        self.ready, self.unfinished, self.failed = list(range(threads))[:0:-1], threads, False
        self._gates: list[queue.SimpleQueue] = [queue.SimpleQueue() for _ in range(threads)]
        self._gates[0].put(None)

    def await_turn(self) -> None:
        self._gates[current.thread].get()
        if self.failed:
            raise _Abandoned

    def pass_turn(self) -> None:
        if self.ready:
            self._gates[self.ready.pop()].put(None)
        elif self.unfinished:
            raise RuntimeError("threads wait for others that never come")

    def abandon(self) -> None:
        self.failed = True
        for gate in self._gates:
            gate.put(None)


class _Meeting:
    def __init__(self, size: int) -> None:
        self._given: list[Any] = [None] * size
        self._results: Any = None
        self._waiting: list[int] = []

    def exchange(self, given: Any, function: Callable[[list[Any]], Any]) -> Any:
        """This thread's part of a function of what all give."""
        place = current.thread % len(self._given)
        self._given[place] = given
        self._waiting.append(current.thread)
        if len(self._waiting) == len(self._given):
            self._results = function(self._given)
            current.block.ready += self._waiting  # the last to come is the first to go on
            self._waiting = []
        current.block.pass_turn()
        current.block.await_turn()
        return self._results[place]


def run_grid(kernel: Callable[[Any], None], blocks: int, threads: int, shared_bytes: int) -> None:
    """`kernel` is given the simulated `cuda`, which numba puts only into this module."""
    states = [_Block(threads, shared_bytes) for _ in range(blocks)]

    def run() -> None:
        # The simulator asks this in a busy loop, which would starve the threads. Let it sleep.
        own: Any = threading.current_thread()
        own.is_alive = own.join
        current.thread = cuda.threadIdx.x
        current.block = block = states[cuda.blockIdx.x]
        try:
            block.await_turn()
            kernel(cuda)
            block.unfinished -= 1
            block.pass_turn()
        except _Abandoned:
            pass
        except Exception:
            block.abandon()
            raise

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {ctypes.CDLL(None).sched_getcpu()})  # waking another core is slow
    try:
        FakeCUDAKernel(run, device=False)[blocks, threads]()
    finally:
        os.sched_setaffinity(0, cores)


def exchange_in_warp(given: Any, function: Callable[[list[Any]], Any]) -> Any:
    return current.block.warps[current.thread // WARP].exchange(given, function)
