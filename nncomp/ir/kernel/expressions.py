"""Pure expressions over scalars and vectors. A scalar operand stands for every lane.

There is no vector index: an offset is a Dim, and is a vector when it holds `lane(width)`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.types import bits


@functools.cache
def lane(width: int) -> Dim:
    """The lane number, from 0 to `width` - 1."""
    return dims.of(dims.Symbol("lane", 0, width - 1, width)) if width > 1 else 0


def is_contiguous(offset: Dim) -> bool:
    """Whether the lanes of an offset address neighbouring elements, in order. A scalar's does."""
    return dims.lanes(offset - lane(dims.lanes(offset))) == 1


def short_stride(offset: Dim) -> int | None:
    """The step from lane to lane, if they are not contiguous but lie in a few whole vectors."""
    if (lanes := dims.lanes(offset)) == 1:
        return None
    ((own, _),) = dims.terms(lane(lanes))
    stride = next((factor for monomial, factor in dims.terms(offset) if monomial == own), 0)
    fits = stride in (-1, 2, 3, 4) and dims.lanes(offset - stride * lane(lanes)) == 1
    return stride if fits else None


@dataclass(frozen=True, eq=False)
class Buffer:
    """Flat memory. No buffer that a kernel writes overlaps another."""

    name: str
    dtype: str
    swizzled: bool = False  # as `wgmma` reads it: bits 7 to 9 of an address flip its bits 4 to 6


