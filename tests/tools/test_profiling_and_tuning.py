"""What the profiler counts and what the tuner keeps. How fast things are is for benchmarks/."""

import json
import weakref

import numpy as np
import pytest
from support import assert_compiles, graph_of, onnx_model, random_inputs, tensor, weights

import nncomp
from nncomp.ir import ops, symbol
from nncomp.tools.tuning import Tuner


def test_a_profile_counts_at_the_sizes_given(tmp_path):
    product = ops.MatMul(tensor("x", symbol("n"), 64), weights(64, 32), name='"dense"')
    graph = graph_of(ops.Softmax(ops.Tanh(product), 1))
    nncomp.compile(graph).save(tmp_path / "model.nnc")
    result = nncomp.profile(tmp_path / "model.nnc", random_inputs(graph, n=50), seconds=0)
    first, second = result.steps
    assert (first.name, first.ops, second.ops) == (
        '"dense"',
        ("TiledMatMul", "Tanh"),
        ("RowSoftmax",),
    )
    assert first.flops == 2 * 50 * 64 * 32
    assert second.bytes == 2 * 50 * 32 * 4
    result.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["ts"] for event in events] == [0, events[0]["dur"]]


def test_a_profile_holds_outputs_as_a_decoding_loop_does(monkeypatch):
    graph = graph_of(ops.Tanh(tensor("x", 100_000)))
    module = nncomp.compile(graph).load()
    function, earlier, held = type(module.standalone()), [], []

    def run(self, inputs, run=function.run):
        if not inputs:  # the loop that measures the peak
            return run(self, inputs)
        held.extend(output() is not None for output in earlier[-1:])
        outputs = run(self, inputs)
        earlier.append(weakref.ref(np.asarray(outputs["y0"]).base))
        return outputs

    monkeypatch.setattr(function, "run", run)
    result = nncomp.profile(module, random_inputs(graph), seconds=0)
    assert held == [True] * 2 * result.runs
    assert result.call_seconds > 0


@pytest.fixture
def graph():
    x = tensor("x", 1, 16, 12, 12)
    return graph_of(ops.Conv(x, weights(32, 16, 3, 3), (1, 1), (1, 1), (1, 1), (1, 1)))


def test_a_profile_gives_no_partial_count_for_a_size_that_depends_on_data():
    model = onnx_model("""g (float[9, 8] x, bool[9] keep, float[8, 4] w) => (float[?, 4] y) {
        kept = Compress<axis = 0>(x, keep)
        y = MatMul(kept, w)
    }""")
    inputs = random_inputs(nncomp.load(model))
    *_, product = nncomp.profile(nncomp.compile(model).load(), inputs, seconds=0).steps
    assert "PackingMatMul" in product.ops
    assert (product.flops, product.bytes) == (0, 0)


def test_tuning_is_right_and_happens_once(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stages = []
    assert_compiles(graph, tune=True, progress=lambda stage, *_: stages.append(stage))
    assert "tune" in stages
    monkeypatch.setattr(Tuner, "_time", None)
    assert_compiles(graph, tune=tmp_path / "nncomp" / "tuning.json")


def test_the_fastest_candidate_is_kept_and_used(graph, tmp_path, monkeypatch):
    def times(self, node, batch):
        return 2.0 - nncomp.array([(c.winograd, c.vectors) == (2, 1) for c in batch]).numpy()

    monkeypatch.setattr(Tuner, "_time", times)
    module = assert_compiles(graph, tune=tmp_path / "cache.json")
    (entries,) = json.loads((tmp_path / "cache.json").read_text())["cpus"].values()
    (entry,) = entries.values()
    assert entry.pop("paired", 0) == 0  # only a CPU that can pair has this choice
    assert entry == {"vectors": 1, "winograd": 2}
    assert ["WinogradInput"] in [step["ops"] for step in module._variant["steps"]]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"version": 2, "cpus": {}}',
        '{"version": 1, "cpus": {"c": {"k": {"vectors": 99}}}}',
    ],
)
def test_a_damaged_cache_is_named_and_left_alone(graph, tmp_path, text):
    (path := tmp_path / "cache.json").write_text(text)
    with pytest.raises(nncomp.NncompError, match=r"cache\.json is not a usable"):
        nncomp.compile(graph, tune=path)
    assert path.read_text() == text
