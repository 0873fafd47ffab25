"""Kernel IR in, machine code out, and the artifact that holds it."""
