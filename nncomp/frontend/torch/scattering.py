"""Converters for the ops that are a scatter in another form, histograms among them."""

from typing import Any

from nncomp.frontend.torch.call import Call, converts
from nncomp.frontend.torch.indexing import scatter, scatter_reduce
from nncomp.ir import ops
from nncomp.ir.types import FLOATS
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


@converts("index_reduce")
def index_reduce(
    call: Call, x: Value, axis: int, indices: Value, source: Value, *rest: Any
) -> Value:
    spread = ops.broadcast(ops.along(indices, axis % x.rank, x.rank), source.shape)
    return scatter_reduce(call, x, axis, spread, source, *rest)


@converts("scatter.reduce", "scatter.value_reduce")
def scatter_and_combine(
    call: Call, x: Value, axis: int, indices: Value, source: Any, kind: str
) -> Value:
    return scatter(call, x, axis, indices, source, {"add": "sum", "multiply": "product"}[kind])


@converts("put")
def put(call: Call, x: Value, indices: Value, source: Value, adds: bool) -> Value:
    return ops.scatter_points(
        ops.flat(x), [ops.flat(indices)], ops.flat(source), "sum" if adds else "replace"
    )


@converts("histc")
def histogram(call: Call, x: Value, bins: int, low: float, high: float) -> Value:
    """Equal limits stand for those of the data. The last bin has its upper edge too."""
    if x.dtype not in FLOATS:
        raise ModelError("it takes floats")
    x, first, last = ops.flat(x), call.value(low), call.value(high)
    if low == high and x.type.size != 0:
        first, last = (ops.reduce(x, kind, [0]) for kind in ("min", "max"))
    call.onnx.check(
        ops.Not(ops.Abs(first) + ops.Abs(last) < float("inf")), "its range is not finite"
    )
    margin = call.value(ops.Equal(first, last))
    first, last = first - margin, last + margin
    places: Value = ops.Minimum(
        ops.cast((x - first) * bins / (last - first), "int64"), ops.sizes([bins - 1])
    )
    places = ops.Where((x >= first) & (x <= last), places, places.like(-1))
    nothing, ones = (
        ops.broadcast(places.like(n), (size, 1)) for n, size in enumerate((bins, *x.shape))
    )
    return ops.ScatterRows(nothing, places, ones, "sum")
