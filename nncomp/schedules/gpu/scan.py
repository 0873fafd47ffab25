"""Running totals. Threads share a line: each adds up a piece, and then goes over it again, starting
from the total of the pieces before."""

from collections.abc import Iterator

from nncomp.ir import dims, ops
from nncomp.ir.dims import Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Variable, below, literal
from nncomp.ir.ops.kinds import COMBINERS, identity
from nncomp.ir.target import Target
from nncomp.ir.types import computed_as, replaced, unflatten
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu.tiles import THREADS

_LEAST_PIECE = 4  # elements


class BlockCumulate(ops.Cumulate):
    is_for_gpu = True

    def emit(self, kernel: KernelBuilder) -> None:
        length, lines = self.shape[self.axis], replaced(self.shape, self.axis, 1)
        pieces = min(1 << (dims.typical(length) // (2 * _LEAST_PIECE)).bit_length(), THREADS)
        size, count, per_block = (
            dims.ceildiv(length, pieces),
            dims.product(lines),
            THREADS // pieces,
        )
        dtype = computed_as(self.dtype)
        nothing = literal(identity(self.kind, dtype), dtype)

        def add(total: Variable, element: Expr) -> None:
            kernel.assign(total, COMBINERS[self.kind](total, kernel.let(element)))

        blocks = dims.ceildiv(count, per_block)
        with kernel.blocks([blocks], THREADS) as ((block,), thread):
            piece, line = kernel.bind(thread // per_block, pieces), thread % per_block
            number = block * per_block + line

            def indices() -> Iterator[Shape]:
                with (
                    kernel.when(below(number, count)),
                    kernel.loop(dims.minimum(size, length - piece * size)) as step,
                ):
                    start = unflatten(kernel.bind(number, count), lines)
                    yield replaced(start, self.axis, kernel.bind(piece * size + step, length))

            running = kernel.variable(nothing)
            if pieces > 1:
                own, totals = kernel.variable(nothing), kernel.allocate_shared(THREADS, dtype)
                for index in indices():
                    add(own, kernel.load(self.x, index))
                kernel.write(totals, thread, own)
                kernel.barrier()
                with kernel.loop(piece) as earlier:
                    add(running, kernel.read(totals, earlier * per_block + line))
            for index in indices():
                add(running, kernel.load(self.x, index))
                kernel.store(index, running)


def block_cumulate(node: ops.Cumulate, target: Target, choices: Choices) -> Value:
    return BlockCumulate(**node.arguments())
