"""Compiles the body of each loop as a model of its own, which the loop's kernel calls."""

from collections.abc import Callable

from nncomp.ir import dims, ops
from nncomp.ir.control import Loop
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.graph import Graph
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, literal
from nncomp.ir.kernel.statements import CallRegion
from nncomp.ir.program import ALIGNMENT, Function
from nncomp.ir.types import bits, unflatten
from nncomp.ir.value import Value


class CompiledLoop(Loop):
    program: Function  # its last input is empty, and its shape hands over the symbols
    symbols: tuple[Dim, ...]

    def emit(self, kernel: KernelBuilder) -> None:
        states, whole = len(self.states), kernel.memory_of(None, "uint8")
        first, following = self.offsets[1], self.offsets[1 + states + len(self.captured)]
        with kernel.parallel([], 0):  # on the caller's thread, so that the body has the pool
            for number, state in enumerate(self.states, 1):
                self._fill(kernel, number, state)
            counter, condition = self._place(kernel, 0), self._place(kernel, 1)
            kernel.write(*counter, literal(0, "int64"))
            going = kernel.variable(kernel.read(*condition))
            count = kernel.bind(kernel.load(self.count, ()), 1 << 62)
            with kernel.loop(count, going) as iteration:
                status = kernel.variable(literal(0, "int32"))
                tensors = self._tensors(kernel, iteration)
                kernel.append(CallRegion(self.program, tensors, status))
                for position, _ in kernel.vectors(self.offsets[1 + states] - first, ALIGNMENT):
                    kernel.write(whole, first + position, kernel.read(whole, following + position))
                kernel.write(*counter, expressions.index(iteration + 1))
                kernel.assign(going, kernel.read(*condition) & status.equals(0))

    def _tensors(self, kernel: KernelBuilder, iteration: Dim) -> list[tuple[Buffer, Dim, Shape]]:
        """The body's inputs and outputs. It reads captured tensors where they are, so their room
        goes unused; stored IR text holds the offsets of the parts after it."""
        states, whole = len(self.states), kernel.memory_of(None, "uint8")
        parts = [(whole, at, part.shape) for at, part in zip(self.offsets, self.parts)]
        captured = [(kernel.memory_of(x, "uint8"), 0, x.shape) for x in self.captured]
        results = parts[1 + states + len(captured) :]
        for number, row in list(enumerate(self.body.outputs.values()))[states:]:
            results[number] = whole, results[number][1] + iteration * row.type.bytes, row.shape
        return [*parts[: 1 + states], *captured, (whole, 0, (0, *self.symbols)), *results]

    def _place(self, kernel: KernelBuilder, number: int) -> tuple[Buffer, Dim]:
        dtype = self.parts[number].dtype
        return kernel.memory_of(None, dtype), self.offsets[number] // (bits(dtype) // 8)

    def _fill(self, kernel: KernelBuilder, number: int, operand: Value) -> None:
        buffer, start = self._place(kernel, number)
        with kernel.loop(operand.type.size) as position:
            element = kernel.load(operand, unflatten(position, operand.shape))
            kernel.write(buffer, start + position, element)


def compile_regions(graph: Graph, lower: Callable[[Graph], Function]) -> Graph:
    def change(_: Value, value: Value) -> Value:
        if type(value) is not Loop:
            return value
        body = value.body
        inner = {dims.as_atom(bind.size) for bind in body.binds}
        symbols = tuple(
            dims.of(symbol) for symbol in body.mentioned_symbols() if symbol not in inner
        )
        inputs = [*body.inputs, ops.Input("symbols", "uint8", (0, *symbols))]
        program = lower(Graph(inputs, body.outputs, body.guards, body.binds))
        return CompiledLoop(**value.arguments(), program=program, symbols=symbols)

    return graph.map(change)
