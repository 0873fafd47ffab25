"""Transposed convolution, as ordinary ones.

Results at one position modulo the stride, which is their phase, use the same taps. Phases that read
the same pixels are the filters of one convolution, and the results are then interleaved. No phase
is filled up with taps of zero, which would hand it a NaN that it does not depend on.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.ops.indexing import Concat, pad
from nncomp.ir.ops.views import Reshape, Slice, SlidingWindows, Transpose, broadcast, reshape
from nncomp.ir.ops.windows import Conv, Window, crop_or_pad
from nncomp.ir.value import Value


@dataclass(frozen=True)
class _Run:
    """Neighbouring phases of an axis that read the same pixels."""

    phases: range
    taps: range  # of the first phase; each next phase has the taps after those
    lags: range  # how far each tap's pixel lies before the result's position


@dataclass(frozen=True)
class _Axis:
    runs: list[_Run]
    longest_lag: int
    halo: int  # between the shortest lag and the longest
    left: Dim  # the padding of the input
    right: Dim
    start: Dim  # of the result, in the interleaved phases
    length: Dim


def _runs(taps: int, stride: int, dilation: int, shift: int) -> list[_Run]:
    """Phase 0 lies `shift` places into the uncropped result."""
    common, runs = math.gcd(stride, dilation), list[_Run]()
    for phase in range(stride):
        meeting = (t for t in range(taps) if (t * dilation - shift) % stride == phase)
        own, step = range(next(meeting, taps), taps, stride // common), dilation // common
        lag = (own.start * dilation - shift) // stride
        run = _Run(range(phase, phase + 1), own, range(lag, lag + len(own) * step, step))
        if runs and runs[-1].lags == run.lags:
            runs[-1] = replace(runs[-1], phases=range(runs[-1].phases.start, phase + 1))
        else:
            runs.append(run)
    return runs


def _axis(size: Dim, taps: int, stride: int, dilation: int, before: Dim, after: Dim) -> _Axis:
    # Where the phases differ anyway, they start where the crop does, which often saves a copy.
    differ = len(_runs(taps, stride, dilation, 0)) > 1
    shift = before % stride if differ and isinstance(before, int) else 0
    runs, span = _runs(taps, stride, dilation, shift), (taps - 1) * dilation + 1
    shortest, longest = -shift // stride, (span - 1 - shift) // stride
    # Positions of which the crop would leave nothing are not computed.
    left = _clamped(longest - before // stride, halo := longest - shortest)
    right = _clamped((span - after - 1 - shift) // stride - shortest, halo)
    start, length = before - shift - (longest - left) * stride, (size - 1) * stride + span
    return _Axis(runs, longest, halo, left, right, start, length - before - after)


def conv_transpose(x: Value, weights: Value, window: Window, groups: int = 1) -> Value:
    """`weights` is [channels, filters / groups, taps...], and the window's padding crops."""
    rank, (batch, _, *given), filters = len(window.taps), x.shape, weights.shape[1]
    parts = window.taps, window.strides, window.dilations, window.before, window.after
    axes = [_axis(*each) for each in zip(given, *parts)]
    sizes = [dims.tidied(axis.left + n + axis.right - axis.halo) for axis, n in zip(axes, given)]
    padding = tuple(axis.left for axis in axes), tuple(axis.right for axis in axes)
    boxes = list(itertools.product(*(axis.runs for axis in axes)))
    if sum(all(run.taps for run in box) for box in boxes) > 1:
        x, padding = pad(x, *padding), ((0,) * rank, (0,) * rank)  # one copy serves them all

    def convolved(box: Sequence[_Run]) -> Value:
        shape = batch, groups, math.prod(len(run.phases) for run in box), filters, *sizes
        if not all(run.taps for run in box):
            return broadcast(x.like(0), shape)
        seen = x
        for at, (run, axis) in enumerate(zip(box, axes), 2):
            if unread := axis.halo - (run.lags[-1] - run.lags[0]):
                seen = Slice(seen, at, axis.longest_lag - run.lags[-1], seen.shape[at] - unread)
        dilations = tuple(run.lags.step if len(run.lags) > 1 else 1 for run in box)
        y = Conv(seen, _filters(weights, box, groups), (1,) * rank, dilations, *padding, groups)
        return Reshape(y, shape)

    y = _in_order_of_phase({box: convolved(box) for box in boxes})
    y = Reshape(y, (batch, groups, *window.strides, filters, *sizes))
    interleaved = itertools.chain(*((3 + rank + axis, 2 + axis) for axis in range(rank)))
    y = Transpose(y, (0, 1, 2 + rank, *interleaved))
    y = reshape(y, (batch, groups * filters, *(n * s for n, s in zip(sizes, window.strides))))
    for at, axis in enumerate(axes, 2):
        y = crop_or_pad(y, at, axis.start, axis.length)
    return y


def _in_order_of_phase(results: Mapping[tuple[_Run, ...], Value]) -> Value:
    """Joins them in one copy. Each has its own phases along axis 2, in row-major order."""
    if len(results) == 1:
        return next(iter(results.values()))
    pieces = {}
    for (*outer, last), y in results.items():
        for number, phase in enumerate(itertools.product(*(run.phases for run in outer))):
            pieces[*phase, last.phases.start] = Slice(y, 2, number * (n := len(last.phases)), n)
    return Concat(tuple(pieces[phase] for phase in sorted(pieces)), 2)


def _clamped(size: Dim, most: Dim) -> Dim:
    return dims.maximum(dims.minimum(size, most), 0)


def _filters(weights: Value, runs: Sequence[_Run], groups: int) -> Value:
    """For each group and phase, with their taps reversed."""
    rank, (channels, filters, *taps) = len(runs), weights.shape
    weights = Reshape(weights, (groups, channels // groups, filters, *taps))
    steps, phases = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
    reaches: Shape = tuple(len(run.taps) for run in runs)
    for axis, reach, run in zip(steps, reaches, runs):
        lengths = reach, len(run.phases)
        weights = SlidingWindows(weights, axis, run.taps[0], lengths, (run.taps.step, 1))
        weights = Slice(weights, axis, reach - 1, reach, -1)
    weights = Transpose(weights, (0, *phases, 2, 1, *steps))
    count = groups * math.prod(len(run.phases) for run in runs) * filters
    return Reshape(weights, (count, channels // groups, *reaches))
