"""Embed a data set of sentences with all-MiniLM-L6-v2 on Ray Data.

    pip install ".[hf,ray]"
    python tutorials/ray_embeddings.py

It starts Ray on this machine. With RAY_ADDRESS set, it runs on that cluster instead.
"""

import itertools

import numpy as np
import ray

import nncomp
from nncomp import tasks
from nncomp.ray import Predictor

# For a cluster of mixed CPUs, give a list of targets: each worker takes the best for its own.
artifact = nncomp.compile("hf://sentence-transformers/all-MiniLM-L6-v2")
who, what = ("The baker", "A pilot", "My cat"), ("bakes bread", "lands a plane", "sleeps")
rows = [{"text": f"{a} {b} at {hour}."} for a, b, hour in itertools.product(who, what, range(24))]

with ray.init(include_dashboard=False):
    # Each actor loads the model once, with as many threads as it has cores.
    embedded = ray.data.from_items(rows, override_num_blocks=4).map_batches(
        Predictor,
        fn_constructor_args=[ray.put(artifact)],
        batch_format="pyarrow",
        batch_size=32,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=2),
    )
    results = embedded.take_all()

wanted = tasks.load(artifact).embed(question := "Who is flying the aircraft?")
best = results[np.argmax([row["embedding"] @ wanted for row in results])]["text"]
print(f"Of {len(results)} sentences, the nearest to {question!r} is {best!r}")
assert len(results) == len(rows) and best.startswith("A pilot lands a plane")
