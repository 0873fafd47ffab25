"""Exported libraries against Python; installed size and start-up time against ONNX Runtime.

python benchmarks/deployment.py
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import onnxruntime
import zoo
from packaging.requirements import Requirement
from symbolic_sizes import sentences

import nncomp
from nncomp.runtime.loading import read_manifest

HOST = Path(__file__).parents[1] / "tests" / "data" / "run_library.c"
TURNS = 31
FEEDS = "import numpy; feeds = dict(numpy.load('inputs.npz'))"
SESSION = (
    "import onnxruntime; options = onnxruntime.SessionOptions(); {setting}; "
    "onnxruntime.InferenceSession({path!r}, options).run(None, feeds)"
)


def export(name, folder):
    artifact = nncomp.compile(zoo.build(name) / "model.onnx")
    artifact.save(folder / "model.nnc")
    artifact.export_library(library := folder / "libmodel.so")
    options = "-I.", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"
    subprocess.run(["cc", HOST, *options, "-o", "host"], cwd=folder, check=True)
    manifest = read_manifest(library)
    weights = manifest["members"][manifest["variants"][0]["weights"]]["size"]
    code = library.stat().st_size - weights
    print(f"{name}: the library has {weights / 1e6:.0f} MB of weights and {code / 1e3:.0f} kB more")
    return nncomp.load_module(folder / "model.nnc")


def host_command(folder, module, feeds, calls):
    arrays = [feeds[spec.name] for spec in module.inputs]
    for number, array in enumerate(arrays):
        array.tofile(folder / f"input{number}.bin")
    return ["./host", "0", str(calls), *(str(size) for x in arrays for size in x.shape)]


def in_c(folder, module, feeds):
    command, ratios = host_command(folder, module, feeds, 20), []
    for _ in range(TURNS):
        seconds = subprocess.check_output(command, cwd=folder).split()[2:]
        in_python = module.time_evaluator(number=1, repeat=19)(**feeds).median
        ratios.append(statistics.median(map(float, seconds)) / in_python)
    for number, output in enumerate(module.run(feeds).values()):
        assert (folder / f"output{number}.bin").read_bytes() == output.numpy().tobytes()
    shape = next(iter(feeds.values())).shape
    print(f"  {shape} in C: equal bits, {statistics.median(ratios):.2f}x the time in Python")


def start_up(folder):
    """Seconds from starting a process to its first result, with every file in the page cache."""
    source, module = zoo.build("bert-base"), export("bert-base", folder)
    for name in ("inputs.npz", "model.onnx.data"):
        shutil.copy(source / name, folder)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "optimised.bin"
    )
    options.log_severity_level = 3
    onnxruntime.InferenceSession(source / "model.onnx", options)
    no_passes = "options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(0)"
    scripts = {
        "nncomp": "import nncomp.runtime; nncomp.runtime.load_module('model.nnc').run(feeds)",
        "ONNX Runtime": SESSION.format(setting="pass", path=str(source / "model.onnx")),
        "ONNX Runtime, optimised before": SESSION.format(setting=no_passes, path="optimised.onnx"),
    }
    commands = {
        name: [sys.executable, "-c", f"{FEEDS}; {script}; import os; os._exit(0)"]
        for name, script in scripts.items()
    } | {"nncomp, from C": host_command(folder, module, np.load(folder / "inputs.npz"), 1)}
    seconds = {name: [] for name in commands}
    for _ in range(TURNS):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.check_output(command, cwd=folder)
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        ratio = np.median(np.divide(seconds["nncomp"], times))
        print(f"  first result, {name}: {np.median(times):.2f} s; nncomp takes {ratio:.2f} of it")


def with_dependencies(name):
    needs = map(Requirement, metadata.requires(name) or ())
    needed = (x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""}))
    return {name}.union(*map(with_dependencies, needed))


def megabytes(paths):
    return sum(x.stat().st_size for x in paths if x.is_file() and x.suffix != ".pyc") / 1e6


def installed_sizes():
    def size(names):
        return megabytes(Path(file.locate()) for name in names for file in metadata.files(name))

    own, beside = megabytes(Path(nncomp.__file__).parent.rglob("*")), {"numpy", "nncomp"}
    print(f"Installed beside NumPy's {size(['numpy']):.0f} MB: nncomp's runtime {own:.1f} MB,")
    print(f"  with the compiler {own + size(with_dependencies('nncomp') - beside):.0f} MB,")
    print(f"  ONNX Runtime {size(with_dependencies('onnxruntime') - beside):.0f} MB")


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    installed_sizes()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        image = dict(np.load(zoo.build("resnet50") / "inputs.npz"))
        in_c(scratch, export("resnet50", scratch), image)
        minilm = export("minilm", scratch)
        for length in (32, 128):
            in_c(scratch, minilm, sentences(1, length))
        start_up(scratch)
