"""Checks a kernel before code is made of it, since a fault in a schedule would corrupt memory."""

from collections.abc import Iterable
from typing import Any

from nncomp.ir.dims import Polynomial, Symbol
from nncomp.ir.kernel import expressions, statements
from nncomp.ir.kernel.expressions import Buffer, Expr, Variable
from nncomp.ir.kernel.kernel import Access, Kernel
from nncomp.ir.kernel.statements import Allocate, Assign, Define, Loop, Phase, Statement, When
from nncomp.ir.limits import MAX_TASK_STACK_BYTES
from nncomp.ir.target import Target
from nncomp.ir.types import bits
from nncomp.runtime.errors import ModelError

_GPU_ONLY = {
    statements.Copy,
    statements.Synchronize,
    statements.PrefetchSpan,
    expressions.LoadMatrices,
    expressions.DescribeMatrices,
}
_CPU_ONLY = {
    statements.Prefetch,
    statements.Fence,
    statements.MatrixInstruction,
    statements.CallFunction,
}


def verify_kernel(kernel: Kernel, target: Target) -> None:
    for phase in kernel.phases:
        _Verifier(kernel, phase, target).verify()


def _written(statement: Statement) -> list[Buffer]:
    match statement:
        case statements.Write() | statements.Copy():
            return [statement.buffer]
        case statements.MatrixInstruction("store", _, statements.Rows() as rows):
            return [rows.buffer]
        case statements.CallFunction():
            return [array.buffer for array in statement.outputs]
    return []


class _Verifier:
    """A scope holds the variables, symbols and names of buffers that a statement may use."""

    def __init__(self, kernel: Kernel, phase: Phase, target: Target) -> None:
        self._kernel, self._phase, self._on_gpu = kernel, phase, target.is_gpu
        self._illegal = _CPU_ONLY if target.is_gpu else _GPU_ONLY
        self._back_end = "CUDA" if target.is_gpu else "CPU"
        pairs = zip(kernel.buffers, kernel.access)
        self._writable = {buffer.name for buffer, access in pairs if Access.WRITE in access}
        self._mutable: set[object] = set()
        self._stack_bytes = 0

    def verify(self) -> None:
        kernel, phase = self._kernel, self._phase
        if (phase.thread is not None) != self._on_gpu:
            what = "tasks without blocks of threads" if self._on_gpu else "blocks of threads"
            raise statements.unsupported(what, self._back_end)
        scope: set[object] = {*kernel.symbols, *(buffer.name for buffer in kernel.buffers)}
        self._use([phase.cycles, phase.matrix_shapes], scope, set())
        self._block([phase.tasks], scope | {phase.thread})
        if self._stack_bytes > MAX_TASK_STACK_BYTES:
            raise ModelError(
                f"a kernel allocates {self._stack_bytes:,} bytes on the stack, and a task may "
                f"use {MAX_TASK_STACK_BYTES:,}"
            )

    def _block(self, block: Iterable[Statement], scope: set[object]) -> None:
        """Adds what it defines to `scope`."""
        for statement in block:
            if isinstance(statement, Define):
                self._use([statement.value], scope, set())
                scope.add(statement.name)
                if statement.mutable:
                    self._mutable.add(statement.name)
            elif isinstance(statement, Loop):
                self._use([statement.extent], scope, set())
                self._block(statement.body, inner := scope | {statement.counter})
                self._use([statement.condition], inner, set())
            elif isinstance(statement, When):
                self._use([statement.condition], scope, set())
                self._block(statement.body, set(scope))
            elif isinstance(statement, Allocate):
                self._allocate(statement)
                scope.add(statement.buffer.name)
            else:
                self._use([statement], scope, set())
                self._check_effects(statement)

    def _allocate(self, statement: Allocate) -> None:
        if (statement.shared_at is not None) != self._on_gpu:
            raise statements.unsupported(statement, self._back_end)
        self._writable.add(statement.buffer.name)
        if not self._on_gpu:  # no two share their room
            self._stack_bytes += statement.size * bits(statement.buffer.dtype) // 8

    def _check_effects(self, statement: Statement) -> None:
        if isinstance(statement, Assign) and statement.variable not in self._mutable:
            raise ModelError(f"a kernel assigns to {statement.variable.name}, which is constant")
        if isinstance(statement, statements.MatrixInstruction) and not self._phase.matrix_shapes:
            raise ModelError("a kernel uses matrix registers in a phase that gives them no shapes")
        for buffer in _written(statement):
            if buffer.name not in self._writable:
                raise ModelError(f"a kernel writes to {buffer.name}, which it may only read")

    def _use(self, items: Iterable[Any], scope: set[object], seen: set[Expr]) -> None:
        for item in items:
            kind = type(item)
            if kind is str or kind is int or item is None:
                continue
            if kind in self._illegal:
                raise statements.unsupported(item, self._back_end)
            if kind is Variable:
                if item not in scope:
                    raise _undefined(item)
            elif kind is Buffer:
                if item.name not in scope:
                    raise _undefined(item)
            elif kind is Polynomial:
                for symbol in item.symbols:
                    if symbol not in scope and symbol.name != "lane":
                        raise _undefined(symbol)
            elif kind is tuple or kind is list:
                self._use(item, scope, seen)
            elif isinstance(item, Expr):
                if item not in seen:  # since expressions share their parts
                    seen.add(item)
                    self._use(vars(item).values(), scope, seen)
            elif kind.__module__ == statements.__name__:
                self._use(vars(item).values(), scope, seen)


def _undefined(item: Variable | Symbol | Buffer) -> ModelError:
    return ModelError(f"a kernel uses {item.name} outside the block that defines it")
