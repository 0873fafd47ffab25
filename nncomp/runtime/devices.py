"""Where a tensor lives and a module runs."""

import re
from dataclasses import dataclass

from nncomp.runtime.errors import DeviceError, InputError
from nncomp.runtime.gpu import driver


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0

    @property
    def exist(self) -> bool:
        """Whether this runtime can use the device."""
        try:
            card_of(self)
        except DeviceError:
            return False
        return True

    def sync(self) -> None:
        """Wait for other libraries' work. This runtime's calls return only when they are done."""
        if card := card_of(self):
            card.do("cuCtxSynchronize")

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


def card_of(name: str | Device) -> driver.Card | None:
    """None for the CPU. A device that does not exist is an error."""
    wanted = device(name)
    if wanted == _HOST:
        return None
    if wanted.kind != "cuda":
        raise DeviceError(f"there is no device {wanted}; the CPU is cpu:0")
    try:
        return driver.card(wanted.index)
    except DeviceError as error:
        raise DeviceError(f"cannot use {wanted}: {error}") from error
