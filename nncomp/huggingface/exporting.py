"""What the exporters of all tasks share."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_map_only

from nncomp.frontend.torch import capture_model, import_program
from nncomp.frontend.torch.capture import allow_sizes_from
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


@dataclasses.dataclass(frozen=True)
class Bounded:
    """Like a named Dim, but the model may bound it further, as by its sum with another."""

    name: str
    min: int
    max: int | None


class Wrapper(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False


def agree(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-3) -> bool:
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def longrope_length(model: Any) -> int | None:
    """Past this length, LongRoPE changes the keys of all positions, and of all texts in a batch."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def most_positions(model: Any) -> int | None:
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    return longrope_length(model) or (int(most) if most > 0 else None)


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

    loose = tree_map_only(Bounded, lambda x: Dim.DYNAMIC(min=x.min, max=x.max), axes)
    capture = capture_model(module, examples, loose and {x: loose.get(x) for x in examples}, {})
    names = {**capture.symbol_names, **_restore_bounded(capture.program, axes or {})}
    # Where transformers asks whether a size is 1, it only takes a shortcut.
    capture = dataclasses.replace(capture, symbol_names=names, comparisons=())
    graph = import_program(capture, weights_of)
    return Graph(graph.inputs, graph.outputs, graph.guards, graph.binds)


def _restore_bounded(program: ExportedProgram, axes: Mapping[str, Any]) -> dict[str, str]:
    """Gives their symbols' names, and puts back their lower bounds."""
    names = {}
    for node in program.graph.find_nodes(op="placeholder"):
        for axis, dim in enumerate(axes.get(node.name) or ()):
            if isinstance(dim, Bounded):
                symbol = node.meta["val"].shape[axis].node.expr
                names[symbol.name] = dim.name
                allow_sizes_from(dim.min, program, symbol)
    return names
