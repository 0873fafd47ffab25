"""Converters for Fourier transforms."""

from nncomp.frontend.common.fourier import fourier, short_time_fourier
from nncomp.frontend.common.sizes import checked_axis
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.value import Value


@converts("DFT")
def dft(node: Node, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    usual = node.get("axis", -2 if node.opset > 19 else 1)
    (given,) = dims.static(node.known(axis, "axis")) if axis else [usual]
    inverse, onesided = bool(node.get("inverse")), bool(node.get("onesided"))
    size = node.size(length) if length else None
    return fourier(x, checked_axis(given, x.rank), size, inverse, onesided)


@converts("STFT")
def stft(
    node: Node, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    x = x if x.rank == 3 else ops.Reshape(x, (*x.shape, 1))
    size = node.size(length) if length else window.shape[0] if window else x.shape[1]
    hop = node.divisor(node.size(step))
    return short_time_fourier(x, size, hop, window, bool(node.get("onesided", 1)))
