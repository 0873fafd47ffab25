"""Direct convolution as that matrix product, with the depth in the fewest steps."""

import functools
import math

from nncomp.ir import dims, ops
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.amx.matmul import matrix_product, step_elements
from nncomp.schedules.cpu.conv import as_product


def _with_taps_merged(node: ops.Conv, x: Value, weights: Value) -> tuple[Value, Value]:
    """In a channels-last image, a line of taps is contiguous. Few channels alone fill no step."""
    padded, pack = ops.pad(x, node.before, node.after), products.packing(x.dtype)
    operands = products.with_whole_channels(padded, weights, 1, pack)
    patches, weights = products.conv_as_product(node, *operands)
    return ops.Reshape(patches, (*patches.shape[:-2], dims.product(patches.shape[-2:]))), weights


def _steps(patches: Value) -> float:
    *outer, depth = dims.static(patches.shape[2:])
    count, rest = divmod(depth, step_elements(patches.dtype, depth))
    return math.inf if rest else math.prod(outer) * count


def matrix_conv(node: ops.Conv, target: Target, choices: Choices) -> Value | None:
    x, weights = products.operands_for(node.x, node.weights, target)
    if not target.matrix_extension(x.dtype):
        return None
    forms = [as_product(node, x, weights, functools.partial(step_elements, x.dtype))]
    if node.groups == node.dilations[-1] == 1:
        forms.append(_with_taps_merged(node, x, weights))
    patches, weights = min(forms, key=lambda form: _steps(form[0]))
    if {*node.window.taps, *node.strides} == {1}:  # then all positions are evenly spaced
        line = patches.shape[1]
    else:
        line = next((size for size in reversed(node.shape[2:]) if size != 1), node.shape[0])
    product = matrix_product(patches, weights, line, target, choices)
    return product and products.as_image(node, product)
