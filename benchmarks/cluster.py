"""`nncomp batch` embeds rows with MiniLM on two nodes, and a worker is killed part-way.

python benchmarks/cluster.py [ROWS]
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from clusters import private_ray, two_nodes

import nncomp

with private_ray():
    from nncomp.ray import Predictor

TEXT = "a compiler turns the graph of a network into fast machine code for any shape"


def on_cluster(folder, address, killing):
    output = folder / f"output-{killing}.parquet"
    command = [Path(sys.executable).with_name("nncomp"), "batch", "model.nnc", "rows.parquet"]
    start = time.perf_counter()
    command += [output, "--address", address]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as job:
        progress = (line for line in job.stderr if line.endswith(" rows\n"))
        if killing:
            reached = next(itertools.islice(progress, 6, None)).strip()
            kill = ["pkill", "-KILL", "--session", "0", "--oldest", "--full", "^ray::_predict"]
            while subprocess.run(kill).returncode:  # no worker has that title between tasks
                assert job.poll() is None, "no worker was killed"
            print(f"killed a worker after {reached}")
        log = job.stderr.read()
    assert not job.returncode, log
    return pq.read_table(output), time.perf_counter() - start


def embeddings(table):
    return np.stack(table["embedding"].to_numpy())


def main(folder, count):
    random, words = np.random.default_rng(0), TEXT.split()
    sentences = [" ".join(random.choice(words, random.integers(6, 14))) for _ in range(count)]
    table = pa.table({"text": sentences, "id": range(count)})
    pq.write_table(table, folder / "rows.parquet")
    nncomp.compile("hf://sentence-transformers/all-MiniLM-L6-v2").save(folder / "model.nnc")

    predictor, start = Predictor(folder / "model.nnc"), time.perf_counter()
    expected = embeddings(
        pa.concat_tables(predictor(table.slice(x, 32)) for x in range(0, count, 32))
    )
    print(f"one process: {time.perf_counter() - start:.0f} s")
    with two_nodes() as address:
        for killing in (False, True):
            result, seconds = on_cluster(folder, address, killing)
            assert result["id"].to_pylist() == list(range(count)), "rows were lost or repeated"
            difference = np.abs(embeddings(result) - expected).max()
            print(
                f"two nodes: {seconds:.0f} s, {count:,} rows, largest difference {difference:.0e}"
            )
            assert difference < 1e-5


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 20_000)
