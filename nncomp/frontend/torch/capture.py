"""Gets an ExportedProgram from a module or a file, and says why when there can be none."""

import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from nncomp.runtime.errors import InputError, ModelError

TORCH_FOLDER = Path(torch.__file__).parent


def exported_program(
    model: Any, example_inputs: Any, dynamic_shapes: Any
) -> tuple[ExportedProgram, dict[str, str]]:
    """The program, and the user's name for each of its symbols that has one."""
    if not isinstance(model, torch.nn.Module):
        if example_inputs is not None or dynamic_shapes is not None:
            raise InputError("example_inputs and dynamic_shapes are for a module, not an export")
        return _read(model) if isinstance(model, Path) else model, {}
    if example_inputs is None:
        raise InputError("a module needs example_inputs: a tensor, a tuple, or a mapping by name")
    for name, part in model.named_modules():
        if part.training:
            which = f"{type(part).__name__} {name!r}" if name else type(part).__name__
            raise ModelError(f"the module {which} is in training mode; call .eval() first")
    by_name = isinstance(example_inputs, Mapping)
    given = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    arguments, keywords = ((), dict(example_inputs)) if by_name else (tuple(given), {})
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            program = torch.export.export(model, arguments, keywords, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:600]}"
        raise ModelError(
            f"torch.export cannot capture {type(model).__name__}{_place(error)}: {cause}"
        ) from error
    return program, _check_dynamic_axes(program, (arguments, keywords), dynamic_shapes, model)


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
    own = [x for x in frames if not Path(x.filename).is_relative_to(TORCH_FOLDER) and x.line]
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
