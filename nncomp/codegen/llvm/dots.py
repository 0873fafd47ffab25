"""Emits dot products of narrow types: each lane adds up the products within one 32-bit word."""

from collections.abc import Collection

from llvmlite import ir

from nncomp.codegen.llvm.abi import BYTE, INT32, call, lanes_of, splat
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.target import DOT_EXTENSIONS, MATRIX_EXTENSIONS, Target

_INT16 = ir.IntType(16)


class _BFloat(ir.Type):
    """LLVM's own type, which these instructions' signatures name and llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()
_INSTRUCTIONS = {
    "avx512bf16": "llvm.x86.avx512bf16.dpbf16ps.512",
    "avx512vnni": "llvm.x86.avx512.vpdpbusd.512",
    "avxvnni": "llvm.x86.avx512.vpdpbusd.256",
    "bf16": "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
    "dotprod": "llvm.aarch64.neon.sdot.v4i32.v16i8",
    "i8mm": "llvm.aarch64.neon.usdot.v4i32.v16i8",
}
_BYTE_PAIR_SUMS = {
    4: "llvm.x86.ssse3.pmadd.ub.sw.128",
    8: "llvm.x86.avx2.pmadd.ub.sw",
    16: "llvm.x86.avx512.pmaddubs.w.512",
}
_PAIR_SUMS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}


def extensions_used(kernels: Collection[Kernel], target: Target) -> tuple[str, ...]:
    primitives = {name: name for name in MATRIX_EXTENSIONS.values()}
    for dtype in DOT_EXTENSIONS:
        if extension := target.dot_extension(dtype):
            primitives[f"dot.{dtype}"] = extension
    return tuple(x for name, x in primitives.items() if any(k.mentions(name) for k in kernels))


def dot(
    builder: ir.IRBuilder,
    target: Target,
    kind: str,
    left: ir.Value,
    right: ir.Value,
    total: ir.Value,
) -> ir.Value:
    """With no extension for the type, uint8 on the left works anywhere, and int16 on x86."""
    lanes = lanes_of(total)
    words = [splat(builder, word, lanes) for word in (left, right)]
    if kind == "pmaddubsw":
        pairs, ones = ir.VectorType(_INT16, 2 * lanes), splat(builder, _INT16(1), 2 * lanes)
        operands = [builder.bitcast(word, ir.VectorType(BYTE, 4 * lanes)) for word in words]
        sums = call(builder, _BYTE_PAIR_SUMS[lanes], pairs, operands)
        return builder.add(total, call(builder, _PAIR_SUMS[lanes], total.type, [sums, ones]))
    if kind == "int16":
        operands = [builder.bitcast(word, ir.VectorType(_INT16, 2 * lanes)) for word in words]
        return builder.add(total, call(builder, _PAIR_SUMS[lanes], total.type, operands))
    if not (extension := target.dot_extension(kind)):
        assert kind == "uint8"
        return _dot_by_halves(builder, target, *words, total=total)
    elements = ir.VectorType(*((_BFLOAT, 2 * lanes) if kind == "bfloat16" else (BYTE, 4 * lanes)))
    operands = [builder.bitcast(word, elements) for word in words]
    return call(builder, _INSTRUCTIONS[extension], total.type, [total, *operands])


def _dot_by_halves(
    builder: ir.IRBuilder, target: Target, *words: ir.Value, total: ir.Value
) -> ir.Value:
    """The even bytes and then the odd ones, in 16 bits, where two products would saturate."""
    lanes = lanes_of(total)
    left, right = (builder.bitcast(word, ir.VectorType(_INT16, 2 * lanes)) for word in words)
    eight, low_byte = (splat(builder, _INT16(number), 2 * lanes) for number in (8, 255))
    for a, b in (
        (builder.and_(left, low_byte), builder.ashr(builder.shl(right, eight), eight)),
        (builder.lshr(left, eight), builder.ashr(right, eight)),
    ):
        if target.architecture == "x86_64":
            sums = call(builder, _PAIR_SUMS[lanes], total.type, [a, b])
        else:  # one product of a uint8 and an int8 fits in 16 bits
            pairwise, products = "llvm.aarch64.neon.saddlp", builder.mul(a, b)
            sums = call(
                builder, pairwise, ir.VectorType(INT32, lanes), [products], total.type, a.type
            )
        total = builder.add(total, sums)
    return total
