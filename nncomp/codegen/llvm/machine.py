"""Runs LLVM: from the text of a module to an object file.

A worker process runs this file as a script, so it imports nothing of nncomp and starts quickly.
"""

import contextlib
import functools
import pickle
import sys
from collections.abc import Mapping

import llvmlite.binding as llvm

_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}

Machine = tuple[str, tuple[str, ...]]  # an architecture, and the features that code may use


@functools.cache
def target_machine(machine: Machine) -> llvm.TargetMachine:
    """The baseline CPU plus listed features, so that the code needs nothing that is not listed."""
    architecture, features = machine
    if architecture == "x86_64":
        features += ("prfchw",)  # the few CPUs that do not list PREFETCHW skip it
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(f"{architecture}-unknown-linux-gnu").create_target_machine(
        _BASELINES[architecture],
        ",".join(f"+{feature}" for feature in features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def optimize(machine: Machine, text: str, functions: Mapping[str, str]) -> llvm.ModuleRef:
    """`functions` has the text of a module for each function that this one only declares."""
    native = target_machine(machine)
    parsed = llvm.parse_assembly(text, context := llvm.create_context())
    for name, other in functions.items():
        parsed.link_in(llvm.parse_assembly(other, context))
        parsed.get_function(name).linkage = "internal"
    parsed.verify()
    # Schedules have unrolled and vectorised already; LLVM only tidies up.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_interleaving = False
    options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(native, options)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def compile_object(machine: Machine, text: str, functions: Mapping[str, str]) -> bytes:
    return target_machine(machine).emit_object(optimize(machine, text, functions))


if __name__ == "__main__":
    with contextlib.suppress(EOFError):  # the parent has gone
        while True:
            pickle.dump(compile_object(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
