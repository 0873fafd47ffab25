"""The whole journey on two small models: compile, save, load, check and time."""

import time

import numpy as np

import nncomp
from nncomp.cli import display
from nncomp.files import scratch_folder
from nncomp.runtime.errors import NncompError
from nncomp.tools.samples import relative_error


def demo() -> None:
    """Compile, check and time two small models."""
    from nncomp.examples import small_cnn, small_transformer
    from nncomp.ir import evaluate

    random, rows = np.random.default_rng(0), []
    for name, graph, inputs in (
        ("CNN", small_cnn(), {"image": random.standard_normal((1, 3, 64, 64), np.float32)}),
        ("transformer", small_transformer(), {"tokens": random.integers(0, 1000, (1, 48))}),
    ):
        with scratch_folder() as folder, display.compile_progress() as progress:
            path, start = folder / "model.nnc", time.perf_counter()
            nncomp.compile(graph, progress=progress).save(path)
            compiling, size = time.perf_counter() - start, path.stat().st_size
            module = nncomp.load_module(path)
        (expected,) = evaluate(graph, inputs).values()
        if not (error := relative_error(module(**inputs).numpy(), expected)) < 1e-4:
            raise NncompError(f"the compiled {name} is {error:.1e} away from the reference")
        latency = module.time_evaluator(repeat=5, min_repeat_ms=40)(**inputs).median
        figures = (
            f"{compiling:.1f} s",
            display.size(size),
            f"{error:.0e}",
            display.duration(latency),
        )
        rows.append((name, display.describe_tensors(inputs), *figures))
    display.show_table(("model", "input", ">compile", ">artifact", ">error", ">a call"), rows)
    print("\nBoth match the NumPy reference. Next: nncomp compile model.onnx -o model.nnc")
