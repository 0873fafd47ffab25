"""The list of commands."""

from typing import Annotated

import typer

import nncomp
from nncomp.cli import compiling, demo, deploying, profiling, research, running, wasm

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("compile")(compiling.compile_model)
for command in (
    running.run,
    running.inspect,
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
    app.command()(command)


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
