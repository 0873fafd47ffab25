"""The command that runs a WebAssembly guest."""

import contextlib
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from nncomp.files import user_path
from nncomp.runtime.errors import InputError, NncompError

_MAGIC = b"\0asm"
_START_SECTION = 8


def _has_start_section(code: bytes) -> bool:
    """After a valid module's 8-byte header, each section has an id and a length in LEB128."""
    at = 8
    while at < len(code) and code[at] != _START_SECTION:
        length = shift = 0
        while not shift or code[at] & 128:
            at += 1
            length, shift = length | (code[at] & 127) << shift, shift + 7
        at += 1 + length
    return at < len(code)


@contextlib.contextmanager
def _ending_on_interrupt() -> Iterator[None]:
    """Python's handler would wait for the guest to return, which it may never do."""
    if (handler := signal.getsignal(signal.SIGINT)) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@click.argument("guest", type=Path, metavar="GUEST.wasm", help="A WASI command module.")
@click.argument("arguments", nargs=-1, metavar="[-- ARGS]", help="For the guest.")
@click.option(
    "--graph",
    multiple=True,
    metavar="NAME=PATH",
    help="An artifact or model for load_by_name; repeatable.",
)
@click.option(
    "--dir", "folders", multiple=True, metavar="HOST::GUEST", help="A folder to grant; repeatable."
)
def wasm(
    guest: Path, arguments: Sequence[str], graph: Sequence[str], folders: Sequence[str]
) -> None:
    """Run a WASI guest that uses wasi-nn, and exit with its status."""
    from nncomp.wasi_nn.linker import add_to_linker, wasmtime

    graphs: dict[str, str] = {}
    for text in graph:
        name, _, path = text.partition("=")
        if not name or not path or name in graphs:
            raise InputError(f"--graph takes NAME=PATH, once for each name; got {text!r}")
        graphs[name] = path
    config = wasmtime.WasiConfig()
    config.argv = [guest.name, *arguments]
    config.inherit_stdin()
    config.inherit_stdout()
    config.inherit_stderr()
    try:
        for host, _, inside in (text.partition("::") for text in folders):
            if not (host and (folder := user_path(host)).is_dir()):
                raise InputError(f"--dir {host} is not a folder")
            config.preopen_dir(str(folder), inside or host)
        store = wasmtime.Store()
        store.set_wasi(config)
        code = guest.read_bytes()
        code = code if code.startswith(_MAGIC) else bytes(wasmtime.wat2wasm(code))
        module, linker = wasmtime.Module(store.engine, code), wasmtime.Linker(store.engine)
        linker.define_wasi()
        add_to_linker(linker, graphs)
        with _ending_on_interrupt():
            start = linker.instantiate(store, module).exports(store).get("_start")
            if isinstance(start, wasmtime.Func):
                start(store)
            elif not _has_start_section(code):  # which ran as the module was instantiated
                raise InputError(
                    f"{guest} has no _start function or start section, so it is not a command"
                )
    except wasmtime.ExitTrap as stop:
        raise SystemExit(stop.code) from None
    except OSError as error:
        raise InputError(f"cannot read {guest}: {error.strerror}") from None
    except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
        raise NncompError(f"{guest}: {error}") from None
