"""Calling a Module, as users do and as they get wrong."""

import collections
import concurrent.futures
import sys

import numpy as np
import pytest
from support import assert_close, graph_of, random_array, run_python, tensor, weights

import nncomp
from nncomp import NncompError, runtime
from nncomp.examples import small_transformer
from nncomp.ir import Graph, evaluate, ops, symbol

TABLE = random_array((10, 4))
IDS, MASK = np.array([[1, 9, -1], [0, 3, 3]]), np.float32([[1, 1, 0], [1, 0.5, 2]])
EXPECTED = TABLE[IDS] * MASK[..., None]


@pytest.fixture(scope="module")
def embed():
    shape = symbol("batch"), symbol("length", 0, 512)
    ids, mask = tensor("ids", *shape, dtype="int64"), tensor("mask", *shape)
    rows = ops.Gather(ops.constant(TABLE), ids, 0, name="lookup")
    return nncomp.compile(Graph([ids, mask], {"y": rows * ops.reshape(mask, (*shape, 1))})).load()


def test_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert_close(nncomp.compile(graph_of(-tensor("x", 10, 4))).load()(TABLE), -TABLE)


def unaligned(data):
    return np.frombuffer(bytearray(b"\0" + data.tobytes()), data.dtype, offset=1).reshape(
        data.shape
    )


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        np.asfortranarray,
        np.ndarray.tolist,
        runtime.array,
        unaligned,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
    ],
)
def test_ordinary_inputs(embed, convert):
    inputs = collections.UserDict(ids=convert(IDS), mask=convert(MASK))
    assert_close(embed.run(inputs)["y"], EXPECTED)


def test_ways_to_call(embed):
    for result in (embed(IDS, MASK), embed(IDS, mask=MASK), embed["main"](mask=MASK, ids=IDS)):
        assert_close(result, EXPECTED)
    assert embed(IDS[:0], MASK[:0]).shape == (0, 3, 4)
    assert [(x.name, x.dtype, x.shape) for x in embed.outputs] == [
        ("y", "float32", ("batch", "length", 4))
    ]


def test_outputs_survive_the_next_run(embed):
    first = np.asarray(embed(IDS, MASK))
    embed(IDS, MASK * 0)
    assert_close(first, EXPECTED)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"ids": IDS}, "missing input 'mask'"),
        ({"ids": IDS, "masks": MASK}, "'masks'; did you mean 'mask'"),
        ({"ids": IDS, "mask": MASK, "extra": MASK}, "no input 'extra'"),
        ([IDS, MASK], "mapping"),
        ({"ids": IDS.astype(np.uint64), "mask": MASK}, "'ids': expected int64, got uint64"),
        ({"ids": IDS[0], "mask": MASK}, "'ids' must have rank 2"),
        ({"ids": [[1, 2], [3]], "mask": MASK}, "'ids'.*ragged"),
        ({"ids": [[1.5]], "mask": [[1]]}, "'ids'.*cannot represent"),
        ({"ids": "hello", "mask": MASK}, "'ids'.*expected a tensor"),
        ({"ids": IDS, "mask": MASK[:, :2]}, "'mask' must be length = 3 .*'ids'.* got 2"),
        ({"ids": [[0] * 513], "mask": [[0] * 513]}, "length must be at most 512, got 513"),
        ({"ids": IDS + 1, "mask": MASK}, "'lookup'.*index 10 is out of range .* size 10"),
        ({"ids": [[-(2**63)]], "mask": [[1]]}, "index -9223372036854775808 is out of range"),
    ],
)
def test_a_bad_input_is_named_and_the_module_still_works(embed, inputs, cause):
    with pytest.raises(NncompError, match=cause):
        embed.run(inputs)
    assert_close(embed(IDS, MASK), EXPECTED)


def test_integer_division_by_zero_and_overflow():
    a, b = (tensor(name, symbol("n"), dtype="int64") for name in "ab")
    module = nncomp.compile(graph_of(a / b, ops.Mod(a, b))).load()
    assert [x.numpy().tolist() for x in module([-(2**63), 7], [-1, -2])] == [
        [-(2**63), -3],
        [0, -1],
    ]
    with pytest.raises(NncompError, match="division by zero"):
        module([1] * 40, [1] * 39 + [0])


@pytest.mark.parametrize("power", [3, 4])
def test_a_size_that_memory_cannot_hold(power):
    x = tensor("x", symbol("n"))
    module = nncomp.compile(graph_of(ops.broadcast(x, x.shape * power))).load()
    with pytest.raises(NncompError, match="not enough memory"):
        module(np.zeros(100_000, np.float32))
    assert module(np.zeros(2, np.float32)).shape == (2,) * power


