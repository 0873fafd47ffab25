"""OpenVINO IR: files written here by hand, and layers against OpenVINO itself."""

import numpy as np
import pytest
from sample_models import OLD, OLD_WEIGHTS
from support import assert_close, random_array

import nncomp
from nncomp.ir import evaluate
from nncomp.passes import default_pipeline

# Version 10, with its layers out of order, no tensor names, and a constant's output at port 1.


@pytest.fixture
def old_file(tmp_path):
    (tmp_path / "model.bin").write_bytes(OLD_WEIGHTS)
    (tmp_path / "model.xml").write_text(OLD)
    return tmp_path / "model.xml"


def test_version_10_with_compressed_weights_and_a_bounded_size(old_file, command):
    assert command("compile", "model.xml")[0] == 0
    module = nncomp.load_module("model.nnc")
    assert module.run({"x": [[1, 1], [2, 2]]})["sum"].numpy().tolist() == [[1.5, 3], [2.5, 4]]
    with pytest.raises(nncomp.NncompError, match="must be at most 8"):
        module(np.zeros((9, 2), np.float32))
    graph = nncomp.load(old_file, shapes={"x": (3, 2)}, outputs=["sum", "wide"])
    assert [y.shape for y in graph.outputs.values()] == [(3, 2), (1, 2)]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('version="10"', 'version="7"', "version 10 or 11"),
        ("</net>", "", "not well-formed XML"),
        ('"Add" version="opset1"', '"Add" version="opset9"', r"not supported: layer 'sum' \(Add-9"),
        ('offset="1"', 'offset="2"', "'bias'.*truncated"),
        ('offset="1"', 'offset="-1"', "do not fit"),
        ('"f16"', '"nf4"', "element_type 'nf4' is not supported"),
        ('from-layer="7" from-port="0"', 'from-layer="4" from-port="2"', "depends on itself"),
        ('from-layer="7"', 'from-layer="70"', "malformed"),
        ("<dim>2</dim>", "<dim>3</dim>", r"the file gives it the shape \[-1, 3\]"),
        ("1..8,2", "...", "rank is not declared"),
    ],
)
def test_faults_are_named(old_file, old, new, message):
    old_file.write_text(OLD.replace(old, new))
    with pytest.raises(nncomp.NncompError, match=f"model.xml: .*{message}"):
        nncomp.load(old_file)


def test_shapes_give_a_rank_that_is_not_declared(old_file):
    old_file.write_text(OLD.replace("1..8,2", "..."))
    assert nncomp.load(old_file, shapes={"x": (3, 2)}).outputs["sum"].shape == (3, 2)


def test_bodies_that_nest_too_deeply_are_refused(old_file):
    nested = "<body><layers><layer>" * 65 + "</layer></layers></body>" * 65
    old_file.write_text(OLD.replace("</layer>", nested + "</layer>", 1))
    with pytest.raises(nncomp.NncompError, match="nest more than 64 deep"):
        nncomp.load(old_file)


def test_missing_weights_are_named(old_file):
    old_file.with_suffix(".bin").unlink()
    with pytest.raises(nncomp.NncompError, match=r"cannot read .*model\.bin"):
        nncomp.load(old_file)


def w(*shape):
    return random_array(shape, seed=3)


def i(*numbers):
    return np.array(numbers, np.int64)


def whole(o, x):
    return o.convert(o.multiply(x, np.float32(9)), "i32")


def sized(o, x, *axes):
    return o.gather(o.shape_of(x), i(*axes), 0)


ONES, TWOS, ZEROS = [1, 1], [2, 2], [0, 0]


def sequence(o, make, x, direction, gates, biases, **options):
    """Two sequences of unequal lengths, with five hidden units."""
    sides = 1 + (direction == "bidirectional")
    states = [w(2, sides, 5) * n for n in range(1, 2 + (gates == 4))]
    weights = (w(sides, gates * 5, 6) / 2, w(sides, gates * 5, 5) / 2, w(sides, biases * 5))
    rows = o.reshape(o.gather(x, i(0), 1), i(2, 7, 6), False)
    return make(rows, *states, i(7, 4), *weights, 5, direction, **options).outputs()


def cell(o, x, step):
    """A body that takes a slice, a state and a weight, and gives their next state and its sine."""
    piece, state = (o.parameter([-1, 4, 7, abs(step)], np.float32) for _ in range(2))
    weight, counter = o.parameter([7, 1], np.float32), o.parameter([1], np.int32)
    following = o.add(o.multiply(state, weight), piece)
    return [piece, state, weight, counter], following, o.slice(x, i(0), i(abs(step)), i(1), i(3))


