"""Every failure that a user can cause is one of these."""

import difflib
from collections.abc import Iterable
from typing import Any


class NncompError(Exception):
    """The message names the node, tensor or file at fault."""


class ModelError(NncompError, ValueError):
    """A model is malformed, or uses something that nncomp cannot compile."""


class ArtifactError(NncompError, ValueError):
    """An artifact is damaged, or cannot run on this machine."""


class InputError(NncompError, ValueError):
    """A tensor or an argument does not fit what it was given to."""


class DeviceError(NncompError, RuntimeError):
    """A device or its driver is missing, or has failed."""


class OutOfMemoryError(NncompError, MemoryError):
    """A tensor or the arena is larger than memory."""


def check_message(parts: Iterable[str | int], values: Any) -> str:
    """One of a manifest's messages, with the values that failed its check."""
    return "".join(str(values[part]) if isinstance(part, int) else part for part in parts)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not in `known`, with the likeliest correction."""
    names = list(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    hint = f"did you mean {close[0]!r}?" if close else f"the choices are: {listed or 'none'}"
    return InputError(f"there is no {kind} {name!r}; {hint}")
