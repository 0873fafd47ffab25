"""Products and attention in matrix registers: on the CPU if it has them, and else emulated."""

import itertools
import math

import hosts
import numpy as np
import pytest
import strategies
from hypothesis import assume, given
from hypothesis import strategies as st
from strategies import maybe_symbolic, positive_sizes
from support import (
    assert_close,
    assert_compiles,
    beside_a_wall,
    graph_of,
    lowered,
    onnx_model,
    program_of,
    random_array,
    random_inputs,
    run_python,
    tensor,
    weights,
)

import nncomp
from nncomp import runtime
from nncomp.codegen import link
from nncomp.codegen.llvm import amx
from nncomp.codegen.llvm.build import emit_module
from nncomp.codegen.llvm.objects import Objects
from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import evaluate, ops, symbol
from nncomp.passes import default_pipeline
from nncomp.runtime import executable
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.peak import peak_loop
from nncomp.targets import resolve_target
from nncomp.tools import profiling
from nncomp.tools.tuning import Tuner

AMX = "cpu:x86-64-v4+amx-bf16+amx-int8"
# The tests' floats are bfloat16 already, so this precision rounds nothing.
OPTIONS = {"target": AMX, "precision": "bfloat16"}
LACKING = set(resolve_target(AMX).extensions) - set(resolve_target("cpu").extensions)
on_the_cpu = pytest.mark.skipif(bool(LACKING), reason="needs a CPU with AMX")
left_types = st.sampled_from(["bfloat16", "uint8"])


def emulate(patch, folder):
    if LACKING - {"amx-bf16", "amx-int8"}:
        pytest.skip("the code around emulated AMX needs AVX-512 with bfloat16 and VNNI")
    hosts.run(folder, "cc", "-c", "-O2", "-fPIC", "-fwrapv", hosts.DATA / "amx.c")
    for name in amx.INSTRUCTIONS:
        patch.setitem(amx.INSTRUCTIONS, name, f"emulated_{name.replace('-', '_')}")
    extra, features = str(folder / "amx.o"), executable.host_features
    patch.setattr(link, "link", lambda cc, code: link._shared_object(cc, "m.o", code, extra, "-lm"))
    patch.setattr(executable, "host_features", lambda support: features(support) | LACKING)


