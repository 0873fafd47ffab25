"""Models straight from PyTorch: their error, and their time beside the ONNX route.

python benchmarks/from_torch.py [NAME ...]
"""

import sys

import numpy as np
import torch
import zoo
from scaling import runner, time_ratio

import nncomp


def compare(name):
    feeds = dict(np.load(zoo.build(name) / "inputs.npz"))
    model = zoo.first_output(zoo.TORCH_MODELS[name](), list(feeds))
    tensors = tuple(map(torch.from_numpy, feeds.values()))
    expected, through_onnx = model(*tensors), runner(name, feeds)
    module = nncomp.compile(model, example_inputs=tensors).load()
    compiled, cells, errors = torch.compile(model, backend="nncomp"), [], []
    for route, call in (
        ("direct", lambda: module(*feeds.values())),
        ("torch.compile", lambda: compiled(*tensors)),
    ):
        errors.append(float((torch.from_dlpack(call()) - expected).norm() / expected.norm()))
        cells.append(
            f"{route}: error {errors[-1]:.0e}, {time_ratio(through_onnx, call):.2f}x the time"
        )
    print(f"{name:21}", " | ".join(cells), flush=True)
    return np.max(errors) < 1e-4


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    sys.exit(not min(map(compare, sys.argv[1:] or zoo.TORCH_MODELS)))
