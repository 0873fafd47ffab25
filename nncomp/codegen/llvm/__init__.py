"""The LLVM back end, for CPUs."""
