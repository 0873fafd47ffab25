"""Emits the step of a Loop or an If. It is launched like a kernel, and calls its bodies.

Such a call takes a record for each tensor: its address, and then its sizes. For an output, the
address may be `~slot`, which has the callee allocate it in that slot of the context's workspace.
"""

import itertools
from collections.abc import Iterable, Sequence

from llvmlite import ir

from nncomp.codegen.llvm import abi
from nncomp.codegen.llvm.abi import BIT, BYTE, INT64, POINTER, VOID, Closure, word
from nncomp.codegen.llvm.frame import Frame, Numbering
from nncomp.codegen.llvm.kernels import symbol_values
from nncomp.codegen.requirements import Axis, requirement_of
from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.program import Argument, Driver
from nncomp.ir.types import TensorType, bits


def emit_driver(
    module: ir.Module, driver: Driver, bodies: Sequence[ir.Function], numbering: Numbering
) -> ir.Function:
    code = ir.Function(module, abi.KERNEL, module.get_unique_name(driver.name))
    code.linkage = "internal"
    caller = _Caller(code, driver, numbering)
    if driver.states:
        caller.loop(*bodies)
    else:
        caller.branch(*bodies)
    caller.builder.ret_void()
    return code


class _Records:
    """These lie on the stack, one after the other."""

    def __init__(self, frame: Frame, types: Iterable[TensorType]) -> None:
        self._frame, self.types = frame, list(types)
        self.starts = list(itertools.accumulate((1 + len(x.shape) for x in self.types), initial=0))
        self.words = abi.opaque(frame.builder.alloca(ir.ArrayType(INT64, self.starts[-1])))

    def at(self, number: int, position: int = 0) -> ir.Value:
        return word(self._frame.builder, self.words, self.starts[number] + position)

    def set(self, number: int, address: ir.Value, shape: Sequence[Dim] = ()) -> None:
        for position, item in enumerate([address, *map(self._frame.indices.value, shape)]):
            self._frame.builder.store(item, self.at(number, position))

    def address(self, number: int) -> ir.Value:
        return self._frame.read(self.words, self.starts[number], POINTER)

    def bytes(self, number: int) -> ir.Value:
        total = INT64(bits(self.types[number].dtype) // 8)
        for position in range(self.starts[number] + 1, self.starts[number + 1]):
            total = self._frame.builder.mul(total, self._frame.read(self.words, position))
        return total


class _Growing:
    """Rows are appended to this memory. It doubles when it is full, into the other of two slots."""

    def __init__(self, frame: Frame) -> None:
        self._frame, builder = frame, frame.builder
        first, second, self.row_slot = (INT64(frame.new_slot()) for _ in range(3))
        self._both = builder.add(first, second)
        self._slot, self._used, self._room = (builder.alloca(INT64) for _ in range(3))
        self.start = abi.opaque(builder.alloca(POINTER))
        builder.store(frame.obtain("allocate", first, INT64(0)), self.start)
        for cell, value in ((self._slot, first), (self._used, INT64(0)), (self._room, INT64(0))):
            builder.store(value, cell)

    def append(self, row: ir.Value, size: ir.Value) -> None:
        frame, builder = self._frame, self._frame.builder
        needed = builder.add(used := builder.load(self._used), size)
        with frame.indices.when(builder.icmp_signed(">", needed, builder.load(self._room))):
            inner = frame.builder
            slot, room = inner.sub(self._both, inner.load(self._slot)), inner.add(needed, used)
            larger = frame.obtain("allocate", slot, room)
            _copy(inner, larger, frame.read(self.start, 0, POINTER), used)
            for cell, value in ((self._slot, slot), (self._room, room), (self.start, larger)):
                inner.store(value, cell)
        end = builder.gep(frame.read(self.start, 0, POINTER), [used], source_etype=BYTE)
        _copy(builder, end, row, size)
        builder.store(needed, self._used)


def _copy(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    abi.call(builder, "llvm.memcpy", VOID, [target, source, size, BIT(0)], POINTER, POINTER, INT64)


class _Caller(Frame):
    def __init__(self, code: ir.Function, driver: Driver, numbering: Numbering) -> None:
        (self._closure,), self._driver = code.args, driver
        builder = ir.IRBuilder(code.append_basic_block())
        context = builder.load(word(builder, self._closure, Closure.CONTEXT), typ=POINTER)
        super().__init__(builder, context, numbering)
        sizes = symbol_values(builder, self._closure, len(driver.symbols))
        for symbol, size in zip(driver.symbols, sizes):
            self.indices.define(symbol, size)

    def _buffer(self, tensor: Argument) -> ir.Value:
        return self.read(self._closure, Closure.BUFFERS + tensor.buffer, POINTER)

    def _flag(self, address: ir.Value) -> ir.Value:
        return self.builder.icmp_unsigned("!=", self.builder.load(address, typ=BYTE), BYTE(0))

    def _inputs(self, operands: Sequence[Argument]) -> _Records:
        given = [(self._buffer(x), x.type) for x in operands]
        empty = (TensorType("uint8", (0, dims.of(x))) for x in self._driver.symbols)
        given += ((POINTER(None), declared) for declared in empty)
        records = _Records(self, (declared for _, declared in given))
        for number, (address, declared) in enumerate(given):
            records.set(number, address, declared.shape)
        return records

    def _call(self, body: ir.Function, inputs: _Records, outputs: _Records) -> ir.Value:
        """Gives whether it failed. The context then says why."""
        weights = self.read(self._closure, Closure.WEIGHTS, POINTER)
        status = self.builder.call(body, [self.context, weights, inputs.words, outputs.words])
        return self.builder.icmp_signed("!=", status, status.type(0))

    def branch(self, *bodies: ir.Function) -> None:
        """An open result that is also an output gets the caller's record, and so is not copied."""
        driver, (condition, *captured) = self._driver, self._driver.operands
        inputs, outputs = self._inputs(captured), _Records(self, (x.type for x in driver.results))
        records = self.read(self._closure, Closure.BUFFERS + len(driver.buffers) - 1, POINTER)
        forwarded = []
        for number, x in enumerate(driver.results):
            if x.record is not None:
                size = INT64(8 * (1 + len(x.type.shape)))
                forwarded.append((outputs.at(number), word(self.builder, records, x.record), size))
                _copy(self.builder, *forwarded[-1])
            elif x.is_open:
                outputs.set(number, INT64(~self.new_slot()))
            else:
                outputs.set(number, self._buffer(x), x.type.shape)
        flag = self._flag(self._buffer(condition))
        for taken, body, guards in zip((flag, self.builder.not_(flag)), bodies, driver.guards):
            with self.indices.when(taken):
                for each in map(requirement_of, guards):
                    assert not isinstance(each.left, Axis)
                    left, right = map(self.indices.value, (each.left, each.right))
                    self.require(left, each.relation, right, *each.message)
                self._call(body, inputs, outputs)
        for own, record, size in forwarded:  # even after a failure, so that the host frees it
            _copy(self.builder, record, own, size)
        for number, x in enumerate(driver.results):
            if x.is_open:
                self.builder.store(outputs.address(number), self._buffer(x))

    def loop(self, body: ir.Function) -> None:
        """Each state alternates between two slots, so no iteration copies it."""
        driver, (done, *results) = self._driver, self._driver.results
        inputs, states = self._inputs(driver.operands), range(driver.states)
        outputs = _Records(self, driver.bodies[0].outputs.values())
        count, counter = self.read(inputs.address(0), 0), self._buffer(done)
        inputs.set(0, counter)
        self.builder.store(INT64(0), counter)
        slots = [self._pair(outputs, state) for state in states]
        stacks = dict(list(enumerate(results))[len(states) :])
        growing = {number: _Growing(self) for number, x in stacks.items() if x.is_open}
        for capacity in dict.fromkeys(x.type.shape[0] for x in stacks.values() if not x.is_open):
            message = "a loop of ", 0, " iterations has room for ", 1
            self.require(count, "<=", self.indices.value(capacity), *message)

        def going() -> ir.Value:
            return self._flag(inputs.address(1))

        with self.indices.when(going()), self.indices.loop(INT64(0), count, going) as iteration:
            builder = self.builder
            for state in states:
                outputs.set(state, builder.select(builder.trunc(iteration, BIT), *slots[state]))
            for number, stack in stacks.items():
                if number in growing:
                    outputs.set(number, builder.not_(growing[number].row_slot))
                else:
                    outputs.set(number, *self._row(stack, iteration))
            with self.indices.when(self._call(body, inputs, outputs)):
                self.builder.ret_void()
            _copy(builder, inputs.at(1), outputs.at(0), INT64(8 * outputs.starts[len(states)]))
            for number, memory in growing.items():
                memory.append(outputs.address(number), outputs.bytes(number))
            builder.store(builder.add(iteration, INT64(1)), counter)
        for state in states:
            self._deliver(results[state], inputs.address(1 + state), inputs.bytes(1 + state))
        for number, memory in growing.items():
            self.builder.store(self.read(memory.start, 0, POINTER), self._buffer(stacks[number]))

    def _pair(self, outputs: _Records, state: int) -> list[ir.Value]:
        """Gives a state's two addresses. The body allocates only one whose size changes."""
        declared, slots = outputs.types[state], [self.new_slot(), self.new_slot()]
        if declared.shape != self._driver.operands[1 + state].type.shape:
            return [INT64(~slot) for slot in slots]
        outputs.set(state, INT64(0), declared.shape)
        return [
            self.obtain("allocate", INT64(x), self.indices.value(declared.bytes)) for x in slots
        ]

    def _row(self, stack: Argument, iteration: ir.Value) -> tuple[ir.Value, Sequence[Dim]]:
        row = TensorType(stack.type.dtype, stack.type.shape[1:])
        offset = self.builder.mul(iteration, self.indices.value(row.bytes))
        return self.builder.gep(self._buffer(stack), [offset], source_etype=BYTE), row.shape

    def _deliver(self, result: Argument, source: ir.Value, size: ir.Value) -> None:
        """It is copied, since a state that no iteration replaced lies in an operand's memory."""
        if result.is_open:
            target = self.obtain("allocate", INT64(self.new_slot()), size)
            self.builder.store(target, self._buffer(result))
        else:
            message = "a loop's state must keep its size, and went from ", 1, " bytes to ", 0
            self.require(size, "==", self.indices.value(result.type.bytes), *message)
            target = self._buffer(result)
        _copy(self.builder, target, source, size)
