"""Hypothesis strategies for graphs whose sizes are awkward for vectors and tiles."""

import math

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from support import RUNNABLE_TARGETS, graph_of, random_array, tensor, weights

from nncomp.ir import ops, symbol

targets = st.sampled_from(RUNNABLE_TARGETS)
# 0, 1, primes, whole vectors, and one past a vector or a tile.
sizes = st.sampled_from([3, 1, 2, 4, 5, 7, 9, 13, 16, 17, 32, 33, 49, 65, 0])
small_sizes = st.sampled_from([3, 1, 2, 5, 7, 9])
positive_sizes = st.sampled_from([3, 1, 2, 5, 7, 8, 9, 13, 16, 17, 31, 33, 48, 49, 65, 97, 129])


def maybe_symbolic(draw, name, size):
    return symbol(name) if draw(st.booleans()) else size


def _axis(draw, x):
    return draw(st.integers(0, x.rank - 1))


def _unary(draw, x, _):
    smooth = [ops.Tanh, ops.Sigmoid, ops.Erf, ops.Gelu, ops.GeluTanh, ops.Abs, ops.Neg]
    return draw(st.sampled_from(smooth))(x)


def _binary(draw, x, earlier):
    others = [value for value in earlier if value.shape == x.shape]
    others.append(weights(*(n if draw(st.booleans()) else 1 for n in x.shape), seed=len(earlier)))
    op = draw(st.sampled_from([ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum]))
    return op(x, draw(st.sampled_from(others)))


def _transpose(draw, x, _):
    return ops.Transpose(x, tuple(draw(st.permutations(range(x.rank)))))


def _reshape(draw, x, _):
    axis = _axis(draw, x)
    merged = (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
    return ops.Reshape(x, tuple(draw(st.permutations([*merged, 1][:4] if x.rank < 4 else x.shape))))


def _slice(draw, x, _):
    axis, step = _axis(draw, x), draw(st.sampled_from([1, 2, -1, -3]))
    picked = range(x.shape[axis])[draw(st.integers(0, x.shape[axis])) :: step]
    return ops.Slice(x, axis, picked.start if picked else 0, len(picked), step)


def _concat(draw, x, earlier):
    other = draw(st.sampled_from([value for value in earlier if value.shape == x.shape]))
    return ops.Concat((x, other * 2), _axis(draw, x))


def _pad(draw, x, _):
    amounts = st.tuples(*[st.integers(0, 2)] * x.rank)
    before, (*after, last) = draw(amounts), draw(amounts)
    last += -(before[-1] + x.shape[-1] + last) % draw(st.sampled_from([1, 16]))
    return ops.Pad(x, x.like(0.5), before, (*after, last))


def _gather(draw, x, _):
    axis = _axis(draw, x)
    size = x.shape[axis]
    indices = draw(st.lists(st.integers(-size, size - 1), max_size=19)) if size else []
    return ops.Gather(x, ops.constant(indices, "int64"), axis)


def _reduce(draw, x, _):
    kinds = ["sum"] if 0 in x.shape else ["sum", "mean", "max", "min"]
    axes = draw(st.sets(st.integers(0, x.rank - 1), min_size=1))
    return ops.Tanh(ops.reduce(x, draw(st.sampled_from(kinds)), axes) * 0.25)


def _matmul(draw, x, earlier):
    if x.rank < 2:
        return x
    scale = 1 / math.sqrt(x.shape[-1] or 1)
    if draw(st.booleans()):
        return x @ ops.swap_last_axes(x) * scale
    return x @ weights(x.shape[-1], draw(sizes), seed=len(earlier), scale=scale)


def _softmax(draw, x, _):
    return ops.Softmax(x, _axis(draw, x))


def _normalize(draw, x, _):
    return ops.Normalize(x, _axis(draw, x), 0.1, draw(st.booleans()))


def _conv(draw, x, earlier):
    if x.rank < 3 or 0 in x.shape:
        return x
    rank, channels = x.rank - 2, x.shape[1]
    size, groups = draw(st.sampled_from([1, 3])), draw(st.sampled_from([1, channels]))
    shape = (channels if groups > 1 else draw(positive_sizes), channels // groups, *[size] * rank)
    filters = weights(*shape, seed=len(earlier), scale=math.prod(shape[1:]) ** -0.5)
    strides, halo = (draw(st.integers(1, 2)),) * rank, (size // 2,) * rank
    return ops.Conv(x, filters, strides, (1,) * rank, halo, halo, groups)


STEPS = [
    *(_unary, _binary, _binary, _transpose, _reshape, _slice, _concat, _pad),
    *(_gather, _reduce, _matmul, _softmax, _normalize, _conv),
]


@st.composite
def graphs(draw, most_elements=200_000):
    """A few ops of any kind, which may share values, with one to three outputs."""
    shape = [draw(small_sizes) for _ in range(draw(st.integers(0, 2)))]
    values = [tensor("x", *draw(st.permutations([*shape, draw(sizes), draw(sizes)])))]
    assume(values[0].type.size < most_elements)
    for _ in range(draw(st.integers(2, 8))):
        x = draw(st.sampled_from(values[:-4:-1]))
        if (value := draw(st.sampled_from(STEPS))(draw, x, values)).type.size < most_elements:
            values.append(value)
    return graph_of(values[-1], *draw(st.lists(st.sampled_from(values), max_size=2)))


@st.composite
def windows(draw, rank):
    """Taps, strides, dilations and padding, with input sizes that the window fits."""

    def each_axis(*choices):
        return draw(st.tuples(*[st.sampled_from(choices)] * rank))

    taps, strides, dilations = each_axis(3, 1, 2, 5), each_axis(1, 2, 3), each_axis(1, 1, 2)
    before, after = each_axis(1, 0, 2), each_axis(1, 0, 2)
    extra = each_axis(0, 1, 4, 7, 18) if rank < 3 else each_axis(0, 1, 4)
    shape = [(t - 1) * d + 1 + more for t, d, more in zip(taps, dilations, extra)]
    return ops.Window(taps, strides, dilations, before, after), shape


SPECIAL_FLOATS = np.array(
    [0.0, -0.0, 1e-45, -1e-40, 1e-38, 1e-20, 1, -1, 88.7, 89, -87, -104, 1e4, -1e4, 3e38, -3e38]
    + [np.inf, -np.inf, np.nan] * 2,
    np.float32,
)


def awkward_values(dtype, seed=0):
    """Ordinary values of a type, shuffled with its extremes."""
    ordinary = random_array(60, dtype, seed)
    if dtype == "bool":
        return ordinary
    if "float" in dtype:
        with np.errstate(over="ignore"):
            extremes = SPECIAL_FLOATS.astype(ordinary.dtype)
    else:
        limits = np.iinfo(dtype)
        extremes = np.array([limits.min, limits.max, limits.min + 1, limits.max - 1] * 3, dtype)
    return np.random.default_rng(seed).permutation(np.concatenate([ordinary, extremes]))
