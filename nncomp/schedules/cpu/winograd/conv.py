"""Decides whether a convolution is faster by Winograd, and in which form."""

import functools
import math

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.evaluator import evaluate
from nncomp.ir.graph import Graph
from nncomp.ir.target import Target
from nncomp.ir.types import FLOATS
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import microkernels
from nncomp.schedules.cpu.matmul import packed_product
from nncomp.schedules.cpu.packing import is_live
from nncomp.schedules.cpu.paired import paired_product
from nncomp.schedules.cpu.winograd import planes
from nncomp.schedules.cpu.winograd.fused import in_blocks
from nncomp.schedules.cpu.winograd.matrices import SIDES, matrices
from nncomp.schedules.cpu.winograd.transforms import WinogradInput, WinogradOutput
from nncomp.schedules.cpu.winograd.weights import LARGEST_WEIGHT, WinogradWeights, transformed

# In multiply-adds, of which a core does about 20 in the time that it streams a weight from memory,
# and 14 in the time that it passes an element through a transform and the shared cache.
_WEIGHT_COST, _TRANSFORM_COST = 20, 14


def _weight_cost(target: Target) -> float:
    return _WEIGHT_COST * target.lanes / 16  # memory is no slower beside narrow vectors


def _direct_cost(node: ops.Conv, target: Target) -> float:
    """For one group, as is `_cost`."""
    dtype = products.operands_for(node.x, node.weights, target)[0].dtype
    rate = products.packing(dtype) if dtype in FLOATS else 1  # bytes are as slow as their points
    positions = math.prod(map(dims.typical, (node.shape[0], *node.shape[2:])))
    weights = dims.typical(node.weights.type.size) // node.groups
    return weights * max(positions, _weight_cost(target)) / rate


def _cost(node: ops.Conv, side: int, target: Target) -> float:
    batch, _, *sizes = map(dims.typical, node.shape)
    all_filters, channels = dims.static(node.weights.shape[:2])
    filters = all_filters // node.groups
    count = batch * math.prod(dims.ceildiv(n, side) for n in sizes)
    multiplying = channels * filters * math.hypot(count, _weight_cost(target))
    moved = count * (channels + filters) + (channels * filters if is_live(node.weights) else 0)
    return (side + 2) ** 2 * (multiplying + _TRANSFORM_COST * moved)


def _fits(weights: np.ndarray, side: int) -> bool:
    """Whether no result that these weights can give overflows in the transforms."""
    if weights.dtype != np.int8:
        return bool(weights.min() > -LARGEST_WEIGHT and weights.max() < LARGEST_WEIGHT)
    by_sign = weights.clip(0), weights.clip(None, 0)
    largest = 255 * max(np.abs(x.sum((1, 2, 3), np.int64)).max() for x in by_sign)
    return bool(largest < 1 << (31 - matrices(side, True).lost_bits))


def winograd_conv(node: ops.Conv, target: Target, choices: Choices) -> Value | None:
    if (node.window.taps[-2:], node.strides[-2:]) != ((3, 3), (1, 1)):
        return None
    return _attempt(node, _direct_cost(node, target), target, choices, node)


def _attempt(
    node: ops.Conv, direct: float, target: Target, choices: Choices, conv: ops.Conv
) -> Value | None:
    """`conv` is the node, or what has been made of it so far."""
    again = functools.partial(_attempt, node, direct, target, choices)
    if conv.rank > 4:
        return planes.by_planes(conv, again)
    if conv.dilations != (1, 1):
        return planes.by_phases(conv, again)
    copying = 0 if conv is node else _TRANSFORM_COST * dims.typical(conv.x.type.size)
    return _plain(conv, direct - copying / node.groups, target, choices)


def _stored_by_tile(points: Value) -> Value:
    """Stored by point, a tile's points would lie a power of two apart, in one set of the cache."""
    return ops.Transpose(ops.Store(ops.Transpose(points, (1, 0, 2))), (1, 0, 2))


def _plain(node: ops.Conv, direct: float, target: Target, choices: Choices) -> Value | None:
    """`direct` is the cost to beat."""
    (batch, filters, *sizes), groups = node.shape, node.groups
    whole = microkernels.saturates(node.x.dtype, target)  # so it multiplies in 16 bits anyway
    if not (whole or node.dtype == "float32"):
        return None
    live = not whole and is_live(node.weights)
    if not (live or node.weights.follows_from_constants):
        return None
    x, weights = products.with_whole_channels(
        products.narrowest(node.x),
        node.weights,
        groups,
        products.packing("int16" if whole else "float32"),
    )
    ranked = sorted((0, *SIDES), key=lambda side: _cost(node, side, target) if side else direct)
    sides = ranked[: ranked.index(0)] if choices.winograd is None else {choices.winograd} & {*SIDES}
    if not sides:
        return None
    image, channels = (batch, *sizes), weights.shape[1]
    by_group = groups, filters // groups, channels * 9
    right: Value
    if live:
        side, *_ = sides
        right = WinogradWeights(ops.Reshape(products.narrowest(weights), by_group), side)
    else:
        taps = evaluate(Graph([], {"taps": weights}), {})["taps"]
        if not (fitting := [side for side in sides if _fits(taps, side)]):
            return None
        side = fitting[0]
        right = ops.Constant(transformed(taps.reshape(dims.static(by_group)), side, whole))
    points = WinogradInput(x, side, image, node.before, 0 if whole else groups)
    if not whole and (fused := in_blocks(points, right, target, choices)):
        return fused
    outer, stored = points.shape[:2], points if whole else _stored_by_tile(points)
    grouped = ops.Transpose(ops.Reshape(stored, (*outer, groups, channels)), (0, 2, 1, 3))
    paired = paired_product(grouped, right, target, choices)
    sums = paired or packed_product(grouped, right, target, choices)
    joined = ops.Reshape(ops.Transpose(sums, (0, 2, 1, 3)), (*outer, filters))
    if whole:
        return WinogradOutput(joined, side, image)
    sources = x, *(paired.weights if paired else [sums.panels])
    return WinogradOutput(joined, side, image, sources, node.before)
