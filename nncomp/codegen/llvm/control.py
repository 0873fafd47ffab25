"""Emits the step of a Loop. It is launched like a kernel, and calls the entry point of its body.

Such a call takes a record for each tensor: its address, and then its sizes. For an output, the
address may be `~slot`, which has the callee allocate it in that slot of the context's workspace.
"""

import itertools
from collections.abc import Iterable, Sequence

from llvmlite import ir

from nncomp.codegen.llvm import abi
from nncomp.codegen.llvm.abi import BYTE, INT64, POINTER, VOID, Closure, word
from nncomp.codegen.llvm.frame import Frame, Numbering
from nncomp.codegen.llvm.kernels import symbol_values
from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.program import Driver
from nncomp.ir.types import TensorType, bits


def emit_driver(
    module: ir.Module, driver: Driver, bodies: Sequence[ir.Function], numbering: Numbering
) -> ir.Function:
    code = ir.Function(module, abi.KERNEL, module.get_unique_name(driver.name))
    code.linkage = "internal"
    _Caller(code, driver, numbering).loop(*bodies)
    return code


class _Records:
    """These lie on the stack, one after the other."""

    def __init__(self, frame: Frame, types: Iterable[TensorType]) -> None:
        self._frame, self._types = frame, list(types)
        self.starts = list(itertools.accumulate((1 + len(x.shape) for x in self._types), initial=0))
        self.words = abi.opaque(frame.builder.alloca(ir.ArrayType(INT64, self.starts[-1])))

    def at(self, number: int, position: int = 0) -> ir.Value:
        return word(self._frame.builder, self.words, self.starts[number] + position)

    def set(self, number: int, address: ir.Value, shape: Sequence[Dim] = ()) -> None:
        for position, item in enumerate([address, *map(self._frame.indices.value, shape)]):
            self._frame.builder.store(item, self.at(number, position))

    def address(self, number: int) -> ir.Value:
        return self._frame.read(self.words, self.starts[number], POINTER)

    def bytes(self, number: int) -> ir.Value:
        total = INT64(bits(self._types[number].dtype) // 8)
        for position in range(self.starts[number] + 1, self.starts[number + 1]):
            total = self._frame.builder.mul(total, self._frame.read(self.words, position))
        return total


class _Caller(Frame):
    def __init__(self, code: ir.Function, driver: Driver, numbering: Numbering) -> None:
        (self._closure,), self._driver = code.args, driver
        builder = ir.IRBuilder(code.append_basic_block())
        context = builder.load(word(builder, self._closure, Closure.CONTEXT), typ=POINTER)
        super().__init__(builder, context, numbering)
        sizes = symbol_values(builder, self._closure, len(driver.symbols))
        for symbol, size in zip(driver.symbols, sizes):
            self.indices.define(symbol, size)

    def _buffer(self, number: int) -> ir.Value:
        return self.read(self._closure, Closure.BUFFERS + number, POINTER)

    def _copy(self, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
        arguments = target, source, size, abi.BIT(0)
        abi.call(self.builder, "llvm.memcpy", VOID, arguments, POINTER, POINTER, INT64)

    def _inputs(self, operands: Sequence[tuple[int, TensorType]]) -> _Records:
        given = [(self._buffer(number), declared) for number, declared in operands]
        empty = (TensorType("uint8", (0, dims.of(x))) for x in self._driver.symbols)
        given += ((POINTER(None), declared) for declared in empty)
        records = _Records(self, (declared for _, declared in given))
        for number, (address, declared) in enumerate(given):
            records.set(number, address, declared.shape)
        return records

    def _call(self, body: ir.Function, inputs: _Records, outputs: _Records) -> None:
        weights = self.read(self._closure, Closure.WEIGHTS, POINTER)
        status = self.builder.call(body, [self.context, weights, inputs.words, outputs.words])
        with self.indices.when(self.builder.icmp_signed("!=", status, status.type(0))):
            self.builder.ret_void()

    def _deliver(self, result: int, source: ir.Value, size: ir.Value) -> None:
        number, declared = self._driver.results[result]
        message = "a loop's state must keep its size, and went from ", 1, " bytes to ", 0
        self.require(size, "==", self.indices.value(declared.bytes), *message)
        self._copy(self._buffer(number), source, size)

    def loop(self, body: ir.Function) -> None:
        """Each state alternates between two slots, so no iteration copies it."""
        driver, states = self._driver, range(self._driver.states)
        inputs = self._inputs(driver.operands)
        outputs = _Records(self, driver.bodies[0].outputs.values())
        count, counter = self.read(inputs.address(0), 0), self._buffer(driver.results[0][0])
        inputs.set(0, counter)
        self.builder.store(INT64(0), counter)
        slots = [(INT64(~self.new_slot()), INT64(~self.new_slot())) for _ in states]
        stacks = list(enumerate(driver.results[1:]))[len(states) :]
        for _, (_, declared) in stacks[:1]:
            message = "a loop of ", 0, " iterations has room for ", 1
            self.require(count, "<=", self.indices.value(declared.shape[0]), *message)

        def going() -> ir.Value:
            return self.builder.trunc(self.builder.load(inputs.address(1), typ=BYTE), abi.BIT)

        with self.indices.when(going()), self.indices.loop(INT64(0), count, going) as iteration:
            builder = self.builder
            for state in states:
                outputs.set(state, builder.select(builder.trunc(iteration, abi.BIT), *slots[state]))
            for number, (buffer, declared) in stacks:
                row = TensorType(declared.dtype, declared.shape[1:])
                offset = builder.mul(iteration, self.indices.value(row.bytes))
                address = builder.gep(self._buffer(buffer), [offset], source_etype=BYTE)
                outputs.set(number, address, row.shape)
            self._call(body, inputs, outputs)
            self._copy(inputs.at(1), outputs.at(0), INT64(8 * outputs.starts[len(states)]))
            builder.store(builder.add(iteration, INT64(1)), counter)
        for state in states:
            self._deliver(1 + state, inputs.address(1 + state), inputs.bytes(1 + state))
        self.builder.ret_void()
