"""Converters for the ops of ai.onnx.ml that surround a neural network."""

import numpy as np

from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_TINY = 1e-7  # ONNX Runtime's SOFTMAX_ZERO takes a smaller score for 0


def _rows(x: Value) -> Value:
    return ops.reshape(x, (1, *x.shape)) if x.rank == 1 else x


@converts("ai.onnx.ml.Scaler")
def scale(node: Node, x: Value) -> Value:
    x = ops.cast(x, "float64" if x.dtype == "float64" else "float32")
    return ops.cast((x - node.get("offset", 0)) * node.get("scale", 1), "float32")


@converts("ai.onnx.ml.Normalizer")
def normalize(node: Node, x: Value) -> Value:
    x, kind = ops.cast(x, "float32"), node.get("norm", "MAX")
    terms = {"MAX": x, "L1": ops.Abs(x), "L2": x * x}[kind]
    norm = ops.reduce(terms, "max" if kind == "MAX" else "sum", [-1])
    norm = ops.Sqrt(norm) if kind == "L2" else norm
    return ops.Where(ops.Equal(norm, x.like(0)), x, x / norm)


@converts("ai.onnx.ml.Imputer")
def impute(node: Node, x: Value) -> Value:
    kind = "float" if "float" in x.dtype else "int64"
    missing = node.get(f"replaced_value_{kind}", 0)
    is_missing = ops.IsNaN(x) if np.isnan(missing) else ops.Equal(x, x.like(missing))
    return ops.Where(is_missing, x.like(node.attributes[f"imputed_value_{kind}s"]), x)


@converts("ai.onnx.ml.Binarizer")
def binarize(node: Node, x: Value) -> Value:
    wide = x if x.dtype == "float32" else ops.cast(x, "float64")
    return ops.cast(wide > node.get("threshold", 0), x.dtype)


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def extract(node: Node, x: Value, indices: Value) -> Value:
    x = _rows(x)
    return ops.Gather(x, ops.flat(indices), x.rank - 1)


def _scores(node: Node, x: Value, count: int) -> Value:
    weights = np.reshape(node.attributes["coefficients"], (count, -1)).T
    y = _rows(ops.cast(x, "float32")) @ ops.constant(weights, "float32")
    return y + node.get("intercepts") if len(node.get("intercepts", ())) == count else y


def _transformed(node: Node, y: Value) -> Value:
    if (name := node.get("post_transform", "NONE")) == "NONE":
        return y
    if y.shape[1] == 1 or name not in ("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"):
        raise ModelError(f"engines disagree on {name} here; export the model with raw scores")
    if name == "SOFTMAX_ZERO":
        return ops.Softmax(ops.Where(ops.Abs(y) > _TINY, y, y.like(-np.inf)), 1)
    return ops.Sigmoid(y) if name == "LOGISTIC" else ops.Softmax(y, 1)


@converts("ai.onnx.ml.LinearRegressor")
def regress(node: Node, x: Value) -> Value:
    return _transformed(node, _scores(node, x, node.get("targets", 1)))


@converts("ai.onnx.ml.LinearClassifier")
def classify(node: Node, x: Value) -> list[Value | None]:
    node.omission = "has strings, which are not supported"
    names = node.get("classlabels_strings")
    labels = names or node.attributes["classlabels_ints"]
    count = len(node.get("intercepts") or labels)
    y = _transformed(node, scores := _scores(node, x, count))
    if count == 1 and len(labels) == 2:
        best, y = ops.cast(scores > 0, "int64"), ops.Concat((1 - y, y), 1)
    elif count == len(labels) > 1:
        best = ops.position_of_extreme(scores, "max", 1)
    else:
        raise ModelError(f"it has {count} scores for {len(labels)} classes")
    return [None if names else ops.Gather(ops.constant(labels, "int64"), ops.flat(best), 0), y]


@converts("ai.onnx.ml.ZipMap")
def zip_map(node: Node, x: Value) -> Value:
    """The scores stay a tensor, with a column for each label."""
    return _rows(x)
