"""ReadValue and Assign, against an infer request of OpenVINO's."""

import numpy as np
import pytest
from support import assert_close, random_array

import nncomp

ov = pytest.importorskip("openvino")
op = pytest.importorskip("openvino.opset13")


def variable(shape):
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape(shape), ov.Type.f32, "v"
    return ov.op.util.Variable(info)


def zeros_like_batch(x, length):
    batch = op.gather(op.shape_of(x), [0], 0)
    return op.broadcast(np.float32(0), op.concat([batch, op.constant(np.int64([length]))], 0))


@pytest.mark.parametrize(
    ("given", "kept", "first", "update"),
    [
        ([2, 3], [2, 3], lambda x: op.constant(random_array((2, 3))), op.add),
        ([2, 3], [2, 3], lambda x: None, op.add),
        ([2, 3], [2, 3], op.exp, op.multiply),
        ([-1, 3], [-1, 3], lambda x: zeros_like_batch(x, 3), op.subtract),
        (
            [2, -1],
            [2, -1],
            lambda x: op.constant(np.zeros((2, 0), "float32")),
            lambda *both: op.concat(both, 1),
        ),
    ],
    ids=["constant", "none", "computed", "batch", "growing"],
)
def test_a_variable_is_a_state(given, kept, first, update, tmp_path):
    x, held = op.parameter(given, np.float32, name="x"), variable(kept)
    start = first(x)
    read = op.read_value(held) if start is None else op.read_value(start, held)
    y = update(read, x)
    model = ov.Model([op.result(op.negative(y))], [op.assign(y, held)], [x])
    model.set_rt_info("cat dog", ["model_info", "labels"])
    ov.save_model(model, tmp_path / "model.xml", compress_to_fp16=False)
    module = nncomp.compile(tmp_path / "model.xml").load()
    assert module.metadata == {"labels": "cat dog"}
    options = {"INFERENCE_PRECISION_HINT": "f32"}
    request = ov.Core().compile_model(model, "CPU", options).create_infer_request()
    session = module.session()
    for seed in range(5):
        data = random_array((2, 3), seed=seed)
        assert_close(session(data), request.infer([data])[0])
        if seed == 2:
            session.reset(), request.reset_state()