def iterator(o, x, start, step, end):
    from openvino import Model, op

    (piece, state, weight, _), following, first = cell(o, x, step)
    kept, shown = o.result(following), o.result(o.sin(following))
    layer = op.tensor_iterator()
    layer.set_body(Model([kept, shown], [piece, state, weight]))
    layer.set_sliced_input(piece, x.output(0), start, step, abs(step), end, 3)
    layer.set_merged_input(state, first.output(0), kept.output(0))
    layer.set_invariant_input(weight, o.constant(w(7, 1)).output(0))
    return [
        layer.get_concatenated_slices(shown.output(0), start, step, abs(step), end, 3),
        *(layer.get_iter_value(y.output(0), -1) for y in (shown, kept)),
    ]


def loop(o, x, count, stop):
    from openvino import Model

    (piece, state, weight, counter), following, first = cell(o, x, 1)
    kept = o.result(o.add(following, o.convert(counter, "f32")))
    going = o.result(o.less(counter, np.int32(stop)))
    layer = o.loop(o.constant(np.int32(count)).output(0), o.constant(np.array(True)).output(0))
    layer.set_function(Model([going, kept], [counter, piece, state, weight]))
    layer.set_special_body_ports([0, 0])
    layer.set_invariant_input(piece, o.relu(first).output(0))
    layer.set_merged_input(state, first.output(0), kept.output(0))
    layer.set_invariant_input(weight, o.constant(w(7, 1)).output(0))
    rows = layer.get_concatenated_slices(kept.output(0), 0, 1, 1, -1, 3)
    return [layer.get_iter_value(kept.output(0), -1), rows]


def branch(o, x, condition):
    from openvino import Model

    a, b, c = (o.parameter([-1, 4, 7, 6], np.float32) for _ in range(3))
    yes, no = [o.result(o.subtract(a, b)), o.result(o.sin(b))], [o.result(o.relu(c)), o.result(c)]
    layer = o.if_op(condition.output(0))
    layer.set_then_body(Model(yes, [a, b]))
    layer.set_else_body(Model(no[::-1], [c]))
    layer.set_input(o.cos(x).output(0), a, None)
    layer.set_input(x.output(0), b, c)
    return list(map(layer.set_output, yes, no))


def reverse(o, x, axes, mode):
    from openvino.utils.node_factory import NodeFactory

    return NodeFactory("opset1").create("Reverse", [x, o.constant(axes)], {"mode": mode})


REGIONS = np.float32([[0.5, 1, 4, 5.5], [2, 2, 2.25, 9]])

