"""How a vector is printed: as a text for each lane, or as one tuple where that is shorter."""

from collections.abc import Sequence

from nncomp.codegen.cuda.indices import Indices
from nncomp.codegen.scalars import convert
from nncomp.ir.types import HALVES

Lanes = list[str]
_LONGEST_TUPLE = 16  # Python builds a much longer one as a list, which numba cannot follow


class Tuples:
    def __init__(self, indices: Indices) -> None:
        self._indices = indices
        self._lanes: dict[str, Lanes] = {}
        self._widened: dict[tuple[str, ...], Lanes] = {}  # so that narrowing them again is free

    def simple(self, lanes: Lanes) -> Lanes:
        """Under names that will not change, with each distinct lane computed once."""
        names = {
            text: text if self._indices.is_temporary(text) else self._indices.temporary(text)
            for text in dict.fromkeys(lanes)
        }
        return [names[text] for text in lanes]

    def packed(self, lanes: Lanes) -> str:
        """As one tuple; if they are whole tuples end to end, from those."""
        if len(lanes) == 1:
            return lanes[0]
        pieces = [text.removesuffix("[0]") for text in lanes if text.endswith("[0]")]
        if [text for name in pieces for text in self._lanes.get(name, [])] != lanes:
            starts = range(0, len(lanes), _LONGEST_TUPLE)
            pieces = [f"({', '.join(lanes[at : at + _LONGEST_TUPLE])},)" for at in starts]
        return " + ".join(pieces)

    def unpacked(self, name: str, count: int) -> Lanes:
        lanes = [f"{name}[{number}]" for number in range(count)] if count > 1 else [name]
        self._lanes[name] = lanes
        return lanes

    def call(self, text: str, count: int) -> Lanes:
        return self.unpacked(self._indices.temporary(text), count)

    def each(self, function: str, operands: Sequence[Lanes]) -> Lanes:
        listed = ", ".join(map(self.packed, operands))
        return self.call(f"each({function}, ({listed},))", max(map(len, operands)))

    def converted(self, lanes: Lanes, source: str, target: str) -> Lanes:
        if narrow := self._widened.get((target, *lanes)):
            return narrow
        if len(lanes) % 2 == 0 and source == "float32" and target in HALVES:
            return self.call(f"pairs_to_{target}({self.packed(lanes)})", len(lanes))
        if lanes[1:] and source in HALVES and target == "float32":
            self._widened[source, *(wide := self.each(f"from_{source}", [lanes]))] = lanes
            return wide
        return [convert(text, source, target) for text in lanes]
