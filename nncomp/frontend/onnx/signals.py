"""Converters for Fourier transforms."""

from nncomp.frontend.common.fourier import fourier, short_time_fourier
from nncomp.frontend.common.sizes import checked_axis
from nncomp.frontend.onnx import computed_axes
from nncomp.frontend.onnx.files import dtype_name
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import ops
from nncomp.ir.value import Value


@converts("DFT")
def dft(node: Node, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    options = node.size(length) if length else None, bool(node.get("inverse"))
    onesided = bool(node.get("onesided"))
    if axis and computed_axes.are_computed(node, axis):
        y = fourier(computed_axes.around(node, x, axis, x.rank - 1), 1, *options, onesided)
        sizes = ops.sizes((*x.shape[:-1], y.shape[-1]), (x.rank,))
        sizes = computed_axes.by_axis(axis, ops.sizes([y.shape[1]]), sizes, x.rank)
        return ops.Reshape(y, (*node.computed(sizes, "shape")[:-1], y.shape[-1]))
    usual = checked_axis(node.get("axis", -2 if node.opset > 19 else 1), x.rank)
    return fourier(x, node.axes(axis, x.rank)[0] if axis else usual, *options, onesided)


@converts("STFT")
def stft(
    node: Node, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    x = x if x.rank == 3 else ops.Reshape(x, (*x.shape, 1))
    size = node.size(length) if length else window.shape[0] if window else x.shape[1]
    hop = node.divisor(node.size(step))
    return short_time_fourier(x, size, hop, window, bool(node.get("onesided", 1)))


@converts("MelWeightMatrix")
def mel_weights(node: Node, bands: Value, length: Value, *hertz: Value) -> Value:
    """As the standard has it, each triangle's corners lie on whole bins."""
    count, terms = node.size(bands), node.size(length) // 2 + 1
    size, rate, *edges = (ops.cast(ops.reshape(x, ()), "float64") for x in (length, *hertz))
    low, high = (ops.Log1p(edge / 700) for edge in edges)
    step = (high - low) / ops.cast(ops.sizes([count + 2]), "float64")
    mels = ops.cast(ops.Iota(count + 2), "float64") * step + low
    corners = ops.Floor((size + 1) * (700 * ops.LibraryFunction(mels, "expm1")) / rate)
    left, middle, right = (ops.Slice(corners, 0, start, count) for start in range(3))
    bins = ops.along(ops.cast(ops.Iota(terms), "float64"), 0, 2)
    slopes = ops.Where(
        bins < middle, (bins - left) / (middle - left), (right - bins) / (right - middle)
    )
    y = ops.Where(ops.Equal(bins, middle), bins.like(1), ops.clip(slopes, 0, None))
    return ops.cast(y, dtype_name(node.get("output_datatype", 1)))
