"""Compares a quantised model with its float original."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nncomp import driver
from nncomp.calibration import Comparison, Probes, Samples, calibrate
from nncomp.passes.quantizer import check_layer_names
from nncomp.passes.settings import quantization_of
from nncomp.runtime.errors import InputError
from nncomp.workbench.trial import Passes, pipeline_of


@dataclasses.dataclass(frozen=True)
class QuantizationErrors:
    """Each error is a relative L2 distance from the float model, as a mean over the samples."""

    samples: int
    outputs: dict[str, float]
    layers: dict[str, float]  # largest first: the worst output's, with only that layer quantised
    keep_float: tuple[str, ...]  # those given, and those that `max_error` has picked


def quantization_errors(
    model: Any,
    inputs: Iterable[Mapping[str, Any]],
    quantize: str = "int8",
    *,
    calibration: Iterable[Mapping[str, Any]] | None = None,
    keep_float: Sequence[str] = (),
    max_error: float | None = None,
    target: str = "cpu",
    precision: str = "float32",
    passes: Passes = None,
    progress: driver.Progress | None = None,
) -> QuantizationErrors:
    """What `compile`'s options of these names cost on `inputs`, on which `max_error` is met too."""
    if not (options := quantization_of(quantize, calibration, keep_float)):
        raise InputError("quantization_errors needs a mode to quantize in")
    options = dataclasses.replace(options, max_error=max_error)
    graphs, pipeline = {"main": driver.load(model)}, pipeline_of(passes)
    report = progress or (lambda *_: None)
    settings = driver.compile_settings(target, precision, quantization=options)
    check_layer_names(graphs.values(), options)
    with contextlib.closing(Samples(inputs, graphs, report, "input")) as samples:
        options = dataclasses.replace(options, max_error=None)
        options = calibrate(graphs, pipeline, options, [settings], report)
        comparison = Comparison(Probes(graphs, samples, pipeline, settings), [settings])
        layers = comparison.layer_errors(options)
        if max_error is not None:
            options = comparison.meeting(options, max_error, layers)
        outputs = {name: x for (_, name), x in comparison.output_errors(options).items()}
    return QuantizationErrors(samples.counts["main"], outputs, layers, options.keep_float)
