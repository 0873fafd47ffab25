"""Finds the blocks that a graph repeats in a row, such as the layers of an encoder."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

_LONGEST_BLOCK = 500


@dataclass(frozen=True)
class Repeat:
    start: int
    length: int
    count: int

    @property
    def end(self) -> int:
        return self.start + self.length * self.count


def find_repeats(kinds: Sequence[Hashable], sources: Sequence[Sequence[int]]) -> list[Repeat]:
    """Nodes are in order, each with the positions that it reads. Blocks match if their kinds do,
    and if each edge either moves along with the block or comes from one shared node."""
    numbers: dict[Hashable, int] = {}
    tokens = np.array(
        [numbers.setdefault((x, len(s)), len(numbers)) for x, s in zip(kinds, sources)]
    )
    edges = np.array([[*listed[:6], *[-1] * (6 - len(listed))] for listed in sources])
    runs: list[Repeat] = []
    for length in range(1, min(_LONGEST_BLOCK, len(kinds) // 2) + 1):
        moved = edges[length:] - edges[:-length]
        same = (tokens[length:] == tokens[:-length]) & ((moved == 0) | (moved == length)).all(1)
        starts, ends = np.flatnonzero(np.diff(same, prepend=False, append=False)).reshape(-1, 2).T
        counts = (ends - starts) // length + 1
        worthwhile = (counts - 1) * length >= 3
        runs += (
            Repeat(int(a), length, int(n)) for a, n in zip(starts[worthwhile], counts[worthwhile])
        )
    taken, chosen = np.zeros(len(kinds), bool), []
    for run in sorted(runs, key=lambda run: (run.length * (1 - run.count), run.length)):
        if run.count > 2 and taken[run.start]:  # neighbouring stages may share a few nodes
            run = Repeat(run.start + run.length, run.length, run.count - 1)
        if not taken[run.start : run.end].any():
            taken[run.start : run.end] = True
            chosen.append(run)
    return chosen
