"""Joins the stages: front end, passes, code generation, artifact."""

import contextlib
import dataclasses
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from nncomp.calibration import calibrate
from nncomp.codegen import link
from nncomp.codegen.artifact import Artifact, Listing, merge
from nncomp.codegen.attachments import checked_metadata, read_attachments
from nncomp.codegen.llvm.build import build_artifact
from nncomp.codegen.llvm.objects import Objects
from nncomp.codegen.manifest import folder_of
from nncomp.dumps import Dump, read_graph
from nncomp.files import guarding_inputs, note_input, pretrained_place, user_path
from nncomp.frontend import openvino
from nncomp.frontend.common.imported import Imported, with_shared_buffers
from nncomp.frontend.onnx import import_model
from nncomp.frontend.webnn import Network, read_network
from nncomp.ir import Graph, verify
from nncomp.ir.inputs import Shapes, specialize_inputs
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import Program
from nncomp.ir.states import states_of, with_states
from nncomp.ir.target import Cpu, Target
from nncomp.lowering.program import make_program
from nncomp.passes import Pass, PassRun, Pipeline, default_pipeline
from nncomp.passes.padding import padding_notes, with_zeros_at_padding
from nncomp.passes.pipeline import Hook
from nncomp.passes.precision import precision_notes
from nncomp.passes.quantizer import check_layer_names
from nncomp.passes.settings import Quantization, Settings, quantization_of
from nncomp.runtime.errors import InputError, NncompError, unknown_name
from nncomp.runtime.gpu.compatibility import runs_on
from nncomp.targets import resolve_target
from nncomp.tools.tuning import Tuner, default_cache

Model = Any  # a path, an onnx.ModelProto, a Graph, an MLGraph, or a model from PyTorch
Progress = Callable[[str, int, int], None]  # the stage that starts, how many are done, of how many

__all__ = ["Artifact", "compile", "load"]

_OBJECTS_PER_COLLECTION = 100_000


def load(
    model: Model,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
) -> Graph:
    """The model as a Graph, translated but not optimised. `compile` describes the options."""
    for option, given in (("shapes", shapes), ("constants", constants)):
        if given is not None and not isinstance(given, Mapping):
            raise InputError(f"{option} is a mapping from input names, got {given!r:.60}")
    if outputs is not None and (isinstance(outputs, str) or not outputs):
        raise InputError(f"outputs is a list of one or more tensor names, got {outputs!r}")
    if place := pretrained_place(model):
        model = _only_function(place)
    path = user_path(model) if isinstance(model, str | os.PathLike) else None
    note_input(path)
    suffix = path.suffix.lower() if path else ""
    options = shapes or {}, outputs and list(outputs), constants or {}
    if suffix == ".pt2" or _is_from_torch(model):
        try:
            from nncomp.frontend import torch
        except ModuleNotFoundError as error:
            raise NncompError(f"a PyTorch model needs nncomp's `torch` extra ({error})") from error
        capture = torch.capture_model(path or model, example_inputs, dynamic_shapes, shapes or {})
        model = torch.import_program(capture)
    elif example_inputs is not None or dynamic_shapes is not None:
        raise InputError("example_inputs and dynamic_shapes are for a PyTorch module")
    elif path and suffix in (".webnn", ".nnir"):
        model = read_network(path) if suffix == ".webnn" else read_graph(path)
    if isinstance(model, Graph | Network):
        graph = _specialize(model if isinstance(model, Graph) else model._graph(), *options)
        if isinstance(model, Imported):
            buffers = model.buffers and model.buffers.then(lambda x: _specialize(x, *options))
            graph = Imported(graph, model.metadata, buffers)
    elif path and suffix == ".xml":
        graph = openvino.import_file(path, *options)
    elif path or isinstance(model, onnx.ModelProto):
        graph = import_model(path or model, *options)
    else:
        kinds = "a path, a ModelProto, a Graph, an MLGraph or a PyTorch module"
        raise InputError(f"a model is {kinds}, got {type(model).__name__}")
    verify(graph)
    return graph


