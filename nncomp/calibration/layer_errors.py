"""Measures what quantising costs a model's outputs, in all and layer by layer."""

import bisect
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nncomp.calibration.probes import Probes
from nncomp.calibration.samples import Arrays
from nncomp.ir import Graph, ops
from nncomp.ir.types import FLOATS
from nncomp.ir.value import Value
from nncomp.passes.quantizer import static
from nncomp.passes.quantizer.layers import choose_layers
from nncomp.passes.settings import Quantization, Settings, active
from nncomp.runtime.errors import InputError
from nncomp.tools.samples import relative_error

_SWITCHES = "<quantised layers>"  # an input, with a flag for each
_REFERENCE = "<float layer>"


class Comparison:
    """An error is the relative L2 distance from the float model, as a mean over the samples.

    With several `targets`, which round differently, it is the largest.
    """

    def __init__(self, probes: Probes, targets: Sequence[Settings]) -> None:
        self._probes, self._targets = probes, targets
        self._floats = {name: probes.build(x, x.outputs) for name, x in probes.graphs.items()}

    def output_errors(self, options: Quantization) -> dict[tuple[str, str], float]:
        """By function and output."""
        probes, errors = self._probes, defaultdict[tuple[str, str], float](float)
        for function, graph in probes.graphs.items():
            for settings in self._targets:
                own = dataclasses.replace(settings, quantization=options)
                run = probes.build_function(function, own)
                totals = np.zeros(len(graph.outputs))
                for title, inputs in probes.samples.each(function, "compare"):
                    expected = self._floats[function](title, inputs)
                    totals += _errors(run(title, inputs), expected, graph)
                for name, mean in zip(graph.outputs, totals / probes.samples.counts[function]):
                    errors[function, name] = max(errors[function, name], float(mean))
        return dict(errors)

    def layer_errors(self, options: Quantization) -> dict[str, float]:
        """By name, largest first: the worst output's error when only that layer is quantised."""
        probes, errors = self._probes, defaultdict[str, float](float)
        for function, graph in probes.graphs.items():
            settings = dataclasses.replace(self._targets[0], quantization=options).for_graph(graph)
            with active(settings):
                switched, names = _with_switches(graph, options)
            if not names:
                continue
            twins = dataclasses.replace(options, convs=frozenset(), keep_float=(_REFERENCE,))
            run = probes.build_rounded(switched, dataclasses.replace(settings, quantization=twins))
            totals = np.zeros((len(names), len(graph.outputs)))
            for title, inputs in probes.samples.each(function, "compare layers"):
                expected = run(title, inputs | {_SWITCHES: np.zeros(len(names), bool)})
                for total, flags in zip(totals, np.eye(len(names), dtype=bool)):
                    total += _errors(run(title, inputs | {_SWITCHES: flags}), expected, graph)
            for name, mean in zip(names, totals.max(1) / probes.samples.counts[function]):
                errors[name] = max(errors[name], float(mean))
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    def meeting(
        self, options: Quantization, limit: float, ranked: Iterable[str] = ()
    ) -> Quantization:
        """The options, with as many of the worst layers kept in float as it takes to meet `limit`.

        Errors may cancel, so a bisection can miss a smaller choice. What it gives was measured.
        """
        if max(self.output_errors(options).values()) <= limit:
            return options
        names = [name for name in ranked or self.layer_errors(options) if name]

        def keeping(count: int) -> Quantization:
            return dataclasses.replace(options, keep_float=(*options.keep_float, *names[:count]))

        @functools.cache
        def error(count: int) -> float:
            return max(self.output_errors(keeping(count)).values())

        count = bisect.bisect_left(range(len(names)), True, 1, key=lambda n: error(n) <= limit)
        if error(count) > limit:
            raise InputError(
                f"max_error={limit:g} cannot be met: with every layer that has a name in float, "
                f"the error is {error(count):.1e}"
            )
        return keeping(count)


def _errors(actual: Arrays, expected: Arrays, graph: Graph) -> list[float]:
    """For an output of integers, such as classes, the share that differ."""

    def error(name: str, dtype: str) -> float:
        if dtype in FLOATS or actual[name].shape != expected[name].shape:
            return relative_error(actual[name], expected[name])
        return np.count_nonzero(actual[name] != expected[name]) / max(actual[name].size, 1)

    errors = (error(name, x.dtype) for name, x in graph.outputs.items())
    return [math.inf if math.isnan(x) else x for x in errors]


def _with_switches(graph: Graph, options: Quantization) -> tuple[Graph, list[str]]:
    """Each layer gets a twin to be quantised, and a flag picks one. So one compile serves all."""
    images, ranges = static.calibrated_images(graph, options)
    others = choose_layers(static.with_static_scales(graph, options), options)[1]
    names = list(dict.fromkeys(x.name for x in (*images.convs, *others)))
    numbers: Mapping[str, int] = {name: number for number, name in enumerate(names)}
    switches = ops.Input(_SWITCHES, "bool", (len(names),))

    def change(old: Value, layer: Value) -> Value:
        if not isinstance(layer, ops.Conv | ops.MatMul | ops.Gather):
            return layer
        reference = dataclasses.replace(layer, name=_REFERENCE)
        if old.name not in numbers or old.dtype not in FLOATS:
            return reference
        if isinstance(layer, ops.Conv) and old in images.convs:
            layer = static.conv_alone(layer, ranges[old.operands[0]])
        flag = ops.reshape(ops.Slice(switches, 0, numbers[old.name], 1), ())
        return ops.Where(flag, layer, reference)

    wider = Graph([*graph.inputs, switches], graph.outputs, graph.guards, graph.binds)
    return wider.map(change), names
