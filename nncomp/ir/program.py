"""A lowered model: functions over one pool of weights. Each calls kernels on planned memory."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.guards import Guard
from nncomp.ir.kernel.kernel import Access, Kernel
from nncomp.ir.types import TensorType
from nncomp.runtime.memory import ALIGNMENT as ALIGNMENT  # bytes, of each weight and each slot
from nncomp.runtime.memory import aligned_bytes, round_up

Message = tuple[str | int, ...]  # text, and the positions of the error record's values within it


@dataclass(frozen=True)
class Place:
    """Where a tensor lives: which "input", "output" or "slot" of the arena, or which "state" or
    its "next" buffer. For a "weight", the number is its offset in the pool."""

    space: str
    number: int


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    places: tuple[Place, ...]  # one for each of the kernel's buffers
    checks: tuple[Message, ...]
    name: str  # of the source node that it is built around
    ops: tuple[str, ...]
    arithmetic: str  # the type that it multiplies in
    flops: Dim
    bytes: Dim
    binds: Dim | None = None  # the size that its result gives; such a step ends a segment

    @property
    def written(self) -> list[Place]:
        return [x for x, access in zip(self.places, self.kernel.access) if Access.WRITE in access]


@dataclass(frozen=True, eq=False)
class State:
    """What a session keeps between calls. Its type's symbols only name its axes."""

    type: TensorType
    start: tuple[int, ...]  # its first sizes, with UNBOUND for those that the first call gives
    initial: np.ndarray | None  # in place of zeros


@dataclass(frozen=True)
class StateUse:
    label: str
    number: int  # among the program's states
    before: TensorType | None  # if the function reads it
    after: TensorType | None  # if the function replaces it
    in_place: bool


@dataclass(frozen=True, eq=False)
class Function:
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    guards: tuple[Guard, ...]
    slots: tuple[tuple[Dim, ...], ...]  # for each, the bytes of the tensors that share it
    slot_segments: tuple[int, ...]  # a segment gets its memory once the earlier ones have run
    steps: tuple[Step, ...]
    is_random: bool = False  # then the last input is the RandomState, which the runtime supplies
    states: tuple[StateUse, ...] = ()
    # If the call fails at the numbered step or later, these put back what it overwrote, in order.
    undoing: tuple[tuple[int, Step], ...] = ()

    @functools.cached_property
    def given(self) -> list[tuple[str, TensorType]]:
        """What a call starts from, as messages name it: the inputs, and the states it reads."""
        inputs = [(f"input {name!r}", declared) for name, declared in self.inputs.items()]
        return inputs + [(f"state {x.label!r}", x.before) for x in self.states if x.before]

    @functools.cached_property
    def input_symbols(self) -> list[Symbol]:
        return dims.symbols(*(size for _, declared in self.given for size in declared.shape))

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        """In the order in which they become known."""
        bound = (step.binds for step in self.steps if step.binds is not None)
        return dims.symbols(*map(dims.of, self.input_symbols), *bound)

    @property
    def all_steps(self) -> list[Step]:
        return [*self.steps, *(step for _, step in self.undoing)]

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(step.kernel for step in self.all_steps))


@dataclass(eq=False, kw_only=True)
class Driver(Kernel):
    """This kernel has no phases: it runs a Loop, by calling the function that is its body."""

    bodies: list[Function]
    operands: list[tuple[int, TensorType]]  # each with the number of its buffer
    results: list[tuple[int, TensorType]]
    states: int

    @property
    def digest(self) -> str:
        names = (kernel.name for body in self.bodies for kernel in body.kernels)
        return hashlib.sha256(" ".join([super().digest, *names]).encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class Program:
    functions: dict[str, Function]
    weights: tuple[np.ndarray, ...]  # axes in memory order
    states: dict[str, State]
    initial: dict[str, int]  # for a state that does not start as zeros, its offset in the weights

    @property
    def main(self) -> Function:
        return next(iter(self.functions.values()))


def aligned_offsets(weights: Sequence[np.ndarray]) -> list[int]:
    """Where each starts when they lie in a row, and where the row ends."""
    sizes = (round_up(weight.nbytes, ALIGNMENT) for weight in weights)
    return list(itertools.accumulate(sizes, initial=0))


def joined(weights: Sequence[np.ndarray]) -> np.ndarray:
    """The bytes of that row, with zeros in its gaps."""
    offsets = aligned_offsets(weights)
    whole = aligned_bytes(offsets[-1])
    for weight, (start, end) in zip(weights, itertools.pairwise(offsets)):
        whole[start : start + weight.nbytes].view(weight.dtype).reshape(weight.shape)[...] = weight
        whole[start + weight.nbytes : end] = 0
    return whole
