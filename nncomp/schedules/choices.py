"""What tuning may decide for one node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Choices:
    """None leaves a choice to the schedule's formula. Tuning caches store these fields by name."""

    vectors: int | None = None  # across the register tile
    rows: int | None = None  # down the register tile, at most
    block_rows: int | None = None  # that stay in the cache while the panels pass
    winograd: int | None = None  # the side of a tile of outputs, or 0 for direct convolution
