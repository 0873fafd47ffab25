"""Products of rows in int8 blocks and quantised weights, on each kind of dot instruction."""

import dataclasses
import re

import hosts
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import ir
from quantized_cases import quantized
from support import assert_close, graph_of, program_of, random_array, tensor, weights

import nncomp
from nncomp import driver
from nncomp.codegen.llvm import abi, dots, kernels
from nncomp.ir import evaluate, format_graph, ops, parse_graph, symbol
from nncomp.ir.ops.quantized import LONGEST_WEIGHTS
from nncomp.passes import default_pipeline
from nncomp.targets import resolve_target
from nncomp.tools.samples import relative_error

WIDE = "cpu:x86-64-v4+avx512vnni"
AMX = "cpu:x86-64-v4+amx-int8"
ROWS = 1, 2, 3, 4, 5, 6, 7, 15, 16, 37, 0


def rounded_product(rows, right, block):
    return graph_of(ops.RoundToInt8(tensor("x", rows, right.shape[0]), block) @ right)


def ops_of(module):
    return {op for step in module._variant["steps"] for op in step["ops"]}


def exact_rows(count, depth, block):
    """Each block is small integers times a power of two, beside one 127: no target rounds them."""
    random = np.random.default_rng(count)
    x = random.integers(-15, 16, (count, depth)).astype(np.float32)
    x[:, ::16], x[:, 1::16] = 0, 0
    x[:, ::block] = random.choice([-127, 127], x[:, ::block].shape)
    return np.ldexp(x, random.integers(-3, 4, (count, depth)).repeat(block, 1)[:, :depth])


def assert_exact(graph, module, block, counts=ROWS):
    (x,), (y,) = graph.inputs, graph.outputs.values()
    matrix = evaluate(graph_of(y.right), {})["y0"].astype(np.float64)
    for count in counts:
        rows = exact_rows(count, x.shape[1], block)
        assert_close(module(rows), (rows @ matrix).astype(np.float32))


def by_column(depth, columns):
    integers = ops.constant(np.rint(18 * random_array((depth, columns))), "int8")
    return ops.Dequantize(integers, weights(1, columns), integers.like(0))


FORMATS = {
    "int8": (by_column(200, 75), 64),
    "int4": (quantized(96, 75, 4, 32, stated=True), 32),
    "zero points": (quantized(96, 21, 4, 32, zeros=True, stated=True), 32),
}


@given(
    st.integers(33, 600),
    st.integers(1, 90),
    st.sampled_from([2, 4]),
    st.sampled_from([16, 32, 128]),
    st.booleans(),
    st.sampled_from([1, 3, 11, 140]),
    st.sampled_from(["cpu", "cpu:x86-64-v2"] if hosts.NATIVE == "x86_64" else ["cpu"]),
)
def test_sums_of_few_bits_are_exact(depth, columns, bits, block, zeros, rows, target):
    right = quantized(depth, columns, bits, block, zeros=zeros, stated=True)
    graph = rounded_product(rows, right, min(block, 32))
    module = nncomp.compile(graph, target).load()
    assert "DotMatMul" in ops_of(module)
    assert_exact(graph, module, min(block, 32), [rows])


@pytest.mark.parametrize("name", FORMATS)
def test_any_number_of_rows(name):
    graph = rounded_product(symbol("rows"), *FORMATS[name])
    module = nncomp.compile(graph).load()
    assert "DotMatMul" in ops_of(module)
    assert_exact(graph, module, FORMATS[name][1])


def generic_dot(caller, target, kind, left, right, total):
    """VPDPBUSD, as its manual defines it. It is a call, since LLVM is slow to inline so many."""
    assert kind == "uint8"
    lanes, words = abi.lanes_of(total), total.type
    if not (function := caller.module.globals.get("generic_dot")):
        function = ir.Function(caller.module, ir.FunctionType(words, [words] * 3), "generic_dot")
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder, (unsigned, signed, result) = (
            ir.IRBuilder(function.append_basic_block()),
            function.args,
        )
        for byte in range(4):
            up, down = (abi.splat(builder, abi.INT32(n), lanes) for n in (8 * byte, 24))
            a, b = builder.shl(unsigned, up), builder.shl(signed, up)
            result = builder.add(result, builder.mul(builder.lshr(a, down), builder.ashr(b, down)))
        builder.ret(result)
    return caller.call(function, [abi.splat(caller, x, lanes) for x in (left, right, total)])


