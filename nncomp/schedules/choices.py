"""What a schedule is, and what tuning may decide for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nncomp.ir.target import Target
from nncomp.ir.value import Value


@dataclass(frozen=True)
class Choices:
    """None leaves a choice to the schedule's formula. Tuning caches store these fields by name."""

    vectors: int | None = None  # across the register tile
    rows: int | None = None  # down the register tile, at most
    block_rows: int | None = None  # that stay in the cache while the panels pass
    winograd: int | None = None  # the side of a tile of outputs, or 0 for direct convolution
    paired: int | None = None  # 1 for the paired step where the weights allow it, 0 for the plain
    # On a GPU, a block's tile has `block_rows` too, and `splits` blocks share its K.
    block_columns: int | None = None
    block_k: int | None = None
    splits: int | None = None
    schedule: str | None = None  # a name that `takes` accepts at any cost, in place of the others

    def takes(self, schedule: str, pays: bool) -> bool:
        return pays if self.schedule is None else self.schedule == schedule


# It takes a node, and gives its replacement or declines. Each op's schedules are tried in order, on
# float32 nodes and 8-bit products. Any other node runs as plain loops.
Schedule = Callable[[Any, Target, Choices], Value | None]
