"""NDArray, devices and DLPack."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from support import assert_close, graph_of, random_array, run_python, tensor

import nncomp
from nncomp import NncompError, runtime
from nncomp.ir import symbol
from nncomp.runtime.dtypes import DTYPE_NAMES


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
