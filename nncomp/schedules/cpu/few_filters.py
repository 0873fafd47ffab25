"""Convolution to a few channels, as in the last layer of a model that makes an image or a sound.

So few filters leave most lanes empty. The taps along the last axes become filters of their own,
and what each gives is shifted into place and added up.
"""

import dataclasses
import functools
import math

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import microkernels
from nncomp.schedules.cpu.conv import direct_conv

_MOST_FILTERS, _MOST_TERMS = 4, 16
_TERM_COST = 4  # in steps of one vector: a term is stored, and then read alone


def _cost(node: ops.Conv, kept: int, target: Target) -> float:
    """For one position, if the axes after the first `kept` give up their taps."""
    filters, channels, *taps = dims.static(node.weights.shape)
    terms = math.prod(taps[kept:])
    if terms > _MOST_TERMS or any(stride > 1 for stride in node.strides[kept:]):
        return math.inf
    dtype = microkernels.operands_for(node.x, node.weights, target)[0].dtype
    steps = dims.ceildiv(channels, products.packing(dtype)) * math.prod(taps[:kept])
    adding = _TERM_COST * filters * terms if terms > 1 else 0
    return steps * dims.ceildiv(filters * terms, target.lanes) + adding


def taps_as_filters(node: ops.Conv, target: Target, choices: Choices) -> Value | None:
    (filters, channels, *taps), rank = dims.static(node.weights.shape), node.rank - 2
    kept = min(range(rank, -1, -1), key=lambda kept: _cost(node, kept, target))
    if filters > _MOST_FILTERS or node.groups > 1 or kept == rank or choices.winograd:
        return None
    moved, terms = rank - kept, math.prod(taps[kept:])

    def by_term(x: Value) -> Value:
        x = ops.move_axis(ops.Reshape(x, (filters, channels, *taps[:kept], terms)), -1, 0)
        return ops.Reshape(x, (terms * filters, channels, *taps[:kept], *[1] * moved))

    weights = products.kept_narrow(node.weights, by_term)
    before, after = ((*amounts[:kept], *[0] * moved) for amounts in (node.before, node.after))
    wide = dataclasses.replace(node, weights=weights, before=before, after=after)
    parts, shifted = direct_conv(wide, target, choices), []
    for number, tap in enumerate(np.ndindex(*taps[kept:])):
        part: Value = ops.Slice(parts, 1, number * filters, filters)
        for axis, offset in enumerate(tap, kept):
            start = offset * node.dilations[axis] - node.before[axis]
            part = ops.crop_or_pad(part, 2 + axis, start, node.shape[2 + axis])
        shifted.append(part)
    return functools.reduce(ops.Add, shifted)
