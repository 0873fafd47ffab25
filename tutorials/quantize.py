"""Quantise all-MiniLM-L6-v2, and see what that saves and what it loses.

    pip install ".[tutorials]"
    python tutorials/quantize.py

The first run downloads the model, 90 MB, from Hugging Face. docs/quantization.md is the guide.
"""

import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nncomp

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCE = "Knead the dough, let it rise overnight, and bake it in a hot oven until it is brown."

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.no_padding()
ids = np.array([tokenizer.encode(SENTENCE).ids])
inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
graph = nncomp.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), shapes={"input_ids": ids.shape})


def measure(label: str, **options: object) -> tuple[np.ndarray, int]:
    """The sentence's embedding, at length 1, and the size of the artifact."""
    with tempfile.TemporaryDirectory() as folder:
        nncomp.compile(graph, **options).save(path := Path(folder, "minilm.nnc"))
        module, size = nncomp.load_module(path), path.stat().st_size
    seconds = module.time_evaluator("main", nncomp.cpu(), repeat=3)(*inputs.values()).median
    print(f"{label:24} {size / 1e6:5.1f} MB {seconds * 1e3:6.2f} ms")
    mean = module(**inputs).numpy()[0].mean(0)
    return mean / np.linalg.norm(mean), size


# 1. One option, and no data. Inputs and outputs keep their types.
exact, full_size = measure("float32")
int8, size = measure("int8", quantize="int8")

# 2. Four bits suit large language models. A small encoder loses more, and gains no speed.
int4, _ = measure("int4", quantize="int4")

# 3. Layers are named as in the model. A module's name stands for all that is inside it.
mixed, _ = measure("int4, half in float", quantize="int4", keep_float=["*/output/dense"])

print(f"Cosines to float32: {int8 @ exact:.4f}, {int4 @ exact:.4f} and {mixed @ exact:.4f}")
assert size < 0.3 * full_size and int8 @ exact > 0.997
assert mixed @ exact > int4 @ exact > 0.9
