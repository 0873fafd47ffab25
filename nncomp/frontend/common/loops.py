"""Builds a Loop from a subgraph, for every front end.

A size that changes from one iteration to the next is a symbol of the body's own. It is also carried
as one more state, so that a new symbol outside can be bound to its last value.
"""

from collections.abc import Sequence

from nncomp.frontend.common.translation import Subgraph, Translation
from nncomp.ir import dims, guards, ops
from nncomp.ir.control import Loop, body_graph, body_inputs, has_checks, with_fresh_numbers
from nncomp.ir.dims import Dim
from nncomp.ir.graph import Graph
from nncomp.ir.types import replaced
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_FOREVER = (1 << 62) - 1


def as_row(x: Value) -> Value:
    """Pieces that are made into rows like this end up stacked."""
    return ops.Reshape(x, (1, *x.shape))


def loop(
    translation: Translation,
    count: Value | None,
    condition: Value | None,
    states: Sequence[Value],
    body: Subgraph,
) -> list[Value]:
    """Gives the final states, and each kind of piece joined along its first axis.

        body: (iteration, condition, *states) -> (condition, *states, *pieces)

    Without a condition to start from, the body's own is ignored.
    """
    starts = [ops.reshape(condition, ()) if condition else ops.constant(True), *states]
    inner, captured = _settled_body(translation, starts, body)
    still_going, *results = inner.outputs.values()
    still_going = ops.reshape(still_going, ()) if condition else inner.inputs[1]
    builder = _Builder(translation, inner, starts, [still_going, *results[: len(states)]])
    limit = ops.clip(ops.reshape(count, ()), 0, _FOREVER) if count else ops.sizes([_FOREVER])
    return builder.build(limit, captured, results[len(states) :])


def _settled_body(
    translation: Translation, starts: Sequence[Value], body: Subgraph
) -> tuple[Graph, tuple[Value, ...]]:
    """The body is translated again, with a symbol for each size that changed, until none does."""
    shapes = [x.shape for x in starts]
    while True:
        inputs = body_inputs([ops.sizes([0]), *starts])
        inputs[1:] = (ops.Input(x.label, x.dtype, shape) for x, shape in zip(inputs[1:], shapes))
        inner, captured = translation.region(inputs, body, body.outer)
        for number, after in enumerate(list(inner.outputs.values())[1 : len(starts)], 1):
            if (before := inputs[1 + number]).rank != after.rank:
                raise ModelError(
                    f"a state goes from {before.type} to {after.type}, and must keep its rank; "
                    "export the model with a first value of that rank"
                )
            shapes[number] = tuple(
                translation.new_size() if old == first and not _equal(inner, old, new) else old
                for first, old, new in zip(starts[number].shape, before.shape, after.shape)
            )
        if shapes == [x.shape for x in inputs[1:]]:
            return inner, captured


def _equal(body: Graph, left: Dim, right: Dim) -> bool:
    """Whether the body's guards make two sizes equal."""
    if left == right or any(
        x.relation == "==" and {x.left, x.right} == {left, right} for x in body.guards
    ):
        return True
    solved = guards.solve(body.guards, body.symbols)
    return dims.substitute(left, solved) == dims.substitute(right, solved)


class _Builder:
    def __init__(
        self, translation: Translation, body: Graph, starts: list[Value], results: list[Value]
    ) -> None:
        self._translation, self._body, self._count = translation, body, len(starts)
        self._starts, self._results = list(starts), list(results)
        self._inputs = list(body.inputs[: 1 + len(starts)])
        self._checks: list[ops.Bind] = []
        self._own = {dims.as_atom(bind.size) for bind in body.binds if bind.gives_size}
        self._shapes = [self._state_shape(number) for number in range(len(starts))]

    def _carry(self, start: Dim, following: Dim, is_total: bool = False) -> ops.Input:
        """Adds a state for a size, and gives what stands for it in the body."""
        before = ops.Input(f"size{len(self._inputs)}", "int64", ())
        self._inputs.append(before)
        self._starts.append(ops.sizes([start]))
        self._results.append(
            before + ops.sizes([following]) if is_total else ops.sizes([following])
        )
        return before

    def _state_shape(self, number: int) -> list[Dim | ops.Input]:
        start, before, after = self._starts[number], self._inputs[1 + number], self._results[number]
        axes = list(zip(start.shape, before.shape, after.shape))
        self._own.update(dims.as_atom(old) for first, old, _ in axes if old != first)
        spelt = [first if old == first else new for first, old, new in axes]
        self._results[number] = ops.reshape(after, spelt)
        return [first if old == first else self._carry(first, new) for first, old, new in axes]

    def _varies(self, size: Dim) -> bool:
        return not self._own.isdisjoint(dims.symbols(size))

    def _common_size(self, size: Dim) -> Dim | ops.Input:
        """All pieces must have this size, though the body finds it anew each time."""
        if not self._varies(size):
            return size
        before = self._carry(0, size)
        differs = (self._inputs[0] > 0) & ops.Not(ops.Equal(before, ops.sizes([size])))
        message = "its pieces differ in a size along which they are not joined"
        self._checks.append(ops.check(differs, message))
        return before

    def _joined_shape(self, piece: Value) -> list[Dim | ops.Input]:
        return [
            self._carry(0, piece.shape[0], is_total=True),
            *map(self._common_size, piece.shape[1:]),
        ]

    def _op(
        self, limit: Value, captured: Sequence[Value], rows: Sequence[Value], capacity: Dim
    ) -> Loop:
        inputs = [*self._inputs, *self._body.inputs[1 + self._count :]]
        body = body_graph(inputs, [*self._results, *rows], self._body)
        body = Graph(inputs, body.outputs, body.guards, [*body.binds, *self._checks])
        body, captured = with_fresh_numbers(body, captured)
        return Loop(limit, tuple(self._starts), captured, body, capacity)

    def build(self, limit: Value, captured: Sequence[Value], pieces: list[Value]) -> list[Value]:
        """If all sizes are known before the loop, its pieces are written where they will stay."""
        translation = self._translation
        (known,) = translation.entries(limit)
        is_planned = (
            not (isinstance(known, int) and known > dims.MAX_SYMBOLIC_SIZE)
            and not any(self._varies(size) for piece in pieces for size in piece.shape)
            and not self._op(limit, captured, [], 0).may_stop_early
        )
        if pieces and is_planned:
            capacity, shapes = translation.bound(known), self._shapes
            rows = [ops.reshape(x, x.shape[1:]) if x.shape[0] == 1 else x for x in pieces]
            op = self._op(ops.sizes([capacity]), captured, rows, capacity)
        else:
            shapes = [*self._shapes, *map(self._joined_shape, pieces)]
            op = self._op(limit, captured, pieces, 0)
        done, finals, stacks = op.results()
        if has_checks(op.body):  # so it must run, even if nothing reads its results
            translation.check(done < 0, "")
        last, results = dict(zip(self._inputs[1:], finals)), [*finals[: self._count], *stacks]
        for at, sizes in enumerate(shapes):
            if any(isinstance(x, Value) for x in sizes):
                shape = (translation.bind(last[x], 0) if isinstance(x, Value) else x for x in sizes)
                number = 1 + at if at < self._count else 1 + len(finals) + at - self._count
                results[at] = ops.Result(op, number, tuple(shape))
        for at, piece in enumerate(pieces if is_planned else (), self._count):
            joined = replaced(piece.shape, 0, op.capacity * piece.shape[0])
            results[at] = ops.reshape(results[at], joined)
        return results[1:]
