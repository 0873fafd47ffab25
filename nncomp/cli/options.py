"""Arguments that several commands share."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from nncomp import files
from nncomp.runtime.errors import ArtifactError, InputError
from nncomp.runtime.loading import read_manifest

ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An .onnx, .pt2, .xml, .webnn or .nnir file.")
]
ArtifactPath = Annotated[Path, typer.Argument(metavar="ARTIFACT", help="A compiled .nnc file.")]
RunnablePath = Annotated[
    Path, typer.Argument(metavar="ARTIFACT", help="A .nnc file, or a model to compile first.")
]
Beams = Annotated[int | None, typer.Option(help="For beam search. Default: the model's own.")]
ShapeTexts = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=1x128",
        help="An input's sizes; repeat for each input. With commas, an axis may be a symbol's "
        "name: NAME=batch,128.",
    ),
]
SampleShapeTexts = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x128", help="The sizes of a random input."),
]
InputsPath = Annotated[
    Path | None,
    typer.Option("--inputs", metavar="FILE", help="An .npz, .npy or .json. Default: random."),
]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: every available core.")]
_TARGETS = "cpu (this machine), cpu:x86-64-v2, -v3, -v4 or cpu:aarch64; cuda or cuda:sm_90."
TargetName = Annotated[str, typer.Option(help=_TARGETS)]
TargetNames = Annotated[
    list[str] | None, typer.Option(help=f"{_TARGETS} Repeatable; default: cpu.")
]
Backend = Annotated[str, typer.Option(help="llvm, or numba for plain loops in Python.")]
Precision = Annotated[str, typer.Option(help="float32, bfloat16 or float16, for large products.")]
Quantize = Annotated[
    str | None, typer.Option(metavar="MODE", help="int8 or int4, for the weights of large layers.")
]
Calibration = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="IN.npz",
        help="Inputs that guide --quantize, or a folder of such files; repeatable.",
    ),
]
MaxError = Annotated[
    float | None,
    typer.Option(help="Keep layers in float until --quantize has at most this relative error."),
]
KeepFloat = Annotated[
    list[str] | None,
    typer.Option(metavar="LAYER", help="Do not quantise this; it may hold a *. Repeatable."),
]


FunctionName = Annotated[
    str | None, typer.Option(metavar="NAME", help="Which function, if the artifact has several.")
]


def parse_pairs(option: str, form: str, texts: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals or name in pairs:
            raise InputError(f"{option} takes {form}, once for each name; got {text!r}")
        pairs[name] = value
    return pairs


def parse_models(paths: list[Path]) -> dict[str, Path]:
    """A lone model is "main". Several take their files' names, unless given as NAME=FILE."""
    models: dict[str, Path] = {}
    for path in paths:
        name, equals, rest = str(path).partition("=")
        if not (equals and name.isidentifier()) or os.path.exists(path):
            name, rest = path.stem if len(paths) > 1 else "main", str(path)
        if name in models:
            raise InputError(f"two functions would be named {name!r}; give them as NAME=FILE")
        models[name] = Path(rest)
    return models


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int | str, ...]]:
    shapes: dict[str, tuple[int | str, ...]] = {}
    for text in texts or ():
        name, equals, sizes = text.rpartition("=")
        if not equals or name in shapes:
            raise InputError(f"--shape takes NAME=1x128, once for each input; got {text!r}")
        sizes = sizes.strip("()[] ")
        # An x next to a number separates; inside a name such as max_length it does not.
        axes = re.split(r"," if "," in sizes else r"(?<=[0-9 ])[xX]|[xX](?=[0-9 ])", sizes)
        shapes[name] = tuple(_axis(axis.strip(), text) for axis in axes if sizes and axis != "")
    return shapes


def _axis(axis: str, text: str) -> int | str:
    if re.fullmatch("[0-9]{1,18}", axis):
        return int(axis)
    if not axis.isidentifier():
        raise InputError(f"in --shape {text}, {axis!r} is neither a size nor a symbol's name")
    return axis


def check_output(output: Path | None, *inputs: Path | None) -> None:
    """This says now what would stop a file from being written after a long wait."""
    files.note_input(*inputs)
    if output and all(map(os.path.exists, filter(None, inputs))):  # or that is the error to give
        files.check_writable(output)


def default_artifact(path: Path) -> Path:
    """The user did not give this name, so only an artifact or an exported library may have it."""

    def is_artifact(found: Path) -> bool:
        try:
            return bool(read_manifest(found))
        except ArtifactError:
            return False

    files.check_own(path, is_artifact)
    return path
