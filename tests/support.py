"""What many tests share: small models, and comparisons with the oracles."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import nncomp
from nncomp.ir import Graph, evaluate, format_graph, ops, verify
from nncomp.lowering.program import make_program
from nncomp.passes import default_pipeline
from nncomp.passes.cleanup import merge_duplicates
from nncomp.passes.pipeline import run_passes
from nncomp.passes.select import select_schedules
from nncomp.passes.settings import Settings
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.schedules.choices import Choices
from nncomp.targets import TARGETS, resolve_target

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"  # other people's files, which may be absent
_HOST = resolve_target("cpu")
RUNNABLE_TARGETS = ["cpu"] + [t.name for t in TARGETS if set(t.features) <= set(_HOST.features)]


def random_array(shape, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    if "float" in dtype:
        return np.asarray(random.standard_normal(shape)).astype(numpy_dtype(dtype))
    low, high = (0, 2) if dtype == "bool" else (0, 20) if dtype[0] == "u" else (-9, 10)
    return np.asarray(random.integers(low, high, shape)).astype(dtype)


def beside_a_wall(array, at_end=True):
    """A copy that ends or starts where memory does, so that a read beyond it is a crash."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (-(-array.nbytes // page) + 2) * page), np.uint8)
    for wall in (memory[:page], memory[-page:]):
        address = ctypes.c_void_p(wall.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = memory.size - page - array.nbytes if at_end else page
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def tensor(name, *shape, dtype="float32"):
    return ops.Input(name, dtype, shape)


def weights(*shape, seed=1, scale=1.0):
    return ops.constant(random_array(shape, seed=seed) * np.float32(scale), "float32")


def graph_of(*outputs):
    """The graph of these values, named y0, y1 and so on, with the inputs that they read."""
    named = {f"y{number}": value for number, value in enumerate(outputs)}
    return Graph([x for x in Graph([], named).values if isinstance(x, ops.Input)], named)


def random_inputs(graph, **sizes):
    return {
        x.label: random_array([sizes.get(str(n), n) for n in x.shape], x.dtype, seed)
        for seed, x in enumerate(graph.inputs, 100)
    }


def assert_close(actual, expected, tolerance=1e-5):
    """Integers exactly; floats relative to each element and to the tensor's largest."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = max(tolerance, {"float16": 4e-3, "bfloat16": 3e-2}.get(expected.dtype.name, 0))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * largest)


def assert_compiles(graph, *feeds, tolerance=1e-5, **options):
    """One artifact gives the evaluator's results for each of the feeds."""
    module = nncomp.compile(graph, **options).load(seed=0)
    for inputs in feeds or [random_inputs(graph)]:
        actual = module.run(inputs)
        for name, expected in evaluate(graph, inputs).items():
            assert_close(actual[name], expected, tolerance)
    return module


def lowered(graph, target="cpu", precision="float32"):
    settings = Settings(resolve_target(target), precision)
    return make_program({"main": graph}, default_pipeline(), settings)


def program_of(graph, target="cpu", precision="float32"):
    """Its one function."""
    return lowered(graph, target, precision).main


def assert_rewrites(run, before, after=None):
    """A pass turns one list of outputs into another, of equal results. By default it keeps them."""

    def text(graph):
        return format_graph(merge_duplicates(graph))

    graph = graph_of(*before)
    verify(found := run(graph))
    assert text(found) == text(graph.with_outputs(dict(zip(graph.outputs, after or before))))
    expected = evaluate(graph, inputs := random_inputs(graph))
    for name, actual in evaluate(found, inputs).items():
        assert_close(actual, expected[name])


def onnx_model(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n'
    return onnx.parser.parse_model(header + text)


def contrib_model(op_type, inputs, outputs=1, **attributes):
    """One com.microsoft node, and its feeds. An input is an array, a shape or None."""
    helper, names = onnx.helper, [f"x{n}" * (x is not None) for n, x in enumerate(inputs)]
    feeds = {
        name: random_array(x, seed=seed) / 2 if isinstance(x, tuple) else x
        for seed, (name, x) in enumerate(zip(names, inputs))
        if name
    }
    node = helper.make_node(
        op_type, names, [f"y{n}" for n in range(outputs)], domain="com.microsoft", **attributes
    )
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for n, x in feeds.items()
    ]
    graph = helper.make_graph(
        [node], "one", declared, map(helper.make_empty_tensor_value_info, node.output)
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    return model, feeds


def onnxruntime_outputs(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, inputs)))


def run_python(source, *arguments, **variables):
    """What a script prints in a new process, where a crash cannot take the tests with it."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | variables
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def scheduled(graph, target, **choices):
    chosen = Settings(resolve_target(target), choose=lambda _: Choices(**choices))
    return run_passes([select_schedules], graph, chosen)


def op_names(graph):
    return [value.op for value in graph.values]
