"""Emits a kernel: one task function for each phase, and a function that launches them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from llvmlite import ir

from nncomp.codegen.llvm import abi, amx, arithmetic, dots, memory
from nncomp.codegen.llvm.abi import INT64, POINTER, VOID, Closure, splat, word
from nncomp.codegen.llvm.indices import Indices
from nncomp.codegen.numba.source import Source, phase_source
from nncomp.ir import dims
from nncomp.ir.dims import Symbol
from nncomp.ir.kernel import expressions, statements
from nncomp.ir.kernel.expressions import Buffer, Expr, Mask
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.kernel.statements import Loop, Phase, Statement
from nncomp.ir.kernel.verifier import verify_kernel
from nncomp.ir.target import Target
from nncomp.runtime.executable import Status

_PARALLEL_CYCLES = 6000  # below this, other threads cost more than they save
_X86_REGISTERS = {128: "xmm", 256: "ymm", 512: "zmm"}


@dataclass(frozen=True)
class Setting:
    target: Target
    backend: str = "llvm"
    # The phases that are left to numba, which the module only declares.
    sources: list[Source] = field(default_factory=list)


def emit_kernel(module: ir.Module, name: str, kernel: Kernel, setting: Setting) -> ir.Function:
    """A function of the closure that runs the whole kernel."""
    verify_kernel(kernel, setting.target)
    launch = _function(module, abi.KERNEL, name)
    (closure,) = launch.args
    indices = _begin(launch, closure, kernel.symbols)
    for number, phase in enumerate(kernel.phases):
        task = _emit_task(module, f"{name}.phase{number}", kernel, phase, setting)
        builder, count = indices.builder, indices.value(phase.tasks.extent)
        shared = builder.icmp_signed(">=", indices.value(phase.cycles), INT64(_PARALLEL_CYCLES))
        with indices.when(shared):
            context = indices.builder.load(
                word(indices.builder, closure, Closure.CONTEXT), typ=POINTER
            )
            abi.call_back(indices.builder, context, "parallel_for", task, closure, count)
        with indices.when(builder.not_(shared)):
            indices.builder.call(task, [closure, INT64(0), count, INT64(0)])
    indices.builder.ret_void()
    return launch


def _function(module: ir.Module, kind: ir.FunctionType, name: str) -> ir.Function:
    function = ir.Function(module, kind, name)
    function.linkage = "internal"
    function.attributes.add("nounwind")
    return function


def _begin(function: ir.Function, closure: ir.Value, symbols: Sequence[Symbol]) -> Indices:
    builder = ir.IRBuilder(function.append_basic_block("start"))
    indices = Indices(builder)
    for symbol, size in zip(symbols, symbol_values(builder, closure, len(symbols))):
        indices.define(symbol, size)
    return indices


def symbol_values(builder: ir.IRBuilder, closure: ir.Value, count: int) -> Iterator[ir.Value]:
    values, positions = (
        builder.load(word(builder, closure, at), typ=POINTER)
        for at in (Closure.SYMBOLS, Closure.POSITIONS)
    )
    for number in range(count):
        position = builder.load(word(builder, positions, number), typ=INT64)
        yield builder.load(word(builder, values, position), typ=INT64)


def _emit_task(
    module: ir.Module, name: str, kernel: Kernel, phase: Phase, setting: Setting
) -> ir.Function:
    kinds = {type(statement) for statement in statements.flattened(phase.tasks.body)}
    if setting.backend == "numba" or statements.CallFunction in kinds:
        return _emit_python_task(module, name, kernel, phase.tasks, setting)
    used = dict(enumerate(kernel.buffers))
    if len(kernel.phases) > 1:  # as in a long concatenation, where each touches only a few
        names = statements.buffer_names([phase.tasks])
        used = {at: buffer for at, buffer in used.items() if buffer.name in names}
    # Only parameters can be `noalias`, so the loops get a function of their own. If LLVM inlined
    # it, it would optimise them twice.
    kind = ir.FunctionType(VOID, [POINTER, INT64, INT64, *[POINTER] * len(used)])
    body = _function(module, kind, f"{name}.loops")
    body.attributes.add("noinline")
    for argument in body.args[3:]:
        argument.add_attribute("noalias")
    _Body(body, used.values(), kernel.symbols, setting).emit(phase)

    task, builder, buffers = _start_task(module, name, used)
    builder.call(body, [*task.args[:3], *buffers])
    builder.ret_void()
    return task


def _emit_python_task(
    module: ir.Module, name: str, kernel: Kernel, tasks: Loop, setting: Setting
) -> ir.Function:
    setting.sources.append(source := phase_source(name.replace(".", "_"), kernel, tasks))
    task, builder, buffers = _start_task(module, name, range(len(kernel.buffers)))
    closure, begin, end, _ = task.args
    context = builder.load(word(builder, closure, Closure.CONTEXT), typ=POINTER)
    first_check = builder.load(word(builder, closure, Closure.FIRST_CHECK), typ=INT64)
    sizes = list(symbol_values(builder, closure, len(kernel.symbols)))
    errors = abi.field(builder, context, "code")
    abi.call(builder, source.name, VOID, [errors, first_check, begin, end, *sizes, *buffers])
    builder.ret_void()
    return task


def _start_task(
    module: ir.Module, name: str, positions: Iterable[int]
) -> tuple[ir.Function, ir.IRBuilder, list[ir.Value]]:
    task = _function(module, abi.TASK, name)
    task.attributes.add("noinline")
    builder, closure = ir.IRBuilder(task.append_basic_block()), task.args[0]
    places = (Closure.BUFFERS + at for at in positions)
    return task, builder, [builder.load(word(builder, closure, at), typ=POINTER) for at in places]


class _Body:
    def __init__(
        self,
        function: ir.Function,
        buffers: Iterable[Buffer],
        symbols: Sequence[Symbol],
        setting: Setting,
    ) -> None:
        self._target = setting.target
        self._closure, self._begin, self._end, *pointers = function.args
        self._stack = ir.IRBuilder(function.append_basic_block("stack"))
        self._indices = _begin(function, self._closure, symbols)
        self._stack.position_before(self._stack.branch(self._indices.builder.block))
        self._buffers = {buffer.name: pointer for buffer, pointer in zip(buffers, pointers)}
        self._named: dict[Expr, ir.Value] = {}
        self._cells: dict[Expr, ir.Value] = {}  # of mutable variables; LLVM makes them registers
        # Since the last branch. Going through the cells at every use would double the code.
        self._assigned: dict[Expr, ir.Value] = {}
        self._splats: dict[tuple[ir.Block, Expr, int], ir.Value] = {}

    def emit(self, phase: Phase) -> None:
        if phase.matrix_shapes:
            amx.configure(self._indices, self._stack, phase.matrix_shapes)
        self._loop(phase.tasks, self._begin, self._end)
        if phase.matrix_shapes:
            amx.release(self._indices.builder)
        self._indices.builder.ret_void()

    def _loop(self, loop: Loop, begin: ir.Value, end: ir.Value) -> None:
        condition = loop.condition
        going = None if condition is None else lambda: self._value(condition)
        self._before_branch()
        with self._indices.loop(begin, end, going, dims.bounds(loop.extent)[1]) as counter:
            self._indices.define(loop.counter, counter)
            self._block(loop.body)

    def _block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            self._statement(statement)
        self._before_branch()

    def _before_branch(self) -> None:
        for variable, value in self._assigned.items():
            self._indices.builder.store(value, self._cells[variable])
        self._assigned.clear()

    def _statement(self, statement: Statement) -> None:
        indices, builder = self._indices, self._indices.builder
        match statement:
            case statements.Define(Symbol() as symbol, value):
                indices.define(symbol, self._value(value))
            case statements.Define(Expr() as variable, value, False):
                self._named[variable] = self._value(value)
            case statements.Define(Expr() as variable, value) | statements.Assign(variable, value):
                if variable not in self._cells:
                    kind = arithmetic.register_type(variable.dtype, variable.lanes)
                    self._cells[variable] = self._stack.alloca(kind)
                self._assigned[variable] = splat(builder, self._value(value), variable.lanes)
            case statements.Allocate(buffer, size, None):
                space = self._stack.alloca(ir.ArrayType(arithmetic.memory_type(buffer.dtype), size))
                space.align = 64
                self._buffers[buffer.name] = abi.opaque(space)
            case statements.Write(buffer, offset, value, mask):
                base = self._buffers[buffer.name]
                memory.store(
                    indices, base, buffer.dtype, offset, self._value(value), self._mask(mask, {})
                )
            case statements.Prefetch(buffer, offset, to_write):
                base = self._buffers[buffer.name]
                memory.prefetch(indices, base, buffer.dtype, offset, to_write)
            case statements.Fence():
                self._fence(statement)
            case statements.MatrixInstruction():
                amx.emit(indices, statement, self._buffers)
            case statements.Check():
                self._check(statement)
            case statements.Loop(_, extent):
                self._loop(statement, INT64(0), indices.value(extent))
            case statements.When(condition, body):
                taken = self._value(condition)
                self._before_branch()
                with indices.when(taken):
                    self._block(body)
            case _:
                raise statements.unsupported(statement, "LLVM")

    def _fence(self, fence: statements.Fence) -> None:
        values = [self._value(vector) for vector in (*fence.vectors, *fence.others)]
        registers = ["w"] * len(values)  # any of Arm's
        if self._target.architecture == "x86_64":
            name = _X86_REGISTERS[self._target.vector_bits]
            fixed = (f"{{{name}{fence.first_register + n}}}" for n in range(len(fence.vectors)))
            registers = [*fixed, *["v"] * len(fence.others)]
        kind = ir.FunctionType(VOID, [value.type for value in values])
        self._indices.builder.asm(kind, "", ",".join(registers), values, side_effect=True)

    def _mask(self, mask: Mask, shared: dict[Expr, ir.Value]) -> ir.Value | None:
        return None if mask is None else self._value(mask, shared)

    def _value(self, expr: Expr, shared: dict[Expr, ir.Value] | None = None) -> ir.Value:
        """`shared` holds the subexpressions that this statement has emitted already."""
        shared = {} if shared is None else shared
        if expr not in shared:
            shared[expr] = self._emit(expr, shared)
        return shared[expr]

    def _emit(self, expr: Expr, shared: dict[Expr, ir.Value]) -> ir.Value:
        builder = self._indices.builder
        match expr:
            case expressions.Literal(dtype, _, number):
                return arithmetic.constant(number, dtype)
            case expressions.Index(dim=dim):
                return self._indices.value(dim)
            case expressions.Load(_, _, buffer, offset, mask):
                base, chosen = self._buffers[buffer.name], self._mask(mask, shared)
                return memory.load(self._indices, base, buffer.dtype, offset, chosen, self._target)
            case expressions.Pick(_, _, sources):
                first, second = sources[0][0], list(dict(sources))[-1]
                picks = [at + first.lanes * (vector is not first) for vector, at in sources]
                low, high = (self._value(vector, shared) for vector in (first, second))
                return abi.shuffle(builder, low, high, picks)
            case expressions.Apply(dtype, lanes, name, operands):
                arguments = [self._value(operand, shared) for operand in operands]
                if name.startswith(("fma", "dot.")) and operands[0] in self._named:
                    arguments[0] = self._spread(operands[0], lanes)
                if name == "cast":
                    return arithmetic.convert(builder, arguments[0], operands[0].dtype, dtype)
                if name.startswith("dot."):
                    return dots.dot(builder, self._target, name.removeprefix("dot."), *arguments)
                if name == "bitcast":
                    return builder.bitcast(arguments[0], arithmetic.register_type(dtype, lanes))
                return arithmetic.primitive(builder, name, operands[-1].dtype, arguments)
        if not isinstance(expr, expressions.Variable):
            raise statements.unsupported(expr, "LLVM")
        return self._named.get(expr) or self._assigned.get(expr) or builder.load(self._cells[expr])

    def _spread(self, named: Expr, lanes: int) -> ir.Value:
        """Once for all the vectors of a tile's row."""
        builder = self._indices.builder
        if (key := (builder.block, named, lanes)) not in self._splats:
            self._splats[key] = splat(builder, self._named[named], lanes)
        return self._splats[key]

    def _check(self, check: statements.Check) -> None:
        indices, failed = self._indices, self._value(check.failed)
        with indices.when(memory.any_lane(indices.builder, failed)):
            builder = indices.builder
            context = builder.load(word(builder, self._closure, Closure.CONTEXT), typ=POINTER)
            # The first thread to fail fills in the record.
            code = abi.field(builder, context, "code")
            code.type = ir.PointerType(INT64)
            swap = builder.cmpxchg(
                code, INT64(Status.OK.value), INT64(Status.CHECK_FAILED.value), "monotonic"
            )
            with indices.when(builder.extract_value(swap, 1)):
                self._record(check, failed, context)

    def _record(self, check: statements.Check, failed: ir.Value, context: ir.Value) -> None:
        builder = self._indices.builder
        first = builder.load(word(builder, self._closure, Closure.FIRST_CHECK), typ=INT64)
        builder.store(builder.add(first, INT64(check.number)), abi.field(builder, context, "check"))
        for position, expr in enumerate(check.values):
            value = self._value(expr)
            if expr.lanes > 1:
                flags = builder.bitcast(splat(builder, failed, expr.lanes), ir.IntType(expr.lanes))
                lane = builder.cttz(builder.zext(flags, INT64), abi.BIT(0))
                value = builder.extract_element(value, lane)
            builder.store(value, abi.field(builder, context, "values", position))
