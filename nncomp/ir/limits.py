"""Limits on models, far above real ones, so that a hostile or broken file is refused quickly."""

MAX_RANK = 16
MAX_NODES = 1_000_000  # after functions are inlined
MAX_UNROLLED_NODES = 100_000  # of one loop on a GPU
MAX_NESTING = 64  # functions inside functions
MAX_ELEMENTS = 1 << 56  # of one tensor, so that byte offsets fit in 63 bits
MAX_GPU_ELEMENTS = (1 << 31) - (1 << 16)  # of one tensor, since indices there have 32 bits
MAX_SYMBOLIC_SIZE = (1 << 31) - 1  # of an axis whose size is bound at run time
MAX_FORMULA_LENGTH = 100_000  # characters in the canonical form of a symbolic size
MAX_TASK_STACK_BYTES = 1 << 20  # that a kernel allocates; docs/artifact-format.md promises it
