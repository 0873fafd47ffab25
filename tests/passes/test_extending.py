"""What a user's own ops, rules and schedules meet."""

import dataclasses

import numpy as np
import pytest
from support import graph_of, program_of, tensor, weights

import nncomp
from nncomp import NncompError
from nncomp.codegen.cuda.source import function_source
from nncomp.ir import Value, evaluate, format_graph, ops, parse_graph, symbol
from nncomp.ir.kernel import expressions, statements
from nncomp.passes import default_pipeline, has_one_user

X = tensor("x", 3)


@pytest.fixture(autouse=True)
def forget_own_ops(monkeypatch):
    monkeypatch.setattr(Value, "ops", dict(Value.ops))


def own_op(name, power):
    function = staticmethod(lambda x: x**power)
    return type(name, (ops.Unary,), {"numpy": function, "__module__": __name__})


def result_of(text):
    return evaluate(parse_graph(text), {"x": np.float32([1, 2, 3])})["y0"].round(2).tolist()


def test_an_op_does_not_replace_the_built_in_one_of_its_name():
    built_in = format_graph(graph_of(ops.Gelu(X)))
    own = format_graph(graph_of(own_op("Gelu", 2)(X)))
    assert result_of(built_in) == pytest.approx([0.84, 1.95, 3])
    assert result_of(own) == [1, 4, 9]


def test_an_op_can_be_redefined_and_stored_without_its_prefix():
    text = format_graph(graph_of(own_op("Mine", 2)(X)))
    own_op("Mine", 3)
    assert "user.Mine(" in text
    assert result_of(text) == result_of(text.replace("user.", "")) == [1, 8, 27]


def test_two_ops_of_one_name_are_not_read_as_one():
    text = format_graph(graph_of(own_op("Mine", 2)(X) + own_op("Mine", 3)(X)))
    with pytest.raises(NncompError, match=r"no op named redefined\.Mine"):
        parse_graph(text)


def test_has_one_user_outside_a_rule():
    with pytest.raises(NncompError, match="only inside a rule"):
        has_one_user(X)


def test_running_a_pipeline_gives_the_graph_that_is_compiled():
    x = tensor("x", symbol("n"), 64, symbol("h"), symbol("w"))
    for stride in (2, 1):
        x = ops.Conv(x, weights(64, 64, 3, 3), (stride, stride), *[(1, 1)] * 3)
    graph, target, runs = graph_of(x), "cpu:x86-64-v4", []
    nncomp.compile(graph, target, hooks=[runs.append])
    text = format_graph(runs[-1].after, {})
    assert "WinogradBlocks" in text
    assert format_graph(default_pipeline().run(graph, target), {}) == text
    (selection,) = (run for run in runs if run.name == "select_schedules")
    assert format_graph(selection.rerun(99).after, {}) == format_graph(selection.after, {})


def _matrices(kernel):
    return expressions.LoadMatrices("float32", 1, kernel.allocate(1), 0, False)


FOR_A_GPU = {
    "Synchronize": lambda kernel: kernel.barrier(),
    "Copy": lambda kernel: kernel.copy(kernel.allocate(1), 0, X, (0,), None),
    "Allocate": lambda kernel: kernel.allocate_shared(1, "float32"),
    "LoadMatrices": lambda kernel: kernel.let(_matrices(kernel)),
}


@pytest.mark.parametrize("backend", ["llvm", "numba"])
@pytest.mark.parametrize("name", FOR_A_GPU)
def test_a_cpu_refuses_what_is_for_a_gpu(name, backend):
    class Misplaced(ops.Scheduled, ops.Softmax):
        def emit(self, kernel):
            with kernel.parallel([], 0):
                FOR_A_GPU[name](kernel)

    with pytest.raises(NncompError, match=f"uses {name}, which the"):
        nncomp.compile(graph_of(Misplaced(X, 0)), backend=backend)


def test_a_gpu_refuses_a_loop_with_a_condition():
    kernel = program_of(graph_of(-X), "cuda:sm_90").steps[0].kernel
    (phase,) = kernel.phases
    loop = dataclasses.replace(phase.tasks, body=[], condition=expressions.literal(0, "bool"))
    for statement in (loop, statements.Fence((), 0)):
        phase.tasks.body[:] = [statement]
        with pytest.raises(NncompError, match="CUDA back end does not have"):
            function_source("kernel", kernel, phase, [])
