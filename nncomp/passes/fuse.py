"""Decides which values go to memory, by marking them with Store. All else fuses.

A kernel has at most one anchor: a reduction or a scheduled op, which supplies the loops.

    operands -> [ views | ANCHOR | epilogue: elementwise ops and rearrangements ] -> Store
                                      ^ side operands: views and formulas

Any other formula is computed inside its reader, if that reads each element about once. On a GPU so
is arithmetic on one number, which costs less in every thread than in a launch of its own.
"""

import heapq
from collections.abc import Collection, Hashable, Iterable, Mapping

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph, walk
from nncomp.ir.types import any_index, bits
from nncomp.ir.value import Value
from nncomp.passes.extensions import Extension, first_answer
from nncomp.passes.settings import current_target

_DEEPEST = 32  # ops in a row within one kernel, which bounds the size of its code
_DIVIDING = 12  # ops that a division by a symbolic size counts as, so that two fit
_MOST_PIECES = 2  # of one Concat that may each compute a formula again
_MOST_READINGS = 4  # likewise of one number, on a GPU

Reading = tuple[Hashable, int]  # the op whose index is read, and which of its pieces reads it
_MANY = frozenset({("many", 0)})
_INLINED = frozenset({("inlined", 0)})  # many too, by an op that would rather not see it stored


def is_anchor(value: Value) -> bool:
    return isinstance(value, ops.Reduction | ops.Scheduled)


def is_in_memory(value: Value) -> bool:
    return isinstance(value, ops.Input | ops.Constant | ops.Store)


def kernel_values(store: Value) -> list[Value]:
    """What a Store's kernel computes and reads from memory, operands first."""
    return walk(store.operands, stop=is_in_memory)


def kernel_results(stores: Iterable[ops.Store]) -> dict[ops.Store, list[Value]]:
    """Gives the first Store of each kernel, with all that it writes, even an unread Result."""
    kernels: dict[ops.Store, list[Value]] = {}
    results: dict[Value, list[Value]] = {}
    for store in stores:
        if isinstance(store, ops.Result):
            if store.x not in results:
                kernels[store] = results[store.x] = store.x.each_result()
            results[store.x][store.number] = store
        else:
            kernels[store] = [store]
    return kernels


def epilogue_of(anchor: Value, values: list[Value]) -> list[Value]:
    """Those of a kernel's values that follow from its anchor."""
    following = {anchor: None}
    for value in values:
        if not is_in_memory(value) and any(operand in following for operand in value.operands):
            following[value] = None
    return list(following)[1:]


def fuse(graph: Graph, *rules: Extension) -> Graph:
    """Mark with Store each value that goes to memory. Everything between Stores is one kernel."""
    computed = (value for value in graph.values if not is_in_memory(value))
    return _fuse(graph, {value: first_answer(rules, value) for value in computed if rules})


def with_kernels(graph: Graph) -> Graph:
    """If nothing has fused the graph, a kernel for each op; if a later pass broke one, new ones."""
    if not all(isinstance(value, ops.Store) for value in graph.outputs.values()):
        alone = (x for x in graph.values if x.operands and not isinstance(x, ops.View | ops.Store))
        return _fuse(graph, dict.fromkeys(alone, True))
    outputs = set(graph.outputs.values())
    plain = len(outputs) == len(graph.outputs) and not any(x.type.layout for x in outputs)
    return graph if plain and _has_sound_kernels(graph) else _fuse(graph, {})


def _has_sound_kernels(graph: Graph) -> bool:
    depths: dict[Value, int] = {}
    for value in graph.values:
        deepest = max((depths[x] for x in value.operands), default=0)
        if deepest > 2 * _DEEPEST and not isinstance(value, ops.View):
            return False
        depths[value] = 0 if is_in_memory(value) else deepest + (not isinstance(value, ops.View))
    return all(_is_sound(kernel_values(x)) for x in graph.values if isinstance(x, ops.Store))


def _is_sound(values: list[Value]) -> bool:
    """Whether the kernel has the form above. No value of an epilogue may pass a rearrangement."""
    anchors = list(filter(is_anchor, values))
    if len(anchors) != 1:
        return not anchors
    behind: set[Value] = set()
    level, shape = {anchors[0]}, anchors[0].shape
    for value in epilogue_of(anchors[0], values):
        if isinstance(anchors[0], ops.Serial) or not behind.isdisjoint(value.operands):
            return False
        if isinstance(value, ops.Rearrangement):
            behind, level, shape = behind | level, set(), value.shape
        elif not isinstance(value, ops.Elementwise) or value.shape != shape:
            return False
        level.add(value)
    return True


def _fuse(graph: Graph, answers: Mapping[Value, bool | None]) -> Graph:
    """`answers` says of some values whether they are to be stored."""
    outputs = {*graph.outputs.values(), *(value for value, answer in answers.items() if answer)}
    positions = {value: position for position, value in enumerate(graph.values)}
    end_of: dict[Value, Value] = {}  # for each anchor and op of an epilogue, the last op of it
    for value in filter(is_anchor, reversed(graph.values)):  # a later anchor gets a shared Add
        members = _longest_epilogue(value, graph, positions, outputs, end_of)
        end_of.update(dict.fromkeys(members, members[-1]))
    stored = _choose_stored(graph, outputs, end_of, answers)
    fused = graph.map(lambda old, new: ops.Store(new) if old in stored else new)
    # Each output needs a kernel of its own to write it, even if it is an input or a repeat.
    written: dict[Value, str] = {}
    for name, value in fused.outputs.items():
        own = isinstance(value, ops.Store) and not value.layout and value not in written
        written[value if own else ops.Store(value)] = name
    return fused.with_outputs({name: value for value, name in written.items()})


