"""A recurrent layer with small weights as one kernel, whose tasks run whole sequences.

A step takes microseconds. Threads that shared it would spend as long on meeting and on passing
the state around, so each takes a few rows of the batch, and keeps their states in local memory.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.control import Loop, body_graph, body_inputs
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.folding import ConstantFolder, entries
from nncomp.ir.graph import Graph, walk
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, index, lane, literal
from nncomp.ir.kernel.statements import Rows
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, computed_as
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.matmul import TiledMatMul, pack_panels
from nncomp.schedules.cpu.microkernels import FLOAT32
from nncomp.schedules.cpu.tiles import LINE_BITS, Partition, Product

_HEIGHT = 4  # rows of a task: the fewest whose product outlasts the loading of the weights
_SMALL_BYTES = 128 << 10
_MOST_VALUES, _MOST_COLUMNS = 128, 1 << 14  # of a body; these bound its code and its local memory


class _Shares(Partition):
    """The rows of the batch, in an even number of parts, so that two threads end together."""

    @property
    def count(self) -> Dim:
        return dims.minimum(2 * dims.ceildiv(self.total, 2 * self.largest), self.total)


class Recurrence(ops.MultiResult):
    """Has the results of a Loop that runs `steps` times, and whose states are matrices.

    Each row of a state or of an output follows from the same row of the states before.
    """

    count: Value
    states: tuple[Value, ...]
    captured: tuple[Value, ...]
    body: Graph
    steps: Dim

    @functools.cached_property
    def loop(self) -> Loop:
        return Loop(self.count, self.states, self.captured, self.body, self.steps)

    @property
    def result_types(self) -> list[TensorType]:
        return self.loop.result_types

    @property
    def shares(self) -> _Shares:
        return _Shares(self.states[1].shape[0], _HEIGHT)

    @property
    def products(self) -> list[TiledMatMul]:
        return [x for x in self.body.values if isinstance(x, TiledMatMul)]

    def evaluate_results(self, *operands: np.ndarray) -> list[np.ndarray]:
        return self.loop.evaluate_results(*operands)

    def flops(self) -> Dim:
        return self.steps * sum(x.flops() for x in self.products)

    def emit(self, kernel: KernelBuilder) -> None:
        done, going, *results = kernel.results
        with kernel.parallel([], 0):
            kernel.write(kernel.memory_of(done), 0, index(self.steps))
            kernel.write(kernel.memory_of(going), 0, literal(True, "bool"))
        with kernel.parallel([self.shares.count], self.flops() // kernel.target.lanes) as (part,):
            _Task(kernel, self, *self.shares.locate(part)).emit(results)


class _Task:
    """Emits the work on some rows. To the body's formulas it is the builder, with its own hooks."""

    def __init__(self, kernel: KernelBuilder, node: Recurrence, first: Dim, height: Dim) -> None:
        self._kernel, self._node = kernel, node
        self._first = kernel.bind(first, node.states[1].shape[0])
        self._height = kernel.bind(height, _HEIGHT + 1)
        self._operands: dict[Value, Value] = dict(zip(node.body.inputs, node.operands))
        self._local: dict[Value, Rows] = {}
        self._loaded: dict[Hashable, Expr] = {}
        self._time: Dim = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def load(self, value: Value, at: Sequence[Dim], mask: Mask = None) -> Expr:
        if (key := (value, tuple(at), mask)) not in self._loaded:
            self._loaded[key] = self._kernel.let(self._element(value, tuple(at), mask))
        return self._loaded[key]

    def check(self, value: Value, failed: Expr, *message: str | Expr) -> None:
        self._kernel.check(self._node, failed, *message)

    def _element(self, value: Value, at: Shape, mask: Mask) -> Expr:
        if rows := self._local.get(value):
            return self._kernel.read(rows.buffer, self._offset(rows, at), mask)
        if value is self._node.body.inputs[0]:
            return index(self._time)
        if isinstance(value, ops.Formula):
            return value.element(cast(KernelBuilder, self), at, mask)
        if (number := ops.scalar(value)) is not None:
            return literal(number, computed_as(value.dtype))
        return self._kernel.load(self._operands[value], at, mask)

    def _offset(self, rows: Rows, at: Shape) -> Dim:
        return rows.offset + (at[0] - self._first) * rows.pitch + at[1]

    def _allocate(self, columns: Dim, copies: int = 1) -> Rows:
        line = LINE_BITS // 32
        pitch = dims.ceildiv(dims.static([columns])[0], line) * line
        return Rows(self._kernel.allocate(copies * _HEIGHT * pitch), 0, pitch)

    def _in_memory(self, result: Value, *leading: Dim) -> Rows:
        start = result.type.offset((*leading, self._first, 0))
        return Rows(self._kernel.memory_of(result), start, *dims.static(result.shape[-1:]))

    def _compute(self, values: Sequence[Value], targets: Sequence[Rows]) -> None:
        """Values of one width share a loop, and so what they have in common."""
        kernel = self._kernel
        for width in dict.fromkeys(x.shape[1] for x in values):
            with kernel.loop(self._height) as row:
                for column, mask in kernel.vectors(width, 2 * kernel.target.lanes):
                    self._loaded, at = {}, (self._first + row, column)
                    for x, rows in zip(values, targets):
                        if x.shape[1] == width:
                            element = self.load(x, at, mask)
                            kernel.write(rows.buffer, self._offset(rows, at), element, mask)

    def emit(self, results: Sequence[Value]) -> None:
        node, count = self._node, len(self._node.states) - 1
        states, (_, *outputs) = node.body.inputs[2 : 2 + count], node.body.outputs.values()
        pairs = [self._allocate(x.shape[1], copies=2) for x in states]
        computed = dict.fromkeys(x.left for x in node.products if x.left not in states)
        lefts = {x: self._allocate(x.shape[1]) for x in computed}
        sums = {x: self._allocate(x.panels.shape[0] * x.width) for x in node.products}

        def states_at(time: Dim) -> list[Rows]:
            return [Rows(x.buffer, time % 2 * _HEIGHT * x.pitch, x.pitch) for x in pairs]

        self._compute(states, states_at(0))
        with self._kernel.loop(node.steps) as self._time:
            self._local = dict(zip(states, states_at(self._time)))
            for product in node.products:
                if product.left not in self._local:
                    self._compute([product.left], [lefts[product.left]])
                    self._local[product.left] = lefts[product.left]
                self._multiply(product, sums[product])
                self._local[product] = sums[product]
            stacks = [self._in_memory(x, self._time) for x in results[count:]]
            self._compute(outputs, [*states_at(self._time + 1), *stacks])
        self._local = dict(zip(states, states_at(node.steps)))
        self._compute(states, [self._in_memory(x) for x in results[:count]])

    def _multiply(self, node: TiledMatMul, sums: Rows) -> None:
        kernel, lanes, source = self._kernel, self._kernel.target.lanes, self._local[node.left]

        def left(row: Dim, step: Shape) -> Expr:
            return kernel.read(source.buffer, self._offset(source, (self._first + row, *step)))

        def right(step: Shape, vector: int) -> Expr:
            at = panel, *step, vector * lanes + lane(lanes)
            return kernel.load(self._operands[node.panels], at)

        for height in kernel.cases(self._height, self._node.shares.sizes):
            with kernel.loop(node.panels.shape[0]) as panel:
                tile = Rows(sums.buffer, panel * node.width, sums.pitch)
                product = Product(tile, node.width // lanes, (node.steps,), left, right)
                product.emit_tile(kernel, 0, height)


def by_sequences(loop: Loop, target: Target, choices: Choices) -> Value | None:
    if not _is_separable(loop):
        return None
    body, batch, folder = loop.body, loop.states[1].shape[0], ConstantFolder(loop.body.values)
    height = _Shares(batch, _HEIGHT).sizes[0]
    captured, inputs = list(loop.captured), list(body.inputs)
    new: dict[Value, Value] = {x: x for x in inputs}

    def capture(x: Value) -> Value:
        captured.append(x)
        inputs.extend(body_inputs([x], len(inputs)))
        return inputs[-1]

    def operand(x: Value) -> Value:
        if x not in new:
            folded = folder.fold_all(x)
            new[x] = capture(folded) if ops.scalar(folded) is None else folded
        return new[x]

    size = 0
    for x in _varying(body):
        if isinstance(x, ops.MatMul):
            if not isinstance(weights := folder.fold_all(x.right), ops.Constant):
                return None
            size += weights.data.nbytes
            vectors = FLOAT32.choose_vectors(target, height, x.shape[1])
            while FLOAT32.tallest(target, vectors) < height:
                vectors -= 1
            panels = capture(pack_panels(weights, 1, vectors * target.lanes))
            new[x] = TiledMatMul(operand(x.left), panels, x.shape[1], height, 1, FLOAT32.name)
        else:
            new[x] = x.rebuilt(list(map(operand, x.operands)))
    # One sequence has only one thread, which is too few once its product repays several.
    if not 0 < size <= (_SMALL_BYTES if batch == 1 else target.level2_cache_bytes):
        return None
    outputs = list(map(operand, body.outputs.values()))
    arguments = loop.count, loop.states, tuple(captured), body_graph(inputs, outputs)
    return Recurrence(*arguments, loop.capacity)


def _varying(body: Graph) -> list[Value]:
    """What a body computes in each iteration, operands first."""
    values = walk(body.outputs.values(), stop=lambda x: x.follows_from_constants)
    return [x for x in values if not x.follows_from_constants and x not in body.inputs]


def _is_separable(loop: Loop) -> bool:
    """Whether the loop is a recurrent layer, in which no row of the batch reads another."""
    body, count = loop.body, entries(loop.count)
    runs_through = count is not None and count.item() == loop.capacity and not loop.may_stop_early
    is_plain = not (body.binds or body.guards) and len(body.values) <= _MOST_VALUES
    if not (runs_through and is_plain) or loop.capacity == 0:
        return False
    states, (_, *outputs) = body.inputs[2 : 1 + len(loop.states)], body.outputs.values()
    products = [x for x in _varying(body) if isinstance(x, ops.MatMul)]
    matrices = [*loop.states[1:], *states, *outputs, *products, *(x.left for x in products)]
    if not states or any((x.dtype, x.rank) != ("float32", 2) for x in matrices):
        return False
    batch, widths = states[0].shape[0], [x.shape[1] for x in matrices]
    if batch == 0 or any(x.shape[0] != batch for x in matrices) or dims.symbols(*widths):
        return False
    if 0 in widths or sum(dims.static(widths)) > _MOST_COLUMNS:
        return False
    local: set[Value] = {*states, *products}
    for x in _varying(body):
        if isinstance(x, ops.MatMul):
            fits = x.right.follows_from_constants
        elif local.isdisjoint(x.operands):
            fits = isinstance(x, ops.Elementwise | ops.View | ops.Gather | ops.Sizes)
        else:
            by_row = isinstance(x, ops.Elementwise) or (isinstance(x, ops.Slice) and x.axis == 1)
            fits = by_row and x.shape[:-1] == (batch,)
            local.add(x)
        if not fits:
            return False
    return True
