"""States on the card, and calls that do not wait."""

import pickle

import numpy as np
import onnx
import pytest
from streaming import CACHE, causal_convolution, counter
from support import (
    assert_close,
    graph_of,
    onnx_model,
    onnxruntime_outputs,
    random_array,
    tensor,
    weights,
)

import nncomp
from nncomp import runtime
from nncomp.ir import Graph, evaluate, ops, symbol
from nncomp.runtime.gpu import sizes


def recorded(fake):
    return fake.calls.count("cuGraphInstantiateWithFlags")


def chunk(length, seed=0):
    return random_array((2, 2, length, 4), seed=seed)


def test_a_cache_grows_and_is_copied(any_gpu, monkeypatch):
    monkeypatch.setattr(sizes, "_FIRST_RANGE", 4)
    module = nncomp.compile(onnx_model(CACHE), "cuda", state={"past": "present"}).load()
    session, chunks = module.session(), [chunk(n, seed) for seed, n in enumerate((3, 1, 1, 0, 9))]
    assert session.state["past"].numpy().size == 0
    for count, x in enumerate(chunks, 1):
        assert_close(session(x), (whole := np.concatenate(chunks[:count], 2)).max(2))
    others = session.copy(), pickle.loads(pickle.dumps(session))
    with pytest.raises(nncomp.NncompError, match="axis 0 of state 'past' must be"):
        session(random_array((3, 2, 1, 4)))
    np.testing.assert_array_equal(session.state["past"].numpy(), whole)
    for other in others:
        assert_close(other(chunk(1) - 9), whole.max(2))
    session.reset()
    assert_close(session(chunk(1) - 9), chunk(1)[:, :, 0] - 9)


def test_a_state_may_come_before_the_inputs(any_gpu):
    past, x = tensor("past", symbol("p")), tensor("x", symbol("n"))
    graph = Graph([past, x], {"y": -(joined := ops.Concat((past, x), 0)), "next": joined})
    session = nncomp.compile(graph, "cuda", state={"past": "next"}).load().session()
    session(np.ones(3, "f4"))
    assert session(np.zeros(1, "f4")).tolist() == [-1, -1, -1, 0]


def test_a_state_with_two_buffers_starts_as_zeros(any_gpu):
    model, state, signal, axis, zeros = causal_convolution()
    session = nncomp.compile(model, "cuda", state=state).load().session()
    parts = [session(x).numpy() for x in np.split(signal, [1, 8, 9], axis)]
    expected = onnxruntime_outputs(model, {"x": signal, **zeros})["y"]
    assert_close(np.concatenate(parts, axis), expected)


@pytest.mark.parametrize("kind", ["replace", "sum"])
def test_rows_are_written_in_place_and_put_back_if_a_check_fails(any_gpu, kind, pytestconfig):
    if kind == "sum" and pytestconfig.getoption("emulate"):
        pytest.skip("the emulator lets no launch read what it writes, even within one thread")
    cache, rows, at = (
        tensor("cache", 6, 4),
        tensor("rows", 4, dtype="int64"),
        tensor("at", dtype="int64"),
    )
    updated = ops.ScatterRows(cache, rows, x := tensor("x", 4, 4), kind)
    graph = Graph([cache, rows, x, at], {"y": ops.Gather(updated, at, 0), "next": updated})
    module = nncomp.compile(graph, "cuda", state={"cache": "next"}).load()
    assert not module._variant["state_uses"][0]["swaps"]
    session = module.session({"cache": (first := random_array((6, 4)))})
    feeds = {"rows": np.array([4, 9, 1, 4]), "x": random_array((4, 4), seed=1), "at": np.array(4)}
    with pytest.raises(nncomp.NncompError, match="6"):
        session.run(feeds | {"at": np.array(6)})
    np.testing.assert_array_equal(session.state["cache"].numpy(), first)
    expected = evaluate(graph, feeds | {"cache": first})
    assert_close(session.run(feeds)["y"], expected["y"])
    assert_close(session.state["cache"], expected["next"])


def language_model():
    """One layer, with two query heads that share their keys."""
    token, length = tensor("token", 1, dtype="int64"), symbol("length", 0, 200)
    x = ops.Gather(weights(24, 16), token, 0)
    caches = [tensor(name, 1, length, 8) for name in ("past_k", "past_v")]
    keys, values = (
        ops.Concat((past, ops.Reshape(x @ weights(16, 8, seed=seed), (1, 1, 8))), 1)
        for seed, past in enumerate(caches, 2)
    )
    queries = ops.Reshape(x @ weights(16, 16, seed=4), (2, 1, 8))
    seen = ops.Softmax(queries @ ops.swap_last_axes(keys) / 16, 2) @ values
    logits = (x + ops.Reshape(seen, (1, 16))) @ weights(16, 24, seed=5)
    return Graph([token, *caches], {"logits": logits, "next_k": keys, "next_v": values})


