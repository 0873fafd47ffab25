"""NDArray, devices and DLPack."""

import gc
import itertools
import operator
import pickle
import weakref

import numpy as np
import pytest
from support import assert_close, graph_of, random_array, run_python, tensor

import nncomp
from nncomp import NncompError, runtime
from nncomp.ir import symbol
from nncomp.runtime.dtypes import DTYPE_NAMES, numpy_dtype
from nncomp.runtime.signature import TensorSpec, readable


def test_copies_and_views():
    source = random_array((2, 3))
    x = runtime.array(source, runtime.cpu())
    assert (x.shape, x.dtype, x.device) == ((2, 3), "float32", runtime.device("cpu:0"))
    assert not np.shares_memory(x, source)
    assert not np.shares_memory(x, x.numpy())
    assert np.shares_memory(x, np.asarray(x))
    assert_close(x.copyto(runtime.empty((2, 3))), source)
    assert_close(x.copyfrom(source * 2).copyto(runtime.cpu()), source * 2)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: runtime.empty((2,)).copyfrom(np.zeros(3, np.float32)), "shape"),
        (lambda: runtime.empty((-1,)), "negative"),
        (lambda: runtime.empty((1 << 40, 1 << 40)), "not enough memory"),
        (lambda: runtime.empty((1,), "complex64"), "not a tensor type"),
        (lambda: runtime.empty((1,), device=runtime.cuda(99)), "cuda:99"),
        (lambda: runtime.device("tpu"), "not a device"),
        (lambda: runtime.from_dlpack([1]), "__dlpack__"),
    ],
)
def test_mistakes(mistake, cause):
    with pytest.raises(NncompError, match=cause):
        mistake()


