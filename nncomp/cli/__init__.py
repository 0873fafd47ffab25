"""The `nncomp` command."""

import sys

from nncomp.runtime.errors import NncompError


def main() -> None:
    try:
        from nncomp.cli.app import app
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: the command line needs the package {error.name!r}; pip install typer rich"
        )
    try:
        app(prog_name="nncomp")
    except NncompError as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: not enough memory")
