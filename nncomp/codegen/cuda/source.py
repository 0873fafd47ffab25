"""Prints one phase of a kernel as a numba.cuda function.

The functions that it calls are in `device` and `tensor_cores`, and again in `simulator`.
"""

import collections
import functools
from collections.abc import Iterator, Sequence

from nncomp.codegen import scalars
from nncomp.codegen.cuda.indices import Indices
from nncomp.codegen.cuda.tuples import Lanes, Tuples
from nncomp.codegen.scalars import storage_type
from nncomp.ir import dims
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.kernel import expressions, statements
from nncomp.ir.kernel.expressions import Buffer, Expr, Mask
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.kernel.statements import Phase, Statement
from nncomp.ir.ops.kinds import COMBINERS
from nncomp.ir.types import FLOATS, INTEGERS, bits, computed_as

_WHOLE = ("mma", "wgmma", "await_product", "shuffle", "unpack")  # they take all lanes at once
_OPERATORS = {
    "add": "operator.add", "sub": "operator.sub", "mul": "operator.mul", "neg": "operator.neg",
    "div": "operator.truediv", "equal": "operator.eq", "less": "operator.lt",
    "less_equal": "operator.le",
}  # fmt: skip
_SWIZZLE_PERIOD = 512  # elements


def parameters(kernel: Kernel, sizes: Sequence[Symbol], in_memory: bool) -> dict[str, str]:
    """The type of each, with a star for a pointer. All have 64 bits."""
    suffix, kind = ("_at", "int64*") if in_memory else ("", "int64")
    return {
        "errors": "int64*",
        "first_check": "int64",
        **{f"size{number}{suffix}": kind for number in range(len(sizes))},
        **{buffer.name: f"{storage_type(buffer.dtype)}*" for buffer in kernel.buffers},
    }


def function_source(
    name: str, kernel: Kernel, phase: Phase, sizes: Sequence[Symbol], in_memory: bool = False
) -> str:
    """With the sizes `in_memory`, one launch serves many, and has blocks enough for the largest."""
    if not phase.thread:
        raise statements.unsupported("tasks without blocks of threads", "CUDA")
    indices = Indices(sizes)
    indices.define(phase.tasks.counter, ["cuda.blockIdx.x"])
    indices.define(phase.thread, ["cuda.threadIdx.x"])
    if in_memory:
        indices.lines[:0] = (f"size{n} = load1(size{n}_at, 0, True)" for n in range(len(sizes)))
    if in_memory and dims.symbols(phase.tasks.extent):
        with indices.block(f"if {phase.tasks.counter.name} >= {indices.text(phase.tasks.extent)}"):
            waits = (x for x in phase.tasks.body if x == statements.Synchronize("follow_launch"))
            _Printer(indices).statements(list(waits))
            indices.lines.append("return")
    _Printer(indices).statements(phase.tasks.body)
    heading = f"def {name}({', '.join(parameters(kernel, sizes, in_memory))}):"
    return "\n    ".join([heading, *indices.lines]) + "\n"


def _primitive(name: str, dtype: str, arguments: Sequence[str]) -> str:
    if name.startswith("gpu."):
        return f"{name.removeprefix('gpu.')}({', '.join(arguments)})"
    return scalars.primitive(name, dtype, arguments, "libdevice")


def _tested_for_sign(expr: Expr) -> Dim | None:
    match expr:
        case expressions.Apply(
            _, _, "less", (expressions.Index(dim=dim), expressions.Literal(value=0))
        ):
            return dim
    return None


def _tested_for_range(expr: Expr) -> tuple[Dim, int] | None:
    """The position and size in `0 <= position < size`, which is one comparison without sign."""
    if not isinstance(expr, expressions.Apply) or expr.primitive != "and":
        return None
    first, second = map(_tested_for_sign, expr.arguments)
    if first is None or second is None or not isinstance(size := -1 - first - second, int):
        return None
    return -1 - first, size


def _count_uses(expr: Expr, uses: collections.Counter[Expr]) -> None:
    uses[expr] += 1
    if uses[expr] == 1 and isinstance(expr, expressions.Apply):
        for argument in [expr.on_gpu] if expr.on_gpu is not None else expr.arguments:
            _count_uses(argument, uses)


