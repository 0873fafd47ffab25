"""The kinds of op. An op's kind is all that fusion and lowering need to give it a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask
from nncomp.ir.types import FLOATS, INT8S, NUMBERS, TensorType, integer_range
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import DTYPE_NAMES


def broadcast_shapes(node: Value, *shapes: Shape) -> Shape:
    """NumPy's rule, except that only a literal 1 stretches: other sizes are guarded to be equal."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                result[axis] = node.require_equal(result[axis], size, "the shapes do not broadcast")
    return tuple(result)


def broadcast_index(shape: Shape, index: Sequence[Dim]) -> Shape:
    """Where a tensor of `shape` is read for the result's `index`."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else position for size, position in zip(shape, trailing))


def common_dtype(node: Value, operands: Sequence[Value], allowed: Sequence[str] = FLOATS) -> str:
    node.require(len({x.dtype for x in operands}) == 1, "the operands must have one type")
    node.require(operands[0].dtype in allowed, f"{operands[0].dtype} is not allowed")
    return operands[0].dtype


def product_dtype(node: Value) -> str:
    if all(x.dtype in INT8S for x in node.operands):
        return "int32"
    return common_dtype(node, node.operands, NUMBERS)


def multiply_arrays(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.dtype.name not in INT8S:
        return left @ right
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64)  # exact, and fast


class Formula(Value):
    """Each element is a formula of a few operand elements, computed where it is read."""

    rereads: ClassVar[bool] = False  # whether many elements may read one element of an operand
    is_cheap: ClassVar[bool] = False  # whether an op that inlines it may compute it many times

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        raise NotImplementedError


class Elementwise(Formula):
    """The operands broadcast, and are read at the result's own index."""

    dtypes: ClassVar[Sequence[str]] = DTYPE_NAMES
    gives: ClassVar[str | None] = None  # the result's type, if not the operands'
    numpy: ClassVar[Callable]
    formula: ClassVar[Callable]

    def infer(self) -> TensorType:
        return TensorType(
            self.infer_dtype(), broadcast_shapes(self, *(x.shape for x in self.operands))
        )

    def _as_operand(self, name: str, given: Any) -> Value:
        """A number takes the type of the last operand that has one, as in `Maximum(x, 0)`."""
        typed = [x for x in self.arguments().values() if isinstance(x, Value)]
        if typed and isinstance(given, int | float | np.number | np.ndarray):
            return typed[-1].like(given)
        return super()._as_operand(name, given)

    def infer_dtype(self) -> str:
        dtype = common_dtype(self, self.operands, self.dtypes)
        return self.gives or dtype

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return self.__class__.numpy(*operands)

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        loaded = (kernel.load(x, broadcast_index(x.shape, index), mask) for x in self.operands)
        return self.combine(kernel, mask, *loaded)

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        return self.__class__.formula(*elements)


class View(Formula):
    """Only index arithmetic, which its readers do for it."""

    x: Value

    def source_index(self, index: Shape) -> Shape:
        raise NotImplementedError

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        return kernel.load(self.x, self.source_index(index), mask)


class Rearrangement(View):
    """A view that shows every element once, so that its producer can write straight through it."""

    def result_index(self, index: Shape) -> Shape:
        raise NotImplementedError


class Reduction(Value):
    """Each element combines one term for every index of `extents`."""

    rereads: ClassVar[bool] = True  # whether an operand element is in more than one term

    @property
    def combiner(self) -> str:
        """One of "sum", "product", "max" and "min"."""
        return "sum"

    @property
    def extents(self) -> Shape:
        raise NotImplementedError

    def term(self, kernel: KernelBuilder, index: Shape, inner: Shape, mask: Mask) -> Expr:
        raise NotImplementedError


def identity(combiner: str, dtype: str) -> int | float:
    """What a reduction over nothing gives."""
    if combiner in ("sum", "product"):
        return int(combiner == "product")
    limits = (-math.inf, math.inf) if dtype in FLOATS else (0, 1)
    return (integer_range(dtype) if "int" in dtype else limits)[combiner == "min"]


COMBINERS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": lambda a, b: a + b,
    "product": lambda a, b: a * b,
    "max": expressions.maximum,
    "min": expressions.minimum,
}


class Composite(Value):
    """Stays whole until a schedule is chosen. With no schedule, its decomposition runs."""

    def decompose(self) -> Value:
        raise NotImplementedError


class Scheduled(Value):
    """Brings its own loops. Its operands are in memory, or are views of what is."""

    rereads: ClassVar[bool] = True  # if not, its operands may be formulas as well

    def contiguous_axes(self) -> Sequence[int | None]:
        """For each operand, the axis along which it must be contiguous or constant, if any."""
        return [x.rank - 1 for x in self.operands]

    def vector_axis(self) -> int | None:
        """The axis of the result along which it stores vectors, unless any will do."""
        return self.rank - 1

    def inlined_operands(self) -> Sequence[Value]:
        """Operands that it would rather compute, if they only pad, or dwarf what they read."""
        return ()

    def arithmetic(self) -> str:
        """The type that it multiplies in."""
        return "float32"

    def flops(self) -> Dim:
        return 0

    def emit(self, kernel: KernelBuilder) -> None:
        raise NotImplementedError


class Serial(Scheduled):
    """A loop program, which may revisit its result. So nothing fuses after it."""

    rereads = False
    is_for_gpu: ClassVar[bool] = False

    def contiguous_axes(self) -> Sequence[int | None]:
        return [None] * len(self.operands)

    def vector_axis(self) -> None:
        return None
