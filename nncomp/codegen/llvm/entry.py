"""Emits a function's entry point, which binds symbols, checks guards, gets memory and runs
the steps."""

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
from nncomp.codegen.llvm.states import StateTable
from nncomp.codegen.llvm.steps import StepTable, trace
from nncomp.codegen.requirements import Axis, guards_on, requirements, size_message, symbol_sources
from nncomp.ir import dims
from nncomp.ir.dims import Symbol
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import ALIGNMENT, Function, Message, Place, StateUse, Step
from nncomp.ir.types import TensorType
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
    function: Function,
    kernels: Mapping[Kernel, ir.Function],
    numbering: Numbering,
) -> ir.Function:
    code = ir.Function(module, ir.FunctionType(INT32, [POINTER] * 4), name)
    code.linkage = "internal"
    code.attributes.add("noinline")
    entry = _Entry(code, function, numbering)
    entry.check_inputs()
    if name.startswith(MAIN) and amx.is_used(module):
        entry.ask_for_amx()
    entry.run_segments(kernels)
    return code


def export_entry(code: ir.Function, usual_name: str, own_name: str) -> None:
    """The usual name is weak, so that several variants link into one library under their own."""
    for name, linkage in ((usual_name, "weak"), (own_name, "")):
        exported = ir.Function(code.module, code.ftype, name)
        exported.linkage, builder = linkage, ir.IRBuilder(exported.append_basic_block())
        builder.ret(builder.call(code, exported.args))


