"""Emits the kernel IR's primitives and conversions. Infinities and NaN always behave."""

import struct
from collections.abc import Sequence

from llvmlite import ir

from nncomp.codegen.llvm.abi import BIT, BYTE, INT32, call, lanes_of, shuffle, splat, vector_of
from nncomp.ir.kernel.statements import unsupported
from nncomp.ir.types import FLOATS, bits, integer_range

_FLOAT_TYPES = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}
# For floats, signed integers and unsigned integers: an IRBuilder method, or an intrinsic.
_PRIMITIVES = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "neg": ("fneg", "neg", "neg"),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "abs": ("llvm.fabs", "llvm.abs", ""),
    "fma": ("llvm.fmuladd",),
    "sqrt": ("llvm.sqrt",),
    "floor": ("llvm.floor",),
    "ceil": ("llvm.ceil",),
    "round": ("llvm.rint",),
    "copysign": ("llvm.copysign",),
    "across.sum": ("fadd", "add", "add"),
    "across.product": ("fmul", "mul", "mul"),
    "across.max": ("llvm.maximum", "llvm.smax", "llvm.umax"),
    "across.min": ("llvm.minimum", "llvm.smin", "llvm.umin"),
}
_COMPARISONS = {"equal": "==", "less": "<", "less_equal": "<="}


def register_type(dtype: str, lanes: int = 1) -> ir.Type:
    """A bfloat16 is held as its bits."""
    element = BIT if dtype == "bool" else _FLOAT_TYPES.get(dtype) or ir.IntType(bits(dtype))
    return vector_of(element, lanes)


def memory_type(dtype: str, lanes: int = 1) -> ir.Type:
    return vector_of(BYTE, lanes) if dtype == "bool" else register_type(dtype, lanes)


def constant(value: float, dtype: str) -> ir.Value:
    if dtype not in FLOATS:
        return register_type(dtype)(int(value) % (1 << bits(dtype)))
    if dtype == "float32":
        try:
            struct.pack("f", value)
        except OverflowError:
            value *= float("inf")
    return register_type(dtype)(float(value))


def primitive(
    builder: ir.IRBuilder, name: str, dtype: str, arguments: Sequence[ir.Value]
) -> ir.Value:
    """`dtype` is that of the last argument."""
    lanes = max(map(lanes_of, arguments))
    if name == "select":  # a scalar condition stays scalar
        return builder.select(arguments[0], *(splat(builder, x, lanes) for x in arguments[1:]))
    arguments = [splat(builder, x, lanes) for x in arguments]
    column = 0 if dtype in FLOATS else 1 if dtype.startswith("int") else 2
    if name in _COMPARISONS:
        compare = (builder.fcmp_ordered, builder.icmp_signed, builder.icmp_unsigned)[column]
        return compare(_COMPARISONS[name], *arguments)
    if name == "not":
        return builder.xor(arguments[0], splat(builder, register_type(dtype)(-1), lanes))
    if name.startswith("libm."):
        return _each_lane(builder, name[5:] + "f" * (dtype == "float32"), arguments)
    if name not in _PRIMITIVES:
        raise unsupported(name, "LLVM")
    instruction = _PRIMITIVES[name][column]
    if name.startswith("across."):
        return _across(builder, instruction, arguments[0])
    if name == "neg" and column:
        return builder.sub(splat(builder, constant(0, dtype), lanes), arguments[0])
    return _instruction(builder, instruction, arguments) if instruction else arguments[0]


def _instruction(builder: ir.IRBuilder, name: str, arguments: Sequence[ir.Value]) -> ir.Value:
    if not name.startswith("llvm."):
        return getattr(builder, name)(*arguments)
    kind, arguments = arguments[0].type, [*arguments, *[BIT(0)] * (name == "llvm.abs")]
    # To put -0 below 0 would double the work on x86.
    flags = ["nsz"] if name in ("llvm.maximum", "llvm.minimum") else []
    return call(builder, name, kind, arguments, kind, fastmath=flags)


