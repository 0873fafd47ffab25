"""Tensors and modules on a GPU."""

import concurrent.futures
import ctypes
import gc
import json
import math
import os
import pickle
import re

import numpy as np
import pytest
from support import assert_close, assert_compiles, graph_of, random_array, tensor, weights

import nncomp
from nncomp import NncompError, runtime
from nncomp.ir import ops, symbol
from nncomp.runtime import dlpack
from nncomp.runtime.dtypes import DTYPE_NAMES
from nncomp.runtime.gpu import compatibility, driver, executable
from nncomp.runtime.gpu.module import GpuFunction
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu import tiling
from nncomp.targets import GPUS, resolve_target

X = random_array(8)


def doubler(target="cuda"):
    return nncomp.compile(graph_of(tensor("x", symbol("n", 0, 999)) * 2), target)


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_copies_and_dlpack(any_gpu, dtype):
    source = random_array((3, 5), dtype).T
    x = runtime.array(source, runtime.cuda())
    shared, copied = runtime.from_dlpack(x), x.copyto("cuda")
    assert (x.device, x.__dlpack_device__()) == (runtime.device("cuda:0"), (2, 0))
    x.copyfrom(np.zeros_like(source))
    assert_close(shared, np.zeros_like(source))
    assert_close(copied.copyto("cpu"), source)


def test_a_module_pickles_with_its_weights(any_gpu):
    module = nncomp.compile(graph_of(tensor("x", 8) * ops.constant(X)), "cuda").load()
    again = pickle.loads(pickle.dumps(module))
    del module
    assert again.device == runtime.cuda()
    assert_close(again(X), X * X)


class Foreign:
    """Another library's tensor, as far as DLPack can tell."""

    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, **options):
        self.stream = options["stream"]
        return self.tensor.__dlpack__(**options)


def test_a_foreign_tensor_is_shared_and_told_the_stream(any_gpu):
    foreign = Foreign(runtime.array(X, "cuda"))
    shared = runtime.from_dlpack(foreign)
    assert foreign.stream == 1
    foreign.tensor.copyfrom(-X)
    del foreign
    runtime.array(X, "cuda")  # it would take the memory, had that been freed
    assert_close(doubler().load()(shared), -2 * X)
    assert_close(np.from_dlpack(shared, device="cpu"), -X)


def test_a_producer_is_asked_while_its_own_card_is_current(fake_driver):
    class Particular(Foreign):
        def __dlpack__(self, **options):
            self.contexts = list(fake_driver._thread.contexts)
            return super().__dlpack__(**options)

    fake_driver.devices = 2
    assert runtime.from_dlpack(foreign := Particular(runtime.array(X, "cuda:1"))).device.index == 1
    assert foreign.contexts == [11]


def test_a_read_only_tensor_is_never_written(any_gpu):
    class ReadOnly(Foreign):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            ctypes.c_uint64.from_address(dlpack._tensor_address(capsule) - 8).value = 1
            return capsule

    frozen, module = runtime.from_dlpack(ReadOnly(runtime.array(X, "cuda"))), doubler().load()
    with pytest.raises(NncompError, match="read-only"):
        frozen.copyfrom(-X)
    with pytest.raises(NncompError, match="must be writable"):
        module.dispatch({"x": runtime.array(X, "cuda")}, {"y0": frozen})
    runtime.from_dlpack(Foreign(frozen)).copyfrom(-X)  # another library gets a copy
    assert_close(module(frozen), 2 * X)


def test_use_after_a_fork(fake_driver, monkeypatch):
    module, there = doubler().load(), runtime.array(X, "cuda")
    module(there)
    with (
        monkeypatch.context() as patch,
        module._executable.lock,
    ):  # as if another thread had been running it
        patch.setattr(os, "getpid", lambda: -1)
        for use in (lambda: module(there), there.numpy, doubler("cuda:sm_80").load):
            with pytest.raises(NncompError, match="before this process was forked"):
                use()


