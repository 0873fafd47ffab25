"""Kernels are compiled one by one, on several cores, and kept. No route changes a byte."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, assert_compiles, graph_of, random_inputs, run_python, tensor, weights

import nncomp
from nncomp.codegen import cache
from nncomp.codegen.llvm import machine, objects, workers
from nncomp.ir import ops, symbol
from nncomp.tools import cache_folder as folders


def model(seed=1, last=ops.Exp):
    x = tensor("x", symbol("n"), 8)
    return graph_of(x * weights(8, seed=seed), x + weights(8, seed=seed), last(x))


def code(graph, *arguments, **options):
    return nncomp.compile(graph, *arguments, **options)._code


@pytest.fixture
def compiled_here(monkeypatch):
    """The text of each module that this process has given to LLVM."""
    texts, compile_object = [], machine.compile_object

    def counted(target, text, functions):
        texts.append(text)
        return compile_object(target, text, functions)

    monkeypatch.setattr(machine, "compile_object", counted)
    monkeypatch.setattr(workers, "_WORTH_A_PROCESS", 1 << 60)
    return texts


@pytest.fixture
def with_workers(monkeypatch):
    monkeypatch.setattr(workers, "_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setenv("NNCOMP_CACHE_BYTES", "0")


def test_new_weights_compile_nothing_and_an_edit_only_its_kernel(compiled_here):
    cold = code(model())
    assert len(compiled_here) == 4  # with the entry point
    compiled_here.clear()
    assert code(model()) == cold
    assert_compiles(other := model(seed=2), random_inputs(other, n=5))
    assert not compiled_here
    assert_compiles(edited := model(last=ops.Tanh), random_inputs(edited, n=5))
    assert len(compiled_here) == 2


def test_no_entry_serves_another_target_or_llvm(compiled_here, monkeypatch):
    graph = graph_of(-tensor("x", 1))  # whose kernel is the same for all
    code(graph, "cpu:x86-64-v4")
    code(graph, "cpu:x86-64-v4+avx512vnni")
    monkeypatch.setattr(objects.llvm, "llvm_version_info", (99, 0, 0))
    code(graph, "cpu:x86-64-v4")
    assert len(compiled_here) == 6


def test_an_edit_to_the_generator_renews_the_cache_and_one_to_a_pass_does_not(
    tmp_path, cache_folder
):
    shutil.copytree(ROOT / "nncomp", copy := tmp_path / "nncomp")
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import nncomp
        from nncomp.ir import Graph, ops
        x = ops.Input("x", "float32", (1,))
        print(nncomp.compile(Graph([x], {"y": x + 2})).load()([5]).numpy()[0])
    """

    def after(name, old, new):
        (copy / name).write_text((copy / name).read_text().replace(old, new))
        return run_python(script, tmp_path), len(list(cache_folder.iterdir()))

    assert after("passes/fuse.py", "\nfrom", "\n\nfrom") == ("7.0", 2)
    assert after("passes/fuse.py", "\nfrom", "\n\nfrom") == ("7.0", 2)
    assert after("codegen/llvm/arithmetic.py", '"add": ("fadd"', '"add":  ("fmul"') == ("10.0", 4)


def test_the_key_covers_all_that_the_generator_imports():
    harmless = ("nncomp.files", "nncomp.tools.cache_folder")
    allowed = (*(f"nncomp.{package}" for package in cache.GENERATOR), *harmless)
    for path in (ROOT / "nncomp/codegen").rglob("*.py"):
        imports = (x for x in ast.walk(ast.parse(path.read_text())) if type(x) is ast.ImportFrom)
        names = (f"{x.module}.{alias.name}" for x in imports for alias in x.names)
        assert all(x.startswith(allowed) for x in names if x.startswith("nncomp")), path


def test_a_process_whose_source_has_changed_keeps_out(cache_folder, monkeypatch):
    monkeypatch.setattr(folders, "source_digest", lambda *_: "edited since the import")
    code(graph_of(-tensor("x", 1)))
    assert not list(cache_folder.iterdir())


def test_damaged_and_swapped_entries_are_misses(cache_folder, compiled_here):
    cold = code(model())
    entries = {path: path.read_bytes() for path in sorted(cache_folder.iterdir())}
    a, b, c, _ = entries.values()
    for path, damaged in zip(entries, (b"", b[:-1], c[:99] + bytes([c[99] ^ 1]) + c[100:], a)):
        path.write_bytes(damaged)
    assert code(model()) == cold
    assert len(compiled_here) == 8
    assert {path: path.read_bytes() for path in cache_folder.iterdir()} == entries


