"""Runs a model on the user's samples: to guide the quantiser, and to measure what it costs."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from nncomp.calibration.layer_errors import Comparison
from nncomp.calibration.measuring import measure
from nncomp.calibration.probes import Probes
from nncomp.calibration.samples import Progress, Samples
from nncomp.ir import Graph
from nncomp.passes import Pipeline
from nncomp.passes.settings import Quantization, Settings

__all__ = ["Comparison", "Probes", "Samples", "calibrate"]


def calibrate(
    graphs: Mapping[str, Graph],
    passes: Pipeline,
    options: Quantization,
    targets: Sequence[Settings],
    report: Progress,
) -> Quantization:
    """The options, with findings in place of samples. A quantiser of the user's own gets those."""
    if options.calibration is None or "quantize" not in passes.names:
        return options
    with contextlib.closing(Samples(options.calibration, graphs, report)) as samples:
        probes = Probes(graphs, samples, passes, targets[0])
        options = dataclasses.replace(options, calibration=None)
        options = measure(probes, options, targets[0])
        if options.max_error is None:
            return options
        return Comparison(probes, targets).meeting(options, options.max_error)
