"""The command that runs a WebAssembly guest."""

from pathlib import Path
from typing import Annotated

import typer

from nncomp.runtime.errors import InputError, NncompError


def wasm(
    guest: Annotated[Path, typer.Argument(metavar="GUEST.wasm", help="A WASI command module.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="For the guest.")
    ] = None,
    graph: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=PATH", help="An artifact or model for load_by_name; repeatable."
        ),
    ] = None,
    folders: Annotated[
        list[str] | None,
        typer.Option("--dir", metavar="HOST::GUEST", help="A folder to grant; repeatable."),
    ] = None,
) -> None:
    """Run a WASI guest that uses wasi-nn, and exit with its status."""
    from nncomp.wasi_nn.linker import add_to_linker, wasmtime

    graphs: dict[str, str] = {}
    for text in graph or ():
        name, _, path = text.partition("=")
        if not name or not path or name in graphs:
            raise InputError(f"--graph takes NAME=PATH, once for each name; got {text!r}")
        graphs[name] = path
    config = wasmtime.WasiConfig()
    config.argv = [guest.name, *(arguments or ())]
    config.inherit_stdin()
    config.inherit_stdout()
    config.inherit_stderr()
    try:
        for host, _, inside in (text.partition("::") for text in folders or ()):
            if not Path(host).is_dir():
                raise InputError(f"--dir {host} is not a folder")
            config.preopen_dir(host, inside or host)
        store = wasmtime.Store()
        store.set_wasi(config)
        module, linker = (
            wasmtime.Module.from_file(store.engine, guest),
            wasmtime.Linker(store.engine),
        )
        linker.define_wasi()
        add_to_linker(linker, graphs)
        start = linker.instantiate(store, module).exports(store).get("_start")
        if not isinstance(start, wasmtime.Func):
            raise InputError(f"{guest} exports no _start function, so it is not a command")
        start(store)
    except wasmtime.ExitTrap as stop:
        raise typer.Exit(stop.code) from None
    except OSError as error:
        raise InputError(f"cannot read {guest}: {error.strerror}") from None
    except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
        raise NncompError(f"{guest}: {error}") from None
