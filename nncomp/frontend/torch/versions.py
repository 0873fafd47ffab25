"""Refuses a PyTorch whose private names, which the front end reads, may mean something else."""

import torch

from nncomp.runtime.errors import NncompError

SUPPORTED = ("2.13",)  # as the `torch` extra has it

if ".".join(torch.__version__.split(".")[:2]) not in SUPPORTED:
    raise NncompError(
        f"nncomp compiles models of PyTorch {' and '.join(SUPPORTED)}, and this is "
        f"{torch.__version__}. Install nncomp's `torch` extra, or export the model to ONNX"
    )
