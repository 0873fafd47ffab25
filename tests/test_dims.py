"""Symbolic sizes against Python's own integers."""

import operator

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
    low, high = dims.bounds(formula)
    assert low <= expected <= high
    if dims.at_most(formula, compute(other, A, B)):
        assert expected <= compute(other, a, b)


def test_splitting_and_flattening_an_index_cancels():
    assert A // B * B + A % B == A
    assert (A * 12 + B) // 12 == A
