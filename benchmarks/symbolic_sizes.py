"""Real models, each compiled once with symbolic sizes, against ONNX Runtime at many sizes.

python benchmarks/symbolic_sizes.py
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import zoo

import nncomp


def sentences(batch: int, length: int) -> zoo.Feeds:
    return zoo.tokens(batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


CASES = {
    "minilm": [
        sentences(*shape)
        for shape in (
            *((batch, 1 + 37 * batch % 512) for batch in range(1, 17)),
            *((1, length) for length in range(1, 513)),
            *itertools.product([2, 16], [1, 511, 512]),
        )
    ],
    "resnet50-symbolic": [
        {"pixel_values": zoo.normal(batch, 3, height, width)}
        for batch, height, width in (
            (1, 224, 224),
            (3, 97, 131),
            (2, 32, 32),
            (1, 1, 1),
            (1, 385, 64),
        )
    ],
    "bert-symbolic": [
        zoo.tokens(*shape) for shape in ((1, 1), (1, 128), (3, 17), (2, 511), (5, 64))
    ],
}


def worst_error(name: str) -> float:
    model = zoo.build(name) / "model.onnx"
    with tempfile.TemporaryDirectory() as folder:
        nncomp.compile(model).save(path := Path(folder, "model.nnc"))
        module = nncomp.load_module(path)
    session, errors = onnxruntime.InferenceSession(model), []
    for feeds in CASES[name]:
        actual, expected = module(**feeds).numpy(), session.run(None, feeds)[0]
        assert actual.shape == expected.shape
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    print(f"{module}\n  {len(errors)} sizes, worst relative error {np.max(errors):.0e}")
    if name == "minilm":
        try:
            module(**sentences(1, 513))
        except nncomp.NncompError as error:
            print(f"  length 513: {error}")
        else:
            return np.inf
    return float(np.max(errors))


if __name__ == "__main__":
    sys.exit(not np.max([worst_error(name) for name in CASES]) < 1e-4)
