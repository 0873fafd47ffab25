"""WebNN, wasi-nn and OpenVINO IR: each one's error, and its time beside the direct route.

python benchmarks/standards.py [webnn] [wasi] [openvino]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import openvino as ov
import zoo
from scaling import runner, shapes_of, time_ratio

import nncomp
from nncomp import webnn

sys.path.append(str(Path(__file__).parents[1] / "tutorials"))
from wasi_nn_guest import build_guest, run_guest
from webnn_mobilenet import mobilenet


def first(results):
    return np.asarray(next(iter(results.values())))


def report(name, actual, expected, ratio):
    error = np.linalg.norm(actual.ravel() - expected.ravel()) / np.linalg.norm(expected)
    print(f"{name:34} error {error:.0e}, {ratio:.2f}x the time", flush=True)
    return error < 1e-4


def feeds_of(name):
    return dict(np.load(zoo.build(name) / "inputs.npz"))


def webnn_routes(folder):
    feeds, model = feeds_of("mobilenet-v2"), onnx.load(zoo.build("mobilenet-v2") / "model.onnx")
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    products = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
    through_onnx, context = runner("mobilenet-v2", feeds), webnn.ML().create_context()

    def compare(layout, through_text):
        weights = (stored[name] for node in products for name in node.input[1:])
        builder = webnn.MLGraphBuilder.new_uncompiled()
        graph = builder.build({"logits": mobilenet(builder, lambda _: next(weights), layout)})
        if through_text:
            graph.save(folder / "mobilenet.webnn")
            graph = context.load_graph(folder / "mobilenet.webnn")
        pixels = first(feeds).transpose(["nchw".index(axis) for axis in layout])
        image, logits = (
            context.create_host_tensor(x, "float32") for x in (pixels.shape, [1, 1000])
        )
        context.write_tensor(image, pixels)
        ratio = time_ratio(
            through_onnx, lambda: context.dispatch(graph, {"image": image}, {"logits": logits})
        )
        name = f"WebNN {layout}{', through text' * through_text}"
        return report(name, context.read_tensor(logits), first(through_onnx()), ratio)

    return [compare(layout, text) for layout in ("nchw", "nhwc") for text in (False, True)]


def wasi_routes(folder):
    feeds, source = feeds_of("resnet50"), zoo.build("resnet50") / "model.onnx"
    onnx.save(onnx.load(source), folder / "model.onnx")  # with its weights inside
    ov.save_model(ov.convert_model(source), folder / "model.xml", compress_to_fp16=False)
    first(feeds).tofile(folder / "input.bin")
    guest, module = build_guest(folder / "guest.wasm"), nncomp.compile(source).load()

    def in_guest(*route):
        arguments = ["input.bin", "1x3x224x224", "output.bin", "8", *route]
        run_guest(guest, folder, arguments, {"resnet": module}, folder / "log")
        lines = (folder / "log").read_text().splitlines()[1:-1]
        return statistics.median(float(line.split()[0]) / 1e3 for line in lines)

    def directly():
        return module.time_evaluator(number=1, repeat=7)(**feeds).median

    for route in (
        ("name", "resnet"),
        ("onnx", "model.onnx"),
        ("openvino", "model.xml", "model.bin"),
    ):
        ratios, deadline = [], time.perf_counter() + 25
        while time.perf_counter() < deadline:
            ratios.append(in_guest(*route) / directly())
        output = np.fromfile(folder / "output.bin", np.float32)
        yield report(
            f"wasi-nn {route[0]}", output, first(module.run(feeds)), statistics.median(ratios)
        )


def openvino_routes(folder):
    def compare(name):
        feeds, path = feeds_of(name), folder / "model.xml"
        ov.save_model(ov.convert_model(zoo.build(name) / "model.onnx"), path, False)
        expected = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feeds)
        module = nncomp.compile(path, shapes=shapes_of(feeds)).load()
        ratio = time_ratio(runner(name, feeds), lambda: module.run(feeds), 4)
        return report(f"OpenVINO IR {name}", first(module.run(feeds)), expected[0], ratio)

    return map(compare, zoo.TORCH_MODELS)


if __name__ == "__main__":
    routes = {"webnn": webnn_routes, "wasi": wasi_routes, "openvino": openvino_routes}
    with tempfile.TemporaryDirectory() as temporary:
        right = [x for name in sys.argv[1:] or routes for x in routes[name](Path(temporary))]
    sys.exit(not all(right))
