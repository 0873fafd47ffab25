"""What building a kernel for a GPU adds: its limits, copies, and programmatic dependent launch."""

import contextlib
from collections.abc import Iterator, Sequence

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.graph import Graph
from nncomp.ir.guards import Guard
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, Mask, both, lane, masked
from nncomp.ir.kernel.statements import Copy
from nncomp.ir.limits import MAX_GPU_ELEMENTS
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError
from nncomp.schedules.gpu import dependent_launch


class GpuBuilder(KernelBuilder):
    """Lowering combines it with the builder that supplies the other hooks."""

    values: list[Value]  # all that the kernel computes and reads
    buffers: dict[Value, Buffer]

    def copy(
        self, buffer: Buffer, offset: Dim, value: Value, index: Sequence[Dim], mask: Mask
    ) -> None:
        source, at, inside = value, tuple(index), mask
        while isinstance(source, ops.View | ops.Pad):
            at = source.source_index(at)
            if isinstance(source, ops.Pad):
                if repr(ops.scalar(source.fill)) not in ("0", "0.0"):
                    break
                inside = both(inside, source.inside(at))
            source = source.x
        lanes = dims.lanes(offset)
        if (place := self.locate(source, at)) and (inside is None or inside.lanes == 1):
            start = place[1] - lane(lanes)
            if dims.lanes(start) == 1 and all(
                factor % lanes == 0 for _, factor in dims.terms(start)
            ):
                self.append(Copy(buffer, offset, place[0], start, inside))
                return
        self.write(buffer, offset, masked(mask, self.load(value, index, mask), 0))

    @contextlib.contextmanager
    def blocks(self, extents: Sequence[Dim], threads: int) -> Iterator[tuple[Shape, Dim]]:
        with super().blocks(extents, threads) as (index, thread):
            sparse = any(isinstance(x, ops.Lookup) for x in self.values)
            if self.target.has_dependent_launch and not sparse:
                dependent_launch.prefetch_weights(self, thread, self.buffers)
            yield index, thread
        if self.target.has_dependent_launch:
            dependent_launch.follow_launch(self, self.buffers)

    @staticmethod
    def limits(graph: Graph) -> tuple[Guard, ...]:
        """Refuses what a GPU cannot run, and guards its 32-bit indices."""
        for value in graph.values:
            if isinstance(value, ops.Bind) and value.gives_size:
                raise ModelError(f"{value.describe()}: on a GPU, no size may depend on data")
            if isinstance(value, ops.Serial) and not value.is_for_gpu and 0 not in value.shape:
                raise ModelError(
                    f"{value.describe()}: a GPU cannot run this op. A loop or recurrent layer "
                    "needs a fixed number of steps, which `shapes` can give. Non-maximum "
                    "suppression, matrix factorisations, logcumsumexp, custom ops, and a loop or "
                    "an If with sizes that depend on data need a CPU target"
                )
        reason = "a tensor on a GPU has too many elements"
        sizes = (x.type.size for x in graph.values if not isinstance(x, ops.Rearrangement))
        guards = (Guard(size, "<=", MAX_GPU_ELEMENTS, reason) for size in dict.fromkeys(sizes))
        return tuple(guard for guard in guards if not guard.is_proved())

    @staticmethod
    def launch_symbols(graph: Graph) -> list[dims.Symbol]:
        return graph.symbols  # a launch hands every kernel all of them
