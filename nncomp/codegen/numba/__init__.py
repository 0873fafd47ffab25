"""Kernels as numba Python for CPUs: a user's functions, and every kernel under backend="numba"."""