# Each is a function of the opset and an image of shape [2, 4, 7, 6].
LAYERS = {
    "activations": lambda o, x: [
        getattr(o, name)(x)
        for name in ["relu", "hswish", "hsigmoid", "mish", "swish", "softplus", "softsign", "erf"]
    ],
    "parameters": lambda o, x: [
        *(o.elu(x, 0.5), o.clamp(x, -0.5, 1), o.gelu(x, "tanh"), o.gelu(x, "erf")),
        *(o.prelu(x, w(4)), o.selu(x, w(1), w(1)), o.hard_sigmoid(x, w(), w())),
    ],
    "integers": lambda o, x: [
        f(whole(o, x), np.int32(n)) for f in (o.divide, o.mod, o.floor_mod) for n in (3, -4)
    ],
    "integers near their limits": lambda o, x: [
        o.divide(o.select(o.less(x, np.float32(0)), *np.int32([-7, 7]) << 28), np.int32(3 << 29)),
        o.avg_pool(o.convert(whole(o, o.add(x, np.float32(9))), "i8"), ONES, ONES, ONES, [3, 3], 1),
    ],
    "rounding": lambda o, x: [
        o.round(o.divide(o.convert(whole(o, x), "f32"), np.float32(2)), mode)
        for mode in ("half_to_even", "half_away_from_zero")
    ],
    "logic": lambda o, x: [
        o.select(
            o.logical_xor(o.less(x, w(6)), o.not_equal(x, x)), x, o.squared_difference(x, w(6))
        ),
        o.reduce_logical_or(o.greater_equal(x, w(6)), i(1)),
    ],
    "fake quantize": lambda o, x: o.fake_quantize(x, *np.float32([-1, 1.5, -3, 4]), 16),
    "reductions": lambda o, x: [
        f(x, i(1, -1), keep)
        for f in (o.reduce_mean, o.reduce_l2, o.reduce_prod)
        for keep in (False, True)
    ],
    "ordering": lambda o, x: [
        o.cum_sum(x, np.int64(2), True, True),
        *o.topk(x, 2, 1, "min", "value").outputs(),
    ],
    "convolutions": lambda o, x: [
        o.convolution(x, w(3, 4, 3, 2), TWOS, [1, 0], [0, 2], [1, 2]),
        *(
            o.convolution(x, w(3, 4, 3, 3), TWOS, ZEROS, ZEROS, ONES, pad)
            for pad in ("same_upper", "same_lower", "valid")
        ),
        o.group_convolution(x, w(2, 3, 2, 3, 3), ONES, ONES, ONES, ONES),
    ],
    "transposed convolutions": lambda o, x: [
        o.convolution_backprop_data(x, w(4, 3, 3, 3), TWOS, None, ONES, ZEROS, output_padding=ONES),
        o.group_convolution_backprop_data(x, w(2, 2, 3, 2, 2), TWOS, None, ZEROS, ONES),
    ],
    "pooling": lambda o, x: [
        y
        for mode in ("floor", "ceil", "ceil_torch")
        for y in (
            o.max_pool(x, TWOS, ONES, ONES, ONES, [3, 3], mode).output(0),
            *(o.avg_pool(x, TWOS, ONES, ONES, [3, 3], without, mode) for without in (True, False)),
        )
    ],
    "resizing": lambda o, x: [
        o.interpolate(x, given, mode, kind, axes=i(2, 3))
        for mode in ("nearest", "linear", "linear_onnx", "cubic")
        for given, kind in ((i(10, 4), "sizes"), (np.float32([2, 1.5]), "scales"))
    ],
    "normalisations": lambda o, x: [
        *(o.mvn(x, i(-1), True, 0.1, "inside_sqrt"), o.mvn(x, i(1, 2), True, 0.1, "outside_sqrt")),
        *(o.softmax(x, -3), o.log_softmax(x, 2), o.normalize_l2(x, i(1), 0.5, "add")),
        o.batch_norm_inference(x, w(4), w(4), w(4), abs(w(4)), 0.1),
        o.group_normalization(x, w(4), w(4), 2, 0.1),
    ],
    "products": lambda o, x: [
        o.matmul(x, w(3, 7), True, True),
        o.matmul(x, w(6), False, True),
        o.einsum([x, w(6, 4)], "abcd,db->ac"),
    ],
    "attention": lambda o, x: [
        o.scaled_dot_product_attention(x, x, x, *rest, causal=not rest)
        for rest in ((), (w(7, 7), w()), (np.tri(7, dtype=bool),))
    ],
    "recurrent": lambda o, x: [
        y
        for direction in ("forward", "reverse", "bidirectional")
        for y in (
            *sequence(o, o.lstm_sequence, x, direction, 4, 4),
            *sequence(o, o.gru_sequence, x, direction, 3, 3),
            *sequence(o, o.gru_sequence, x, direction, 3, 4, linear_before_reset=True),
            *sequence(o, o.rnn_sequence, x, direction, 1, 1, activations=["relu"], clip=0.5),
        )
    ],
    "computed shapes": lambda o, x: [
        o.reshape(x, o.concat([i(0), sized(o, x, 3), i(-1)], 0), True),
        o.broadcast(
            o.range(np.int64(1), o.squeeze(sized(o, x, 3)), np.int64(2), "f32"),
            o.concat([sized(o, x, 0), i(1)], 0),
            broadcast_spec="bidirectional",
        ),
        o.broadcast(w(4), o.scatter_update(o.shape_of(x), i(3), i(2), 0), i(1), "explicit"),
    ],
    "views": lambda o, x: [
        *(o.squeeze(o.unsqueeze(x, i(0, -1)), i(0)), o.transpose(x, i()), o.tile(x, i(2, 1))),
        *o.variadic_split(x, -2, i(1, -1, 2)).outputs(),
        *o.split(x, 1, 2).outputs(),
        o.depth_to_space(x, "blocks_first", 2),
        o.depth_to_space(x, "depth_first", 2),
    ],
    "slices": lambda o, x: [
        o.slice(x, i(-1, 1), i(-99, 99), i(-2, 2), i(2, 3)),
        o.strided_slice(
            x,
            i(0, 0, -2, 4),
            i(0, 0, 0, 0),
            i(1, 1, 1, -2),
            [0] * 4,
            [0, 0, 0, 1],
            [1, 0, 0, 0],
            [0, 0, 1, 0],
            [0, 1, 0, 0],
        ),
        *(
            o.pad(x, i(0, 1, 2, 0), i(0, 0, 1, -1), mode)
            for mode in ("constant", "edge", "reflect")
        ),
    ],
    "gathers": lambda o, x: [
        o.gather(x, i(-1, 9, 2, -8), 2),
        o.gather(x, i(1, -1, 0, 7, 2, 3).reshape(2, 3), 3, 1),
        o.gather_nd(x, i(1, 2, 3, 0).reshape(2, 2), 1),
    ],
    "scatters": lambda o, x: [
        o.scatter_update(x, i(3, 0), w(2, 2, 7, 6), 1),
        o.scatter_nd_update(x, i(1, 2).reshape(1, 2), w(1, 7, 6)),
        o.scatter_elements_update(x, np.ones((1, 1, 2, 6), np.int64), w(1, 1, 2, 6), 2, "sum"),
    ],
    "slices that stretch": lambda o, x: [
        o.multiply(
            x, first := o.slice(x, half := o.divide(sized(o, x, 0), i(2)), o.add(half, i(1)), i(1))
        ),
        o.scaled_dot_product_attention(x, x, x, o.matmul(first, first, False, True)),
        o.add(x, o.slice(x, o.mod(o.subtract(i(1), sized(o, x, 0)), i(2)), i(99), i(99))),
    ],
    "bits": lambda o, x: [
        f(o.floor(o.absolute(whole(o, x))), np.int32(2))
        for f in (o.bitwise_left_shift, o.bitwise_right_shift)
    ],
    "patterns": lambda o, x: [
        o.eye(i(3), sized(o, x, 3), i(-1), "f32", sized(o, x, 0, 1)),
        o.one_hot(whole(o, x), 5, *np.float32([2, -1]), 1),
        o.is_finite(o.log(o.floor(x))),
    ],
    "reordering": lambda o, x: [
        *(o.roll(x, i(-9, 2, 1), i(2, -1, 0)), o.roll(x, np.int64(1), i(1))),
        o.shuffle_channels(x, -1, 2),
        *(reverse(o, x, i(1, 3), "index"), reverse(o, x, i(0, 1, 1, 0) > 0, "mask")),
        o.reverse_sequence(x, i(1, 6, 3, 4), 1, -1),
        batch := o.space_to_batch(x, i(1, 1, 3, 2), i(0, 0, 2, 0), i(0, 0, 0, 2)),
        o.batch_to_space(batch, i(1, 1, 3, 2), i(0, 0, 1, 2), i(0, 0, 0, 1)),
    ],
    "searches": lambda o, x: [
        *(o.bucketize(o.floor(x), np.float32([-1, 0, 0, 1]), "i32", end) for end in (False, True)),
        *(o.search_sorted(np.float32([-1, 0, 0, 1]), o.floor(x), end) for end in (False, True)),
        *(y for order in (False, True) for y in o.unique(whole(o, x), None, order).outputs()),
        o.non_zero(o.relu(x), "i32"),
    ],
    "suppression": lambda o, x: [
        y
        for options in (("corner", True), ("center", False, "i32"))
        for y in o.non_max_suppression(
            *(abs(w(2, 42, 4)), o.reshape(x, i(2, 4, 42), False), i(5)),
            *map(np.float32, (0.2, 0.5, 0)),
            *options,
        ).outputs()
    ],
    "transposed to a shape": lambda o, x: [
        o.convolution_backprop_data(x, w(4, 3, 3, 3), TWOS, i(*sizes), ONES, ZEROS, ONES, pad)
        for pad in ("explicit", "valid", "same_upper", "same_lower")
        for sizes in ((14, 10), (12, 15))
    ],
    "other windows": lambda o, x: [
        o.adaptive_avg_pool(x, np.int32([3, 8])),
        o.adaptive_max_pool(x, np.int32([4, 5]), "i32").output(0),
        o.lrn(x, i(1), 0.3, 0.7, 2.0, 3),
        o.col2im(o.reshape(x, i(0, 28, 6), True), i(3, 5), i(2, 2), [1, 2], ONES, [0, 1], ZEROS),
    ],
    "sampling": lambda o, x: [
        *(
            o.interpolate(x, given, mode, kind, axes=i(2, 3))
            for mode in ("bilinear_pillow", "bicubic_pillow")
            for given, kind in ((i(10, 4), "sizes"), (np.float32([0.5, 1.3]), "scales"))
        ),
        o.grid_sample(x, w(2, 3, 5, 2), {}),
        o.grid_sample(x, w(2, 3, 5, 2), {"mode": "bicubic", "padding_mode": "reflection"}),
        o.grid_sample(x, w(2, 3, 5, 2), {"align_corners": True, "padding_mode": "border"}),
        *(
            o.roi_align(x, REGIONS, i(1, 0), 2, 3, samples, 0.8, "avg", mode)
            for samples, mode in enumerate(("asymmetric", "half_pixel", "half_pixel_for_nn"))
        ),
    ],
    "fourier": lambda o, x: [
        terms := o.rdft(x, i(-1, 2)),
        *(o.irdft(terms, i(3, -2), i(6, 7)), o.irdft(terms, i(1))),
        *(o.dft(terms, i(-1, 1), i(-1, 6)), o.idft(terms, i(2), i(3))),
        o.stft(o.reshape(x, i(0, -1), True), w(5), np.int64(8), np.int64(3), True),
        o.stft(o.reshape(x, i(-1), True), w(6), np.int64(6), np.int64(7), False),
    ],
    "iterators": lambda o, x: [
        y for way in ((0, 1, -1), (-1, -2, 0), (0, 3, -1)) for y in iterator(o, x, *way)
    ],
    "loops": lambda o, x: [y for limits in ((3, 9), (9, 3), (-1, 2)) for y in loop(o, x, *limits)],
    "branches": lambda o, x: [
        y
        for extreme in (o.reduce_min(x, i(0, 1, 2, 3)), o.reduce_max(x, i(0, 1, 2, 3)), w())
        for y in branch(o, x, o.less(extreme, np.float32(0)))
    ],
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_agree_with_openvino(name, tmp_path):
    ov = pytest.importorskip("openvino")
    from openvino import opset15

    image = opset15.parameter(
        [2 if name in ("gathers", "scatters") else -1, 4, 7, 6], np.float32, name="x"
    )
    made, path = LAYERS[name](opset15, image), tmp_path / "model.xml"
    results = [opset15.result(y) for y in (made if isinstance(made, list) else [made])]
    ov.save_model(ov.Model(results, [image]), path, compress_to_fp16=False)
    x = random_array((2, 4, 7, 6))
    expected = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)
    actual = evaluate(nncomp.load(path), {"x": x})
    for mine, theirs in zip(actual.values(), expected.values(), strict=True):
        assert_close(mine, theirs)


