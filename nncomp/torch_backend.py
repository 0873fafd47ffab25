"""`torch.compile(model, backend="nncomp")`, for inference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nncomp import driver, runtime
from nncomp.cache import load_compiled

_MOST_MODULES = 8  # kept for each graph, one for each combination of sizes
_FROM_DATA = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


def _is_weight(x: Any) -> bool:
    """Dynamo hands over parameters and buffers as inputs, and marks their addresses as static."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def _state(x: torch.Tensor) -> tuple[int, int]:
    return x.data_ptr(), 0 if x.is_inference() else x._version


def backend(
    graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., list[Any]]:
    """Weights are frozen, so that they are packed, and a change to one compiles again."""
    # Dynamo wraps a float that has changed between calls in a tensor, only to unwrap it again.
    floats = [
        at
        for at, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if node.users and all(user.target == "item" for user in node.users)
    ]
    given = [
        at for at, x in enumerate(examples) if isinstance(x, torch.Tensor) and at not in floats
    ]
    weights = [at for at in given if _is_weight(examples[at])]
    free = [at for at in given if at not in weights]
    numbers = [at for at, x in enumerate(examples) if not isinstance(x, torch.Tensor)]
    compiled: dict[Any, Any] = {}

    def build(arguments: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Any:
        plain: dict[int, Any] = {}  # results that are fixed numbers, by position
        items: set[int] = set()  # and those that depend on data, which come out as tensors
        fixed = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
        for at in floats:
            fixed[at] = arguments[at].detach().cpu().numpy().copy()  # its item() is a plain number

        class Frozen(torch.nn.Module):
            def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
                passed = dict(zip(free, inputs))
                results = list(graph.forward(*(passed.get(at, x) for at, x in enumerate(fixed))))
                for at, x in enumerate(results):
                    if type(x) in _FROM_DATA:
                        results[at] = torch.scalar_tensor(x, dtype=_FROM_DATA[type(x)])
                        items.add(at)
                    elif not isinstance(x, torch.Tensor):
                        plain[at] = x
                return tuple(x for x in results if isinstance(x, torch.Tensor))

        places = (x.device for x in fixed if isinstance(x, torch.Tensor) and x.is_cuda)
        device = next(places, torch.device("cpu"))
        copies = tuple(x.clone() for x in tensors)  # one tensor given twice is still two inputs
        chosen = dict(options or {})
        loading = {
            key: chosen.pop(key) for key in driver.load.__kwdefaults__ or () if key in chosen
        }
        imported = driver.load(Frozen().eval(), example_inputs=copies, **loading)
        module = load_compiled(
            imported, runtime.device(str(device)), torch.get_num_threads(), **chosen
        )
        alive = [fixed[at] for at in weights]  # so that no address is used again
        return module, plain, items, alive

    def run(*arguments: Any) -> list[Any]:
        tensors = [arguments[at].detach() for at in free]
        key = (
            *(x.shape for x in tensors),
            *(arguments[at] for at in numbers),
            *(arguments[at].item() for at in floats),
            *(_state(arguments[at]) for at in weights),
        )
        entry = compiled[key] = compiled.pop(key, None) or build(arguments, tensors)
        module, plain, items, _ = entry
        if len(compiled) > _MOST_MODULES:
            del compiled[next(iter(compiled))]
        results = module.run({spec.name: x for spec, x in zip(module.inputs, tensors)})
        outputs: list[Any] = list(map(torch.from_dlpack, results.values()))
        for at, number in plain.items():
            outputs.insert(at, number)
        for at in items:
            outputs[at] = outputs[at].item()
        return outputs

    return run
