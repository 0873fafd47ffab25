"""What the exporters of all tasks share."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from nncomp.frontend.torch import capture_model, import_program
from nncomp.frontend.torch.importer import constant_of
from nncomp.ir import Graph
from nncomp.ir.value import Value


@dataclasses.dataclass(frozen=True)
class Wishes:
    """Those options of `compile` that change what is exported."""

    cache_type: str = "float32"
    needs_calibration: bool = False
    for_gpu: bool = False
    narrows: str = "nothing"  # of a decoder's matrices: those that are "exact" in 16 bits, or "all"
    progress: Callable[[str, int, int], None] = lambda *_: None


@dataclasses.dataclass
class Exported:
    """`settings` are for `nncomp.tasks`, and the rest are arguments of `compile`."""

    functions: dict[str, Graph]
    settings: dict[str, Any]
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    calibration: Iterable[Mapping[str, Any]] | None = None


class Wrapper(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False


def exported(
    module: torch.nn.Module,
    examples: Mapping[str, Any],
    axes: Mapping[str, Any] | None = None,
    taken: Mapping[int, Value] | None = None,
) -> Graph:
    """`axes` are torch.export's `dynamic_shapes`, and `taken` is from `take_narrow_weights`."""

    def weights_of(tensor: torch.Tensor) -> Value:
        """Nothing will change them, so the graph needs no copies."""
        return (taken or {}).get(tensor.data_ptr()) or constant_of(tensor, copy=False)

    capture = capture_model(module, examples, axes and {x: axes.get(x) for x in examples}, {})
    # Where transformers asks whether a size is 1, it only takes a shortcut.
    graph = import_program(dataclasses.replace(capture, comparisons=()), weights_of)
    return Graph(graph.inputs, graph.outputs, graph.guards, graph.binds)