def test_an_arena_that_is_no_longer_needed_goes_back(fake_driver, monkeypatch):
    monkeypatch.setattr("simulator.launch", lambda *_: None)
    monkeypatch.setattr(executable, "_KEEP_SECONDS", 0)
    hidden = ops.Tanh(tensor("x", symbol("n"), 8) @ weights(8, 512))
    module, sizes = nncomp.compile(graph_of(hidden @ weights(512, 8)), "cuda").load(), []
    for rows in (4096, 4000, 1, 1):
        module(random_array((rows, 8)))
        sizes.append(getattr(module._executable._arena, "size", 0) >> 20)
    assert sizes[0] == sizes[1] >= 8
    assert sizes[2:] == [0, 0]


def test_dispatch_chains_models_without_copies(fake_driver):
    first, second = doubler().load(), doubler().load()
    a, b, c = runtime.array(X, "cuda"), *(runtime.empty((8,), device="cuda") for _ in range(2))
    fake_driver.calls.clear()
    for _ in range(3):
        first.dispatch({"x": a}, {"y0": b})
        second.dispatch({"x": b}, {"y0": c})
    assert not any("Memcpy" in name for name in fake_driver.calls)
    assert fake_driver.calls.count("cuGraphInstantiateWithFlags") == 2
    assert fake_driver.calls.count("cuGraphLaunch") == 6
    assert_close(c, 4 * X)


def test_graphs_are_bounded_and_everything_is_released(fake_driver):
    module = doubler().load()
    for length in range(40):
        assert_close(module(np.ones(length, np.float32)), np.full(length, 2, np.float32))
    assert len(fake_driver.objects) == 32 + 3  # and the stream, an event and the code
    del module
    gc.collect()
    assert not fake_driver.objects


def test_threads_share_a_module(any_gpu):
    module = doubler().load()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(module, (X[:length] for length in range(9))))
    for length, result in enumerate(results):
        assert_close(result, 2 * X[:length])


def test_mistakes_leave_the_module_usable(any_gpu):
    module, there = doubler().load(), runtime.array(X, "cuda")
    for mistake, cause in (
        (lambda: module.dispatch({"x": X}, {"y0": there}), "'x' is on cpu:0.*needs it on cuda:0"),
        (lambda: module.dispatch({"x": there}, {"y0": runtime.array(X)}), "'y0' is on cpu:0"),
        (lambda: module.dispatch({"x": there}, {"y0": there}), "overlaps"),
        (lambda: module.dispatch({"x": there}, {"y0": runtime.array(X[1:], "cuda")}), "shape"),
        (lambda: module([0] * 1000), "n must be at most 999, got 1000"),
        (lambda: module(X.astype(float)), "expected float32"),
        (lambda: runtime.empty((1 << 45,), device="cuda"), "out of memory"),
        (lambda: doubler().load(device="cuda:99"), "no device cuda:99"),
        (lambda: doubler().load(device="cpu"), "not for a CPU"),
        (lambda: doubler("cpu").load(device="cuda"), "it is for cpu"),
        (lambda: doubler("cpu").load()(there), "is on cuda:0, and is needed on the CPU"),
    ):
        with pytest.raises(NncompError, match=cause):
            mistake()
        assert_close(module(there), 2 * X)


def test_an_index_out_of_range(any_gpu):
    lookup = ops.Gather(ops.constant(X), tensor("at", 2, dtype="int64"), 0, name="lookup")
    module = nncomp.compile(graph_of(lookup), "cuda").load()
    with pytest.raises(
        NncompError, match=r"'lookup'.*index 1099511627776 is out of range .* size 8"
    ):
        module([0, 1 << 40])
    assert_close(module([-1, 2]), X[[-1, 2]])


