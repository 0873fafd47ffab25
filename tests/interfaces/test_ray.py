"""Scoring columns, in this process and on a cluster."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from clusters import private_ray, two_nodes
from support import assert_close, graph_of, random_array, run_python, tensor

import nncomp
from nncomp import NncompError
from nncomp.examples import small_transformer
from nncomp.ir import ops, symbol

with private_ray():
    ray = pytest.importorskip("ray", reason="needs nncomp's `ray` extra")
    import pyarrow as pa
    import pyarrow.parquet as pq
    from ray.data.extensions import ArrowTensorTypeV2, ArrowVariableShapedTensorType

    from nncomp.ray import Predictor
    from nncomp.ray.parquet import Destination, Source

ROWS = 600


def doubler(*shape, dtype="float32"):
    return Predictor(nncomp.compile(graph_of(tensor("x", *shape, dtype=dtype) * 2)))


@pytest.mark.parametrize("batch", [symbol("n"), 1, 2])
def test_rows_of_any_length_keep_their_order(batch):
    table = pa.table({"id": list("abcde"), "x": [[1, 2], [3], [4, 5], [6, 7], []]})
    result = doubler(batch, symbol("m"))(table)
    assert result.to_pydict() == table.to_pydict() | {"y0": [[2, 4], [6], [8, 10], [12, 14], []]}


def test_each_way_to_store_a_matrix():
    predictor, data = doubler(symbol("n"), 2, 3), random_array((4, 2, 3))
    columns = (
        data.tolist(),
        data.reshape(4, 6).tolist(),
        pa.FixedSizeListArray.from_arrays(data.ravel(), 6),
        pa.FixedShapeTensorArray.from_numpy_ndarray(data),
    )
    for column in columns:
        assert (
            predictor(pa.table({"x": column}).slice(1))["y0"].to_pylist() == (2 * data[1:]).tolist()
        )
    assert_close(predictor({"x": data})["y0"], 2 * data)
    assert len(predictor(pa.table({"x": columns[0]}).slice(0, 0))) == 0


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"X": [[1, 2]]}, "column for the input 'x'"),
        ({"x": [[1, 2]], "y0": [0]}, "would replace a column"),
        ({"x": [[1, None]]}, "missing values"),
        ({"x": [[1, 2], None]}, "missing values"),
        ({"x": ["1 2"]}, "must hold int8"),
        ({"x": [[1, 300]]}, "cannot represent"),
        ({"x": [[1, 2.5]]}, "cannot represent"),
        ({"x": [[[1], [2, 3]]]}, "differ in length"),
        ({"x": [[1, 2, 3]]}, "'x'"),
    ],
)
def test_columns_that_do_not_fit(columns, cause):
    with pytest.raises(NncompError, match=cause):
        doubler(symbol("n"), 2, dtype="int8")(pa.table(columns))


def with_a_null(kind):
    """Three rows of two numbers, of which the last row lacks one."""
    flat = pa.array([1, 2, 3, 4, 5, None], pa.float32())
    rows = pa.FixedSizeListArray.from_arrays(flat, 2)
    if kind == "arrow":
        return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [2]), rows)
    if kind == "dictionary":
        return pa.ListArray.from_arrays([0, 2, 4, 6], flat.dictionary_encode("encode"))
    if kind == "view":
        return pa.ListViewArray.from_arrays([0, 2, 4], [2, 2, 2], flat)
    lists = pa.LargeListArray.from_arrays([0, 2, 4, 6], flat)
    if kind == "ray":
        own = ArrowTensorTypeV2((2,), pa.float32())
        return pa.ExtensionArray.from_storage(own, lists)
    own = ArrowVariableShapedTensorType(pa.float32(), 1)
    storage = pa.StructArray.from_arrays([lists, pa.array([[2]] * 3)], ["data", "shape"])
    return pa.ExtensionArray.from_storage(own, storage.cast(own.storage_type))


@pytest.mark.parametrize("kind", ["arrow", "dictionary", "view", "ray", "ragged"])
def test_a_null_inside_a_tensor(kind):
    predictor, table = doubler(symbol("n"), 2), pa.table({"x": with_a_null(kind)})
    with pytest.raises(NncompError, match="'x' has missing values"):
        predictor(table.slice(1))
    assert predictor(table.slice(0, 2))["y0"].to_pylist() == [[2, 4], [6, 8]]


def test_a_null_inside_nested_tensors_or_numpy_rows():
    predictor = doubler(symbol("n"), symbol("m"), 2)
    nested = pa.ListArray.from_arrays([0, 3], with_a_null("arrow"))
    masked = np.ma.masked_equal([[[1.0, 2.0]]], 2)
    for batch in (pa.table({"x": nested}), {"x": masked}, {"x": [[[1, None]]]}):
        with pytest.raises(NncompError, match="'x' has missing values"):
            predictor(batch)


def test_a_model_on_a_gpu(any_gpu):
    artifact = nncomp.compile(graph_of(tensor("x", symbol("n", 0, 9), 2) * 2), "cuda")
    assert Predictor(artifact)(pa.table({"x": [[1, 2]]}))["y0"].to_pylist() == [[2, 4]]


def test_a_model_that_mixes_its_rows_is_refused():
    with pytest.raises(NncompError, match="must be the batch"):
        Predictor(nncomp.compile(graph_of(ops.reduce(tensor("x", symbol("n"), 2), "sum", [0]))))


def test_folders_of_parquet_as_other_tools_leave_them(tmp_path):
    folder = tmp_path / "run=1" / "100% données #1"
    for day, columns in enumerate(
        [{"x": pa.array([1, 2, 3], "int8")}, {"x": [400], "note": ["a"]}]
    ):
        (folder / f"day={day}").mkdir(parents=True)
        pq.write_table(pa.table(columns), folder / f"day={day}" / "part.snappy.parquet")
    (folder / "_SUCCESS").touch()
    (folder / ".part.crc").touch()
    source = Source(str(folder))
    Destination(str(folder / "copy.parquet")).write(source.schema, source.batches(2))
    assert pq.ParquetFile(folder / "copy.parquet").read().to_pydict() == {
        "x": [1, 2, 3, 400],
        "day": [0, 0, 0, 1],
        "note": [None, None, None, "a"],
    }
    assert Source(str(folder / "day=0" / "part.snappy.parquet")).schema.names == ["x"]
    with pytest.raises(NncompError, match="exists already"):
        Destination(str(folder / "copy.parquet"))
    (folder / "rows.csv").write_text("x\n1\n2\n3\n4\n")
    with pytest.raises(NncompError, match=r"rows\.csv.*not a parquet file"):
        Source(str(folder))


@pytest.fixture
def job(tmp_path):
    """Writes model.nnc and the folder `rows`, and gives a check of the results."""
    nncomp.compile(small_transformer(1)).save(tmp_path / "model.nnc")
    random = np.random.default_rng(0)
    tokens = [random.integers(0, 1000, random.integers(1, 4)) for _ in range(ROWS)]
    table = pa.table({"id": range(ROWS), "tokens": tokens})
    pq.write_to_dataset(table, tmp_path / "rows", max_rows_per_file=50, row_group_size=50)

    def check(rows):
        module = nncomp.load_module(tmp_path / "model.nnc")
        assert sorted(row["id"] for row in rows) == list(range(ROWS))
        for row in rows:
            expected = module(tokens[row["id"]][None]).numpy()[0]
            assert_close(np.array(row["states"], np.float32), expected)

    return check


def batch(folder, *arguments):
    command = [Path(sys.executable).with_name("nncomp"), "batch", "model.nnc", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def test_two_nodes_and_a_worker_that_is_killed(job, tmp_path):
    class Doomed(Predictor):
        calls = 0

        def __call__(self, batch):
            self.calls += 1
            if self.calls == 5 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch) | {"threads": [self.module.threads] * len(batch["id"])}

    with two_nodes() as address:
        rows = ray.data.from_arrow(list(map(pq.read_table, (tmp_path / "rows").iterdir())))
        rows = rows.map_batches(
            Doomed,
            fn_constructor_args=[tmp_path / "model.nnc"],
            batch_size=16,
            num_cpus=1,
            compute=ray.data.ActorPoolStrategy(size=2),
        ).take_all()
        assert (tmp_path / "killed").exists()
        assert {row["threads"] for row in rows} == {1}
        job(rows)

        result = batch(tmp_path, "rows", "scores.parquet", "--address", address)
        assert result.returncode == 0, result.stderr
        assert f"{ROWS} of {ROWS} rows" in result.stderr
        job((scores := pq.read_table(tmp_path / "scores.parquet")).to_pylist())
        assert scores["id"].equals(pq.read_table(tmp_path / "rows")["id"])

        pq.write_table(pa.table({"tokens": [[1], [5000]]}), tmp_path / "bad.parquet")
        result = batch(tmp_path, "bad.parquet", "none", "--address", address)
        assert result.returncode == 1
        assert re.search("rows 0 to 1: .*5000", result.stderr.splitlines()[-1])
        assert not list((tmp_path / "none").iterdir())


@pytest.mark.parametrize("address", [[], ["--address", "local"]])
def test_its_own_ray_is_kept_to_this_machine(job, tmp_path, address):
    """Ray is not started: a stand-in for `ray.init` looks at what it would be started with."""
    script = """
        import importlib.abc, os, pathlib, sys
        from nncomp.cli import main

        def init(address, **options):
            from ray._common.usage import usage_lib
            from ray._private import ray_constants
            print(
                ray_constants.ENABLE_RAY_CLUSTER,
                usage_lib.usage_stats_enabled(),
                "://" in usage_lib._usage_stats_report_url(),
                "RAY_REDIS_ADDRESS" in os.environ,
                options["resources"],
                pathlib.Path("~/ray_bootstrap_config.yaml").expanduser().read_text(),
            )
            sys.exit(0)

        class Finder(importlib.abc.MetaPathFinder):
            def find_spec(self, name, *_):
                if name == "nncomp.ray.job":
                    sys.modules["ray"].init = init

        sys.meta_path.insert(0, Finder())
        main()"""
    (home := tmp_path / "home").mkdir()
    arguments = "batch", tmp_path / "model.nnc", tmp_path / "rows", "~/out.parquet", *address
    settings = {"RAY_USAGE_STATS_ENABLED": "1", "RAY_REDIS_ADDRESS": "unused", "HOME": str(home)}
    assert run_python(script, *arguments, **settings) == "False False False False {'TPU': 0} {}"
    assert not list(home.iterdir())


def test_the_command_starts_its_own_ray(job, tmp_path):
    cores = str(min(nncomp.load_module(tmp_path / "model.nnc").threads, 2))
    with private_ray():
        result = batch(tmp_path, "rows", "mes résultats", "--threads", cores)
        assert result.returncode == 0, result.stderr
        job(pq.read_table(tmp_path / "mes résultats").to_pylist())
        assert "not an empty folder" in batch(tmp_path, "rows", "mes résultats").stderr
        assert "no such file" in batch(tmp_path, "absent.parquet", "other").stderr
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            address = "{}:{}".format(*deaf.getsockname())
            assert "cannot reach" in batch(tmp_path, "rows", "other", "--address", address).stderr
