"""`nncomp batch` embeds rows with MiniLM on two nodes, and a worker is killed part-way.

python benchmarks/cluster.py [ROWS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

sys.path += [str(Path(__file__).parents[1] / name) for name in ("tests", "tutorials")]
from clusters import private_ray, two_nodes

with private_ray():
    from ray_embeddings import compile_embedder, tokenized

from nncomp.ray import Predictor

TEXT = "a compiler turns the graph of a network into fast machine code for any shape"


def workers():
    listed = subprocess.run(["pgrep", "-f", r"^ray::MapWorker.*Predictor"], capture_output=True)
    return listed.stdout.decode().split()


def on_cluster(folder, address, killing):
    output = folder / f"output-{killing}"
    command = [Path(sys.executable).with_name("nncomp"), "batch", "model.nnc", "rows.parquet"]
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        command += [output, "--address", address]
        job = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    while killing and not any(output.glob("*")) and job.poll() is None:
        time.sleep(0.05)
    if killing:
        parts, victim = len(list(output.glob("*"))), workers()[0]
        subprocess.run(["kill", "-KILL", victim], check=True)
    if job.wait():
        sys.exit((folder / "log").read_text())
    seconds = time.perf_counter() - start
    if killing:
        print(f"killed a worker after {parts} of {len(list(output.glob('*')))} files")
    return pq.read_table(output).sort_by("id"), seconds


def embeddings(table):
    return np.stack(table["embedding"].to_numpy())


def main(folder, count):
    random, words = np.random.default_rng(0), TEXT.split()
    sentences = [" ".join(random.choice(words, random.integers(6, 14))) for _ in range(count)]
    table = pa.Table.from_pylist(tokenized(sentences)).append_column("id", [range(count)])
    pq.write_table(table, folder / "rows.parquet")
    compile_embedder().save(folder / "model.nnc")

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