def test_an_iterator_over_part_of_an_axis_is_refused(tmp_path):
    ov = pytest.importorskip("openvino")
    x = ov.opset15.parameter([2, 4, 7, 6], np.float32)
    ov.save_model(ov.Model(iterator(ov.opset15, x, 1, 2, 4)[1:], [x]), tmp_path / "model.xml")
    with pytest.raises(nncomp.NncompError, match="must cover their axis"):
        nncomp.load(tmp_path / "model.xml")


@pytest.mark.parametrize("kind", ["u4", "i4", "u8", "i8"])
def test_compressed_weights_stay_small(kind, tmp_path):
    """As NNCF writes them: in groups, and with zero points only if they have no sign."""
    ov = pytest.importorskip("openvino")
    from openvino import opset15 as o

    def stored(*shape):
        numbers = np.random.default_rng(0).integers(0, 16, shape) - 8 * (kind[0] == "i")
        constant = ov.op.Constant(getattr(ov.Type, kind), ov.Shape(shape), numbers.ravel().tolist())
        return o.convert(constant, "f16")

    x, path = o.parameter([-1, 256], np.float32, name="x"), tmp_path / "model.xml"
    numbers = stored(257, 4, 64)
    numbers = o.subtract(numbers, stored(257, 4, 1)) if kind[0] == "u" else numbers
    scaled = o.multiply(numbers, w(257, 4, 1).astype(np.float16))
    y = o.matmul(x, o.convert(o.reshape(scaled, i(257, 256), False), "f32"), False, True)
    ov.save_model(ov.Model([o.result(y)], [x]), path)
    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    expected = ov.Core().compile_model(path, "CPU", exact)(w(3, 256))[0]
    graph = default_pipeline().run(nncomp.load(path), "cpu")
    assert sum(x.data.nbytes for x in graph.values if x.op == "Constant") < 257 * 256
    assert_close(*evaluate(graph, {"x": w(3, 256)}).values(), expected, 1e-3)


def test_4_bits_must_be_converted(old_file):
    direct = OLD.replace('from-layer="2" from-port="1"', 'from-layer="1" from-port="1"')
    old_file.write_text(direct.replace('"f16"', '"u4"').replace('size="4"', 'size="1"'))
    with pytest.raises(nncomp.NncompError, match=r"'bias'.* has 4 bits"):
        nncomp.load(old_file)