class _Entry:
    def __init__(self, code: ir.Function, function: Function, numbering: Numbering) -> None:
        self.messages, self._arenas = numbering.messages, numbering.arenas
        self._known = list(function.input_symbols)
        self._function = function
        self._context, weights, self._inputs, self._outputs = code.args
        self._builder = builder = ir.IRBuilder(code.append_basic_block())
        self._indices = CheckedIndices(builder)
        counts = {
            "input": len(function.inputs),
            "output": len(function.outputs),
            "slot": len(function.slots),
        }
        places = [
            Place(space, number) for space, count in counts.items() for number in range(count)
        ]
        places += (Place(x, use.number) for use in function.states for x in ("state", "next"))
        self._base_numbers = {place: number for number, place in enumerate(places, 1)}  # 0: weights
        most_buffers = max((len(step.places) for step in function.all_steps), default=0)
        self._bases, self._symbols, self._closure = (
            abi.opaque(builder.alloca(ir.ArrayType(INT64, size)))
            for size in (len(places) + 1, len(function.symbols), Closure.BUFFERS + most_buffers)
        )
        builder.store(weights, self._bases)
        builder.store(self._context, word(builder, self._closure, Closure.CONTEXT))
        builder.store(weights, word(builder, self._closure, Closure.WEIGHTS))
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
        for number, declared in enumerate(self._function.inputs.values()):
            self._set_base(Place("input", number), self._read(self._inputs, position, POINTER))
            for axis in range(len(declared.shape)):
                given[Axis(number, axis)] = self._read(self._inputs, position + 1 + axis)
            position += 1 + len(declared.shape)
        read = [use for use in self._function.states if use.before]
        if self._function.states:
            self._states = StateTable(self._builder, self._read(self._inputs, position, POINTER))
        kept = {
            Axis(number, axis): self._states.size(use, axis)
            for number, use in enumerate(read, len(self._function.inputs))
            for axis in range(len(self._function.given[number][1].shape))
        }
        given |= kept
        for number, (symbol, source) in enumerate(symbol_sources(self._function).items()):
            self._indices.define(symbol, given[source])
            self._builder.store(given[source], word(self._builder, self._symbols, number))
        for each in requirements(self._function):
            left = (
                given[each.left] if isinstance(each.left, Axis) else self._indices.value(each.left)
            )
            right = self._indices.value(each.right)
            if each.left in kept and each.relation == "==":  # one that is unbound fits any size
                is_unbound = self._builder.icmp_signed("<", left, INT64(0))
                left = self._builder.select(is_unbound, right, left)
            self._require(left, each.relation, right, *each.message)
        for use in read:
            self._reserve(use, "state", use.before)

    def ask_for_amx(self) -> None:
        self._require(amx.ask_permission(self._builder), "==", INT64(0), amx.REFUSAL)

    def _obtain(self, callback: str, which: ir.Value, size: ir.Value) -> ir.Value:
        builder = self._indices.builder
        pointer = abi.call_back(builder, self._context, callback, which, size)
        self._fail_if(
            builder.icmp_unsigned("==", pointer, POINTER(None)), Status.OUT_OF_MEMORY, size
        )
        return pointer

    def _reserve(self, use: StateUse, space: str, declared: TensorType | None) -> None:
        assert declared
        size = self._indices.value(declared.bytes)
        self._fail_if(self._indices.overflowed, Status.OUT_OF_MEMORY, INT64(-1))
        pointer = self._obtain("reserve", self._states.block(use, space), size)
        self._set_base(Place(space, use.number), pointer)

    def run_segments(self, kernels: Mapping[Kernel, ir.Function]) -> None:
        steps = self._function.steps
        table = StepTable(
            self._builder.module, self._function, kernels, self._base_numbers, self.messages
        )
        ends = [number + 1 for number, step in enumerate(steps) if step.binds is not None]
        written = {
            x: bisect.bisect(ends, at) for at, step in enumerate(steps) for x in step.written
        }
        for segment, (begin, end) in enumerate(itertools.pairwise([0, *ends, len(steps)])):
            count = len(self._function.outputs)
            self._get_memory(
                segment,
                [written.get(Place("output", n), len(ends)) == segment for n in range(count)],
            )
            for use in (use for use in self._function.states if use.after):
                space = "state" if use.in_place else "next"
                if written.get(Place(space, use.number), len(ends)) == segment:
                    self._reserve(use, space, use.after)
            table.run(self._indices, range(begin, end), self._context, self._closure, self._bases)
            if segment < len(ends):
                self._bind(steps[end - 1])
        for use in self._function.states:
            declared = use.after or use.before
            self._states.commit(use, map(self._indices.value, declared.shape if declared else ()))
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
            value, word(self._builder, self._symbols, self._function.symbols.index(symbol))
        )
        self._known.append(symbol)
        for each in guards_on(self._function, self._known, symbol):
            assert not isinstance(each.left, Axis)
            self._require(
                self._indices.value(each.left),
                each.relation,
                self._indices.value(each.right),
                *each.message,
            )

    def _get_memory(self, segment: int, wanted_outputs: Sequence[bool]) -> None:
        builder, indices, function = self._builder, self._indices, self._function
        slots = [number for number, owner in enumerate(function.slot_segments) if owner == segment]
        # Slots with equal tenants share their code, however many there are.
        kinds = [frozenset(function.slots[number]) for number in slots]
        counts, tenants = (
            collections.Counter(kinds),
            dict(zip(kinds, map(function.slots.__getitem__, slots))),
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
            (1 + len(x.shape) for x in function.outputs.values()), initial=0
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
                zip(positions, function.outputs.items())
            )
            if wanted_outputs[number]
        ]
        self._fail_if(indices.overflowed, Status.OUT_OF_MEMORY, INT64(-1))
        for number, position, name, declared, (size, *shape) in outputs:
            given = self._read(self._outputs, position, POINTER)
            with indices.when(builder.icmp_unsigned("==", given, POINTER(None))):
                for offset, item in enumerate(
                    [self._obtain("allocate", INT64(-1), size), *shape], position
                ):
                    indices.builder.store(item, word(indices.builder, self._outputs, offset))
            for axis, expected in enumerate(declared.shape):
                given = self._read(self._outputs, position + 1 + axis)
                message = size_message(f"axis {axis} of output {name!r}", expected)
                self._require(given, "==", indices.value(expected), *message)
            self._set_base(Place("output", number), self._read(self._outputs, position, POINTER))
        arena = self._obtain("allocate", INT64(next(self._arenas)), total)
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
