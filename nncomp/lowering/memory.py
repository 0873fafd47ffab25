"""Plans memory: intermediate tensors take turns in the slots of one arena.

Sizes may be symbolic, so a slot is not an offset. On entry, each slot gets the size of its largest
tensor, and the slots are laid end to end. A size that depends on data starts a new segment, with
slots of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.program import Place
from nncomp.ir.value import Value
from nncomp.lowering.weights import WeightPool
from nncomp.lowering.writes import Write


@dataclass(frozen=True)
class MemoryPlan:
    places: dict[Value, Place]
    slots: tuple[tuple[Dim, ...], ...]
    slot_segments: tuple[int, ...]


def plan_memory(
    fixed: Mapping[Value, Place], steps: Sequence[tuple[list[Value], list[Value]]], pool: WeightPool
) -> MemoryPlan:
    """Each step has the tensors that it reads, and those that it writes. `fixed` has the places of
    inputs, outputs and states. A Write's result lies where its operand does."""
    first: dict[Value, Value] = {}
    for result in (x for _, results in steps for x in results):
        if isinstance(result, ops.Store) and isinstance(result.x, Write):
            first[result] = first.get(result.x.memory, result.x.memory)
    places = {first.get(x, x): place for x, place in fixed.items()}
    steps = [([first.get(x, x) for x in a], [first.get(x, x) for x in b]) for a, b in steps]
    last_use = {
        value: step for step, (reads, results) in enumerate(steps) for value in reads + results
    }
    tenants: list[dict[Dim, None]] = []
    capacities: list[int] = []
    free: list[int] = []
    segments: list[int] = []
    segment = 0
    for step, (reads, results) in enumerate(steps):
        for value in reads:
            if isinstance(value, ops.Constant) and value not in places:
                places[value] = Place("weight", pool.add(value.data.transpose(value.type.order)))
        for result in (x for x in results if x not in places):
            size = dims.typical(result.type.bytes)
            if not free:
                free.append(len(tenants))
                tenants.append({})
                capacities.append(0)
                segments.append(segment)
            # The tightest slot that fits, or else the one that must grow least; of equals, the
            # one freed last, which is still in the cache.
            recent = [capacities[slot] for slot in free[:-65:-1]]
            best = min(recent, key=lambda capacity: (capacity < size, abs(capacity - size)))
            slot = free.pop(-1 - recent.index(best))
            tenants[slot][result.type.bytes] = None
            capacities[slot] = max(capacities[slot], size)
            places[result] = Place("slot", slot)
        done = (places[x] for x in dict.fromkeys(reads + results) if last_use[x] == step)
        free += (x.number for x in done if x.space == "slot" and segments[x.number] == segment)
        if any(isinstance(x, ops.Bind) and x.gives_size for x in results):
            segment, free = segment + 1, []
    places |= {result: places[x] for result, x in first.items()}
    return MemoryPlan(places, tuple(map(tuple, tenants)), tuple(segments))
