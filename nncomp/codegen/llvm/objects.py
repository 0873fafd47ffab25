"""Gives each kernel a module and an object file of its own, from the cache if it is there."""

import hashlib
import os
from collections.abc import Callable, Mapping

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from nncomp.codegen.artifact import Listing
from nncomp.codegen.cache import KernelCache
from nncomp.codegen.llvm import abi, amx, dots, machine
from nncomp.codegen.llvm.kernels import Setting, emit_kernel
from nncomp.codegen.llvm.workers import Workers
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.target import Target

_SIZE_PER_WORKER = 10_000  # of kernels, which take LLVM twice as long as a process takes to start


class Objects:
    """The code of one model. A kernel that goes through numba stays in the entry point's
    module, and is not cached."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._within: list[Kernel] = []
        self._separate: dict[str, Kernel] = {}  # by the name of its function
        # Variants link into one library, where functions of one name must be interchangeable.
        self._suffix = hashlib.sha256(repr(target).encode()).hexdigest()[:8]
        self.module = _new_module()  # of the entry point

    def function(self, kernel: Kernel, setting: Setting) -> ir.Function:
        """The kernel, as the entry point's module knows it."""
        if any(phase.matrix_shapes for phase in kernel.phases):
            amx.note_use(self.module)
        if kernel.calls_out or setting.backend == "numba":
            self._within.append(kernel)
            name = self.module.get_unique_name(kernel.name)
            return emit_kernel(self.module, name, kernel, setting)
        if (name := f"{kernel.name}_{self._suffix}") not in self._separate:
            self._separate[name] = kernel
            ir.Function(self.module, abi.KERNEL, name).linkage = "hidden"
        return self.module.globals[name]

    @property
    def extensions(self) -> tuple[str, ...]:
        """Those of the target's that the code uses."""
        return dots.extensions_used([*self._within, *self._separate.values()], self._target)

    def compile(self, functions: Mapping[str, str]) -> list[bytes]:
        """`functions` has the text of a module for each phase that numba has compiled."""
        cache = KernelCache(llvmlite.__version__, llvm.llvm_version_info, self._target)
        main, keys = self._text(self.module), {}
        for name, kernel in self._separate.items():
            # The names of symbols order the terms of a sum, and so the instructions.
            keys[name] = cache.key(kernel.digest, [symbol.name for symbol in kernel.symbols])
        keys[abi.MAIN] = cache.key(main, functions)
        objects = {name: cache.get(key) for name, key in keys.items()}
        missing = [x for x in self._separate.items() if objects[x[0]] is None]
        missing.sort(key=lambda x: -x[1].size)  # so that no core is left with a large one
        worth = sum(kernel.size for _, kernel in missing) // _SIZE_PER_WORKER
        cores = len(os.sched_getaffinity(0))
        with Workers(min(worth, cores) if cores > 1 else 0) as workers:
            jobs: dict[str, Callable[[], bytes]] = {}
            if objects[abi.MAIN] is None:
                jobs[abi.MAIN] = workers.submit(self._machine(*self._within), main, functions)
            for name, kernel in missing:
                jobs[name] = workers.submit(self._machine(kernel), self._emit(name, kernel), {})
            for name, job in jobs.items():
                objects[name] = cache.put(keys[name], job())
        cache.trim()
        return [code for code in objects.values() if code is not None]

    def add_listings(self, functions: Mapping[str, str], listing: Listing) -> None:
        """All of the code as one module, each part optimised as `compile` does it."""
        main = self._text(self.module)
        parts = [machine.optimize(self._machine(*self._within), main, functions)]
        for name, kernel in self._separate.items():
            parts.append(machine.optimize(self._machine(kernel), self._emit(name, kernel), {}))
        context = llvm.create_context()
        whole, *others = (llvm.parse_assembly(str(part), context) for part in parts)
        for other in others:
            whole.link_in(other)
        listing("model.ll", str(whole))
        native = machine.target_machine(self._machine(*self._within, *self._separate.values()))
        listing("model.s", native.emit_assembly(whole))

    def _machine(self, *kernels: Kernel) -> machine.Machine:
        target = self._target
        return target.architecture, target.features + dots.extensions_used(kernels, target)

    def _emit(self, name: str, kernel: Kernel) -> str:
        module = _new_module()
        emit_kernel(module, name, kernel, Setting(self._target)).linkage = "weak_odr hidden"
        return self._text(module)

    def _text(self, module: ir.Module) -> str:
        module.triple = f"{self._target.architecture}-unknown-linux-gnu"
        module.data_layout = str(machine.target_machine(self._machine()).target_data)
        tuned = f' nounwind "tune-cpu"="{self._target.tune_for}"\n{{'
        return str(module).replace(" nounwind\n{", tuned)


def _new_module() -> ir.Module:
    return ir.Module("model", context=ir.Context())
