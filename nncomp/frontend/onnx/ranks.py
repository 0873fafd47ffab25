"""Lets the branches of an If differ in rank, by moving its readers into both until they agree.

    If(squeeze x | keep x) -> Tanh -> Flatten    becomes    If(squeeze x -> Tanh -> Flatten | ...)

A branch that its readers or the declared rank of an output rule out fails only if it is taken.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx

from nncomp.frontend.common.branches import RanksDifferError, branch
from nncomp.frontend.common.translation import Subgraph
from nncomp.frontend.onnx.node import Tensors
from nncomp.frontend.onnx.scope import Scope
from nncomp.frontend.onnx.survey import names_read, names_read_by
from nncomp.ir.errors import MisfitError
from nncomp.ir.limits import MAX_RANK_ATTEMPTS
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

if TYPE_CHECKING:
    from nncomp.frontend.onnx.importer import Importer

Nodes = list[onnx.NodeProto]


class RankMender:
    def __init__(self, importer: Importer) -> None:
        self._importer, self._attempts = importer, 0

    def mend(
        self,
        node: onnx.NodeProto,
        later: Iterable[onnx.NodeProto],
        outputs: Sequence[str],
        scope: Scope,
    ) -> Nodes:
        """Translates the If with twice as many readers each time. Gives the nodes that are left."""
        readers, others = _split_readers(node, later)
        self._importer.define_all(others, [*outputs, *_read_by(readers)], scope)
        count = 1
        with scope.blaming(node):
            while True:
                try:
                    self._attempt(node, readers[:count], readers[count:], outputs, scope)
                    return readers[count:]
                except RanksDifferError:
                    if count >= len(readers):
                        raise
                    count *= 2

    def _attempt(
        self, node: onnx.NodeProto, moved: Nodes, left: Nodes, outputs: Sequence[str], scope: Scope
    ) -> None:
        self._attempts += 1
        if self._attempts > MAX_RANK_ATTEMPTS:
            raise ModelError(
                "too many branches differ in rank; decide them with `constants` or `shapes`"
            )
        needed = {*outputs, *_read_by(left)}
        kept = [name for x in (node, *moved) for name in x.output if name in needed]
        inner = replace(scope, ranks={} if left else scope.ranks)
        then, otherwise = (
            self._side(node, onnx.helper.get_node_attr_value(node, side), moved, kept, inner)
            for side in ("then_branch", "else_branch")
        )
        results = branch(self._importer, scope.look_up(node.input[0]), then, otherwise)
        self._importer.define(kept, results, scope)

    def _side(
        self,
        node: onnx.NodeProto,
        graph: onnx.GraphProto,
        moved: Nodes,
        kept: list[str],
        scope: Scope,
    ) -> Subgraph:
        importer = self._importer

        def translate(_: Sequence[Value], inside: Scope) -> list[Value]:
            results = importer.subgraph(graph, replace(inside, ranks={})).inline()
            importer.define(node.output, results, inside)
            importer.define_all(moved, kept, inside)
            if any(isinstance(inside.tensors.get(name), Tensors) for name in kept):
                raise RanksDifferError("its branches differ in rank, and then make a sequence")
            for name, x in zip(kept, results := list(map(inside.look_up, kept))):
                if (rank := scope.ranks.get(name, x.rank)) != x.rank:
                    raise MisfitError(f"output {name!r} would be {x.type}, not of rank {rank}")
            return results

        return scope.subgraph([*names_read_by(graph), *_read_by(moved)], translate)


def _read_by(nodes: Nodes) -> list[str]:
    return [name for node in nodes for name in names_read(node)]


def _split_readers(node: onnx.NodeProto, later: Iterable[onnx.NodeProto]) -> tuple[Nodes, Nodes]:
    """Gives the later nodes that depend on this one, and then the others."""
    reached, readers, others = set(node.output), [], []
    for each in later:
        if reached.isdisjoint(names_read(each)):
            others.append(each)
        else:
            readers.append(each)
            reached.update(each.output)
    return readers, others
