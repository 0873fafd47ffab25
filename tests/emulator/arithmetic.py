"""Instructions that compute within one thread. The approximate ones are exact here, and a product
is fused with a sum only in `fma`; the assembler may fuse more."""

import ctypes
import functools
import operator

import numpy as np

from emulator.parser import TYPES

_fma = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL("libm.so.6")))
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BITS = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_SHARED = {"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs}
_FLOATS = _SHARED | {
    "mul": np.multiply,
    "div": np.divide,
    "min": np.fmin,
    "max": np.fmax,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "fma": lambda a, b, c: a * b + c,  # float32's, whose product is exact in float64
}
_INTEGERS = {
    **_SHARED,
    **_BITS,
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "cvta": lambda address: address,
    "clz": np.vectorize(lambda x: 8 * x.itemsize - int(x).bit_length(), [int], signature="()->()"),
}
_UNDERSTOOD = {*TYPES, *_TO_INTEGER, "rn", "rz", "rm", "rp", "ftz", "approx", "full", "NaN"}


def compute(frame, instruction):
    (target, *operands), dtype = instruction.operands, instruction.types[-1]
    values = [frame.read(operand, dtype) for operand in operands]
    if dtype.kind != "f":
        frame.write(target, _INTEGERS[instruction.name](*values))
        return
    assert _UNDERSTOOD.issuperset(instruction.modifiers)
    wide = [_flushed(instruction, value).astype(float) for value in values]
    if instruction.name == "fma" and dtype.itemsize == 8:
        frame.write(target, np.vectorize(_fma, [float])(*wide))
    elif "NaN" in instruction.modifiers:
        frame.write(target, _INTEGERS[instruction.name](*values))
    else:
        frame.write(target, _rounded(instruction, _FLOATS[instruction.name](*wide), dtype))


def _flushed(instruction, x):
    if "ftz" not in instruction.modifiers:
        return x
    return np.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x)


def _rounded(instruction, exact, dtype):
    nearest = exact.astype(dtype)
    for mode, toward in (("rz", 0), ("rm", -np.inf), ("rp", np.inf)):
        if mode in instruction.modifiers:
            assert dtype.itemsize == 4
            passed = np.where(exact > toward, nearest > exact, nearest < exact)
            nearest = np.where(passed, np.nextafter(nearest, dtype.type(toward)), nearest)
    return _flushed(instruction, nearest)


def convert(frame, instruction):
    (target, *operands), (wanted, given) = instruction.operands, instruction.types
    if operands[1:]:  # two halves, the first operand in the upper one
        pair = frame.read_each(operands[::-1], given).astype(wanted)
        frame.write(target, pair.view(np.uint32)[:, 0])
        return
    assert _UNDERSTOOD.issuperset(instruction.modifiers)
    x = frame.read(operands[0], given)
    for mode in _TO_INTEGER.keys() & instruction.modifiers:
        x = _TO_INTEGER[mode](x)
    if wanted.kind not in "iu":
        x = _rounded(instruction, x, wanted)
    elif given.kind == "f":  # it saturates
        x, limits = np.nan_to_num(x.astype(float)), np.iinfo(wanted)
        x = np.where(x >= limits.max, limits.max, np.maximum(x, limits.min).astype(wanted))
    frame.write(target, x.astype(wanted))


def multiply(frame, instruction):
    """`mul` and `mad`."""
    (target, *operands), (dtype,) = instruction.operands, instruction.types
    if dtype.kind == "f":
        compute(frame, instruction)
        return
    a, b = (frame.read(operand, dtype) for operand in operands[:2])
    if "hi" in instruction.modifiers:
        product = (a.astype(object) * b.astype(object) >> 8 * dtype.itemsize).astype(dtype)
    else:
        wide = f"{dtype.kind}{dtype.itemsize * (1 + ('wide' in instruction.modifiers))}"
        product = a.astype(wide) * b.astype(wide)
    frame.write(target, product + frame.read(*operands[2:] or ["0"], product.dtype))


def with_carry(frame, instruction):
    """The steps of arithmetic on numbers of several words."""
    assert instruction.modifiers[-1] == "u32"
    (target, *operands), name = instruction.operands, instruction.name
    *terms, last = (frame.read(operand, TYPES["u32"]).astype(np.uint64) for operand in operands)
    first = terms[0] * terms[1] >> 32 * ("hi" in instruction.modifiers) if terms[1:] else terms[0]
    first, last = first & 0xFFFF_FFFF, last + frame.carry * name.endswith("c")
    total = first - last if name.startswith("sub") else first + last
    frame.write(target, total)
    if "cc" in instruction.modifiers:
        frame.carry = total >> 32 & 1


