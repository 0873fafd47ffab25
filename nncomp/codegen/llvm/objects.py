"""Gives each kernel a module and an object file of its own, from the cache if it is there."""

import hashlib
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from nncomp.codegen.artifact import Listing
from nncomp.codegen.cache import KernelCache
from nncomp.codegen.llvm import abi, amx, dots, machine
from nncomp.codegen.llvm.kernels import Setting, emit_kernel
from nncomp.codegen.llvm.workers import Job, Workers
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.target import Target


class Objects:
    """The code of one model. A kernel that goes through numba stays in the entry point's module."""

    def __init__(self, target: Target, backend: str = "llvm") -> None:
        self.module = _new_module()  # of the entry point
        self._target, self._setting = target, Setting(target, backend)
        self._within: list[Kernel] = []
        self._separate: dict[str, Kernel] = {}  # by the name of its function
        self._results: dict[str, Callable[[], bytes]] = {}
        self._cache = KernelCache(llvmlite.__version__, llvm.llvm_version_info, target)
        self._workers = Workers()
        # Variants link into one library, where functions of one name must be interchangeable.
        self._suffix = hashlib.sha256(repr(target).encode()).hexdigest()[:8]

    def start(self, kernel: Kernel) -> str | None:
        """Begin on a kernel that gets an object of its own, and give its function's name."""
        if kernel.calls_out or self._setting.backend == "numba":
            return None
        if (name := f"{kernel.name}_{self._suffix}") not in self._separate:
            self._separate[name] = kernel
            # The names of symbols order the terms of a sum, and so the instructions.
            key = self._cache.key(kernel.digest, [symbol.name for symbol in kernel.symbols])
            self._results[name] = self._begin(key, lambda: self._job(name, kernel))
        return name

    def function(self, kernel: Kernel) -> ir.Function:
        """The kernel, as the entry point's module knows it."""
        if any(phase.matrix_shapes for phase in kernel.phases):
            amx.note_use(self.module)
        if not (name := self.start(kernel)):
            self._within.append(kernel)
            name = self.module.get_unique_name(kernel.name)
            return emit_kernel(self.module, name, kernel, self._setting)
        if name not in self.module.globals:
            ir.Function(self.module, abi.KERNEL, name).linkage = "hidden"
        return self.module.globals[name]

    @property
    def extensions(self) -> tuple[str, ...]:
        """Those of the target's that the code uses."""
        return dots.extensions_used([*self._within, *self._separate.values()], self._target)

    def compile(self, listing: Listing | None) -> list[bytes]:
        """All of the object files, once the entry point's module is complete."""
        job = self._machine(*self._within), self._text(self.module), self._through_numba(listing)
        main = self._begin(self._cache.key(job), lambda: job)
        if listing:
            self._list(job, listing)
        kernels = [result() for result in self._results.values()]
        objects = [main(), *kernels]
        self._cache.trim()
        return objects

    def close(self) -> None:
        self._workers.close()

    def _begin(self, key: str, make_job: Callable[[], Job]) -> Callable[[], bytes]:
        if code := self._cache.get(key):
            return lambda: code
        result = self._workers.submit(make_job())
        return lambda: self._cache.put(key, result())

    def _through_numba(self, listing: Listing | None) -> dict[str, str]:
        if not (sources := self._setting.sources):
            return {}
        from nncomp.codegen.numba.machine import compile_source  # numba takes a second to import

        if listing:
            listing("kernels.py", "\n\n".join(source.text for source in sources))
        return {source.name: compile_source(source) for source in sources}

    def _list(self, main: Job, listing: Listing) -> None:
        """All of the code as one module, each part optimised as it is for its object."""
        jobs = main, *(self._job(name, kernel) for name, kernel in self._separate.items())
        context = llvm.create_context()
        whole, *others = (llvm.parse_assembly(str(machine.optimize(*x)), context) for x in jobs)
        for other in others:
            whole.link_in(other)
        listing("model.ll", str(whole))
        native = machine.target_machine(self._machine(*self._within, *self._separate.values()))
        listing("model.s", native.emit_assembly(whole))

    def _machine(self, *kernels: Kernel) -> machine.Machine:
        target = self._target
        return target.architecture, target.features + dots.extensions_used(kernels, target)

    def _job(self, name: str, kernel: Kernel) -> Job:
        module = _new_module()
        emit_kernel(module, name, kernel, self._setting).linkage = "weak_odr hidden"
        return self._machine(kernel), self._text(module), {}

    def _text(self, module: ir.Module) -> str:
        module.triple = f"{self._target.architecture}-unknown-linux-gnu"
        module.data_layout = str(machine.target_machine(self._machine()).target_data)
        tuned = f' nounwind "tune-cpu"="{self._target.tune_for}"\n{{'
        return str(module).replace(" nounwind\n{", tuned)


def _new_module() -> ir.Module:
    return ir.Module("model", context=ir.Context())