def _binary(primitive: str, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        return apply(primitive, other, self) if reflected else apply(primitive, self, other)

    return method


@dataclass(frozen=True, eq=False)
class Expr:
    dtype: str
    lanes: int

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shift_left"), _binary("shift_right")
    __lt__, __gt__ = _binary("less"), _binary("less", reflected=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", reflected=True)
    equals = _binary("equal")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel expression has no value yet; use select() or kernel.when()")

    def is_nan(self) -> Expr:
        return ~self.equals(self)

    def cast(self, dtype: str) -> Expr:
        """Convert the value. Floats truncate and saturate to integers; integers wrap."""
        return self if dtype == self.dtype else Apply(dtype, self.lanes, "cast", (self,))

    def bitcast(self, dtype: str) -> Expr:
        """The same bits, in as many lanes as they fill."""
        return Apply(dtype, self.lanes * bits(self.dtype) // bits(dtype), "bitcast", (self,))


Operand: TypeAlias = Expr | int | float
Mask: TypeAlias = Expr | None  # None lets every lane through


@dataclass(frozen=True, eq=False)
class Literal(Expr):
    value: int | float


@dataclass(frozen=True, eq=False)
class Index(Expr):
    dim: Dim


@dataclass(frozen=True, eq=False)
class Variable(Expr):
    name: str


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """Lanes that `mask` excludes touch no memory, and hold anything."""

    buffer: Buffer
    offset: Dim
    mask: Mask


@dataclass(frozen=True, eq=False)
class LoadMatrices(Expr):
    """On a GPU, `ldmatrix`: a warp reads four 8 x 8 matrices, each thread naming one row."""

    buffer: Buffer
    offset: Dim
    transposed: bool


@dataclass(frozen=True, eq=False)
class DescribeMatrices(Expr):
    """On a GPU, each lane is `wgmma`'s descriptor of the matrix at an offset of a swizzled buffer.
    The matrix has rows of 64 elements, and its next 64 columns lie `panel` elements further on."""

    buffer: Buffer
    offset: Dim
    panel: int


@dataclass(frozen=True, eq=False)
class Pick(Expr):
    """A vector made of one lane of each source. On a CPU, they are one or two of one length."""

    sources: tuple[tuple[Expr, int], ...]


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A primitive. `libm.NAME` calls that C function on each lane; `across.P` combines the lanes
    with P. Integer `div` and `rem` truncate, and must not meet a zero or overflow."""

    primitive: str
    arguments: tuple[Expr, ...]
    on_gpu: Expr | None = None  # one instruction, which a GPU runs in place of the whole formula


def literal(value: int | float, dtype: str = "float32") -> Expr:
    return Literal(dtype, 1, value)


def index(dim: Dim) -> Expr:
    return Index("int64", dims.lanes(dim), dim)


def apply(primitive: str, *operands: Operand) -> Expr:
    """Python numbers take the type of the expressions beside them."""
    typed = operands[primitive == "select" :]
    dtype = next((x.dtype for x in typed if isinstance(x, Expr)), "float32")
    assert all(x.dtype == dtype for x in typed if isinstance(x, Expr)), f"{primitive} mixes types"
    arguments = tuple(x if isinstance(x, Expr) else literal(x, dtype) for x in operands)
    result = "bool" if primitive in ("equal", "less", "less_equal") else dtype
    return Apply(result, max(x.lanes for x in arguments), primitive, arguments)


def with_gpu_instruction(formula: Expr, primitive: str, *operands: Operand) -> Expr:
    assert isinstance(formula, Apply)
    usable = formula.dtype == "float32"
    return replace(formula, on_gpu=apply(primitive, *operands)) if usable else formula


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    return apply("select", condition, if_true, if_false)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """a * b + c, in one instruction where the target has it."""
    if isinstance(c, Expr) and "int" in c.dtype:
        return c + apply("mul", a, b)
    return apply("fma", a, b, c)


def dot(kind: str, left: Expr, right: Expr, total: Expr) -> Expr:
    """`total` plus the products of the narrow elements in two 32-bit words, lane by lane.

    `kind` is the type of the left elements (see `DOT_EXTENSIONS`), or x86's "pmaddubsw". With
    "pairs", that instruction's two sums are added to the 16-bit halves of `total`, which wrap.
    """
    return Apply(total.dtype, total.lanes, f"dot.{kind}", (left, right, total))


def mma(dtype: str, left: Expr, right: Expr, total: Expr) -> Expr:
    """On a GPU, a warp's 16 x 16 `total` plus the product of two loads of matrices."""
    return Apply(total.dtype, total.lanes, f"mma.{dtype}", (left, right, total))


def wgmma(
    dtype: str, transposed: bool, first: bool, lefts: Expr, rights: Expr, total: Expr
) -> Expr:
    """On a GPU, four warps start to add the products of pairs of matrices to a `total` of 64 rows,
    or to replace it if they are the `first`. The right ones are described; the left ones too, or
    are words in registers, four to each. The result may be read only through `await_product`."""
    primitive = [
        "wgmma",
        dtype,
        *(["transposed"] if transposed else []),
        "first" if first else "add",
    ]
    return Apply(total.dtype, total.lanes, ".".join(primitive), (lefts, rights, total))


def await_product(total: Expr, pending: int) -> Expr:
    """The sums of a `wgmma`, after which `pending` others were started."""
    return apply(f"await_product.{pending}", total)


def unpack(width: int, words: Expr, zero: Expr) -> Expr:
    """On a GPU, the unsigned `width`-bit integers in `words`, less a whole `zero`, as floats."""
    return Apply("float32", words.lanes * 32 // width, f"unpack.{width}", (words, zero))


def pick(sources: Sequence[tuple[Expr, int]]) -> Expr:
    return Pick(sources[0][0].dtype, len(sources), tuple(sources))


def shuffle(value: Expr, distance: int) -> Expr:
    """On a GPU, the 32 bits of the thread whose number is this one's xor `distance`."""
    return Apply(value.dtype, 1, "shuffle", (value, literal(distance, "int32")))


def uniform(value: Expr) -> Expr:
    """On a GPU, 32 bits on which a warp agrees. Once the assembler knows that, it computes with
    them once for the warp, in the registers that `wgmma` takes its descriptors from."""
    return apply("gpu.uniform", value)


def across_lanes(primitive: str, vector: Expr) -> Expr:
    """The lanes combined by "sum", "product", "max" or "min". The last two keep a NaN."""
    return vector if vector.lanes == 1 else Apply(vector.dtype, 1, f"across.{primitive}", (vector,))


def any_lane(condition: Expr) -> Expr:
    return across_lanes("max", condition.cast("uint8")).cast("bool")


def maximum(a: Expr, b: Operand) -> Expr:
    """NaN if either is."""
    return with_gpu_instruction(_keeping_nan(a, b, Expr.__lt__), "gpu.maximum", a, b)


def minimum(a: Expr, b: Operand) -> Expr:
    return with_gpu_instruction(_keeping_nan(a, b, Expr.__gt__), "gpu.minimum", a, b)


def _keeping_nan(a: Expr, b: Operand, loses: Callable[[Expr, Operand], Expr]) -> Expr:
    if isinstance(a, Literal) and isinstance(b, Expr):
        a, b = b, a
    chosen = select(loses(a, b), b, a)  # one instruction, which keeps a NaN in `a`
    if "float" not in a.dtype or not isinstance(b, Expr):
        return chosen
    if isinstance(b, Literal) and b.value == b.value:
        return chosen
    return select(b.is_nan(), math.nan, chosen)  # with `b` for the NaN, LLVM would merge the two


def below(position: Dim, limit: Dim, width: int = 1) -> Mask:
    """The mask for `position < limit`: None if that is certain, and a scalar if lanes agree.

    Where it can, it gives each aligned run of `width` lanes one answer.
    """
    if width > 1 and limit % width == 0:
        position, limit = position // width, limit // width
    if dims.at_most(position + 1, limit):
        return None
    difference = position - limit
    if dims.lanes(whole := difference // dims.lanes(difference)) == 1:
        difference = whole
    return index(difference) < 0


def indices_in(mask: Mask) -> list[Dim]:
    if isinstance(mask, Apply):
        return [dim for argument in mask.arguments for dim in indices_in(argument)]
    return [mask.dim] if isinstance(mask, Index) else []


def both(*masks: Mask) -> Mask:
    combined = None
    for mask in masks:
        if mask is not None:
            combined = mask if combined is None else combined & mask
    return combined


def masked(mask: Mask, value: Expr, otherwise: Operand) -> Expr:
    return value if mask is None else select(mask, value, otherwise)
