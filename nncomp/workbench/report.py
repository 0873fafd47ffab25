"""One self-contained page on a compile: the graphs, the passes, the memory and the kernels."""

import collections
import itertools
import os
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from nncomp import driver, files
from nncomp.ir import Graph, ops
from nncomp.ir.kernel.text import format_kernel
from nncomp.ir.program import Function
from nncomp.passes import PassRun
from nncomp.passes.fuse import kernel_results, kernel_values
from nncomp.runtime.errors import ArtifactError, NncompError
from nncomp.tools import profiling
from nncomp.tools.profiling import StepProfile
from nncomp.workbench.trial import Build, Inputs, Passes, Trial

_STREAMED_ELEMENTS = 1 << 26  # of float32, which is more than any cache holds


@files.guarding_inputs()
def write_report(
    model: Any,
    path: str | os.PathLike[str],
    passes: Passes = None,
    inputs: Inputs = None,
    *,
    target: str = "cpu",
    precision: str = "float32",
    threads: int | None = None,
    title: str = "Model",
) -> None:
    """Kernels are timed if the target is a CPU that this machine can stand for."""
    try:
        import jinja2

        from nncomp.workbench import plots
        from nncomp.workbench.drawing import draw
    except ModuleNotFoundError as error:
        raise NncompError(f"a report needs nncomp's `report` extra ({error})") from error
    trial, runs = Trial(model, inputs, target, precision), list[PassRun]()
    build = trial.build(passes, runs.append)
    timed, arena = _timed_kernels(trial, build, threads), trial.arena_bytes(build.program)
    slowest_first = sorted(timed.values(), key=lambda calls: -sum(x.seconds for x in calls))
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(template).render(
        title=title,
        settings=trial.settings,
        inputs=trial.inputs,
        program=build.program,
        weight_bytes=build.weight_bytes,
        arena=arena,
        seconds=sum(step.seconds for calls in slowest_first for step in calls),
        passes=list(map(_pass_row, runs)),
        kernels=_kernel_rows(build.program, timed),
        before=draw(trial.graph),
        after=draw(runs[-1].after),
        arena_plot=plots.arena_plot(_live_bytes(trial, runs[-1].after, build.program), arena),
        roofline_plot=timed and plots.roofline_plot(slowest_first, _bandwidth(threads)),
    )
    files.write_text(path, page)


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b": nncomp report</title>" in file.read(4096)


def _timed_kernels(trial: Trial, build: Build, threads: int | None) -> dict[str, list[StepProfile]]:
    if trial.settings.target.is_gpu:
        return {}
    try:
        module = build.artifact.load(threads)
    except ArtifactError:  # it is for another CPU
        return {}
    kernels: dict[str, list[StepProfile]] = {}
    for step in profiling.profile(module, trial.inputs).steps:
        kernels.setdefault(step.kernel, []).append(step)
    return kernels


def _bandwidth(threads: int | None) -> float:
    x = ops.Input("x", "float32", (_STREAMED_ELEMENTS // 1024, 1024))
    module = driver.compile(Graph([x], {"sums": ops.reduce(x, "sum", [1])})).load(threads)
    data = np.ones((_STREAMED_ELEMENTS // 1024, 1024), np.float32)
    return data.nbytes / module.time_evaluator(number=1, repeat=5)(data).min


def _pass_row(run: PassRun) -> dict[str, Any]:
    before, after = (collections.Counter(x.op for x in g.values) for g in (run.before, run.after))
    return {
        "name": run.name,
        "seconds": run.seconds,
        "nodes": len(run.after.values),
        "change": len(run.after.values) - len(run.before.values),
        "added": (after - before).most_common(),
        "removed": (before - after).most_common(),
        "firings": collections.Counter(firing.rule for firing in run.firings).most_common(),
    }


def _kernel_rows(program: Function, timed: dict[str, list[StepProfile]]) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    for step in program.steps:
        if (name := step.kernel.name) not in rows:
            calls = timed.get(name, [])
            rows[name] = {
                "name": name,
                "ops": step.ops,
                "nodes": [],
                "seconds": sum(call.seconds for call in calls),
                "flops": sum(call.flops for call in calls),
                "source": format_kernel(step.kernel),
            }
        rows[name]["nodes"].append(step.name)
    return sorted(rows.values(), key=lambda row: -row["seconds"])


def _live_bytes(trial: Trial, graph: Graph, program: Function) -> list[int]:
    """During each kernel call, the bytes of the intermediate tensors that are still needed."""
    written = kernel_results(x for x in graph.values if isinstance(x, ops.Store))
    steps = [(store, ys) for store, ys in written.items() if any(0 not in y.shape for y in ys)]
    last_use = {x: at for at, (store, ys) in enumerate(steps) for x in (*kernel_values(store), *ys)}
    changes, outputs = [0] * (len(steps) + 1), set(graph.outputs.values())
    for step, store in ((at, y) for at, (_, ys) in enumerate(steps) for y in ys):
        size = 0 if store in outputs else trial.size(program, store.type.bytes)
        changes[step] += size
        changes[last_use[store] + 1] -= size
    return list(itertools.accumulate(changes[:-1]))
