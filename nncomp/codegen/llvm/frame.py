"""What an entry point and the step of a loop both do: check sizes, get memory, and fail."""

import dataclasses
import itertools
from collections.abc import Iterator

from llvmlite import ir

from nncomp.codegen.llvm import abi
from nncomp.codegen.llvm.abi import INT32, INT64, POINTER, VOID, field, word
from nncomp.codegen.llvm.indices import CheckedIndices
from nncomp.ir.program import Message
from nncomp.runtime.executable import Status


@dataclasses.dataclass
class Numbering:
    """No two functions of a program may use the same one of these."""

    messages: list[Message] = dataclasses.field(default_factory=list)  # by check number
    slots: Iterator[int] = dataclasses.field(default_factory=itertools.count)  # of the workspace


class Frame:
    def __init__(self, builder: ir.IRBuilder, context: ir.Value, numbering: Numbering) -> None:
        self.indices, self.context = CheckedIndices(builder), context
        self.messages, self.new_slot = numbering.messages, numbering.slots.__next__

    @property
    def builder(self) -> ir.IRBuilder:
        return self.indices.builder

    def read(self, array: ir.Value, position: int | ir.Value, kind: ir.Type = INT64) -> ir.Value:
        return self.builder.load(word(self.builder, array, position), typ=kind)

    def fail_if(self, failed: ir.Value, status: Status, *values: ir.Value) -> None:
        with self.indices.when(failed):
            builder = self.builder
            builder.store(INT64(status.value), field(builder, self.context, "code"))
            builder.store(INT64(len(self.messages) - 1), field(builder, self.context, "check"))
            for position, value in enumerate(values):
                builder.store(value, field(builder, self.context, "values", position))
            if builder.function.ftype.return_type == VOID:
                builder.ret_void()
            else:
                builder.ret(INT32(status.value))

    def require(self, left: ir.Value, relation: str, right: ir.Value, *message: str | int) -> None:
        """In the message, 0 stands for the left value and 1 for the right."""
        self.messages.append(message)
        failed = self.builder.not_(self.builder.icmp_signed(relation, left, right))
        self.fail_if(failed, Status.CHECK_FAILED, left, right)

    def obtain(self, callback: str, which: ir.Value, size: ir.Value) -> ir.Value:
        pointer = abi.call_back(self.builder, self.context, callback, which, size)
        is_null = self.builder.icmp_unsigned("==", pointer, POINTER(None))
        self.fail_if(is_null, Status.OUT_OF_MEMORY, size)
        return pointer