def load_emulated(graph, name, patch, folder, **options):
    """The target's schedules in this CPU's instructions."""
    if hosts.NATIVE != "x86_64":
        pytest.skip("needs x86-64")
    host, target = resolve_target("cpu"), resolve_target(name)
    target = dataclasses.replace(target, features=host.features, name=host.name)
    patch.setattr(driver, "resolve_target", lambda _: target)
    patch.setattr(dots, "dot", generic_dot)
    patch.setattr(dots, "extensions_used", lambda *_: ())
    patch.setattr(kernels._Body, "_fence", lambda *_: None)
    hosts.emulate_amx(patch, folder)
    return nncomp.compile(graph, **options).load()


@pytest.mark.parametrize(("target", "op"), [(WIDE, "DotMatMul"), (AMX, "MatrixDotMatMul")])
@pytest.mark.parametrize("name", FORMATS)
def test_avx512_and_amx_emulated(monkeypatch, tmp_path, target, op, name):
    right, block = FORMATS[name]
    block = 128 if name == "int8" else block
    graph = rounded_product(symbol("rows") if name == "int8" else 37, right, block)
    module = load_emulated(graph, target, monkeypatch, tmp_path)
    assert op in ops_of(module)
    assert_exact(graph, module, block, ROWS if name == "int8" else [37])


def convolution(channels=64, stride=1):
    x = tensor("x", 2, channels, 7, 9)
    return graph_of(ops.Conv(x, weights(40, channels, 3, 3), (stride, 1), (1, 2), (1, 0), (1, 2)))


def assert_convolves(graph, module):
    x = random_array(graph.inputs[0].shape)
    assert 1e-3 < relative_error(module(x).numpy(), evaluate(graph, {"x": x})["y0"]) < 0.02


@pytest.mark.parametrize(("channels", "stride"), [(64, 1), (40, 2), (96, 1)])
def test_a_convolution_rounds_each_pixel_once(channels, stride):
    graph = convolution(channels, stride)
    assert_convolves(graph, nncomp.compile(graph, quantize="int8").load())
    scheduled = default_pipeline()[:"pack_weights"].run(graph, quantize="int8")
    (rows,) = (x for x in scheduled.values if x.op == "Int8Rows")
    assert rows.x.shape[1] < 2 * channels


def test_a_convolution_on_amx_emulated(monkeypatch, tmp_path):
    module = load_emulated(graph := convolution(), AMX, monkeypatch, tmp_path, quantize="int8")
    assert "MatrixDotMatMul" in ops_of(module)
    assert_convolves(graph, module)


@pytest.mark.parametrize(
    ("target", "instruction", "extensions"),
    [
        (WIDE, r"vpdpbusd\s.*zmm", ["avx512vnni"]),
        ("cpu:x86-64-v3+avxvnni", r"vpdpbusd\s.*ymm", ["avxvnni"]),
        (AMX, "tdpbsud", ["amx-int8"]),
    ],
)
def test_the_real_instructions_assemble(tmp_path, target, instruction, extensions):
    if hosts.NATIVE != "x86_64":
        pytest.skip("needs x86-64")
    artifact = nncomp.compile(rounded_product(18, *FORMATS["int4"]), target, dump=tmp_path / "d")
    assert re.search(instruction, (tmp_path / "d/model.s").read_text())
    artifact.save(tmp_path / "model.nnc")
    (variant,) = nncomp.runtime.loading.read_manifest(tmp_path / "model.nnc")["variants"]
    assert set(extensions) <= set(variant["features"])


