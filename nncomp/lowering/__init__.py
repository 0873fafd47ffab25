"""From a Graph whose kernels are marked to a Program: kernels, and the memory that they use."""
