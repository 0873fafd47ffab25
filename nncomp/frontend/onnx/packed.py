"""The converter for DequantizePacked, which reads GGUF's blocks of quantised weights."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nncomp.frontend.onnx.files import dtype_name
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import Graph, dims, evaluate, ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_NON_LINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_DOUBLED_FLOAT4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12


@dataclass(frozen=True)
class _Blocks:
    """Reads fields of every block at once. Each method gives [blocks, values]."""

    x: Value  # [blocks, bytes]

    def bytes(self, start: int, count: int) -> Value:
        return ops.Slice(self.x, 1, start, count)

    def signed(self, start: int, count: int) -> Value:
        return ops.Bitcast(self.bytes(start, count), "int8")

    def real(self, start: int, size: int = 2) -> Value:
        word = f"uint{8 * size}"
        parts = (ops.cast(self.bytes(start + n, 1), word) * (1 << 8 * n) for n in range(size))
        return ops.widened(ops.Bitcast(functools.reduce(ops.Or, parts), f"float{8 * size}"))

    def bits(self, start: int, count: int, width: int, run: int) -> Value:
        """Each `run` of the bytes gives its lowest bits first, then the next ones, and so on."""
        runs = ops.Reshape(self.bytes(start, count), (self.x.shape[0], count // run, 1, run))
        fields = ops.ShiftRight(runs, runs.like(np.arange(0, 8, width)[:, None])) & (1 << width) - 1
        return ops.Reshape(fields, (self.x.shape[0], count * 8 // width))

    def digits(self, start: int, count: int, places: int) -> Value:
        """A byte is a fraction, whose digits in base 3 these are."""
        run = ops.Reshape(self.bytes(start, count), (self.x.shape[0], 1, count))
        digits = ops.cast(run * 3 ** np.arange(places)[:, None], "int32") * 3 / 256
        return ops.Reshape(ops.cast(digits, "uint8"), (self.x.shape[0], places * count))


@dataclass(frozen=True)
class _Decoded:
    """A weight is `(integer - zero) * scale + offset`. Equal runs of a block share the last two."""

    integers: Value
    scales: Value
    zero: int = 0
    offsets: Value | None = None


def _floats(x: Value) -> Value:
    return ops.cast(x, "float32")


def _look_up(table: object, codes: Value, dtype: str = "int8") -> Value:
    return ops.Gather(ops.constant(table, dtype), ops.cast(codes, "int32"), 0)


def _five_bits(b: _Blocks, start: int) -> Value:
    return b.bits(start + 4, 16, 4, 16) + b.bits(start, 4, 1, 1) * 16


def _with_six_bit_scales(b: _Blocks, integers: Value) -> _Decoded:
    """Four scales and four minima have a byte each, whose top bits complete the other eight."""

    def field(start: int, low: Value) -> Value:
        own = b.bytes(start, 4)
        return _floats(ops.Concat((own & 63, low + own / 64 * 16), 1))

    scales, minima = field(4, b.bytes(12, 4) & 15), field(8, b.bytes(12, 4) / 16)
    return _Decoded(integers, b.real(0) * scales, 0, -(b.real(2) * minima))


def _q2_k(b: _Blocks) -> _Decoded:
    scales, minima = _floats(b.bytes(0, 16) & 15), _floats(b.bytes(0, 16) / 16)
    return _Decoded(b.bits(16, 64, 2, 32), b.real(80) * scales, 0, -(b.real(82) * minima))


def _q3_k(b: _Blocks) -> _Decoded:
    scales = _floats(b.bits(96, 8, 4, 8) + b.bits(104, 4, 2, 4) * 16) - 32
    return _Decoded(b.bits(32, 64, 2, 32) + b.bits(0, 32, 1, 32) * 4, b.real(108) * scales, 4)


def _q6_k(b: _Blocks) -> _Decoded:
    integers = b.bits(0, 128, 4, 64) + b.bits(128, 64, 2, 32) * 16
    return _Decoded(integers, b.real(208) * _floats(b.signed(192, 16)), 32)


def _iq4_xs(b: _Blocks) -> _Decoded:
    scales = _floats(b.bits(4, 4, 4, 1) + b.bits(2, 2, 2, 1) * 16) - 32
    return _Decoded(_look_up(_NON_LINEAR, b.bits(8, 128, 4, 16)), b.real(0) * scales)


def _tq1_0(b: _Blocks) -> _Decoded:
    digits = b.digits(0, 32, 5), b.digits(32, 16, 5), b.digits(48, 4, 4)
    return _Decoded(ops.Concat(digits, 1), b.real(52), 1)


def _mxfp4(b: _Blocks) -> _Decoded:
    scales = _look_up(2.0 ** np.arange(-128, 128), b.bytes(0, 1), "float32")
    return _Decoded(_look_up(_DOUBLED_FLOAT4, b.bits(1, 16, 4, 16)), scales)


def _nvfp4(b: _Blocks) -> _Decoded:
    codes = np.arange(256)
    exponents, fractions = codes >> 3 & 15, codes & 7
    halves = np.where(exponents, (8 + fractions) * 2.0 ** (exponents - 11), fractions / 1024)
    scales = _look_up(np.where(codes == 127, 0, halves), b.bytes(0, 4), "float32")
    return _Decoded(_look_up(_DOUBLED_FLOAT4, b.bits(4, 32, 4, 8)), scales)


# Each format, with the bytes of a block.
FORMATS: dict[str, tuple[int, Callable[[_Blocks], _Decoded]]] = {
    "q1_0": (18, lambda b: _Decoded(b.bits(2, 16, 1, 1) * 2, b.real(0), 1)),
    "q2_0": (18, lambda b: _Decoded(b.bits(2, 16, 2, 1), b.real(0), 1)),
    "q4_0": (18, lambda b: _Decoded(b.bits(2, 16, 4, 16), b.real(0), 8)),
    "q4_1": (20, lambda b: _Decoded(b.bits(4, 16, 4, 16), b.real(0), 0, b.real(2))),
    "q5_0": (22, lambda b: _Decoded(_five_bits(b, 2), b.real(0), 16)),
    "q5_1": (24, lambda b: _Decoded(_five_bits(b, 4), b.real(0), 0, b.real(2))),
    "q8_0": (34, lambda b: _Decoded(b.signed(2, 32), b.real(0))),
    "q8_1": (36, lambda b: _Decoded(b.signed(4, 32), b.real(0))),
    "q2_k": (84, _q2_k),
    "q3_k": (110, _q3_k),
    "q4_k": (144, lambda b: _with_six_bit_scales(b, b.bits(16, 128, 4, 32))),
    "q5_k": (
        176,
        lambda b: _with_six_bit_scales(b, b.bits(48, 128, 4, 32) + b.bits(16, 32, 1, 32) * 16),
    ),
    "q6_k": (210, _q6_k),
    "q8_k": (292, lambda b: _Decoded(b.signed(4, 256), b.real(0, 4))),
    "iq4_nl": (18, lambda b: _Decoded(_look_up(_NON_LINEAR, b.bits(2, 16, 4, 16)), b.real(0))),
    "iq4_xs": (136, _iq4_xs),
    "tq1_0": (54, _tq1_0),
    "tq2_0": (66, lambda b: _Decoded(b.bits(0, 64, 2, 32), b.real(64), 1)),
    "mxfp4": (17, _mxfp4),
    "nvfp4": (36, _nvfp4),
}


@converts("DequantizePacked")
def dequantize_packed(node: Node, x: Value) -> Value:
    name, (*outer, width) = node.attributes["format"], node.attributes["shape"]
    if not name.startswith("gguf:") or name.removeprefix("gguf:") not in FORMATS:
        raise ModelError(f"the format {name!r} is not supported; quantise to one such as gguf:q4_0")
    size, decode = FORMATS[name.removeprefix("gguf:")]
    x.require(x.dtype == "uint8" and x.rank == 1, "it takes a vector of bytes")
    stored = node.fold(x)
    empty = decode(_Blocks(ops.constant(np.zeros((0, size)), "uint8")))
    each, runs = dims.static((empty.integers.shape[1], empty.scales.shape[1]))
    if width % each:
        raise ModelError(f"its last axis must be a multiple of {each}")
    found = decode(_Blocks(ops.Reshape(stored, (math.prod(outer) * width // each, size))))

    def shaped(y: Value, last: int) -> Value:
        """Weights are unpacked now, since folding would not let them grow."""
        y = ops.Reshape(y, (*outer, last))
        is_known = isinstance(stored, ops.Constant)
        return ops.Constant(evaluate(Graph([], {"y": y}), {})["y"]) if is_known else y

    block, integers = each // runs, shaped(found.integers, width)
    scales, zero = shaped(found.scales, width // block), integers.like(found.zero)
    y: Value = ops.Dequantize(integers, scales, zero, len(outer), block)
    if found.offsets:
        y += ops.Gather(shaped(found.offsets, width // block), ops.Iota(width) / block, len(outer))
    return ops.cast(y, dtype_name(node.get("output_dtype", 1)))