def _only_function(place: str | Path) -> Graph:
    from nncomp import huggingface

    graph, *others = huggingface.package_of(place, None, huggingface.Wishes()).functions.values()
    if others:
        raise InputError(f"{place} has several functions, and a Graph is one; compile it instead")
    return graph


def _is_from_torch(model: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever has such a model has imported it
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def _specialize(
    graph: Graph, shapes: Shapes, outputs: Sequence[str] | None, constants: Mapping[str, Any]
) -> Graph:
    if outputs is not None:
        known = {value.name: value for value in graph.values if value.name} | dict(graph.outputs)
        for name in outputs:
            if name not in known:
                raise unknown_name("tensor", name, reversed(known))
        kept = [*outputs, *(x.output for x in states_of(graph) if x.output)]
        graph = graph.with_outputs({name: known[name] for name in kept})
    values, sizes = specialize_inputs(graph.inputs, shapes, constants)
    return graph.substitute(sizes, values)


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A compile makes millions of small objects, and collections would take a tenth of it."""
    if not 0 < (usual := gc.get_threshold()[0]) < _OBJECTS_PER_COLLECTION:
        yield
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(usual)


@guarding_inputs()
@_collecting_rarely()
def compile(
    model: Model | Mapping[str, Model],
    target: str | Sequence[str] = "cpu",
    *,
    task: str | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    state: Mapping[str, str] | None = None,
    padding: str | None = None,
    metadata: Mapping[str, str] | None = None,
    attachments: Mapping[str, Any] | Sequence[Any] = (),
    precision: str = "float32",
    quantize: str | None = None,
    calibration: Iterable[Mapping[str, Any]] | None = None,
    keep_float: Sequence[str] = (),
    max_error: float | None = None,
    backend: str = "llvm",
    tune: bool | str | os.PathLike[str] = False,
    passes: Iterable[Any] | None = None,
    hooks: Iterable[Hook] = (),
    dump: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Artifact:
    """Compile a model to native code.

    model: a file, an onnx.ModelProto, a Graph, a PyTorch module, or a Hugging Face model as
        "hf://org/name" or its folder. A mapping of models becomes functions of those names over
        one set of weights; `load` gives each its own options.
    target: "cpu" for this machine, or "cpu:x86-64-v2", "-v3", "-v4" or "cpu:aarch64";
        "cuda" for this machine's GPU, or "cuda:sm_80", "cuda:sm_90" and so on.
        With a list, the artifact has a variant for each.
    task: for a Hugging Face model, "generate", "embed", "classify" or "transcribe", in place of
        what its files suggest.
    shapes: for an input, a size or a symbol's name for each axis. For a PyTorch module, a name
        makes the axis dynamic.
    outputs: keep only these; intermediate tensors may be named.
    constants: values for inputs, which then stop being inputs.
    example_inputs, dynamic_shapes: for a PyTorch module, as torch.export takes them.
    state: for an input, the output that replaces it after each call of a session. A `*` in both
        names stands for the same text.
    padding: the input that is 0 at padded positions. Outputs are 0 there, which then cost nothing.
    metadata: text to store, beside the model's own.
    attachments: files to store, as paths, or as a mapping of names to paths or bytes.
    precision: "bfloat16" or "float16" rounds the operands of large products to that type.
    quantize: "int8" or "int4" rounds the weights of large layers, which then multiply integers.
    calibration: typical inputs, each a mapping from names to arrays, which guide that rounding.
    keep_float: layers that it leaves alone, by their names or their modules'. `*` is any text.
    max_error: keep more layers in float, until the outputs on `calibration` are this close.
    tune: time many schedules for each product. A path names the cache of results.
    backend: "numba" emits CPU kernels as plain numba loops, which are slow but independent.
    passes: in place of `nncomp.passes.default_pipeline()`.
    hooks: each is called with a PassRun after every pass.
    dump: a folder for the graph after each pass, and for the generated code.
    progress: called as each stage starts, with its name, its number and the number of stages.
    """
    names = list(dict.fromkeys(map(str, target if isinstance(target, list | tuple) else [target])))
    if not names:
        raise InputError("target is a name, or a list of one or more")
    report, hooks = progress or (lambda *_: None), list(hooks)
    pipeline = default_pipeline() if passes is None else Pipeline(passes)
    quantization = quantization_of(quantize, calibration, keep_float, max_error)
    plans = [
        _plan(compile_settings(x, precision, backend, quantization), pipeline, tune, report)
        for x in names
    ]
    back_ends = [back_end(settings.target, backend) for settings, _ in plans]
    texts = checked_metadata({} if metadata is None else metadata)
    attached = read_attachments(attachments)
    options = {"shapes": shapes, "outputs": outputs, "constants": constants}
    options |= {"example_inputs": example_inputs, "dynamic_shapes": dynamic_shapes}
    if place := pretrained_place(model):
        refused = {**options, "state": state, "padding": padding}
        if given := [name for name, x in refused.items() if x]:
            raise InputError(f"a Hugging Face model takes no {given[0]}; its task decides that")
        report("import", 0, 1)
        model, files, quantization = _pretrained(place, task, [x for x, _ in plans], report)
        options, attached = {}, attached | files
    elif task is not None:
        raise InputError("task is for a Hugging Face model, from hf://NAME or its folder")
    count = len(model) if isinstance(model, Mapping) else 1
    stages = ["import"]
    for _, own in plans:
        stages += [*count * [*own.names, "legalize", "lower"], "generate_code"]
    numbers = iter(range(len(stages)))

    def next_stage(_: PassRun | None = None) -> None:
        report(stages[number := next(numbers)], number, len(stages))

    def start_function(folder: Dump | None, graph: Graph) -> list[Hook]:
        if folder:
            folder.add_imported(graph)
        next_stage()
        return [*([folder.after_pass] if folder else []), *hooks, next_stage]

    next_stage()
    graphs, own_texts = _load_functions(model, options, {} if state is None else state)
    del model  # so that weights can die as they are packed
    if padding is not None:
        graphs = with_zeros_at_padding(graphs, padding)
        plans = [(dataclasses.replace(x, names_padding=True), own) for x, own in plans]
    if quantization:
        check_layer_names(graphs.values(), quantization)
        quantization = calibrate(graphs, pipeline, quantization, [x for x, _ in plans], report)
        plans = [(dataclasses.replace(x, quantization=quantization), own) for x, own in plans]
    artifacts = []
    for name, (settings, own), end in zip(names, plans, back_ends):
        subfolder = folder_of(name) if len(names) > 1 else ""
        folder = None if dump is None else Dump(Path(dump, subfolder))
        # The last target takes the graphs away, so that their weights die as they are packed.
        taken = graphs if name == names[-1] else dict(graphs)
        with contextlib.closing(end):
            hooks_for = functools.partial(start_function, folder)
            program = make_program(taken, own, settings, hooks_for, on_kernel=end.start)
            if folder:
                folder.add_program(program)
            next_stage()
            notes = precision_notes(precision, settings.target)
            if quantization and quantization.keep_float and max_error:
                notes.append(f"Kept in float: {', '.join(map(repr, quantization.keep_float))}.")
            notes += [] if padding is None else padding_notes(program)
            listing = folder.add_listing if folder else None
            artifacts.append(end.build(program, settings.target, notes, listing))
    return merge(artifacts, own_texts | texts, attached)


def _pretrained(
    place: str | Path, task: str | None, targets: Sequence[Settings], report: Progress
) -> tuple[dict[str, Graph], dict[str, bytes], Quantization | None]:
    """A Hugging Face model's functions and files, and how to quantise them."""
    from nncomp import huggingface

    precision, options = targets[0].precision, targets[0].quantization
    for_gpu, narrows = any(x.target.is_gpu for x in targets), "nothing"
    if options and not (options.keep_float or options.max_error):
        narrows = "all"  # which saves memory until they are quantised
    elif precision == "float32" and not for_gpu:
        narrows = "exact"
    wishes = huggingface.Wishes(
        cache_type="float16" if options and precision == "float32" else precision,
        needs_calibration=bool(options and options.mode == "int4" and not options.calibration),
        for_gpu=for_gpu,
        narrows=narrows,
        progress=report,
    )
    package = huggingface.package_of(place, task, wishes)
    gc.collect()  # the export leaves cycles, which would hold the weights until the end
    if options and package.calibration:
        options = dataclasses.replace(options, calibration=package.calibration)
    return package.functions, package.files, options


def _load_functions(
    model: Model | Mapping[str, Model], options: Mapping[str, Any], state: Mapping[str, str]
) -> tuple[dict[str, Graph], dict[str, str]]:
    """Each function's graph, with "main" first; and the models' metadata."""
    models = model if isinstance(model, Mapping) else {"main": model}
    if not models or not all(isinstance(name, str) and name for name in models):
        raise InputError(f"functions need names, and there must be one; got {list(models)!r:.60}")
    if len(models) > 1 and (given := [name for name, x in options.items() if x is not None]):
        raise InputError(f"{given[0]} is for one model; give each its own, with nncomp.load")
    graphs: dict[str, Graph] = {}
    metadata: dict[str, str] = {}
    for name in sorted(models, key=lambda name: name != "main"):
        try:
            graphs[name] = graph = load(models[name], **options)
        except NncompError as error:
            if len(models) == 1:
                raise
            raise type(error)(f"function {name!r}: {error}") from error
        if isinstance(graph, Imported):
            metadata = {**graph.metadata, **metadata}
    return with_states(with_shared_buffers(graphs), state), metadata


def _plan(
    settings: Settings, pipeline: Pipeline, tune: bool | str | os.PathLike[str], report: Progress
) -> tuple[Settings, Pipeline]:
    if not tune:
        return settings, pipeline
    tuner = _tuner(settings.target, tune)
    timing = Pass("tune", functools.partial(tuner.tune, progress=functools.partial(report, "tune")))
    return dataclasses.replace(settings, choose=tuner.choose), pipeline.before(
        "select_schedules", timing
    )


def compile_settings(
    target: str, precision: str, backend: str = "llvm", quantization: Quantization | None = None
) -> Settings:
    machine = resolve_target(target)
    if backend not in ("llvm", "numba"):
        raise InputError(f"backend {backend!r} is not available; there are llvm and numba")
    if backend == "numba" and isinstance(machine, Cpu):  # a GPU's kernels are numba's anyway
        machine = machine.with_plain_loops()
    return Settings(machine, precision, quantization=quantization)


class BackEnd(NamedTuple):
    """It builds one artifact."""

    build: Callable[[Program, Target, Sequence[str], Listing | None], Artifact]
    start: Callable[[Kernel], object] = lambda _: None  # on other cores, while lowering goes on
    close: Callable[[], None] = lambda: None


def back_end(target: Target, backend: str = "llvm") -> BackEnd:
    """What it lacks is told now, before the wait."""
    if not target.is_gpu:
        link.start_support_library(link.find_compiler(target.architecture))
        objects = Objects(target, backend)
        return BackEnd(
            functools.partial(build_artifact, objects=objects), objects.start, objects.close
        )
    try:
        from nncomp.codegen.cuda import build
    except ImportError as error:
        raise NncompError(f"compiling for a GPU needs nncomp's `cuda` extra ({error})") from error
    return BackEnd(build.build_artifact)


def _tuner(target: Target, tune: bool | str | os.PathLike[str]) -> Tuner:
    host = resolve_target("cuda" if target.is_gpu else "cpu")
    if target.is_gpu:
        processor, runs = (
            f"{host.name} x {host.multiprocessors}",
            runs_on(target.name, host.capability),
        )
    else:
        needed = {*target.features, *target.extensions}
        processor, runs = host.tune_for, needed <= {*host.features, *host.extensions}
    if not runs:
        raise InputError(f"tuning runs the code, and this machine cannot run {target.name}")
    cache = Path(tune) if isinstance(tune, str | os.PathLike) else default_cache()
    return Tuner(target, processor, cache, functools.partial(_build_alone, target))


def _build_alone(target: Target, program: Program) -> Artifact:
    with contextlib.closing(back_end(target)) as end:
        return end.build(program, target, (), None)
