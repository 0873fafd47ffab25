"""Converters for convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace

from nncomp.frontend.common.convolutions import convolve, convolve_transposed
from nncomp.frontend.common.norms import affine
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.errors import MisfitError
from nncomp.ir.ops.compositions import positions_of_maxima
from nncomp.ir.types import INTEGERS
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def declared_window(node: Node, x: Value, taps: Sequence[Dim]) -> ops.Window:
    rank = x.rank - 2
    strides, dilations = (tuple(node.get(name, [1] * rank)) for name in ("strides", "dilations"))
    if node.get("auto_pad", "NOTSET") not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"there is no auto_pad {node.get('auto_pad')!r}")
    pads = [0] * 2 * rank if node.get("auto_pad") == "VALID" else node.get("pads", [0] * 2 * rank)
    declared = node.get("kernel_shape", taps)
    if {len(taps), len(declared), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise MisfitError(f"its window does not fit an input of {x.type}")
    fits = all(a == b or dims.symbols(b) for a, b in zip(declared, taps))
    if min(*strides, *dilations) < 1 or not fits:
        raise ModelError("its strides, dilations or kernel_shape are not valid")
    return ops.Window(tuple(declared), strides, dilations, tuple(pads[:rank]), tuple(pads[rank:]))


def _filters(weights: Value, window: ops.Window) -> Value:
    """A `kernel_shape` pins the weights' symbolic sizes."""
    y = ops.reshape(weights, (*weights.shape[:2], *window.taps))
    for given, declared in zip(weights.shape[2:], window.taps):
        y.require_equal(given, declared, "the weights do not fit kernel_shape")
    return y


def _split_padding(node: Node, window: ops.Window, totals: Sequence[Dim]) -> ops.Window:
    """An odd element goes at the end for SAME_UPPER, and otherwise at the start."""
    smaller, larger = tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
    before, after = (smaller, larger) if node.get("auto_pad") == "SAME_UPPER" else (larger, smaller)
    return replace(window, before=before, after=after)


def _window(node: Node, x: Value, taps: Sequence[Dim]) -> ops.Window:
    window = declared_window(node, x, taps)
    if not node.get("auto_pad", "").startswith("SAME"):
        return window
    totals = [
        dims.maximum((dims.ceildiv(size, stride) - 1) * stride + span - size, 0)
        for size, stride, span in zip(x.shape[2:], window.strides, window.spans)
    ]
    return _split_padding(node, window, totals)


@converts("Conv")
def conv(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    w = _window(node, x, weights.shape[2:])
    y = convolve(x, _filters(weights, w), w, node.get("group", 1))
    return affine(y, None, bias, 1)


@converts("ConvTranspose")
def conv_transpose(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    window, sizes = declared_window(node, x, weights.shape[2:]), x.shape[2:]
    extras = node.get("output_padding", [0] * len(sizes))
    wanted = node.get("output_shape", [])[-len(sizes) :]
    if not wanted and node.get("auto_pad", "").startswith("SAME"):
        parts = zip(sizes, window.strides, window.spans, extras)
        wanted = [(n - 1) * stride + min(stride, span + extra) for n, stride, span, extra in parts]
    if wanted:
        parts = zip(sizes, window.strides, window.spans, extras)
        full = [(n - 1) * stride + span + extra for n, stride, span, extra in parts]
        totals = [dims.maximum(have - want, 0) for have, want in zip(full, wanted, strict=True)]
        window = _split_padding(node, window, totals)
        extras = [e + dims.maximum(want - have, 0) for e, have, want in zip(extras, full, wanted)]
    after = tuple(amount - extra for amount, extra in zip(window.after, extras, strict=True))
    window, groups = replace(window, after=after), node.get("group", 1)
    y = convolve_transposed(x, _filters(weights, window), window, groups)
    return affine(y, None, bias, 1)


def _pool(node: Node, x: Value, kind: str, window: ops.Window) -> ops.Pool:
    after = window.after
    if node.get("ceil_mode"):  # a partial last window counts, unless it starts in the padding
        limits = zip(_window(node, x, window.taps).after, window.strides, window.spans)
        extras = (dims.maximum(dims.minimum(s - 1, span - 1 - a), 0) for a, s, span in limits)
        after = tuple(amount + extra for amount, extra in zip(after, extras))
    return ops.Pool(x, kind, window.taps, window.strides, window.dilations, window.before, after)


@converts("MaxPool")
def max_pool(node: Node, x: Value) -> Value | list[Value]:
    """The second result counts through the whole tensor."""
    y = _pool(node, x, "max", _window(node, x, node.attributes["kernel_shape"]))
    if node.output_count == 1:
        return y
    image = ops.positions(x, 0) * ops.sizes([x.shape[1]]) + ops.positions(x, 1)
    places, sizes = positions_of_maxima(y), x.shape[2:]
    if node.get("storage_order"):  # the first axis then counts fastest
        points, places = ops.coordinates(places, sizes), ops.sizes([0])
        for point, size in zip(reversed(points), reversed(sizes)):
            places = places * ops.sizes([size]) + point
    return [y, image * ops.sizes([dims.product(sizes)]) + places]


@converts("AveragePool")
def average_pool(node: Node, x: Value) -> Value:
    if x.dtype in INTEGERS:  # only OpenVINO allows these, and it rounds
        return ops.cast(ops.Round(average_pool(node, ops.cast(x, "float64"))), x.dtype)
    window, wide = _window(node, x, node.attributes["kernel_shape"]), ops.widened(x)
    sums = _pool(node, wide, "sum", window)
    counted, sizes = sums.window, x.shape[2:]
    if node.get("count_include_pad"):  # but never what ceil_mode adds
        sizes = tuple(a + size + b for a, size, b in zip(window.before, sizes, window.after))
        overhang = tuple(a - b for a, b in zip(counted.after, window.after))
        if max(window.dilations) > 1 and sums.shape != replace(sums, after=window.after).shape:
            raise ModelError("engines disagree on count_include_pad with dilations and ceil_mode")
        counted = replace(counted, before=(0,) * len(sizes), after=overhang)
    if all(amount == 0 for amount in counted.before + counted.after):
        return ops.cast(sums / dims.product(window.taps), x.dtype)
    ones = ops.Broadcast(wide.like(1), (1, 1, *sizes))
    counts = replace(sums, x=ones, before=counted.before, after=counted.after)
    return ops.cast(sums / counts, x.dtype)


@converts("LpPool", "GlobalLpPool")
def lp_pool(node: Node, x: Value) -> Value:
    wide, p = ops.widened(x), node.get("p", 2)
    powers = ops.Pow(ops.Abs(wide), wide.like(p))
    if node.op_type == "LpPool":
        sums: Value = _pool(node, powers, "sum", _window(node, x, node.attributes["kernel_shape"]))
    else:
        sums = ops.reduce(powers, "sum", range(2, x.rank))
    return ops.cast(ops.Pow(sums, wide.like(1 / p)), x.dtype)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node, x: Value) -> Value:
    return ops.reduce(x, "max" if "Max" in node.op_type else "mean", range(2, x.rank))
