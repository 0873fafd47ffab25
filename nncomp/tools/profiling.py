"""Each kernel's time inside real runs, against what the machine can do."""

import json
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncomp import driver, files
from nncomp.ir import Graph
from nncomp.runtime.formulas import compute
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
    peak_flops_per_second: float  # measured, for the artifact's best instructions on this type

    @property
    def share_of_peak(self) -> float:
        return self.flops / self.seconds / self.peak_flops_per_second


@dataclass(frozen=True)
class Profile:
    """The steps in order, each with its median time over `runs` runs of the whole model."""

    steps: tuple[StepProfile, ...]
    runs: int
    threads: int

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
    timed.run(arrays := timed.resident(inputs))
    runs: list[np.ndarray] = []
    deadline = time.perf_counter() + seconds
    while len(runs) < 3 or (time.perf_counter() < deadline and len(runs) < 10_000):
        runs.append(np.diff(timed.time_steps(arrays)))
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
            max(float(median), 1e-9),
            count(step["flops"]),
            count(step["bytes"]),
            peaks[step["arithmetic"]],
        )
        for step, median in zip(variant["steps"], np.median(runs, axis=0))
    )
    return Profile(tuple(steps), len(runs), threads)


def _measure_peak(variant: Mapping[str, Any], arithmetic: str, threads: int) -> float:
    """The best rate of a loop of multiplications that touches no memory. NaN on a GPU."""
    if variant["kind"] != "cpu":
        return math.nan
    target = variant["target"]
    loop = peak_loop(16 * threads, resolve_target(target), arithmetic)
    module = driver.compile(Graph([], {"sums": loop}), target).load(threads)
    return loop.flops() / module.time_evaluator(number=1, repeat=40)().min
