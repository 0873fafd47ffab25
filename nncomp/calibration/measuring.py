"""Finds what the quantiser needs: ranges for int8 images, and compensated weights for int4."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from nncomp.calibration.probes import Probes
from nncomp.calibration.sweep import Sweep
from nncomp.ir import Graph, dims, ops
from nncomp.ir.types import fingerprint
from nncomp.ir.value import Value
from nncomp.passes.quantizer import gptq
from nncomp.passes.quantizer.images import Images
from nncomp.passes.quantizer.keys import value_keys
from nncomp.passes.quantizer.layers import Layers, choose_layers
from nncomp.passes.quantizer.rounding import Format, Rounded, round_weights
from nncomp.passes.quantizer.static import Ranges
from nncomp.passes.settings import Quantization, Settings, active
from nncomp.runtime.errors import InputError

_MOST_GRAM_BYTES = 1 << 29  # of the layers that are fitted together
_Source = tuple[str, Value]  # a function, and a left operand in it


def measure(probes: Probes, options: Quantization, settings: Settings) -> Quantization:
    """The options, with what the samples show."""
    if options.mode == "int8":
        return _with_ranges(probes, options)
    with active(settings):
        chosen = {name: choose_layers(graph, options) for name, graph in probes.graphs.items()}
    return dataclasses.replace(options, weights=_compensated(probes, chosen))


def _check_finite(title: str, value: Value, data: np.ndarray) -> None:
    if not np.isfinite(data).all():
        raise InputError(f"{title} gives a NaN or an infinity at {value.describe()}")


def _with_ranges(probes: Probes, options: Quantization) -> Quantization:
    found, convs = dict[str, Ranges](), set[str]()
    for function, graph in probes.graphs.items():
        chosen = Images(graph, lambda conv: not options.keeps(conv.name))
        if not (images := chosen.narrow):
            continue
        keys, outputs = value_keys(graph), dict[str, Value]()
        convs |= {keys[conv] for conv in chosen.convs}
        for number, x in enumerate(images):
            axes = [0, *range(2, x.rank)]
            outputs |= {
                f"{kind}{number}": ops.reduce(x, kind, axes) for kind in ("min", "max", "sum")
            }
        counts = [dims.product((x.shape[0], *x.shape[2:])) for x in images]
        run = probes.build(graph, outputs | {"counts": ops.sizes(counts, (len(counts),))})
        for title, results in probes.results(function, run, "calibrate"):
            for number, (x, count) in enumerate(zip(images, results["counts"].tolist())):
                if not count:
                    continue
                parts = [results[f"{kind}{number}"].ravel() for kind in ("min", "max", "sum")]
                _check_finite(title, x, stacked := np.array(parts, np.float64))
                ranges = Ranges.of_sample(stacked[0], stacked[1], stacked[2], count)
                found[keys[x]] = found[keys[x]].joined(ranges) if keys[x] in found else ranges
    return dataclasses.replace(options, convs=frozenset(convs), ranges=found)


@dataclasses.dataclass
class _Matrix:
    data: np.ndarray
    form: Format
    sources: dict[_Source, None] = dataclasses.field(default_factory=dict)


def _compensated(probes: Probes, chosen: Mapping[str, tuple[Graph, Layers]]) -> dict[str, Rounded]:
    """A matrix that several layers or functions share is fitted once, to all of their inputs."""
    matrices: dict[str, _Matrix] = {}
    for function, (_, layers) in chosen.items():
        for layer, (data, form) in layers.items():
            if form.bits == 4 and isinstance(layer, ops.MatMul):
                matrix = matrices.setdefault(fingerprint(data), _Matrix(data, form))
                matrix.sources[function, layer.left] = None
    found: dict[str, Rounded] = {}
    with contextlib.ExitStack() as stack:
        sweeps = {x: stack.enter_context(Sweep(probes, x, chosen[x][0])) for x in chosen}
        for group in _groups(matrices):
            grams, rows = _grams(sweeps, [x for key in group for x in matrices[key].sources])
            for key, matrix in zip(group, map(matrices.__getitem__, group)):
                probes.samples.report("compensate", len(found), len(matrices))
                gram = functools.reduce(np.add, (grams[x] for x in matrix.sources))
                count = sum(rows[x] for x in matrix.sources)
                nearest = round_weights(matrix.data, matrix.form)
                found[key] = gptq.compensated(matrix.data, nearest, gram, count)
            del grams, gram
    return found


def _groups(matrices: dict[str, _Matrix]) -> Iterator[list[str]]:
    """Neighbouring matrices whose Gram matrices fit in memory together."""
    group: list[str] = []
    sizes: dict[_Source, int] = {}
    for key, matrix in matrices.items():
        own = dict.fromkeys(matrix.sources, 4 * len(matrix.data) ** 2)
        if group and sum((sizes | own).values()) > max(_MOST_GRAM_BYTES, sum(sizes.values())):
            yield group
            group, sizes = [], {}
        group.append(key)
        sizes |= own
    if group:
        yield group


def _grams(
    sweeps: Mapping[str, Sweep], sources: list[_Source]
) -> tuple[dict[_Source, np.ndarray], dict[_Source, int]]:
    """X^T X of each source, and its rows. A sequence's first token counts like any other."""
    grams = {x: np.zeros(dims.static(x[1].shape[-1:] * 2), np.float32) for x in sources}
    rows = dict.fromkeys(grams, 0)
    for function, sweep in sweeps.items():
        own = [x for name, x in grams if name == function]
        for title, results in sweep.results(own) if own else ():
            for x, result in zip(own, results):
                gram = grams[function, x]
                matrix = result.astype(np.float32, copy=False).reshape(-1, len(gram))
                with np.errstate(all="ignore"):
                    gram += matrix.T @ matrix
                _check_finite(title, x, np.diag(gram))
                rows[function, x] += len(matrix)
    return grams, rows
