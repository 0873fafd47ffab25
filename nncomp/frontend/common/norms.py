"""The parts of norms and biases that every front end has."""

from nncomp.ir import ops
from nncomp.ir.value import Value


def affine(y: Value, scale: Value | None, bias: Value | None, axis: int | None = None) -> Value:
    """With `axis`, the scale and the bias are vectors along it."""
    scale, bias = (x and ops.cast(x, y.dtype) for x in (scale, bias))
    if axis is not None:
        scale, bias = (x and ops.along(x, axis, y.rank) for x in (scale, bias))
    y = y * scale if scale else y
    return y + bias if bias else y


def statistics(x: Value, first: int, epsilon: float) -> list[Value]:
    """Gives the mean, and the reciprocal of the deviation, over the axes from `first` on."""
    mean = ops.reduce(x, "mean", axes := range(first, x.rank))
    return [mean, 1 / ops.Sqrt(ops.reduce((x - mean) * (x - mean), "mean", axes) + epsilon)]
