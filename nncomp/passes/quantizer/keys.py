"""Keys by content, under which calibration's findings reach every function and every target."""

import hashlib

from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.types import fingerprint
from nncomp.ir.value import Value


def value_keys(graph: Graph) -> dict[Value, str]:
    """Values have one key if they apply the same ops and weights to inputs of the same names."""
    keys: dict[Value, str] = {}
    for value in graph.values:
        if isinstance(value, ops.Constant):
            keys[value] = fingerprint(value.data)
        else:
            parts = value.signature(keys.__getitem__)
            keys[value] = hashlib.sha256(repr(parts).encode()).hexdigest()
    return keys
