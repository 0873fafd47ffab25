"""Stand-ins for the intrinsics whose instructions sm_75 lacks."""

import itertools
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic

from nncomp.codegen.cuda import device
from nncomp.codegen.cuda.assembly import (
    FLOAT,
    INT32,
    assembly,
    element_address,
    intrinsics_in,
    lanes_of,
    packed,
)


@intrinsic
def copy_async(_: Any, target: Any, at: Any, source: Any, source_at: Any, wanted: Any) -> Any:
    """It has landed on return, so there is nothing to commit or to await."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> None:
        words = device.load_if(builder, args[2:], kind := ir.VectorType(INT32, 4), 16)
        address = builder.bitcast(element_address(builder, *args[:2]), kind.as_pointer())
        builder.store(words, address, align=16)

    return types.none(target, types.int32, source, types.int32, types.boolean), generate


def _extreme(name: str) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        (number,) = assembly(builder, f"{name}.f32 $0, $1, $2;", "=f,f,f", [FLOAT], *args)
        return builder.select(builder.fcmp_unordered("uno", *args), FLOAT(float("nan")), number)

    return intrinsic(lambda _, a, b: (types.float32(types.float32, types.float32), generate))


maximum, minimum = _extreme("max"), _extreme("min")


@intrinsic
def to_bfloat16(_: Any, x: Any) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        word = builder.bitcast(args[0], INT32)
        odd = builder.and_(builder.lshr(word, INT32(16)), INT32(1))
        nearest = builder.lshr(builder.add(builder.add(word, INT32(0x7FFF)), odd), INT32(16))
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        return builder.trunc(builder.select(is_nan, INT32(0x7FFF), nearest), ir.IntType(16))

    return types.uint16(types.float32), generate


def _lane_by_lane(convert: Any) -> Any:
    @intrinsic
    def conversion(typing: Any, floats: Any) -> Any:
        scalar = typing.resolve_function_type(
            kind := typing.resolve_value_type(convert), [floats.dtype], {}
        )

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            call = context.get_function(kind, scalar)
            halves = [call(builder, [lane]) for lane in lanes_of(builder, args[0])]
            return packed(context, builder, signature, halves)

        return types.UniTuple(types.uint16, floats.count)(floats), generate

    return conversion


pairs_to_float16, pairs_to_bfloat16 = map(_lane_by_lane, (device.to_float16, to_bfloat16))


def _multiplier(shape: str, kinds: str) -> Any:
    """16 x 16 sums from Ampere's registers, in pieces of half the depth and of 16 or 8 rows."""
    register, element, words = ("f", FLOAT, 2) if kinds.endswith("f32") else ("r", INT32, 1)
    counts = 2 * words, words, 1, 2 * words  # of the results, the two operands and the sums
    numbers = itertools.count()
    listed = ("{" + ", ".join(f"${next(numbers)}" for _ in range(n)) + "}" for n in counts)
    text = f"mma.sync.aligned.{shape}.row.col.{kinds} {', '.join(listed)};"
    letters = f"={register}", "r", "r", register
    constraints = ",".join(x for x, count in zip(letters, counts) for _ in range(count))

    @intrinsic
    def multiply(_: Any, left: Any, right: Any, total: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            a, b, sums = (lanes_of(builder, argument) for argument in args)
            for deep, across, down in itertools.product(range(2), range(2), range(0, 2, words)):
                own = slice(first := 4 * across + 2 * down, first + 2 * words)
                operands = *a[2 * deep + down :][:words], b[2 * across + deep], *sums[own]
                sums[own] = assembly(builder, text, constraints, [element] * counts[0], *operands)
            return packed(context, builder, signature, sums)

        return total(left, right, total), generate

    return multiply


mma_float16 = _multiplier("m16n8k8", "f32.f16.f16.f32")
mma_uint8 = _multiplier("m8n8k16", "s32.u8.s8.s32")

_nothing = intrinsic(lambda _: (types.none(), lambda *_: None))
NAMESPACE = intrinsics_in(globals()) | {
    name: _nothing for name in device.NAMESPACE if name.startswith(("commit_", "await_copies"))
}
