"""The list of commands."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import nncomp
from nncomp import files
from nncomp.cli import (
    compiling,
    demo,
    deploying,
    generating,
    inspecting,
    jobs,
    profiling,
    research,
    running,
    wasm,
)


def _expanded(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_expanded, argument))
    return files.user_path(argument) if isinstance(argument, Path) else argument


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets its paths with `~` expanded, and cannot write over what it reads."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        with files.guarding_inputs():
            command(**{name: _expanded(given) for name, given in arguments.items()})

    return run


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("compile")(_guarded(compiling.compile_model))
for command in (
    running.run,
    generating.generate,
    jobs.embed,
    jobs.score,
    jobs.classify,
    jobs.transcribe,
    inspecting.inspect,
    running.bench,
    profiling.profile,
    compiling.verify,
    research.opt,
    research.ablate,
    research.compare,
    research.report,
    deploying.export,
    deploying.batch,
    wasm.wasm,
    demo.demo,
):
    app.command()(_guarded(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"nncomp {nncomp.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile neural networks ahead of time, and run what was compiled."""
