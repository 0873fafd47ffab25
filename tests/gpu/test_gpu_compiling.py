"""The real CUDA compiler, which needs no GPU."""

import re
import zipfile

import numpy as np
import pytest
from elementwise_cases import assert_each_element, every_library_function, every_op_in
from quantized_cases import any_bytes
from support import graph_of, program_of, run_python, tensor, weights

import nncomp
from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import evaluate, ops
from nncomp.schedules.gpu import tiling
from nncomp.targets import GPUS

pytest.importorskip("numba_cuda", reason="needs nncomp's `cuda` extra")
from nncomp.codegen.cuda import machine


@pytest.fixture
def compiled(monkeypatch):
    """What the compiler gave for each kernel."""
    results, original = [], machine.compile_function

    def record(*arguments):
        results.append(original(*arguments))
        return results[-1]

    monkeypatch.setattr(machine, "compile_function", record)
    return results


def assert_in_registers(compiled):
    for kernel in compiled:
        assert kernel.cubin.startswith(b"\x7fELF")
        assert ".f64" not in kernel.ptx
        assert "mul.f32" not in kernel.ptx  # it could round in the emulator, and not on a card
        assert ".global.nc" not in kernel.ptx  # it could move above the wait for the kernel before
        assert re.findall(r"(\d+) bytes (?:stack frame|spill)", kernel.report) == ["0"] * 3


@pytest.mark.parametrize(
    ("make", "target"), [(small_cnn, "cuda:sm_80"), (lambda: small_transformer(1), "cuda:sm_90")]
)
def test_float32_is_float32_and_spills_nothing(compiled, tmp_path, make, target):
    nncomp.compile(make(), target).save(tmp_path / "model.nnc")
    assert_in_registers(compiled)
    assert not any("mma" in kernel.ptx for kernel in compiled)
    names = zipfile.ZipFile(tmp_path / "model.nnc").namelist()
    assert {name.rpartition(".")[2] for name in names} == {"cubin", "ptx", "py", "bin", "json"}


@pytest.mark.parametrize(
    ("precision", "target", "instructions"),
    [
        ("float32", "cuda:sm_80", ["fma.rn.f32"]),
        ("float16", "cuda:sm_80", ["mma.sync", "ldmatrix"]),
        ("bfloat16", "cuda:sm_80", ["mma.sync", "ldmatrix"]),
        ("bfloat16", "cuda:sm_90a", ["wgmma.mma_async"]),
    ],
)
def test_the_largest_tiles(compiled, precision, target, instructions):
    x, q = tensor("x", 4096, 1024), tensor("q", 2, 256, 128)
    attended = ops.Softmax(q @ ops.swap_last_axes(q), 2) @ q
    graph = graph_of(ops.Sigmoid(x @ weights(1024, 4096)), attended)
    nncomp.compile(graph, target, precision=precision)
    assert_in_registers(compiled)
    wanted = ["cp.async.cg", *instructions]
    assert sum(all(name in kernel.ptx for name in wanted) for kernel in compiled) == 2
    assert not any("Performance Loss" in kernel.report for kernel in compiled)
    steps = program_of(graph, target, precision).steps
    assert max(step.kernel.phases[0].shared_bytes for step in steps) <= 99 << 10


@pytest.mark.parametrize("target", ["cuda:sm_75", "cuda:sm_80", "cuda:sm_90a"])
def test_decoding_assembles_for_each_target(compiled, target):
    """numba takes most of the time, so the targets after sm_80 assemble its PTX."""
    integers = ops.constant(any_bytes((8, 32, 256), "uint8") % 16)
    matrix = ops.Dequantize(integers, weights(8, 1, 256), ops.constant(8, "uint8"))
    q = ops.Reshape(tensor("x", 1, 256) @ ops.Reshape(matrix, (256, 256)), (4, 1, 64))
    k, shown = tensor("k", 1, 999, 64), ops.Iota(999) < tensor("length", dtype="int64")
    nncomp.compile(
        graph_of(ops.Attention(q, k, k, q.like(0), shown, 0.1)), target, precision="float16"
    )
    later = [x.removeprefix("cuda:") for x in GPUS][2:] if target == "cuda:sm_80" else []
    compiled += [machine._assemble(kernel.ptx, name) for kernel in compiled for name in later]
    assert_in_registers(compiled)


