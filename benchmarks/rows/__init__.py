"""The rows of all.py. A group is a function of a scratch folder, which yields them."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import zoo

THREADS = len(os.sched_getaffinity(0))


class Row(NamedTuple):
    """Each call does the whole job. Its result may be `tolerance` from the first peer's."""

    feature: str
    interface: str
    given: str
    ours: Callable
    peers: dict[str, Callable]
    tolerance: float = 1e-4


def reference(name):
    """The file and the inputs of a model of the zoo."""
    return zoo.build(name) / "model.onnx", dict(np.load(zoo.build(name) / "inputs.npz"))


def shape_of(feeds):
    return " x ".join(map(str, next(iter(feeds.values())).shape))


def first_output(module, feeds):
    name = module.outputs[0].name
    return lambda: np.asarray(module.run(feeds)[name])


def onnxruntime_session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return onnxruntime.InferenceSession(path, options)


def onnxruntime_call(path):
    session = onnxruntime_session(path)
    return lambda feeds: session.run(None, feeds)[0]


def openvino_call(path, precision="f32"):
    import openvino

    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS}
    options["INFERENCE_PRECISION_HINT"] = precision
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def engines(path):
    """Both peers, as functions of the inputs."""
    return {"ONNX Runtime": onnxruntime_call(path), "OpenVINO": openvino_call(path)}


def on(given, calls):
    return {name: lambda call=call: call(given) for name, call in calls.items()}
