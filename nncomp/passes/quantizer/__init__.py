"""The quantiser: a pass that rewrites layers of floats, if the compile asks for that.

It states its result in ordinary ops, so the evaluator shows the effect:

    x @ w   ->   RoundToInt8(x) @ Dequantize(integers, scales, zero)

`find_integer_products` then treats those as it does a model that came quantised.
"""

from nncomp.passes.quantizer.layers import check_layer_names, quantize

__all__ = ["check_layer_names", "quantize"]
