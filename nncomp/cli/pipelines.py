"""The options that choose passes, and the user's files that define them."""

import runpy
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nncomp.files import note_input
from nncomp.runtime.errors import InputError, unknown_name

if TYPE_CHECKING:
    from nncomp.passes import Pipeline

plugin_option = click.option(
    "--plugin",
    multiple=True,
    type=Path,
    metavar="FILE.py",
    help="Run this file, and use its rules, passes and ops.",
)
passes_option = click.option("--passes", metavar="A,B", help="Only these passes, in this order.")
without_option = click.option("--without", metavar="A,B", help="Leave these passes out.")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _run_plugin(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"cannot read {path}: there is no such file")
    note_input(path)
    try:
        return runpy.run_path(str(path), run_name="nncomp_plugin")
    except Exception as error:
        lines = [
            x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"{place}: {type(error).__name__}: {error}") from error


def choose_pipeline(
    plugins: Sequence[Path], passes: str | None = None, without: str | None = None
) -> "Pipeline":
    """A plugin's `pipeline` replaces the one so far. Otherwise what it defines extends that."""
    from nncomp.passes import Pass, Pipeline, Rule, default_pipeline, graph_pass
    from nncomp.passes.extensions import Extension

    pipeline = default_pipeline()
    known = {each.name: each for each in pipeline}
    for path in plugins:
        defined = _run_plugin(path)
        own = [
            item
            for name, item in defined.items()
            if isinstance(item, Pass | Rule | Extension) and not name.startswith("_")
        ]
        pipeline = (
            Pipeline(defined["pipeline"]) if "pipeline" in defined else pipeline.extended(*own)
        )
        known |= {x.name: graph_pass(x) for x in [*own, *pipeline] if not isinstance(x, Extension)}
    if passes is not None:
        for name in set(_names(passes)) - set(known):
            raise unknown_name("pass", name, known)
        pipeline = Pipeline(known[name] for name in _names(passes))
    return pipeline.without(*_names(without or ""))
