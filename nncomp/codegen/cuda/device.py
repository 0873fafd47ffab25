"""What generated source calls, as numba intrinsics. `simulator` has the same names in NumPy."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import libdevice, types
from numba.cuda.extending import intrinsic

_INT16, _INT32, _INT64, _FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_SHARED_SPACE = 3


def _assembly(
    builder: ir.IRBuilder,
    text: str,
    constraints: str,
    results: Sequence[ir.Type],
    *arguments: ir.Value,
) -> list[ir.Value]:
    """Volatile, since most of these talk to other threads or touch memory behind LLVM's back."""
    kind = (
        ir.LiteralStructType(results) if results[1:] else results[0] if results else ir.VoidType()
    )
    signature = ir.FunctionType(kind, [argument.type for argument in arguments])
    result = builder.asm(signature, text, constraints, arguments, not text.startswith("cvt"))
    return (
        [builder.extract_value(result, n) for n in range(len(results))] if results[1:] else [result]
    )


def _lanes(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    count = value.type.count if isinstance(value.type, ir.ArrayType) else 0
    return [builder.extract_value(value, number) for number in range(count)] or [value]


def _result(
    context: Any, builder: ir.IRBuilder, signature: Any, lanes: Sequence[ir.Value]
) -> ir.Value:
    return context.make_tuple(builder, signature.return_type, lanes) if lanes[1:] else lanes[0]


def _element_address(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.gep(pointer, [offset], inbounds=True)


def _shared_address(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    generic = _element_address(builder, pointer, offset)
    shared = builder.addrspacecast(generic, generic.type.pointee.as_pointer(_SHARED_SPACE))
    return builder.ptrtoint(shared, _INT32)


# Arithmetic


@intrinsic
def select(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    kind = types.unliteral(if_true)
    return kind(types.boolean, kind, kind), lambda _, builder, __, args: builder.select(*args)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Any operand may be a tuple of lanes."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        operands = [_lanes(builder, argument) for argument in args]
        count, kind = max(map(len, operands)), operands[0][0].type
        function = builder.module.declare_intrinsic(
            "llvm.fma", [kind], ir.FunctionType(kind, [kind] * 3)
        )
        columns = zip(*(lanes * (count // len(lanes)) for lanes in operands))
        return _result(context, builder, signature, [builder.call(function, x) for x in columns])

    return next((x for x in (a, b, c) if isinstance(x, types.UniTuple)), a)(a, b, c), generate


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
            return _assembly(builder, text, constraints, [context.get_value_type(result)], *args)[0]

        return result(operand), generate

    return conversion


to_float16 = _conversion("cvt.rn.f16.f32 $0, $1;", "=h,f", types.uint16, types.float32)
to_bfloat16 = _conversion("cvt.rn.bf16.f32 $0, $1;", "=h,f", types.uint16, types.float32)
from_float16 = _conversion("cvt.f32.f16 $0, $1;", "=f,h", types.float32, types.uint16)


@intrinsic
def from_bfloat16(_: Any, x: Any) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        return builder.bitcast(builder.shl(builder.zext(args[0], _INT32), _INT32(16)), _FLOAT)

    return types.float32(types.uint16), generate


# Memory


@intrinsic
def shared_memory(_: Any, start: Any, like: Any) -> Any:
    """A pointer to elements like `like`, `start` bytes into the block's shared memory."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        module, byte = builder.module, ir.IntType(8)
        if "shared" not in module.globals:
            memory = ir.GlobalVariable(module, ir.ArrayType(byte, 0), "shared", _SHARED_SPACE)
            memory.linkage, memory.align = "external", 16
        first = builder.gep(module.globals["shared"], [_INT32(0), args[0]])
        return builder.bitcast(
            builder.addrspacecast(first, byte.as_pointer()), args[1].type.as_pointer()
        )

    return types.CPointer(like)(types.int32, like), generate


def _loader(count: int) -> Any:
    @intrinsic
    def load(_: Any, pointer: Any, offset: Any, wanted: Any) -> Any:
        """Aligned neighbours as one access, or zeros without any."""

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            element, before = args[0].type.pointee, builder.block
            kind = ir.VectorType(element, count) if count > 1 else element
            with builder.if_then(args[2]):
                address = builder.bitcast(_element_address(builder, *args[:2]), kind.as_pointer())
                loaded = builder.load(address, align=count * pointer.dtype.bitwidth // 8)
            merged = builder.phi(kind)
            merged.add_incoming(loaded, loaded.parent)
            merged.add_incoming(kind(None), before)
            if count == 1:
                return merged
            lanes = [builder.extract_element(merged, _INT32(number)) for number in range(count)]
            return _result(context, builder, signature, lanes)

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
            for number, element in enumerate(_lanes(builder, args[2])):
                stored = builder.insert_element(stored, element, _INT32(number))
        with builder.if_then(args[3]):
            address = builder.bitcast(
                _element_address(builder, *args[:2]), stored.type.as_pointer()
            )
            builder.store(stored, address, align=count * pointer.dtype.bitwidth // 8)

    elements = types.UniTuple(pointer.dtype, count) if count > 1 else pointer.dtype
    return types.none(pointer, types.int32, elements, types.boolean), generate


@intrinsic
def report(_: Any, errors: Any, check: Any, first: Any, second: Any) -> Any:
    """The first thread to fail writes its check's number plus one, and two values."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> None:
        swap = builder.cmpxchg(args[0], _INT64(0), builder.add(args[1], _INT64(1)), "monotonic")
        with builder.if_then(builder.extract_value(swap, 1)):
            for position, value in enumerate(args[2:], 1):
                builder.store(value, _element_address(builder, args[0], _INT32(position)))

    return types.none(errors, *[types.int64] * 3), generate


@intrinsic
def copy_async(_: Any, target: Any, at: Any, source: Any, source_at: Any, wanted: Any) -> Any:
    """Start to copy 16 bytes to shared memory, or to write zeros there."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> None:
        generic = _element_address(builder, args[2], builder.select(args[4], args[3], _INT32(0)))
        address = builder.addrspacecast(generic, generic.type.pointee.as_pointer(1))
        size = builder.select(args[4], _INT32(16), _INT32(0))
        operands = _shared_address(builder, *args[:2]), builder.ptrtoint(address, _INT64), size
        text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
        _assembly(builder, text, "r,l,r,~{memory}", [], *operands)

    return types.none(target, types.int32, source, types.int32, types.boolean), generate


def _statement(text: str) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, ___: Any) -> None:
        _assembly(builder, text, "~{memory}", [])

    return intrinsic(lambda _: (types.none(), generate))


commit_copies = _statement("cp.async.commit_group;")
await_copies0, await_copies1 = (_statement(f"cp.async.wait_group {count};") for count in range(2))


# Warps


@intrinsic
def shuffle(_: Any, value: Any, distance: Any) -> Any:
    """The value of the thread whose number differs from this one's by the bits of `distance`."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        kind = ir.FunctionType(ir.LiteralStructType([_INT32, ir.IntType(1)]), [_INT32] * 5)
        function = builder.module.declare_intrinsic("llvm.nvvm.shfl.sync", [_INT32], kind)
        butterfly, word = _INT32(3), builder.bitcast(args[0], _INT32)
        result = builder.call(function, [_INT32(-1), butterfly, word, args[1], _INT32(31)])
        return builder.bitcast(builder.extract_value(result, 0), _FLOAT)

    return types.float32(types.float32, types.int32), generate


def _matrix_loader(modifier: str) -> Any:
    @intrinsic
    def load(_: Any, pointer: Any, offset: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
            address = _shared_address(builder, *args)
            words = _assembly(builder, text, "=r,=r,=r,=r,r,~{memory}", [_INT32] * 4, address)
            return _result(context, builder, signature, words)

        return types.UniTuple(types.int32, 4)(pointer, types.int32), generate

    return load


def _multiplier(kind: str) -> Any:
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )

    @intrinsic
    def multiply(_: Any, left: Any, right: Any, total: Any) -> Any:
        """16 x 16 by 16 x 16, as two instructions side by side."""

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            (a, b, c), sums = (_lanes(builder, argument) for argument in args), []
            for half in range(2):
                operands = *a, *b[2 * half : 2 * half + 2], *c[4 * half : 4 * half + 4]
                constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
                sums += _assembly(builder, text, constraints, [_FLOAT] * 4, *operands)
            return _result(context, builder, signature, sums)

        return total(left, right, total), generate

    return multiply


load_matrices, load_matrices_transposed = _matrix_loader(""), _matrix_loader(".trans")
mma_float16, mma_bfloat16 = _multiplier("f16"), _multiplier("bf16")

NAMESPACE: dict[str, Any] = {
    **{name: value for name, value in vars(types).items() if isinstance(value, types.Number)},
    **{name: value for name, value in globals().items() if isinstance(value, type(select))},
    **{"cuda": cuda, "libdevice": libdevice, "barrier": cuda.syncthreads},
    **{"inf": float("inf"), "nan": float("nan")},
}
