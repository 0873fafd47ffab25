"""Converters for Fourier transforms. Complex numbers are pairs along a last axis."""

from nncomp.frontend.common.fourier import fourier, short_time_fourier
from nncomp.frontend.common.sizes import checked_axis
from nncomp.frontend.openvino.layer import Layer, converts
from nncomp.ir import ops
from nncomp.ir.value import Value


@converts("DFT-7 IDFT-7 RDFT-9 IRDFT-9")
def dft(layer: Layer, x: Value, axes: Value, sizes: Value | None = None) -> Value:
    """A real signal keeps half of the terms of the last axis that is named."""
    inverse, real = layer.type.startswith("I"), "R" in layer.type
    x = ops.Reshape(x, (*x.shape, 1)) if real and not inverse else x
    chosen = [checked_axis(axis, x.rank - 1) for axis in layer.static(axes, "axes")]
    lengths = layer.onnx.known(sizes, "signal_size") if sizes else [-1] * len(chosen)
    steps = list(zip(chosen, lengths, strict=True))
    for axis, length in steps if inverse else reversed(steps):
        x = fourier(x, axis, None if length == -1 else length, inverse, real and axis == chosen[-1])
    return ops.pick(x, -1, 0) if real and inverse else x


@converts("STFT-15")
def stft(layer: Layer, x: Value, window: Value, size: Value, step: Value) -> Value:
    (length,), (given,) = layer.onnx.known(size, "frame_size"), window.shape
    window = ops.crop_or_pad(window, 0, -((length - given) // 2), length)
    hop = layer.onnx.divisor(layer.onnx.size(step))
    y = short_time_fourier(ops.reshape(x, (1, *x.shape, 1)[-3:]), length, hop, window, True)
    y = ops.move_axis(y, 1, 2) if layer.flag("transpose_frames") else y
    return ops.reshape(y, y.shape[2 - x.rank :])
