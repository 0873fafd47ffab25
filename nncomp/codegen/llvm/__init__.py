"""The LLVM back end."""

from llvmlite import ir

from nncomp.codegen.llvm.dots import extensions_used
from nncomp.codegen.llvm.entry import emit_entry
from nncomp.codegen.llvm.kernels import emit_kernel
from nncomp.codegen.llvm.machine import compile_module
from nncomp.ir.program import Message, Program
from nncomp.ir.target import Target


def emit_module(program: Program, target: Target) -> tuple[ir.Module, list[Message]]:
    """The whole model, and the message for each check number that it can report."""
    module = ir.Module("model", context=ir.Context())
    kernels = dict.fromkeys(step.kernel for step in program.steps)
    functions = {kernel: emit_kernel(module, kernel, program.symbols, target) for kernel in kernels}
    return module, emit_entry(module, program, functions)


__all__ = ["compile_module", "emit_module", "extensions_used"]
