"""Emits a function's entry point, which binds symbols, checks guards, gets memory and runs
the steps."""

import bisect
import collections
import functools
import itertools
from collections.abc import Mapping, Sequence

from llvmlite import ir

from nncomp.codegen.llvm import abi, amx
from nncomp.codegen.llvm.abi import BYTE, INT32, INT64, MAIN, POINTER, Closure, field, word
from nncomp.codegen.llvm.frame import Frame, Numbering
from nncomp.codegen.llvm.states import StateTable
from nncomp.codegen.llvm.steps import StepTable, trace
from nncomp.codegen.requirements import Axis, guards_on, requirements, size_message, symbol_sources
from nncomp.ir import dims
from nncomp.ir.dims import Symbol
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import ALIGNMENT, Function, Place, StateUse, Step
from nncomp.ir.types import TensorType
from nncomp.runtime.executable import Status

ENTRY_NAME = "nncomp_run"
_MOST_SLOTS = 1 << 32  # an output's address may be `~slot`, and no memory lies that high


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


class _Entry(Frame):
    def __init__(self, code: ir.Function, function: Function, numbering: Numbering) -> None:
        self._known = list(function.input_symbols)
        self._function = function
        context, weights, self._inputs, self._outputs = code.args
        super().__init__(builder := ir.IRBuilder(code.append_basic_block()), context, numbering)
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
        builder.store(self.context, word(builder, self._closure, Closure.CONTEXT))
        builder.store(weights, word(builder, self._closure, Closure.WEIGHTS))
        builder.store(self._symbols, word(builder, self._closure, Closure.SYMBOLS))
        builder.store(INT64(Status.OK.value), field(builder, self.context, "code"))
        builder.store(INT64(-1), field(builder, self.context, "step"))

    def _set_base(self, place: Place, pointer: ir.Value) -> None:
        self.builder.store(pointer, word(self.builder, self._bases, self._base_numbers[place]))

    def check_inputs(self) -> None:
        given, position = {}, 0
        for number, declared in enumerate(self._function.inputs.values()):
            self._set_base(Place("input", number), self.read(self._inputs, position, POINTER))
            for axis in range(len(declared.shape)):
                given[Axis(number, axis)] = self.read(self._inputs, position + 1 + axis)
            position += 1 + len(declared.shape)
        read = [use for use in self._function.states if use.before]
        if self._function.states:
            self._states = StateTable(self.builder, self.read(self._inputs, position, POINTER))
        kept = {
            Axis(number, axis): self._states.size(use, axis)
            for number, use in enumerate(read, len(self._function.inputs))
            for axis in range(len(self._function.given[number][1].shape))
        }
        given |= kept
        for number, (symbol, source) in enumerate(symbol_sources(self._function).items()):
            self.indices.define(symbol, given[source])
            self.builder.store(given[source], word(self.builder, self._symbols, number))
        for each in requirements(self._function):
            left = (
                given[each.left] if isinstance(each.left, Axis) else self.indices.value(each.left)
            )
            right = self.indices.value(each.right)
            if each.left in kept and each.relation == "==":  # one that is unbound fits any size
                is_unbound = self.builder.icmp_signed("<", left, INT64(0))
                left = self.builder.select(is_unbound, right, left)
            self.require(left, each.relation, right, *each.message)
        for use in read:
            self._reserve(use, "state", use.before)

    def ask_for_amx(self) -> None:
        self.require(amx.ask_permission(self.builder), "==", INT64(0), amx.REFUSAL)

    def _reserve(self, use: StateUse, space: str, declared: TensorType | None) -> None:
        assert declared
        size = self.indices.value(declared.bytes)
        self.fail_if(self.indices.overflowed, Status.OUT_OF_MEMORY, INT64(-1))
        pointer = self.obtain("reserve", self._states.block(use, space), size)
        self._set_base(Place(space, use.number), pointer)

    def run_segments(self, kernels: Mapping[Kernel, ir.Function]) -> None:
        steps = self._function.steps
        table = StepTable(
            self.builder.module, self._function, kernels, self._base_numbers, self.messages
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
            table.run(self.indices, range(begin, end), self.context, self._closure, self._bases)
            if segment < len(ends):
                self._bind(steps[end - 1])
        for use in self._function.states:
            declared = use.after or use.before
            self._states.commit(use, map(self.indices.value, declared.shape if declared else ()))
        trace(self.indices, self.context, INT64(len(steps)))
        self.builder.ret(INT32(Status.OK.value))

    def _bind(self, step: Step) -> None:
        assert step.binds is not None
        value = self.read(self.read(self._bases, self._base_numbers[step.written[0]], POINTER), 0)
        what, symbol = f"node {step.name!r}: a size that it computes", dims.as_atom(step.binds)
        if not isinstance(symbol, Symbol) or symbol in self._known:
            self.require(
                value, "==", self.indices.value(step.binds), *size_message(what, step.binds)
            )
            return
        for relation, bound, words in ((">=", symbol.lower, "least"), ("<=", symbol.upper, "most")):
            self.require(
                value,
                relation,
                self.indices.value(bound),
                f"{what} must be at {words} {bound}, got ",
                0,
            )
        self.indices.define(symbol, value)
        self.builder.store(
            value, word(self.builder, self._symbols, self._function.symbols.index(symbol))
        )
        self._known.append(symbol)
        for each in guards_on(self._function, self._known, symbol):
            assert not isinstance(each.left, Axis)
            self.require(
                self.indices.value(each.left),
                each.relation,
                self.indices.value(each.right),
                *each.message,
            )

    def _get_memory(self, segment: int, wanted_outputs: Sequence[bool]) -> None:
        builder, indices, function = self.builder, self.indices, self._function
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
        self.fail_if(indices.overflowed, Status.OUT_OF_MEMORY, INT64(-1))
        for number, position, name, declared, (size, *shape) in outputs:
            slot = builder.not_(self.read(self._outputs, position))  # -1, the heap, for null
            is_slot = builder.icmp_unsigned("<", builder.add(slot, INT64(1)), INT64(_MOST_SLOTS))
            with indices.when(is_slot):
                for offset, item in enumerate(
                    [self.obtain("allocate", slot, size), *shape], position
                ):
                    indices.builder.store(item, word(indices.builder, self._outputs, offset))
            for axis, expected in enumerate(declared.shape):
                given = self.read(self._outputs, position + 1 + axis)
                message = size_message(f"axis {axis} of output {name!r}", expected)
                self.require(given, "==", indices.value(expected), *message)
            self._set_base(Place("output", number), self.read(self._outputs, position, POINTER))
        arena = self.obtain("allocate", INT64(self.new_slot()), total)
        if slots:
            numbers = {kind: number for number, kind in enumerate(counts)}
            self._place_slots(arena, slots[0], [numbers[kind] for kind in kinds], largest)

    def _place_slots(
        self, arena: ir.Value, first: int, kinds: Sequence[int], sizes: Sequence[ir.Value]
    ) -> None:
        """End to end. Each slot's kind says which of the sizes it has."""
        builder, table = self.builder, abi.table(self.builder.module, "slot.kinds", kinds)
        words = abi.opaque(builder.alloca(ir.ArrayType(INT64, len(sizes) + 1)))
        for position, item in enumerate([*sizes, arena]):
            builder.store(item, word(builder, words, position))
        bases = word(builder, self._bases, self._base_numbers[Place("slot", first)])
        with self.indices.loop(INT64(0), INT64(len(kinds))) as slot:
            inner, start = self.indices.builder, self.read(words, len(sizes), POINTER)
            inner.store(start, word(inner, bases, slot))
            end = inner.gep(start, [self.read(words, self.read(table, slot))], source_etype=BYTE)
            inner.store(end, word(inner, words, len(sizes)))
