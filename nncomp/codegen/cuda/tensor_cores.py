"""The intrinsics that multiply matrices: `mma.sync` for a warp, and `wgmma` for four."""

import itertools
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic

from nncomp.codegen.cuda.assembly import (
    FLOAT,
    INT32,
    INT64,
    assembly,
    intrinsics_in,
    lanes_of,
    packed,
    shared_address,
    statement,
)


def _matrix_loader(modifier: str) -> Any:
    @intrinsic
    def load(_: Any, pointer: Any, offset: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
            address = shared_address(builder, *args)
            words = assembly(builder, text, "=r,=r,=r,=r,r,~{memory}", [INT32] * 4, address)
            return packed(context, builder, signature, words)

        return types.UniTuple(types.int32, 4)(pointer, types.int32), generate

    return load


def _multiplier(depth: int, kinds: str) -> Any:
    """`kinds` are the types of the result, the two operands and the earlier sums."""
    register, element = ("f", FLOAT) if kinds.endswith("f32") else ("r", INT32)
    text = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.{kinds} "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )

    @intrinsic
    def multiply(_: Any, left: Any, right: Any, total: Any) -> Any:
        """16 x 16 sums, as two instructions side by side."""

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            (a, b, c), sums = (lanes_of(builder, argument) for argument in args), []
            for half in range(2):
                operands = *a, *b[2 * half : 2 * half + 2], *c[4 * half : 4 * half + 4]
                constraints = ",".join([f"={register}"] * 4 + ["r"] * 6 + [register] * 4)
                sums += assembly(builder, text, constraints, [element] * 4, *operands)
            return packed(context, builder, signature, sums)

        return total(left, right, total), generate

    return multiply


load_matrices, load_matrices_transposed = _matrix_loader(""), _matrix_loader(".trans")
mma_float16 = _multiplier(16, "f32.f16.f16.f32")
mma_bfloat16 = _multiplier(16, "f32.bf16.bf16.f32")
mma_uint8 = _multiplier(32, "s32.u8.s8.s32")


@intrinsic
def swizzle(_: Any, offset: Any) -> Any:
    """Where a 16-bit element of a swizzled buffer lies."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        return builder.xor(args[0], builder.and_(builder.lshr(args[0], INT32(3)), INT32(0b111000)))

    return types.int32(types.int32), generate


@intrinsic
def describe_matrix(_: Any, pointer: Any, offset: Any, panel: Any) -> Any:
    """Its fields count in 16 bytes: the address at bit 0, the step from panel to panel at bit 16,
    and the step over eight rows at bit 32. Bit 62 says that rows are swizzled over 128 bytes."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        start = builder.lshr(shared_address(builder, args[0], INT32(0)), INT32(4))
        start = builder.add(builder.and_(start, INT32(0x3FFF)), builder.shl(args[2], INT32(16 - 3)))
        low = builder.add(start, builder.lshr(args[1], INT32(3)))
        return builder.or_(builder.zext(low, INT64), INT64(1 << 62 | 64 << 32))

    return types.int64(pointer, types.int32, types.int32), generate


def _in_place(
    builder: ir.IRBuilder, text: str, sums: ir.Value, *operands: ir.Value, reads: bool = True
) -> list[ir.Value]:
    """The sums keep their registers, which the tensor cores write behind the compiler's back."""
    count, earlier = sums.type.count, lanes_of(builder, sums) if reads else []
    given = ["l" if x.type == INT64 else "r" for x in operands]
    constraints = ["=f"] * count + given + [*map(str, range(len(earlier))), "~{memory}"]
    return assembly(builder, text, ",".join(constraints), [FLOAT] * count, *operands, *earlier)


def _registers(first: int, count: int) -> str:
    return f"{{{', '.join(f'${first + number}' for number in range(count))}}}"


def _group_multiplier(kind: str, transposed: bool, first: bool) -> Any:
    @intrinsic
    def multiply(_: Any, lefts: Any, rights: Any, total: Any) -> Any:
        sums, described = total.count, lefts.dtype == types.int64
        text = "wgmma.fence.sync.aligned;\n"
        for step in range(rights.count):
            left = f"${sums + step}" if described else _registers(sums + 4 * step, 4)
            # Whether to add to the sums; negate neither operand; transpose no described left one,
            # and the right one unless its rows run along the depth, the instruction's own order.
            flags = [int(step > 0 or not first), 1, 1, *([0] if described else []), 1 - transposed]
            text += (
                f"wgmma.mma_async.sync.aligned.m64n{2 * sums}k16.f32.{kind}.{kind} "
                f"{_registers(0, sums)}, {left}, ${sums + lefts.count + step}, "
                f"{', '.join(map(str, flags))};\n"
            )
        text += "wgmma.commit_group.sync.aligned;"

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            operands = *lanes_of(builder, args[0]), *lanes_of(builder, args[1])
            results = _in_place(builder, text, args[2], *operands, reads=not first)
            return packed(context, builder, signature, results)

        return total(lefts, rights, total), generate

    return multiply


def _awaiter(pending: int) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        sums = _in_place(builder, f"wgmma.wait_group.sync.aligned {pending};", args[0])
        return packed(context, builder, signature, sums)

    return intrinsic(lambda _, total: (total(total), generate))


await_product_0, await_product_1 = _awaiter(0), _awaiter(1)
await_products1 = statement("wgmma.wait_group.sync.aligned 1;")
publish = statement("fence.proxy.async.shared::cta;")

NAMESPACE = intrinsics_in(globals()) | {
    f"wgmma_{dtype}{order}_{mode}": _group_multiplier(kind, bool(order), mode == "first")
    for dtype, kind in (("float16", "f16"), ("bfloat16", "bf16"))
    for order, mode in itertools.product(("", "_transposed"), ("add", "first"))
}