@pytest.mark.parametrize(("target", "head"), [("sm_90a", 128), ("sm_90a", 256), ("sm_86", 256)])
def test_long_causal_attention(compiled, target, head):
    q, k, v = (tensor(name, 8, 2048, head, dtype="float16") for name in "qkv")
    earlier = ops.Iota(2048) <= ops.along(ops.Iota(2048), 0, 2)
    nncomp.compile(graph_of(ops.Attention(q, k, v, q.like(0), earlier, 0.1)), f"cuda:{target}")
    assert_in_registers(compiled)
    assert "Performance Loss" not in compiled[-1].report
    assert ("barrier.sync" in compiled[-1].ptx) == (head == 128)


def test_bytes_use_tensor_cores_and_asynchronous_copies(compiled):
    x = tensor("x", 8, 32, 32, 32, dtype="uint8")
    conv = ops.Conv(x, ops.constant(any_bytes((256, 32, 3, 3), "int8")), *[(1, 1)] * 4)
    nncomp.compile(graph_of(conv), "cuda:sm_80")
    assert_in_registers(compiled)
    assert "m16n8k32" in compiled[-1].ptx
    assert "ld.global" not in compiled[-1].ptx


@pytest.mark.parametrize(("depth", "width"), [(4096, 1024), (1024, 16384)])
def test_a_norm_of_the_most_splits(compiled, monkeypatch, depth, width):
    monkeypatch.setattr(tiling, "choose", lambda *_: ((64, 64, 64), 16, 3))
    graph = graph_of(ops.Normalize(tensor("x", 8, depth) @ weights(depth, width), 1, 1e-5))
    nncomp.compile(graph, "cuda:sm_90a", precision="float16")
    assert_in_registers(compiled)


def test_turing_rounds_to_bfloat16_and_keeps_nan_without_instructions_for_it(emulated_gpu):
    emulated_gpu.capability, x = (7, 5), tensor("x", 8)
    data = np.array([1 + 2**-8, 1 + 3 * 2**-8, -1.003, 3.4e38, np.inf, np.nan, 1e-40, -0.0], "f4")
    graph = graph_of(ops.Cast(x, "bfloat16"), ops.Maximum(x, -x * 2), ops.Minimum(x, x.like(1)))
    actual = nncomp.compile(graph, "cuda").load().run({"x": data})
    for name, expected in evaluate(graph, {"x": data}).items():
        np.testing.assert_array_equal(actual[name].numpy().astype("f4"), expected.astype("f4"))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "bfloat16", "float64"])
def test_every_elementwise_op(emulated_gpu, compiled, dtype):
    emulated_gpu.capability = (9, 0)
    assert_each_element(*every_op_in(dtype), "cuda:sm_90")
    assert len(compiled) > 15


def test_library_functions_stay_in_float32_and_in_registers(compiled):
    nncomp.compile(every_library_function()[0], "cuda:sm_90")
    assert len(compiled) == len(ops.LibraryFunction.functions)
    assert_in_registers(compiled)


def test_a_tensor_too_large_for_32_bit_indices():
    with pytest.raises(nncomp.NncompError, match="too many elements"):
        nncomp.compile(graph_of(-tensor("x", 1 << 16, 1 << 16)), "cuda:sm_90")


def test_compiling_with_a_numpy_that_has_no_row_stack():
    script = """
        import numpy
        vars(numpy).pop("row_stack", None)
        import nncomp
        from nncomp.examples import small_cnn
        graph = small_cnn()
        print(nncomp.compile(graph.with_outputs({"y": -graph.inputs[0]}), "cuda:sm_80").notes)
    """
    assert run_python(script) == "()"


def test_loading_imports_no_compiler(tmp_path):
    nncomp.compile(graph_of(-tensor("x", 4)), "cuda:sm_80").save(tmp_path / "model.nnc")
    script = """
        import sys
        from nncomp import runtime
        try:
            print(runtime.load_module(sys.argv[1])([1] * 4).device)
        except runtime.DeviceError as error:
            print(error)
        assert not {"numba", "llvmlite", "cuda"} & set(sys.modules)
    """
    assert "cuda:0" in run_python(script, tmp_path / "model.nnc")
