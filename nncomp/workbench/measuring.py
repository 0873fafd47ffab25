"""Times pipelines against a baseline, interleaved, so that the machine's noise cancels."""

import filecmp
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nncomp.files import scratch_folder
from nncomp.runtime import load_module
from nncomp.workbench.trial import Inputs, Passes, Trial, pipeline_of, worst_error

# Each round loads both sides anew, so that the interval also covers their placement in memory.
_ROUNDS = 8
_STUDENT_T = 2.365  # for a 95% interval, with 7 degrees of freedom
_SAMPLE_SECONDS = 0.002


@dataclass(frozen=True)
class Measurement:
    """One pipeline. Above 1, a ratio says that it is slower than the baseline."""

    name: str
    seconds: float
    ratio: float
    interval: tuple[float, float]  # of the ratio, with 95% confidence
    same_code: bool  # its artifact is the baseline's, so it was not timed again
    kernels: int  # that one run calls
    arena_bytes: int
    error: float  # the relative distance of its results from the baseline's
    firings: Mapping[str, int]

    def __str__(self) -> str:
        timing = "{:.3f} times the time (95%: {:.3f} to {:.3f})".format(self.ratio, *self.interval)
        sizes = f"{self.kernels} kernels, an arena of {self.arena_bytes:,} bytes"
        timing = "the baseline's code" if self.same_code else timing
        return f"{self.name}: {timing}, {sizes}"


def _round(
    paths: list[Path], trial: Trial, threads: int | None, seconds: float
) -> tuple[np.ndarray, list[Any]]:
    """The time of a call in each sample, for each artifact; and their results."""
    modules = [load_module(path, threads, verify=False, seed=0) for path in paths]
    results = [module.run(trial.inputs) for module in modules]
    inputs = [module.standalone().resident(trial.inputs) for module in modules]
    samples: list[list[float]] = []
    deadline = time.perf_counter() + seconds

    def sample(at: int) -> float:
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS or not calls:
            modules[at].run(inputs[at])
            calls += 1
        return elapsed / calls

    while not samples or time.perf_counter() < deadline:
        samples.append([sample(at) for at in range(len(modules))])
    return np.array(samples), results


def _race(
    baseline: Path, other: Path, trial: Trial, threads: int | None, seconds: float
) -> tuple[np.ndarray, float]:
    """The logarithm of the ratio in each round, and the distance between the results."""
    logarithms = []
    for number in range(_ROUNDS):
        order = 1 if number % 2 else -1  # neither is always loaded or run first
        times, results = _round([baseline, other][::order], trial, threads, seconds / _ROUNDS)
        logarithms.append(order * np.median(np.log(times[:, 1] / times[:, 0])))
    return np.array(logarithms), worst_error(results[1], results[0])


def compare(
    model: Any,
    pipelines: Mapping[str, Passes],
    inputs: Inputs = None,
    *,
    target: str = "cpu",
    precision: str = "float32",
    threads: int | None = None,
    seconds: float = 4,
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> list[Measurement]:
    """Time each pipeline for about `seconds` against the first. None is the default pipeline."""
    trial, rows = Trial(model, inputs, target, precision), list[Measurement]()
    with scratch_folder() as folder:
        baseline, other = folder / "baseline.nnc", folder / "other.nnc"
        for number, (name, passes) in enumerate(pipelines.items()):
            progress(name, number, len(pipelines))
            build = trial.build(passes)
            build.artifact.save(path := other if rows else baseline)
            filecmp.clear_cache()
            same = filecmp.cmp(path, baseline, shallow=False)
            logarithms, error = np.zeros(2), 0.0
            if not same:
                logarithms, error = _race(baseline, path, trial, threads, seconds)
            if not rows:
                base = float(np.median(_round([path], trial, threads, seconds / 2)[0]))
            ratio = math.exp(logarithms.mean())
            margin = math.exp(_STUDENT_T * logarithms.std(ddof=1) / math.sqrt(_ROUNDS))
            timing = base * ratio, ratio, (ratio / margin, ratio * margin)
            sizes = len(build.program.steps), trial.arena_bytes(build.program)
            rows.append(Measurement(name, *timing, same, *sizes, error, dict(build.firings)))
    return rows


def ablate(
    model: Any, passes: Passes = None, inputs: Inputs = None, **options: Any
) -> list[Measurement]:
    """`compare` a pipeline with itself less each pass in turn."""
    whole = pipeline_of(passes)
    lacking: dict[str, Passes] = {"all passes": whole}
    for at, name in enumerate(whole.names):
        title = f"without {name}" + (f" ({at + 1})" if whole.names.count(name) > 1 else "")
        lacking[title] = whole[:at] + whole[at + 1 :]
    return compare(model, lacking, inputs, **options)
