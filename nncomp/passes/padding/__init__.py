"""Spends no time on padding: per-token ops run on the tokens that matter, packed into one matrix.

    [batch, length, ...] -> pack -> [tokens, ...] per-token ops and PackedAttention -> unpack

Which tokens matter is worked out in each call, from attention's own masks and from what the ops at
the exits read (`spans.py`). So no result changes, whatever the masks hold. Structure decides only
whether the graph has such a region at all (`packing.py`).
"""

from nncomp.passes.padding.outputs import padding_notes, with_zeros_at_padding
from nncomp.passes.padding.packing import skip_padding

__all__ = ["padding_notes", "skip_padding", "with_zeros_at_padding"]