def _depth(value: Value, follows_anchor: bool) -> int:
    """How many ops it counts as. Each division by a symbolic size multiplies an index's formula,
    and most of all in a Reshape that both merges and splits axes."""
    if not isinstance(value, ops.Reshape):
        return 1
    splits = _divides(value.result_index(any_index(value.x.shape)))
    merges = _divides(value.source_index(any_index(value.shape)))
    return _DIVIDING * (splits + merges) if (splits if follows_anchor else merges) else 1


def _divides(index: dims.Shape) -> bool:
    calls = (x for at in index for x in dims.atoms(at) if isinstance(x, dims.Call))
    return any(x.function == "//" and dims.symbols(x.right) for x in calls)


def _longest_epilogue(
    anchor: Value,
    graph: Graph,
    positions: Mapping[Value, int],
    outputs: Collection[Value],
    taken: Collection[Value],
) -> list[Value]:
    """The anchor and its users, up to the last one through which all of their results pass."""
    members, length, depth = [anchor], 1, 1
    waiting: list[int] = []
    while members[-1] not in outputs and not isinstance(anchor, ops.Serial):
        for user in graph.users[members[-1]][: _DEEPEST + 1]:
            if positions[user] not in waiting:
                heapq.heappush(waiting, positions[user])
        if len(waiting) > _DEEPEST:
            break
        user = graph.values[heapq.heappop(waiting)]
        if isinstance(user, ops.Rearrangement):
            fits = not waiting and length == len(members)
        else:
            fits = isinstance(user, ops.Elementwise) and user.shape == members[-1].shape
        depth += _depth(user, follows_anchor=True)
        if (
            not fits
            or depth > _DEEPEST
            or user in taken
            or _widens_for(user, graph, outputs, taken)
        ):
            break
        members.append(user)
        length = length if waiting else len(members)
    return members[:length]


def _widens_for(
    value: Value, graph: Graph, outputs: Collection[Value], taken: Collection[Value]
) -> bool:
    """Whether it only widens an operand of another epilogue, which had better read it narrow."""
    widens = isinstance(value, ops.Cast) and bits(value.dtype) > bits(value.x.dtype)
    if not widens or value in outputs or len(users := graph.users[value]) != 1:
        return False
    return (
        users[0] in taken
        and isinstance(users[0], ops.Elementwise)
        and users[0].shape == value.shape
    )


def _is_outer_product(root: Value) -> bool:
    """Whether a few elementwise ops make this matrix from mere rows and columns, as a mask is."""

    def is_line(value: Value) -> bool:
        return value.rank < 2 or 1 in value.shape[-2:]

    def keeps_axes(value: Value) -> bool:
        return isinstance(value, ops.Reshape | ops.Slice) and value.shape[-2:] == value.x.shape[-2:]

    pending = [root]
    for _ in range(_DEEPEST // 4):
        value = pending.pop()
        if not (
            isinstance(value, ops.Elementwise | ops.Broadcast | ops.Stretch) or keeps_axes(value)
        ):
            return False
        if not (pending := pending + [x for x in value.operands if not is_line(x)]):
            return not is_line(root)
    return False


def _choose_stored(
    graph: Graph,
    outputs: Collection[Value],
    end_of: Mapping[Value, Value],
    answers: Mapping[Value, bool | None],
) -> set[Value]:
    """Readers first: each value learns at how many different indices its kernels would read it."""
    stored: set[Value] = set()
    results, costly_launches = set(graph.outputs.values()), current_target().has_costly_launches
    readings: dict[Value, set[Reading]] = {value: set() for value in graph.values}
    depths = dict.fromkeys(graph.values, 0)
    for value in reversed(graph.values):
        own = readings.pop(value)
        once = len({reader for reader, _ in own}) == 1 and len(own) <= _MOST_PIECES
        once = once and own not in (_MANY, _INLINED)
        depth = 1 if value in end_of else _depth(value, follows_anchor=False)
        if value in end_of:
            store = end_of[value] is value
        else:
            free = isinstance(value, ops.View) or not value.operands or answers.get(value) is False
            if costly_launches and isinstance(value, ops.Elementwise) and value.type.size == 1:
                free = free or len(own) <= _MOST_READINGS
            if own == _INLINED:
                free = free or isinstance(value, ops.Pad) or _is_outer_product(value)
            store = value in outputs or depths[value] + depth > _DEEPEST or not (once or free)
        users = graph.users[value]
        if store or is_in_memory(value):
            own, once, depths[value] = {(value, 0)}, True, 0
            marked = len(users) == 1 and type(users[0]) in (ops.Store, ops.Check)
            marked = marked or isinstance(value, ops.MultiResult)  # by its Results
            if (not marked or value in results) and not is_in_memory(value):
                stored.add(value)
        for place, operand in enumerate(value.operands):
            if isinstance(value, ops.Scheduled) and operand in value.inlined_operands():
                reading: Collection[Reading] = _INLINED
            elif own == _INLINED:
                reading = _INLINED
            elif isinstance(value, ops.Elementwise):
                reading = own if operand.type.size == value.type.size else _MANY
            elif once and not getattr(value, "rereads", False):
                reading = {(value, place if isinstance(value, ops.Concat) else 0)}
            else:
                reading = _MANY
            readings[operand].update(reading)
            depths[operand] = max(depths[operand], depths[value] + depth)
    return stored
