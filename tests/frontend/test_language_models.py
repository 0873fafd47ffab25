"""The attention of language models that were built for ONNX Runtime, against ONNX Runtime."""

import numpy as np
import pytest
from support import assert_close, contrib_model, lowered, onnxruntime_outputs, random_array

import nncomp
from nncomp.ir import evaluate
from nncomp.ir.states import with_states

INPUTS = "q k v past_k past_v ends total cos sin positions bias sinks k_scale v_scale q_norm k_norm"
ROTARY = {"cos": (20, 8), "sin": (20, 8), "do_rotary": 1}
PROMPT, STEP = {"length": 5, "past": 0, "ends": [4, 2]}, {"length": 1, "past": 6, "ends": [6, 3]}
CHUNK = {"length": 3, "past": 4, "ends": [6]}


def attention(length, past, ends, packed=False, depth=16, **given):
    """Four heads of queries share two of keys. `given` has further inputs, and attributes."""
    batch, total = len(ends), given.pop("total", past + length)
    inputs = dict.fromkeys(INPUTS.split()) | {"q": (batch, length, (8 if packed else 4) * depth)}
    inputs |= dict.fromkeys("" if packed else "kv", (batch, length, 2 * depth))
    inputs |= dict.fromkeys(("past_k", "past_v"), (batch, 2, past, depth))
    inputs |= {"ends": np.int32(ends), "total": np.array(total, np.int32)}
    inputs |= {name: given.pop(name) for name in inputs if name in given}
    heads = {"num_heads": 4, "kv_num_heads": 2}
    return contrib_model("GroupQueryAttention", list(inputs.values()), 3, **heads, **given)


def assert_evaluates(model, feeds):
    actual = evaluate(nncomp.load(model), feeds)
    for name, expected in onnxruntime_outputs(model, feeds).items():
        assert_close(actual[name], expected)


@pytest.mark.parametrize("sizes", [PROMPT, STEP, CHUNK], ids=["prompt", "step", "chunk"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": True, "scale": 0.7, **ROTARY},
        {"rotary_interleaved": 1, "depth": 32, **ROTARY},
        {"local_window_size": 2},
        {"softcap": 0.5},
        {"smooth_softmax": 1},
        {"sinks": (4,)},
        {"causal": 0},
    ],
    ids=str,
)
def test_grouped_attention(sizes, options):
    if "local_window_size" in options and sizes is PROMPT:  # rows of padding may hold anything
        sizes = sizes | {"ends": [4, 4]}
    assert_evaluates(*attention(**sizes, **options))


@pytest.mark.parametrize(
    "options",
    [
        STEP | {"bias": (2, 4, 1, 7), "softcap": 0.5},
        CHUNK | {"bias": (1, 1, 3, 7)},
        STEP | ROTARY | {"positions": np.int64([[11], [2]])},
        PROMPT | ROTARY | {"positions": np.int64([[3, 9, 9, 9, 9]] * 2)},
        STEP | {"ends": [3, 1], "total": 4},
        STEP | {"ends": [3, 1], "total": 4, "bias": (1, 4, 1, 4)},
        PROMPT | {"past_k": None, "past_v": None},
    ],
    ids=["bias", "one bias", "positions", "first position", "room", "room and bias", "no cache"],
)
def test_further_inputs_of_grouped_attention(options):
    assert_evaluates(*attention(**options))


@pytest.mark.parametrize("room", [3, 5])
@pytest.mark.parametrize(("length", "ends"), [(1, [2, 5, 6, 7, 8]), (9, [8]), (7, [14]), (2, [1])])
def test_a_cache_that_slides(room, length, ends):
    options = {"sliding_window_cache": 1, "local_window_size": 3, "total": max(ends) + 1}
    model, feeds = attention(length, room, ends, **ROTARY, **options)
    actual, expected = evaluate(nncomp.load(model), feeds), onnxruntime_outputs(model, feeds)
    assert_close(actual["y0"], expected["y0"])
    for sequence, end in enumerate(ends):
        used = end + 1
        while used > room:  # later rows may hold anything
            used -= room - 2
        for name in ("y1", "y2"):
            assert_close(*(x[name][sequence, :, :used] for x in (actual, expected)))


