"""Quantising with `calibration=`: static scales, error compensation, and the errors they leave."""

import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import targets
from support import (
    RUNNABLE_TARGETS,
    assert_compiles,
    graph_of,
    onnx_model,
    op_names,
    scheduled,
    tensor,
)

import nncomp
from nncomp import workbench
from nncomp.calibration import measuring, probes
from nncomp.ir import Graph, dims, evaluate, ops
from nncomp.ir.ops.byte_images import SumOfBytes
from nncomp.ir.value import named
from nncomp.passes.quantizer import gptq
from nncomp.passes.quantizer.rounding import Format, round_weights
from nncomp.runtime.errors import InputError
from nncomp.schedules.cpu import chained
from nncomp.tools.samples import relative_error


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def conv(x, name, filters, taps=1, stride=1, groups=1):
    shape = (filters, x.shape[1] // groups, taps, taps)
    weights = normal(*shape, seed=len(name)) / np.float32(np.sqrt(np.prod(shape[1:])))
    sides = (taps // 2,) * 2
    with named(name):
        y = ops.Conv(x, ops.Constant(weights), (stride,) * 2, (1, 1), sides, sides, groups)
        return y + normal(filters, 1, 1) / 4


def pool(x, kind):
    return ops.Pool(x, kind, (3, 3), (2, 2), (1, 1), (1, 1), (1, 1))


def network(batch=1):
    """It has each kind of reader of bytes, on images with and without a zero point."""
    x = tensor("x", batch, 3, 23, 21)
    y = pool(ops.Maximum(conv(x, "stem", 20, 3), 0), "max")
    wide = ops.pad(conv(y, "expand", 40), [0, 0], [1, 1])
    wide = ops.clip(conv(wide, "depthwise", 40, 3, groups=40), 0, 1.5)
    wide = wide * ops.Sigmoid(ops.reduce(wide, "mean", [2, 3]))
    short = conv(ops.pad(y, [1, 1], [0, 0]), "shortcut", 24, 3)
    y = conv(wide, "project", 24) + short
    y = pool(ops.Concat((y + conv(y, "again", 24), short), 1), "sum") / 9
    y = ops.Concat(tuple(ops.Maximum(conv(y, name, 8), 0) for name in ("left", "right")), 1)
    return Graph([x], {"y": conv(y, "head", 16)})


def images(count, seed=0, batch=1):
    return ({"x": normal(batch, 3, 23, 21, seed=seed + n)} for n in range(count))


def error_of(function, graph, inputs):
    return relative_error(np.asarray(function.run(inputs)["y"]), evaluate(graph, inputs)["y"])


def test_images_stay_bytes_and_the_result_stays_close():
    graph, runs = network(), []
    chosen = list(dict.fromkeys(["cpu", RUNNABLE_TARGETS[1]]))
    artifact = nncomp.compile(
        graph, chosen, quantize="int8", calibration=images(16), hooks=[runs.append]
    )
    assert 1e-3 < error_of(artifact.load(), graph, *images(1, 99)) < 0.035
    for final in (run.after for run in runs if run.name == "assign_layouts"):
        stores = [x for x in final.values if isinstance(x, ops.Store) and x.type.size > 64]
        assert {x.dtype for x in stores if x is not final.outputs["y"]} == {"uint8"}


@pytest.mark.parametrize("target", ["cpu:x86-64-v4+avx512vnni", "cpu:aarch64+dotprod"])
def test_other_targets_round_as_well(target):
    graph, runs, (inputs,) = network(), [], images(1, 99)

    def stop(run):
        runs.append(run)
        if run.name == "assign_layouts":
            raise StopIteration

    with pytest.raises(StopIteration):
        nncomp.compile(graph, target, quantize="int8", calibration=images(16), hooks=[stop])
    actual, expected = (evaluate(x, inputs)["y"] for x in (runs[-1].after, graph))
    assert 1e-3 < relative_error(actual, expected) < 0.03


def test_keeping_every_layer_gives_the_float_model():
    module = nncomp.compile(
        network(), quantize="int8", calibration=images(1), keep_float="*"
    ).load()
    assert error_of(module, network(), *images(1, 99)) < 1e-5


def one_conv(batch=1, label="x"):
    x = tensor(label, batch, 3, 23, 21)
    return Graph([x], {"y": conv(x, "only", 16, 3)})


def test_each_function_takes_the_samples_that_fit_it():
    graphs = {
        "small": one_conv(dims.symbol("batch")),
        "large": one_conv(2, "z"),
        "unseen": one_conv(1, "w"),
    }
    large = {"z": 100 * normal(6, 3, 23, 21)}  # three batches
    samples = iter([*images(2, batch=3), large])
    module = nncomp.compile(graphs, quantize="int8", calibration=samples).load()
    (small,) = images(1, 9)
    assert 1e-3 < error_of(module["small"], graphs["small"], small) < 0.03
    assert 1e-3 < error_of(module["large"], graphs["large"], {"z": large["z"][4:]}) < 0.03
    assert error_of(module["unseen"], graphs["unseen"], {"w": 1e4 * small["x"]}) < 0.03


def test_an_input_of_the_same_name_lends_no_range_to_other_weights():
    x, shift = tensor("x", 1, 3, 23, 21), tensor("shift", 1)
    other = Graph([x, shift], {"y": conv(x, "another", 16, 3) + shift})
    graphs = {"seen": one_conv(), "other": other}
    module = nncomp.compile(graphs, quantize="int8", calibration=images(1)).load()
    inputs = {"x": 100 * normal(1, 3, 23, 21), "shift": normal(1)}
    assert error_of(module["other"], other, inputs) < 0.03


@pytest.mark.parametrize("sizes", [[0], [1, 1, 1000, 1]])
def test_samples_that_no_one_scale_suits_fix_none(sizes):
    samples = [{"x": size * normal(1, 3, 23, 21)} for size in sizes]
    module = nncomp.compile(one_conv(), quantize="int8", calibration=samples).load()
    assert error_of(module, one_conv(), *images(1)) < 0.03


def test_samples_do_not_pile_up_in_memory():
    held, stages = [], []

    def samples():
        for sample in images(200):
            held.append(tracemalloc.get_traced_memory()[0])
            yield sample
        tracemalloc.stop()

    tracemalloc.start()
    try:
        nncomp.compile(
            one_conv(), quantize="int8", calibration=samples(), progress=lambda *x: stages.append(x)
        )
    finally:
        tracemalloc.stop()
    assert held[-1] - held[9] < 20 * 3 * 23 * 21 * 4
    assert [x[1:] for x in stages if x[0] == "calibrate"] == [(n, 200) for n in range(200)]


GOOD = normal(1, 3, 23, 21)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (iter([]), "calibration has no samples"),
        ("samples.npz", "an iterable of mappings"),
        ([GOOD], "sample 1: inputs are a mapping"),
        ([{"x": GOOD}, {"image": GOOD}], "sample 2: there is no input 'image'"),
        ([{}], "missing input 'x'"),
        ([{"x": GOOD[0]}], "must have rank 4"),
        ([{"x": GOOD[:, :2]}], r"must be float32\[1, 3, 23, 21\]"),
        ([{"x": GOOD[:0]}], r"got shape \(0, 3"),
        ([{"x": GOOD}, {"x": np.where(GOOD > 3, np.nan, GOOD)}], "sample 2: input 'x' has a NaN"),
        ([{"x": GOOD + np.inf}], "a NaN or an infinity"),
        ([{"x": np.abs(GOOD) * 1e37}], "sample 1 gives a NaN or an infinity at"),
    ],
)
def test_bad_samples_are_refused(calibration, message):
    with pytest.raises(InputError, match=message):
        nncomp.compile(one_conv(), quantize="int8", calibration=calibration)


