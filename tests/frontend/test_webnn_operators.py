"""WebNN's operators, against the web-platform-tests' vectors and against PyTorch."""

import json
import re

import numpy as np
import pytest
from support import SHARED_DATA, assert_close, random_array

import nncomp
from nncomp import webnn
from nncomp.ir import evaluate

VECTORS = sorted((SHARED_DATA / "webnn-wpt").glob("*.json"))


def snake(name):
    special = {"where": "where_", "isNaN": "is_nan", "padding": "pads"}
    return special.get(name) or re.sub("([A-Z]+)", r"_\1", name).lower()


def array(tensor):
    numbers = [float(x) if isinstance(x, str) else x for x in tensor["data"]]
    with np.errstate(over="ignore"):
        return np.array(numbers, tensor["dataType"].replace("int4", "int8")).reshape(
            tensor["shape"]
        )


def build(case):
    builder, operands = webnn.MLGraphBuilder.new_uncompiled(), {}
    for name, x in case["inputs"].items():
        first = array(x) if x["constant"] else name
        make = builder.constant if x["constant"] else builder.input
        operands[name] = make(first, x["shape"], x["dataType"])

    def resolve(item):
        if isinstance(item, dict):
            return operands[item["operand"]]
        if isinstance(item, list):
            return list(map(resolve, item))
        return float(item) if item in ("NaN", "Infinity", "-Infinity") else item

    for step in case["operators"]:
        given = resolve(step["args"])
        given = [given[0], given[1] + given[2]] if step["op"] == "pad" else given
        options = {snake(key): resolve(item) for key, item in step["options"].items()}
        made = getattr(builder, snake(step["op"]))(*given, **options)
        operands.update(zip(step["outputs"], made if isinstance(made, list) else [made]))
    return builder.build({name: operands[name] for name in case["expected"]})


@pytest.mark.skipif(not VECTORS, reason="the WebNN vectors are not beside the project")
@pytest.mark.parametrize("path", VECTORS or [None], ids=lambda path: path and path.stem)
def test_vectors_through_the_text_format(path, tmp_path):
    """Every case in the evaluator, and one in each file compiled."""
    cases = [x for x in json.loads(path.read_text()) if '"fill"' not in json.dumps(x)]
    cases = [x for x in cases if all(map(str.isascii, x["inputs"]))]  # text holds only such names
    for case in cases:
        build(case).save(tmp_path / "case.webnn")
        graph = webnn.MLGraph.load(tmp_path / "case.webnn")
        feeds = {name: array(case["inputs"][name]) for name in graph.get_input_names()}
        results = [evaluate(nncomp.load(graph), feeds)]
        if case is cases[-1]:
            results.append(webnn.ML().create_context().compute(graph, feeds))
        for name, expected in case["expected"].items():
            assert graph.output_descriptors[name]["data_type"] == expected["dataType"]
            for result in results:
                if "int" in expected["dataType"]:
                    distance = np.abs(result[name].astype(object) - array(expected).astype(object))
                    assert np.all(distance <= case["tolerance"]["value"])
                else:
                    assert_close(result[name], array(expected), 1e-4)


def compute(make, *arrays):
    context = webnn.ML().create_context()
    builder = context.create_graph_builder()
    names = [f"x{number}" for number in range(len(arrays))]
    made = make(builder, *(builder.input(n, x.shape, x.dtype.name) for n, x in zip(names, arrays)))
    outputs = {f"y{n}": y for n, y in enumerate(made if isinstance(made, list) else [made])}
    return list(context.compute(builder.build(outputs), dict(zip(names, arrays))).values())


