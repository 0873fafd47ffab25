"""Resize and Interpolate against the real engines, whose rounding onnx.reference lacks."""

import numpy as np
import onnx
import pytest
from support import assert_close, onnx_model, onnxruntime_outputs, random_array

import nncomp
from nncomp.ir import evaluate

SCALES = 1 / 3, 0.1, 0.2, 0.3, 0.4, 0.53, 0.6, 0.7, 0.8, 1, 1.01, 1.05, 1.2, 1.5, 2, 2.3, 3
TRANSFORMATIONS = "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
ROUNDINGS = "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"


def picker(seed):
    random = np.random.default_rng(seed)
    return lambda *choices: choices[random.integers(len(choices))]


def resize(shape, given, opset=19, roi=(), dtype="float", **attributes):
    """`given` has scales or sizes, for the last two axes."""
    given = np.array([1, 1, *given], given.dtype)
    inputs = "given" if opset < 11 else "roi, given" if given.dtype.kind == "f" else "roi, , given"
    sizes = ", ".join(map(str, shape))
    model = onnx_model(f"g ({dtype}[1, 1, {sizes}] x) => (y) {{ y = Resize(x, {inputs}) }}", opset)
    graph = model.graph
    graph.node[0].attribute.extend(onnx.helper.make_attribute(*x) for x in attributes.items())
    graph.initializer.extend(
        map(onnx.numpy_helper.from_array, (given, np.float32(roi)), ("given", "roi"))
    )
    return model


def scales_or_sizes(pick):
    scales, sizes = [pick(*SCALES), pick(*SCALES)], [pick(*range(1, 90)), pick(*range(1, 90))]
    return pick(np.float32(scales), np.int64(sizes))


@pytest.mark.parametrize("seed", range(150))
def test_against_onnxruntime(seed):
    pick = picker(seed)
    shape, given = (pick(10, 30, 60), pick(20, 47, 100)), scales_or_sizes(pick)
    declared, mode = pick(shape, "hw"), pick("nearest", "nearest", "linear", "cubic")
    options = {
        "mode": mode,
        "coordinate_transformation_mode": pick(*TRANSFORMATIONS, "half_pixel_symmetric"),
        "nearest_mode": pick(*ROUNDINGS),
    }
    if mode != "nearest" and declared == shape and pick(False, True):
        options |= {"antialias": 1, "exclude_outside": pick(0, 1)}
    if mode != "cubic" and given.dtype.kind == "f" and pick(False, False, True):
        options = {"mode": mode, "opset": 10}
    model, feeds = resize(declared, given, **options), {"x": random_array((1, 1, *shape))}
    expected = onnxruntime_outputs(model, feeds)["y"]
    assert_close(evaluate(nncomp.load(model), feeds)["y"], expected)


@pytest.mark.parametrize("scales", [(1 / 3, 0.4), (0.53, 1.05)], ids=["formulas", "computed"])
def test_compiled_code_picks_the_same_pixels(scales):
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    model = resize("hw", np.float32(scales), **options)
    module = nncomp.compile(model).load()
    for shape in (60, 60), (100, 20), (900, 180), (7, 3):
        x = random_array((1, 1, *shape))
        np.testing.assert_array_equal(module(x).numpy(), onnxruntime_outputs(model, {"x": x})["y"])


@pytest.mark.parametrize("scale", [*SCALES, 0.29, 0.9, 1.3, 10 / 3, 64 / 13, 147 / 160])
def test_a_formula_for_a_size_is_float32s_wherever_it_is_allowed(scale):
    graph = nncomp.load(resize(("h", 1), np.float32([scale, 1])))
    if graph.binds or scale == 1:
        assert scale not in (1 / 3, 0.7, 1.5, 2)
        return
    (guard,), formula = graph.guards, str(graph.outputs["y"].shape[2])
    h = np.r_[:5000, guard.right - 5000 : guard.right + 1]
    expected = (h.astype(np.float32) * np.float32(scale)).astype(int)
    np.testing.assert_array_equal(eval(formula, {"h": h}), expected)


