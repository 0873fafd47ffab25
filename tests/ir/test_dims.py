"""Symbolic sizes against Python's own integers."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nncomp.ir import dims

A, B = dims.symbol("a", 0, 40), dims.symbol("b", 1, 9)
leaves = st.sampled_from(["a", "b"]) | st.integers(-9, 20)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(
            st.sampled_from([operator.add, operator.sub, operator.mul, min, max]), inner, inner
        )
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod]),
            inner,
            st.sampled_from(["b", 2, 3, 8]),
        )
    ),
    max_leaves=8,
)


def compute(tree, a, b):
    if not isinstance(tree, tuple):
        return {"a": a, "b": b}.get(tree, tree)
    function, *operands = tree
    if a is A:
        function = {min: dims.minimum, max: dims.maximum}.get(function, function)
    return function(*(compute(operand, a, b) for operand in operands))


@settings(max_examples=25 * settings().max_examples)
@given(trees, trees, st.integers(0, 40), st.integers(1, 9))
def test_formulas_bounds_and_proofs_are_sound(tree, other, a, b):
    formula, expected = compute(tree, A, B), compute(tree, a, b)
    assert dims.substitute(formula, {dims.as_atom(A): a, dims.as_atom(B): b}) == expected
    assert (
        dims.substitute(dims.tidied(formula), {dims.as_atom(A): a, dims.as_atom(B): b}) == expected
    )
    low, high = dims.bounds(formula)
    assert low <= expected <= high
    if dims.at_most(formula, compute(other, A, B)):
        assert expected <= compute(other, a, b)


def test_splitting_and_flattening_an_index_cancels():
    assert A // B * B + A % B == A
    assert (A * 12 + B) // 12 == A


steps = st.tuples(st.integers(-3, 3), st.integers(-9, 9), st.integers(1, 7), st.integers(-2, 2))


@settings(max_examples=10 * settings().max_examples)
@given(st.lists(steps, min_size=1, max_size=3), st.integers(0, 5))
def test_divisions_of_one_size_are_tidied_and_compared_soundly(chain, least):
    def apply(x):
        for scale, shift, divisor, kept in chain:
            x = (scale * x + shift) // divisor + kept * x
        return x

    size = dims.symbol("size", least)
    formula, points = apply(size), range(least, least + 100)
    tidy = dims.tidied(formula)
    assert all(dims.substitute(tidy, {dims.as_atom(size): n}) == apply(n) for n in points)
    assert not dims.at_most(min(map(apply, points)) + 1, formula)


@pytest.mark.parametrize("multiple", [2, 7, 32])
def test_every_way_to_round_up_gives_one_formula(multiple):
    size = dims.symbol("size", 1) // 4 + 1
    ways = (
        size + (multiple - size % multiple) % multiple,
        size + -size % multiple,
        -(-size // multiple) * multiple,
        (size + multiple - 1) // multiple * multiple,
    )
    (rounded,) = set(map(dims.tidied, ways))
    assert len(dims.atoms(rounded)) == 1
    assert dims.at_most(size, rounded)
    assert not dims.at_most(size + 1, rounded)


def test_a_proof_does_not_fail_on_a_loop_that_never_runs():
    size = dims.symbol("size", 1, 512)
    assert dims.at_most(8 * dims.symbol("vector", 0, size // 8 - 1) + 8, size)