@pytest.mark.parametrize("extensions", ["", "+dotprod", "+i8mm"])
def test_arm_emulated(tmp_path, extensions):
    hosts.need("qemu-aarch64")
    x, right = tensor("x", 7, 128), quantized(128, 21, 4, 32, zeros=True, stated=True)
    rights = by_column(128, 21), right, quantized(128, 21, 4, 32, stated=True)
    graph = graph_of(sum((ops.RoundToInt8(x, 32) @ y for y in rights), x.like(0)))
    nncomp.compile(graph, f"cpu:aarch64{extensions}").save(path := tmp_path / "model.nnc")
    rows = exact_rows(7, 128, 32)
    expected = rows @ sum(evaluate(graph_of(y), {})["y0"] for y in rights)
    cpu = "max" if extensions else "cortex-a72"
    assert_close(hosts.run_unpacked(tmp_path, path, rows, expected, "aarch64", cpu), expected)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_no_sum_saturates(mode):
    """Each row is one of the columns, so that every product has the same sign."""
    random = np.random.default_rng(0)
    signs = random.choice(np.float32([-1, 1]), (256, 16))
    sparse = (np.arange(256)[:, None] % 64 < np.arange(1, 17)).astype(np.float32)
    matrix = np.hstack([signs, np.ones_like(signs), sparse, -sparse])
    graph = graph_of(tensor("x", 64, 256) @ ops.Constant(matrix))
    actual = nncomp.compile(graph, quantize=mode).load()(matrix.T.copy()).numpy()
    expected = matrix.T @ matrix
    assert np.abs(actual - expected).max() < (0.03 if mode == "int8" else 0.1) * 256
    np.testing.assert_allclose(actual.diagonal(), expected.diagonal(), 0.03)


def test_weights_that_could_saturate_stay_off_the_16_bit_sums():
    integers = ops.constant(np.full((128, 32), LONGEST_WEIGHTS // 2), "int8")
    real = ops.Dequantize(integers, weights(1, 32), integers.like(0))
    graph = rounded_product(3, real, 64)
    assert "DotMatMul" not in {op for x in program_of(graph, "cpu:x86-64-v3").steps for op in x.ops}
    x = np.ones((3, 128), np.float32)
    assert_close(nncomp.compile(graph).load()(x), evaluate(graph, {"x": x})["y0"])


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_odd_rows_keep_to_themselves(mode):
    matrix = random_array((2200, 48))
    matrix[:, 5] = matrix[:128] = 0
    graph = graph_of(tensor("x", 9, 2200) @ ops.Constant(matrix))
    module = nncomp.compile(graph, quantize=mode).load()
    x = np.tile(random_array((1, 2200)), (9, 1))
    x[1, 700], x[2, 2199], x[3, 300], x[4] = np.nan, np.inf, -np.inf, 0
    x[5] *= 2.0**100
    x[6] *= 2.0**-100
    x[7, 3] = 1e6  # its weights are zero, so only its own block could suffer
    y = module(x).numpy()
    assert np.isnan(y[1:4]).all() and not y[4].any() and not y[[0, *range(4, 9)], 5].any()
    np.testing.assert_array_equal(y[[7, 8]], y[[0, 0]])
    assert_close(y[5] * 2.0**-100, y[0])
    assert_close(y[6] * 2.0**100, y[0])
    assert relative_error(y[0], x[0] @ matrix) < (0.02 if mode == "int8" else 0.1)


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", WIDE, "cpu:aarch64+dotprod"])
@pytest.mark.parametrize("name", FORMATS)
def test_the_scheduled_graph_evaluates_and_prints(target, name):
    graph = rounded_product(5, *FORMATS[name])
    scheduled = parse_graph(format_graph(default_pipeline().run(graph, target)))
    inputs = {"x": exact_rows(5, graph.inputs[0].shape[1], FORMATS[name][1])}
    assert_close(evaluate(scheduled, inputs)["y0"], evaluate(graph, inputs)["y0"])
