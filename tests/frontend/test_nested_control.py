"""Generated nests of branches and loops over tensors of changing length, against ONNX Runtime."""

import functools
import itertools
import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, onnx_model, onnxruntime_outputs

import nncomp
from nncomp.passes import default_pipeline

HEADER = """g (float[n, 2] x, float[m, 2] z, bool flag, int64 count) => (y0, y1)
    <bool yes = {1}, float zero = {0}, int64 two = {2}, int64[1] first = {0},
    int64[1] one = {1}, int64[1] nine = {9}>"""


class Writer:
    """Every tensor has two columns of whole numbers, so no rounding can decide a branch."""

    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), itertools.count()

    def name(self):
        return f"v{next(self._numbers)}"

    def _node(self, lines, text, *earlier_results):
        lines.append(f"{', '.join([*earlier_results, name := self.name()])} = {text}")
        return name

    def _graph(self, inputs, results, lines):
        return f"{self.name()} ({inputs}) => ({results}) {{ {' '.join(lines)} }}"

    def block(self, known, depth, results):
        """Gives the text of some nodes, and the names of their results."""
        lines, known = [], list(known)
        node = functools.partial(self._node, lines)
        for _ in range(self.random.randint(1, 3)):
            a, b = known[-1], self.random.choice(known)
            kinds = ["join", "drop", "filter", "shift"] + ["if", "loop", "list"] * depth
            known.append(getattr(self, f"_{self.random.choice(kinds)}")(node, a, b, known, depth))
        chosen = [known[-1], *self.random.choices(known, k=results - 1)]
        return lines, [node(f"Identity({x})") for x in chosen]

    def _join(self, node, a, b, *_):
        return node(f"Slice({node(f'Concat <axis = 0> ({b}, {a})')}, first, nine)")

    def _drop(self, node, a, *_):
        return node(f"Slice({a}, one, nine)")

    def _filter(self, node, a, *_):
        high = node(f"Greater({node(f'ReduceSum <keepdims = 0> ({a}, one)')}, zero)")
        places = node(f"Squeeze({node(f'NonZero({high})')}, first)")
        return node(f"Gather({a}, {places})")

    def _shift(self, node, a, b, *_):
        return node(f"Sub({a}, {node(f'Sign({self._total(node, b)})')})")

    def _total(self, node, x):
        return node(f"ReduceSum({x}, first)")

    def _condition(self, node, x):
        match self.random.randrange(3):
            case 0:
                return node(f"Greater({node(f'Size({x})')}, two)")
            case 1:
                return node(f"Less({node(f'ReduceSum <keepdims = 0> ({x})')}, zero)")
        return "flag"

    def _if(self, node, a, b, known, depth):
        sides = (self.block(known, depth - 1, 1) for _ in range(2))
        then, other = (self._graph("", y, lines) for lines, (y,) in sides)
        return node(f"If({self._condition(node, b)}) <then_branch = {then}, else_branch = {other}>")

    def _body(self, known, depth):
        state, more = self.name(), self.name()
        lines, (following, piece) = self.block([*known, state], depth - 1, 2)
        node = functools.partial(self._node, lines)
        going = self._condition(node, following) if self.random.random() < 0.5 else "yes"
        lines.append(f"{more} = Identity({going})")
        inputs = f"int64 {self.name()}, bool {self.name()}, float[?, 2] {state}"
        return inputs, more, following, piece, node, lines

    def _loop(self, node, a, b, known, depth):
        inputs, more, following, piece, inner, lines = self._body(known, depth)
        row = inner(f"Squeeze({self._total(inner, piece)}, first)")
        body = self._graph(inputs, f"bool {more}, {following}, {row}", lines)
        count, last = self.random.choice(["count", "two"]), self.name()
        rows = node(f"Loop({count}, yes, {a}) <body = {body}>", last)
        return self._join(node, last, rows)

    def _list(self, node, a, b, known, depth):
        inputs, more, following, piece, inner, lines = self._body(known, depth)
        longer = inner(f"SequenceInsert({(before := self.name())}, {piece})")
        results = f"bool {more}, {following}, seq(float[]) {longer}"
        body = self._graph(f"{inputs}, seq(float[]) {before}", results, lines)
        begun = node(f"SequenceConstruct({b})")
        pieces = node(f"Loop(count, yes, {a}, {begun}) <body = {body}>", self.name())
        return self._drop(node, node(f"ConcatFromSequence <axis = 0> ({pieces})"))


@settings(max_examples=max(settings().max_examples // 4, 1))
@given(st.integers(0, 1 << 20), st.sampled_from([None, None, ["settle_loops", "unify_symbols"]]))
def test_against_onnxruntime(seed, left_out):
    check(seed, left_out)


def check(seed, left_out):
    lines, (a, b) = Writer(seed).block(["x", "z"], 2, 2)
    model = onnx_model(f"{HEADER} {{ {' '.join(lines)} y0 = Identity({a}) y1 = Identity({b}) }}")
    module = nncomp.compile(model, passes=default_pipeline().without(*left_out or ())).load()
    generator = np.random.default_rng(seed)
    for n, m, flag, count in ((3, 1, True, 3), (1, 4, False, 1), (0, 2, True, 2), (7, 7, False, 4)):
        x, z = (generator.integers(-5, 6, (rows, 2)).astype("f") for rows in (n, m))
        inputs = {"x": x, "z": z, "flag": np.array(flag), "count": np.array(count)}
        results = module.run(inputs)
        for name, expected in onnxruntime_outputs(model, inputs).items():
            assert_close(results[name], expected)
