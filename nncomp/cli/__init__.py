"""The `nncomp` command."""

import io
import signal
import sys

from nncomp.runtime.errors import NncompError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack a model's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run()
    except (NncompError, OSError) as error:  # standard output may be on a full disk too
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: not enough memory")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run() -> None:
    try:
        from nncomp.cli.app import app
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: the command line needs the package {error.name!r}; pip install click rich"
        )
    app(prog_name="nncomp")
