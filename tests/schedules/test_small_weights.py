"""Weights of 2, 4 or 8 bits that multiply floats."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from quantized_cases import quantized, random_bytes
from support import (
    RUNNABLE_TARGETS,
    assert_close,
    assert_compiles,
    contrib_model,
    graph_of,
    lowered,
    onnx_model,
    onnxruntime_outputs,
    program_of,
    random_array,
    random_inputs,
    tensor,
    weights,
)

import nncomp
from nncomp.ir import dims, evaluate, format_graph, ops, parse_graph
from nncomp.passes import default_pipeline


def with_constants(model, feeds, *variable):
    """The graph in which only these inputs vary, and their feeds."""
    constants = {name: x for name, x in feeds.items() if name not in variable}
    return nncomp.load(model, constants=constants), {name: feeds[name] for name in variable}


@pytest.mark.parametrize(
    ("bits", "rest"),
    [
        (4, [(6, 3)]),
        (4, [(18,), random_bytes(12)]),
        (4, [(6, 3), (6, 3)]),
        # With no zero points, since ONNX Runtime ignores them beside g_idx.
        (4, [(6, 3), None, random_bytes(48, limit=3).astype(np.int32)]),
        (8, [(6, 3), random_bytes(6, 3), None, (6,)]),
        (2, [(6, 3), random_bytes(6, 1)]),
        (2, [(6, 3)]),
    ],
    ids=["plain", "flat", "float zeros", "block of each row", "bias", "2 bits", "2 bits, plain"],
)
def test_matmul_of_few_bits(bits, rest):
    depth = 48 if len(rest) == 3 else 40
    inputs = [(2, 5, depth), random_bytes(6, 3, 2 * bits), *rest]
    model, feeds = contrib_model("MatMulNBits", inputs, K=depth, N=6, bits=bits, block_size=16)
    assert_close(evaluate(nncomp.load(model), feeds)["y0"], onnxruntime_outputs(model, feeds)["y0"])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_lookup_of_few_bits(bits, has_zeros):
    indices, zeros = np.int64([[0, 4], [-1, 5], [-6, 2]]), [random_bytes(5, -(-3 * bits // 8))]
    inputs = [random_bytes(5, 6 * bits), indices, (5, 3), *zeros[:has_zeros]]
    model, feeds = contrib_model("GatherBlockQuantized", inputs, bits=bits, block_size=16)
    assert_close(evaluate(nncomp.load(model), feeds)["y0"], onnxruntime_outputs(model, feeds)["y0"])


def four_bit_model(node, kind, blocks):
    model = onnx_model(f"g (int64[3] at) => (float[M, N] y) {{ {node} }}", 21)
    model.opset_import[1].domain = "com.microsoft"
    code, lowest = getattr(onnx.TensorProto, kind), -8 * (kind == "INT4")
    for name, shape in {"w": (33, 35), "zero": blocks}.items():
        numbers = random_bytes(*shape, limit=16).astype(np.int8) + lowest
        narrow = numbers.astype(onnx.helper.tensor_dtype_to_np_dtype(code))
        model.graph.initializer.append(onnx.numpy_helper.from_array(narrow, name))
    model.graph.initializer.append(onnx.numpy_helper.from_array(random_array(blocks), "scale"))
    return model


@pytest.mark.parametrize("kind", ["INT4", "UINT4"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "node",
    [
        "DequantizeLinear <block_size = 16, axis = {}> (w, scale, zero)",
        "com.microsoft.GatherBlockQuantized <block_size = 16, quantize_axis = {}> (w, at, scale)",
        "com.microsoft.GatherBlockQuantized <block_size = 16, quantize_axis = {}, gather_axis = 1>"
        " (w, at, scale, zero)",
    ],
)
def test_weights_of_a_4_bit_type(tmp_path, node, axis, kind):
    model = four_bit_model(f"y = {node.format(axis)}", kind, (33, 3) if axis else (3, 35))
    feeds = {"at": np.int64([32, -20, 0])}
    expected = onnxruntime_outputs(model, feeds)["y"]
    assert_close(evaluate(nncomp.load(model), feeds)["y"], expected)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert_close(evaluate(nncomp.load(tmp_path / "model.onnx"), feeds)["y"], expected)


def test_a_4_bit_type_keeps_its_range():
    nodes = """x = DequantizeLinear <block_size = 16> (w, scale, zero)
        wide = Add (x, x)
        q = QuantizeLinear <block_size = 16> (wide, scale, zero)
        y = DequantizeLinear <block_size = 16> (q, scale, zero)"""
    model, feeds = four_bit_model(nodes, "INT4", (33, 3)), {"at": np.int64([0, 0, 0])}
    assert_close(evaluate(nncomp.load(model), feeds)["y"], onnxruntime_outputs(model, feeds)["y"])


def ops_in(program):
    return {op for step in program.steps for op in step.ops}


@given(
    st.sampled_from([256, 250, 592, 1024]),
    st.integers(263, 290),
    st.fixed_dictionaries(
        {
            "bits": st.sampled_from([4, 8, 2]),
            "block": st.sampled_from([32, 16, 256, 1024]),
            "signed": st.booleans(),
            "zeros": st.booleans(),
            "stated": st.booleans(),
            "dtype": st.sampled_from(["float32", "float16"]),
        }
    ),
    st.sampled_from([dims.symbol("rows"), 1, 2, 7, 140]),
    st.sampled_from(RUNNABLE_TARGETS),
)
def test_products_of_any_size(depth, columns, options, rows, target):
    x = tensor("x", 1, rows, depth, dtype=options["dtype"])
    graph = graph_of(ops.Maximum(x @ quantized(depth, columns, **options) + 1, 0))
    feeds = [random_inputs(graph, rows=count) for count in (1, 2, 3, 4, 5, 139)]
    module = assert_compiles(graph, *feeds, target=target)
    assert "UnpackingMatMul" in {op for step in module._variant["steps"] for op in step["ops"]}


def test_weights_stay_small_in_the_artifact(tmp_path):
    inputs = [(1, 512), random_bytes(512, 16, 16), (512, 16)]
    model, feeds = contrib_model("MatMulNBits", inputs, K=512, N=512, block_size=32)
    graph, variable = with_constants(model, feeds, "x0")
    nncomp.compile(graph).save(tmp_path / "model.nnc")
    assert (tmp_path / "model.nnc").stat().st_size < 512 * 512
    actual = nncomp.runtime.load_module(tmp_path / "model.nnc").run(variable)["y0"]
    assert_close(actual, onnxruntime_outputs(model, feeds)["y0"])


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (quantized(256, 256, block=8), {}),
        (quantized(64, 64), {}),
        (ops.swap_last_axes(quantized(256, 256)), {}),
        (quantized(256, 256), {"target": "cpu:x86-64-v4+avx512bf16", "precision": "bfloat16"}),
    ],
    ids=["short blocks", "few weights", "blocks of columns", "faster arithmetic"],
)
def test_other_weights_become_floats_at_compile_time(weights, options):
    found = ops_in(program_of(graph_of(tensor("x", 8, weights.shape[0]) @ weights), **options))
    assert found.isdisjoint({"UnpackingMatMul", "Gather", "Sub", "Mul"}), found


def test_shared_weights_are_stored_once():
    shared, y = quantized(256, 256), tensor("x", 8, 256)
    for _ in range(12):
        y = ops.Tanh(y @ shared)
    assert sum(x.nbytes for x in lowered(graph_of(y)).weights) < 5 * 256 * 256


def test_a_tied_table_stays_in_bytes_for_both_its_uses():
    scales = ops.Constant(random_array((300, 1)))
    table = ops.Dequantize(ops.Constant(random_bytes(300, 256)), scales, ops.constant(9, "uint8"))
    y = ops.Gather(table, tensor("at", 3, dtype="int64"), 0) @ ops.swap_last_axes(table)
    assert sum(x.nbytes for x in lowered(graph_of(y)).weights) < 3 * 300 * 256


@pytest.mark.parametrize("axis", [0, 1])
def test_a_table_stays_in_bytes(axis):
    scales = ops.Constant(random_array((300, 1), "float16"))
    table = ops.Dequantize(ops.Constant(random_bytes(300, 256)), scales, ops.constant(9, "uint8"))
    graph = graph_of(ops.Gather(ops.widened(table), tensor("at", 2, 3, dtype="int64"), axis))
    assert sum(x.nbytes for x in lowered(graph).weights) < 2 * 300 * 256
    assert_compiles(graph)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("reader", ["product", "integers", "transpose", "lookup", "rounding"])
def test_no_rule_takes_blocks_for_a_broadcast(reader, axis):
    shape, zero = [(8, 256), (256, 8)][axis], ops.constant(3, "uint8")
    numbers, x = ops.Constant(random_bytes(256, 256)), tensor("x", 256, 256)
    rounded = ops.Quantize(x, x.like(0.5), zero)
    real = ops.Dequantize(
        rounded if reader == "rounding" else numbers, weights(*shape), zero, axis, 32
    )
    y = {
        "product": x @ real,
        "integers": ops.Dequantize(rounded, x.like(0.5), zero) @ real,
        "transpose": x @ ops.swap_last_axes(real),
        "lookup": ops.Gather(real, tensor("at", 5, dtype="int64"), 0),
        "rounding": real,
    }[reader]
    graph = graph_of(y)
    found, inputs = default_pipeline()[:"settle_loops"].run(graph), random_inputs(graph)
    assert_close(evaluate(found, inputs)["y0"], evaluate(graph, inputs)["y0"])


def test_stated_bits_choose_the_kernel_unless_a_weight_needs_more():
    def bits_of(real):
        graph = default_pipeline()[:"settle_loops"].run(graph_of(tensor("x", 1, 256) @ real))
        return next(x.bits for x in graph.values if x.op == "QuantizedMatMul")

    narrow, wide = (quantized(256, 256, bits, stated=True) for bits in (2, 8))
    assert [bits_of(replace(narrow, bits=bits)) for bits in (0, 4)] == [2, 4]
    assert bits_of(replace(wide, bits=4)) == 8


def test_text_of_a_dequantize_without_blocks_parses():
    graph = graph_of(quantized(32, 2))
    text = format_graph(graph)
    assert ", 0, 0, 4)" in text
    parsed = parse_graph(text.replace(", 0, 0, 4)", ")"))
    assert_close(evaluate(parsed, {})["y0"], evaluate(graph, {})["y0"])


@pytest.mark.parametrize(("level", "op"), [(4, "DotMatMul"), (1, "UnpackingMatMul")])
def test_the_accuracy_level_chooses_the_arithmetic(level, op):
    inputs = [(3, 500), random_bytes(200, 16, 16), (200, 16), random_bytes(200, 8)]
    attributes = {"K": 500, "N": 200, "block_size": 32, "accuracy_level": level}
    model, feeds = contrib_model("MatMulNBits", inputs, **attributes)
    graph, variable = with_constants(model, feeds, "x0")
    assert op in ops_in(program_of(graph))
    actual = nncomp.compile(graph).load().run(variable)["y0"]
    assert_close(actual, onnxruntime_outputs(model, feeds)["y0"], 1e-2 if level == 4 else 1e-5)