@pytest.fixture(scope="module")
def runnable(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if LACKING:
            emulate(patch, tmp_path_factory.mktemp("amx"))
        yield


def operand(x):
    return ops.widened(x) if x.dtype == "bfloat16" else x


def right_operand(left_type, *shape, constant=True):
    dtype = "int8" if left_type == "uint8" else left_type
    if not constant:
        return operand(tensor("w", *shape, dtype=dtype))
    return operand(ops.constant(random_array(shape, dtype, 1) * 14, dtype))


def feeds(graph, **sizes):
    return {
        name: beside_a_wall(x * 13 if x.dtype == np.uint8 else x)
        for name, x in random_inputs(graph, **sizes).items()
    }


def uses_matrices(graph, op="MatrixMatMul", precision="bfloat16"):
    return any(op in step.ops for step in program_of(graph, AMX, precision).steps)


def check(y, *sizes, tolerance=1e-5, **options):
    graph = graph_of(y)
    inputs = (feeds(graph, n=size) for size in sizes)
    module = assert_compiles(graph, *inputs, tolerance=tolerance, **OPTIONS, **options)
    return any(x.startswith("amx") for x in module._variant["features"])


@given(st.data(), left_types, positive_sizes, positive_sizes, positive_sizes, st.booleans())
def test_matmul(runnable, data, dtype, rows, depth, columns, constant):
    rows, depth, n = rows + 2, 2 * depth + 13, symbol("n")
    symbolic = data.draw(st.sampled_from([None, 0, *[1, 2] * (not constant)]))
    sizes = [rows, depth, columns]
    shape = [n if axis == symbolic else size for axis, size in enumerate(sizes)]
    x = operand(tensor("x", 3, *shape[:2], dtype=dtype))
    w = right_operand(dtype, *data.draw(st.sampled_from([(), (3,)])), *shape[1:], constant=constant)
    assume(check(x @ w, sizes[symbolic or 0], 0, 1, 16, 35))


@given(st.data(), left_types, st.sampled_from([1, 2, 3]), st.sampled_from([1, 2]), positive_sizes)
def test_convolution(runnable, data, dtype, rank, groups, filters):
    window, shape = data.draw(strategies.windows(rank))
    channels = data.draw(st.sampled_from([3, 24, 33, 64, 80]))
    width = shape[-1] + data.draw(st.sampled_from([7, 16, 33]))
    size = symbol("n", shape[-1]) if data.draw(st.booleans()) else width
    x = operand(tensor("x", 2, groups * channels, *shape[:-1], size, dtype=dtype))
    w = right_operand(dtype, groups * filters, channels, *window.taps)
    y = ops.Conv(x, w, window.strides, window.dilations, window.before, window.after, groups)
    assume(check(y, width, shape[-1]))


@pytest.mark.parametrize("dtype", ["bfloat16", "uint8"])
def test_many_blocks_of_rows_and_panels(runnable, dtype):
    x = operand(tensor("x", symbol("n"), 160, dtype=dtype))
    assert check(x @ right_operand(dtype, 160, 70), 1, 129, 1111)


@pytest.mark.parametrize("dtype", ["bfloat16", "uint8"])
def test_rows_that_are_not_evenly_spaced(runnable, dtype):
    x = ops.Slice(tensor("x", 3, 9, 40, dtype=dtype), 1, 1, 7)
    assert check(operand(x) @ right_operand(dtype, 40, 20), 0)


@pytest.mark.parametrize("left_out", ["assign_layouts", "fuse", "pack_weights"])
def test_without_a_pass(runnable, left_out):
    x = operand(tensor("x", 1, 24, 5, 19, dtype="bfloat16"))
    y = ops.Conv(x, right_operand("bfloat16", 20, 24, 3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    assert check(y, 0, passes=[x for x in default_pipeline() if x.name != left_out])


def test_an_infinity_reaches_only_its_own_row(runnable):
    graph = graph_of(
        operand(tensor("x", 17, 74, dtype="bfloat16")) @ right_operand("bfloat16", 74, 9)
    )
    inputs = feeds(graph)
    inputs["x"][8, 0], inputs["x"][9, -1] = np.inf, np.nan
    assert uses_matrices(graph)
    assert_compiles(graph, inputs, **OPTIONS)


@given(st.data(), positive_sizes, positive_sizes, st.sampled_from([2, 40, 64]), st.booleans())
def test_attention(runnable, data, queries, width, depth, causal):
    keys = data.draw(positive_sizes | st.sampled_from([128, 197, 300]))
    length, queries = maybe_symbolic(data.draw, "n", keys), queries + 8
    q, k, v = (
        operand(tensor(name, 2, *shape, dtype="bfloat16"))
        for name, *shape in (("q", queries, depth), ("k", length, depth), ("v", length, width))
    )
    scores = q @ ops.swap_last_axes(k) / math.sqrt(depth) + tensor("bias", length)
    if causal:
        visible = ops.Iota(length) <= ops.Reshape(ops.Iota(queries), (queries, 1))
        scores = ops.Where(visible, scores, scores.like(-math.inf))
    y = ops.Softmax(scores, 2) @ v
    assert uses_matrices(graph_of(y), "MatrixAttention")
    check(y, keys, 1, 131, tolerance=5e-3)


@pytest.mark.parametrize("head", [6, 512])
def test_attention_to_no_keys_and_to_hidden_ones(runnable, head):
    q, k, v = (
        operand(tensor(name, length, head, dtype="bfloat16"))
        for name, length in (("q", 130), ("k", symbol("n")), ("v", symbol("n")))
    )
    scores = q @ ops.swap_last_axes(k) / math.sqrt(head) + tensor("bias", 130, symbol("n"))
    graph = graph_of(ops.Softmax(scores, 1) @ v)
    assert uses_matrices(graph, "MatrixAttention")
    hidden = feeds(graph, n=300)
    hidden["bias"][:70, :200] = hidden["bias"][64:, 100:] = hidden["bias"][5] = -np.inf
    assert_compiles(graph, feeds(graph, n=0), hidden, tolerance=5e-3, **OPTIONS)


def test_whole_models(runnable):
    cnn, transformer = small_cnn(), small_transformer()
    options = OPTIONS | {"tolerance": 2e-2}
    assert_compiles(cnn, random_inputs(cnn, batch=2), **options)
    lengths = (random_inputs(transformer, batch=2, length=n) for n in (1, 19, 64))
    assert_compiles(transformer, *lengths, **options)


def test_what_would_leave_the_registers_empty_stays_in_vectors():
    def product(rows, dtype="bfloat16"):
        return graph_of(operand(tensor("x", rows, 64, dtype=dtype)) @ right_operand(dtype, 64, 64))

    assert uses_matrices(product(8))
    assert not uses_matrices(product(1))
    assert not uses_matrices(product(8, "float32"), precision="float32")


@pytest.fixture
def product():
    return graph_of(
        operand(tensor("x", 20, 64, dtype="bfloat16")) @ right_operand("bfloat16", 64, 40)
    )


def test_a_cpu_without_amx_refuses_or_takes_another_variant(product, tmp_path):
    if hosts.NATIVE != "x86_64":
        pytest.skip("needs an x86-64 compiler")
    nncomp.compile(product, [AMX, "cpu:x86-64-v2"], precision="bfloat16").save(
        tmp_path / "both.nnc"
    )
    nncomp.compile(product, **OPTIONS).save(tmp_path / "amx.nnc")
    features = executable.host_features
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "host_features", lambda x: features(x) - {"amx-bf16"})
        assert runtime.load_module(tmp_path / "both.nnc")._variant["target"] == "cpu:x86-64-v2"
        with pytest.raises(nncomp.NncompError, match="lacks: amx-bf16"):
            runtime.load_module(tmp_path / "amx.nnc")


@pytest.mark.skipif(hosts.NATIVE != "x86_64", reason="needs an x86-64 CPU")
def test_a_process_that_linux_refuses_takes_another_variant(product, tmp_path):
    artifact = nncomp.compile(product, [AMX, "cpu:x86-64-v2"], precision="bfloat16")
    artifact.save(tmp_path / "both.nnc")
    script = """
        import ctypes, sys
        from nncomp.runtime import executable, load_module, loading

        stack = ctypes.create_string_buffer(8192)  # a CPU without AMX is refused anyway
        record = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
        assert ctypes.CDLL(None).sigaltstack(record, None) == 0
        features = loading.read_manifest(sys.argv[1])["variants"][0]["features"]
        executable.host_features = lambda _: set(features)
        print("amx-bf16" in features, load_module(sys.argv[1])._variant["target"])
    """
    assert run_python(script, tmp_path / "both.nnc") == "True cpu:x86-64-v2"


@on_the_cpu
def test_a_c_program_gets_permission_by_itself(tmp_path):
    x = tensor("x", 20, 64)
    graph = graph_of(x @ right_operand("bfloat16", 64, 40))
    inputs, artifact = random_inputs(graph), nncomp.compile(graph, **OPTIONS)
    target, output = hosts.run_exported(tmp_path, artifact, inputs)
    assert target == "cpu:x86-64-v4+amx-bf16"
    assert_close(output.reshape(20, 40), evaluate(graph, inputs)["y0"], 1e-2)


@on_the_cpu
def test_a_process_that_linux_refuses_gets_an_error(product, tmp_path):
    nncomp.compile(product, **OPTIONS).save(tmp_path / "model.nnc")
    script = """
        import ctypes, sys, ml_dtypes, numpy
        from nncomp import runtime

        stack = ctypes.create_string_buffer(8192)  # too small for a signal's copy of the registers
        record = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
        assert ctypes.CDLL(None).sigaltstack(record, None) == 0
        try:
            runtime.load_module(sys.argv[1])(numpy.ones((20, 64), ml_dtypes.bfloat16))
        except runtime.NncompError as error:
            print(error)
    """
    assert "does not let this process use AMX" in run_python(script, tmp_path / "model.nnc")


@on_the_cpu
@pytest.mark.parametrize("dtype", ["bfloat16", "uint8"])
def test_the_emulator_agrees_with_the_cpu(dtype, monkeypatch, tmp_path):
    graph = graph_of(operand(tensor("x", 41, 80, dtype=dtype)) @ right_operand(dtype, 80, 40))
    real = nncomp.compile(graph, **OPTIONS).load()(**(inputs := feeds(graph)))
    emulate(monkeypatch, tmp_path)
    assert_close(nncomp.compile(graph, **OPTIONS).load()(**inputs), real.numpy(), 1e-6)


@on_the_cpu
def test_a_profile_measures_the_peak_of_the_matrix_registers(product, monkeypatch):
    module, loops = nncomp.compile(product, **OPTIONS).load(), []
    monkeypatch.setattr(profiling, "peak_loop", lambda *x: loops.append(peak_loop(*x)) or loops[-1])
    (step,) = nncomp.profile(module, feeds(product), seconds=0).steps
    assert (step.ops, step.flops) == (("MatrixMatMul",), 2 * 20 * 64 * 40)
    assert [loop.op for loop in loops] == ["MatrixPeakLoop"]


@on_the_cpu
def test_a_tuning_cache_from_before_amx_still_serves_float32(tmp_path, monkeypatch):
    graph = graph_of(tensor("x", 64, 128) @ weights(128, 64))
    timed, cache, before = [], tmp_path / "tuning.json", "cpu:x86-64-v4+avx512bf16+avx512vnni"
    monkeypatch.setattr(Tuner, "_fastest", lambda _, node: timed.append(node) or Choices(1))
    counts = []
    for target, precision in itertools.product((before, AMX), ("float32", "bfloat16")):
        assert_compiles(graph, target=target, precision=precision, tune=cache, tolerance=2e-2)
        counts.append(len(timed))
    assert counts == [1, 2, 2, 3]


def test_a_loops_body_may_be_all_that_uses_amx(runnable):
    model = onnx_model("""g (uint8[n, 16, 64] x, int8[64, 32] w) => (int32[n, 16, 32] y) {
        y = Scan <num_scan_inputs = 1, body = b (uint8[16, 64] rows) => (int32[16, 32] product) {
            product = MatMulInteger(rows, w)
        }> (x)
    }""")
    emit_module(lowered(nncomp.load(model), AMX), objects := Objects(resolve_target(AMX)))
    assert "arch_prctl" in objects.module.globals
    x, w = np.full((3, 16, 64), 255, np.uint8), np.full((64, 32), -128, np.int8)
    y = nncomp.compile(model, AMX).load()(x, w)
    assert_close(y, np.full((3, 16, 32), 255 * -128 * 64, np.int32))
