"""What the real compiler emits, run in the emulator; and that the emulator can be trusted."""

import functools
import re

import emulator
import numpy as np
import pytest
from emulator.memory import GlobalMemory
from gpu_checks import check
from quantized_cases import any_bytes, assert_exact
from support import assert_close, graph_of, random_array, random_inputs, tensor, weights

import nncomp
from nncomp.ir import ops, symbol


def layers():
    q, k, v = (tensor(name, symbol("n"), 64) for name in "qkv")
    image, filters = tensor("image", 2, 96, 9, 8), weights(72, 96, 3, 3, scale=0.1)
    return graph_of(
        ops.Softmax(q @ ops.swap_last_axes(k) / 8, 1) @ v,
        ops.Gelu(ops.Normalize(q, 1, 1e-5) @ weights(64, 200)),
        ops.Conv(image, filters, (1, 1), (1, 1), (1, 1), (1, 1), 1),
    )


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("cuda:sm_90", "float32"),
        ("cuda:sm_80", "bfloat16"),
        ("cuda:sm_75", "float16"),
        ("cuda:sm_90a", "float16"),
    ],
)
def test_products_attention_and_norms(emulated_gpu, target, precision):
    emulated_gpu.capability = (9, 0)
    check(graph := layers(), random_inputs(graph, n=150), target=target, precision=precision)


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)])
def test_a_product_of_bytes(emulated_gpu, capability):
    emulated_gpu.capability = capability
    x, w = tensor("x", 40, 160, dtype="uint8"), ops.constant(any_bytes((160, 72), "int8", 1))
    assert_exact(x @ w, x @ w, x, "cuda")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_that_a_float_holds_is_exact(emulated_gpu, dtype):
    limits = np.finfo(dtype)
    exact = [(2, n, 2.0**n) for n in range(limits.minexp, limits.maxexp)]
    for base in (3, -7, 10, 13):
        powers = [n for n in range(40) if abs(base) ** n < 2 ** (limits.nmant + 1)]
        exact += [(base / 4, n, base**n / 4**n) for n in powers]
        exact += [(base**4, n / 4, abs(base) ** n) for n in powers]
    special = 0.0, -0.0, 1, -1, 0.5, -2, 3, 1.1, -0.25, 4000, 1e30, np.inf, -np.inf, np.nan
    others = [(x, y, 0) for x in special for y in special]
    x, y, expected = np.array(exact + others, dtype).T.copy()
    graph = graph_of(ops.Pow(*(tensor(name, len(x), dtype=dtype) for name in "xy")))
    actual = nncomp.compile(graph, "cuda").load()(x, y).numpy()
    np.testing.assert_array_equal(actual[: len(exact)], expected[: len(exact)])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, x**y, 8 * limits.eps)


IMAGE = ops.Transpose(tensor("x", 2, 24, 12, 32), (0, 3, 1, 2))
AGAINST_THE_GRAIN = {
    "copy": IMAGE,
    "flatten": ops.Reshape(IMAGE, (2, 32 * 288)),
    "shared sums": ops.Reduce(ops.Transpose(tensor("x", 2, 64, 12, 32), (0, 3, 1, 2)), "sum", (2,)),
    "planes": ops.Conv(IMAGE, weights(32, 32, 1, 1), (1, 1), (1, 1), (0, 0), (0, 0)),
    "odd rows": tensor("x", 64, 32) @ weights(32, 127) + tensor("y", 64, 127),
}


