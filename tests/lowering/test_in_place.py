"""Updates in place against the evaluator, which copies; and the plan of their memory."""

import itertools

import numpy as np
import pytest
from support import assert_close, assert_compiles, graph_of, lowered, random_array, tensor, weights

import nncomp
from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import Graph, dims, evaluate, format_graph, ops, parse_graph, symbol
from nncomp.ir.states import with_states

PAST, ROOM = symbol("past"), 4096


def stateful(graph, state):
    return with_states({"main": graph}, state)["main"]


def in_place(graph, state):
    return [use.label for use in lowered(stateful(graph, state)).main.states if use.in_place]


def check(graph, state, calls, **options):
    """Each call gives what the evaluator does; one that fails there fails, and changes nothing."""
    session, failures = nncomp.compile(graph, state=state, **options).load().session(), 0
    held = {name: session.state[name].numpy() for name in state}
    for inputs in calls:
        try:
            expected = evaluate(graph, {**inputs, **held})
        except nncomp.NncompError:
            failures += 1
            with pytest.raises(nncomp.NncompError, match="out of range"):
                session.run(inputs)
        else:
            held = {name: expected.pop(output) for name, output in state.items()}
            actual = session.run(inputs)
            assert list(actual) == list(expected)
            for name in expected:
                assert_close(actual[name], expected[name])
        for name in state:
            assert_close(session.state[name], held[name])
    return failures


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("passes", [None, []])
def test_appending_moves_only_what_is_added(axis, passes):
    shape = [2, 3, 5]
    x, past = tensor("x", *shape), tensor("past", *shape[:axis], PAST, *shape[axis + 1 :])
    present = ops.Concat((ops.Concat((past, x * 2), axis), -x), axis)
    last = ops.Slice(present, axis, PAST + 1, 2)
    graph = Graph([x, past], {"y": last, "present": present})
    check(
        graph,
        {"past": "present"},
        [{"x": random_array(shape, seed=n)} for n in range(4)],
        passes=passes,
    )
    steps = lowered(stateful(graph, {"past": "present"})).main.steps
    assert max(dims.substitute(x.bytes, {dims.as_atom(PAST): 10**6}) for x in steps) < 1000


def test_attention_reads_the_cache_where_it_lies():
    new, query = tensor("new", 1, 4, 1, 32), tensor("query", 1, 4, 1, 32)
    past = [tensor(f"past.{name}", 1, 4, PAST, 32) for name in "kv"]
    keys, values = (ops.Concat((x, new * n), 2) for n, x in enumerate(past, 1))
    y = ops.Softmax(query @ ops.swap_last_axes(keys), 3) @ values
    graph = Graph([new, query, *past], {"y": y, "next.k": keys, "next.v": values})
    calls = [{x.label: random_array(x.shape, seed=n) for x in (new, query)} for n in range(20)]
    check(graph, {"past.k": "next.k", "past.v": "next.v"}, calls)
    steps = lowered(stateful(graph, {"past.*": "next.*"})).main.steps
    growing = [step.ops for step in steps if dims.symbols(step.bytes)]
    assert growing == [("DecodingAttention",), ("TiledAttention",)]  # which only merges the splits


def scattered(cache, places, x):
    return ops.scatter_elements(cache, ops.broadcast(ops.along(places, 1, 3), x.shape), x, 1)


def sliced(cache, places, x):
    return ops.UpdateSlice(cache, x, (0, 5, 0))


def accumulated(cache, places, x):
    rows = ops.broadcast(ops.along(places, 1, 3), x.shape)
    return ops.scatter_elements(cache, rows, x, 1, "sum")


def shifted(cache, places, x):
    """Its part comes from what it overwrites."""
    return sliced(sliced(cache, places, x), places, ops.Slice(cache, 1, 4, 2) + x)