@given(st.sampled_from([3, 5, 16, 38]), st.sampled_from([1, 3]), st.sampled_from([1, 2]), targets)
def test_chains_are_exact_at_their_limit(channels, taps, groups, target):
    """One weight more, and the convolution must take another route."""
    x = tensor("x", 1, channels * groups, 7, 6, dtype="uint8")
    signs = np.where(np.arange(20) % 2, 1, -1).reshape(-1, 1, 1, 1)
    data = np.broadcast_to(16 * signs, (20, channels, taps, taps)).astype(np.int8)
    for extra in (0, 1):
        data[1, 0, 0, 0] += extra
        node = ops.Conv(x, ops.Constant(data.copy()), (1, 1), (1, 1), (0, 0), (0, 0), groups)
        inputs = {"x": np.full(x.shape, 255, np.uint8)}
        inputs["x"][..., 4:] = np.random.default_rng(0).integers(0, 256, (*x.shape[:-1], 2))
        actual = nncomp.compile(graph := graph_of(node), target).load()(**inputs).numpy()
        np.testing.assert_array_equal(actual, *evaluate(graph, inputs).values())
        if channels >= 16:
            assert chained.reaches(node, x, node.weights).max() == 128 + extra
            names = op_names(scheduled(graph, "cpu:x86-64-v3"))
            assert ("ChainedMatMul" in names) == (not extra)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_an_imported_depthwise_convolution_reads_bytes(dtype):
    x = tensor("x", 1, 20, 9, 11, dtype=dtype)
    real = ops.Dequantize(x, ops.constant(0.1, "float32"), ops.constant(7, dtype))
    integers = ops.constant(20 * normal(20, 1, 3, 3), "int8")
    weights = ops.Dequantize(integers, ops.Constant(normal(20, 1, 1, 1)), integers.like(0))
    graph, runs = graph_of(ops.Conv(real, weights, (2, 2), (1, 1), (1, 1), (1, 1), 20)), []
    data = np.random.default_rng(0).integers(0, 256, x.shape).astype(dtype)
    assert_compiles(graph, {"x": data}, hooks=[runs.append])
    assert "ByteDepthwiseConv" in op_names(runs[-1].after)


