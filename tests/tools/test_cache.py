"""The cache behind the routes that compile on the fly."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import graph_of, run_python, tensor

import nncomp
from nncomp import driver, webnn
from nncomp.ir import ops
from nncomp.tools import cache


def adder(last):
    """Its constant is large, and differs from another's in one element."""
    data = np.zeros(100_000, np.float32)
    data[-1] = last
    return graph_of(tensor("x", 1) + ops.constant(data, "float32"))


def load(graph, **options):
    return cache.load_compiled(graph, nncomp.cpu(), **options)([1]).numpy()[-1]


@pytest.fixture
def compilations(monkeypatch):
    calls, compile_model = [], driver.compile

    def counted(*arguments, **options):
        calls.append(options)
        return compile_model(*arguments, **options)

    monkeypatch.setattr(driver, "compile", counted)
    return calls


def test_the_key_is_content_options_target_and_version(compilations, monkeypatch):
    assert [load(adder(x)) for x in (1, 2, 1, 2)] == [2, 3, 2, 3]
    assert len(compilations) == 2
    load(adder(1), precision="float16")
    monkeypatch.setattr(cache, "_compiler_version", lambda: "later")
    load(adder(1))
    monkeypatch.setattr(cache, "resolve_target", lambda _: "another CPU")
    load(adder(1))
    assert len(compilations) == 5


def test_a_damaged_entry_is_compiled_again(cache_folder, compilations):
    load(adder(1))
    (entry,) = cache_folder.glob("*.nnc")
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole[:200_000] + b"\1" + whole[200_001:]):
        entry.write_bytes(damaged)
        assert load(adder(1)) == 2
    assert len(compilations) == 4
    assert entry.read_bytes() == whole


def test_the_least_recently_used_goes_and_other_files_stay(cache_folder, compilations, monkeypatch):
    load(adder(1))
    (first,) = cache_folder.glob("*.nnc")
    monkeypatch.setenv("NNCOMP_CACHE_BYTES", str(first.stat().st_size * 5 // 2))
    mine = {"mine.nnc", "download.nnc.partial", f"{'a' * 64}.nnc"}
    for name in (*mine, f".{'0' * 16}.nnc.partial"):
        (cache_folder / name).write_bytes(bytes(1 << 20))
        os.utime(cache_folder / name, (0, 0))
    assert [load(adder(x)) for x in (2, 1, 3, 1)] == [3, 2, 4, 2]
    assert len(compilations) == 3
    assert {x.name for x in cache_folder.iterdir()} > {*mine, first.name}
    assert len([x for x in cache_folder.iterdir() if x.suffix != ".kernel"]) == 5


@pytest.mark.parametrize("limit", ["0", "10"])
def test_no_room(cache_folder, monkeypatch, limit):
    monkeypatch.setenv("NNCOMP_CACHE_BYTES", limit)
    assert load(adder(1)) == 2
    assert not list(cache_folder.iterdir())
    monkeypatch.setenv("NNCOMP_CACHE_BYTES", "4GB")
    with pytest.raises(nncomp.NncompError, match="whole number"):
        load(adder(1))


def test_a_folder_that_others_can_write_is_not_used(cache_folder, caplog):
    cache_folder.chmod(0o777)
    assert load(adder(1)) == 2
    assert not list(cache_folder.iterdir())
    assert "others may write" in caplog.text


def test_a_pipeline_of_the_users_is_not_cached(cache_folder):
    assert load(adder(1), passes=[]) == 2
    assert not list(cache_folder.glob("*.nnc"))


def test_processes_that_evict_each_others_entries():
    script = """
        import sys, nncomp
        from nncomp.tools import cache
        from nncomp.ir import Graph, ops
        x = ops.Input("x", "float32", (1,))
        for turn in range(12):
            number = turn * int(sys.argv[1]) % 3
            module = cache.load_compiled(Graph([x], {"y": x + number}), nncomp.cpu())
            assert module([1]).numpy() == number + 1
        print("right")
    """

    def process(step):
        return run_python(script, step, NNCOMP_CACHE_BYTES="100000")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(process, (1, 1, 2))) == ["right"] * 3


def test_webnn_uses_it(compilations):
    for _ in range(2):
        builder = (context := webnn.ML().create_context()).create_graph_builder()
        graph = builder.build({"y": builder.relu(builder.input("x", [2], "float32"))})
        assert context.compute(graph, {"x": np.float32([-1, 2])})["y"].tolist() == [0, 2]
    assert len(compilations) == 1


def test_torch_compile_uses_it(compilations):
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.Linear(4, 3).requires_grad_(False), torch.ones(2, 4)
    for freeze, change, count in ((0, 0, 1), (0, 1, 1), (1, 0, 2), (1, 0, 2), (1, 1, 3)):
        torch.compiler.reset()
        layer.bias += change
        fast = torch.compile(layer, backend="nncomp", options={"freeze": freeze})
        torch.testing.assert_close(fast(x), layer(x))
        assert len(compilations) == count
