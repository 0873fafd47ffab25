"""Builds an If. Each branch is a loop that runs once or never, and a Where picks one."""

import itertools
from collections.abc import Iterable, Sequence

from nncomp.frontend.common.translation import Subgraph, Translation
from nncomp.ir import dims, ops
from nncomp.ir.control import Loop, body_graph, body_inputs
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_ONE_BRANCH = ". To compile one branch alone, give what decides it in `constants` or `shapes`"


class _Branch:
    def __init__(self, translation: Translation, subgraph: Subgraph, taken: Value) -> None:
        self._taken, inputs = taken, body_inputs([ops.sizes([0]), taken])
        self._body, self._captured = translation.region(inputs, [], subgraph)
        self.results = list(self._body.outputs.values())

    def run(self, results: Sequence[Value]) -> list[Value]:
        """These values of the body, outside it. They hold anything if the branch is not taken."""
        body = body_graph(self._body.inputs, [self._body.inputs[1], *results], self._body)
        stacks = Loop(ops.sizes([1]), (self._taken,), self._captured, body, 1).results()[2]
        return [ops.pick(stack, 0, 0) for stack in stacks]

    def finds(self, size: Dim) -> bool:
        """Whether the size depends on data inside the branch."""
        return any(dims.as_atom(bind.size) in dims.symbols(size) for bind in self._body.binds)

    def measure(self, sizes: Sequence[Dim]) -> list[Value]:
        """Sizes that it finds take a run of their own, since results need their memory first."""
        scalars = [ops.sizes([size]) for size in sizes]
        return self.run(scalars) if any(map(self.finds, sizes)) else scalars


def branch(
    translation: Translation,
    condition: Value,
    then: Subgraph,
    otherwise: Subgraph,
    sizes_vary: bool = False,
) -> list[Value]:
    """Gives the results of the branch that is taken."""
    (known,) = translation.entries(condition)
    if not isinstance(known, Value | dims.Polynomial):
        return (then if known else otherwise).inline()
    try:
        return _either(translation, ops.reshape(condition, ()), then, otherwise, sizes_vary)
    except ModelError as error:
        raise ModelError(str(error).removesuffix(_ONE_BRANCH) + _ONE_BRANCH) from None


def _unless_empty(known: Dim | Value, then: Subgraph, otherwise: Subgraph) -> list[Value] | None:
    """One branch, if only empty tensors take the other, as for `x[:, :1].squeeze(1)`."""
    if isinstance(known, Value):
        return None
    filled = {x: dims.symbol(x.name, 1, x.upper) for x in dims.symbols(known) if x.lower == 0}
    low, high = dims.bounds(dims.substitute(known, filled))
    if low != high:
        return None
    results = (then if low else otherwise).inline()
    results[0].require_equal(known, low, "the rank changes if an axis is empty")
    return results


def _either(
    translation: Translation, condition: Value, then: Subgraph, other: Subgraph, sizes_vary: bool
) -> list[Value]:
    (known,) = translation.entries(condition)
    yes, no = _Branch(translation, then, condition), _Branch(translation, other, ops.Not(condition))
    pairs = list(zip(yes.results, no.results, strict=True))
    for first, second in pairs:
        if first.rank != second.rank:
            if usual := _unless_empty(known, then, other):
                return usual
            raise ModelError(_disagreement(first, second))
    axes = [list(zip(first.shape, second.shape)) for first, second in pairs]
    chosen = {} if isinstance(known, Value) else _matched_sizes(known, itertools.chain(*axes))
    others = (both for both in itertools.chain(*axes) if both not in chosen)
    varying = _varying_sizes(yes, no, others, sizes_vary)
    firsts, seconds = yes.measure([a for a, _ in varying]), no.measure([b for _, b in varying])
    for both, a, b in zip(varying, firsts, seconds):
        chosen[both] = translation.bound(ops.Where(condition, a, b))

    def fitted(y: Value, sizes: Sequence[tuple[Dim, Dim]]) -> Value:
        """It changes only the type: in the branch that is taken, the sizes are these already."""
        for axis, both in enumerate(sizes):
            y = ops.crop_or_pad(y, axis, 0, chosen[both]) if both in chosen else y
        return y

    results: list[Value] = []
    for first, second in zip(*(x.run(list(map(fitted, x.results, axes))) for x in (yes, no))):
        for both in zip(first.shape, second.shape):
            first.require_equal(*both, _disagreement(first, second))
        results.append(ops.Where(condition, first, second))
    return results


def _disagreement(first: Value, second: Value) -> str:
    return f"its branches give {first.type} and {second.type}, and must agree"


def _matched_sizes(known: Dim, sizes: Iterable[tuple[Dim, Dim]]) -> dict[tuple[Dim, Dim], Dim]:
    """Where one branch is taken whenever two sizes differ, as one that resizes is, its size."""
    matched = {}
    for a, b in sizes:
        differ = dims.is_negative(a - b) + dims.is_negative(b - a)
        if a != b and (dims.at_most(differ, known) or dims.at_most(differ, 1 - known)):
            matched[a, b] = a if dims.at_most(differ, known) else b
    return matched


def _varying_sizes(
    yes: _Branch, no: _Branch, sizes: Iterable[tuple[Dim, Dim]], sizes_vary: bool
) -> list[tuple[Dim, Dim]]:
    """These pairs of sizes are found in a branch, or are never equal.

    Unless `sizes_vary`, any other pair is guarded to be equal, so that it is known before the run.
    """
    return [
        (a, b)
        for a, b in dict.fromkeys(sizes)
        if yes.finds(a)
        or no.finds(b)
        or dims.at_most(a + 1, b)
        or dims.at_most(b + 1, a)
        or (a != b and sizes_vary)
    ]
