"""The intrinsics that multiply matrices: `mma.sync` for a warp, and `wgmma` for four."""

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


def _in_place(builder: ir.IRBuilder, text: str, sums: ir.Value, *words: ir.Value) -> list[ir.Value]:
    """The sums keep their registers, which the tensor cores write behind the compiler's back."""
    count = sums.type.count
    constraints = ["=f"] * count + ["l"] * len(words) + [*map(str, range(count)), "~{memory}"]
    operands = *words, *lanes_of(builder, sums)
    return assembly(builder, text, ",".join(constraints), [FLOAT] * count, *operands)


def _group_multiplier(kind: str, transposed: bool) -> Any:
    @intrinsic
    def multiply(_: Any, lefts: Any, rights: Any, total: Any) -> Any:
        registers = ", ".join(f"${number}" for number in range(total.count))
        # After the descriptors: add to the sums, negate neither operand, and transpose the right
        # one unless its rows run along the depth, which is the instruction's own order.
        steps = "".join(
            f"wgmma.mma_async.sync.aligned.m64n{2 * total.count}k16.f32.{kind}.{kind} "
            f"{{{registers}}}, ${at}, ${at + lefts.count}, 1, 1, 1, 0, {int(not transposed)};\n"
            for at in range(total.count, total.count + lefts.count)
        )
        text = f"wgmma.fence.sync.aligned;\n{steps}wgmma.commit_group.sync.aligned;"

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            words = *lanes_of(builder, args[0]), *lanes_of(builder, args[1])
            return packed(context, builder, signature, _in_place(builder, text, args[2], *words))

        return total(lefts, rights, total), generate

    return multiply


@intrinsic
def await_product(_: Any, total: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        sums = _in_place(builder, "wgmma.wait_group.sync.aligned 0;", args[0])
        return packed(context, builder, signature, sums)

    return total(total), generate


await_products1 = statement("wgmma.wait_group.sync.aligned 1;")
publish = statement("fence.proxy.async.shared::cta;")

NAMESPACE = intrinsics_in(globals()) | {
    f"wgmma_{dtype}{'_transposed' * transposed}": _group_multiplier(kind, transposed)
    for dtype, kind in (("float16", "f16"), ("bfloat16", "bf16"))
    for transposed in (False, True)
}
