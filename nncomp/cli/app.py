"""The list of commands. Only the one that is asked for is imported, so that it starts quickly."""

import functools
import pkgutil
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import nncomp
from nncomp import files

COMMANDS = {
    "compile": "compiling:compile_model",
    "run": "running:run",
    "generate": "generating:generate",
    "embed": "jobs:embed",
    "score": "jobs:score",
    "classify": "jobs:classify",
    "transcribe": "jobs:transcribe",
    "inspect": "inspecting:inspect",
    "bench": "running:bench",
    "profile": "profiling:profile",
    "verify": "compiling:verify",
    "opt": "research:opt",
    "ablate": "research:ablate",
    "compare": "research:compare",
    "report": "research:report",
    "export": "deploying:export",
    "batch": "deploying:batch",
    "wasm": "wasm:wasm",
    "demo": "demo:demo",
}


def _expanded(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_expanded, argument))
    return files.user_path(argument) if isinstance(argument, Path) else argument


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets its paths with `~` expanded, and cannot write over what it reads."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        with files.guarding_inputs():
            command(**{name: _expanded(given) for name, given in arguments.items()})

    return run


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # All are loaded for an unknown name, so that click can suggest one.
        for name in ({cmd_name} if cmd_name in COMMANDS else COMMANDS.keys()) - {*self.commands}:
            self.command(name)(_guarded(pkgutil.resolve_name(f"nncomp.cli.{COMMANDS[name]}")))
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # which click would report as a failure
            raise SystemExit(128 + signal.SIGINT) from None


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 100})
@click.version_option(nncomp.__version__, message="nncomp %(version)s")
def app() -> None:
    """Compile neural networks ahead of time, and run what was compiled."""
