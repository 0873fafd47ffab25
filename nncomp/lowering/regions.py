"""Lowers the body of each loop to a function of its own, which the loop's step calls."""

from collections.abc import Callable

from nncomp.ir import dims, ops
from nncomp.ir.control import Loop
from nncomp.ir.graph import Graph
from nncomp.ir.kernel.expressions import Buffer
from nncomp.ir.program import Driver, Function
from nncomp.lowering.sharing import Group

LowerBody = Callable[[Graph], Function]


def driver_of(loop: Loop, group: Group, lower: LowerBody) -> Driver:
    """After its own inputs, the body takes an empty tensor for each symbol around it."""
    body, tensors = loop.body, group.tensors
    inner = {dims.as_atom(bind.size) for bind in body.binds}
    symbols = [x for x in body.mentioned_symbols() if x not in inner]
    symbols = dims.symbols(*map(dims.of, symbols), *(size for x in tensors for size in x.shape))
    carriers = (ops.Input(f"size {x.name}", "uint8", (0, dims.of(x))) for x in symbols)
    return Driver(
        [Buffer(f"tensor{number}", x.dtype) for number, x in enumerate(tensors)],
        list(map(group.access, tensors)),
        [],
        symbols,
        bodies=[lower(Graph([*body.inputs, *carriers], body.outputs, body.guards, body.binds))],
        operands=[(tensors.index(x), x.type) for x in loop.operands],
        results=[(tensors.index(x), x.type) for x in group.results],
        states=len(loop.states),
    )
