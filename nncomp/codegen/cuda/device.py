"""What generated source calls, as numba intrinsics. `simulator` has the same names in NumPy."""

import itertools
import operator
from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import libdevice, types
from numba.cuda.extending import intrinsic

from nncomp.codegen.cuda.assembly import (
    FLOAT,
    INT32,
    INT64,
    SHARED_SPACE,
    assembly,
    element_address,
    global_address,
    intrinsics_in,
    lanes_of,
    packed,
    shared_address,
    statement,
)

# Arithmetic


@intrinsic
def select(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    kind = types.unliteral(if_true)
    return kind(types.boolean, kind, kind), lambda _, builder, __, args: builder.select(*args)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        kind = ir.FunctionType(args[0].type, [args[0].type] * 3)
        return builder.call(
            builder.module.declare_intrinsic("llvm.fma", [args[0].type], kind), args
        )

    return a(a, b, c), generate


@intrinsic
def each(typing: Any, function: Any, operands: Any) -> Any:
    """A function of each lane. numba's time grows with a source's length, and this is one call."""
    kinds = [x.dtype if isinstance(x, types.UniTuple) else x for x in operands]
    count = max(x.count for x in operands if isinstance(x, types.UniTuple))
    scalar = typing.resolve_function_type(function, kinds, {})

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        given = [lanes_of(builder, builder.extract_value(args[1], n)) for n in range(len(kinds))]
        call = context.get_function(function, scalar)
        columns = zip(*(lanes * (count // len(lanes)) for lanes in given))
        return packed(context, builder, signature, [call(builder, column) for column in columns])

    return types.UniTuple(scalar.return_type, count)(function, operands), generate


def _integer_operation(signed: str, unsigned: str) -> Any:
    @intrinsic
    def operation(_: Any, a: Any, b: Any) -> Any:
        name = signed if a.signed else unsigned
        return a(a, a), lambda _, builder, __, args: getattr(builder, name)(*args)

    return operation


quotient, remainder = _integer_operation("sdiv", "udiv"), _integer_operation("srem", "urem")


@intrinsic
def unsigned_quotient(_: Any, a: Any, b: Any) -> Any:
    return types.int32(types.int32, types.int32), lambda _, builder, __, args: builder.udiv(*args)


@intrinsic
def bitcast(_: Any, x: Any, like: Any) -> Any:
    return like(x, like), lambda _, builder, __, args: builder.bitcast(args[0], args[1].type)


def _conversion(text: str, constraints: str, result: Any, operand: Any) -> Any:
    @intrinsic
    def conversion(_: Any, x: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
            return assembly(builder, text, constraints, [context.get_value_type(result)], *args)[0]

        return result(operand), generate

    return conversion


to_float16 = _conversion("cvt.rn.f16.f32 $0, $1;", "=h,f", types.uint16, types.float32)
to_bfloat16 = _conversion("cvt.rn.bf16.f32 $0, $1;", "=h,f", types.uint16, types.float32)
exp2 = _conversion("ex2.approx.ftz.f32 $0, $1;", "=f,f", types.float32, types.float32)
from_float16 = _conversion("cvt.f32.f16 $0, $1;", "=f,h", types.float32, types.uint16)


def _extreme(name: str) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        return assembly(builder, f"{name}.NaN.f32 $0, $1, $2;", "=f,f,f", [FLOAT], *args)[0]

    return intrinsic(lambda _, a, b: (types.float32(types.float32, types.float32), generate))


maximum, minimum = _extreme("max"), _extreme("min")


def _pair_conversion(kind: str) -> Any:
    @intrinsic
    def conversion(_: Any, floats: Any) -> Any:
        """An even number of lanes, two to an instruction."""

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            lanes, text, halves = lanes_of(builder, args[0]), f"cvt.rn.{kind}x2.f32 $0, $2, $1;", []
            for pair in zip(lanes[::2], lanes[1::2]):
                (word,) = assembly(builder, text, "=r,f,f", [INT32], *pair)
                both = builder.bitcast(word, ir.VectorType(ir.IntType(16), 2))
                halves += [builder.extract_element(both, INT32(number)) for number in range(2)]
            return packed(context, builder, signature, halves)

        return types.UniTuple(types.uint16, floats.count)(floats), generate

    return conversion


pairs_to_float16, pairs_to_bfloat16 = _pair_conversion("f16"), _pair_conversion("bf16")


@intrinsic
def as_words(_: Any, halves: Any) -> Any:
    """Each two 16-bit lanes as one of 32 bits."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        lanes, words = lanes_of(builder, args[0]), []
        for pair in zip(lanes[::2], lanes[1::2]):
            both = ir.VectorType(ir.IntType(16), 2)(ir.Undefined)
            for number, half in enumerate(pair):
                both = builder.insert_element(both, half, INT32(number))
            words.append(builder.bitcast(both, INT32))
        return packed(context, builder, signature, words)

    return types.UniTuple(types.int32, halves.count // 2)(halves), generate


def _unpacker(width: int) -> Any:
    """A conversion runs at an eighth of the speed of a sum. So each integer stays where it is in
    its half of the word, under the exponent that makes its lowest bit worth 1."""

    @intrinsic
    def unpack(_: Any, words: Any, zero: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            floats = []
            for word, start in itertools.product(lanes_of(builder, args[0]), range(0, 32, width)):
                half, shift = builder.lshr(word, INT32(start // 16 * 16)), start % 16
                operands = half, INT32(2**width - 1 << shift), INT32(127 + 23 - shift << 23)
                text = "lop3.b32 $0, $1, $2, $3, 0xEA;"  # (a & b) | c
                (bits,) = assembly(builder, text, "=r,r,r,r", [INT32], *operands)
                offset = builder.fadd(args[1], FLOAT(2.0 ** (23 - shift)))
                floats.append(builder.fsub(builder.bitcast(bits, FLOAT), offset))
            return packed(context, builder, signature, floats)

        count = words.count if isinstance(words, types.UniTuple) else 1
        return types.UniTuple(types.float32, count * 32 // width)(words, types.float32), generate

    return unpack


unpack_4, unpack_8 = _unpacker(4), _unpacker(8)


@intrinsic
def from_bfloat16(_: Any, x: Any) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        return builder.bitcast(builder.shl(builder.zext(args[0], INT32), INT32(16)), FLOAT)

    return types.float32(types.uint16), generate


# Memory


@intrinsic
def shared_memory(_: Any, start: Any, like: Any) -> Any:
    """A pointer to elements like `like`, `start` bytes into the block's shared memory."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        module, byte = builder.module, ir.IntType(8)
        if "shared" not in module.globals:
            memory = ir.GlobalVariable(module, ir.ArrayType(byte, 0), "shared", SHARED_SPACE)
            memory.linkage, memory.align = "external", 1024
        first = builder.gep(module.globals["shared"], [INT32(0), args[0]])
        return builder.bitcast(
            builder.addrspacecast(first, byte.as_pointer()), args[1].type.as_pointer()
        )

    return types.CPointer(like)(types.int32, like), generate


def load_if(builder: ir.IRBuilder, args: Any, kind: ir.Type, alignment: int) -> ir.Value:
    """Aligned neighbours as one access, or zeros without any."""
    pointer, offset, wanted = args
    before = builder.block
    with builder.if_then(wanted):
        address = builder.bitcast(element_address(builder, pointer, offset), kind.as_pointer())
        loaded = builder.load(address, align=alignment)
    merged = builder.phi(kind)
    merged.add_incoming(loaded, loaded.parent)
    merged.add_incoming(kind(None), before)
    return merged


def _loader(count: int) -> Any:
    @intrinsic
    def load(_: Any, pointer: Any, offset: Any, wanted: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            element = args[0].type.pointee
            kind = ir.VectorType(element, count) if count > 1 else element
            merged = load_if(builder, args, kind, count * pointer.dtype.bitwidth // 8)
            if count == 1:
                return merged
            lanes = [builder.extract_element(merged, INT32(number)) for number in range(count)]
            return packed(context, builder, signature, lanes)

        result = types.UniTuple(pointer.dtype, count) if count > 1 else pointer.dtype
        return result(pointer, types.int32, types.boolean), generate

    return load


load1, load2, load4, load8 = map(_loader, (1, 2, 4, 8))


@intrinsic
def store(_: Any, pointer: Any, offset: Any, value: Any, wanted: Any) -> Any:
    count = value.count if isinstance(value, types.BaseTuple) else 1

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> None:
        stored = args[2]
        if count > 1:
            stored = ir.VectorType(args[0].type.pointee, count)(ir.Undefined)
            for number, element in enumerate(lanes_of(builder, args[2])):
                stored = builder.insert_element(stored, element, INT32(number))
            if pointer.dtype.bitwidth == 16:  # as the words that conversions give
                stored = builder.bitcast(
                    stored, ir.VectorType(INT32, count // 2) if count > 2 else INT32
                )
        with builder.if_then(args[3]):
            address = builder.bitcast(element_address(builder, *args[:2]), stored.type.as_pointer())
            builder.store(stored, address, align=count * pointer.dtype.bitwidth // 8)

    elements = types.UniTuple(pointer.dtype, count) if count > 1 else pointer.dtype
    return types.none(pointer, types.int32, elements, types.boolean), generate


@intrinsic
def report(_: Any, errors: Any, check: Any, first: Any, second: Any) -> Any:
    """The first thread to fail writes its check's number plus one, and two values."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> None:
        swap = builder.cmpxchg(args[0], INT64(0), builder.add(args[1], INT64(1)), "monotonic")
        with builder.if_then(builder.extract_value(swap, 1)):
            for position, value in enumerate(args[2:], 1):
                builder.store(value, element_address(builder, args[0], INT32(position)))

    return types.none(errors, *[types.int64] * 3), generate


@intrinsic
def copy_async(_: Any, target: Any, at: Any, source: Any, source_at: Any, wanted: Any) -> Any:
    """Start to copy 16 bytes to shared memory, or to write zeros there."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> None:
        address = global_address(builder, args[2], args[3])  # not read, unless it is wanted
        size = builder.select(args[4], INT32(16), INT32(0))
        operands = shared_address(builder, *args[:2]), address, size
        text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
        assembly(builder, text, "r,l,r,~{memory}", [], *operands)

    return types.none(target, types.int32, source, types.int32, types.boolean), generate


@intrinsic
def prefetch(_: Any, pointer: Any, offset: Any, size: Any) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> None:
        address = global_address(builder, *args[:2])
        assembly(builder, "cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r", [], address, args[2])

    return types.none(pointer, types.int32, types.int32), generate


meet = statement("barrier.sync 0;")
commit_copies = statement("cp.async.commit_group;")
follow_launch = statement("griddepcontrol.wait; griddepcontrol.launch_dependents;")


# Warps

_BY_NUMBER, _BUTTERFLY = 0, 3  # NVVM's modes of a shuffle


def _shuffled(builder: ir.IRBuilder, mode: int, value: ir.Value, operand: ir.Value) -> ir.Value:
    kind = ir.FunctionType(ir.LiteralStructType([INT32, ir.IntType(1)]), [INT32] * 5)
    function = builder.module.declare_intrinsic("llvm.nvvm.shfl.sync", [INT32], kind)
    word = builder.bitcast(value, INT32)
    result = builder.call(function, [INT32(-1), INT32(mode), word, operand, INT32(31)])
    return builder.bitcast(builder.extract_value(result, 0), value.type)


@intrinsic
def shuffle(_: Any, value: Any, distance: Any) -> Any:
    """The value of the thread whose number differs from this one's by the bits of `distance`."""
    return value(value, types.int32), lambda _, b, __, args: _shuffled(b, _BUTTERFLY, *args)


@intrinsic
def uniform(_: Any, value: Any) -> Any:
    return value(value), lambda _, b, __, args: _shuffled(b, _BY_NUMBER, args[0], INT32(0))


NAMESPACE: dict[str, Any] = {
    **{name: value for name, value in vars(types).items() if isinstance(value, types.Number)},
    **intrinsics_in(globals()),
    **{f"await_copies{count}": statement(f"cp.async.wait_group {count};") for count in range(12)},
    **{"cuda": cuda, "libdevice": libdevice, "operator": operator, "barrier": cuda.syncthreads},
    **{"inf": float("inf"), "nan": float("nan")},
}
