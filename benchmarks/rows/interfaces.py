"""Models through PyTorch, the command line, C, WebNN and wasi-nn.

The last three have no peer that Python can host, so theirs is a direct call from Python. That is
what pywebnn and wasmtime's wasi-nn wrap, without their own cost.
"""

import functools
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import zoo
from turns import Timed

import nncomp
from rows import THREADS, Row, engines, first_output, on, reference, shape_of

REPOSITORY = Path(__file__).parents[2]
NNCOMP = Path(sys.executable).with_name("nncomp")
sys.path.append(str(REPOSITORY / "tutorials"))

RUN_ONNXRUNTIME = f"""
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {THREADS}
session = onnxruntime.InferenceSession(sys.argv[1], options)
numpy.save(sys.argv[3], session.run(None, dict(numpy.load(sys.argv[2])))[0])
"""


def _torch_rows(name):
    """Each route has a function of its own, so that Dynamo never looks through another's guards."""
    import torch

    _, feeds = reference(name)
    model = zoo.first_output(zoo.TORCH_MODELS[name](), list(feeds))
    tensors, given = tuple(map(torch.from_numpy, feeds.values())), f"{name}, {shape_of(feeds)}"
    peers = {"Eager PyTorch": lambda: model(*tensors)}
    peers["Inductor"] = torch.compile(lambda: model(*tensors))
    live = torch.compile(lambda: model(*tensors), backend="nncomp")
    yield Row("PyTorch", "torch.compile", given, live, peers)
    module = nncomp.compile(model, example_inputs=tensors).load()
    ours = first_output(module, {x.name: y for x, y in zip(module.inputs, feeds.values())})
    yield Row("PyTorch", "Python", given, ours, peers)


def pytorch(_):
    import torch

    torch.set_grad_enabled(False)
    for name in ("tiny-mlp", "distilgpt2"):
        yield from _torch_rows(name)


def _result_of(*command):
    subprocess.run(command, check=True, capture_output=True)
    return np.load(command[-1])


def command_line(folder):
    """From the start of a process to its end."""
    for name in ("tiny-mlp", "bert-base"):
        (path, feeds), artifact = reference(name), folder / f"{name}.nnc"
        nncomp.compile(path).save(artifact)
        inputs, output = path.with_name("inputs.npz"), folder / "output.npy"
        ours = functools.partial(_result_of, NNCOMP, "run", artifact, inputs, "-o", output)
        script = sys.executable, "-c", RUN_ONNXRUNTIME, path, inputs, output
        peers = {"A script with ONNX Runtime": functools.partial(_result_of, *script)}
        yield Row("ONNX", "`nncomp run`", f"{name}, {shape_of(feeds)}", ours, peers)


def _reported(folder, output, seconds):
    return Timed(np.fromfile(folder / output, np.float32), statistics.median(seconds))


def c_library(folder):
    def in_c(calls, shape):
        words = subprocess.check_output(["./host", "0", str(calls), *map(str, shape)], cwd=folder)
        return _reported(folder, "output0.bin", map(float, words.split()[2:]))

    for name, calls in ("tiny-mlp", 10_000), ("resnet18", 6):
        path, feeds = reference(name)
        nncomp.compile(path).export_library(folder / "libmodel.so")
        host, options = REPOSITORY / "tests/data/run_library.c", ("-lmodel", "-Wl,-rpath,$ORIGIN")
        subprocess.run(["cc", host, "-I.", "-L.", *options, "-o", "host"], cwd=folder, check=True)
        (x,) = feeds.values()
        x.tofile(folder / "input0.bin")
        ours = functools.partial(in_c, calls, x.shape)
        yield Row("ONNX", "C", f"{name}, {shape_of(feeds)}", ours, on(feeds, engines(path)))


def _perceptron(builder, weights):
    x = builder.input("image", [1, 64], "float32")
    for layer in range(3):
        matrix, bias = (builder.constant(weights(None)) for _ in range(2))
        x = builder.gemm(builder.relu(x) if layer else x, matrix, bias, b_transpose=True)
    return builder.softmax(x, 1)


def _webnn_row(name, build):
    import onnx

    from nncomp import webnn

    path, feeds = reference(name)
    network, context = onnx.load(path).graph, webnn.ML().create_context()
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in network.initializer}
    products = (node for node in network.node if node.op_type in ("Conv", "Gemm"))
    weights = (stored[name] for node in products for name in node.input[1:])
    builder = context.create_graph_builder()
    graph = builder.build({"y": (y := build(builder, lambda _: next(weights)))})
    (pixels,) = feeds.values()
    image, result = (context.create_host_tensor(x.shape, "float32") for x in (pixels, y))

    def ours():
        context.write_tensor(image, pixels)
        context.dispatch(graph, {"image": image}, {"y": result})
        return context.read_tensor(result)

    return Row(
        "A built graph", "WebNN", f"{name}, {shape_of(feeds)}", ours, on(feeds, engines(path))
    )


def webnn(_):
    from webnn_mobilenet import mobilenet

    yield _webnn_row("tiny-mlp", _perceptron)
    yield _webnn_row("mobilenet-v2", functools.partial(mobilenet, layout="nchw"))


def wasi_nn(folder):
    """From `set_input` to `get_output`."""
    from wasi_nn_guest import build_guest, run_guest

    def in_guest(module, calls, shape):
        arguments = ["input.bin", "x".join(map(str, shape)), "output.bin", str(calls), "name", "it"]
        run_guest(guest, folder, arguments, {"it": module}, folder / "log")
        lines = (folder / "log").read_text().splitlines()[1:-1]
        return _reported(folder, "output.bin", (float(x.split()[0]) / 1e3 for x in lines))

    guest = build_guest(folder / "guest.wasm")
    for name, calls in ("tiny-mlp", 1000), ("resnet18", 6):
        path, feeds = reference(name)
        (x,) = feeds.values()
        x.tofile(folder / "input.bin")
        ours = functools.partial(in_guest, nncomp.compile(path).load(), calls, x.shape)
        yield Row("ONNX", "wasi-nn", f"{name}, {shape_of(feeds)}", ours, on(feeds, engines(path)))


GROUPS = pytorch, command_line, c_library, webnn, wasi_nn
