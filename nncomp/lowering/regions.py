"""Lowers the bodies of a Loop or an If to functions of their own, which its step calls."""

import itertools
from collections.abc import Callable, Iterable, Mapping

from nncomp.ir import dims, ops
from nncomp.ir.control import Control, If, Loop, failing, own_symbols
from nncomp.ir.dims import Symbol
from nncomp.ir.errors import MisfitError
from nncomp.ir.graph import Graph
from nncomp.ir.kernel.expressions import Buffer
from nncomp.ir.kernel.kernel import Access
from nncomp.ir.program import Argument, Driver, Function, Place
from nncomp.ir.value import Value
from nncomp.lowering.sharing import Group
from nncomp.passes.cleanup import unify_symbols

LowerBody = Callable[[Graph], Function]


def open_places(graph: Graph, groups: Iterable[Group]) -> dict[Value, Place]:
    """These results get no planned memory, since their sizes are not known before their step."""
    results = (x for group in groups for x in group.results if _is_open(x, graph))
    return {x: Place("open", number) for number, x in enumerate(results)}


def _is_open(x: Value, graph: Graph) -> bool:
    if not isinstance(x, ops.Result) or not isinstance(op := x.x, Control):
        return False
    if x in graph.users:
        return x.sizes is not None
    # Nothing reads it, so it has no sizes of its own.
    return not isinstance(op, Loop) or (
        x.number > 0 and (x.number <= len(op.states) or op.capacity == 0)
    )


def driver_places(group: Group, places: Mapping[Value, Place]) -> tuple[Place, ...]:
    """For each open result, a driver gets the word in which to put its address. Its last buffer
    has the records of the function's outputs."""
    own = (
        Place("address", places[x].number) if _is_filled(x, group, places) else places[x]
        for x in group.tensors
    )
    return *own, Place("records", 0)


def _is_filled(x: Value, group: Group, places: Mapping[Value, Place]) -> bool:
    return places[x].space == "open" and x in group.results


def driver_of(
    op: Control,
    group: Group,
    places: Mapping[Value, Place],
    outputs: Mapping[str, Value],
    lower: LowerBody,
) -> Driver:
    """`outputs` are those of the function that holds the op."""
    numbers = {x: number for number, x in enumerate(group.tensors)}
    starts = itertools.accumulate((1 + x.rank for x in outputs.values()), initial=0)
    records, names = dict(zip(outputs.values(), starts)), {x: name for name, x in outputs.items()}
    symbols = _outer_symbols(op, [x for x in numbers if not _is_filled(x, group, places)])
    guards = [
        [x for x in body.guards if set(dims.symbols(x.left, x.right)) <= set(symbols)]
        for body in op.bodies
    ]
    given = group.results if isinstance(op, If) else group.results[1:]
    labels = [names.get(x, f"{number} of {op.describe()}") for number, x in enumerate(given)]
    dtypes = [*(x.dtype for x in numbers), "int64"]
    return Driver(
        [Buffer(f"tensor{number}", dtype) for number, dtype in enumerate(dtypes)],
        [*map(group.access, numbers), Access.READ | Access.WRITE],
        [],
        symbols,
        bodies=[lower(_callable(op, body, symbols, labels)) for body in op.bodies],
        guards=guards if isinstance(op, If) else [[]],
        operands=[Argument(numbers[x], x.type) for x in op.operands],
        results=[
            Argument(numbers[x], x.type, True, records.get(x))
            if _is_filled(x, group, places)
            else Argument(numbers[x], x.type)
            for x in group.results
        ],
        states=len(op.states) if isinstance(op, Loop) else 0,
    )


def _outer_symbols(op: Control, tensors: Iterable[Value]) -> list[Symbol]:
    """The step needs these, for its bodies and for the tensors whose sizes it knows."""
    own = {symbol for body in op.bodies for symbol in own_symbols(body)}
    own.update(op.changing_symbols if isinstance(op, Loop) else ())
    used = (dims.of(x) for body in op.bodies for x in body.mentioned_symbols() if x not in own)
    return dims.symbols(*used, *(size for x in tensors for size in x.shape))


def _callable(op: Control, body: Graph, symbols: Iterable[Symbol], labels: Iterable[str]) -> Graph:
    """After its own inputs, a body takes an empty tensor for each symbol around it.

    The driver checks a branch's guards, so the branch may simplify its sizes by them.
    """
    carriers = (ops.Input(f"size {x.name}", "uint8", (0, dims.of(x))) for x in symbols)
    outputs = dict(zip(labels, body.outputs.values(), strict=True))
    body = Graph([*body.inputs, *carriers], outputs, body.guards, body.binds)
    try:
        return unify_symbols(body) if isinstance(op, If) else body
    except MisfitError as error:
        return failing(body, {}, str(error))
