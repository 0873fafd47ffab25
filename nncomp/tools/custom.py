"""`@nncomp.custom_op`: a numba function as an op."""

import inspect
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from nncomp.frontend.onnx.node import converts
from nncomp.ir import Value, ops
from nncomp.runtime.errors import InputError, ModelError


def _plain(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple(map(_plain, item))
    return item.item() if isinstance(item, np.generic) else item


def custom_op(
    type_rule: Callable[..., Any], *, onnx: str | None = None
) -> Callable[[Any], Callable[..., Any]]:
    """Make an op of `function(*inputs, *outputs, *attributes)`, which fills in its outputs.

    `type_rule(*inputs, **attributes)` gives a TensorType, or a list of them. Its keyword-only
    parameters are the op's attributes. With `onnx="domain.Op"`, such nodes become this op.
    """
    if onnx is not None and (onnx.rpartition(".")[0] in ("", "ai.onnx")):
        raise InputError(
            f"onnx names a custom domain and an op, as in 'my.domain.Op'; got {onnx!r}"
        )
    signature = inspect.signature(type_rule)
    names = [x.name for x in signature.parameters.values() if x.kind is x.KEYWORD_ONLY]

    def positional_rule(*given: Any) -> Any:
        count = len(given) - len(names)
        return type_rule(*given[:count], **dict(zip(names, given[count:])))

    def decorate(function: Any) -> Callable[..., Any]:
        source = getattr(function, "py_func", function)
        options = getattr(function, "targetoptions", {})
        compiled = numba.njit(
            source,
            error_model="numpy",
            fastmath=options.get("fastmath", False),
            boundscheck=options.get("boundscheck") is not False,
        )
        name = "Custom" + "".join(filter(str.isalnum, source.__name__.title()))
        op = type(name, (ops.Custom,), {"function": compiled, "type_rule": positional_rule})

        def make(*inputs: Value, **attributes: Any) -> Any:
            try:
                bound = signature.bind(*inputs, **attributes)
            except TypeError as error:
                raise ModelError(f"{source.__name__}: {error}") from None
            bound.apply_defaults()
            results = op(bound.args, _plain([bound.kwargs[name] for name in names])).each_result()
            return results[0] if len(results) == 1 else results

        if onnx:
            converts(onnx)(lambda node, *inputs: make(*inputs, **node.attributes))
        make.__name__, make.__doc__ = source.__name__, source.__doc__
        return make

    return decorate
