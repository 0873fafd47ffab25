"""The LLVM types of the native calling convention, and helpers that every emitter shares."""

import enum
from collections.abc import Sequence

from llvmlite import ir

from nncomp.runtime.executable import ContextHeader

VOID, POINTER = ir.VoidType(), ir.PointerType()
BIT, BYTE, INT32, INT64 = map(ir.IntType, (1, 8, 32, 64))

MAIN = "model"  # starts the name of each function that is not the body of a loop

TASK = ir.FunctionType(VOID, [POINTER, INT64, INT64, INT64])
KERNEL = ir.FunctionType(VOID, [POINTER])
CALLBACKS = {
    "parallel_for": ir.FunctionType(VOID, [POINTER, POINTER, POINTER, INT64]),
    "allocate": ir.FunctionType(POINTER, [POINTER, INT64, INT64]),
    "reserve": ir.FunctionType(POINTER, [POINTER, POINTER, INT64]),
    "trace": ir.FunctionType(VOID, [POINTER, INT64]),
}


class Closure(enum.IntEnum):
    """The 64-bit words that the entry point hands to a kernel."""

    CONTEXT = 0
    SYMBOLS = 1  # the values of all of the program's
    POSITIONS = 2  # among those, of each of the kernel's own
    FIRST_CHECK = 3
    WEIGHTS = 4  # for the functions that a kernel calls
    BUFFERS = 5


def word(builder: ir.IRBuilder, base: ir.Value, position: int | ir.Value) -> ir.Value:
    """The address of a 64-bit word in an array."""
    offset = INT64(int(position)) if isinstance(position, int) else position
    return builder.gep(base, [offset], source_etype=INT64)


def field(builder: ir.IRBuilder, context: ir.Value, name: str, position: int = 0) -> ir.Value:
    return word(builder, context, getattr(ContextHeader, name).offset // 8 + position)


def call_back(
    builder: ir.IRBuilder, context: ir.Value, name: str, *arguments: ir.Value
) -> ir.Value:
    function = builder.load(field(builder, context, name), typ=ir.PointerType(CALLBACKS[name]))
    return builder.call(function, [context, *arguments])


def opaque(pointer: ir.Value) -> ir.Value:
    """llvmlite gives allocations and globals typed pointers, which LLVM itself no longer has."""
    pointer.type = POINTER
    return pointer


def table(module: ir.Module, name: str, items: Sequence[object], kind: ir.Type = INT64) -> ir.Value:
    array = ir.GlobalVariable(module, ir.ArrayType(kind, len(items)), module.get_unique_name(name))
    array.initializer = array.value_type(list(items))
    array.linkage, array.global_constant = "internal", True
    return opaque(array)


def type_suffix(kind: ir.Type) -> str:
    """How a type is spelt in the name of an overloaded intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name


def call(
    builder: ir.IRBuilder,
    name: str,
    result: ir.Type,
    arguments: Sequence[ir.Value],
    *overloads: ir.Type,
    fastmath: Sequence[str] = (),
) -> ir.Value:
    """Call an intrinsic or a C function, declaring it on first use."""
    name = ".".join([name, *map(type_suffix, overloads)])
    if name not in builder.module.globals:
        ir.Function(builder.module, ir.FunctionType(result, [x.type for x in arguments]), name)
    return builder.call(builder.module.globals[name], arguments, fastmath=fastmath)


def lanes_of(value: ir.Value) -> int:
    return value.type.count if isinstance(value.type, ir.VectorType) else 1


def vector_of(kind: ir.Type, lanes: int) -> ir.Type:
    return kind if lanes == 1 else ir.VectorType(kind, lanes)


class _Splat(ir.Constant):
    """llvmlite would spell out every lane, which takes a third of its time."""

    def __init__(self, kind: ir.VectorType, element: ir.Constant) -> None:
        self.type, self.constant = kind, [element]

    def _get_reference(self) -> str:
        return f"splat ({self.constant[0]})"


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    if lanes_of(value) == lanes:
        return value
    kind = ir.VectorType(value.type, lanes)
    if isinstance(value, ir.Constant):
        return _Splat(kind, value)
    nothing = _Splat(kind, value.type(ir.Undefined))
    first = builder.insert_element(nothing, value, INT32(0))
    return builder.shuffle_vector(first, nothing, _Splat(ir.VectorType(INT32, lanes), INT32(0)))


def shuffle(builder: ir.IRBuilder, low: ir.Value, high: ir.Value, picks: Sequence[int]) -> ir.Value:
    """The lanes of `high` are numbered after those of `low`."""
    return builder.shuffle_vector(low, high, ir.VectorType(INT32, len(picks))(list(picks)))
