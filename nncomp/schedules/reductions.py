"""Gives a long reduction with few results enough independent work for every core or block."""

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices

_FEW_RESULTS = 256  # which may be only a few vectors
_FEW_COLUMNS = 2048  # where the last axis stays, and a CPU's task wants a long piece of it
_LEAST_TERMS, _LEAST_ELEMENTS = 2048, 1 << 16  # that are worth a second kernel
_TERMS_IN_A_PART, _FEWEST_PARTS, _MOST_PARTS = 64, 8, 512


class PartialReduce(ops.Reduce):
    """A first stage, which is not split again."""


def _parts(size: Dim, most: int) -> Dim:
    if not isinstance(size, int):
        return size if dims.typical(size) <= most else 1
    return max(parts for parts in range(1, most + 1) if size % parts == 0)


def in_two_stages(node: ops.Reduce, target: Target, choices: Choices) -> Value | None:
    results, terms = (dims.typical(dims.product(sizes)) for sizes in (node.shape, node.extents))
    few = _FEW_RESULTS if target.is_gpu or node.rank - 1 in node.axes else _FEW_COLUMNS
    if results > few or terms < _LEAST_TERMS or results * terms < _LEAST_ELEMENTS:
        return None
    x, shape, most = node.x, node.x.shape, min(terms // _TERMS_IN_A_PART, _MOST_PARTS)
    # Layouts are not known yet. An image's rows lie outside its pixels in both of the usual ones.
    for axis in (*node.axes[-2::-1], node.axes[-1]):
        if dims.typical(parts := _parts(shape[axis], most)) < _FEWEST_PARTS:
            continue
        if parts == shape[axis]:
            first = PartialReduce(x, node.kind, tuple(at for at in node.axes if at != axis))
        else:
            x = ops.Reshape(x, (*shape[:axis], parts, shape[axis] // parts, *shape[axis + 1 :]))
            first = PartialReduce(x, node.kind, tuple(at + (at >= axis) for at in node.axes))
        return ops.reshape(ops.Reduce(first, node.kind, (axis,)), node.shape)
    return None
