"""What a user can add to the passes that choose schedules, fusion and layouts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nncomp.ir import ops
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.passes.engine import may_fire
from nncomp.passes.settings import current_target


@dataclass(frozen=True)
class Extension:
    """A function of a value, which the pass named `host` asks first. None leaves it to the pass."""

    name: str
    host: str
    function: Callable[[Any], Any]


def first_answer(extensions: Iterable[Extension], value: Value) -> Any:
    for extension in extensions:
        if (answer := extension.function(value)) is not None and may_fire(extension.name, value):
            return answer
    return None


def schedule(*kinds: type[Value]) -> Callable[[Callable[[Any, Target], Value | None]], Extension]:
    """For a function of a node and the target, which gives a `Scheduled` op in its place."""

    def extension(function: Callable[[Any, Target], Value | None]) -> Extension:
        def choose(node: Value) -> Value | None:
            fits = isinstance(node, kinds) and not isinstance(node, ops.Scheduled)
            return function(node, current_target()) if fits else None

        return Extension(function.__name__, "select_schedules", choose)

    return extension


def fusion_rule(function: Callable[[Value], bool | None]) -> Extension:
    """True sends a value to memory. False has its readers each compute it, where they can."""
    return Extension(function.__name__, "fuse", function)


def layout_rule(function: Callable[[Value], Sequence[int] | None]) -> Extension:
    """It gives the axes of a stored value, from the outermost in memory to the innermost."""
    return Extension(function.__name__, "assign_layouts", function)
