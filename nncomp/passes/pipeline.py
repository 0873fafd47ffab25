"""A pipeline is a list of named passes. Running it verifies each result and calls the hooks."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from nncomp.ir import dims
from nncomp.ir.graph import Graph
from nncomp.ir.verifier import verify_change
from nncomp.passes.engine import Firing, Rule, recording, rewrite
from nncomp.passes.extensions import Extension
from nncomp.passes.settings import Settings, active, quantization_of
from nncomp.runtime.errors import InputError, ModelError, NncompError, unknown_name
from nncomp.targets import resolve_target


@dataclass(frozen=True)
class Pass:
    name: str
    function: Callable[..., Graph]
    extensions: tuple[Extension, ...] = ()

    def __call__(self, graph: Graph) -> Graph:
        return self.function(graph, *self.extensions)


def graph_pass(source: Pass | Rule | Callable[[Graph], Graph]) -> Pass:
    """A function from Graph to Graph, or one rule, as a pass of the same name."""
    if isinstance(source, Pass):
        return source
    if isinstance(source, Rule):
        return Pass(source.name, functools.partial(rewrite, rules=[source]))
    if not callable(source):
        hint = "; add it with Pipeline.extended" if isinstance(source, Extension) else ""
        raise InputError(f"a pass is a rule or a function of a Graph, got {source!r:.60}{hint}")
    return Pass(getattr(source, "__name__", type(source).__name__), source)


@dataclass(frozen=True)
class PassRun:
    """What a hook is given after each pass."""

    name: str
    before: Graph
    after: Graph
    seconds: float
    firings: tuple[Firing, ...]
    rerun: Callable[[int], PassRun]  # the same pass, with only so many of its firings allowed

    @property
    def changed(self) -> bool:
        return (self.before.values, self.before.outputs) != (self.after.values, self.after.outputs)


Hook = Callable[[PassRun], object]


class Pipeline(list[Pass]):
    """A name may stand for a position, in slices too. Each method gives a new pipeline."""

    def __init__(self, passes: Iterable[Any] = ()) -> None:
        if isinstance(passes, str) or not isinstance(passes, Iterable):
            raise InputError(f"passes is a list of passes and rules, got {passes!r:.60}")
        super().__init__(map(graph_pass, passes))

    @property
    def names(self) -> list[str]:
        return [graph_pass(each).name for each in self]

    def _position(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise unknown_name("pass", key, self.names)
        return self.names.index(key) if isinstance(key, str) else key

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            return super().__getitem__(self._position(key))
        start, stop = map(self._position, (key.start, key.stop))
        return Pipeline(super().__getitem__(slice(start, stop, key.step)))

    def __add__(self, others: Any) -> Any:
        return Pipeline([*self, *others])

    def __radd__(self, others: Any) -> Pipeline:
        return Pipeline([*others, *self])

    def without(self, *names: str) -> Pipeline:
        dropped = set(map(self._position, names))
        return Pipeline(each for at, each in enumerate(self) if at not in dropped)

    def before(self, name: str, *passes: Any) -> Pipeline:
        return self[:name] + passes + self[name:]

    def after(self, name: str, *passes: Any) -> Pipeline:
        return self[:name] + [self[name], *passes] + self[name:][1:]  # noqa: RUF005

    def extended(self, *additions: Any) -> Pipeline:
        """Each in its usual place. A rule or pass runs once attention and the norms are whole,
        and before any op is fitted to the target."""
        result = Pipeline(self)
        for addition in additions:
            if isinstance(addition, Extension):
                host = result[addition.host]
                host = dataclasses.replace(host, extensions=(*host.extensions, addition))
                result[result._position(addition.host)] = host
            else:
                result = result.before("fold_scales", addition)
        return result

    def run(
        self,
        graph: Graph,
        target: str = "cpu",
        *,
        precision: str = "float32",
        quantize: str | None = None,
        hooks: Iterable[Hook] = (),
    ) -> Graph:
        quantization = quantization_of(quantize)
        settings = Settings(resolve_target(target), precision, quantization=quantization)
        return run_passes(self, graph, settings.for_graph(graph), hooks)

    def __repr__(self) -> str:
        return f"<Pipeline {', '.join(self.names)}>"


def run_passes(
    passes: Iterable[Any], graph: Graph, settings: Settings, hooks: Iterable[Hook] = ()
) -> Graph:
    hooks = list(hooks)
    for each in Pipeline(passes):
        run = _run_pass(each, graph, settings)
        for hook in hooks:
            hook(run)
        graph = run.after
    return graph


def _run_pass(each: Pass, graph: Graph, settings: Settings, most: float = math.inf) -> PassRun:
    start = time.perf_counter()
    try:
        with active(settings), recording(most) as firings, dims.guessing(settings.guesses):
            result = each(graph)
        seconds = time.perf_counter() - start
        verify_change(graph, result)
    except MemoryError:
        raise
    except Exception as error:
        raise _blamed(each, error) from error
    rerun = functools.partial(_run_pass, each, graph, settings)
    return PassRun(each.name, graph, result, seconds, tuple(firings), rerun)


def _blamed(each: Pass, error: Exception) -> NncompError:
    """The engine and `Graph.map` leave the rule and the node as notes."""
    place = ", ".join([f"pass {each.name}", *getattr(error, "__notes__", ())])
    if isinstance(error, NncompError):
        return type(error)(f"{place}: {error}")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return ModelError(f"{place}: {error!r} ({frame.filename}, line {frame.lineno})")