@pytest.mark.parametrize(
    ("given", "options"),
    [
        (np.int64([9, 9]), {"coordinate_transformation_mode": "align_corners"}),
        (np.float32([2, 3]), {}),
        (np.float32([2, 3]), {"mode": "cubic"}),
        (np.float32([0.7, 0.4]), {"antialias": 1}),
        (np.int64([17, 17]), {}),
        (np.int64([17, 17]), {"mode": "cubic"}),
    ],
    ids=str,
)
def test_a_nan_or_an_infinity_spreads_as_in_onnxruntime(given, options):
    model = resize("hw", given, **{"mode": "linear"} | options)
    x = random_array((1, 1, 17, 17))
    x[0, 0, 1, 1], x[0, 0, 7, 9], x[0, 0, -1, -1], x[0, 0, 12, 4] = np.nan, np.nan, np.inf, np.inf
    expected = onnxruntime_outputs(model, {"x": x})["y"]
    assert_close(nncomp.compile(model).load()(x).numpy(), expected)


def test_bytes_stay_whole_between_the_axes_of_an_antialiased_resize():
    model = resize((9, 9), np.float32([2, 3]), dtype="uint8", mode="cubic", antialias=1)
    feeds = {"x": random_array((1, 1, 9, 9), "bool") * np.uint8(255)}
    actual = evaluate(nncomp.load(model), feeds)["y"].astype(int)
    assert abs(actual - onnxruntime_outputs(model, feeds)["y"]).max() <= 1


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_crop_that_reaches_outside(mode):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    roi = 0, 0, -0.2, 0.9, 1, 1, 0.6, 0.2
    model = resize("hw", np.int64([41, 15]), roi=roi, mode=mode, **options)
    feeds = {"x": random_array((1, 1, 11, 21))}
    assert_close(evaluate(nncomp.load(model), feeds)["y"], onnxruntime_outputs(model, feeds)["y"])


@pytest.mark.parametrize("shape", [(60, 100), (-1, -1)], ids=["pinned", "symbolic"])
def test_against_openvino(shape, tmp_path):
    ov, pick = pytest.importorskip("openvino"), picker(shape[0] + 1)
    image = ov.opset11.parameter([1, 1, *shape], np.float32, name="x")

    def layer(given):
        return ov.opset11.interpolate(
            *(image, given, pick("nearest", "nearest", "nearest", "linear_onnx", "cubic")),
            "scales" if given.dtype.kind == "f" else "sizes",
            coordinate_transformation_mode=pick(*TRANSFORMATIONS, "tf_half_pixel_for_nn"),
            nearest_mode=pick(*ROUNDINGS),
            axes=np.int64([2, 3]),
        )

    layers = [layer(scales_or_sizes(pick)) for _ in range(40)]
    ov.save_model(ov.Model(layers, [image]), path := tmp_path / "model.xml", False)
    x = random_array((1, 1, 60, 100))
    expected = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)
    actual = evaluate(nncomp.load(path), {"x": x})
    for mine, theirs in zip(actual.values(), expected.values(), strict=True):
        assert_close(mine, theirs)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_grid_sample_spreads_a_nan_no_further_than_onnxruntime(mode, padding):
    text = f"""g (float[1, 1, 9, 9] x, float[1, 25, 25, 2] grid) => (y) {{
        y = GridSample <mode = "{mode}", padding_mode = "{padding}", align_corners = 1> (x, grid)
    }}"""
    model, line = onnx_model(text, 20), np.linspace(-1.5, 1.5, 25, dtype=np.float32)
    feeds = {"x": random_array((1, 1, 9, 9)), "grid": np.stack(np.meshgrid(line, line), -1)[None]}
    feeds["x"][0, 0, 0, 0], feeds["x"][0, 0, 5, 4] = np.nan, np.nan
    actual, expected = evaluate(nncomp.load(model), feeds), onnxruntime_outputs(model, feeds)
    clean = ~np.isnan(expected["y"])
    assert np.isnan(actual["y"]).any()
    assert_close(actual["y"][clean], expected["y"][clean])
