"""The converter for If. Each branch is a loop that runs once or never, and a Where picks one."""

import itertools
from collections.abc import Iterable, Sequence

from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.control import Loop, body_graph, body_inputs
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_ONE_BRANCH = ". To compile one branch alone, give what decides it in `constants` or `shapes`"


class _Branch:
    def __init__(self, node: Node, attribute: str, taken: Value) -> None:
        self._taken, inputs = taken, body_inputs([ops.sizes([0]), taken])
        self._body, self._captured = node.region(node.attributes[attribute], inputs, [])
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


@converts("If")
def branch(node: Node, condition: Value) -> Sequence[Value]:
    (known,) = node.entries(condition)
    if not isinstance(known, Value | dims.Polynomial):
        return _inline(node, known)
    try:
        return _either(node, ops.reshape(condition, ()))
    except ModelError as error:
        raise ModelError(str(error).removesuffix(_ONE_BRANCH) + _ONE_BRANCH) from None


def _inline(node: Node, taken: int) -> list[Value]:
    return node.inline(node.attributes["then_branch" if taken else "else_branch"])


def _unless_empty(node: Node, condition: Value) -> list[Value] | None:
    """One branch, if only empty tensors take the other, as for `x[:, :1].squeeze(1)`."""
    (known,) = node.entries(condition)
    if isinstance(known, Value):
        return None
    filled = {x: dims.symbol(x.name, 1, x.upper) for x in dims.symbols(known) if x.lower == 0}
    low, high = dims.bounds(dims.substitute(known, filled))
    if low != high:
        return None
    results = _inline(node, low)
    results[0].require_equal(known, low, "the rank changes if an axis is empty")
    return results


def _either(node: Node, condition: Value) -> Sequence[Value]:
    yes = _Branch(node, "then_branch", condition)
    no = _Branch(node, "else_branch", ops.Not(condition))
    pairs = list(zip(yes.results, no.results, strict=True))
    for first, second in pairs:
        if first.rank != second.rank:
            if usual := _unless_empty(node, condition):
                return usual
            raise ModelError(_disagreement(first, second))
    axes = [list(zip(first.shape, second.shape)) for first, second in pairs]
    chosen = _matched_sizes(node, condition, itertools.chain(*axes))
    others = (both for both in itertools.chain(*axes) if both not in chosen)
    chosen |= _chosen_sizes(node, condition, yes, no, others)

    def fitted(y: Value, sizes: Sequence[tuple[Dim, Dim]]) -> Value:
        """It changes only the type: in the branch that is taken, the sizes are these already."""
        for axis, both in enumerate(sizes):
            y = ops.crop_or_pad(y, axis, 0, chosen[both]) if both in chosen else y
        return y

    results = []
    for first, second in zip(*(x.run(list(map(fitted, x.results, axes))) for x in (yes, no))):
        for both in zip(first.shape, second.shape):
            first.require_equal(*both, _disagreement(first, second))
        results.append(ops.Where(condition, first, second))
    return results


def _disagreement(first: Value, second: Value) -> str:
    return f"its branches give {first.type} and {second.type}, and must agree"


def _matched_sizes(
    node: Node, condition: Value, sizes: Iterable[tuple[Dim, Dim]]
) -> dict[tuple[Dim, Dim], Dim]:
    """Where one branch is taken whenever two sizes differ, as one that resizes is, its size."""
    (known,) = node.entries(condition)
    matched = {}
    for a, b in sizes if isinstance(known, dims.Polynomial) else ():
        differ = dims.is_negative(a - b) + dims.is_negative(b - a)
        if a != b and (dims.at_most(differ, known) or dims.at_most(differ, 1 - known)):
            matched[a, b] = a if dims.at_most(differ, known) else b
    return matched


def _chosen_sizes(
    node: Node, condition: Value, yes: _Branch, no: _Branch, sizes: Iterable[tuple[Dim, Dim]]
) -> dict[tuple[Dim, Dim], Dim]:
    """A symbol for each pair of sizes that are found in a branch, or are never equal.

    Any other pair is guarded to be equal, so that it stays known before the run, unless the front
    end says that `sizes_vary`.
    """
    varying = [
        (a, b)
        for a, b in dict.fromkeys(sizes)
        if yes.finds(a)
        or no.finds(b)
        or dims.at_most(a + 1, b)
        or dims.at_most(b + 1, a)
        or (a != b and node.get("sizes_vary", False))
    ]
    firsts, seconds = yes.measure([a for a, _ in varying]), no.measure([b for _, b in varying])
    picked = (ops.Where(condition, a, b) for a, b in zip(firsts, seconds))
    return dict(zip(varying, map(node.bound, picked)))
