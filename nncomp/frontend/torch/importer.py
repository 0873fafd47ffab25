"""Turns an exported program, with its inputs, weights and outputs, into a graph."""

import copy
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from nncomp.frontend.common.imported import Buffers, Imported
from nncomp.frontend.torch import survey
from nncomp.frontend.torch.assertions import add_assertions, with_assertions
from nncomp.frontend.torch.buffers import buffer_keys, state_of, take_writes
from nncomp.frontend.torch.call import as_tensor, dtype_name
from nncomp.frontend.torch.capture import Capture
from nncomp.frontend.torch.complex_numbers import Complex
from nncomp.frontend.torch.copies import check_copies
from nncomp.frontend.torch.decompositions import decompositions
from nncomp.frontend.torch.example_inputs import path_names
from nncomp.frontend.torch.guards import guards_of
from nncomp.frontend.torch.nodes import Translator
from nncomp.frontend.torch.sizes import Sizes
from nncomp.frontend.torch.small_sizes import small_size_guards
from nncomp.frontend.torch.squeezes import check_squeezes
from nncomp.frontend.torch.strides import goes_by_strides
from nncomp.frontend.torch.tracing import keeping_ops_whole
from nncomp.frontend.torch.writes import use_plain_views, writes
from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.types import computed_as
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

WeightsOf = Callable[[torch.Tensor], Value]


def _prepared(exported: ExportedProgram) -> ExportedProgram:
    """A copy, in which what decomposing would lose or get wrong is spelt out."""
    program = copy.copy(exported)
    root = program._graph_module = copy.deepcopy(exported.graph_module)
    sees_memory = any(writes(x) or goes_by_strides(x) for x in survey.all_nodes(program))
    for module in (x for x in root.modules() if isinstance(x, torch.fx.GraphModule)):
        check_copies(module.graph)
        check_squeezes(module.graph, is_outermost=module is root)
        add_assertions(module.graph)
        module.recompile()
    if sees_memory:
        use_plain_views(root)
    return program


def _decomposed(exported: ExportedProgram) -> ExportedProgram:
    program = _prepared(exported)
    program._guards_code = []  # torch would run this text, and hide who raises each condition
    try:
        with warnings.catch_warnings(action="ignore"), keeping_ops_whole(exports=True):
            return program.run_decompositions(with_assertions(decompositions()))
    except Exception as error:
        raise ModelError(
            f"torch cannot reduce the graph to Core ATen ops: {str(error)[:600]}"
        ) from error


def _output_names(program: ExportedProgram) -> list[str]:
    """From the structure that the module returns: "logits", or "output" and then "output_1"."""
    structure = program.call_spec.out_spec
    leaves = pytree.tree_flatten_with_path(structure.unflatten(range(structure.num_leaves)))[0]
    paths = (path_names(path) for path, _ in leaves)
    return [
        "_".join(map(str, path if path and isinstance(path[0], str) else ["output", *path]))
        for path in paths
    ]


def import_program(capture: Capture, weights_of: WeightsOf | None = None) -> Imported:
    """`weights_of` makes each parameter's value, in place of `constant_of`."""
    keys = buffer_keys(capture)
    labels = {key: name for name, key in reversed(keys.items())}

    def with_states(shared: Mapping[Hashable, str]) -> Graph:
        return _translated(
            capture, keys, labels | dict(shared), set(shared), weights_of or constant_of
        )

    return Imported(with_states({}), {}, Buffers(labels, with_states) if keys else None)


def _translated(
    capture: Capture,
    keys: Mapping[str, Hashable],
    labels: Mapping[Hashable, str],
    shared: set[Hashable],
    weights_of: WeightsOf,
) -> Graph:
    """The `shared` buffers are states, as are those that the program writes."""
    exported = capture.program
    program = _decomposed(exported)
    signature, written = program.graph_signature, take_writes(program)
    changing = {keys[name] for name in written if name in keys}
    states: dict[Hashable, ops.State] = {}
    survey.check_supported(program.graph)
    if survey.has_complex(program.graph.output_node().all_input_nodes):
        raise ModelError("an output is complex; return torch.view_as_real of it")
    sizes = Sizes(program.range_constraints, capture.symbol_names)
    importer, inputs = Translator(sizes, draws=True), []
    tensors = {**program.state_dict, **program.constants}
    constants: dict[Any, Value | Complex] = {}
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder")):
        example = node.meta.get("val")
        if (key := keys.get(spec.target)) in changing or (key in shared and node.users):
            if key not in states:  # one buffer may have two names
                states[key] = state_of(tensors[spec.target], labels[key], key in changing)
            importer.values[node] = ops.widened(states[key])
        elif spec.kind.name != "USER_INPUT":
            tensor = tensors[spec.target]  # tied weights are one tensor under two names
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()
            importer.values[node] = constants[key] = constants.get(key) or weights_of(tensor)
        elif survey.has_complex([node]):
            raise ModelError(f"input {node.name!r} is complex; take pairs, as view_as_complex does")
        elif isinstance(example, torch.Tensor):
            inputs.append(ops.Input(node.name, dtype_name(example.dtype), sizes.shape(example)))
            importer.values[node] = ops.widened(inputs[-1])
        else:
            importer.values[node] = example
    importer.translate(program.graph)
    outputs, results = {}, program.graph.output_node().args[0]
    for name, node in zip(_output_names(program), results[len(written) :]):
        if not isinstance(node, torch.fx.Node):  # None, or a fixed number
            continue
        if isinstance(example := node.meta.get("val"), torch.Tensor):
            outputs[name] = ops.cast(importer.values[node], dtype_name(example.dtype))
        elif survey.symbols_of(node):  # a number that depends on data
            outputs[name] = as_tensor(importer.values[node])
    for name, node in zip(written, results):
        if name not in keys:
            raise ModelError(
                f"buffer {name!r} is empty; to let a cache grow, pass it in and return it"
            )
        state = states[keys[name]]
        outputs[state.output] = ops.cast(importer.values[node], state.dtype)
    graph = importer.graph([*inputs, *states.values()], outputs)
    guards = [*graph.guards, *guards_of(exported, program, sizes)]
    guards += small_size_guards(capture, Graph(inputs, {}, guards), sizes)
    return Graph(graph.inputs, outputs, guards, graph.binds)


def constant_of(tensor: torch.Tensor, copy: bool = True) -> Any:
    """By default a copy, so that later training does not change the graph."""
    if tensor.is_complex():
        return Complex(constant_of(tensor.real), constant_of(tensor.imag))
    dtype = getattr(torch, computed_as(dtype_name(tensor.dtype)))
    return ops.Constant(np.asarray(tensor.detach().to("cpu", dtype, copy=copy).numpy()))
