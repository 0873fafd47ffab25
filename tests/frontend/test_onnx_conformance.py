"""ONNX's own node tests, through `onnx.backend`. Each is right, or is listed as refused."""

import functools
import os
import re
import warnings
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from support import assert_close

import nncomp
from nncomp import onnx_backend
from nncomp.frontend.onnx.files import dtype_name
from nncomp.ir import evaluate

REFUSED = (Path(__file__).parents[1] / "data") / "refused_onnx_tests.txt"
NOT_INFERENCE = re.compile("training_dropout|bernoulli|random|image_decoder")
SIZED_BY_FIRST_INPUT = re.compile("^test_(constantofshape|range|[a-z]+window|melweight)")
SHARDS = 8


def has_ordinary_tensors(graph):
    try:
        return all(dtype_name(x.type.tensor_type.elem_type) for x in (*graph.input, *graph.output))
    except nncomp.NncompError:
        return False


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [
            case
            for case in load_model_tests(kind="node")
            if has_ordinary_tensors(case.model.graph) and not NOT_INFERENCE.search(case.name)
            if not any(node.domain for node in case.model.graph.node)
        ]


def is_compiled(case):
    """All are imported and evaluated. Compiling is slow, so a plain run does it for a sample."""
    one_in = 16 if "_expanded" in case.name else 4
    return not zlib.crc32(case.name.encode()) % one_in or bool(os.environ.get("NNCOMP_EXAMPLES"))


def may_set_a_shape(name, data):
    short_integers = data.dtype.kind == "i" and data.ndim <= 1 and data.size <= 16
    return short_integers or data.size == 1 or name in ("scales", "roi")


def run(case, feeds, constants):
    routes = [evaluate(nncomp.load(case.model, constants=constants), feeds).values()]
    if is_compiled(case):
        prepared = onnx_backend.prepare(case.model, constants=constants)
        routes.append(prepared.run(list(feeds.values())))
    return routes


def check(case):
    inputs, outputs = (
        [
            onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
            for x in arrays
        ]
        for arrays in case.data_sets[0]
    )
    feeds = dict(zip((x.name for x in case.model.graph.input), inputs))
    try:
        routes = run(case, feeds, {})
    except nncomp.NncompError:  # these tests feed axes and shapes that models hold as constants
        names = list(feeds)[not SIZED_BY_FIRST_INPUT.search(case.name) :]
        constants = {name: feeds.pop(name) for name in names if may_set_a_shape(name, feeds[name])}
        routes = run(case, feeds, constants)
    for results in routes:
        for actual, expected in zip(results, outputs, strict=True):
            assert_close(actual, expected, max(case.rtol, case.atol))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_standards_node_tests(shard):
    known, problems = set(REFUSED.read_text().split()), []
    assert len(known) < 0.05 * len(cases())
    for case in cases()[shard::SHARDS]:
        try:
            check(case)
            problems += [f"{case.name} is no longer refused"] * (case.name in known)
        except nncomp.NncompError as error:
            problems += [f"{case.name} is refused: {error}"] * (case.name not in known)
        except AssertionError as error:
            problems.append(f"{case.name} is wrong: {error}")
    assert not problems, "\n".join(problems)


def test_run_node():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["difference"])
    assert onnx_backend.run_node(node, [np.int32([5]), np.int32([7])])["difference"] == [-2]
    assert onnx_backend.supports_device("CPU")
