"""Whether `contiguous` or `reshape` copies depends on sizes, and an export takes the example's.

That shows only if one of the two tensors is then written and the other is read. There, an assertion
refuses the sizes at which eager PyTorch would decide otherwise.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from nncomp.frontend.torch.assertions import call_before, require
from nncomp.frontend.torch.writes import writes

_RESHAPES = ("reshape", "reshape_as", "flatten")
_CHANNELS_LAST = torch.channels_last, torch.channels_last_3d


def _bases(node: Node) -> Iterator[Node]:
    """The node, and then each whose memory it may share."""
    yield node
    if isinstance(node.target, torch._ops.OpOverload):
        shares = any(x.alias_info for x in node.target._schema.returns)
        shares = shares or "dropout" in node.target._opname
    else:
        shares = node.target is operator.getitem
    if shares and isinstance(base := node.kwargs.get("out") or next(iter(node.args), None), Node):
        yield from _bases(base)


def _shows(node: Node, later: Sequence[Node]) -> bool:
    """Whether its operand or its result is written, and the other is read after that."""
    *_, root = _bases(node)
    written: set[bool] = set()
    for user in later:
        chains = [list(_bases(x)) for x in user.all_input_nodes]
        if any((node not in chain) in written for chain in chains if root in chain):
            return True
        if writes(user) and root in (chain := list(_bases(user))):
            written.add(node in chain)
    return False


def _needs_copy(sizes: Sequence[Any], strides: Sequence[Any], runs: Sequence[Any]) -> Any:
    """Whether memory has a gap between two axes, where the result starts no new axis. `runs` has
    the number of elements in each of those."""
    gaps = [False]
    for outer, inner in itertools.combinations(range(len(sizes)), 2):
        tests = [
            *(sizes[axis] != 1 for axis in (outer, inner)),
            *(size == 1 for size in sizes[outer + 1 : inner]),
            strides[outer] != sizes[inner] * strides[inner],
            *(math.prod(sizes[inner:]) != run for run in runs),
        ]
        gaps.append(functools.reduce(operator.and_, tests))
    return functools.reduce(operator.or_, gaps)


def _check(name: str, x: torch.Tensor, result: torch.Tensor, channels_last: bool) -> None:
    axes = [0, *range(2, x.ndim), 1] if channels_last else range(x.ndim)
    sizes, strides = [x.size(axis) for axis in axes], [x.stride(axis) for axis in axes]
    if name in _RESHAPES:
        runs = [math.prod(result.shape[axis:]) for axis in range(result.ndim)]
        copies = _needs_copy(sizes, strides, runs)
    else:  # with a last axis that spans one element
        copies = _needs_copy([*sizes, -1], [*strides, -1], ())
    if isinstance(copies, torch.SymBool):
        copied = copies.node.hint is None or bool(copies.node.hint)
        does = "does not copy" if copied else "copies"
        message = f"at these sizes `{name}` {does}, and a later write shows that; use `clone`"
        require(copies if copied else torch.sym_not(copies), message)


def check_copies(graph: torch.fx.Graph) -> None:
    nodes = list(graph.nodes)
    last_write = max((at for at, node in enumerate(nodes) if writes(node)), default=0)
    written = {base for node in filter(writes, nodes) for base in _bases(node)}
    for at, node in enumerate(nodes[:last_write]):
        name, layout = getattr(node.target, "_opname", ""), node.kwargs.get("memory_format")
        may_copy = name in (*_RESHAPES, "contiguous", "ravel") or (
            name == "to" and layout in (torch.contiguous_format, *_CHANNELS_LAST)
        )
        if may_copy and written.intersection(_bases(node)) and _shows(node, nodes[at + 1 :]):
            call_before(node.next, _check, name, node.args[0], node, layout in _CHANNELS_LAST)
