"""Whole jobs on an artifact that was compiled from a Hugging Face model.

    model = tasks.load("chat.nnc")
    print(model.generate([{"role": "user", "content": "What does a compiler do?"}]).text)

It needs the runtime and the `tasks` extra, and neither PyTorch nor the compiler.
"""

import os
from typing import Any

from nncomp import runtime
from nncomp.runtime import Device, Module, NncompError

try:
    from nncomp.tasks.encoders import Classification, Classifier, Embedder
    from nncomp.tasks.generation import Generation, Generator, Piece
    from nncomp.tasks.speech import CtcTranscriber, Segment, Transcriber, Transcript
    from nncomp.tasks.task import Task, settings_of
except ModuleNotFoundError as error:
    raise NncompError(f"nncomp.tasks needs nncomp's `tasks` extra ({error})") from error

__all__ = [
    "Classification",
    "Classifier",
    "Embedder",
    "Generation",
    "Generator",
    "Piece",
    "Segment",
    "Task",
    "Transcriber",
    "Transcript",
    "load",
]

_TASKS: dict[str, type[Task]] = {
    "generate": Generator,
    "embed": Embedder,
    "classify": Classifier,
    "transcribe": Transcriber,
}


def load(
    artifact: str | os.PathLike[str] | Module | Any,
    threads: int | None = None,
    *,
    device: Device | str | None = None,
) -> Any:
    """The Generator, Embedder, Classifier or Transcriber that an artifact holds.

    `artifact` is a path, an Artifact or a loaded Module. Several threads may use the result.
    """
    if isinstance(artifact, Module):
        module = artifact
    elif hasattr(artifact, "load"):
        module = artifact.load(threads, device=device)
    else:
        module = runtime.load_module(artifact, threads, device=device)
    settings = settings_of(module)
    return (CtcTranscriber if "alphabet" in settings else _TASKS[settings["task"]])(module)
