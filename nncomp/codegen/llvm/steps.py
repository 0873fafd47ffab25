"""The steps as a table that one loop walks: a long model costs LLVM no more than a short one."""

from collections.abc import Mapping

from llvmlite import ir

from nncomp.codegen.llvm import abi
from nncomp.codegen.llvm.abi import BYTE, INT32, INT64, POINTER, Closure, field, word
from nncomp.codegen.llvm.indices import Indices
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import Message, Place, Program
from nncomp.runtime.executable import Status

_LAUNCH = ir.PointerType(abi.KERNEL)


class StepTable:
    """A buffer is an offset from one of the numbered bases, of which 0 is the weights. The steps'
    checks are added to `messages`."""

    def __init__(
        self,
        module: ir.Module,
        program: Program,
        kernels: Mapping[Kernel, ir.Function],
        base_numbers: Mapping[Place, int],
        messages: list[Message],
    ) -> None:
        starts, checks, weight_offsets = [0], [], program.weight_offsets
        bases: list[int] = []
        offsets: list[int] = []
        positions: list[int] = []
        first_positions = []
        for step in program.steps:
            checks.append(len(messages))
            messages += step.checks
            bases += (base_numbers.get(place, 0) for place in step.places)
            offsets += (weight_offsets[p.number] if p.space == "weight" else 0 for p in step.places)
            starts.append(len(bases))
            first_positions.append(len(positions))
            positions += map(program.symbols.index, step.kernel.symbols)
        functions = [kernels[step.kernel] for step in program.steps]
        self._kernels = abi.table(module, "step.kernels", functions, _LAUNCH)
        self._starts = abi.table(module, "step.starts", starts)
        self._checks = abi.table(module, "step.checks", checks)
        self._first_positions = abi.table(module, "step.symbols", first_positions)
        self._positions = abi.table(module, "symbol.positions", positions)
        self._bases = abi.table(module, "buffer.bases", bases)
        self._offsets = abi.table(module, "buffer.offsets", offsets)

    def run(
        self, indices: Indices, steps: range, context: ir.Value, closure: ir.Value, bases: ir.Value
    ) -> None:
        """The function returns at the first step that fails."""

        def read(array: ir.Value, position: ir.Value, kind: ir.Type = INT64) -> ir.Value:
            return indices.builder.load(word(indices.builder, array, position), typ=kind)

        with indices.loop(INT64(steps.start), INT64(steps.stop)) as step:
            builder = indices.builder
            builder.store(read(self._checks, step), word(builder, closure, Closure.FIRST_CHECK))
            positions = word(builder, self._positions, read(self._first_positions, step))
            builder.store(positions, word(builder, closure, Closure.POSITIONS))
            begin, buffers = read(self._starts, step), word(builder, closure, Closure.BUFFERS)
            with indices.loop(begin, read(self._starts, builder.add(step, INT64(1)))) as entry:
                inner, base = indices.builder, read(bases, read(self._bases, entry), POINTER)
                pointer = inner.gep(base, [read(self._offsets, entry)], source_etype=BYTE)
                inner.store(pointer, word(inner, buffers, inner.sub(entry, begin)))
            trace(indices, context, step)
            builder.call(read(self._kernels, step, _LAUNCH), [closure])
            code = builder.load(field(builder, context, "code"), typ=INT64)
            with indices.when(builder.icmp_signed("!=", code, INT64(Status.OK.value))):
                indices.builder.store(step, field(indices.builder, context, "step"))
                indices.builder.ret(indices.builder.trunc(code, INT32))


def trace(indices: Indices, context: ir.Value, step: ir.Value) -> None:
    """Tell a profiler that a step of the model itself is about to start."""
    if (builder := indices.builder).function.name != abi.MAIN:
        return
    hook = builder.load(field(builder, context, "trace"), typ=POINTER)
    with indices.when(builder.icmp_unsigned("!=", hook, POINTER(None))):
        abi.call_back(indices.builder, context, "trace", step)
