"""Guesses the symbolic sizes of images and signals, for the choices that affect only speed.

The usual guess suits a batch of sentences. An image of that side would leave a few pixels after
five strides, and a recording of that length not one frame.
"""

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph

PACKED_TOKENS = "packed tokens"  # the symbol that `skip_padding` brings in
_SIDES = {2: 384, 3: 64}  # by the number of axes that are symbolic
_FAR = 1 << 24
_LONGEST_STRIDE = 1 << 12


def guess_sizes(graph: Graph) -> dict[str, int]:
    guesses = {PACKED_TOKENS: 512}
    for conv in (x for x in graph.values if isinstance(x, ops.Conv)):
        batch, _, *sides = conv.shape
        sides = [side for side in sides if dims.symbols(side)]
        for symbol in dims.symbols(*sides):
            guess = _SIDES.get(len(sides)) or dims.USUAL_SIZE * _stride(sides[0], symbol)
            guesses[symbol.declared_name] = max(guess, guesses.get(symbol.declared_name, 0))
        if len(sides) > 1:
            guesses = {symbol.declared_name: 1 for symbol in dims.symbols(batch)} | guesses
    return guesses


def _stride(size: dims.Dim, symbol: dims.Symbol) -> int:
    """About how far the symbol must grow for the size to grow by one."""
    near, far = (dims.typical(dims.substitute(size, {symbol: n * _FAR})) for n in (1, 2))
    return min(max(_FAR // (far - near), 1), _LONGEST_STRIDE) if far > near else 1
