"""Embed a data set of sentences with all-MiniLM-L6-v2 on Ray Data.

    pip install ".[tutorials,ray]"
    python tutorials/ray_embeddings.py

It starts Ray on this machine. With RAY_ADDRESS set, it runs on that cluster instead.
"""

import itertools

import numpy as np
import ray
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nncomp
from nncomp.ir import ops
from nncomp.ray import Predictor

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def compile_embedder(target="cpu"):
    """The mean of the tokens' vectors. No row is padded, so there is nothing to mask."""
    graph = nncomp.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    mean = ops.reduce(graph.outputs["last_hidden_state"], "mean", [1])
    embedding = ops.reshape(mean, (mean.shape[0], mean.shape[2]))
    return nncomp.compile(graph.with_outputs({"embedding": embedding}), target)


def tokenized(sentences):
    """A row for each sentence, with a column for each of the model's inputs."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    return [
        {
            "text": text,
            "input_ids": encoded.ids,
            "attention_mask": encoded.attention_mask,
            "token_type_ids": encoded.type_ids,
        }
        for text, encoded in zip(sentences, tokenizer.encode_batch(sentences))
    ]


if __name__ == "__main__":
    # For a cluster of mixed CPUs, give a list of targets: each worker takes the best for its own.
    artifact = compile_embedder()
    who, what = ("The baker", "A pilot", "My cat"), ("bakes bread", "lands a plane", "sleeps")
    rows = tokenized(
        [f"{a} {b} at {hour}." for a, b, hour in itertools.product(who, what, range(24))]
    )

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

    module = artifact.load()
    (question,) = tokenized(["Who is flying the aircraft?"])
    wanted = module.run({x.name: [question[x.name]] for x in module.inputs})["embedding"].numpy()[0]
    vectors = np.stack([row["embedding"] for row in results])
    best = results[np.argmax(vectors @ wanted / np.linalg.norm(vectors, axis=1))]["text"]
    print(f"Of {len(results)} sentences, the nearest to {question['text']!r} is {best!r}")
    assert len(results) == len(rows) and best.startswith("A pilot lands a plane")
