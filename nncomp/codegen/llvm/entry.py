"""Emits the entry point, which binds symbols, checks guards, gets memory and runs the steps."""

import bisect
import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from llvmlite import ir

from nncomp.codegen.llvm import abi, amx
from nncomp.codegen.llvm.abi import BYTE, INT32, INT64, MAIN, POINTER, Closure, field, word
from nncomp.codegen.llvm.indices import CheckedIndices
from nncomp.codegen.llvm.steps import StepTable, trace
from nncomp.codegen.requirements import Axis, guards_on, requirements, size_message, symbol_sources
from nncomp.ir import dims
from nncomp.ir.dims import Symbol
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import ALIGNMENT, Message, Place, Program, Step
from nncomp.runtime.executable import Status

ENTRY_NAME = "nncomp_run"


@dataclass
class Numbering:
    """What the entry points of a model and of its loops' bodies must not both use."""

    messages: list[Message] = dataclasses.field(default_factory=list)  # by check number
    arenas: Iterator[int] = dataclasses.field(default_factory=itertools.count)


def emit_entry(
    module: ir.Module,
    name: str,
    program: Program,
    kernels: Mapping[Kernel, ir.Function],
    numbering: Numbering,
) -> ir.Function:
    function = ir.Function(module, ir.FunctionType(INT32, [POINTER] * 4), name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    entry = _Entry(function, program, numbering)
    entry.check_inputs()
    if name == MAIN and amx.is_used(module):
        entry.ask_for_amx()
    entry.run_segments(kernels)
    return function


def export_entry(module: ir.Module, own_name: str) -> None:
    """The usual name is weak, so that several variants link into one library under their own."""
    main = module.globals[MAIN]
    for name, linkage in ((ENTRY_NAME, "weak"), (own_name, "")):
        function = ir.Function(module, main.ftype, name)
        function.linkage, builder = linkage, ir.IRBuilder(function.append_basic_block())
        builder.ret(builder.call(main, function.args))


class _Entry:
    def __init__(self, function: ir.Function, program: Program, numbering: Numbering) -> None:
        self.messages, self._arenas = numbering.messages, numbering.arenas
        self._known = list(program.input_symbols)
        self._program = program
        self._context, weights, self._inputs, self._outputs = function.args
        self._builder = builder = ir.IRBuilder(function.append_basic_block())
        self._indices = CheckedIndices(builder)
        counts = {
            "input": len(program.inputs),
            "output": len(program.outputs),
            "slot": len(program.slots),
        }
        places = [
            Place(space, number) for space, count in counts.items() for number in range(count)
        ]
        self._base_numbers = {place: number for number, place in enumerate(places, 1)}  # 0: weights
        most_buffers = max((len(step.places) for step in program.steps), default=0)
        self._bases, self._symbols, self._closure = (
            abi.opaque(builder.alloca(ir.ArrayType(INT64, size)))
            for size in (len(places) + 1, len(program.symbols), Closure.BUFFERS + most_buffers)
        )
        builder.store(weights, self._bases)
        builder.store(self._context, word(builder, self._closure, Closure.CONTEXT))
        builder.store(self._symbols, word(builder, self._closure, Closure.SYMBOLS))
        builder.store(INT64(Status.OK.value), field(builder, self._context, "code"))
        builder.store(INT64(-1), field(builder, self._context, "step"))

    def _read(self, array: ir.Value, position: int | ir.Value, kind: ir.Type = INT64) -> ir.Value:
        return self._indices.builder.load(word(self._indices.builder, array, position), typ=kind)

    def _set_base(self, place: Place, pointer: ir.Value) -> None:
        self._builder.store(pointer, word(self._builder, self._bases, self._base_numbers[place]))

    def _fail_if(self, failed: ir.Value, status: Status, *values: ir.Value) -> None:
        with self._indices.when(failed):
            builder = self._indices.builder
            builder.store(INT64(status.value), field(builder, self._context, "code"))
            builder.store(INT64(len(self.messages) - 1), field(builder, self._context, "check"))
            for position, value in enumerate(values):
                builder.store(value, field(builder, self._context, "values", position))
            builder.ret(INT32(status.value))

    def _require(self, left: ir.Value, relation: str, right: ir.Value, *message: str | int) -> None:
        """In the message, 0 stands for the left value and 1 for the right."""
        self.messages.append(message)
        failed = self._indices.builder.not_(
            self._indices.builder.icmp_signed(relation, left, right)
        )
        self._fail_if(failed, Status.CHECK_FAILED, left, right)

    def check_inputs(self) -> None:
        given, position = {}, 0
        for number, declared in enumerate(self._program.inputs.values()):
            self._set_base(Place("input", number), self._read(self._inputs, position, POINTER))
            for axis in range(len(declared.shape)):
                given[Axis(number, axis)] = self._read(self._inputs, position + 1 + axis)
            position += 1 + len(declared.shape)
        for number, (symbol, source) in enumerate(symbol_sources(self._program).items()):
            self._indices.define(symbol, given[source])
            self._builder.store(given[source], word(self._builder, self._symbols, number))
        for each in requirements(self._program):
            left = (
                given[each.left] if isinstance(each.left, Axis) else self._indices.value(each.left)
            )
            self._require(left, each.relation, self._indices.value(each.right), *each.message)

    def ask_for_amx(self) -> None:
        self._require(amx.ask_permission(self._builder), "==", INT64(0), amx.REFUSAL)

    def _allocate(self, slot: int, size: ir.Value) -> ir.Value:
        builder = self._indices.builder
        pointer = abi.call_back(builder, self._context, "allocate", INT64(slot), size)
        self._fail_if(
            builder.icmp_unsigned("==", pointer, POINTER(None)), Status.OUT_OF_MEMORY, size
        )
        return pointer

    def run_segments(self, kernels: Mapping[Kernel, ir.Function]) -> None:
        steps = self._program.steps
        table = StepTable(
            self._builder.module, self._program, kernels, self._base_numbers, self.messages
        )
        ends = [number + 1 for number, step in enumerate(steps) if step.binds is not None]
        written = {
            x: bisect.bisect(ends, at) for at, step in enumerate(steps) for x in step.written
        }
        for segment, (begin, end) in enumerate(itertools.pairwise([0, *ends, len(steps)])):
            count = len(self._program.outputs)
            self._get_memory(
                segment,
                [written.get(Place("output", n), len(ends)) == segment for n in range(count)],
            )
            table.run(self._indices, range(begin, end), self._context, self._closure, self._bases)
            if segment < len(ends):
                self._bind(steps[end - 1])
        trace(self._indices, self._context, INT64(len(steps)))
        self._builder.ret(INT32(Status.OK.value))

    def _bind(self, step: Step) -> None:
        assert step.binds is not None
        value = self._read(self._read(self._bases, self._base_numbers[step.written[0]], POINTER), 0)
        what, symbol = f"node {step.name!r}: a size that it computes", dims.as_atom(step.binds)
        if not isinstance(symbol, Symbol) or symbol in self._known:
            self._require(
                value, "==", self._indices.value(step.binds), *size_message(what, step.binds)
            )
            return
        for relation, bound, words in ((">=", symbol.lower, "least"), ("<=", symbol.upper, "most")):
            self._require(
                value,
                relation,
                self._indices.value(bound),
                f"{what} must be at {words} {bound}, got ",
                0,
            )
        self._indices.define(symbol, value)
        self._builder.store(
            value, word(self._builder, self._symbols, self._program.symbols.index(symbol))
        )
        self._known.append(symbol)
        for each in guards_on(self._program, self._known, symbol):
            assert not isinstance(each.left, Axis)
            self._require(
                self._indices.value(each.left),
                each.relation,
                self._indices.value(each.right),
                *each.message,
            )

    def _get_memory(self, segment: int, wanted_outputs: Sequence[bool]) -> None:
        builder, indices, program = self._builder, self._indices, self._program
        slots = [number for number, owner in enumerate(program.slot_segments) if owner == segment]
        # Slots with equal tenants share their code, however many there are.
        kinds = [frozenset(program.slots[number]) for number in slots]
        counts, tenants = (
            collections.Counter(kinds),
            dict(zip(kinds, map(program.slots.__getitem__, slots))),
        )
        largest, total = [], INT64(0)
        for kind, count in counts.items():
            sizes = [indices.value(dims.ceildiv(x, ALIGNMENT) * ALIGNMENT) for x in tenants[kind]]
            largest.append(
                functools.reduce(functools.partial(indices.combine, builder, "max"), sizes)
            )
            share = indices.combine(builder, "mul", largest[-1], INT64(count))
            total = indices.combine(builder, "add", total, share)
        positions = itertools.accumulate(
            (1 + len(x.shape) for x in program.outputs.values()), initial=0
        )
        outputs = [
            (
                number,
                position,
                name,
                declared,
                [indices.value(size) for size in (declared.bytes, *declared.shape)],
            )
            for number, (position, (name, declared)) in enumerate(
                zip(positions, program.outputs.items())
            )
            if wanted_outputs[number]
        ]
        self._fail_if(indices.overflowed, Status.OUT_OF_MEMORY, INT64(-1))
        for number, position, name, declared, (size, *shape) in outputs:
            given = self._read(self._outputs, position, POINTER)
            with indices.when(builder.icmp_unsigned("==", given, POINTER(None))):
                for offset, item in enumerate([self._allocate(-1, size), *shape], position):
                    indices.builder.store(item, word(indices.builder, self._outputs, offset))
            for axis, expected in enumerate(declared.shape):
                given = self._read(self._outputs, position + 1 + axis)
                message = size_message(f"axis {axis} of output {name!r}", expected)
                self._require(given, "==", indices.value(expected), *message)
            self._set_base(Place("output", number), self._read(self._outputs, position, POINTER))
        arena = self._allocate(next(self._arenas), total)
        if slots:
            numbers = {kind: number for number, kind in enumerate(counts)}
            self._place_slots(arena, slots[0], [numbers[kind] for kind in kinds], largest)

    def _place_slots(
        self, arena: ir.Value, first: int, kinds: Sequence[int], sizes: Sequence[ir.Value]
    ) -> None:
        """End to end. Each slot's kind says which of the sizes it has."""
        builder, table = self._builder, abi.table(self._builder.module, "slot.kinds", kinds)
        words = abi.opaque(builder.alloca(ir.ArrayType(INT64, len(sizes) + 1)))
        for position, item in enumerate([*sizes, arena]):
            builder.store(item, word(builder, words, position))
        bases = word(builder, self._bases, self._base_numbers[Place("slot", first)])
        with self._indices.loop(INT64(0), INT64(len(kinds))) as slot:
            inner, start = self._indices.builder, self._read(words, len(sizes), POINTER)
            inner.store(start, word(inner, bases, slot))
            end = inner.gep(start, [self._read(words, self._read(table, slot))], source_etype=BYTE)
            inner.store(end, word(inner, words, len(sizes)))