def _across(builder: ir.IRBuilder, instruction: str, vector: ir.Value) -> ir.Value:
    while (half := lanes_of(vector) // 2) > 1:
        halves = [shuffle(builder, vector, vector, range(i, i + half)) for i in (0, half)]
        vector = _instruction(builder, instruction, halves)
    return _instruction(
        builder, instruction, [builder.extract_element(vector, INT32(i)) for i in (0, 1)]
    )


def _each_lane(builder: ir.IRBuilder, function: str, arguments: Sequence[ir.Value]) -> ir.Value:
    kind = arguments[0].type
    if not isinstance(kind, ir.VectorType):
        return call(builder, function, kind, arguments)
    if (name := f"{function}.{kind.count}") not in builder.module.globals:
        helper = ir.Function(builder.module, ir.FunctionType(kind, [kind] * len(arguments)), name)
        helper.linkage = "internal"
        helper.attributes.add("noinline")
        inner, result = ir.IRBuilder(helper.append_basic_block()), kind(ir.Undefined)
        for number in map(INT32, range(kind.count)):
            elements = [inner.extract_element(x, number) for x in helper.args]
            result = inner.insert_element(
                result, call(inner, function, kind.element, elements), number
            )
        inner.ret(result)
    return call(builder, name, kind, arguments)


def convert(builder: ir.IRBuilder, value: ir.Value, source: str, target: str) -> ir.Value:
    lanes = lanes_of(value)
    kind = register_type(target, lanes)
    if source == target:
        return value
    if source == "bfloat16":
        return convert(builder, _widen_bfloat16(builder, value), "float32", target)
    if target == "bfloat16":
        return _narrow_to_bfloat16(builder, convert(builder, value, source, "float32"))
    if target == "bool":
        is_zero = primitive(builder, "equal", source, [value, constant(0, source)])
        return primitive(builder, "not", "bool", [is_zero])
    signed = source.startswith("int")
    if source in FLOATS and target in FLOATS:
        return (builder.fpext if bits(target) > bits(source) else builder.fptrunc)(value, kind)
    if source in FLOATS:
        return _saturate(builder, value, source, target)
    if target in FLOATS:
        return (builder.sitofp if signed else builder.uitofp)(value, kind)
    if source != "bool" and bits(target) <= bits(source):
        return builder.trunc(value, kind)
    return (builder.sext if signed else builder.zext)(value, kind)


def _saturate(builder: ir.IRBuilder, value: ir.Value, source: str, target: str) -> ir.Value:
    """LLVM has intrinsics for this, but x86 runs them one lane at a time."""
    if source == "float16":  # too narrow for the bounds
        value, source = convert(builder, value, source, "float32"), "float32"
    lanes, signed = lanes_of(value), target.startswith("int")
    kind, (least, most) = register_type(target, lanes), integer_range(target)
    # The half is truncated. Against an exact 0, LLVM would use two instructions rather than one.
    zero, low, high = (splat(builder, constant(n, source), lanes) for n in (0, least - 0.5, most))
    if signed:
        value = builder.select(builder.fcmp_ordered("==", value, value), value, zero)
    value = builder.select(builder.fcmp_ordered(">", value, low), value, low)
    fits = builder.fcmp_ordered("<", value, high)
    if bits(target) <= 16:
        value = builder.select(fits, value, high)
        return builder.trunc(builder.fptosi(value, vector_of(INT32, lanes)), kind)
    # As a float, `most` may have been rounded up and out of the range.
    truncated = (builder.fptosi if signed else builder.fptoui)(value, kind)
    return builder.select(fits, truncated, splat(builder, constant(most, target), lanes))


def _widen_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    lanes = lanes_of(value)
    word = builder.shl(
        builder.zext(value, vector_of(INT32, lanes)), splat(builder, INT32(16), lanes)
    )
    wide = builder.bitcast(word, register_type("float32", lanes))
    wide.exact_bfloat16 = value
    return wide


def _narrow_to_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Round to even with integers: LLVM's own conversion calls a routine that GCC 12 lacks."""
    if hasattr(value, "exact_bfloat16"):
        return value.exact_bfloat16
    lanes = lanes_of(value)
    one, sixteen, half, quiet_nan = (
        splat(builder, INT32(n), lanes) for n in (1, 16, 0x7FFF, 0x7FC0)
    )
    word = builder.bitcast(value, one.type)
    odd = builder.and_(builder.lshr(word, sixteen), one)
    rounded = builder.lshr(builder.add(word, builder.add(half, odd)), sixteen)
    rounded = builder.select(builder.fcmp_unordered("uno", value, value), quiet_nan, rounded)
    return builder.trunc(rounded, register_type("bfloat16", lanes))
