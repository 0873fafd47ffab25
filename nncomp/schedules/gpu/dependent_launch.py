"""Programmatic dependent launch: a kernel starts while the one before it is still running."""

from collections.abc import Mapping

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, below
from nncomp.ir.kernel.statements import (
    Check,
    PrefetchSpan,
    Statement,
    Synchronize,
    buffer_names,
    flattened,
)
from nncomp.ir.types import bits
from nncomp.ir.value import Value

_LEAST_SHARE, _MOST_SHARE = 1 << 10, 1 << 17  # bytes of one weight that one block asks for


def follow_launch(kernel: KernelBuilder, tensors: Mapping[Value, Buffer]) -> None:
    """Add the wait to a finished kernel. Only weights may be touched before it, and it comes as
    late as that allows.

    Every thread waits, even one with no work: a kernel's end must imply the end of all before it.
    """
    body = kernel.phases[-1].tasks.body
    changing = {buffer.name for x, buffer in tensors.items() if not isinstance(x, ops.Constant)}

    def must_wait(statement: Statement) -> bool:
        reports = any(isinstance(x, Check) for x in flattened([statement]))
        return reports or not changing.isdisjoint(buffer_names([statement]))

    first = next((at for at, x in enumerate(body) if must_wait(x)), len(body))
    body.insert(first, Synchronize("follow_launch"))


def prefetch_weights(kernel: KernelBuilder, thread: Dim, tensors: Mapping[Value, Buffer]) -> None:
    """The first blocks ask for a share each."""
    blocks = kernel.phases[-1].tasks
    sharing = min(max(dims.typical(blocks.extent), 1), kernel.target.multiprocessors)
    with kernel.when(below(thread, 1)):
        for weight, buffer in tensors.items():
            size = dims.typical(weight.type.bytes) // 16 * 16
            share = min(-(-size // (sharing * _LEAST_SHARE)) * _LEAST_SHARE, _MOST_SHARE)
            start = dims.of(blocks.counter) * share
            if isinstance(weight, ops.Constant) and size >= _LEAST_SHARE // 8:
                with kernel.when(below(dims.of(blocks.counter), min(sharing, -(-size // share)))):
                    span = dims.minimum(share, size - start)
                    kernel.append(PrefetchSpan(buffer, start * 8 // bits(buffer.dtype), span))
