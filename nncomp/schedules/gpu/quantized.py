"""Weights of 4 or 8 bits, which stay packed in memory. A product widens them as it reads."""

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, lane
from nncomp.ir.ops.kinds import Formula, broadcast_index
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value


class UnpackWeights(Formula):
    """[columns, depth]: `(integer - zero) * scale`, with a scale for each block along the depth."""

    words: Value  # [columns, depth * bits / 32], with the first integer in the lowest bits
    scales: Value  # [columns, blocks]
    zeros: Value  # likewise, or a scalar
    bits: int
    element_type: str
    is_cheap = True

    @property
    def block(self) -> int:
        return dims.static((self.shape[1] // self.scales.shape[1],))[0]

    def infer(self) -> TensorType:
        columns, words = self.words.shape
        return TensorType(self.element_type, (columns, words * 32 // self.bits))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        words, scales, zeros = operands
        integers = words[..., None] >> np.arange(0, 32, self.bits, dtype="u4") & 2**self.bits - 1
        blocks = integers.reshape(*scales.shape, -1).astype(np.float32)
        return ((blocks - zeros[..., None]) * scales[..., None]).reshape(len(words), -1)

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        (column, depth), per_word = index, 32 // self.bits
        lanes = dims.lanes(depth)
        first = depth - lane(lanes)
        aligned = first % per_word == lanes % per_word == 0 and dims.lanes(first) == 1
        scale, zero = (
            kernel.load(x, broadcast_index(x.shape, (column, depth // self.block)), mask)
            for x in (self.scales, self.zeros)
        )
        zero = zero.cast("float32")
        if aligned and zero.lanes == scale.lanes == 1 and (mask is None or mask.lanes == 1):
            places = first // per_word + lane(lanes // per_word)
            words = kernel.load(self.words, (column, places), mask)
            steps = expressions.unpack(self.bits, words, zero)
        else:
            word = kernel.load(self.words, (column, depth // per_word), mask)
            shift = expressions.index(depth % per_word * self.bits).cast("uint32")
            steps = (word >> shift & 2**self.bits - 1).cast("float32") - zero
        return (steps * scale).cast(self.dtype).cast("float32")


def packed_weights(node: QuantizedMatMul, dtype: str, unit: int) -> Value | None:
    """Its [depth, columns] weights as `dtype`, with zeros up to a multiple of `unit` in depth."""
    if not all(isinstance(x, ops.Constant) for x in node.operands[1:]):
        return None
    integers, scales, zeros = (x.evaluate() for x in node.operands[1:])
    _, block, columns = integers.shape
    extra = [(0, -len(integers) % max(unit // block, 1)), (0, 0), (0, 0)]
    by_column = np.ascontiguousarray(np.pad(integers, extra).reshape(-1, columns).T)
    bits = max(node.bits, 4)
    packed = by_column[:, ::2] | by_column[:, 1::2] << 4 if bits == 4 else by_column
    with np.errstate(over="ignore"):
        scales = narrow if np.array_equal(narrow := scales.astype(np.float16), scales) else scales
    scale_table, zero_table = (
        ops.Constant(np.pad(x, extra)[:, 0].T if x.ndim else x) for x in (scales, zeros)
    )
    weights = UnpackWeights(ops.Constant(packed.view("u4")), scale_table, zero_table, bits, dtype)
    return ops.swap_last_axes(weights)
