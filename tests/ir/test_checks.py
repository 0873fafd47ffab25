"""Checks on data fail a run, on each target, though no output reads them."""

import numpy as np
import pytest
from support import assert_close, program_of, tensor, weights

import nncomp
from nncomp.frontend.common.op_builder import OpBuilder
from nncomp.frontend.common.translation import Subgraph
from nncomp.ir import Graph, evaluate, ops, symbol
from nncomp.ir.text import format_graph, parse_graph


def checked_graph():
    """No element may be NaN. If the first is positive, none may be above 5."""
    translation, x = OpBuilder(), tensor("x", symbol("n"), 4)
    translation.check(ops.IsNaN(x), "a {NaN} is 100%s wrong")

    def bounded(_, outer):
        translation.check(outer[0] > 5, "too large")
        return [outer[0] * 2]

    first = ops.pick(ops.pick(x, 0, 0), 0, 0)
    branches = Subgraph([x], bounded), Subgraph([x], lambda _, outer: [-outer[0]])
    y = translation("If", first > 0, then_branch=branches[0], else_branch=branches[1])
    return translation.graph([x], {"y": y})


def assert_checks(run):
    x = np.ones((3, 4), np.float32)
    assert_close(run(x), 2 * x)
    x[2, 1] = 6
    with pytest.raises(nncomp.NncompError, match="too large"):
        run(x)
    x[0, 0] = -1
    assert_close(run(x), -x)
    x[1, 3] = np.nan
    with pytest.raises(nncomp.NncompError, match=r"a \{NaN\} is 100%s wrong"):
        run(x)


def test_the_evaluator_checks_what_was_read_from_text():
    graph = parse_graph(format_graph(checked_graph()))
    assert_checks(lambda x: evaluate(graph, {"x": x})["y"])


@pytest.mark.parametrize("options", [{}, {"passes": []}])
def test_a_cpu_checks(options):
    assert_checks(nncomp.compile(checked_graph(), **options).load())


def test_a_gpu_checks(emulated_gpu):
    module = nncomp.compile(checked_graph(), "cuda:sm_80").load()
    assert_checks(lambda x: module(x).numpy())


def test_a_check_costs_one_kernel_or_if_it_is_sure_to_pass_none():
    x = tensor("x", symbol("n"), 4)
    checks = ops.check(x < 0, "negative"), ops.check(ops.IsNaN(weights(9)), "NaN")
    assert len(program_of(Graph([x], {"y": -x}, (), checks)).steps) == 2
