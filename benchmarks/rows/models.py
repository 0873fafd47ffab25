"""Each format, precision and kind of state, called from Python."""

import numpy as np
import zoo
from symbolic_sizes import sentences

import nncomp
from rows import (
    Row,
    engines,
    first_output,
    on,
    onnxruntime_session,
    openvino_call,
    reference,
    shape_of,
)

TEXTS = sentences(1, 11), sentences(6, 150)


def _minilm_rows(feature, module, peers, tolerance=1e-4):
    for feeds in TEXTS:
        given, ours = f"MiniLM, {shape_of(feeds)}", first_output(module, feeds)
        yield Row(feature, "Python", given, ours, on(feeds, peers), tolerance)


def onnx(_):
    for name in ("tiny-mlp", "resnet18"):
        path, feeds = reference(name)
        ours, given = first_output(nncomp.compile(path).load(), feeds), f"{name}, {shape_of(feeds)}"
        yield Row("ONNX", "Python", given, ours, on(feeds, engines(path)))
    path, _ = reference("minilm")
    yield from _minilm_rows("Symbolic sizes", nncomp.compile(path).load(), engines(path))


def openvino(folder):
    import openvino

    for name in ("tiny-mlp", "convnext-tiny"):
        source, feeds = reference(name)
        openvino.save_model(openvino.convert_model(source), path := folder / f"{name}.xml", False)
        ours, given = first_output(nncomp.compile(path).load(), feeds), f"{name}, {shape_of(feeds)}"
        peers = on(feeds, {"OpenVINO": openvino_call(path)})
        yield Row("OpenVINO IR", "Python", given, ours, peers)


def narrow_types(_):
    import openvino

    (path, _), (quantized, _) = reference("minilm"), reference("minilm-int8")
    module, peers = nncomp.compile(path, quantize="int8").load(), engines(quantized)
    yield from _minilm_rows('`quantize="int8"`', module, peers, 0.5)  # the peers' own error is 0.3
    yield from _minilm_rows("A quantised file", nncomp.compile(quantized).load(), peers, 0.5)
    has_bfloat16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    peers = {"OpenVINO": openvino_call(path, "bf16" if has_bfloat16 else "f32")}
    module = nncomp.compile(path, precision="bfloat16").load()
    yield from _minilm_rows("bfloat16", module, peers, 5e-2)


def _session_row(given, model, inputs, states, path):
    """The peer is handed the states that it gave. Each job starts from the same ones."""
    import torch

    examples, names = tuple(map(torch.from_numpy, (inputs[0], *states.values()))), list(states)
    axes = {name: {2: "past"} for name, state in states.items() if state.ndim == 4}
    outputs = {"output_names": ["y", *(f"next_{name}" for name in names)], "dynamic_axes": axes}
    torch.onnx.export(model, examples, path, input_names=["x", *names], dynamo=False, **outputs)
    module = nncomp.compile(path, state={name: f"next_{name}" for name in names}).load()
    session, peer = module.session(), onnxruntime_session(path)

    def ours():
        session.state.update(states)
        return [session(x).numpy() for x in inputs]

    def theirs():
        results, now = [], states
        for x in inputs:
            y, *after = peer.run(None, {"x": x, **now})
            results, now = [*results, y], dict(zip(names, after))
        return results

    return Row("State", "Sessions", given, ours, {"ONNX Runtime": theirs})


def sessions(folder):
    import torch

    class Recurrent(torch.nn.LSTM):
        def forward(self, x, hidden, cell):
            y, states = super().forward(x, (hidden, cell))
            return y, *states

    class Attending(torch.nn.Linear):
        def forward(self, x, keys, values):
            query, key, value = super().forward(x).reshape(3, 1, 8, 1, 64).unbind()
            keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
            return (query @ keys.transpose(2, 3) / 8).softmax(3) @ values, keys, values

    torch.manual_seed(0)
    zeros, cache = np.zeros((1, 1, 96), np.float32), zoo.normal(1, 8, 3000, 64)
    chunks, states = zoo.normal(100, 2, 1, 40), {"hidden": zeros, "cell": zeros}
    yield _session_row("An LSTM, 100 chunks", Recurrent(40, 96), chunks, states, folder / "a.onnx")
    given, states = "Attention, 50 steps after 3,000", {"keys": cache, "values": cache}
    yield _session_row(given, Attending(512, 1536), zoo.normal(50, 512), states, folder / "b.onnx")


GROUPS = onnx, openvino, narrow_types, sessions
