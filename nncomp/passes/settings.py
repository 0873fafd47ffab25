"""What a pass may ask about the compile that it is part of. So one pipeline serves every target."""

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from nncomp.ir.graph import Graph
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.passes.size_hints import guess_sizes
from nncomp.runtime.errors import InputError
from nncomp.schedules.choices import Choices
from nncomp.targets import resolve_target

PRECISIONS = ("float32", "bfloat16", "float16")
QUANTIZE_MODES = ("int8", "int4")


@dataclass(frozen=True)
class Quantization:
    """What `compile` was asked for, as `quantize`, `calibration` and `keep_float`."""

    mode: str
    calibration: Iterable[Mapping[str, Any]] | None = None
    keep_float: tuple[str, ...] = ()
    max_error: float | None = None
    # Calibration's findings. The first two are by `value_keys`, and the weights by fingerprint.
    convs: frozenset[str] = frozenset()  # that the samples have reached
    ranges: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.mode not in QUANTIZE_MODES:
            known = " and ".join(QUANTIZE_MODES)
            raise InputError(f"quantize={self.mode!r:.60} is not available; there are {known}")
        if not all(isinstance(name, str) and name for name in self.keep_float):
            raise InputError(f"keep_float is a list of layers' names, got {self.keep_float!r:.60}")
        if (most := self.max_error) is not None and not (isinstance(most, Real) and most > 0):
            raise InputError(f"max_error is a relative error above 0, got {most!r:.60}")

    @staticmethod
    def matches(pattern: str, name: str) -> bool:
        """A `*` stands for any text, and a module's name for all that is inside it."""
        parts = map(re.escape, pattern.rstrip("./").split("*"))
        return re.fullmatch(f"{'.*'.join(parts)}([./].*)?", name) is not None

    def keeps(self, name: str) -> bool:
        return any(self.matches(pattern, name) for pattern in self.keep_float)


def quantization_of(
    mode: str | None, calibration: Any = None, keep_float: Any = (), max_error: Any = None
) -> Quantization | None:
    several = isinstance(keep_float, Iterable) and not isinstance(keep_float, str)
    names = tuple(keep_float) if several else () if keep_float is None else (keep_float,)
    if mode is None and (names or calibration is not None):
        raise InputError(f"{'keep_float' if names else 'calibration'} needs quantize as well")
    if max_error is not None and calibration is None:
        raise InputError("max_error needs quantize, and calibration to measure the error on")
    return None if mode is None else Quantization(mode, calibration, names, max_error)


@dataclass(frozen=True)
class Settings:
    target: Target
    precision: str = "float32"
    choose: Callable[[Value], Choices] = lambda _: Choices()
    guesses: Mapping[str, int] = field(default_factory=dict)  # of symbols, by name
    names_padding: bool = False  # whether the user has said which input marks the padding
    shared_sizes: frozenset[int] = frozenset()  # of the weights that several functions multiply by
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            known = ", ".join(PRECISIONS)
            raise InputError(f"precision {self.precision!r} is not available; there are {known}")

    def for_graph(self, graph: Graph) -> "Settings":
        """These settings with guesses for the graph's symbols. An outer graph's come first."""
        return replace(self, guesses={**guess_sizes(graph), **self.guesses})


ACTIVE: contextvars.ContextVar[Settings] = contextvars.ContextVar("settings")


@contextlib.contextmanager
def active(settings: Settings) -> Iterator[None]:
    token = ACTIVE.set(settings)
    try:
        yield
    finally:
        ACTIVE.reset(token)


def current_settings() -> Settings:
    return ACTIVE.get(None) or Settings(resolve_target("cpu"))


def current_target() -> Target:
    """Inside a pipeline, what it compiles for; elsewhere, this machine."""
    return current_settings().target
