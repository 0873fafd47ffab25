"""Checks the axes that a model names."""

from nncomp.runtime.errors import ModelError


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
