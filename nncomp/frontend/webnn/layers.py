"""Products, reductions and normalisations."""

import functools
from typing import Annotated

from nncomp.frontend.common.norms import affine
from nncomp.frontend.webnn.arguments import (
    FLOATS,
    Count,
    Counts,
    Finite,
    Flag,
    Float,
    Image,
    Layout,
    Limits,
    Matrix,
    NotScalar,
    Operand,
    Vector,
    one_of,
    require,
    require_axes,
    require_same_type,
    require_shape,
)
from nncomp.frontend.webnn.operators import define, onnx, operator
from nncomp.ir import ops
from nncomp.ir.value import Value

_SUMMED = (*FLOATS, "int32", "uint32", "int64", "uint64")
Summed = Annotated[Value, Limits(_SUMMED)]
Matrices = Annotated[Value, Limits(FLOATS, 2)]
Floats = Annotated[Value, Limits(FLOATS, 1)]


@operator
def matmul(a: Matrices, b: Matrices) -> Value:
    require_same_type(a=a, b=b)
    return a @ b


@operator
def gemm(
    a: Matrix,
    b: Matrix,
    c: Annotated[Value, Limits(FLOATS, 0, 2)] | None = None,
    alpha: Finite = 1.0,
    beta: Finite = 1.0,
    a_transpose: Flag = False,
    b_transpose: Flag = False,
) -> Value:
    require_same_type(a=a, b=b, c=c)
    wide = (x and ops.widened(x) for x in (a, b, c))
    y = onnx("Gemm", *wide, alpha=alpha, beta=beta, transA=a_transpose, transB=b_transpose)
    shape = a.shape[a_transpose], b.shape[not b_transpose]
    fits = not c or ops.broadcast(c, shape).shape == shape
    require(fits, f"c does not broadcast to the product's shape, {list(shape)}")
    return ops.cast(y, a.dtype)


def _reduce(op_type: str, x: Value, axes: tuple[int, ...] | None, keep: bool) -> Value:
    chosen = range(x.rank) if axes is None else axes
    require_axes(x, *chosen)
    y = onnx(op_type, ops.widened(x), axes=chosen, keepdims=keep, noop_with_empty_axes=True)
    return ops.cast(y, x.dtype)


def _define_reduction(name: str, op_type: str, kind: object) -> None:
    def reduce(input: Value, axes: Counts | None = None, keep_dimensions: Flag = False) -> Value:
        return _reduce(f"Reduce{op_type}", input, axes, keep_dimensions)

    reduce.__annotations__["input"] = kind
    define(f"reduce_{name}", reduce)


for _row in (
    ("l1", "L1", Summed),
    ("l2", "L2", Float),
    ("log_sum", "LogSum", Float),
    ("log_sum_exp", "LogSumExp", Float),
    ("max", "Max", Operand),
    ("mean", "Mean", Float),
    ("min", "Min", Operand),
    ("product", "Prod", Summed),
    ("sum", "Sum", Summed),
    ("sum_square", "SumSquare", Summed),
):
    _define_reduction(*_row)


def _position_of_extreme(
    op_type: str,
    input: NotScalar,
    axis: Count,
    keep_dimensions: Flag = False,
    output_data_type: Annotated[str, one_of("int32", "int64")] = "int32",
) -> Annotated[Value, Limits(("int32", "int64"))]:
    return ops.cast(onnx(op_type, input, axis=axis, keepdims=keep_dimensions), output_data_type)


define("arg_max", functools.partial(_position_of_extreme, "ArgMax"))
define("arg_min", functools.partial(_position_of_extreme, "ArgMin"))


@operator
def cumulative_sum(
    input: Annotated[Value, Limits(_SUMMED, 1)],
    axis: Count,
    exclusive: Flag = False,
    reversed: Flag = False,
) -> Value:
    require_axes(input, axis)
    return ops.cumulate(input, "sum", axis, exclusive, reversed)


@operator
def softmax(x: Floats, axis: Count) -> Value:
    require_axes(x, axis)
    return ops.Softmax(x, axis)


@operator
def batch_normalization(
    input: Floats,
    mean: Vector,
    variance: Vector,
    scale: Vector | None = None,
    bias: Vector | None = None,
    epsilon: Finite = 1e-5,
    axis: Count = 1,
) -> Value:
    parameters = {"mean": mean, "variance": variance, "scale": scale, "bias": bias}
    require_axes(input, axis)
    require_same_type(input=input, **parameters)
    require_shape((input.shape[axis],), **parameters)
    factor = (ops.widened(scale) if scale else 1) / ops.Sqrt(ops.widened(variance) + epsilon)
    centered = affine(ops.widened(input), None, -mean, axis)
    return ops.cast(affine(centered, factor, bias, axis), input.dtype)


@operator
def instance_normalization(
    input: Image,
    scale: Vector | None = None,
    bias: Vector | None = None,
    epsilon: Finite = 1e-5,
    layout: Layout = "nchw",
) -> Value:
    x = ops.move_axis(ops.widened(input), channels := layout.index("c"), 1)
    require_same_type(input=input, scale=scale, bias=bias)
    require_shape((x.shape[1],), scale=scale, bias=bias)
    y = affine(ops.Normalize(x, 2, epsilon), scale, bias, 1)
    return ops.cast(ops.move_axis(y, 1, channels), input.dtype)


@operator
def layer_normalization(
    input: Float,
    scale: Float | None = None,
    bias: Float | None = None,
    epsilon: Finite = 1e-5,
    axes: Counts | None = None,
) -> Value:
    axes = tuple(range(1, input.rank)) if axes is None else axes
    require_axes(input, *axes)
    require_same_type(input=input, scale=scale, bias=bias)
    require_shape(tuple(input.shape[axis] for axis in axes), scale=scale, bias=bias)
    order = (*(axis for axis in range(input.rank) if axis not in axes), *axes)
    x = ops.Transpose(ops.widened(input), order)
    rows = x if axes else ops.Reshape(x, (*x.shape, 1))
    y = affine(ops.reshape(ops.Normalize(rows, x.rank - len(axes), epsilon), x.shape), scale, bias)
    return ops.cast(ops.Transpose(y, tuple(map(order.index, range(x.rank)))), input.dtype)