def test_dispatch_writes_in_place(embed):
    output = runtime.empty((2, 3, 4))
    embed.dispatch({"ids": runtime.array(IDS), "mask": runtime.array(MASK)}, {"y": output})
    assert_close(output, EXPECTED)


def test_dispatch_refuses_what_it_cannot_write(embed):
    memory = np.ones(24, np.float32)
    inputs = {"ids": IDS, "mask": runtime.from_dlpack(memory[-6:].reshape(2, 3))}
    for output, cause in (
        (runtime.from_dlpack(memory.reshape(2, 3, 4)), "'y' overlaps input 'mask'"),
        (runtime.empty((2, 2, 4)), "axis 1 of output 'y' must be length = 3, got 2"),
        (runtime.empty((2, 3, 4), "float64"), "expected float32"),
        (runtime.from_dlpack(np.zeros((4, 3, 2), np.float32).T), "contiguous"),
    ):
        with pytest.raises(NncompError, match=cause):
            embed.dispatch(inputs, {"y": output})


def test_time_evaluator(embed):
    times = embed.time_evaluator("main", runtime.cpu(), number=2, repeat=3)(IDS, MASK)
    assert len(times.results) == 3
    assert 0 < times.min <= times.median <= times.max


def test_any_tensor_name():
    names = ["", "self", 'a"b\\c\n%d {0}', "größe/名前:0", "\0"]
    inputs = [tensor(name, symbol('"\n')) for name in names]
    graph = Graph(inputs, {name: -value for name, value in zip(names, inputs)})
    results = nncomp.compile(graph).load()(**{name: [n] for n, name in enumerate(names)})
    assert [x.numpy().item() for x in results] == [0, -1, -2, -3, -4]


def test_threads_share_a_module():
    graph = small_transformer(layers=1)
    module = nncomp.compile(graph).load()
    feeds = [{"tokens": abs(random_array((2, length), "int64"))} for length in range(1, 80, 7)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(module.run, feeds * 10))
    expected = [evaluate(graph, inputs)["states"] for inputs in feeds]
    for actual, wanted in zip(results, expected * 10):
        assert_close(actual["states"], wanted)


@pytest.fixture(scope="module")
def parallel_artifact(tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "matmul.nnc"
    nncomp.compile(graph_of(tensor("x", symbol("n"), 600) @ weights(600, 600))).save(path)
    return path


PRELUDE = """
        import os, sys, time, numpy as np
        from nncomp import runtime
        x = np.ones((64, 600), np.float32)
        module = runtime.load_module(sys.argv[1])
        first = module(x).numpy()
"""


def test_the_runtime_imports_only_numpy(parallel_artifact):
    script = """
        import sys
        before = set(sys.modules)
        from nncomp import runtime
        runtime.load_module(sys.argv[1])([[1] * 600])
        print(*set(sys.modules) - before)
    """
    loaded = run_python(script, parallel_artifact).split()
    packages = {name.split(".")[0] for name in loaded} - sys.stdlib_module_names
    assert {name for name in packages if not name.startswith("_")} == {"nncomp", "numpy"}
    ours = [name for name in loaded if name.startswith("nncomp.")]
    assert all(name.startswith("nncomp.runtime") for name in ours)


def test_a_module_works_after_fork(parallel_artifact):
    script = """
        for _ in range(5):
            if not (child := os.fork()):
                same = all(np.array_equal(module(x), first) for _ in range(20))
                os._exit(0 if same and len(os.listdir("/proc/self/task")) == module.threads else 1)
            module(x)
            print(os.waitpid(child, 0)[1], end="")
    """
    assert run_python(PRELUDE + script, parallel_artifact) == "00000"


def test_loading_and_dropping_does_not_grow(parallel_artifact):
    script = """
        def usage():
            for _ in range(100):
                assert np.array_equal(runtime.load_module(sys.argv[1])(x), first)
            counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
            pages = int(open("/proc/self/statm").read().split()[1])
            return np.array([*counts, open("/proc/self/maps").read().count("memfd"), pages])
        before = usage()
        print(*usage() - before)
    """
    *counts, pages = map(int, run_python(PRELUDE + script, parallel_artifact).split())
    assert counts == [0, 0, 0]
    assert pages < 1000  # one leaked output a load would be 3,700


def test_idle_workers_sleep(parallel_artifact):
    script = """
        def states():
            os.chdir("/proc/self/task")
            stats = [open(f"{thread}/stat").read() for thread in os.listdir()]
            return [line.split()[2] for line in stats if "(nncomp)" in line]
        deadline = time.monotonic() + 30
        while "R" in states() and time.monotonic() < deadline:
            time.sleep(0.01)
        print(states() == ["S"] * (module.threads - 1))
    """
    assert run_python(PRELUDE + script, parallel_artifact) == "True"