def test_the_cache_is_bounded(cache_folder, monkeypatch):
    monkeypatch.setitem(folders._MOST_ENTRIES, "kernel", 3)
    code(model())
    assert len(list(cache_folder.iterdir())) == 3
    monkeypatch.setenv("NNCOMP_CACHE_BYTES", "5000")
    code(model(last=ops.Tanh))
    assert 0 < sum(path.stat().st_size for path in cache_folder.iterdir()) <= 5000


def test_a_cache_that_cannot_be_made_is_no_error(cache_folder, monkeypatch, caplog):
    (cache_folder / "file").touch()
    monkeypatch.setenv("NNCOMP_CACHE_DIR", str(cache_folder / "file/below"))
    assert nncomp.compile(graph_of(-tensor("x", 1))).load()([2]).numpy() == -2
    assert not caplog.text


def test_two_custom_ops_of_one_name():
    def scaler(factor):
        @nncomp.custom_op(lambda x: x.type)
        def scale(x, y):
            y[0] = x[0] * factor

        return scale

    for factor in (2, 3):
        assert nncomp.compile(graph_of(scaler(factor)(tensor("x", 1)))).load()([1])[0] == factor


def test_workers_give_the_same_bytes(compiled_here, request):
    alone = code(model())
    request.getfixturevalue("with_workers")
    compiled_here.clear()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(code, [model(), model()])) == [alone, alone]
    assert not compiled_here


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false", "/bin/echo", ""])
def test_workers_that_fail_cost_only_time(python, compiled_here, with_workers, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    assert_compiles(graph := graph_of(-tensor("x", 3)), random_inputs(graph))
    assert len(compiled_here) == 2


def test_no_worker_outlives_an_interrupt(with_workers, monkeypatch):
    processes, start, started = [], workers.Workers._start, threading.Event()

    def recorded(self):
        processes.append(process := start(self))
        started.set()
        return process

    def interrupt(stage, *_):
        if stage == "generate_code":
            assert started.wait(60)  # since lowering has handed its kernels over
            raise KeyboardInterrupt

    monkeypatch.setattr(workers.Workers, "_start", recorded)
    with pytest.raises(KeyboardInterrupt):
        nncomp.compile(model(), progress=interrupt)
    assert all(process.returncode is not None for process in processes)


def test_a_script_with_no_guard_and_a_daemon(tmp_path):
    script = """
        import multiprocessing, os
        import nncomp
        from nncomp.codegen.llvm import machine, workers
        from nncomp.ir import Graph, ops

        workers._WORTH_A_PROCESS, os.sched_getaffinity = 1, lambda _: {0, 1}
        machine.compile_object = None  # so that only a worker can do it

        def work():
            x = ops.Input("x", "float32", (1,))
            print(nncomp.compile(Graph([x], {"y": -x})).load(1)([2]).numpy()[0], flush=True)

        work()
        daemon = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        daemon.start()
        daemon.join()
    """
    Path(tmp_path, "script.py").write_text(textwrap.dedent(script))
    environment = os.environ | {"NNCOMP_CACHE_BYTES": "0"}
    output = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment)
    assert output.split() == [b"-2.0", b"-2.0"]


def test_the_names_of_sizes_do_not_make_warm_differ_from_cold(monkeypatch):
    def sums(first, second):
        rows, columns = symbol(first), symbol(second)
        return graph_of(tensor("x", rows, 1) + tensor("y", 1, columns))

    code(sums("a", "z"))
    warm = code(sums("z", "a"))
    monkeypatch.setenv("NNCOMP_CACHE_BYTES", "0")
    assert code(sums("z", "a")) == warm


def test_one_kernel_serves_different_sizes(compiled_here):
    x, y = tensor("x", symbol("m")), tensor("y", symbol("n"))
    module = nncomp.compile(graph_of(-x, -y)).load()
    assert len(compiled_here) == 2
    first, second = module(np.ones(3, np.float32), np.ones(40, np.float32))
    assert (first.tolist(), second.tolist()) == ([-1] * 3, [-1] * 40)


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs the `cuda` extra")
def test_gpu_kernels_are_kept_too(monkeypatch):
    from nncomp.codegen.cuda import machine

    cold = code(graph := graph_of(-tensor("x", 3)), "cuda:sm_80")
    monkeypatch.setattr(machine, "_compile", lambda *_: pytest.fail("compiled again"))
    assert code(graph, "cuda:sm_80") == cold
    with pytest.raises(pytest.fail.Exception):
        code(graph, "cuda:sm_86")
