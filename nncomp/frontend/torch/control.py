"""Converters for torch.cond and torch.while_loop."""

from collections.abc import Callable, Sequence
from typing import Any

from nncomp.frontend.common import branches
from nncomp.frontend.common.translation import Subgraph
from nncomp.frontend.torch.call import Call, as_tensor, converts
from nncomp.ir.control import Loop
from nncomp.ir.graph import walk
from nncomp.ir.value import Value

Function = Callable[[Sequence[Value]], list[Value]]  # translates an inner graph, at each call


def _with_checks_kept(call: Call, results: list[Value]) -> list[Value]:
    """A body that checks its data must run, even if nothing reads these results."""
    for x in walk(results, stop=lambda x: isinstance(x, Loop)):
        if isinstance(x, Loop) and not all(bind.gives_size for bind in x.body.binds):
            call.onnx.check(x.results()[0] < 0, "the count of iterations is negative")
    return results


@converts("cond")
def branch(
    call: Call, condition: Any, then: Function, otherwise: Function, operands: Sequence[Any]
) -> list[Value]:
    tensors = list(map(as_tensor, operands))
    results = branches.branch(
        call.onnx,
        call.value(condition, "bool"),
        Subgraph(tensors, lambda _, outer: then(outer)),
        Subgraph(tensors, lambda _, outer: otherwise(outer)),
        sizes_vary=True,
    )
    return _with_checks_kept(call, results)


@converts("while_loop")
def loop(
    call: Call, test: Function, step: Function, carried: Sequence[Any], others: Sequence[Any]
) -> list[Value]:
    def goes_on(*operands: Value) -> Value:
        return call.value(test(operands)[0], "bool")

    def iterate(own: Sequence[Value], outer: Sequence[Value]) -> list[Value]:
        states = step([*own[2:], *outer])  # the first two are the count and the condition
        return [goes_on(*states, *outer), *states]

    start, fixed = list(map(as_tensor, carried)), list(map(as_tensor, others))
    body = Subgraph(fixed, iterate)
    results = call.onnx.several("Loop", 0, None, goes_on(*start, *fixed), *start, body=body)
    return _with_checks_kept(call, results)
