"""`nncomp verify --quantize`."""

import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nncomp
from nncomp.cli import display, options, tensors
from nncomp.runtime.errors import NncompError

_LAYERS_SHOWN = 10


def verify_quantized(
    model: Path,
    shapes: Sequence[str],
    inputs: Path | None,
    calibration: Sequence[Path],
    tolerance: float | None,
    settings: dict[str, Any],
) -> None:
    from nncomp import workbench

    seen = tensors.sample_files(calibration)
    if samples := tensors.read_samples(tensors.sample_files([inputs]) if inputs else seen):
        graph = nncomp.load(model, shapes=options.parse_shapes(shapes))
    else:
        graph, arrays = tensors.graph_and_inputs(model, shapes, None)
        samples = iter([arrays])
    with display.compile_progress() as progress:
        found = workbench.quantization_errors(
            graph, samples, calibration=tensors.read_samples(seen), progress=progress, **settings
        )
    source = inputs or (
        "the calibration data" if seen else "random numbers; --inputs takes real ones"
    )
    print(display.printable(f"Samples: {found.samples}, from {source}"))
    outputs = ((name, f"{error:.1e}") for name, error in found.outputs.items())
    display.show_table(("output", ">relative error"), outputs)
    print(f"\nQuantised layers: {len(found.layers)}")
    if worst := list(itertools.islice(found.layers.items(), _LAYERS_SHOWN)):
        rows = ((name or "(those without a name)", f"{error:.1e}") for name, error in worst)
        display.show_table(("layer", ">error if quantised alone"), rows)
    if (limit := settings["max_error"]) is not None:
        flags = " ".join(shlex.quote(f"--keep-float={name}") for name in found.keep_float)
        print(display.printable(f"\nWithin {limit:g} with {flags or 'no layer kept in float'}"))
    if tolerance is None:
        return
    if wrong := [name for name, error in found.outputs.items() if error > tolerance]:
        names = ", ".join(map(repr, wrong))
        raise NncompError(f"{names} is not within {tolerance:g}; --max-error picks layers to keep")
    print(f"\nEvery output is within {tolerance:g}.")
