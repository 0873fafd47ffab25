"""A translator that asks PyTorch to write an op in simpler ones, where no converter takes it.

Only the copy that is compiled is decomposed. So an op that must run eagerly after all is the user's
own, and every tensor between regions has the strides that eager PyTorch gives it.
"""

import operator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from nncomp.frontend.torch import strides, survey
from nncomp.frontend.torch.assertions import with_assertions
from nncomp.frontend.torch.decompositions import decompositions
from nncomp.frontend.torch.importer import constant_of
from nncomp.frontend.torch.nodes import Translator
from nncomp.frontend.torch.sizes import Sizes
from nncomp.runtime.errors import ModelError
from nncomp.torch_backend.examples import example_of

Traces = dict[str, torch.fx.Graph]  # layers repeat, and tracing is slow


class DecomposingTranslator(Translator):
    def __init__(self, sizes: Sizes, traces: Traces) -> None:
        super().__init__(sizes)
        self._traces = traces

    def _convert(self, node: Node) -> Any:
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(node.graph.owning_module)
            return constant_of(held) if torch.is_tensor(held) else super()._convert(node)
        if strides.has_offset(node):
            raise ModelError("Dynamo does not check where in its storage a tensor starts")
        if survey.is_formula(node) or node.target is operator.getitem or survey.converter_of(node):
            return super()._convert(node)
        if node.target not in decompositions():
            raise ModelError("nncomp lacks it")
        graph = self._decomposed(node)
        operands = map(self.values.__getitem__, node.all_input_nodes)
        self.values.update(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        inner = [x for x in survey.needed_nodes(graph) if x.op != "placeholder"]
        if any(x.target is node.target for x in inner):
            raise ModelError("nncomp lacks it")
        for each in inner:
            self.values[each] = self._convert(each)
        (results,) = map_arg(graph.output_node().args, self.values.__getitem__)
        return results if isinstance(example_of(node), list | tuple) else results[0]

    def _decomposed(self, node: Node) -> torch.fx.Graph:
        operands = node.all_input_nodes

        def call(*examples: Any) -> list[Any]:
            given = dict(zip(operands, examples))
            arguments, keywords = map_arg((node.args, node.kwargs), given.__getitem__)
            results = node.target(*arguments, **keywords)
            return list(results) if isinstance(results, list | tuple) else [results]

        def traits(x: Node) -> tuple[Any, ...]:
            example = example_of(x)  # its text has its type and shape
            return operands.index(x), example, torch.is_tensor(example) and example.stride()

        key = repr((node.target, map_arg((node.args, node.kwargs), traits)))
        if key not in self._traces:
            examples = list(map(example_of, operands))
            mode = torch._guards.TracingContext.get().fake_mode
            with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), enable_python_dispatcher():
                try:
                    traced = make_fx(call, with_assertions(decompositions()))(*examples)
                except Exception as error:
                    raise ModelError("PyTorch cannot decompose it") from error
            self._traces[key] = traced.graph
        return self._traces[key]
