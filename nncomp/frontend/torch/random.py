"""Converters for random ops. They draw from the loaded module's seed, not PyTorch's generator."""

import math
from collections.abc import Sequence
from typing import Any

from nncomp.frontend.torch.call import Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.ops.random import derived
from nncomp.ir.value import Value


def _key(call: Call) -> Value:
    return ops.random_key(call.onnx.new_stream())


def _uniform(call: Call, shape: Sequence[Dim], dtype: str = "") -> Value:
    wide = (dtype or call.dtype) == "float64"
    return ops.random_uniform(shape, _key(call), "float64" if wide else "float32")


@converts("rand", "rand_like")
def below_one(call: Call, *_: Any) -> Value:
    return between(call, None, 0, 1)


@converts("uniform")
def between(call: Call, _: Any, low: float, high: float, *__: Any) -> Value:
    return ops.spread(_uniform(call, call.shape), low, high, call.stored or call.dtype)


@converts("randn", "randn_like")
def standard_normal(call: Call, *_: Any) -> Value:
    return ops.random_normal(call.shape, _key(call), call.dtype)


@converts("normal")
def normal(call: Call, mean: Any, deviation: Any, *_: Any) -> Value:
    call.onnx.check(ops.Not(call.value(deviation) >= 0), "a standard deviation is negative")
    return standard_normal(call) * call.value(deviation) + call.value(mean)


@converts("normal_functional")
def fill_normal(call: Call, _: Value, mean: float, deviation: float, *__: Any) -> Value:
    return normal(call, mean, deviation)


@converts("exponential")
def exponential(call: Call, _: Value, rate: float, *__: Any) -> Value:
    return -ops.Log(_uniform(call, call.shape)) / rate


def _words(call: Call, shape: Sequence[Dim]) -> Value:
    return ops.reshape(derived(_key(call), ops.Iota(dims.product(shape))), shape)


@converts("randint.low", "randint.low_generator")
def integers(call: Call, low: Any, high: Any, *_: Any) -> Value:
    low, high = call.value(low, "int64"), call.value(high, "int64")
    call.onnx.check(high <= low, "randint needs low below high")
    return low + ops.cast(
        ops.Mod(_words(call, call.shape), ops.cast(high - low, "uint64")), "int64"
    )


@converts("randint.default", "randint.generator")
def integers_from_zero(call: Call, high: Any, *_: Any) -> Value:
    return integers(call, 0, high)


@converts("randint_like.default", "randint_like.Tensor")
def integers_like(call: Call, _: Value, high: Any, *__: Any) -> Value:
    return integers(call, 0, high)


@converts("randint_like.low_dtype", "random.from")
def integers_between_like(call: Call, _: Value, low: Any, high: Any, *__: Any) -> Value:
    return integers(call, low, high)


@converts("random.to")
def fill_integers(call: Call, _: Value, high: Any, *__: Any) -> Value:
    return integers(call, 0, high)


@converts("bernoulli.p", "bernoulli.Tensor")
def fill_flags(call: Call, _: Any, chance: Any, *__: Any) -> Value:
    chance = call.value(chance, dtype := "float64" if call.dtype == "float64" else "float32")
    call.onnx.check(ops.Not((chance >= 0) & (chance <= 1)), "a probability is not between 0 and 1")
    return _uniform(call, call.shape, dtype) < chance


@converts("bernoulli.default")
def flags(call: Call, chances: Value, *_: Any) -> Value:
    return fill_flags(call, None, chances)


def _largest(scores: Value, count: Dim) -> Value:
    return ops.top(scores, count, scores.rank - 1, True)[1]


@converts("randperm")
def permutation(call: Call, *_: Any) -> Value:
    return _largest(ops.cast(_words(call, call.shape), "int64"), call.shape[0])


@converts("multinomial")
def choices(call: Call, weights: Value, count: Dim, replacement: bool, *_: Any) -> Value:
    """The winners of a race, in which each arrives after an exponential wait at its weight."""
    last, message = [weights.rank - 1], "the weights are negative, not finite or all zero"
    call.onnx.check(ops.Not((weights >= 0) & (weights < math.inf)), message)
    call.onnx.check(ops.reduce(weights, "max", last) <= 0, message)
    if replacement and count != 1:
        totals = ops.cumulate(ops.cast(weights, "float64"), "sum", last[0])
        points = _uniform(call, call.shape, "float64") * ops.reduce(totals, "max", last)
        return ops.place_among(totals, points, True)
    scores = ops.Log(weights) - ops.Log(-ops.Log(_uniform(call, weights.shape, weights.dtype)))
    return (
        ops.position_of_extreme(scores, "max", last[0]) if count == 1 else _largest(scores, count)
    )
