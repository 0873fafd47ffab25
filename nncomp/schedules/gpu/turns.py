"""How a kernel starts on cards that launch it while the one before is still running."""

from collections.abc import Mapping

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, below
from nncomp.ir.kernel.statements import PrefetchSpan, Synchronize
from nncomp.ir.types import bits
from nncomp.ir.value import Value

_LEAST_SHARE, _MOST_SHARE = 1 << 10, 1 << 17  # bytes of one weight that one block asks for


def take_turn(kernel: KernelBuilder, thread: Dim, weights: Mapping[Buffer, Value]) -> None:
    """Only weights may be touched before the wait, so the first blocks ask for a share each.

    Every thread waits, even one with no work: a kernel's end must imply the end of all before it.
    """
    blocks = kernel.phases[-1].tasks
    sharing = min(max(dims.typical(blocks.extent), 1), kernel.target.multiprocessors)
    with kernel.when(below(thread, 1)):
        for buffer, weight in weights.items():
            size = dims.typical(weight.type.bytes) // 16 * 16
            share = min(-(-size // (sharing * _LEAST_SHARE)) * _LEAST_SHARE, _MOST_SHARE)
            start = dims.of(blocks.counter) * share
            if size >= _LEAST_SHARE // 8:
                with kernel.when(below(dims.of(blocks.counter), min(sharing, -(-size // share)))):
                    span = dims.minimum(share, size - start)
                    kernel.append(PrefetchSpan(buffer, start * 8 // bits(buffer.dtype), span))
    kernel.append(Synchronize("take_turn"))
