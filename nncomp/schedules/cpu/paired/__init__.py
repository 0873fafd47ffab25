"""Float32 products above the FMA peak, by Winograd's inner product (1968).

    a0*b0 + a1*b1 = (a0 + b1) * (a1 + b0) - a0*a1 - b0*b1

Summed over the depth, the last two terms belong to a row and to a column, so they cost nearly
nothing. The additions run on adders that a plain product leaves idle.

The sums mix the operands, so the error follows |a| * |b|, the norms of a whole row and column, and
not the terms. `weights` and `rows` scale both to one size, by powers of two. They also measure how
dense each is, and a tile is paired only if that proves its terms to be large beside those norms.
"""

from nncomp.schedules.cpu.paired.matmul import PairedMatMul
from nncomp.schedules.cpu.paired.schedule import paired_matmul, paired_product

__all__ = ["PairedMatMul", "paired_matmul", "paired_product"]