def test_channels_last_convolutions_and_pooling():
    torch = pytest.importorskip("torch")
    x, w, u = random_array((2, 4, 9, 8)), random_array((6, 2, 3, 2)), random_array((6, 2, 3, 3))
    f, tensors = torch.nn.functional, list(map(torch.from_numpy, (x, w, u)))
    y = f.conv2d(f.pad(tensors[0], (0, 2, 1, 0)), tensors[1], None, (2, 1), groups=2)
    y = f.conv_transpose2d(y, tensors[2], None, 2, 1, (1, 0), 2)
    y = f.avg_pool2d(y, 3, 2, 1, count_include_pad=False)

    def make(b, x, w, u):
        common = {"groups": 2, "input_layout": "nhwc"}
        y = b.conv2d(x, w, [2, 1], pads=[1, 0, 0, 2], filter_layout="hwio", **common)
        y = b.conv_transpose2d(y, u, [2, 2], pads=[1] * 4, output_padding=[1, 0], **common)
        return b.average_pool2d(y, [3, 3], [2, 2], pads=[1] * 4, layout="nhwc")

    (actual,) = compute(make, x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), u)
    assert_close(actual, y.numpy().transpose(0, 2, 3, 1))


@pytest.mark.parametrize("kind, layout", [("GRU", "rzn"), ("LSTM", "ifgo")])
@pytest.mark.parametrize("steps", [1, 5])
def test_recurrent_layers_with_their_default_activations(kind, layout, steps):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer, x = getattr(torch.nn, kind)(3, 4, bidirectional=True), random_array((steps, 2, 3))
    state = {name: tensor.numpy() for name, tensor in layer.state_dict().items()}
    names = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
    parameters = [np.stack([state[name], state[f"{name}_reverse"]]) for name in names]

    def make(b, x, w, r, *biases):
        options = {"layout": layout, "direction": "both", "return_sequence": True}
        return getattr(b, kind.lower())(x, w, r, steps, 4, *biases, **options)

    sequence = compute(make, x, *parameters)[-1].transpose(0, 2, 1, 3).reshape(steps, 2, 8)
    assert_close(sequence, layer(torch.from_numpy(x))[0].detach().numpy())


def test_indices_are_clamped():
    x, indices = np.arange(4, dtype=np.float32), np.array([-9, -1, 2, 1 << 40])
    assert compute(lambda b, x, i: b.gather(x, i), x, indices)[0].tolist() == [0, 3, 2, 3]


def test_four_bit_quantisation_saturates_by_blocks():
    def make(b, x):
        scale, zero = b.constant([1, 0.5]), b.constant([1, -2], data_type="int4")
        small = b.quantize_linear(x, scale, zero)
        assert small.data_type == "int4"
        return [small, b.dequantize_linear(small, scale, zero)]

    small, back = compute(make, np.array([2.5, 100, -100, 1], np.float32))
    assert (small.tolist(), back.tolist()) == ([3, 7, -8, 0], [2, 6, -3, 1])


def test_a_window_of_nothing_but_padding_gives_zero():
    def make(b, x):
        return [pool(x, [1, 1], pads=[0, 0, 1, 0]) for pool in (b.max_pool2d, b.average_pool2d)]

    for y in compute(make, np.full((1, 1, 1, 1), -3, np.float32)):
        assert y.ravel().tolist() == [0, -3]


def test_elu_keeps_its_digits_near_zero():
    x = -np.logspace(-9, 2, 23, dtype=np.float32)
    np.testing.assert_allclose(compute(lambda b, x: b.elu(x), x)[0], np.expm1(x), 1e-6)


