"""A module as a guest in its process: small stacks, signals, memory and cgroups."""

import os

import pytest
from hosts import DATA, run
from support import graph_of, onnx_model, run_python, tensor, weights

import nncomp
from nncomp.ir import ops, symbol

PRELUDE = """
        import os, signal, sys, threading, time, numpy as np, nncomp
        def megabytes():
            return int(open("/proc/self/statm").read().split()[1]) >> 8
        def rows(count):
            return np.ones((count, 16), np.float32)
"""
COUNTING = """
g (int64 steps) => (int64 total) <int64 zero = {0}, int64 one = {1}> {
    total = Loop(steps, "", zero) <body = a (int64 i, bool c, int64 s) => (bool d, int64 t) {
        d = Identity(c)
        t = Loop(steps, "", s) <body = b (int64 j, bool e, int64 u) => (bool f, int64 v) {
            f = Identity(e)
            v = Add(u, one)
        }>
    }>
}
"""


def saved(model, folder):
    nncomp.compile(model).save(path := folder / "model.nnc")
    return path


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """It needs 4 kB of workspace for each row."""
    hidden = ops.Maximum(tensor("x", symbol("n"), 16) @ weights(16, 1024), 0)
    return saved(graph_of(hidden @ weights(1024, 16)), tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    return saved(onnx_model(COUNTING), tmp_path_factory.mktemp("counting"))


def test_a_thread_with_a_small_stack(tmp_path):
    model = onnx_model(
        """g (float[1, 128, 112, 112] x, float[128, 128, 3, 3] w) => (float[1, 128, 112, 112] y) {
            y = Conv <pads = [1, 1, 1, 1]> (x, w)
        }"""
    )
    graph = nncomp.load(model, constants={"w": weights(128, 128, 3, 3).data})
    script = """
        module, x = nncomp.load_module(sys.argv[1]), np.ones((1, 128, 112, 112), np.float32)
        expected = module(x).numpy()
        for kilobytes in (64, 128, 1024):
            threading.stack_size(kilobytes << 10)
            thread = threading.Thread(target=lambda: print((module(x).numpy() == expected).all()))
            thread.start(), thread.join()
    """
    assert run_python(PRELUDE + script, saved(graph, tmp_path)).split() == ["True"] * 3


def test_signal_handlers_run_during_a_loop_and_may_stop_it(counting):
    script = """
        module, seen = nncomp.load_module(sys.argv[1]), []
        def handle(*_):
            seen.append(module(3).numpy().item())
            if len(seen) == 3:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        try:
            module(1 << 60)
        except KeyboardInterrupt:
            print(seen, module(5).numpy())
    """
    assert run_python(PRELUDE + script, counting) == "[9, 9, 9] 25"


def test_workspace_that_is_no_longer_needed_goes_back(wide):
    script = """
        module = nncomp.load_module(sys.argv[1])
        module(rows(8))
        before = megabytes()
        threads = [threading.Thread(target=module, args=[rows(16384)]) for _ in range(3)]
        [x.start() for x in threads], [x.join() for x in threads]
        module(rows(16384))
        kept, deadline = megabytes() - before, time.monotonic() + 30
        while megabytes() - before > 32 and time.monotonic() < deadline:
            time.sleep(0.1), module(rows(8))
        print(kept >= 64, megabytes() - before <= 32, module(rows(16384)).shape)
    """
    assert run_python(PRELUDE + script, wide) == "True True (16384, 16)"


@pytest.fixture
def in_cgroups(tmp_path):
    run(tmp_path, "cc", "-shared", "-fPIC", DATA / "mock_cgroups.c", "-ldl", "-o", "mock.so")

    def python(groups, files, script, *arguments):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        variables = {"LD_PRELOAD": str(tmp_path / "mock.so"), "MOCK_ROOT": str(tmp_path)}
        return run_python(PRELUDE + script, *arguments, **variables)

    return python


def quota(folder, microseconds=50_000):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "110000 100000"}, 2),
        ("4:cpu,cpuacct:/a/b\n0::/", quota("cpu/a") | quota("cpu/a/b", -1), 1),
        ("4:cpuacct,cpu:/docker/1f", quota("cpu"), 1),
        ("4:cpu:/docker/1f/inner", quota("cpu", -1) | quota("cpu/inner"), 1),
        ("5:cpuset:/other\n4:cpu:/own", quota("cpu/other") | quota("cpu/own", 200_000), 2),
    ],
)
def test_a_quota_caps_the_threads(in_cgroups, wide, groups, files, threads):
    script = "        print(nncomp.load_module(sys.argv[1]).threads)"
    assert in_cgroups(groups, files, script, wide) == str(threads)


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/a/b", "a/memory.max"), ("3:memory:/a/b", "memory/a/memory.limit_in_bytes")],
)
def test_a_request_past_the_memory_limit_is_refused(in_cgroups, wide, groups, file):
    script = """
        first, second = (nncomp.load_module(sys.argv[1]) for _ in range(2))
        for module, count in ((first, 65536), (first, 25000), (second, 25000), (second, 8)):
            try:
                print(len(module(rows(count)).numpy()))
            except nncomp.NncompError as error:
                print(str(error).partition(":")[0])
    """
    printed = in_cgroups(groups, {file: 200 << 20}, script, wide).splitlines()
    assert printed == ["not enough memory", "25000", "not enough memory", "8"]


def test_weights_past_the_memory_limit_can_be_mapped(in_cgroups, tmp_path):
    path = saved(graph_of(tensor("x", 1, 2048) @ weights(2048, 4096)), tmp_path)
    script = """
        try:
            nncomp.load_module(sys.argv[1])
        except nncomp.NncompError as error:
            print(error, nncomp.load_module(sys.argv[1], mmap=True)([[0] * 2048]).shape)
    """
    printed = in_cgroups("0::/", {"memory.max": 32 << 20}, script, path)
    assert printed.endswith("use mmap=True (1, 4096)")


def test_a_large_output_serves_the_next_call_and_goes_with_the_module():
    script = """
        import numpy as np, nncomp
        from nncomp.ir import Graph, ops
        x = ops.Input("x", "float32", ())
        module = nncomp.compile(Graph([x], {"y": ops.broadcast(x, (1 << 24,))})).load()

        def megabytes():
            return int(open("/proc/self/statm").read().split()[1]) >> 8

        start, kept = megabytes(), module(1)
        module(2)
        held = megabytes() - start
        later = module(3)
        assert megabytes() - start < held + 8 and (kept[-1], later[-1]) == (1, 3)
        del kept, later, module
        print(held > 120, megabytes() - start < 8)
    """
    assert run_python(script) == "True True"
