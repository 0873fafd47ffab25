"""What all tasks share: a module, and the settings that were stored with it."""

import functools
import json
from collections.abc import Callable
from typing import Any

from nncomp.runtime import ArtifactError, InputError, Module
from nncomp.tasks.text import Tokenizer

SETTINGS, TOKENIZER, VERSION = "task.json", "tokenizer.json", 1
Progress = Callable[[int, int], None]  # how much is done, of how much
_JOBS = ("generate", "stream", "logits", "embed", "classify", "score", "transcribe")


class _WrongJob(InputError, AttributeError):
    pass


def settings_of(module: Module) -> dict[str, Any]:
    if SETTINGS not in module.attachments:
        raise ArtifactError(
            "this artifact holds no task; compile a Hugging Face model, from hf://NAME or from "
            "its folder, or call this one with tensors"
        )
    settings: dict[str, Any] = json.loads(module.attachments[SETTINGS])
    if settings["version"] > VERSION:
        raise ArtifactError("this artifact's task needs a later nncomp; upgrade it")
    return settings


class Task:
    """A compiled model with all that turns text, images or sound into tensors and back.

    module: the compiled functions.
    task: "generate", "embed", "classify" or "transcribe".
    """

    def __init__(self, module: Module) -> None:
        self.module, self._settings = module, settings_of(module)
        self.task: str = self._settings["task"]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's own."""
        return Tokenizer(self.module.attachments.get(TOKENIZER), self._settings.get("text", {}))

    def __getattr__(self, name: str) -> Any:
        if name not in _JOBS:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        own = ", ".join(f"`{job}`" for job in _JOBS if hasattr(type(self), job))
        raise _WrongJob(f"this model has no `{name}`; it was compiled for {own}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module,)

    def __repr__(self) -> str:
        return f"<nncomp.tasks.{type(self).__name__} {self._settings['model']!r}>"


def check_positive(name: str, number: Any) -> None:
    if isinstance(number, bool) or not hasattr(number, "__index__") or number < 1:
        raise InputError(f"{name} is a whole number from 1, got {number!r:.60}")