def test_grouped_attention_normalizes_queries_and_keys():
    """ONNX Runtime does this only on a GPU, so it gets them normalised."""
    gains = {"q_norm": random_array(16, seed=1), "k_norm": random_array(16, seed=2)}
    model, feeds = attention(**STEP, **ROTARY, **gains, qk_norm_epsilon=0.1, k_norm_epsilon=0.3)
    plain, plain_feeds = attention(**STEP, **ROTARY)
    for name, gain, epsilon in zip(("x0", "x1"), gains.values(), (0.1, 0.3)):
        heads = feeds[name].reshape(2, 1, -1, 16)
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * gain
        plain_feeds[name] = heads.reshape(2, 1, -1)
    expected = onnxruntime_outputs(plain, plain_feeds)["y0"]
    assert_close(evaluate(nncomp.load(model), feeds)["y0"], expected)


def test_one_artifact_takes_a_prompt_and_then_steps():
    model, _ = attention(**STEP, **ROTARY, packed=True)
    for entry, axis, name in zip(model.graph.input, (1, 2, 2), ("length", "past", "past")):
        entry.type.tensor_type.shape.dim[axis].dim_param = name
    module = nncomp.compile(model).load()
    assert "TiledAttention" in {op for step in module._variant["steps"] for op in step["ops"]}
    for sizes in (PROMPT | {"length": 9}, STEP):
        _, feeds = attention(**sizes, **ROTARY, packed=True)
        actual = module.run(feeds)
        for name, expected in onnxruntime_outputs(model, feeds).items():
            assert_close(actual[name], expected)
    with pytest.raises(nncomp.NncompError, match="9 is out of range"):
        module.run(feeds | {"x5": np.int32([6, 9])})


@pytest.mark.parametrize(
    "option",
    [{"qk_output": 1}, {"k_scale": (1,)}, {"v_scale": (1,)}, {"kv_cache_bit_width": 8}],
    ids=str,
)
def test_options_of_grouped_attention_that_are_refused(option):
    with pytest.raises(nncomp.NncompError, match=f"{next(iter(option))} is not supported"):
        nncomp.load(attention(**STEP, **option)[0])


@pytest.mark.parametrize("positions", [np.int64([3]), np.int64([[0, 5, 2], [7, 7, 1]])], ids=str)
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 32), {}),
        ((2, 4, 3, 8), {"interleaved": 1}),
        ((2, 3, 32), {"num_heads": 2, "rotary_embedding_dim": 8}),
        ((2, 4, 3, 8), {"num_heads": 4, "rotary_embedding_dim": 4, "interleaved": 1}),
    ],
    ids=str,
)
def test_rotary_embedding(shape, positions, attributes):
    table = (9, attributes.get("rotary_embedding_dim", 8) // 2)
    assert_evaluates(
        *contrib_model("RotaryEmbedding", [shape, positions, table, table], **attributes)
    )


def test_a_sequence_that_ends_past_the_total_length_is_refused():
    model, feeds = attention(length=1, past=6, ends=[4, 3], total=4)
    with pytest.raises(nncomp.NncompError, match="4 is out of range"):
        evaluate(nncomp.load(model), feeds)


def test_a_cache_that_is_a_state_is_updated_in_place():
    model, _ = attention(**STEP, **ROTARY, packed=True)
    for entry, axis, name in zip(model.graph.input, (1, 2, 2), ("length", "past", "past")):
        entry.type.tensor_type.shape.dim[axis].dim_param = name
    for entry in model.graph.input[1:3]:  # as GenAI's builder writes them
        entry.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    keys, values = (entry.name for entry in model.graph.input[1:3])
    state, past = {keys: "y1", values: "y2"}, {}
    graph = with_states({"main": nncomp.load(model)}, state)["main"]
    assert all(use.in_place for use in lowered(graph).main.states)
    session = nncomp.compile(graph).load().session()
    for sizes in (PROMPT, *({"length": 1, "past": n, "ends": [n, n - 2]} for n in (5, 6, 7))):
        _, feeds = attention(**sizes, **ROTARY, packed=True)
        expected = onnxruntime_outputs(model, feeds | past)
        past = {name: expected[output] for name, output in state.items()}
        actual = session.run({name: x for name, x in feeds.items() if name not in state})
        assert_close(actual["y0"], expected["y0"])
    assert_close(session.state[keys], past[keys])
