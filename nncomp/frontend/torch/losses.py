"""Converters for the margin losses. PyTorch's decompositions of them differ from its kernels."""

from nncomp.frontend.torch.call import Call, converts
from nncomp.frontend.torch.indexing import gather
from nncomp.ir import ops
from nncomp.ir.value import Value


def _rows(x: Value) -> Value:
    return ops.reshape(x, (1,) * (2 - x.rank) + x.shape)


def _hinge(x: Value, counts: Value) -> Value:
    """A NaN does not count."""
    return ops.Where(counts & (x > 0), x, x.like(0))


def _reduced(call: Call, terms: Value, reduction: int) -> Value:
    """`terms` has the samples along its first axis, and the classes along its last."""
    losses = ops.reduce(terms, "sum", range(1, terms.rank)) / call.value(terms.shape[-1])
    return ops.reduce(losses, ("", "mean", "sum")[reduction], [0]) if reduction else losses


@converts("multi_margin_loss")
def margin_loss(
    call: Call, x: Value, target: Value, power: int, margin: float, weights: Value, reduction: int
) -> Value:
    x, target = _rows(x), ops.reshape(target, (target.type.size, 1))
    others = ops.Not(ops.Equal(ops.positions(x, 1), target))
    terms = _hinge(margin - gather(call, x, 1, target) + x, others) ** power
    if weights:
        weights = ops.Gather(ops.reshape(weights, x.shape[1:]), target, 0)
        terms = ops.Where(terms > 0, terms * weights, terms)
    return _reduced(call, terms, reduction)


@converts("multilabel_margin_loss_forward")
def multilabel_margin_loss(call: Call, x: Value, labels: Value, reduction: int) -> list[Value]:
    """A row's labels end at the first -1."""
    x, labels = _rows(x), _rows(labels)
    given = ops.cumulate(labels, "min", 1) >= 0
    labels = ops.Where(ops.Equal(labels, labels.like(-1)), labels.like(0), labels)
    scores, labels, given = (
        ops.Reshape(y, (*y.shape, 1)) for y in (gather(call, x, 1, labels), labels, given)
    )
    is_target = ops.reduce(given & ops.Equal(labels, ops.Iota(x.shape[1])), "max", [1])
    terms = _hinge(1 - scores + ops.Reshape(x, is_target.shape), given & ops.Not(is_target))
    return [_reduced(call, terms, reduction), is_target]
