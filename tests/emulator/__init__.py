"""Runs PTX in NumPy, as the PTX manual defines it, and raises a Fault where a card could go wrong.

The simulator runs a kernel's source. This runs what numba and NVVM make of that source.
"""

from emulator.execution import launch
from emulator.memory import Fault
from emulator.parser import parse

__all__ = ["Fault", "launch", "parse"]
