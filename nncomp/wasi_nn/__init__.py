"""A host for the core wasi-nn interface, on the `wasmtime` package. See docs/wasi-nn.md."""

from nncomp.wasi_nn.linker import add_to_linker

__all__ = ["add_to_linker"]
