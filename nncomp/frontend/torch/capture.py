"""Gets an ExportedProgram from a module or a file, and says why when there can be none."""

import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from nncomp.frontend.torch.example_inputs import as_arguments, separated, with_shapes
from nncomp.frontend.torch.fast_paths import follow_fast_paths
from nncomp.frontend.torch.watching import (
    TORCH_FOLDER,
    Comparison,
    comparisons_of_sizes,
    left_unchanged,
)
from nncomp.ir.inputs import Shapes
from nncomp.runtime.errors import InputError, ModelError


@dataclass(frozen=True)
class Capture:
    """A program, with the user's names for its symbols and what else is known of its module."""

    program: ExportedProgram
    symbol_names: Mapping[str, str] = field(default_factory=dict)
    module: torch.nn.Module | None = None
    comparisons: Sequence[Comparison] = ()
    is_from_file: bool = False


def capture_model(model: Any, example_inputs: Any, dynamic_shapes: Any, shapes: Shapes) -> Capture:
    if not isinstance(model, torch.nn.Module):
        if example_inputs is not None or dynamic_shapes is not None:
            raise InputError("example_inputs and dynamic_shapes are for a module, not an export")
        return (
            Capture(_read(model), is_from_file=True) if isinstance(model, Path) else Capture(model)
        )
    if example_inputs is None:
        raise InputError("a module needs example_inputs: a tensor, a tuple, or a mapping by name")
    for name, part in model.named_modules():
        if part.training:
            which = f"{type(part).__name__} {name!r}" if name else type(part).__name__
            raise ModelError(f"the module {which} is in training mode; call .eval() first")
    examples, by_shapes = as_arguments(example_inputs), shapes and dynamic_shapes is None
    try:
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows the very tensors
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, *examples)
        examples = separated(examples)
        if by_shapes:
            examples, dynamic_shapes = with_shapes(model, examples, shapes)
        with (
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
            left_unchanged(model),
            comparisons_of_sizes() as comparisons,
        ):
            follow_fast_paths(model)
            program = torch.export.export(model, *examples, dynamic_shapes=dynamic_shapes)
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:600]}"
        raise ModelError(
            f"torch.export cannot capture {type(model).__name__}{_place(error)}: {cause}"
        ) from error
    names = _check_dynamic_axes(program, examples, dynamic_shapes, model)
    return Capture(program, _named(program, shapes) if by_shapes else names, model, comparisons)


def _named(program: ExportedProgram, shapes: Shapes) -> dict[str, str]:
    """A named axis may be empty too, as with a Dim of that name."""
    names: dict[str, str] = {}
    for node in program.graph.find_nodes(op="placeholder"):
        sizes = getattr(node.meta.get("val"), "shape", ())
        for name, size in zip(shapes.get(node.name, ()), sizes):
            if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol:
                names.setdefault(symbol.name, str(name))
                allow_sizes_from(0, program, symbol)
    return names


def allow_sizes_from(lower: int, program: ExportedProgram, symbol: Any) -> None:
    """Undo the lower bound of 2 that tracing assumes for an axis with no name."""
    if (limits := program.range_constraints[symbol]).lower == 2:
        program.range_constraints[symbol] = type(limits)(lower, limits.upper)


def _read(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise ModelError(
            f"cannot read {path} as a torch.export file: {str(error)[:300]}"
        ) from error


def _place(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    others = TORCH_FOLDER, Path(__file__).parent
    own = [x for x in frames if x.line and not any(map(Path(x.filename).is_relative_to, others))]
    return f", at {own[-1].filename}:{own[-1].lineno} ({own[-1].line})" if own else ""


def _check_dynamic_axes(
    program: ExportedProgram, examples: tuple[Any, Any], wanted: Any, model: torch.nn.Module
) -> dict[str, str]:
    """torch makes an axis static, without a word, when its example has size 1."""
    if not isinstance(wanted, Mapping | tuple | list):
        return {}
    bound = torch.export.dynamic_shapes._combine_args(model, *examples)
    pairs = zip(
        bound.values(),
        [wanted.get(name) for name in bound] if isinstance(wanted, Mapping) else wanted,
    )
    specs = {id(x): spec for given, nested in pairs for x, spec in _by_tensor(given, nested)}
    inputs = {node.name: node for node in program.graph.nodes if node.op == "placeholder"}
    names = {}
    kinds = program.graph_signature.input_specs
    labels = [spec.arg.name for spec in kinds if spec.kind.name == "USER_INPUT"]
    for label, example in zip(labels, pytree.tree_leaves(examples)):
        spec = specs.get(id(example)) or {}
        for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            if dim is None or isinstance(dim, int) or dim == Dim.STATIC:
                continue
            size = inputs[label].meta["val"].shape[axis]
            if isinstance(size, int) or size.node.expr.is_number:
                raise ModelError(
                    f"axis {axis} of input {label!r} was to be dynamic, and came out as {size}. "
                    "Give it an example of size 2 or more, or see what in the module fixes it"
                )
            if hasattr(dim, "__name__"):
                names[str(size.node.expr)] = dim.__name__
    return names


def _by_tensor(given: Any, spec: Any) -> list[tuple[torch.Tensor, Any]]:
    if isinstance(given, torch.Tensor):
        return [(given, spec)]
    if isinstance(given, Mapping) and isinstance(spec, Mapping):
        return [pair for key in given for pair in _by_tensor(given[key], spec.get(key))]
    if isinstance(given, tuple | list) and isinstance(spec, tuple | list):
        return [pair for parts in zip(given, spec) for pair in _by_tensor(*parts)]
    return []
