"""Finds out whether an export is still its module where a dynamic size is 0 or 1.

An export takes each such size to be 2 or more, and so settles `if batch == 1` or `squeeze()` with
no guard. Most models that ask are only taking a shortcut. So at each kind of size where a condition
comes out the other way, the module and the export are both run, and a guard refuses it if they
differ. A model that never asks is not run.
"""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from nncomp.frontend.torch import squeezes, survey
from nncomp.frontend.torch.capture import Capture
from nncomp.frontend.torch.example_inputs import resized
from nncomp.frontend.torch.sizes import Sizes
from nncomp.frontend.torch.watching import Comparison, left_unchanged
from nncomp.ir import dims
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.graph import Graph
from nncomp.ir.guards import Guard
from nncomp.runtime.errors import ModelError

aten = torch.ops.aten
Assignment = Mapping[Symbol, Dim]
_MOST_SYMBOLS = 3  # that leave the example's sizes at once
_MOST_TRIED = 4  # sizes of one kind
_TRIALS = 3


def small_size_guards(capture: Capture, graph: Graph, sizes: Sizes) -> list[Guard]:
    comparisons = [*capture.comparisons, *_squeezed(capture.program.graph)]
    if not comparisons or not sizes.of_inputs:
        return []
    trials = _Trials(capture, graph)
    conditions = dict(_conditions(comparisons, sizes, trials.example))
    kinds: dict[tuple[Dim, ...], list[Assignment]] = {}
    for assignment in _assignments(conditions, trials.example):
        flipped = [x for x in conditions if dims.at_most(1, dims.substitute(x, assignment))]
        if flipped and _admits(graph.guards, assignment):
            empty = (1 - dims.of(symbol) for symbol, size in assignment.items() if size == 0)
            kinds.setdefault(tuple(dict.fromkeys([*flipped, *empty])), []).append(assignment)
    guards: list[Guard] = []
    for broken, found in sorted(kinds.items(), key=lambda kind: len(kind[0])):
        spread = (found[(len(found) - 1) * n // (_MOST_TRIED - 1)] for n in range(_MOST_TRIED))
        tried = {tuple(x.values()): x for x in spread if _admits(guards, x)}
        if tried and (fault := trials.fault([*tried.values()])):
            where = " and ".join(f"{s.name} is {n}" for s, n in found[0].items() if n in (0, 1))
            places = ", ".join(dict.fromkeys(conditions[x] for x in broken if x in conditions))
            reason = f"the module {fault} where {where} ({places}); compile that size by itself"
            guards.append(Guard(functools.reduce(dims.minimum, broken), "<=", 0, reason))
    return guards


def _squeezed(graph: torch.fx.Graph) -> Iterator[Comparison]:
    for node in graph.nodes:
        for size in filter(squeezes.is_input_size, squeezes.doubtful_axes(node).values()):
            yield Comparison(size, "==", 1, f"squeeze at {survey.line_of(node)}")


def _conditions(
    comparisons: Iterable[Comparison], sizes: Sizes, example: Assignment
) -> Iterator[tuple[Dim, str]]:
    """For each, a formula that is above zero where it comes out unlike in the example."""

    def formula(x: Any) -> Any:
        return sympy.sympify(x) if isinstance(x, int | float) else x.node.expr

    places = {(formula(x.left), formula(x.right), x.relation): x.place for x in comparisons}
    for sides, place in places.items():
        condition = sympy.Rel(*sides, evaluate=False)
        own = [sizes.symbols.get(symbol) for symbol in condition.free_symbols]
        if not own or any(x is None or dims.as_atom(x) not in example for x in own):
            continue
        try:
            excess = sizes.excess(condition, exact=True)
            yield 1 - excess if dims.at_most(1, dims.substitute(excess, example)) else excess, place
        except (ModelError, ArithmeticError):  # any small size may change it
            yield from ((2 - size, place) for size in own if size is not None)


def _assignments(conditions: Iterable[Dim], example: Assignment) -> Iterator[Assignment]:
    """Each has a size of 0 or 1. Those that are nearest to the example come first.

    Sizes that no condition has vary too: in `if batch == 1 and length == 1`, only one was seen.
    """
    asked = dims.symbols(*conditions)
    for group in itertools.combinations(example, min(len(example), _MOST_SYMBOLS)):
        choices = (dict.fromkeys([example[x], 2, 1, 0 if x in asked else 1]) for x in group)
        for values in itertools.product(*choices):
            if any(size in (0, 1) and x in asked for x, size in zip(group, values)):
                yield {**example, **dict(zip(group, values))}
    yield dict.fromkeys(example, 1)


def _admits(guards: Iterable[Guard], assignment: Assignment) -> bool:
    try:
        for guard in guards:
            guard.substitute(assignment).is_proved()
    except (ModelError, ArithmeticError):
        return False
    return all(dims.at_most(symbol.lower, size) for symbol, size in assignment.items())


class _Replay(torch.fx.Interpreter):
    """Runs an export's graph eagerly. If `as_compiled`, a squeeze keeps its dynamic axes."""

    def __init__(self, module: torch.fx.GraphModule, as_compiled: bool) -> None:
        super().__init__(module)
        self._as_compiled = as_compiled

    def run_node(self, node: Node) -> Any:
        if node.target in (aten._assert_scalar.default, aten._assert_tensor_metadata.default):
            return None
        if self._as_compiled and squeezes.is_squeeze(node):
            dropped = [axis for axis, n in squeezes.squeezed_axes(node).items() if str(n) == "1"]
            return aten.squeeze.dims(self.env[node.args[0]], dropped)
        return super().run_node(node)


class _Trials:
    def __init__(self, capture: Capture, graph: Graph) -> None:
        self._module, self._program = capture.module, capture.program
        placeholders = self._program.graph.find_nodes(op="placeholder")
        self._specs = list(zip(self._program.graph_signature.input_specs, placeholders))
        self._shapes = {x.label: x.shape for x in graph.inputs}
        own = [node for spec, node in self._specs if spec.kind.name == "USER_INPUT"]
        given = pytree.tree_leaves(self._program.example_inputs or ())
        if len(given) != len(own):
            given = [_blank(node.meta.get("val")) for node in own]
        self._examples = {node.name: x for node, x in zip(own, given)}
        self.example: dict[Symbol, Dim] = {
            symbol: size
            for label, shape in self._shapes.items()
            for declared, size in zip(shape, self._examples[label].shape)
            if isinstance(symbol := dims.as_atom(declared), Symbol)
        }
        examples = [node.meta.get("val") for node in survey.all_nodes(self._program)]
        is_narrow = any(torch.is_tensor(x) and _is_16_bits(x.dtype) for x in examples)
        self._tolerance = 3e-2 if is_narrow else 1e-4

    def fault(self, assignments: Sequence[Assignment]) -> str | None:
        """Why the export is not to be trusted at these sizes, if it is not."""
        targets = (node.target for node in survey.all_nodes(self._program))
        verdicts = []
        if torch.ops.higher_order.while_loop not in targets:  # on made-up data it might not end
            first, *others = assignments
            for assignment, trial in [
                *((first, n) for n in range(_TRIALS)),
                *((x, 1) for x in others),
            ]:
                error = self._error(assignment, trial)
                # Eager PyTorch may choose other kernels. The example's sizes show how far off.
                is_large = error and error > self._tolerance
                if error and is_large and error > 4 * (self._error(self.example, trial) or 0):
                    return "behaves differently"
                verdicts.append(error)
        return None if any(x is not None for x in verdicts) else "may behave differently"

    def _error(self, assignment: Assignment, trial: int) -> float | None:
        """None if both reject the inputs."""
        expected, actual = (self._run(assignment, trial, compiled) for compiled in (False, True))
        if expected is None or actual is None:
            return None if expected is actual else math.inf
        if len(expected) != len(actual):
            return math.inf
        return max(map(_difference, expected, actual), default=0.0)

    def _run(self, assignment: Assignment, trial: int, as_compiled: bool) -> list[Any] | None:
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(Exception),
        ):
            torch.default_generator.manual_seed(trial)
            inputs = dict(self._examples)
            for label, shape in self._shapes.items():
                static = dims.static([dims.substitute(size, assignment) for size in shape])
                inputs[label] = _varied(resized(inputs[label], static), trial)
            names = self._program.graph_signature.buffers  # whose new values are results too
            if self._module is None or as_compiled:
                tensors = {**self._program.state_dict, **self._program.constants}
                tensors |= {name: tensors[name].clone() for name in names}
                operands = (inputs.get(x.name, tensors.get(spec.target)) for spec, x in self._specs)
                results = _Replay(self._program.graph_module, as_compiled).run(*operands)
                return [*results, *(tensors[name] for name in names)]
            arguments, keywords = self._program.call_spec.in_spec.unflatten(inputs.values())
            with left_unchanged(self._module):
                results = pytree.tree_leaves(self._module(*arguments, **keywords))
                return [*results, *map(self._module.get_buffer, names)]
        return None


def _is_16_bits(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 2


def _blank(x: Any) -> Any:
    """An example for a file that holds none."""
    if not torch.is_tensor(x):
        return x
    sizes = [n if isinstance(n, int) else n.node.hint or 2 for n in x.shape]
    return torch.zeros(sizes, dtype=x.dtype, device=x.device)


def _varied(x: torch.Tensor, trial: int) -> torch.Tensor:
    """Examples are often all zeros, which would hide most differences."""
    if not trial or not x.numel():
        return x
    if x.is_floating_point():
        return torch.randn_like(x) * (1, 1, 300)[trial]
    if x.dtype == torch.bool:
        return torch.randint_like(x, 2)
    if trial == 1:
        return torch.randint_like(x, min(int(x.min()), 0), max(int(x.max()), 1) + 1)
    return x + torch.randint_like(x, 1, 4)


def _difference(expected: Any, actual: Any) -> float:
    """The largest, as a fraction of the largest element."""
    if not (torch.is_tensor(expected) and torch.is_tensor(actual)):
        return 0.0 if repr(expected) == repr(actual) else math.inf
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return math.inf
    a, b = expected.double(), actual.double()
    if not (differs := ~torch.isclose(a, b, 0, 0, equal_nan=True)).any():
        return 0.0
    scale = a.nan_to_num(0, 0, 0).abs().max() if expected.is_floating_point() else 0
    return float(((a - b)[differs].abs() / scale).nan_to_num(math.inf, math.inf).max())