def test_a_warp_that_reads_a_bad_index_still_finishes_its_norm(any_gpu):
    table = random_array((3, 12))
    rows = ops.Gather(ops.constant(table), tensor("at", 2, dtype="int64"), 0)
    module = nncomp.compile(graph_of(ops.Normalize(rows, 1, 0.0)), "cuda").load()
    assert len(module._variant["steps"]) == 1
    with pytest.raises(NncompError, match="index 3 is out of range"):
        module([1, 3])
    centered = table - table.mean(1, keepdims=True)
    assert_close(module([2, 0]), (centered / table.std(1, keepdims=True))[[2, 0]])


def test_timing_and_profiling(any_gpu):
    module = doubler().load()
    assert module.time_evaluator("main", runtime.cuda(), number=1)(X).min > 0
    (step,) = nncomp.profile(module, {"x": X}, seconds=0).steps
    assert (step.ops, step.bytes) == (("Mul",), 64)


def test_idle_memory_is_given_up_before_a_refusal(fake_driver):
    fake_driver.capacity = 1 << 20
    for size in (900_000, 800_000):
        assert runtime.empty((size,), "uint8", "cuda").shape == (size,)


def test_the_wrong_architecture(fake_driver):
    with pytest.raises(NncompError, match="is for cuda:sm_90, and cuda:0 needs cuda:sm_80"):
        doubler("cuda:sm_90").load()


@pytest.mark.parametrize(
    ("capability", "chosen"), [((9, 0), "cuda:sm_90a"), ((10, 0), "cuda:sm_90")]
)
def test_only_its_own_card_runs_sm_90a(fake_driver, capability, chosen):
    fake_driver.capability = capability
    module = doubler(["cuda:sm_90a", "cuda:sm_90", "cuda:sm_80"]).load()
    assert module._variant["target"] == chosen
    assert_close(module(X), 2 * X)


@pytest.mark.parametrize(
    ("capability", "targets", "member"),
    [
        ((8, 9), ["sm_80", "sm_87"], "sm_80/kernel.cubin"),
        ((8, 9), ["sm_87"], "sm_87/kernel.ptx"),
        ((8, 7), ["sm_80"], "sm_80/kernel.ptx"),
        ((8, 7), ["sm_86", "sm_87"], "sm_87/kernel.cubin"),
        ((10, 3), ["sm_100"], "sm_100/kernel.cubin"),
        ((11, 0), ["sm_100"], "sm_100/kernel.ptx"),
    ],
)
def test_a_tegra_shares_no_machine_code(fake_driver, capability, targets, member):
    fake_driver.capability, artifact = capability, doubler([f"cuda:{x}" for x in targets])
    for name in artifact._code:  # each image then says which it is
        artifact._code[name] = artifact._code[name].replace(b"def ", f"#{name}\\ndef ".encode())
    module = artifact.load()
    (function,) = module._executable._functions.values()
    assert member in re.sub("_[0-9a-f]{16}", "", fake_driver.objects[function]._source)


def test_a_variant_must_fit_the_shared_memory(fake_driver):
    fake_driver.capability, artifact = (12, 0), doubler(["cuda:sm_89", "cuda:sm_90"])
    for variant in artifact._manifest["variants"]:
        (function,) = variant["functions"].values()
        function["shared_bytes"] = GPUS[variant["target"]].shared_bytes
    assert artifact.load()._variant["target"] == "cuda:sm_89"


@pytest.mark.parametrize(
    ("capability", "advice"),
    [((7, 0), "needs 7.5 or later"), ((7, 5), "needs cuda:sm_75"), ((12, 2), "cuda:sm_121")],
)
def test_advice_names_a_target_that_exists(fake_driver, capability, advice):
    assert set(compatibility.TARGETS) == set(GPUS)
    fake_driver.capability = capability
    with pytest.raises(NncompError, match=advice):
        doubler("cuda:sm_90a").load()


@pytest.mark.gpu
def test_a_newer_card_compiles_the_ptx(real_gpu):
    assert_close(doubler("cuda:sm_80").load()(X), 2 * X)


