"""Time a session's step against the length of the cache that it keeps.

python benchmarks/sessions.py

`append` only adds a position. `overwrite` writes one into a cache of fixed size. `stateless` is the
first model with the cache passed in and returned, as it would be without `state=`.
"""

import numpy as np

import nncomp
from nncomp.ir import Graph, ops, symbol

HEADS, DEPTH, LENGTHS = 8, 64, (10, 1_000, 20_000)
NEW = np.ones((1, HEADS, 1, DEPTH), np.float32)


def appending():
    x = ops.Input("x", "float32", NEW.shape)
    past = ops.Input("past", "float32", (1, HEADS, length := symbol("length"), DEPTH))
    present = ops.Concat((past, x), 2)
    return Graph([x, past], {"y": ops.Slice(present, 2, length, 1) * 2, "present": present})


def overwriting():
    x, place = ops.Input("x", "float32", NEW.shape), ops.Input("place", "int64", (1, 1, 1, 1))
    past = ops.Input("past", "float32", (1, HEADS, symbol("length"), DEPTH))
    present = ops.scatter_elements(past, ops.broadcast(place, x.shape), x, 2)
    return Graph([x, place, past], {"y": ops.Slice(present, 2, 0, 1) * 2, "present": present})


def microseconds(runner, *inputs):
    return runner.time_evaluator(number=20, repeat=15)(*inputs).median * 1e6


if __name__ == "__main__":
    state = {"past": "present"}
    append, overwrite = (nncomp.compile(x(), state=state).load() for x in (appending, overwriting))
    stateless = nncomp.compile(appending()).load()
    print(f"{'positions':>10}{'append':>10}{'overwrite':>12}{'stateless':>12}  (us a step)")
    for length in LENGTHS:
        past = np.ones((1, HEADS, length, DEPTH), np.float32)
        times = (
            microseconds(append.session({"past": past}), NEW),
            microseconds(overwrite.session({"past": past}), NEW, np.full((1, 1, 1, 1), 5)),
            microseconds(stateless, NEW, past),
        )
        print("{:>10,}{:>10.1f}{:>12.1f}{:>12.1f}".format(length, *times))
