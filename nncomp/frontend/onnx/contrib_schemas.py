"""The inputs and attributes that the converters of ONNX Runtime's ops understand.

ONNX's checker does not know these ops, and they gain options without a new version.
"""

import onnx

_HEADS = "num_heads scale mask_filter_value unidirectional"
_SELF = f"{_HEADS} do_rotary past_present_share_buffer"
_WINDOW = "auto_pad dilations kernel_shape pads strides"
_PRODUCT = "alpha transA transB"
_QUANTIZING = "axis block_size output_dtype"

# Each op, with its most inputs and its attributes. `accuracy_level` only allows less precision,
# and ONNX Runtime itself reads neither `mask_index_type` nor RotaryEmbedding's `scale`.
SCHEMAS: dict[str, tuple[int | None, str]] = {
    "Attention": (7, f"{_SELF} qkv_hidden_sizes rotary_embedding_dim"),
    "BiasGelu": (2, ""),
    "DequantizeLinear": (3, _QUANTIZING),
    "DynamicQuantizeLSTM": (
        12,
        "activation_alpha activation_beta activations clip direction hidden_size input_forget",
    ),
    "DynamicQuantizeMatMul": (5, ""),
    "EmbedLayerNormalization": (9, "epsilon mask_index_type"),
    "FastGelu": (2, ""),
    "FusedConv": (4, f"{_WINDOW} group activation activation_params"),
    "FusedGemm": (
        3,
        f"{_PRODUCT} beta activation activation_alpha activation_beta activation_gamma",
    ),
    "FusedMatMul": (2, f"{_PRODUCT} transBatchA transBatchB"),
    "GatherBlockQuantized": (4, "bits block_size gather_axis quantize_axis"),
    "Gelu": (1, ""),
    "GroupQueryAttention": (
        17,
        "num_heads kv_num_heads scale softcap smooth_softmax causal local_window_size "
        "sliding_window_cache do_rotary rotary_interleaved q_norm_epsilon k_norm_epsilon "
        "qk_norm_epsilon qk_output k_quant_type v_quant_type kv_cache_bit_width",
    ),
    "MatMulIntegerToFloat": (7, ""),
    "MatMulNBits": (6, "K N accuracy_level bits block_size weight_prepacked"),
    "MultiHeadAttention": (10, _HEADS),
    "QAttention": (9, _SELF),
    "QEmbedLayerNormalization": (18, "epsilon"),
    "QGemm": (9, _PRODUCT),
    "QLinearAdd": (8, ""),
    "QLinearAveragePool": (5, f"{_WINDOW} ceil_mode channels_last count_include_pad"),
    "QLinearConcat": (None, "axis"),
    "QLinearGlobalAveragePool": (5, "channels_last"),
    "QLinearLeakyRelu": (5, "alpha"),
    "QLinearMul": (8, ""),
    "QLinearSigmoid": (5, ""),
    "QLinearSoftmax": (5, "axis opset"),
    "QuantizeLinear": (3, _QUANTIZING),
    "QuickGelu": (1, "alpha"),
    "RotaryEmbedding": (4, "interleaved is_packed_batching num_heads rotary_embedding_dim scale"),
    "SkipLayerNormalization": (5, "epsilon"),
    "SkipSimplifiedLayerNormalization": (4, "epsilon"),
    "Crop": (1, "border scale"),
    "ImageScaler": (1, "bias scale"),
    **dict.fromkeys(("Affine", "ScaledTanh"), (1, "alpha beta")),
    **dict.fromkeys(
        ("LayerNormalization", "SimplifiedLayerNormalization"), (3, "axis epsilon stash_type")
    ),
}


def unknown_part(node: onnx.NodeProto) -> str | None:
    """An input or attribute of the node that its converter would pass over."""
    if node.domain not in ("", "ai.onnx", "com.microsoft") or node.op_type not in SCHEMAS:
        return None  # a custom op, whose own signature refuses those
    most, known = SCHEMAS[node.op_type]
    if most and any(node.input[most:]):
        return f"more than {most} inputs"
    names = (x.name for x in node.attribute if not str(x.name).startswith("__"))  # those are notes
    return next((f"the attribute {name!r}" for name in names if name not in known.split()), None)
