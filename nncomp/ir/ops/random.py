"""Random numbers from a counter-based generator: SplitMix64, which hashes each element's position.

    key     = hash(seed, the op's stream, number of the call)
    element = hash(key + position * step)

So they are ordinary elementwise ops, which fuse, and give one result on any target and threads.
"""

import math
from collections.abc import Sequence

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.ops.elementwise import Cast, LibraryFunction, Log, ShiftRight, Sqrt, Where, Xor, cast
from nncomp.ir.ops.sources import Iota, RandomState
from nncomp.ir.ops.views import Slice, reshape
from nncomp.ir.value import Value

_STEP = 0x9E3779B97F4A7C15
_MANTISSAS = {"float32": (23, "int32"), "float64": (52, "int64")}  # and what converts to each


def _mixed(x: Value) -> Value:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = Xor(x, ShiftRight(x, x.like(shift))) * factor
    return Xor(x, ShiftRight(x, x.like(31)))


def derived(key: Value, counter: Value | int) -> Value:
    """A key for each counter, unrelated to the others and to `key`."""
    return _mixed(key + (cast(key.like(counter), "uint64") + 1) * _STEP)


def random_key(stream: int, seed: int | None = None) -> Value:
    """A new key in each call. Ops that must not share their numbers give different streams. With a
    `seed` of its own, an op ignores the module's."""
    state = RandomState()
    start, call = (reshape(Slice(state, 0, at, 1), ()) for at in range(2))
    return derived(derived(start if seed is None else start.like(seed), stream), call)


def random_uniform(shape: Sequence[Dim], key: Value, dtype: str = "float32") -> Value:
    """float32 or float64, strictly between 0 and 1."""
    words, (bits, whole) = derived(key, Iota(dims.product(shape))), _MANTISSAS[dtype]
    high_bits = Cast(Cast(ShiftRight(words, words.like(64 - bits)), whole), dtype)
    return reshape((high_bits + 0.5) * 2.0**-bits, shape)


def spread(uniform: Value, low: float, high: float, dtype: str) -> Value:
    """From `low` up to `high`, which rounding must not reach: `log(1 - u)` would be infinite."""
    y = cast(uniform * (high - low) + low, dtype)
    return Where(y < high, y, y.like(low)) if low < high else y


def random_normal(shape: Sequence[Dim], key: Value, dtype: str = "float32") -> Value:
    """By the Box-Muller transform."""
    radius, angle = (random_uniform(shape, derived(key, part), dtype) for part in range(2))
    return Sqrt(Log(radius) * -2) * LibraryFunction(angle * math.tau, "cos")