MISTAKES = {
    "the types must be equal": lambda b, f, o: b.add(f(2), f(2, dtype="int32"), **o),
    "do not broadcast": lambda b, f, o: b.mul(f(2), f(3), **o),
    "must be one of float32, float16": lambda b, f, o: b.exp(f(2, dtype="int32"), **o),
    "must be one of uint8": lambda b, f, o: b.where_(f(2), f(2), f(2), **o),
    "it is int4": lambda b, f, o: b.identity(f(2, dtype="int4"), **o),
    "rank must be 2 to 8": lambda b, f, o: b.matmul(f(2), f(2, 2), **o),
    "inner sizes differ": lambda b, f, o: b.gemm(f(2, 3), f(2, 3), **o),
    "c does not broadcast": lambda b, f, o: b.gemm(f(1, 3), f(3, 2), f(4, 2), **o),
    "expected an integer from 0": lambda b, f, o: b.softmax(f(2), -1, **o),
    "axis 2 is out of range": lambda b, f, o: b.arg_max(f(2, 2), 2, **o),
    "names an axis twice": lambda b, f, o: b.reduce_sum(f(2, 2), [1, 1], **o),
    "expected an integer from 1": lambda b, f, o: b.reshape(f(2), [-1], **o),
    "do not fill": lambda b, f, o: b.reshape(f(2), [3], **o),
    "does not broadcast to": lambda b, f, o: b.expand(f(2, 3), [3], **o),
    "not a permutation": lambda b, f, o: b.transpose(f(2, 3), [0, 0], **o),
    "too long": lambda b, f, o: b.slice(f(4), [1], [4], [3], **o),
    "does not split": lambda b, f, o: b.split(f(5), 2, **o),
    "makes 1 to 8192": lambda b, f, o: b.split(f(8193), 8193, **o),
    "joins 1 to 8192": lambda b, f, o: b.concat([f(1)] * 8193, 0, **o),
    "shorter than its axis": lambda b, f, o: b.pad(f(2), [2, 0], "reflection", **o),
    "is above max_value": lambda b, f, o: b.clamp(f(2), 1, 0, **o),
    "expected a finite number": lambda b, f, o: b.elu(f(2), np.nan, **o),
    "expected one of nchw, nhwc": lambda b, f, o: b.max_pool2d(f(1, 1, 2, 2), layout="hw", **o),
    "neither rounded": lambda b, f, o: b.l2_pool2d(f(1, 1, 4, 4), [2, 2], output_sizes=[5, 3], **o),
    "channels differ": lambda b, f, o: b.conv2d(f(1, 2, 4, 4), f(1, 3, 1, 1), **o),
    "expected 4 entries": lambda b, f, o: b.conv2d(f(1, 1, 4, 4), f(1, 1, 1, 1), pads=[1], **o),
    "less than the stride": lambda b, f, o: b.conv_transpose2d(
        f(1, 1, 2, 2), f(1, 1, 1, 1), output_padding=[1, 0], **o
    ),
    "scale must have shape": lambda b, f, o: b.layer_normalization(f(2, 3), f(2), **o),
    "does not divide": lambda b, f, o: b.quantize_linear(f(5), f(2), **o),
    "updates must have shape": lambda b, f, o: b.scatter_nd(
        f(4), f(2, 1, dtype="int32"), f(3), **o
    ),
    "weight must have shape": lambda b, f, o: b.gru_cell(
        f(1, 2), f(4, 2), f(6, 2), f(1, 2), 2, **o
    ),
    "the result: its rank": lambda b, f, o: b.reshape(f(1), [1] * 9, **o),
    "larger than": lambda b, f, o: b.tile(f(1, 1), [1 << 20, 1 << 20], **o),
    "expected an MLOperand": lambda b, f, o: b.add(f(2), 1, **o),
    "different MLGraphBuilder": lambda b, f, o: b.relu(type(b)().input("x", [1], "float32"), **o),
    "unexpected keyword": lambda b, f, o: b.relu(f(1), alpha=1, **o),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_at_its_call_with_its_label(message):
    builder, names = webnn.MLGraphBuilder.new_uncompiled(), iter(range(9))

    def operand(*shape, dtype="float32"):
        return builder.input(f"x{next(names)}", shape, dtype)

    with pytest.raises(nncomp.NncompError, match=rf"^\w+ \[mine\]: .*{message}"):
        MISTAKES[message](builder, operand, {"label": "mine"})
