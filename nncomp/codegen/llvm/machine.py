"""Runs LLVM: from a module of its IR to one that is ready for a target's code generator."""

import functools
from collections.abc import Mapping

import llvmlite.binding as llvm
from llvmlite import ir

from nncomp.codegen.llvm.dots import extensions_used
from nncomp.ir.target import Target

_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def optimize(
    module: ir.Module, target: Target, functions: Mapping[str, str]
) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    """`functions` has the text of a module for each function that this one only declares."""
    _initialize()
    module.triple = f"{target.architecture}-unknown-linux-gnu"
    # The baseline CPU plus listed features, so that the code needs nothing that is not listed.
    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        _BASELINES[target.architecture],
        ",".join(f"+{feature}" for feature in target.features + extensions_used(module)),
        opt=2,
        reloc="pic",
        codemodel="small",
    )
    module.data_layout = str(machine.target_data)
    text = str(module).replace(" nounwind\n{", f' nounwind "tune-cpu"="{target.tune_for}"\n{{')
    parsed = llvm.parse_assembly(text, context := llvm.create_context())
    for name, other in functions.items():
        parsed.link_in(llvm.parse_assembly(other, context))
        parsed.get_function(name).linkage = "internal"
    parsed.verify()
    # Schedules have unrolled and vectorised already; LLVM only tidies up.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_interleaving = False
    options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return machine, parsed
