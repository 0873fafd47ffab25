"""What the compiler knows of the machine that it compiles for. Plain data."""

from dataclasses import dataclass

# The extensions that multiply several narrow pairs into each 32-bit lane, by the left operand's
# type. On the right is the same type for floats, and int8 for both kinds of integer.
DOT_EXTENSIONS = {
    "bfloat16": ("avx512bf16", "bf16", "mma"),
    "float16": ("mma",),
    "uint8": ("avx512vnni", "avxvnni", "i8mm"),
    "int8": ("dotprod",),
}
# The extensions that multiply whole matrices of such words. Each comes with its type's first above.
MATRIX_EXTENSIONS = {"bfloat16": "amx-bf16", "uint8": "amx-int8"}


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str  # as `platform.machine()` spells it, or "cuda"
    features: tuple[str, ...]  # LLVM's names; the runtime refuses a CPU that lacks one
    vector_bits: int
    vector_registers: int
    level2_cache_bytes: int  # for each core
    extensions: tuple[str, ...] = ()  # features that an artifact needs only if it uses them
    tune_for: str = "generic"  # LLVM's scheduling model; it adds no instructions
    multiprocessors: int = 0  # of a GPU
    shared_bytes: int = 0  # that the blocks on one of them can have

    @property
    def is_gpu(self) -> bool:
        return self.architecture == "cuda"

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.name.removeprefix("cuda:sm_").removesuffix("a")), 10)

    @property
    def block_shared_bytes(self) -> int:
        """The most for one block. Only code with `wgmma` is sure to meet a card with over 99 kB."""
        return self.shared_bytes if "wgmma" in self.extensions else min(self.shared_bytes, 99 << 10)

    @property
    def takes_turns(self) -> bool:
        """Whether a GPU's kernel may start while the one before it runs."""
        return "griddepcontrol" in self.extensions

    @property
    def lanes(self) -> int:
        """The float32 elements in one vector."""
        return self.vector_bits // 32

    def dot_extension(self, dtype: str) -> str | None:
        return next((x for x in DOT_EXTENSIONS.get(dtype, ()) if x in self.extensions), None)

    def matrix_extension(self, dtype: str) -> str | None:
        return x if (x := MATRIX_EXTENSIONS.get(dtype)) in self.extensions else None
