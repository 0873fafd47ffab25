"""The ops that fail a run because of its data, whether or not an output reads that data."""

import numpy as np

from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, masked
from nncomp.ir.ops.elementwise import cast
from nncomp.ir.ops.kinds import Elementwise
from nncomp.ir.ops.memory import Bind
from nncomp.ir.ops.reductions import reduce
from nncomp.ir.ops.views import reshape
from nncomp.ir.value import Value
from nncomp.runtime.errors import InputError


class Fail(Elementwise):
    """A true element fails the run with `message`. So the result is all zeros."""

    x: Value
    message: str
    dtypes, gives = ("bool",), "int64"

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        if operands[0].any():
            raise InputError(f"{self.describe()}: {self.message}")
        return operands[0]

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        kernel.check(self, masked(mask, elements[0], False), self.message)
        return elements[0].cast("int64")


class Check(Bind):
    """Has a Fail computed. Among a graph's `binds` it survives every pass, yet gives no size."""

    gives_size = False


def check(flags: Value, message: str) -> Check:
    """A node for a graph's `binds`, which fails the run if any of the flags is true."""
    flags = cast(flags, "bool")
    any_true = reduce(flags, "max", range(flags.rank)) if flags.type.size != 1 else flags
    return Check(Fail(reshape(any_true, ()), message))