@pytest.mark.parametrize("update", [scattered, sliced, accumulated, shifted])
def test_an_overwrite_waits_for_readers_and_is_undone_by_a_later_failure(update):
    cache, x = tensor("cache", 2, ROOM, 8), tensor("x", 2, 2, 8)
    places, pick = tensor("places", 2, dtype="int64"), tensor("pick", 3, dtype="int64")
    after = update(cache, places, x)
    old = ops.Slice(cache, 1, 0, 8) * 3
    outputs = {"next": after, "new": ops.Gather(after, pick, 1), "old": old}
    graph, random = Graph([x, places, pick, cache], outputs), np.random.default_rng(0)
    calls = [
        {
            "x": random_array(x.shape, seed=n),
            "places": random.integers(4, 7, 2) + (ROOM if n == 5 else 0) * np.arange(2),
            "pick": np.array([4, 5, ROOM if n % 3 == 0 else 6]),
        }
        for n in range(9)
    ]
    assert check(graph, {"cache": "next"}, calls) >= 3
    function = lowered(stateful(graph, {"cache": "next"})).main
    assert max(step.bytes for step in function.all_steps) < ROOM


@pytest.mark.parametrize("update", [scattered, sliced])
def test_a_cache_of_any_size_is_overwritten_in_place(update):
    cache, x = tensor("cache", symbol("batch"), PAST, 8), tensor("x", symbol("batch"), 2, 8)
    graph = graph_of(update(cache, tensor("places", 2, dtype="int64"), x))
    assert in_place(graph, {"cache": "y0"}) == ["cache"]


def test_states_that_need_old_and_new_values_at_once_get_a_second_buffer():
    a, b, x = tensor("a", 8), tensor("b", 8), tensor("x", 2)
    new_a, new_b = (ops.UpdateSlice(y, x, (at,)) for at, y in enumerate((a, b)))
    state, calls = {"a": "a2", "b": "b2"}, [{"x": random_array((2,), seed=n)} for n in range(3)]
    for others, kept in [
        ({"y": new_a - a}, ["b"]),
        ({"y": a * 2 + new_b, "z": b * 2 + new_a}, ["a"]),
        ({"y": new_a, "z": new_b}, ["a", "b"]),
    ]:
        graph = Graph([x, a, b], {"a2": new_a, "b2": new_b, **others})
        check(graph, state, calls)
        assert in_place(graph, state) == kept
    check(Graph([x, a, b], {"a2": new_b, "b2": new_a}), state, calls)
    check(Graph([x, a, b], {"a2": a, "b2": new_a}), state, calls)


def test_a_window_that_slides_may_change_its_size():
    x, past = tensor("x", 2, 3), tensor("past", 2, PAST)
    kept = dims.minimum(PAST + 3, 7)
    present = ops.Slice(ops.Concat((past, x), 1), 1, PAST + 3 - kept, kept)
    graph = Graph([x, past], {"y": ops.reduce(present, "sum", [1]), "present": present})
    check(graph, {"past": "present"}, [{"x": random_array((2, 3), seed=n)} for n in range(5)])


def test_a_state_survives_the_text_form():
    state = ops.State("s", "float32", (20,), "next", random_array((20,)))
    graph = parse_graph(format_graph(Graph([state], {"next": state * 2})))
    session = nncomp.compile(graph).load().session()
    assert session() == ()
    assert_close(session.state["s"], random_array((20,)) * 2)


def test_a_tensor_that_nothing_reads_afterwards_is_updated_in_place():
    product = tensor("x", 64, 32) @ weights(32, 64)
    y = ops.UpdateSlice(product, ops.Slice(product, 0, 3, 2) + 1, (4, 0))
    assert_compiles(graph_of(y))
    assert sum(step.bytes for step in lowered(graph_of(y)).main.steps[1:]) < y.type.bytes / 4
    assert_compiles(graph_of(y, product * y))


@pytest.mark.parametrize("model", [small_cnn, small_transformer])
def test_live_tensors_never_share_a_slot(model):
    """Each step finds in a slot what the step that computed its operand left there."""
    from nncomp.lowering.memory import plan_memory
    from nncomp.lowering.sharing import kernel_groups
    from nncomp.lowering.weights import WeightPool
    from nncomp.passes import default_pipeline

    graph = default_pipeline().run(nncomp.load(model()))
    groups = kernel_groups(x for x in graph.values if isinstance(x, ops.Store)).values()
    fixed = dict(zip(graph.inputs, itertools.repeat(nncomp.ir.program.Place("input", 0))))
    plan = plan_memory(fixed, [(x.reads, x.results) for x in groups], WeightPool())
    tenants = {}
    for group in groups:
        tenants |= {plan.places[x]: x for x in group.results}
        assert all(tenants[plan.places[x]] is x for x in group.reads if isinstance(x, ops.Store))
    assert len(plan.slots) < len(groups) / 2