def test_a_sum_of_bytes_leaves_out_its_padding():
    x = tensor("x", 1, 5, 6, 7, dtype="uint8")
    data = np.random.default_rng(0).integers(0, 256, x.shape, np.uint8)
    sums = SumOfBytes(x, "sum", (3, 3), (2, 2), (1, 1), (1, 1), (1, 1), 100)
    (expected,) = evaluate(graph_of(pool(ops.cast(x, "int32") - 100, "sum")), {"x": data}).values()
    np.testing.assert_array_equal(nncomp.compile(graph_of(sums)).load()(data).numpy(), expected)


def correlated(rows, seed):
    return normal(rows, 12, seed=seed) @ normal(12, 96) / 3 + normal(rows, 96, seed=seed) / 10


def test_compensation_is_that_of_the_paper():
    """Algorithm 1 there, with the inverse's Cholesky factor and one row at a time."""
    matrix, x = normal(96, 8), correlated(500, 0).astype(np.float64)
    nearest, gram = round_weights(matrix, Format(4, 32)), x.T @ x
    order = np.argsort(-np.diag(gram))
    damped = gram[order][:, order] + 0.01 * np.diag(gram).mean() * np.eye(96)
    factor = np.linalg.cholesky(np.linalg.inv(damped)).T
    rest, expected = matrix[order].astype(np.float64), np.empty_like(nearest.integers)
    for at, row in enumerate(order):
        expected[row] = np.rint(rest[at] / nearest.scales[row // 32]).clip(-8, 7)
        lost = rest[at] - expected[row] * nearest.scales[row // 32]
        rest[at:] -= np.outer(factor[at, at:], lost / factor[at, at])
    np.testing.assert_array_equal(gptq.compensated(matrix, nearest, gram, 1e30).integers, expected)


ROWS = dims.symbol("rows")


def mlp(rows=ROWS, label="x"):
    x = tensor(label, rows, 96)
    with named("first"):
        y = x @ ops.Constant(normal(96, 128))
    with named("second"):
        return Graph([x], {"y": y @ ops.Constant(normal(128, 64))})


def test_int4_gains_from_samples_in_every_function(monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_GRAM_BYTES", 1)  # a pass for each matrix
    graphs, unseen = {"step": mlp(7, "z"), "prompt": mlp()}, correlated(7, 99)
    samples = ({"x": correlated(100 + n, n)} for n in range(8))
    fitted = nncomp.compile(graphs, quantize="int4", calibration=samples).load()
    plain = error_of(nncomp.compile(mlp(), quantize="int4").load(), mlp(), {"x": unseen})
    assert error_of(fitted["prompt"], mlp(), {"x": unseen}) < plain / 2
    assert error_of(fitted["step"], graphs["step"], {"z": unseen}) < plain / 2


def test_a_check_of_the_result_does_not_make_each_group_run_the_whole_model(monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_GRAM_BYTES", 1)
    products, make_program = [], probes.make_program

    def counting(graphs, *others):
        products.append(sum(isinstance(x, ops.MatMul) for x in graphs["main"].values))
        return make_program(graphs, *others)

    monkeypatch.setattr(probes, "make_program", counting)
    graph = mlp()
    checked = Graph(graph.inputs, graph.outputs, (), [ops.check(graph.outputs["y"] > 1e9, "huge")])
    nncomp.compile(checked, quantize="int4", calibration=[{"x": correlated(100, 0)}])
    assert products == [0, 1]


def test_a_sample_may_give_a_state_or_leave_it_out():
    x, past = tensor("x", ROWS, 96), tensor("past", dims.symbol("length"), 96)
    present = ops.Concat((past, x), 0)
    graph = Graph([x, past], {"y": present @ ops.Constant(normal(96, 64)), "present": present})
    samples = [{"x": correlated(1, 0)}, {"x": correlated(1, 1), "past": correlated(800, 2)}]
    options = {"state": {"past": "present"}, "quantize": "int4", "calibration": samples}
    actual = nncomp.compile(graph, **options).load().session()(unseen := correlated(9, 99))
    assert relative_error(actual.numpy(), unseen @ normal(96, 64)) < 0.035


def branches():
    """The larger a branch, the more its error counts."""
    x, terms = tensor("x", 50, 96), []
    for seed, (name, size) in enumerate({"middling": 1, "loud": 10, "quiet": 0.1}.items()):
        with named(name):
            terms.append(x @ ops.Constant(size * normal(96, 64, seed=seed)))
    return Graph([x], {"y": terms[0] + terms[1] + terms[2]})


def test_a_layers_error_is_that_of_quantising_it_alone():
    graph, inputs = branches(), {"x": normal(50, 96)}
    found = workbench.quantization_errors(graph, iter([inputs]), "int4")
    assert list(found.layers) == ["loud", "middling", "quiet"]
    for kept, error in [([], found.outputs["y"]), (["loud", "quiet"], found.layers["middling"])]:
        module = nncomp.compile(graph, quantize="int4", keep_float=kept).load()
        assert error == pytest.approx(error_of(module, graph, inputs), rel=1e-3)


def test_the_error_of_a_loops_body_counts():
    model = onnx_model("""g (float[3, 2, 96] x) => (float[3, 2, 64] y) {
        y = Scan <num_scan_inputs = 1, body = b (float[2, 96] a) => (float[2, 64] c) {
            c = MatMul(a, w) }> (x) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(96, 64), "w"))
    inputs = {"x": normal(3, 2, 96)}
    expected = error_of(nncomp.compile(model, quantize="int4").load(), nncomp.load(model), inputs)
    assert expected > 0.01
    found = workbench.quantization_errors(model, inputs, "int4")
    assert found.outputs["y"] == pytest.approx(expected, rel=1e-3)


def test_signals_of_any_length():
    x = y = tensor("x", dims.symbol("batch"), 16, dims.symbol("length", 1))
    for groups in (1, 16, 4, 1):
        weights = ops.Constant(normal(16, 16 // groups, 5) / 4)
        y = ops.Tanh(ops.Conv(y, weights, (1,), (2,), (4,), (4,), groups) / 3)
    samples = ({"x": normal(n, 16, 100 * n)} for n in (1, 2, 3))
    module = nncomp.compile(
        graph := Graph([x], {"y": y}), quantize="int8", calibration=samples
    ).load()
    assert 1e-3 < error_of(module, graph, {"x": normal(2, 16, 37)}) < 0.05


def test_static_layers_are_listed_too():
    found = workbench.quantization_errors(network(), images(2, 99), calibration=images(8))
    assert len(found.layers) == 9
    assert {"stem", "depthwise", "head"} < set(found.layers)
    assert 1e-4 < min(found.layers.values()) < max(found.layers.values()) < found.outputs["y"]


def test_max_error_keeps_no_more_than_it_must():
    graph, inputs = branches(), {"x": normal(50, 96)}
    artifact = nncomp.compile(graph, quantize="int4", calibration=[inputs], max_error=0.02)
    assert artifact.notes == ("Kept in float: 'loud'.",)
    assert 1e-3 < error_of(artifact.load(), graph, inputs) <= 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 0.1}, "max_error needs quantize, and calibration"),
        ({"max_error": float("nan"), "calibration": []}, "a relative error above 0"),
        ({"max_error": 1e-4, "calibration": {"x": normal(4, 96)}}, "cannot be met"),
    ],
)
def test_an_impossible_max_error_is_refused(options, message):
    unnamed = graph_of(tensor("x", 4, 96) @ ops.Constant(normal(96, 64)))
    with pytest.raises(InputError, match=message):
        nncomp.compile(unnamed, quantize="int4", **options)


def test_the_command_line_takes_a_folder(command, tmp_path):
    model = onnx_model("g (float[n, 96] x) => (float[n, 64] y) { [dense] y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(96, 64), "w"))
    onnx.save(model, "model.onnx")
    (tmp_path / "data").mkdir()
    flags = "model.onnx", "--quantize", "int4", "--calibration", "data"
    assert "data has no .npz files" in command("compile", *flags)[0]
    for number in range(3):
        np.savez(f"data/{number}.npz", x=correlated(100, number))
    assert command("compile", *flags)[0] == 0
    status, output = command("verify", *flags, "--max-error", "1e-3")
    assert status == 0
    assert "Samples: 3" in output
    assert "Within 0.001 with --keep-float=dense" in output
    assert "'y' is not within 0.001" in command("verify", *flags, "--tolerance", "1e-3")[0]
    np.savez("data/stray.npz", z=correlated(1, 0))
    assert "stray.npz: there is no input 'z'" in command("compile", *flags)[0]
