"""Convolution whose taps mostly meet padding, as a wide dilation's do on a small image.

Each axis is cut into bands, in which the same taps lie inside the image. A band is a smaller
convolution of its own, which needs no padding.
"""

import dataclasses
import itertools
import math

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.target import Target
from nncomp.ir.types import replaced
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices

_MOST_BANDS = 3  # along one axis
_LEAST_POSITIONS = 48  # for each band, which reads its own copy of the weights
_MOST_WORK = 0.6  # as a share of the whole, above which Winograd saves more

Band = tuple[range, range]  # positions of the result, and the taps that they need


def _bands(node: ops.Conv, axis: int) -> list[Band]:
    """There are none if the axis had better stay whole."""
    size, length, before = node.x.shape[2 + axis], node.shape[2 + axis], node.before[axis]
    if not (isinstance(size, int) and isinstance(length, int) and isinstance(before, int)):
        return []
    taps, stride, dilation = node.window.taps[axis], node.strides[axis], node.dilations[axis]

    def reaching(edge: int, tap: int) -> int:
        (position,) = dims.static([dims.ceildiv(before + edge - tap * dilation, stride)])
        return min(max(position, 0), length)

    inside = [range(reaching(0, tap), reaching(size, tap)) for tap in range(taps)]
    edges = sorted({0, length, *(end for span in inside for end in (span.start, span.stop))})
    if len(edges) > _MOST_BANDS + 1:
        return []
    bands = []
    for start, stop in itertools.pairwise(edges):
        if not (needed := [tap for tap in range(taps) if start in inside[tap]]):
            return []
        bands.append((range(start, stop), range(needed[0], needed[-1] + 1)))
    return bands


def _sliced(x: Value, axis: int, start: Dim, length: int) -> Value:
    return products.kept_narrow(x, lambda x: ops.Slice(x, 2 + axis, start, length))


def _narrowed(node: ops.Conv, axis: int, positions: range, taps: range) -> ops.Conv:
    stride, dilation = node.strides[axis], node.dilations[axis]
    first, last = (positions[end] * stride + taps[end] * dilation for end in (0, -1))
    return dataclasses.replace(
        node,
        x=_sliced(node.x, axis, first - node.before[axis], last - first + 1),
        weights=_sliced(node.weights, axis, taps[0], len(taps)),
        before=replaced(node.before, axis, 0),
        after=replaced(node.after, axis, 0),
    )


def _joined(node: ops.Conv, cuts: list[tuple[int, list[Band]]]) -> Value:
    if not cuts:
        return node
    (axis, bands), *rest = cuts
    pieces = tuple(_joined(_narrowed(node, axis, *band), rest) for band in bands)
    return ops.Concat(pieces, 2 + axis) if len(pieces) > 1 else pieces[0]


def in_bands(node: ops.Conv, target: Target, choices: Choices) -> Value | None:
    cuts, work = [], 1.0
    for axis, taps in enumerate(node.window.taps):
        if bands := _bands(node, axis):
            cuts.append((axis, bands))
            work *= sum(len(at) * len(used) for at, used in bands) / (bands[-1][0].stop * taps)
    count = math.prod(len(bands) for _, bands in cuts)
    positions = dims.typical(node.type.size // node.shape[1])
    pays = work <= _MOST_WORK and (count == 1 or positions >= count * _LEAST_POSITIONS)
    if work == 1 or choices.winograd or not choices.takes("in_bands", pays):
        return None
    return _joined(node, cuts)