class _Printer:
    def __init__(self, indices: Indices) -> None:
        self._indices, self._tuples = indices, Tuples(indices)
        self._named: dict[Expr, Lanes] = {}
        self._shared: dict[Expr, Lanes] = {}  # within one statement
        self._bases: dict[Dim, str] = {}  # likewise
        self._uses: collections.Counter[Expr] = collections.Counter()

    def statements(self, block: Sequence[Statement]) -> None:
        for statement in block:
            self._shared.clear()
            self._bases.clear()
            self._uses.clear()
            self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        indices, line = self._indices, self._indices.lines.append
        match statement:
            case statements.Define(Symbol() as symbol, value):
                indices.define(symbol, self._root(value, symbol.lanes))
            case statements.Define(Expr() as variable, value, False):
                self._named[variable] = self._tuples.simple(self._root(value, variable.lanes))
            case statements.Define(expressions.Variable() as variable, value) | statements.Assign(
                variable, value
            ):
                line(f"{variable.name} = {self._tuples.packed(self._root(value, variable.lanes))}")
                self._named[variable] = self._tuples.unpacked(variable.name, variable.lanes)
            case statements.Allocate(buffer, _, int(start)):
                line(f"{buffer.name} = shared_memory({start}, {storage_type(buffer.dtype)}(0))")
            case statements.Write(buffer, offset, value, mask):
                self._write(buffer, offset, value, mask)
            case statements.Copy(buffer, offset, source, source_offset, mask):
                (valid,) = ["True"] if mask is None else self._root(mask, 1)
                places = (
                    f"{each.name}, {self._place(each, indices.in_lanes(at, 1)[0])}"
                    for each, at in ((buffer, offset), (source, source_offset))
                )
                line(f"copy_async({', '.join(places)}, {valid})")
            case statements.PrefetchSpan(buffer, offset, size):
                line(f"prefetch({buffer.name}, {indices.text(offset)}, {indices.text(size)})")
            case statements.Synchronize(what, pending):
                line(f"{what}{pending if what.startswith('await') else ''}()")
            case statements.Check(failed, number, values):
                lanes = max(x.lanes for x in (failed, *values))
                for flag, *shown in zip(*(self._root(x, lanes) for x in (failed, *values))):
                    with indices.block(f"if {flag}"):
                        numbers = ", ".join([*shown, "int64(0)", "int64(0)"][:2])
                        indices.lines.append(f"report(errors, first_check + {number}, {numbers})")
            case statements.Loop(condition=Expr()):
                raise statements.unsupported("a loop with a condition", "CUDA")
            case statements.Loop(counter, extent, body):
                # Not `range`, whose state hides from LLVM how the counter moves.
                line(f"{(count := f'{counter.name}_')} = int32(0)")
                with indices.block(f"while {count} < int32({indices.text(extent)})"):
                    indices.define(counter, [count])
                    self.statements(body)
                    indices.lines.append(f"{count} = int32({count} + 1)")
            case statements.When(condition, body):
                with indices.block(f"if {self._root(condition, 1)[0]}"):
                    self.statements(body)
            case _:
                raise statements.unsupported(statement, "CUDA")

    def _root(self, expr: Expr, lanes: int) -> Lanes:
        _count_uses(expr, self._uses)
        return self._value(expr, lanes)

    def _value(self, expr: Expr, lanes: int) -> Lanes:
        if expr not in self._shared:
            texts = self._emit(expr)
            plain = isinstance(expr, expressions.Literal | expressions.Variable)
            reused = not plain and (self._uses[expr] != 1 or lanes > len(texts))
            self._shared[expr] = self._tuples.simple(texts) if reused else texts
        return self._shared[expr] * (lanes // len(self._shared[expr]))

    def _emit(self, expr: Expr) -> Lanes:
        indices = self._indices
        match expr:
            case expressions.Literal(dtype, _, number):
                return [scalars.constant(number, dtype)]
            case expressions.Index(_, lanes, dim):
                return [f"int64({indices.text(each)})" for each in indices.in_lanes(dim, lanes)]
            case expressions.Load(_, lanes, buffer, offset, mask):
                return self._load(buffer, offset, lanes, mask)
            case expressions.LoadMatrices(_, lanes, buffer, offset, transposed):
                function = "load_matrices_transposed" if transposed else "load_matrices"
                call = f"{function}({buffer.name}, {indices.text(offset)})"
                return self._tuples.call(call, lanes)
            case expressions.DescribeMatrices(_, lanes, buffer, offset, panel):
                places = map(indices.text, indices.in_lanes(offset, lanes))
                return [f"describe_matrix({buffer.name}, {place}, {panel})" for place in places]
            case expressions.Pick(sources=sources):
                return [self._value(x, x.lanes)[number] for x, number in sources]
            case _ if (signed := _tested_for_sign(expr)) is not None:
                return [f"({indices.text(x)} < 0)" for x in indices.in_lanes(signed, expr.lanes)]
            case _ if tested := _tested_for_range(expr):
                positions = map(indices.text, indices.in_lanes(tested[0], expr.lanes))
                return [f"(uint32({position}) < {tested[1]})" for position in positions]
            case expressions.Apply(on_gpu=Expr() as instruction):
                return self._value(instruction, expr.lanes)
            case expressions.Apply():
                return self._apply(expr)
            case expressions.Variable():
                return self._named[expr]
        raise statements.unsupported(expr, "CUDA")

    def _apply(self, expr: expressions.Apply) -> Lanes:
        name, operands, source = expr.primitive, expr.arguments, expr.arguments[-1].dtype
        if name == "cast" and source in FLOATS and expr.dtype in INTEGERS:
            return self._value(scalars.saturating(operands[0], expr.dtype), expr.lanes)
        if name.startswith("across."):
            parts: list[Expr] = []
            for text in self._tuples.simple(self._value(operands[0], operands[0].lanes)):
                parts.append(expressions.Variable(source, 1, text))
                self._named[parts[-1]] = [text]
            while parts[1:]:  # as a tree, whose branches overlap
                parts = [*parts[2:], COMBINERS[name.removeprefix("across.")](*parts[:2])]
            return self._value(parts[0], 1)
        if name.partition(".")[0] in _WHOLE:
            whole = (self._tuples.packed(self._value(x, x.lanes)) for x in operands)
            return self._tuples.call(f"{name.replace('.', '_')}({', '.join(whole)})", expr.lanes)
        if name == "bitcast" and expr.lanes < operands[0].lanes:
            halves = self._tuples.packed(self._value(operands[0], operands[0].lanes))
            return self._tuples.call(f"as_words({halves})", expr.lanes)
        if name in ("cast", "truncate"):
            return self._tuples.converted(self._value(operands[0], expr.lanes), source, expr.dtype)
        if expr.lanes > 1 and source in FLOATS and name != "bitcast":
            function = _OPERATORS.get(name) or _primitive(name, source, [""]).removesuffix("()")
            return self._tuples.each(function, [self._value(x, x.lanes) for x in operands])
        columns = zip(*(self._value(operand, expr.lanes) for operand in operands))
        if name == "bitcast":
            return [f"bitcast({text}, {expr.dtype}(0))" for (text,) in columns]
        return [_primitive(name, source, arguments) for arguments in columns]

    def _place(self, buffer: Buffer, offset: Dim) -> str:
        """What varies is computed once in a statement, and its accesses add constants to that."""
        if not buffer.swizzled:
            constant = sum(factor for monomial, factor in dims.terms(offset) if not monomial)
            if (varying := offset - constant) not in self._bases:
                self._bases[varying] = self._tuples.simple([self._indices.text(varying)])[0]
            return f"{self._bases[varying]} + {constant}".removesuffix(" + 0")
        # Whole periods stay outside, so that loops only add to one swizzled offset.
        whole = dims.from_terms(x for x in dims.terms(offset) if x[1] % _SWIZZLE_PERIOD == 0)
        return f"{self._indices.text(whole)} + swizzle({self._indices.text(offset - whole)})"

    def _pieces(
        self, buffer: Buffer, offset: Dim, lanes: int, mask: Mask
    ) -> Iterator[tuple[slice, str, str | None]]:
        """The fewest aligned accesses of up to 16 bytes: their lanes, offsets and conditions."""
        offsets = self._indices.in_lanes(offset, lanes)
        flags = [None] * lanes if mask is None else self._value(mask, lanes)
        first = 0
        while first < lanes:
            count = next(
                count
                for count in (8, 4, 2, 1)
                if count * bits(buffer.dtype) <= 128
                and all(factor % count == 0 for _, factor in dims.terms(offsets[first]))
                and offsets[first : first + count] == [offsets[first] + n for n in range(count)]
                and len(set(flags[first : first + count])) == 1
            )
            yield slice(first, first + count), self._place(buffer, offsets[first]), flags[first]
            first += count

    def _load(self, buffer: Buffer, offset: Dim, lanes: int, mask: Mask) -> Lanes:
        if mask is not None and mask.lanes > lanes:  # one element, for any lane that wants it
            mask = expressions.any_lane(mask)
        loaded: Lanes = []
        once = functools.cache(self._indices.temporary)
        for span, place, flag in self._pieces(buffer, offset, lanes, mask):
            count = span.stop - span.start
            call = f"load{count}({buffer.name}, {place}, {flag or True})"
            loaded += self._tuples.unpacked(once(call), count)
        stored = "uint8" if buffer.dtype == "bool" else buffer.dtype
        return self._tuples.converted(loaded, stored, computed_as(buffer.dtype))

    def _write(self, buffer: Buffer, offset: Dim, value: Expr, mask: Mask) -> None:
        # Along an axis of length 1, lanes may agree on the offset, and the mask picks one of them.
        lanes = max(dims.lanes(offset), 1 if mask is None else mask.lanes)
        stored = "uint8" if buffer.dtype == "bool" else buffer.dtype
        texts = self._tuples.converted(self._root(value, lanes), value.dtype, stored)
        for span, place, flag in self._pieces(buffer, offset, lanes, mask):
            arguments = buffer.name, place, self._tuples.packed(texts[span]), flag or "True"
            self._indices.lines.append(f"store({', '.join(arguments)})")
