"""Finds how a kernel's result lies in memory, which only its fused epilogue knows."""

from collections.abc import Callable

from nncomp.ir import dims
from nncomp.ir.dims import Shape
from nncomp.ir.kernel.builder import KernelBuilder


def memory_order(kernel: KernelBuilder, shape: Shape, store: Callable[[Shape], None]) -> list[int]:
    """The axes that are not 1, from the outermost to the innermost."""
    probes = [dims.Symbol(f"probe{axis}", 0, size - 1) for axis, size in enumerate(shape)]
    offset = kernel.accesses_of(lambda: store(tuple(map(dims.of, probes))))[-1].offset

    def distance(axis: int) -> int:
        return dims.typical(dims.substitute(offset, {p: int(p is probes[axis]) for p in probes}))

    axes = (axis for axis, size in enumerate(shape) if size != 1)
    return sorted(axes, key=distance, reverse=True)
