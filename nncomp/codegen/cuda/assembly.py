"""What the intrinsics are built with: inline PTX, addresses, and tuples of lanes."""

from collections.abc import Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic

INT32, INT64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
SHARED_SPACE = 3
_PURE = "cvt", "ex2", "lop3", "max", "min"


def assembly(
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
    result = builder.asm(signature, text, constraints, arguments, not text.startswith(_PURE))
    return (
        [builder.extract_value(result, n) for n in range(len(results))] if results[1:] else [result]
    )


def lanes_of(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    count = value.type.count if isinstance(value.type, ir.ArrayType) else 0
    return [builder.extract_value(value, number) for number in range(count)] or [value]


def packed(
    context: Any, builder: ir.IRBuilder, signature: Any, lanes: Sequence[ir.Value]
) -> ir.Value:
    return context.make_tuple(builder, signature.return_type, lanes) if lanes[1:] else lanes[0]


def element_address(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.gep(pointer, [offset], inbounds=True)


def shared_address(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    generic = element_address(builder, pointer, offset)
    shared = builder.addrspacecast(generic, generic.type.pointee.as_pointer(SHARED_SPACE))
    return builder.ptrtoint(shared, INT32)


def global_address(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    """It may lie outside the tensor."""
    generic = builder.gep(pointer, [offset])
    return builder.ptrtoint(
        builder.addrspacecast(generic, generic.type.pointee.as_pointer(1)), INT64
    )


def statement(text: str) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, ___: Any) -> None:
        assembly(builder, text, "~{memory}", [])

    return intrinsic(lambda _: (types.none(), generate))


def intrinsics_in(names: Mapping[str, Any]) -> dict[str, Any]:
    kind = type(statement(""))
    return {name: value for name, value in names.items() if isinstance(value, kind)}
