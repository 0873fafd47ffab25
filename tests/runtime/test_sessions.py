"""Sessions: their states, as users keep, copy and get them wrong."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from streaming import CACHE, causal_convolution, counter, lstm
from support import assert_close, onnx_model, onnxruntime_outputs, random_array

import nncomp
from nncomp import runtime

STATE = {"past": "present"}


@pytest.fixture(scope="module")
def artifact():
    return nncomp.compile(onnx_model(CACHE), state=STATE)


@pytest.fixture(scope="module")
def module(artifact):
    return artifact.load()


def chunk(length, seed=0, batch=1):
    return random_array((batch, 2, length, 4), seed=seed)


def held(session):
    return session.state["past"].numpy()


@pytest.mark.parametrize("batch", [1, 3])
def test_a_cache_starts_empty_and_grows(module, batch):
    assert [x.name for x in (*module.inputs, *module.outputs, *module.states)] == ["x", "y", "past"]
    session, chunks = module.session(), [chunk(n, n, batch) for n in (3, 1, 0, 70_000, 1, 40_000)]
    assert held(session).size == 0
    for count, x in enumerate(chunks, 1):
        whole = np.concatenate(chunks[:count], 2)
        assert_close(session(x), whole.max(2))
        np.testing.assert_array_equal(held(session), whole)


@pytest.mark.parametrize("streaming", [lstm, causal_convolution])
def test_chunks_give_the_result_of_the_whole_signal(streaming, tmp_path):
    model, state, signal, axis, zeros = streaming()
    nncomp.compile(model, state=state).save(tmp_path / "model.nnc")
    session = runtime.load_module(tmp_path / "model.nnc").session()
    expected = onnxruntime_outputs(model, {"x": signal, **zeros})["y"]
    for _ in range(2):
        parts = [session.run({"x": x})["y"].numpy() for x in np.split(signal, [1, 8, 9], axis)]
        assert_close(np.concatenate(parts, axis), expected)
        session.reset()


@pytest.mark.parametrize("batch", ["b", "other"])
def test_a_state_that_could_broadcast_takes_the_size_of_what_it_meets(batch):
    text = (
        f"g (float[b, 2] x, float[{batch}, 2] h) => (y, next) {{ next = Add(h, x) y = Neg(next) }}"
    )
    session = nncomp.compile(onnx_model(text), state={"h": "next"}).load().session()
    for count in (1, 2):
        assert_close(session(x := random_array((3, 2))), -count * x)


def test_a_copy_goes_its_own_way(module):
    first = module.session()
    fresh = first.copy()
    first(chunk(2))
    others = first.copy(), copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    first(chunk(1, 1))
    for other in others:
        other(chunk(1, 2))
        np.testing.assert_array_equal(held(other), np.concatenate([chunk(2), chunk(1, 2)], 2))
    np.testing.assert_array_equal(held(first), np.concatenate([chunk(2), chunk(1, 1)], 2))
    assert fresh(chunk(1, batch=5)).shape == (5, 2, 4)


def test_a_state_can_be_given_and_what_is_read_is_a_copy(module):
    session = module.session({"past": chunk(5)})
    np.asarray(session.state["past"])[...] = 99
    session.state["past"] = held(session)[:, :, :3]
    session(chunk(1, 1))
    np.testing.assert_array_equal(
        held(session), np.concatenate([chunk(5)[:, :, :3], chunk(1, 1)], 2)
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.state.update({"past": chunk(1), "pst": chunk(1)}), "no state 'pst'.*'past'"),
        (lambda s: s.state["present"], "no state 'present'"),
        (lambda s: s.state.update({"past": chunk(1).astype("float64")}), "'past'.*float32"),
        (lambda s: s.state.update({"past": chunk(1)[0]}), "'past' must have rank 4"),
        (lambda s: s.state.update({"past": chunk(1)[..., :3]}), r"'past' must be float32\[b, 2"),
        (lambda s: setattr(s, "state", [chunk(1)]), "a mapping"),
        (lambda s: s(chunk(1, batch=2)), "axis 0 of state 'past' must be b = 2 .*got 1"),
        (lambda s: s.run({"x": chunk(1), "past": chunk(1)}), "'past' is a state"),
        (lambda s: s.module(chunk(1)), r"module\.session\(\)"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(module, mistake, message):
    session = module.session({"past": chunk(3)})
    with pytest.raises(runtime.InputError, match=message):
        mistake(session)
    np.testing.assert_array_equal(held(session), chunk(3))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"pas": "present"}, "no input 'pas'; did you mean 'past'"),
        ({"past": "presence"}, "no output 'presence'"),
        ({"past": "y"}, "state 'past' is float32.*output 'y' is"),
        ({"past": "present", "x": "present"}, "cannot replace both"),
        (["past"], "maps the name"),
    ],
)
def test_a_wrong_pair_is_refused(state, message):
    with pytest.raises(nncomp.NncompError, match=message):
        nncomp.compile(onnx_model(CACHE), state=state)


def test_a_pinned_axis_cannot_grow():
    shapes = {"past": (1, 2, 5, 4), "x": (1, 2, 1, 4)}
    with pytest.raises(nncomp.NncompError, match="an axis that grows must be symbolic"):
        nncomp.compile(onnx_model(CACHE), state={"pa*t": "pre*ent"}, shapes=shapes)


def test_sessions_on_threads_are_independent_and_one_takes_turns():
    module = nncomp.compile(counter(), state={"count": "next"}).load()
    shared = module.session()

    def work(step):
        own = module.session()
        for _ in range(300):
            own([step])
            shared([1])
        return own.state["count"].numpy().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0, 300, 600, 900]
    assert shared.state["count"].numpy().item() == 1200


def test_memory_goes_with_the_session_without_a_collection(module):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    big = np.ones((1, 2, 2_000_000, 4), "float32")
    gc.disable()
    try:
        start = resident()
        session = module.session({"past": big})
        assert resident() > start + big.nbytes * 0.9
        del session
        with (kept := module.session({"past": big})):
            assert kept.state
        assert resident() < start + big.nbytes * 0.2
    finally:
        gc.enable()


def test_a_module_with_state_can_be_timed_and_profiled(module):
    assert module.time_evaluator(number=2)(chunk(1)).mean > 0
    assert nncomp.profile(module, {"x": chunk(1)}, seconds=0).steps