@pytest.mark.parametrize("name", AGAINST_THE_GRAIN)
def test_warps_use_most_of_the_sectors_that_they_touch(emulated_gpu, monkeypatch, name):
    used, touched = [], []

    def watched(access):
        def call(memory, addresses, what, ordered=False):
            for warp in np.split(addresses, range(32, len(addresses), 32)):
                used.append(len({*warp}) * (what if isinstance(what, int) else what.shape[1]))
                touched.append(len({*(warp // 32)}) * 32)
            return access(memory, addresses, what, ordered)

        return call

    for method in ("load", "store"):
        monkeypatch.setattr(GlobalMemory, method, watched(getattr(GlobalMemory, method)))
    check(graph_of(AGAINST_THE_GRAIN[name]))
    assert sum(used) > 0.75 * sum(touched) > 0


@functools.cache
def wide_product():
    graph = graph_of(tensor("x", 4096, 384) @ weights(384, 256))
    return nncomp.compile(graph, "cuda:sm_90a", precision="float16")


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"bar\.sync\s+0;", "", "a race"),
        (r"cp\.async\.wait_group \d", "cp.async.wait_group 7", "a race"),
        (r"fence\.proxy\S+;", "", "no proxy fence"),
        (r"wgmma\.wait_group\S+ 0;", "", "race|awaited"),
        (r"griddepcontrol\.wait;", "", "before the wait"),
        (r"(st\.global\S+\s+\[%\w+)]", r"\1+4]", "not aligned"),
        (r"(st\.global\S+\s+\[%\w+)]", r"\1+1048576]", "out of bounds"),
        (r"%ctaid\.x", "0", "global memory is written by a launch that has used it"),
        (r"st\.global\S+\s+(\[%\w+])[^;]*;", r"\g<0> ld.global.u32 %r1, \1;", "is read by"),
    ],
)
def test_a_damaged_kernel_is_caught(emulated_gpu, monkeypatch, pattern, replacement, fault):
    emulated_gpu.capability, parse = (9, 0), emulator.parse
    monkeypatch.setattr(emulator, "parse", lambda text: parse(re.sub(pattern, replacement, text)))
    with pytest.raises(nncomp.NncompError):
        wide_product().load()(random_array((4096, 384)))
    assert re.search(fault, str(emulated_gpu.faults.pop()))


REGISTERS = r"wgmma.*}, \{"


@pytest.mark.filterwarnings("ignore:TRITON_")
@pytest.mark.parametrize(
    ("capability", "instruction", "transposed", "dtype"),
    [
        *((80, "mma.sync", transposed, "float16") for transposed in (False, True)),
        *((90, "wgmma", transposed, "float16") for transposed in (False, True)),
        (90, REGISTERS, False, "float16"),
        (80, "m16n8k32", True, "int8"),
    ],
)
def test_the_emulator_agrees_with_triton(
    monkeypatch, tmp_path, capability, instruction, transposed, dtype
):
    """Triton's kernels are known to be right on cards. So these instructions, their layouts and
    their descriptors mean in the emulator what they mean there."""
    triton = pytest.importorskip("triton")
    from triton import language
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def product(
        left, right, result, depth, transposed: language.constexpr, chained: language.constexpr
    ):
        side, part = language.arange(0, 128), language.arange(0, 64)
        sums = language.zeros((128, 128), result.dtype.element_ty)
        for start in range(0, depth, 64):
            rows = language.load(left + side[:, None] * depth + part[None, :] + start)
            if transposed:
                columns = language.load(right + side[None, :] * depth + part[:, None] + start)
            else:
                columns = language.load(right + (part[:, None] + start) * 128 + side[None, :])
            sums = language.dot(rows, columns, sums, out_dtype=sums.dtype)
        if chained:  # as in attention, with the left operand in registers
            again = language.load(right + side[:, None] * 128 + side[None, :])
            sums = language.dot(sums.to(again.dtype), again)
        language.store(result + side[:, None] * 128 + side[None, :], sums)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    narrow, wide, sum_type = ("*i8", "*i32", "i4") if dtype == "int8" else ("*fp16", "*fp32", "f4")
    types = dict(zip(product.arg_names, [narrow, narrow, wide, "i32", "constexpr", "constexpr"]))
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(4)}
    options = {"transposed": transposed, "chained": (chained := instruction == REGISTERS)}
    source = triton.compiler.ASTSource(product, types, options, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8})
    assert re.search(instruction, kernel.asm["ptx"])

    left, right = random_array((128, 320), dtype, 1), random_array((320, 128), dtype, 2)
    tensors = left, right.T.copy() if transposed else right, np.zeros((128, 128), sum_type)
    memory = {number << 32: x.view(np.uint8).ravel() for number, x in enumerate(tensors, 1)}
    functions = emulator.parse(kernel.asm["ptx"])
    emulator.launch(
        functions, "product", 1, 256, kernel.metadata.shared, [*memory, 320, 0, 0], memory
    )
    expected = left.astype(sum_type) @ right.astype(sum_type)
    if chained:
        expected = expected.astype(dtype).astype(sum_type) @ right[:128].astype(sum_type)
    assert_close(tensors[2], expected, 1e-3 if chained else 1e-5)
