"""A lowered model: kernels to call in order, on memory that has been planned."""

from dataclasses import dataclass

import numpy as np

from nncomp.ir.dims import Dim
from nncomp.ir.guards import Guard
from nncomp.ir.kernel.statements import Kernel
from nncomp.ir.types import TensorType

Message = tuple[str | int, ...]  # text, and the positions of the error record's values within it


@dataclass(frozen=True)
class Place:
    """Where a tensor lives: which "input", "output", "weight" or "slot" of the arena."""

    space: str
    number: int


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    places: tuple[Place, ...]  # one for each of the kernel's buffers
    checks: tuple[Message, ...]
    name: str  # of the source node that it is built around
    ops: tuple[str, ...]
    flops: Dim
    bytes: Dim


@dataclass(frozen=True)
class Program:
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    guards: tuple[Guard, ...]
    weights: tuple[np.ndarray, ...]  # axes in memory order
    slots: tuple[tuple[Dim, ...], ...]  # for each, the bytes of the tensors that take turns in it
    steps: tuple[Step, ...]
