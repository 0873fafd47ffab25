"""The state of some blocks' threads. A register is an array, with an element for each thread."""

import functools

import numpy as np

from emulator.memory import Fault, LocalMemory, Outstanding, SharedMemory

_UNSET = "0xA5A5A5A5A5A5A5A5"


class Threads:
    def __init__(self, blocks, per_block, shared_bytes, memory):
        self.count, self.per_block = len(blocks) * per_block, per_block
        self.block, number = np.divmod(np.arange(self.count), per_block)
        self.special = {"%tid.x": number, "%ctaid.x": np.array(blocks)[self.block]}
        self.memory, self.shared = memory, SharedMemory(self.block, shared_bytes)
        self.copies, self.products = Outstanding(self.count), Outstanding(self.count)
        self.early = np.zeros(self.count, bool)  # the kernel before may still be running


class Frame:
    """One call of a function, whose `parameters` are by name and then by offset. `active` is the
    threads that run the current instruction."""

    def __init__(self, threads, function, parameters):
        self.threads, self.function, self.parameters = threads, function, parameters
        self.active = np.ones(threads.count, bool)
        self.values = {}  # never changed in place; one element stands for all threads
        self.local, self.carry = LocalMemory(threads.count, function.local_bytes), 0
        self.busy = {}  # for a register, how many wgmmas of each thread are still using it

    def read(self, operand, dtype):
        if operand in self.busy and self.busy[operand][self.active].any():
            raise Fault(f"{operand} is used before its wgmma has been awaited")
        if (bits := self.values.get(operand)) is not None:
            return reinterpreted(bits, dtype)
        if operand in self.threads.special:
            return self.threads.special[operand].astype(dtype)
        if operand in self.function.registers:
            return _immediate(_UNSET, dtype)
        return _immediate(str(self.function.addresses.get(operand, operand)), dtype)

    def read_each(self, operands, dtype):
        """As [threads, operands]."""
        columns = np.empty((self.threads.count, len(operands)), dtype)
        for number, operand in enumerate(operands):
            columns[:, number] = self.read(operand, dtype)
        return columns

    def write(self, register, value):
        bits = self.function.registers[register]
        value = value.astype(bits) if value.dtype.kind == "i" else reinterpreted(value, bits)
        if register in self.busy or not self.active.all():
            value = np.where(self.active, value, self.read(register, bits))
        self.values[register] = value

    def write_each(self, registers, columns):
        for register, column in zip(registers, np.ascontiguousarray(columns.T), strict=True):
            self.write(register, column)

    def spread(self, rows):
        """From a row for each active thread, to a row for each thread."""
        return rows if self.active.all() else rows.take(self.active.cumsum() - 1, 0)

    def address(self, operand):
        base, *offset = operand
        bits = self.function.registers.get(base, np.dtype("u8"))
        address = self.read(base, bits) + _immediate(*offset or ["0"], bits)
        return np.broadcast_to(address.astype(np.int64), self.threads.count)


def reinterpreted(value, dtype):
    """The same bits: the low ones of more, or fewer with zeros above."""
    if value.itemsize != dtype.itemsize:
        value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
    return value.view(dtype)


@functools.cache
def _immediate(text, dtype):
    number = int(text[2:], 16) if text.startswith(("0f", "0d")) else int(text.rstrip("U"), 0)
    bits = np.array([number % 2**64], np.uint64)
    return bits != 0 if dtype.kind == "b" else reinterpreted(bits, dtype)
