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
_PART, _LEAST_PARTS = 1024, 8  # elements for one block, and how many repay two more launches
_OPS = {"sum": ops.Add, "product": ops.Mul, "max": ops.Maximum, "min": ops.Minimum}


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


def in_parts(node: ops.Cumulate, target: Target, choices: Choices) -> Value | None:
    """A few long lines would keep only a few blocks busy, so each part of them gets one."""
    axis, shape, kind = node.axis, node.shape, node.kind
    parts, lines = dims.ceildiv(shape[axis], _PART), dims.product(replaced(shape, axis, 1))
    if dims.typical(parts) < _LEAST_PARTS or dims.typical(lines) >= target.multiprocessors:
        return None
    x = ops.crop_or_pad(ops.widened(node.x), axis, 0, parts * _PART)
    split = ops.Reshape(x, (*shape[:axis], parts, _PART, *shape[axis + 1 :]))
    within = ops.Cumulate(split, kind, axis + 1)
    earlier = ops.cumulate(ops.Slice(within, axis + 1, _PART - 1, 1), kind, axis, exclusive=True)
    y = ops.Reshape(_OPS[kind](earlier, within), x.shape)
    return ops.cast(ops.Slice(y, axis, 0, shape[axis]), node.dtype)


def block_cumulate(node: ops.Cumulate, target: Target, choices: Choices) -> Value:
    return BlockCumulate(**node.arguments())
