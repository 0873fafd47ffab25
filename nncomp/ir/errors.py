"""The error that a branch puts off until it is taken."""

from nncomp.runtime.errors import ModelError


class MisfitError(ModelError):
    """An op does not fit the sizes, ranks or types of its operands, so no engine could run it.

    Any other ModelError, such as one for what nncomp lacks, is an error even in a branch.
    """
