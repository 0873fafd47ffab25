"""What the compiler knows of the machine that it compiles for. Plain data."""

from dataclasses import dataclass, replace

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


class Target:
    """A `Cpu` or a `Gpu`. Passes and ops ask for these properties, and never for the kind."""

    name: str
    architecture: str  # as `platform.machine()` spells it, or "cuda"
    vector_bits: int
    extensions: tuple[str, ...]  # features that an artifact needs only if it uses them
    is_gpu: bool  # which schedules and back end it takes
    uses_schedules = True
    has_loops = True  # whose number of iterations is known only at run time
    has_computed_sizes = True  # which a step defines, after the call has begun
    has_costly_launches = False  # so that one more kernel costs more than some repeated work
    has_fast_float64 = True
    has_exact_libm = True  # whose powers and logarithms are exact where the result can be

    # Only one kind has each of these, for its own schedules and back end.
    features: tuple[str, ...]
    vector_registers: int
    level2_cache_bytes: int
    tune_for: str
    multiprocessors: int
    shared_bytes: int

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.name.removeprefix("cuda:sm_").removesuffix("a")), 10)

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

    def has_matrix_unit(self, dtype: str) -> bool:
        """Whether tensor cores or AMX multiply this type."""
        return self.dot_extension(dtype) == "mma" or self.matrix_extension(dtype) is not None


@dataclass(frozen=True)
class Cpu(Target):
    name: str
    architecture: str
    features: tuple[str, ...]  # LLVM's names; the runtime refuses a CPU that lacks one
    vector_bits: int
    vector_registers: int
    level2_cache_bytes: int  # for each core
    extensions: tuple[str, ...] = ()
    tune_for: str = "generic"  # LLVM's scheduling model; it adds no instructions
    uses_schedules: bool = True

    is_gpu = False

    def with_plain_loops(self) -> "Cpu":
        """This CPU with neither vectors nor schedules, as the numba back end needs it."""
        return replace(self, vector_bits=32, extensions=(), uses_schedules=False)


@dataclass(frozen=True)
class Gpu(Target):
    name: str
    multiprocessors: int  # of a large card of its kind
    shared_bytes: int  # that the blocks on one of them can have
    extensions: tuple[str, ...]

    architecture, vector_bits = "cuda", 128
    is_gpu = has_costly_launches = True
    has_loops = has_computed_sizes = has_fast_float64 = has_exact_libm = False
