"""Emits the instructions of Intel's AMX, whose eight registers each hold a matrix."""

from collections.abc import Mapping, Sequence

from llvmlite import ir

from nncomp.codegen.llvm.abi import BYTE, INT32, INT64, VOID, call, opaque
from nncomp.codegen.llvm.arithmetic import memory_type
from nncomp.codegen.llvm.indices import Indices
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.statements import MatrixInstruction
from nncomp.ir.types import bits
from nncomp.runtime.features import ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA

INSTRUCTIONS = {
    "configure": "llvm.x86.ldtilecfg",
    "release": "llvm.x86.tilerelease",
    "clear": "llvm.x86.tilezero",
    "load": "llvm.x86.tileloadd64",
    "stream": "llvm.x86.tileloaddt164",
    "store": "llvm.x86.tilestored64",
    "amx-bf16": "llvm.x86.tdpbf16ps",
    "amx-int8": "llvm.x86.tdpbusd",
}
REFUSAL = (
    "Linux does not let this process use AMX, as when a thread has a small signal stack. "
    "Compile for cpu:x86-64-v4+avx512bf16+avx512vnni"
)


def note_use(module: ir.Module) -> None:
    """The module's entry point calls a kernel that uses AMX."""
    module.add_named_metadata("uses_amx")


def is_used(module: ir.Module) -> bool:
    return "uses_amx" in module.namedmetadata


def ask_permission(builder: ir.IRBuilder) -> ir.Value:
    """Zero if the process has it. Without it, the first instruction would end the process."""
    arguments = INT32(ARCH_REQ_XCOMP_PERM), INT64(XFEATURE_XTILEDATA)
    return builder.sext(call(builder, "arch_prctl", INT32, arguments), INT64)


def configure(indices: Indices, stack: ir.IRBuilder, shapes: Sequence[tuple[Dim, int]]) -> None:
    """The record has a palette, and then each register's bytes in a row and number of rows."""
    fields: dict[int, Dim] = {0: 1}
    for register, (rows, words) in enumerate(shapes):
        fields |= {16 + 2 * register: 4 * words, 48 + register: rows}
    builder, record = indices.builder, opaque(stack.alloca(kind := ir.ArrayType(BYTE, 64)))
    builder.store(kind(None), record)
    for place, number in fields.items():
        byte = builder.trunc(indices.value(number), BYTE)
        builder.store(byte, builder.gep(record, [INT64(place)], source_etype=BYTE))
    call(builder, INSTRUCTIONS["configure"], VOID, [record])


def release(builder: ir.IRBuilder) -> None:
    """Until then, each switch of threads saves 8 kB more."""
    call(builder, INSTRUCTIONS["release"], VOID, [])


def emit(indices: Indices, instruction: MatrixInstruction, buffers: Mapping[str, ir.Value]) -> None:
    arguments = list(map(BYTE, instruction.registers))
    if rows := instruction.rows:
        base, dtype = buffers[rows.buffer.name], rows.buffer.dtype
        arguments.append(indices.address(base, memory_type(dtype), rows.offset))
        arguments.append(indices.value(rows.pitch * (bits(dtype) // 8)))
    call(indices.builder, INSTRUCTIONS[instruction.what], VOID, arguments)
