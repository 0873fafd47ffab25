"""Finds the first pass, and the firing within it, that changes a model's results."""

import bisect as sorted_lists
import math
from collections.abc import Callable
from typing import Any

from nncomp.ir import Graph, evaluate
from nncomp.passes import Firing, PassRun
from nncomp.runtime.errors import NncompError
from nncomp.workbench.trial import Inputs, Passes, Trial, default_tolerance, worst_error

Measure = Callable[[Graph], float]


class WrongResult(NncompError):
    """`pass_name` is None if the passes are sound. `firing` is None if no rule is to blame."""

    def __init__(
        self, pass_name: str | None, firing: Firing | None, error: float, detail: str
    ) -> None:
        who = f"pass {pass_name}" if pass_name else "code generation"
        super().__init__(f"{who} changed the results (relative error {error:.1e}){detail}")
        self.pass_name, self.firing, self.error = pass_name, firing, error


def _distance(trial: Trial, run: Callable[[], Any]) -> float:
    expected = trial.expected
    try:
        return worst_error(run(), expected)
    except NncompError:  # the model itself ran on these inputs
        return math.inf


def _first(count: int, is_wrong: Callable[[int], bool]) -> int:
    return sorted_lists.bisect_left(range(count), True, key=is_wrong)


def _blame(run: PassRun, measure: Measure, tolerance: float, error: float) -> WrongResult:
    count = len(run.firings)
    needed = _first(count, lambda allowed: measure(run.rerun(allowed).after) > tolerance)
    if not needed:
        return WrongResult(run.name, None, error, "")
    firing = run.firings[needed - 1]
    detail = f", first at firing {needed} of {count}: rule {firing.rule} on {firing.node!r}"
    return WrongResult(run.name, firing, error, detail)


class CheckResults:
    """A hook that evaluates the graph after each pass, and raises WrongResult if it differs.

    Without `inputs` it makes seeded ones. `tolerance` is a relative L2 error.
    """

    def __init__(self, inputs: Inputs = None, tolerance: float | None = None) -> None:
        self._inputs, self._tolerance = inputs, tolerance
        self._trial: Trial | None = None
        self._last: Graph | None = None

    def __call__(self, run: PassRun) -> None:
        if self._trial is None or run.before is not self._last:  # another compile has begun
            self._trial = Trial(run.before, self._inputs)
        trial, self._last = self._trial, run.after
        if not run.changed:
            return
        tolerance = self._tolerance
        if tolerance is None:
            tolerance = max(map(default_tolerance, (trial.graph, run.after)))

        def measure(graph: Graph) -> float:
            return _distance(trial, lambda: evaluate(graph, trial.inputs))

        if (error := measure(run.after)) > tolerance:
            raise _blame(run, measure, tolerance, error)


def bisect(
    model: Any,
    passes: Passes = None,
    inputs: Inputs = None,
    *,
    target: str = "cpu",
    precision: str = "float32",
    backend: str = "llvm",
    tolerance: float | None = None,
) -> WrongResult | None:
    """What makes the compiled model differ from the evaluator, or None if nothing does."""
    trial, runs = Trial(model, inputs, target, precision, backend), list[PassRun]()
    tolerance = default_tolerance(trial.graph, precision) if tolerance is None else tolerance
    try:
        module = trial.build(
            passes, CheckResults(trial.inputs, tolerance), runs.append
        ).artifact.load(seed=0)
    except WrongResult as found:
        return found
    if (error := _distance(trial, lambda: module.run(trial.inputs))) <= tolerance:
        return None

    # Every graph evaluates rightly, so some kernel differs from its op. Any graph compiles as it
    # stands, which lets the same search go over compiled code.
    def measure(graph: Graph) -> float:
        partial = trial.build([], graph=graph).artifact.load(seed=0)
        return _distance(trial, lambda: partial.run(trial.inputs))

    runs = [run for run in runs if run.changed]
    stages = [trial.graph, *(run.after for run in runs)]
    first = _first(len(runs), lambda at: measure(stages[at]) > tolerance)
    return (
        _blame(runs[first - 1], measure, tolerance, error)
        if first
        else WrongResult(None, None, error, "")
    )