def test_one_graph_generates_the_cpus_tokens(any_gpu):
    def generated(target):
        artifact = nncomp.compile(language_model(), target, state={"past_*": "next_*"})
        session, tokens, scores = artifact.load().session(), [3], []
        for _ in range(5):
            scores.append(session(np.array(tokens[-1:])).numpy())
            tokens.append(scores[-1].argmax())
        return tokens, np.array(scores)

    (tokens, scores), (expected_tokens, expected) = generated("cuda"), generated("cpu")
    assert tokens == expected_tokens
    assert_close(scores, expected)
    assert not any_gpu or recorded(any_gpu) == 1


GROUPED = """<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
g (float[1, n, 32] qkv, int64[1, total] mask, float[1, 1, p, 8] past_k, float[1, 1, p, 8] past_v)
=> (y, next_k, next_v) <int64[1] one = {1}, int64 axis = {1}> {
    counts = ReduceSum <keepdims = 0> (mask, one)
    last = Sub (counts, one)
    ends = Cast <to = 6> (last)
    shape = Shape (mask)
    length = Gather (shape, axis)
    total = Cast <to = 6> (length)
    y, next_k, next_v = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
        (qkv, "", "", past_k, past_v, ends, total)
}"""


def test_group_query_attention_with_a_mask_that_grows(any_gpu):
    model = onnx.parser.parse_model(GROUPED)
    session = nncomp.compile(model, "cuda", state={"past_*": "next_*"}).load().session()
    assert not any(use["swaps"] for use in session.module._variant["state_uses"])
    past = dict.fromkeys(("past_k", "past_v"), np.zeros((1, 1, 0, 8), "f4"))
    for new, total in ((2, 2), (1, 3), (1, 4)):
        feeds = {"qkv": random_array((1, new, 32), seed=total), "mask": np.ones((1, total), int)}
        y, past["past_k"], past["past_v"] = onnxruntime_outputs(model, feeds | past).values()
        assert_close(session.run(feeds)["y"], y)
    assert_close(session.state["past_k"], past["past_k"])
    assert not any_gpu or recorded(any_gpu) == 2  # the prompt's, and one for the steps


def on_card(*shape, dtype="int64"):
    return runtime.array(np.ones(shape, dtype), "cuda")


def test_calls_on_streams_do_not_wait_and_keep_their_order(fake_driver):
    session = nncomp.compile(counter(), "cuda", state={"count": "next"}).load().session()
    for stream in (fake_driver.new_stream(), fake_driver.new_stream(), 0):
        session.dispatch({"step": (step := on_card(1))}, {}, stream=stream)
        assert fake_driver.calls[-2] == "cuEventRecord"  # and then it leaves the context
        assert step.numpy() == 1
    assert session.state["count"].numpy() == 3


def test_a_call_on_a_stream_runs_only_with_that_stream(fake_driver):
    module = nncomp.compile(graph_of(-tensor("x", 4)), "cuda").load()
    x, y, stream = on_card(4, dtype="f4"), on_card(4, dtype="f4"), fake_driver.new_stream()
    module.dispatch({"x": x}, {"y0": y}, stream=stream)
    assert not fake_driver.launches
    fake_driver._StreamSynchronize(stream)
    assert (y.numpy() == -1).all()
    with pytest.raises(nncomp.NncompError, match="stream must be"):
        module.dispatch({"x": x}, {"y0": y}, stream="default")


def test_a_call_that_checks_data_waits_so_that_it_can_raise(fake_driver):
    graph = graph_of(ops.Gather(weights(1, 4), tensor("at", 1, dtype="int64"), 0))
    module, y = nncomp.compile(graph, "cuda").load(), on_card(1, 4, dtype="f4")
    with pytest.raises(nncomp.NncompError, match="1"):
        module.dispatch({"at": on_card(1)}, {"y0": y}, stream=fake_driver.new_stream())


@pytest.mark.gpu
def test_a_call_joins_pytorchs_stream(hardware):
    torch = pytest.importorskip("torch")
    module = nncomp.compile(graph_of(tensor("x", 500) * 2), "cuda").load()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x, y = torch.zeros(2, 500, device="cuda")
        for _ in range(2):  # the first call records the graph
            torch.cuda._sleep(400_000_000)
            module.dispatch({"x": x.add_(1)}, {"y0": runtime.from_dlpack(y)}, stream=stream)
        assert not stream.query()
        assert y.eq(4).all()
