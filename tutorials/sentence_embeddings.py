"""From sentences to embeddings with all-MiniLM-L6-v2, its pooling compiled into the model.

    pip install ".[tutorials]"
    python tutorials/sentence_embeddings.py

The first run downloads the model, 90 MB, from Hugging Face.
"""

import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nncomp
from nncomp import runtime
from nncomp.ir import ops

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

# 1. Import the published file. Its batch size and length are symbols, and stay so.
graph = nncomp.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
print(graph)

# 2. The file gives a vector for each token. A sentence's embedding is their mean, without the
#    padding, scaled to length 1. Values of a graph take ordinary operators, so append that.
states = graph.outputs["last_hidden_state"]
mask = next(value for value in graph.inputs if value.label == "attention_mask")
weights = ops.reshape(ops.cast(mask, "float32"), (*mask.shape, 1))
mean = ops.reduce(states * weights, "sum", [1]) / ops.reduce(weights, "sum", [1])
unit = mean / ops.Sqrt(ops.reduce(mean * mean, "sum", [2]))
graph = graph.with_outputs({"embedding": ops.reshape(unit, (unit.shape[0], unit.shape[2]))})

# 3. Compile once. Whoever loads the file needs only `nncomp.runtime` and NumPy.
with tempfile.TemporaryDirectory() as folder:
    nncomp.compile(graph).save(path := Path(folder, "minilm.nnc"))
    module = runtime.load_module(path)
print(module)

# 4. The one artifact serves any batch, and any length up to the model's 512 tokens.
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()
tokenizer.enable_truncation(512)


def embed(sentences: list[str]) -> np.ndarray:
    encoded = tokenizer.encode_batch(sentences)
    return module(
        input_ids=[each.ids for each in encoded],
        attention_mask=[each.attention_mask for each in encoded],
        token_type_ids=[each.type_ids for each in encoded],
    ).numpy()


documents = [
    "The central bank raised interest rates by a quarter of a point.",
    "Knead the dough, let it rise overnight, and bake it in a hot oven.",
    "A compiler turns source code into machine instructions.",
]
question = "How do I make bread?"
similarities = embed(documents) @ embed([question])[0]
print(f"\n{question}")
for similarity, document in sorted(zip(similarities, documents), reverse=True):
    print(f"{similarity:6.2f}  {document}")

assert similarities.argmax() == 1
# Padding takes no part: a sentence alone gives what it gives in a batch.
assert np.allclose(embed(documents[2:]), embed(documents)[2:], atol=1e-5)
