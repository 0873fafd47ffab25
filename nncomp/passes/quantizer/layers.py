"""Finds the layers to quantise, and gives each its format."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph
from nncomp.ir.ops.quantized import LONGEST_WEIGHTS, RoundToInt8
from nncomp.ir.states import states_of
from nncomp.ir.types import HALVES, fingerprint
from nncomp.ir.value import Value
from nncomp.passes.engine import rewrite, rule
from nncomp.passes.quantizer.rounding import Format, Rounded, round_weights
from nncomp.passes.quantizer.static import with_static_scales
from nncomp.passes.settings import Quantization, current_settings, current_target
from nncomp.passes.tied_weights import place
from nncomp.passes.weight_only_quantization import FEWEST_WEIGHTS
from nncomp.passes.weights import computed
from nncomp.runtime.errors import unknown_name
from nncomp.schedules import products
from nncomp.schedules.cpu.microkernels import saturates
from nncomp.schedules.products import narrowest

# Smaller layers cost little, and are often a classifier or a router, which need their digits.
_SMALLEST, _LEAST_DEPTH, _FEWEST_COLUMNS = 1 << 12, 32, 16
_SAMPLED_ROWS = 256
_INT4 = Format(4, block=32)

Layers = dict[Value, tuple[np.ndarray, Format]]  # with their matrices


def matrix_of(layer: Value) -> np.ndarray | None:
    """The weights of a layer that is worth quantising, as [depth, columns].

    A table is transposed, so that it equals the matrix of a product that is tied to it.
    """
    match layer:
        case ops.MatMul(_, right) if right.rank == 2:
            weights = narrowest(right)
        case ops.Gather(table, _, 0) if table.rank == 2 and dims.at_most(
            FEWEST_WEIGHTS, table.type.size
        ):
            weights = narrowest(table)
        case _:
            return None
    if not isinstance(weights, ops.Constant) or layer.dtype not in ("float32", *HALVES):
        return None
    matrix = weights.data.T if isinstance(layer, ops.Gather) else weights.data
    depth, columns = matrix.shape
    large = matrix.size >= _SMALLEST and depth >= _LEAST_DEPTH and columns >= _FEWEST_COLUMNS
    if not (large and np.isfinite(matrix).all()):
        return None
    return matrix if isinstance(layer, ops.MatMul) or _is_embedding(matrix) else None


def _is_embedding(matrix: np.ndarray) -> bool:
    """Not if many of its numbers would vanish beside their row's largest, as beside a mask's."""
    sizes = np.abs(matrix[:, :: dims.ceildiv(matrix.shape[1], _SAMPLED_ROWS)].astype(np.float32))
    kept = np.count_nonzero(sizes > sizes.max(0) / 254)
    return bool(kept >= 0.6 * np.count_nonzero(sizes))


@rule(ops.Conv)
def convolve_patches(node: ops.Conv) -> Value | None:
    """A dense convolution as a product of its patches (implicit im2col), to be quantised as one."""
    options, weights = current_settings().quantization, narrowest(node.weights)
    if not (options and isinstance(weights, ops.Constant)) or options.keeps(node.name):
        return None
    if (
        node.groups > 1
        or weights.data.shape[1] < _LEAST_DEPTH
        or node.dtype in ("float64", "int32")
    ):
        return None
    padded = ops.pad(node.x, node.before, node.after)
    padded, filters = products.with_whole_channels(padded, weights, 1, _LEAST_DEPTH)
    patches, matrix = products.conv_as_product(node, padded, filters)
    matrix = ops.cast(computed(ops.Reshape(matrix, matrix.shape[1:])), node.dtype)
    product = ops.Reshape(patches, (patches.shape[1], matrix.shape[0])) @ matrix
    if matrix_of(product) is None:
        return None
    return products.as_image(node, ops.Reshape(product, (1, *product.shape)))


def quantize(graph: Graph) -> Graph:
    """Round the weights and activations of large layers, if the compile has `quantize=`."""
    if not (options := current_settings().quantization):
        return graph
    if _rounds_activations():
        graph = with_static_scales(graph, options)
    graph, layers = choose_layers(graph, options)
    rounded: dict[Hashable, Rounded] = {}

    def change(old: Value, layer: Value) -> Value:
        if old not in layers:
            return layer
        matrix, form = layers[old]
        if (key := place(matrix)) not in rounded:
            fitted = options.weights.get(fingerprint(matrix)) if options.weights else None
            rounded[key] = fitted if fitted and fitted.form == form else round_weights(matrix, form)
        return with_weights(layer, rounded[key])

    return graph.map(change)


def _rounds_activations() -> bool:
    """A GPU widens the weights as it loads them. That gains nothing in a convolution."""
    return not current_target().unpacks_for_dots


def choose_layers(graph: Graph, options: Quantization) -> tuple[Graph, Layers]:
    """The graph with its dense convolutions as products, and the layers to round in that."""
    graph = rewrite(graph, [convolve_patches]) if _rounds_activations() else graph
    found = ((x, matrix_of(x)) for x in graph.values if not options.keeps(x.name))
    matrices = {layer: matrix for layer, matrix in found if matrix is not None}
    formats = _formats(matrices, options, bool(states_of(graph)))
    return graph, {layer: (x, formats[place(x)]) for layer, x in matrices.items()}


def _formats(
    matrices: dict[Value, np.ndarray], options: Quantization, has_state: bool
) -> dict[Hashable, Format]:
    """By place in memory. A table keeps 8 bits in either mode, as does a product tied to one."""
    tables = {place(x) for layer, x in matrices.items() if isinstance(layer, ops.Gather)}
    products = {place(x) for layer, x in matrices.items() if not isinstance(layer, ops.Gather)}
    int8 = Format(8, norm=LONGEST_WEIGHTS if saturates("uint8", current_target()) else 0)
    if has_state and options.mode == "int8":
        # A decoder's errors feed back, and it waits for memory, so short blocks cost it little.
        int8 = dataclasses.replace(int8, block=_INT4.block)
    own = _INT4 if options.mode == "int4" else int8
    return dict.fromkeys(tables, Format(8)) | {x: int8 if x in tables else own for x in products}


def with_weights(layer: Value, weights: Rounded) -> Value:
    """The layer on rounded weights, and on activations that are rounded at run time."""
    if isinstance(layer, ops.Gather):
        result: Value = layer.rebuilt([weights.as_value(transposed=True), layer.indices])
    elif not _rounds_activations():
        result = layer.rebuilt([ops.widened(layer.operands[0]), weights.as_value()])
    else:
        block = weights.form.block or _activation_block(layer.operands[0], weights.form)
        rows = RoundToInt8(ops.widened(layer.operands[0]), block)
        result = layer.rebuilt([rows, weights.as_value()])
    return ops.cast(result, layer.dtype)


def _activation_block(rows: Value, form: Format) -> int:
    """A longer block is faster, and a shorter one confines an outlier to fewer neighbours."""
    longest = 64 if form.norm else 128
    if isinstance(rows, ops.Reshape) and isinstance(rows.x, products.Patches):
        return math.gcd(longest, dims.typical(rows.x.shape[-1]))  # so that no block spans pixels
    return 64 if -dims.typical(rows.shape[-1]) % longest >= 64 else longest


def check_layer_names(graphs: Iterable[Graph], options: Quantization) -> None:
    """Each name to keep in float must be that of a layer in some function."""
    names = dict.fromkeys(name for graph in graphs for name in _layer_names(graph))
    for pattern in options.keep_float:
        if not any(Quantization.matches(pattern, name) for name in names):
            raise unknown_name("layer", pattern, names)


def _layer_names(graph: Graph) -> Iterator[str]:
    for value in graph.values:
        if value.name and any(x.follows_from_constants and x.rank > 1 for x in value.operands):
            yield value.name
        for body in (x for x in value.arguments().values() if isinstance(x, Graph)):
            yield from _layer_names(body)
