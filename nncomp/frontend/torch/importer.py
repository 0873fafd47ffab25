"""Turns an exported program, with its inputs, weights and outputs, into a graph."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from nncomp.frontend.torch import survey
from nncomp.frontend.torch.call import as_tensor, dtype_name
from nncomp.frontend.torch.complex_numbers import Complex
from nncomp.frontend.torch.decompositions import decompositions
from nncomp.frontend.torch.guards import guards_of
from nncomp.frontend.torch.nodes import Translator
from nncomp.frontend.torch.sizes import Sizes
from nncomp.frontend.torch.writes import with_plain_views
from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.types import computed_as
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    program = copy.copy(program)
    program._guards_code = []  # torch would run this text, and hide who raises each condition
    try:
        with warnings.catch_warnings(action="ignore"):
            return program.run_decompositions(dict(decompositions()))
    except Exception as error:
        raise ModelError(
            f"torch cannot reduce the graph to Core ATen ops: {str(error)[:600]}"
        ) from error


def _output_names(program: ExportedProgram) -> list[str]:
    """From the structure that the module returns: "logits", or "output" and then "output_1"."""
    structure = program.call_spec.out_spec
    leaves = pytree.tree_flatten_with_path(structure.unflatten(range(structure.num_leaves)))[0]
    paths = (
        [getattr(k, "key", getattr(k, "name", getattr(k, "idx", k))) for k in path]
        for path, _ in leaves
    )
    return [
        "_".join(map(str, path if path and isinstance(path[0], str) else ["output", *path]))
        for path in paths
    ]


def _changed(program: ExportedProgram) -> list[str]:
    """The inputs and buffers that it writes. Their new values come before its outputs."""
    return [spec.target for spec in program.graph_signature.output_specs if spec.target]


def import_program(exported: ExportedProgram, symbol_names: Mapping[str, str]) -> Graph:
    program = _decomposed(with_plain_views(exported))
    signature = program.graph_signature
    # A change that reaches an input only through a dropout or the like is accepted, and not made.
    if _changed(program) and (changed := _changed(_decomposed(exported))):
        raise ModelError(f"the model changes {changed[0]!r} in place; return the new value instead")
    survey.check_supported(program.graph)
    if survey.has_complex(program.graph.output_node().all_input_nodes):
        raise ModelError("an output is complex; return torch.view_as_real of it")
    sizes = Sizes(program.range_constraints, symbol_names)
    importer, inputs = Translator(sizes), []
    tensors = {**program.state_dict, **program.constants}
    constants: dict[Any, Value | Complex] = {}
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder")):
        example = node.meta.get("val")
        if spec.kind.name != "USER_INPUT":
            tensor = tensors[spec.target]  # tied weights are one tensor under two names
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()
            importer.values[node] = constants[key] = constants.get(key) or constant_of(tensor)
        elif survey.has_complex([node]):
            raise ModelError(f"input {node.name!r} is complex; take pairs, as view_as_complex does")
        elif isinstance(example, torch.Tensor):
            inputs.append(ops.Input(node.name, dtype_name(example.dtype), sizes.shape(example)))
            importer.values[node] = ops.widened(inputs[-1])
        else:
            importer.values[node] = example
    importer.translate(program.graph)
    outputs = {}
    returned = program.graph.output_node().args[0][len(_changed(program)) :]
    for name, node in zip(_output_names(program), returned):
        if not isinstance(node, torch.fx.Node):  # None, or a fixed number
            continue
        if isinstance(example := node.meta.get("val"), torch.Tensor):
            outputs[name] = ops.cast(importer.values[node], dtype_name(example.dtype))
        elif survey.symbols_of(node):  # a number that depends on data
            outputs[name] = as_tensor(importer.values[node])
    graph = importer.graph(inputs, outputs)
    guards = [*graph.guards, *guards_of(exported, program, sizes)]
    return Graph(inputs, outputs, guards, graph.binds)


def constant_of(tensor: torch.Tensor) -> Any:
    """A copy, so that later training does not change the graph."""
    if tensor.is_complex():
        return Complex(constant_of(tensor.real), constant_of(tensor.imag))
    dtype = getattr(torch, computed_as(dtype_name(tensor.dtype)))
    return ops.Constant(np.asarray(tensor.detach().to("cpu", dtype, copy=True).numpy()))
