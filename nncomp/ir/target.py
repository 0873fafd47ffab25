"""What the compiler knows of the machine that it compiles for. Plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str  # as `platform.machine()` spells it
    features: tuple[str, ...]  # LLVM's names; the runtime refuses a CPU that lacks one
    vector_bits: int
    vector_registers: int
    level2_cache_bytes: int  # for each core
    tune_for: str = "generic"  # LLVM's scheduling model; it adds no instructions

    @property
    def lanes(self) -> int:
        """The float32 elements in one vector."""
        return self.vector_bits // 32