@pytest.fixture(params=["cpu", "fake_driver", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        return runtime.cpu()
    request.getfixturevalue(request.param)
    return runtime.cuda()


KEYS = [1, -1, (0, -1), (1, 2, 3), np.s_[1, :, [0, 2]], np.s_[::-1, 1], (..., 0), (None, 1), True]


def test_it_reads_as_numpy_does(device):
    source = random_array((2, 3, 4))
    x, one = runtime.array(source, device), runtime.array(np.int64(1), device)
    assert (x.ndim, x.size, len(x), x.tolist()) == (3, 24, 2, source.tolist())
    assert (x.item(5), one.item(), float(one), int(one), "ab"[one]) == (
        source.item(5),
        1,
        1,
        1,
        "b",
    )
    assert one and not runtime.array([0.0], device)
    assert source[1, 1, 1] in x and 99 not in x and {x: 1}[x] == 1
    assert_close(np.stack(list(x)), source)
    for key in (*KEYS, source > 0):
        assert_close(x[key], source[key])
    assert_close(x[one], source[1])
    assert_close(source[runtime.array(source > 0, device)], source[source > 0])
    for mistake, error in [(len, TypeError), (list, TypeError), (lambda x: x[0], IndexError)]:
        with pytest.raises(error):
            mistake(one)
    for mistake, error in [(bool, ValueError), (float, ValueError), (lambda x: x[2], IndexError)]:
        with pytest.raises(error):
            mistake(x)


def test_it_computes_as_numpy_does(device):
    a, b = random_array((3, 3)), random_array((3, 3), seed=1)
    x, y = runtime.array(a, device), runtime.array(b, device)
    for name in ("add", "sub", "mul", "truediv", "matmul", "eq", "ne", "lt", "ge"):
        function = getattr(operator, name)
        for pair in ((x, y), (a, y), (x, b)):
            assert_close(function(*pair), function(a, b))
    for function in (operator.neg, abs, np.exp, np.max, np.mean, np.argmax, lambda x: 2 - x**2):
        assert type(function(x)) is type(function(a))
        assert_close(function(x), function(a))


def test_no_write_is_lost(device):
    source = random_array((2, 3, 4))
    x = same = runtime.array(source, device)
    for number, key in enumerate(KEYS[::-1]):
        x[key] = source[key] = number
        assert_close(x, source)
    for each in (x, source):
        each *= 2
        each[1, 0] = each[1, 0] + 1
        each[0] = each[1]
        np.add.at(each, (0, [1, 1]), 5)
    x += x
    assert x is same
    assert_close(x, source * 2)
    if device == runtime.cpu():
        x[0][0] = 7
        assert (x[0, 0] == 7).all()
    else:
        with pytest.raises(ValueError, match="read-only"):
            x[0][0] = 7


@pytest.mark.parametrize("write", [lambda x: x.__setitem__(0, 1), lambda x: np.add.at(x, 0, 1)])
def test_a_read_only_tensor_is_not_written(write):
    with pytest.raises(NncompError, match="read-only"):
        write(runtime.from_dlpack(np.frombuffer(bytes(8), np.float32)))


def test_an_input_converts_only_if_nothing_can_be_lost():
    ml_dtypes, converted = pytest.importorskip("ml_dtypes"), set()
    for old, new in itertools.permutations(map(numpy_dtype, DTYPE_NAMES), 2):
        if "float" in old.name:
            limits = ml_dtypes.finfo(old)
            extremes = [limits.max, limits.smallest_subnormal, 1 + limits.eps]
        else:
            extremes = [0, 1] if old.kind == "b" else [np.iinfo(old).min, np.iinfo(old).max]
        given = np.array(extremes, old)
        with np.errstate(all="ignore"):
            exact = given.astype(new).tolist() == given.tolist()
        try:
            assert readable(given, TensorSpec("x", new, ("n",))).tolist() == given.tolist()
            converted.add((old.name, new.name))
        except NncompError:
            assert not exact, (old, new)
    assert {("int32", "int64"), ("bool", "int64"), ("float16", "float32")} <= converted


def test_inputs_widen_and_nothing_that_is_written_does(device):
    graph = graph_of(-tensor("x", 3, dtype="int64"))
    module = nncomp.compile(graph, "cpu" if device == runtime.cpu() else "cuda").load()
    narrow, wide = runtime.array(np.int32([1, -2, 3]), device), runtime.empty([3], "int64", device)
    assert module(np.array([True, False, True])).tolist() == [-1, 0, -1]
    module.dispatch({"x": narrow}, {"y0": wide})
    assert wide.tolist() == module(narrow).tolist() == [-1, 2, -3]
    with pytest.raises(NncompError, match="output 'y0': expected int64, got int32"):
        module.dispatch({"x": wide}, {"y0": narrow})
    for target, source in itertools.permutations((narrow, wide)):
        with pytest.raises(NncompError, match="convert it first"):
            target.copyfrom(source)


def test_an_export_keeps_its_memory_alive_and_then_lets_go():
    source = random_array(5)
    watch, exported = weakref.ref(source), np.from_dlpack(runtime.from_dlpack(source))
    assert np.shares_memory(source, exported)
    del source
    assert watch() is not None
    del exported
    gc.collect()
    assert watch() is None


@pytest.mark.parametrize("length", [0, 3, 500, 20_000, 1_100_000])
def test_what_the_runtime_allocates_is_aligned_as_tvm_requires(length):
    source = random_array(length)
    module = nncomp.compile(graph_of(-tensor("x", length), -tensor("y", symbol("n")))).load()
    made = [x for _ in range(8) for x in (*module(source, source), runtime.array(source))]
    made += [pickle.loads(pickle.dumps(x)) for x in made] + [runtime.from_dlpack(source[::-1])]
    exported = [np.from_dlpack(x) for x in made] + [np.from_dlpack(x, copy=True) for x in made]
    assert {x.ctypes.data % 64 for x in exported if x.size} <= {0}
    assert all(np.array_equal(abs(x), abs(source)) for x in exported[:48])


def test_only_a_flag_makes_a_capsule_read_only():
    class Unversioned:
        __dlpack_device__ = np.zeros(1).__dlpack_device__

        def __dlpack__(self):
            return memory[::2].__dlpack__()

    memory = np.zeros(4, np.float32)
    runtime.from_dlpack(Unversioned()).copyfrom([1, 2])
    assert memory.tolist() == [1, 0, 2, 0]
    memory.flags.writeable = False
    with pytest.raises(NncompError, match="read-only"):
        runtime.from_dlpack(memory).copyfrom(memory)


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_torch_shares_memory_both_ways(dtype):
    torch = pytest.importorskip("torch")
    original = torch.ones((2, 3), dtype=getattr(torch, dtype))
    ours = runtime.from_dlpack(original)
    back = torch.from_dlpack(ours)
    assert (ours.dtype.name, back.dtype) == (dtype, original.dtype)
    assert back.data_ptr() == original.data_ptr() == np.asarray(ours).ctypes.data


def test_torch_tensors_as_inputs_and_outputs():
    torch = pytest.importorskip("torch")
    module, x = nncomp.compile(graph_of(-tensor("x", 3, 2))).load(), torch.rand(2, 3).T
    assert torch.equal(torch.from_dlpack(module(x)), -x)
    module.dispatch({"x": x}, {"y0": runtime.from_dlpack(y := torch.empty(3, 2))})
    assert torch.equal(y, -x)
    with pytest.raises(NncompError, match="detach"):
        module(x.requires_grad_())


def test_what_crashes_other_dlpack_producers():
    pytest.importorskip("torch")
    script = """
        import numpy as np, torch
        from nncomp import runtime
        reversed_view = runtime.from_dlpack(np.arange(3)[::-1])
        print(torch.from_dlpack(reversed_view).tolist())
        try:
            [runtime.empty((2,)).__dlpack__(), 1 / 0]
        except ZeroDivisionError:
            alive_at_exit = torch.from_dlpack(runtime.empty((2,), "bfloat16"))
    """
    assert run_python(script) == "[2, 1, 0]"
