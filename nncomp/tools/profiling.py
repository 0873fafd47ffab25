"""Each kernel's time inside real runs, against what the machine can do."""

import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncomp import driver, files
from nncomp.ir import Graph
from nncomp.runtime.formulas import compute
from nncomp.runtime.function import Function
from nncomp.runtime.loading import load_module
from nncomp.runtime.module import Module
from nncomp.runtime.session import Session
from nncomp.schedules.cpu.peak import peak_loop
from nncomp.targets import resolve_target


@dataclass(frozen=True)
class StepProfile:
    """One kernel call. Under Winograd, `flops` counts the products that are really done. A count
    that depends on data is 0."""

    name: str
    kernel: str
    ops: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int
    peak_flops_per_second: float  # measured, for the step of its micro-kernel
    arithmetic: str = "float32"  # which names that step

    @property
    def share_of_peak(self) -> float:
        return self.flops / self.seconds / self.peak_flops_per_second


@dataclass(frozen=True)
class Profile:
    """The steps in order, each with its mean time over the middle half of `runs` whole runs.

    `call_seconds` is that of a plain call, which also checks inputs and gets memory.
    """

    steps: tuple[StepProfile, ...]
    runs: int
    threads: int
    call_seconds: float = math.nan

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open."""
        events, start = [], 0.0
        for step in self.steps:
            details = {
                "node": step.name,
                "kernel": step.kernel,
                "GFLOP/s": step.flops / step.seconds / 1e9,
                "GB/s": step.bytes / step.seconds / 1e9,
            } | ({"share of peak": step.share_of_peak} if step.share_of_peak >= 0 else {})
            when = {"ph": "X", "ts": start * 1e6, "dur": step.seconds * 1e6, "pid": 0, "tid": 0}
            events.append({"name": " ".join(step.ops) or "copy", "args": details} | when)
            start += step.seconds
        files.write_text(path, json.dumps({"traceEvents": events}))


def profile(
    module: Module | Session | str | os.PathLike[str],
    inputs: Mapping[str, Any],
    *,
    seconds: float = 1,
    function: str | None = None,
) -> Profile:
    """Run a module, or the artifact at a path, for about `seconds`, and time each of its steps.

    A session's states advance with each run; a module's start afresh, in a session of its own.
    """
    module = module if isinstance(module, Module | Session) else load_module(module)
    threads = (module.module if isinstance(module, Session) else module).threads
    timed = module.standalone(function)
    arrays = timed.resident(inputs)
    runs, calls = _time_runs(timed, arrays, seconds)
    sizes = {
        axis: size
        for spec in timed.inputs
        for axis, size in zip(spec.shape, arrays[spec.name].shape)
    }

    def count(formula: Any) -> int:
        try:
            return compute(formula, sizes)
        except KeyError:  # a size that depends on data
            return 0

    variant = timed.variant
    kinds = {step["arithmetic"] for step in variant["steps"]}
    peaks = {kind: _measure_peak(variant, kind, threads) for kind in kinds}
    steps = (
        StepProfile(
            step["name"],
            step["kernel"],
            tuple(step["ops"]),
            max(float(mean), 1e-9),
            count(step["flops"]),
            count(step["bytes"]),
            peaks[step["arithmetic"]],
            step["arithmetic"],
        )
        for step, mean in zip(variant["steps"], _middle_mean(runs))
    )
    return Profile(tuple(steps), len(runs), threads, float(_middle_mean(calls)))


def _time_runs(
    function: Function, inputs: Mapping[str, Any], seconds: float
) -> tuple[list[np.ndarray], list[float]]:
    """Gives each step's time in some runs, and the times of plain calls between those.

    Outputs are held until the next exist, as a decoding loop holds its cache. If they were freed
    first, the heap would shrink, and the steps that write them would wait for fresh pages.
    """
    runs: list[np.ndarray] = []
    calls: list[float] = []
    _held: object = function.run(inputs)
    deadline = time.perf_counter() + seconds
    while len(runs) < 3 or (time.perf_counter() < deadline and len(runs) < 10_000):
        for _ in range(2):  # in pairs, since two sets of outputs take turns in the heap
            start = time.perf_counter()
            _held = function.run(inputs)
            calls.append(time.perf_counter() - start)
        for _ in range(2):
            starts, _held = function.time_steps(inputs)
            runs.append(np.diff(starts))
    return runs, calls


def _middle_mean(runs: Sequence[Any]) -> Any:
    """Leaves out the fastest and the slowest quarter. Unlike each step's median, the steps' means
    add up to the time of a run."""
    dropped = len(runs) // 4
    return np.mean(sorted(runs, key=np.sum)[dropped : len(runs) - dropped], axis=0)


def _measure_peak(variant: Mapping[str, Any], arithmetic: str, threads: int) -> float:
    """The best rate of a loop of multiplications that touches no memory. NaN on a GPU."""
    if variant["kind"] != "cpu":
        return math.nan
    target = variant["target"]
    loop = peak_loop(16 * threads, resolve_target(target), arithmetic)
    module = driver.compile(Graph([], {"sums": loop}), target).load(threads)
    return loop.flops() / module.time_evaluator(number=1, repeat=40)().min
