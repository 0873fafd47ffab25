"""Arguments that several commands share."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import click

from nncomp import files
from nncomp.runtime.errors import ArtifactError, InputError
from nncomp.runtime.loading import read_manifest

model = click.argument("model", type=Path, help="An .onnx, .pt2, .xml, .webnn or .nnir file.")
artifact = click.argument("artifact", type=Path, help="A compiled .nnc file.")
runnable = click.argument("artifact", type=Path, help="A .nnc file, or a model to compile first.")
num_beams = click.option("--num-beams", type=int, help="For beam search. Default: the model's own.")
shape = click.option(
    "--shape",
    multiple=True,
    metavar="NAME=1x128",
    help="An input's sizes; repeat for each input. With commas, an axis may be a symbol's "
    "name: NAME=batch,128.",
)
sample_shape = click.option(
    "--shape", multiple=True, metavar="NAME=1x128", help="The sizes of a random input."
)
inputs = click.option(
    "--inputs", type=Path, metavar="FILE", help="An .npz, .npy or .json. Default: random."
)
threads = click.option("--threads", type=click.IntRange(1), help="Default: every available core.")
_TARGETS = "cpu (this machine), cpu:x86-64-v2, -v3, -v4 or cpu:aarch64; cuda or cuda:sm_90."
target = click.option("--target", default="cpu", help=_TARGETS)
targets = click.option("--target", multiple=True, help=f"{_TARGETS} Repeatable; default: cpu.")
backend = click.option(
    "--backend", default="llvm", help="llvm, or numba for plain loops in Python."
)
precision = click.option(
    "--precision", default="float32", help="float32, bfloat16 or float16, for large products."
)
quantize = click.option(
    "--quantize", metavar="MODE", help="int8 or int4, for the weights of large layers."
)
calibration = click.option(
    "--calibration",
    multiple=True,
    type=Path,
    metavar="IN.npz",
    help="Inputs that guide --quantize, or a folder of such files; repeatable.",
)
max_error = click.option(
    "--max-error",
    type=float,
    help="Keep layers in float until --quantize has at most this relative error.",
)
keep_float = click.option(
    "--keep-float",
    multiple=True,
    metavar="LAYER",
    help="Do not quantise this; it may hold a *. Repeatable.",
)


function = click.option(
    "--function", metavar="NAME", help="Which function, if the artifact has several."
)


def parse_pairs(option: str, form: str, texts: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or name in pairs:
            raise InputError(f"{option} takes {form}, once for each name; got {text!r}")
        pairs[name] = value
    return pairs


def parse_models(paths: Sequence[Path]) -> dict[str, Path]:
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


def parse_shapes(texts: Sequence[str]) -> dict[str, tuple[int | str, ...]]:
    shapes: dict[str, tuple[int | str, ...]] = {}
    for text in texts:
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
