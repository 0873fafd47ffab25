"""What a pass may ask about the compile that it is part of. So one pipeline serves every target."""

import contextvars
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from nncomp.ir.graph import Graph
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.passes.size_hints import guess_sizes
from nncomp.runtime.errors import InputError
from nncomp.schedules.choices import Choices
from nncomp.targets import resolve_target

PRECISIONS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Settings:
    target: Target
    precision: str = "float32"
    choose: Callable[[Value], Choices] = lambda _: Choices()
    guesses: Mapping[str, int] = field(default_factory=dict)  # of symbols, by name
    names_padding: bool = False  # whether the user has said which input marks the padding
    shared_sizes: frozenset[int] = frozenset()  # of the weights that several functions multiply by

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            known = ", ".join(PRECISIONS)
            raise InputError(f"precision {self.precision!r} is not available; there are {known}")

    def for_graph(self, graph: Graph) -> "Settings":
        """These settings with guesses for the graph's symbols. An outer graph's come first."""
        return replace(self, guesses={**guess_sizes(graph), **self.guesses})


ACTIVE: contextvars.ContextVar[Settings] = contextvars.ContextVar("settings")


def current_settings() -> Settings:
    return ACTIVE.get(None) or Settings(resolve_target("cpu"))


def current_target() -> Target:
    """Inside a pipeline, what it compiles for; elsewhere, this machine."""
    return current_settings().target
