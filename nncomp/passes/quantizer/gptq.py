"""Error compensation, as in GPTQ (Frantar et al., 2022): later weights make up for earlier ones.

With inputs X, the error E of the weights costs |X E|^2. Write X^T X as R R^T, with R upper
triangular. Row i of R^T E then holds only the errors of rows up to i, so row i of the weights is
rounded to whatever best cancels the earlier ones.
"""

import numpy as np

from nncomp.passes.quantizer.rounding import Rounded, nearest_levels

_DAMPING = 0.01  # of the mean diagonal
_ROWS_AT_ONCE = 64  # whose feedback from all earlier rows is one product
_SHRINKAGE = 0.25


def compensated(matrix: np.ndarray, nearest: Rounded, gram: np.ndarray, rows: int) -> Rounded:
    """Other integers for the scales of `nearest`. `gram` is X^T X, over so many `rows` of X."""
    depth, energies = len(matrix), np.diag(gram).astype(np.float64)
    if not energies.any():
        return nearest
    order = np.argsort(-energies, kind="stable")  # the rows that matter most have the most help
    damped = gram[np.ix_(order[::-1], order[::-1])] / energies.mean()
    # Few rows show correlations that are mere chance, so the fewer, the less they are believed.
    damped[np.diag_indices(depth)] *= 1 + _SHRINKAGE * depth / rows
    damped[np.diag_indices(depth)] += _DAMPING
    upper = np.linalg.cholesky(damped)[::-1, ::-1]
    del damped  # each of these is half a gigabyte in a large model
    upper /= np.diag(upper).copy()
    feedback = upper.T.astype(np.float32, order="C")
    del upper

    errors, integers = matrix[order].astype(np.float32), np.empty_like(nearest.integers)
    for start in range(0, depth, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        wanted = errors[part] + feedback[part, :start] @ errors[:start]
        for at, weights in enumerate(wanted, start):
            scales = nearest.scales[order[at] // (nearest.form.block or depth)]
            weights += feedback[at, start:at] @ errors[start:at]
            integers[order[at]] = levels = nearest_levels(weights, scales, nearest.form)
            errors[at] -= levels * scales
    return Rounded(nearest.form, integers, nearest.scales)
