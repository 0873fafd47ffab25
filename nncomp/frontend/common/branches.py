"""Builds an If from two subgraphs, for every front end."""

import itertools
from collections.abc import Iterable, Sequence

from nncomp.frontend.common.translation import Subgraph, Translation
from nncomp.ir import dims, folding, ops
from nncomp.ir.control import If, body_graph, body_inputs, has_checks, own_symbols
from nncomp.ir.dims import Dim, Polynomial
from nncomp.ir.errors import MisfitError
from nncomp.ir.graph import Graph
from nncomp.ir.guards import Guard
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

Pair = tuple[Dim, Dim]  # one axis of a result, in each branch


class RanksDifferError(ModelError):
    """A front end may mend this by moving the readers of the results into both branches."""


def branch(
    translation: Translation, condition: Value, then: Subgraph, otherwise: Subgraph
) -> list[Value]:
    """Gives the results of the branch that is taken. Only that one runs, and is checked."""
    (known,) = translation.entries(condition := ops.reshape(condition, ()))
    if not isinstance(known, Value | Polynomial):
        return (then if known else otherwise).inline()
    sides = {True: then, False: otherwise}
    bodies, errors, outer = {}, {}, [*then.outer, *otherwise.outer]
    for taken, side in sides.items():
        try:
            bodies[taken], captured = translation.region([], _confined(translation, side), outer)
        except MisfitError as error:
            errors[taken] = error
    if len(errors) == len(sides):
        raise MisfitError(f"{errors[True]}; and in its other branch, {errors[False]}")
    for taken, problem in errors.items():
        reason = f"its {'then' if taken else 'else'} branch is taken, but cannot run: {problem}"
        _require(translation, condition, not taken, reason)
        return sides[not taken].inline()
    for first, second in zip(*(body.outputs.values() for body in bodies.values()), strict=True):
        if first.rank == second.rank:
            continue
        if (usual := _unless_empty(known)) is None:
            raise RanksDifferError(
                f"its branches give {first.type} and {second.type}, and what reads that needs one "
                "rank. To compile one branch alone, give what decides it in `constants` or `shapes`"
            )
        _require(translation, condition, usual, "the rank changes if an axis is empty")
        return sides[usual].inline()
    return _either(translation, condition, captured, bodies[True], bodies[False])


def _confined(translation: Translation, side: Subgraph) -> Subgraph:
    def translate(own: Sequence[Value], outer: Sequence[Value]) -> list[Value]:
        with translation.broadcasting.branch():
            return side.translate(own, outer)

    return Subgraph(side.outer, translate)


def _require(translation: Translation, condition: Value, wanted: bool, reason: str) -> None:
    """A condition on sizes becomes a guard, which is checked before anything runs."""
    (known,) = translation.entries(condition)
    if isinstance(known, Polynomial):
        checked = ops.sizes([known])
        checked.guards.append(Guard(known, "==", int(wanted), f"node {checked.name!r}: {reason}"))
        translation.fold(checked)
    else:
        translation.check(ops.Not(condition) if wanted else condition, reason)


def _unless_empty(condition: Dim | Value) -> bool | None:
    """One branch is taken unless a tensor is empty, as for `x[:, :1].squeeze(1)`."""
    if isinstance(condition, Value):
        return None
    filled = {x: dims.symbol(x.name, 1, x.upper) for x in dims.symbols(condition) if x.lower == 0}
    low, high = dims.bounds(dims.substitute(condition, filled))
    return bool(low) if low == high else None


def _either(
    translation: Translation, condition: Value, captured: Sequence[Value], *bodies: Graph
) -> list[Value]:
    """Where sizes differ, each branch also gives its own, and a new symbol is bound to that."""
    pairs = list(zip(*(body.outputs.values() for body in bodies)))
    axes = [list(zip(first.shape, second.shape)) for first, second in pairs]
    inner = {symbol for body in bodies for symbol in own_symbols(body)}
    (known,) = translation.entries(condition)
    outside = (x for x in itertools.chain(*axes) if inner.isdisjoint(dims.symbols(*x)))
    matched = {} if isinstance(known, Value) else _matched_sizes(known, outside)
    varying = [
        x for x in dict.fromkeys(itertools.chain(*axes)) if x[0] != x[1] and x not in matched
    ]
    must_run = any(map(has_checks, bodies))

    def completed(side: int) -> Graph:
        body = bodies[side]
        results = [_fitted(pair[side], sizes, matched) for pair, sizes in zip(pairs, axes)]
        results += (ops.sizes([sizes[side]]) for sizes in varying)
        results += [ops.constant(False)] if must_run else []
        return body_graph(body.inputs, results, body)

    op = _with_random_state(condition, tuple(captured), completed(0), completed(1))
    results = op.each_result()
    if must_run:  # even if nothing reads its results
        translation.check(results.pop(), "")
    chosen = dict(matched)
    for both, scalar in zip(varying, results[len(pairs) :]):
        chosen[both] = translation.bind(scalar, max(min(dims.bounds(x)[0] for x in both), 0))
    for number, (pair, sizes) in enumerate(zip(pairs, axes)):
        if any(both in varying for both in sizes):
            shape = tuple(chosen.get(both, both[0]) for both in sizes)
            results[number] = ops.Result(op, number, shape)
        elif formula := _chosen_formula(condition, pair[0], pair[1], inner):
            results[number] = formula
    return results[: len(pairs)]


def _with_random_state(condition: Value, captured: tuple[Value, ...], *bodies: Graph) -> If:
    if any(body.random_states for body in bodies):
        (inner,) = body_inputs([state := ops.RandomState()], len(captured))
        bodies = tuple(body.with_random_state(inner, inner) for body in bodies)
        captured = (*captured, state)
    return If(condition, captured, *bodies)


def _matched_sizes(condition: Dim, pairs: Iterable[Pair]) -> dict[Pair, Dim]:
    """If one branch is taken whenever two sizes differ, as one that resizes is, its size holds."""
    matched = {}
    for a, b in pairs:
        differ = dims.is_negative(a - b) + dims.is_negative(b - a)
        if a != b and (dims.at_most(differ, condition) or dims.at_most(differ, 1 - condition)):
            matched[a, b] = a if dims.at_most(differ, condition) else b
    return matched


def _fitted(y: Value, axes: Sequence[Pair], matched: dict[Pair, Dim]) -> Value:
    """This changes only the type: in the branch that is taken, the sizes are these already."""
    for axis, both in enumerate(axes):
        if both in matched and y.shape[axis] != matched[both]:
            y = ops.crop_or_pad(y, axis, 0, matched[both])
    return y


def _chosen_formula(
    condition: Value, first: Value, second: Value, inner: set[dims.Symbol]
) -> Value | None:
    """Shapes that both branches know are chosen outside them, where they can stay known."""
    tables = [table for x in (first, second) if (table := folding.entries(x)) is not None]
    if len(tables) < 2 or first.shape != second.shape or not tables[0].size:
        return None
    if not inner.isdisjoint(dims.symbols(*tables[0].flat, *tables[1].flat)):
        return None
    a, b = (ops.sizes(x.ravel().tolist(), x.shape, first.dtype) for x in tables)
    return a if (tables[0] == tables[1]).all() else ops.Where(condition, a, b)
