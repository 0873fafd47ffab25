"""Works out a call's sizes from the shapes that it is given, and checks them."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from nncomp.runtime.errors import InputError, check_message
from nncomp.runtime.formulas import Ranges, bounds, compute
from nncomp.runtime.session import UNBOUND

_RELATIONS = {"==": operator.eq, "<=": operator.le, ">=": operator.ge}
_MOST_REMEMBERED = 256
_FIRST_RANGE = 256  # of a size that grows. Each later one ends at twice the last.
Shapes = tuple[tuple[int, ...], ...]


class Sizes(NamedTuple):
    symbols: tuple[int, ...]
    ranges: Ranges  # one CUDA graph serves all calls whose symbols lie in these
    outputs: Shapes
    states: Shapes  # after the call, of those that it uses
    room: tuple[tuple[int, int], ...]  # for each of those, the bytes of it and of its next buffer


class SizeSolver:
    """A growing cache gives each call new shapes. Its layers have the same formulas, so each
    distinct one has a number, and is computed once."""

    def __init__(self, function: Mapping[str, Any]) -> None:
        self._function, self._growing = function, function.get("growing", ())
        self._terms: dict[str, tuple[int, Any]] = {}
        self._requirements = [
            (self._number(left), _RELATIONS[relation], self._number(right), check)
            for left, relation, right, check in function["requirements"]
        ]
        self._outputs = [list(map(self._number, x)) for x in function["output_shapes"]]
        uses = function.get("state_uses", ())
        self._states = [list(map(self._number, use["shape"])) for use in uses]
        self.solve = functools.lru_cache(_MOST_REMEMBERED)(self._solve)
        self._room = functools.lru_cache(_MOST_REMEMBERED)(functools.partial(_room, uses))

    def _number(self, term: Any) -> int:
        return self._terms.setdefault(repr(term), (len(self._terms), term))[0]

    def _solve(self, shapes: Shapes) -> Sizes:
        """`shapes` has the inputs', and then those of the states that the function reads."""
        symbols = {name: shapes[number][axis] for name, number, axis in self._function["symbols"]}
        values = [
            shapes[term["input"]][term["axis"]] if type(term) is dict else compute(term, symbols)
            for _, term in self._terms.values()
        ]
        for left, holds, right, check in self._requirements:
            if not holds(given := values[left], wanted := values[right]):
                is_axis = type(list(self._terms.values())[left][1]) is dict
                if not (is_axis and given == UNBOUND and holds is operator.eq):  # it fits any size
                    message = check_message(self._function["checks"][check], (given, wanted))
                    raise InputError(message)
        ranges = tuple(
            (name, _range_around(size) if name in self._growing else (size, size))
            for name, size in symbols.items()
        )
        outputs, states = (
            tuple([tuple([values[number] for number in shape]) for shape in listed])
            for listed in (self._outputs, self._states)
        )
        return Sizes(tuple(symbols.values()), ranges, outputs, states, self._room(ranges))


def _range_around(size: int) -> tuple[int, int]:
    end = max(1 << size.bit_length(), _FIRST_RANGE)
    return 0 if end == _FIRST_RANGE else end // 2, end - 1


def _room(uses: Any, ranges: Ranges) -> tuple[tuple[int, int], ...]:
    return tuple((bounds(x["bytes"], ranges)[1], bounds(x["next_bytes"], ranges)[1]) for x in uses)