@pytest.mark.parametrize(("rows", "sharing"), [(5, 1), (132 * 32 + 1, 2)])
def test_early_blocks_cannot_crowd_a_multiprocessor(fake_driver, monkeypatch, rows, sharing):
    monkeypatch.setattr(tiling, "choose", lambda *_: ((32, 32, 32), 1, 2))
    monkeypatch.setattr("simulator.launch", lambda *_: None)
    fake_driver.capability = (9, 0)
    graph = graph_of(tensor("x", symbol("n"), 32) @ weights(32, 32))
    nncomp.compile(graph, "cuda").load()(random_array((rows, 32)))
    ((_, _, shared_bytes),) = fake_driver.launches
    assert (228 << 10) // (shared_bytes + 1024) == sharing  # a card keeps 1 kB for each block


def test_tiles_are_for_the_card_that_is_there(fake_driver):
    assert resolve_target("cuda").multiprocessors == 132 != GPUS["cuda:sm_80"].multiprocessors


def test_tuning_keeps_the_tiling_that_the_card_runs_fastest(fake_driver, monkeypatch, tmp_path):
    def times(function, inputs):
        """Only the last candidate takes no time."""
        last = max(step["name"] for step in function.variant["steps"])
        spans = (1e-3 + (x["name"] != last) for x in function.variant["steps"])
        return np.cumsum([0, *spans]), None

    monkeypatch.setattr(GpuFunction, "time_steps", times)
    graph, cache = graph_of(tensor("x", 64, 128) @ weights(128, 64)), tmp_path / "tuning.json"
    tuned = nncomp.compile(graph, "cuda", tune=cache)._manifest["variants"][0]
    ((entry,),) = (x.values() for x in json.loads(cache.read_text())["cpus"].values())
    last = tiling.Product(1, 64, 64, 128, "float32", False, resolve_target("cuda")).ranked(True)[7]
    assert Choices(**entry) == last.choices
    assert tuned["launches"][0]["blocks"] == 64 * 64 // math.prod(last.tile[:2]) * last.splits
    with pytest.raises(NncompError, match="cannot run cuda:sm_90"):
        nncomp.compile(graph, "cuda:sm_90", tune=cache)


@pytest.mark.gpu
def test_tuning_on_a_card(hardware, tmp_path):
    graph = graph_of(tensor("x", 200, 512) @ weights(512, 300))
    assert_compiles(graph, target="cuda", tune=tmp_path / "tuning.json")


def test_no_card(fake_driver):
    fake_driver.devices = 0
    assert not runtime.cuda().exist
    with pytest.raises(NncompError, match=r"no device cuda:0.*name one"):
        doubler()


def test_no_driver(fake_driver, monkeypatch):
    monkeypatch.setattr(driver, "_open_library", lambda: driver.ctypes.CDLL("libmissing.so.1"))
    with pytest.raises(NncompError, match="NVIDIA driver"):
        doubler("cuda:sm_80").load()


@pytest.mark.gpu
def test_torch_on_a_side_stream(hardware):
    torch, module = pytest.importorskip("torch"), doubler().load()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(500, device="cuda")
        torch.cuda._sleep(100_000_000)  # so that a call that did not wait would read zeros
        y = torch.from_dlpack(result := module(x.add_(1)))
        assert y.eq(2).all()
    assert y.data_ptr() == torch.from_dlpack(result).data_ptr()
    assert_close(module(x[1:]), np.full(499, 2, np.float32))  # not aligned to 16 bytes


@pytest.mark.gpu
def test_cupy(hardware):
    cupy = pytest.importorskip("cupy")
    x, y = cupy.asarray(X), cupy.empty(8, "float32")
    doubler().load().dispatch({"x": x}, {"y0": runtime.from_dlpack(y)})
    assert_close(y.get(), 2 * X)
    assert cupy.from_dlpack(runtime.from_dlpack(y)).data.ptr == y.data.ptr
