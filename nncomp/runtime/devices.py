"""Where a tensor lives and a module runs."""

import re
from dataclasses import dataclass

from nncomp.runtime.errors import InputError


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0

    @property
    def exist(self) -> bool:
        """Whether this runtime can use the device."""
        return self == _HOST

    def sync(self) -> None:
        """Wait for queued work. Calls on the CPU return only when they are done."""
        require_host(self)

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"


_HOST = Device("cpu")


def cpu(index: int = 0) -> Device:
    return Device("cpu", index) if index else _HOST


def cuda(index: int = 0) -> Device:
    return Device("cuda", index)


def device(name: str | Device, index: int = 0) -> Device:
    """The device called "cpu", "cuda" or "cuda:1"."""
    if isinstance(name, Device):
        return name
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]+))?", str(name))
    if not match:
        raise InputError(f"{name!r} is not a device; write 'cpu', 'cuda' or 'cuda:N'")
    return Device(match[1], int(match[2] or index))


def require_host(wanted: str | Device | None) -> None:
    if wanted is not None and not device(wanted).exist:
        raise InputError(f"device {device(wanted)} is not available; this runtime has only cpu:0")
