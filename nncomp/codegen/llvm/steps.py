"""The steps as a table that one loop walks: a long model costs LLVM no more than a short one."""

import functools
from collections.abc import Mapping

from llvmlite import ir

from nncomp.codegen.llvm import abi
from nncomp.codegen.llvm.abi import BYTE, INT32, INT64, POINTER, Closure, field, word
from nncomp.codegen.llvm.indices import Indices
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import Function, Message, Place
from nncomp.runtime.executable import Status

_LAUNCH = ir.PointerType(abi.KERNEL)


class StepTable:
    """A buffer is an offset from one of the numbered bases, of which 0 is the weights. The steps'
    checks are added to `messages`."""

    def __init__(
        self,
        module: ir.Module,
        function: Function,
        kernels: Mapping[Kernel, ir.Function],
        base_numbers: Mapping[Place, int],
        messages: list[Message],
    ) -> None:
        starts, checks = [0], []
        bases: list[int] = []
        offsets: list[int] = []
        positions: list[int] = []
        first_positions = []
        for step in function.all_steps:
            checks.append(len(messages))
            messages += step.checks
            bases += (base_numbers.get(place, 0) for place in step.places)
            offsets += (p.number if p.space == "weight" else 0 for p in step.places)
            starts.append(len(bases))
            first_positions.append(len(positions))
            positions += map(function.symbols.index, step.kernel.symbols)
        functions = [kernels[step.kernel] for step in function.all_steps]
        self._kernels = abi.table(module, "step.kernels", functions, _LAUNCH)
        self._starts = abi.table(module, "step.starts", starts)
        self._checks = abi.table(module, "step.checks", checks)
        self._first_positions = abi.table(module, "step.symbols", first_positions)
        self._positions = abi.table(module, "symbol.positions", positions)
        self._bases = abi.table(module, "buffer.bases", bases)
        self._offsets = abi.table(module, "buffer.offsets", offsets)
        self._first_undoing, self._undone = len(function.steps), [at for at, _ in function.undoing]

    def run(
        self, indices: Indices, steps: range, context: ir.Value, closure: ir.Value, bases: ir.Value
    ) -> None:
        """The function returns at the first step that fails, with its states as they were."""
        with indices.loop(INT64(steps.start), INT64(steps.stop)) as step:
            builder = indices.builder
            trace(indices, context, step)
            self._launch(indices, step, closure, bases)
            code = builder.load(field(builder, context, "code"), typ=INT64)
            with indices.when(builder.icmp_signed("!=", code, INT64(Status.OK.value))):
                indices.builder.store(step, field(indices.builder, context, "step"))
                if any(at in steps for at in self._undone):
                    self._undo(indices, step, closure, bases)
                indices.builder.ret(indices.builder.trunc(code, INT32))

    def _undo(self, indices: Indices, failed: ir.Value, closure: ir.Value, bases: ir.Value) -> None:
        undone = abi.table(indices.builder.module, "step.undone", self._undone)
        with indices.loop(INT64(0), INT64(len(self._undone))) as number:
            builder = indices.builder
            with indices.when(builder.icmp_signed("<=", _read(indices, undone, number), failed)):
                step = indices.builder.add(number, INT64(self._first_undoing))
                self._launch(indices, step, closure, bases)

    def _launch(self, indices: Indices, step: ir.Value, closure: ir.Value, bases: ir.Value) -> None:
        builder, read = indices.builder, functools.partial(_read, indices)
        builder.store(read(self._checks, step), word(builder, closure, Closure.FIRST_CHECK))
        positions = word(builder, self._positions, read(self._first_positions, step))
        builder.store(positions, word(builder, closure, Closure.POSITIONS))
        begin, buffers = read(self._starts, step), word(builder, closure, Closure.BUFFERS)
        with indices.loop(begin, read(self._starts, builder.add(step, INT64(1)))) as entry:
            inner, base = indices.builder, read(bases, read(self._bases, entry), POINTER)
            pointer = inner.gep(base, [read(self._offsets, entry)], source_etype=BYTE)
            inner.store(pointer, word(inner, buffers, inner.sub(entry, begin)))
        builder.call(read(self._kernels, step, _LAUNCH), [closure])


def _read(indices: Indices, array: ir.Value, position: ir.Value, kind: ir.Type = INT64) -> ir.Value:
    return indices.builder.load(word(indices.builder, array, position), typ=kind)


def trace(indices: Indices, context: ir.Value, step: ir.Value) -> None:
    """Tell a profiler that a step of the model itself is about to start."""
    if not (builder := indices.builder).function.name.startswith(abi.MAIN):
        return
    hook = builder.load(field(builder, context, "trace"), typ=POINTER)
    with indices.when(builder.icmp_unsigned("!=", hook, POINTER(None))):
        abi.call_back(indices.builder, context, "trace", step)
