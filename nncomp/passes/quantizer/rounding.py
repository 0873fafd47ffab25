"""Rounds a matrix of weights, [depth, columns], to integers and scales."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.ops.quantized import half_norms

_SMALLEST_SCALE = np.finfo(np.float32).tiny
_COLUMNS_AT_ONCE = 128  # so that the search for scales stays in the cache
# A 4-bit block's largest weight is tried at each of these levels. Past 8 it is clipped.
_PEAK_LEVELS = (7.0, 7.5, 8.0, 8.5)


@dataclass(frozen=True)
class Format:
    """Signed integers of `bits`, with no zero point. Each column has its own scales."""

    bits: int
    block: int = 0  # weights along the depth that share a scale, or 0 for all of them
    norm: float = 0  # if not 0, the most that `half_norms` of the integers may be


@dataclass(frozen=True)
class Rounded:
    form: Format
    integers: np.ndarray  # int8, [depth, columns]
    scales: np.ndarray  # float32, [blocks, columns]

    def as_value(self, transposed: bool = False) -> ops.Dequantize:
        integers, scales = (x.T if transposed else x for x in (self.integers, self.scales))
        operands = ops.Constant(integers), ops.Constant(scales), ops.constant(0, "int8")
        axis = int(transposed) if self.form.block else 0
        return ops.Dequantize(*operands, axis, self.form.block, self.form.bits)


def round_weights(matrix: np.ndarray, form: Format) -> Rounded:
    """Each weight goes to its nearest level."""
    depth, columns = matrix.shape
    block = form.block or depth
    count = dims.ceildiv(depth, block)
    integers, scales = np.empty((depth, columns), np.int8), np.empty((count, columns), np.float32)
    for start in range(0, columns, _COLUMNS_AT_ONCE):
        part = np.s_[:, start : start + _COLUMNS_AT_ONCE]
        padded = np.zeros((count * block, matrix[part].shape[1]), np.float32)
        padded[:depth] = matrix[part]
        blocks = padded.reshape(count, block, -1)
        scales[part] = choose_scales(blocks, form)
        levels = nearest_levels(blocks, scales[part][:, None], form)
        integers[part] = levels.reshape(count * block, -1)[:depth]
    return Rounded(form, integers, scales)


def nearest_levels(weights: np.ndarray, scales: np.ndarray, form: Format) -> np.ndarray:
    limit = 1 << form.bits - 1
    levels = weights / scales
    return np.clip(np.rint(levels, out=levels), -limit, limit - 1, out=levels)


def choose_scales(blocks: np.ndarray, form: Format) -> np.ndarray:
    """For [blocks, block, columns], one scale for each block and column. None is 0."""
    highest, lowest = blocks.max(1), blocks.min(1)
    peaks = np.where(highest > -lowest, highest, lowest)
    peaks[peaks == 0] = 1
    peaks[np.abs(peaks) < 128 * _SMALLEST_SCALE] = 128 * _SMALLEST_SCALE
    if form.bits == 4:
        return _least_squares_scales(blocks, peaks, form)
    scales = np.abs(peaks) / 127
    if form.norm:  # rounding moves 32 integers by less than 3
        levels = (blocks / scales[:, None]).reshape(-1, scales.shape[1])
        norms = half_norms(levels, form.block or 64).reshape(len(scales), -1, scales.shape[1])
        scales *= np.maximum(norms.max(1) / (form.norm - 3), 1)
    if form.block:  # there are many, so they take 16 bits; rounded up, so that nothing is clipped
        scales = (scales.view(np.uint32) + 0xFFFF & 0xFFFF0000).view(np.float32)
    return scales


def _least_squares_scales(blocks: np.ndarray, peaks: np.ndarray, form: Format) -> np.ndarray:
    """A scale has the sign that puts the peak on the longer, negative side. It fits in bfloat16."""
    relative = blocks / -peaks[:, None]  # so that no square overflows
    best, most = np.full_like(peaks, 1 / 8), np.zeros_like(peaks)
    for level in _PEAK_LEVELS:
        levels = nearest_levels(relative, np.array(1 / level, np.float32), form)
        overlap = np.einsum("bkn,bkn->bn", levels, relative)
        fitted = overlap / np.maximum(np.einsum("bkn,bkn->bn", levels, levels), 1)
        explained = fitted * overlap
        best, most = np.where(explained > most, fitted, best), np.maximum(explained, most)
    return (best * -peaks).astype(ml_dtypes.bfloat16).astype(np.float32)
