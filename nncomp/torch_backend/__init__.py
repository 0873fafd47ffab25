"""`torch.compile(model, backend="nncomp")`.

AOTAutograd turns Dynamo's graph into pure ATen ops, and sees to gradients, writes and aliases.
`splitting` cuts that graph into regions that nncomp compiles, and the eager ops between them.

    Dynamo -> AOTAutograd -> splitting -> regions (IR) -> calls (native code)
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.utils import is_parameter_freezing
from torch._subclasses.fake_tensor import unset_fake_temporarily

from nncomp.frontend.torch.tracing import keeping_ops_whole
from nncomp.frontend.torch.writes import use_plain_views
from nncomp.runtime.errors import InputError, unknown_name
from nncomp.torch_backend.splitting import split

__all__ = ["backend"]

_OPTIONS = (
    "freeze", "precision", "quantize", "backend", "tune", "passes", "hooks", "dump", "progress",
)  # fmt: skip


def backend(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` has `freeze`, and those of `nncomp.compile`. The modes are Inductor's own."""
    chosen = dict(options or {})
    for name in chosen.keys() - _OPTIONS:
        raise unknown_name("option", name, _OPTIONS)
    freeze = chosen.pop("freeze", is_parameter_freezing())
    if chosen.get("quantize") and not freeze:
        raise InputError('quantize needs weights that are constant; add the option "freeze": True')

    def compile_forward(freeze: bool, pure: torch.fx.GraphModule, examples: list[Any]) -> Any:
        with unset_fake_temporarily():  # literal tensors are read
            return boxed_nop(split(pure, freeze, chosen), examples)

    trace = aot_autograd(
        inference_compiler=functools.partial(compile_forward, freeze),
        fw_compiler=functools.partial(compile_forward, False),  # its weights are being trained
        bw_compiler=boxed_nop,
        keep_inference_input_mutations=True,
    )
    use_plain_views(graph)
    # With `fallback_random`, an unused draw still counts.
    with torch._inductor.config.patch(fallback_random=True), keeping_ops_whole():
        return trace(graph, examples)