def dot(frame, instruction):
    """`dp4a`, and `dp2a`, whose first operand is two halves."""
    (target, *operands, total), count = instruction.operands, int(instruction.name[2])
    a, b = (
        frame.read_each([operand], dtype).view(f"{dtype.kind}{size}").astype(np.int32)
        for operand, dtype, size in zip(operands, instruction.types, (4 // count, 1))
    )
    b = b[:, -count:] if "hi" in instruction.modifiers else b[:, :count]
    frame.write(target, (a * b).sum(1) + frame.read(total, TYPES["s32"]))


def funnel_shift(frame, instruction):
    assert instruction.modifiers[1:] == ["wrap", "b32"]
    target, *halves, distance = instruction.operands
    both = frame.read_each(halves, TYPES["u32"]).view(np.uint64)[:, 0]
    distance = frame.read(distance, TYPES["u32"]) & 31
    frame.write(target, both >> (32 - distance if "l" in instruction.modifiers else distance))


def shift(frame, instruction):
    (target, operand, distance), (dtype,) = instruction.operands, instruction.types
    distance = np.minimum(frame.read(distance, TYPES["u32"]), 64).astype(dtype)
    function = np.left_shift if instruction.name == "shl" else np.right_shift
    frame.write(target, function(frame.read(operand, dtype), distance))


def extract_bits(frame, instruction):
    (target, *operands), (dtype,) = instruction.operands, instruction.types
    x, start, length = (frame.read(operand, dtype) for operand in operands)
    spare = 8 * dtype.itemsize - length
    frame.write(target, x >> start << spare >> spare)


def insert_bits(frame, instruction):
    (target, *operands), (dtype,) = instruction.operands, instruction.types
    field, x, start, length = (frame.read(operand, dtype) for operand in operands)
    mask = (1 << length) - 1 << start
    frame.write(target, x & ~mask | field << start & mask)


def permute_bytes(frame, instruction):
    assert instruction.modifiers == ["b32"]
    target, *sources, selector = instruction.operands
    nibbles = frame.read_each([selector], TYPES["u32"]) >> np.arange(0, 16, 4)
    picked = np.take_along_axis(frame.read_each(sources, TYPES["u32"]).view("i1"), nibbles & 7, 1)
    frame.write(target, np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0])


def look_up_bits(frame, instruction):
    """`lop3`: each bit of the result is the bit of a table that the three operands' bits number."""
    target, *operands, table = instruction.operands
    a, b, c = (frame.read(operand, TYPES["u32"]) for operand in operands)
    terms = (
        (a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c)
        for n in range(8)
        if int(table, 0) >> n & 1
    )
    frame.write(target, functools.reduce(operator.or_, terms))


def compare(frame, instruction):
    (target, *operands), (relation, _) = instruction.operands, instruction.modifiers
    a, b = (frame.read(operand, instruction.types[0]) for operand in operands)
    unordered = (a != a) | (b != b)
    if relation in ("nan", "num"):
        frame.write(target, unordered == (relation == "nan"))
    else:
        frame.write(
            target, np.where(unordered, relation[2:] == "u", _RELATIONS[relation[:2]](a, b))
        )


def select(frame, instruction):
    target, *choices, condition = instruction.operands
    values = (frame.read(choice, instruction.types[0]) for choice in choices)
    frame.write(target, np.where(frame.read(condition, TYPES["pred"]), *values))


def move(frame, instruction):
    """Either side may be a list of parts, the lowest first."""
    (target, source), (dtype,) = instruction.operands, instruction.types
    if isinstance(source, list):
        parts = frame.read_each(source, np.dtype(f"u{dtype.itemsize // len(source)}"))
        frame.write(target, parts.view(dtype)[:, 0])
    elif isinstance(target, list):
        whole = frame.read_each([source], dtype)
        frame.write_each(target, whole.view(f"u{dtype.itemsize // len(target)}"))
    else:
        frame.write(target, frame.read(source, dtype))


INSTRUCTIONS = dict.fromkeys(_FLOATS | _INTEGERS, compute) | {
    "cvt": convert,
    "mul": multiply,
    "mad": multiply,
    **dict.fromkeys(("cc", "addc", "subc", "madc"), with_carry),
    "dp2a": dot,
    "dp4a": dot,
    "shf": funnel_shift,
    "shl": shift,
    "shr": shift,
    "bfe": extract_bits,
    "bfi": insert_bits,
    "lop3": look_up_bits,
    "prmt": permute_bytes,
    "setp": compare,
    "selp": select,
    "mov": move,
}
