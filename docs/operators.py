"""Writes operators.md from the converters: python docs/operators.py"""

import textwrap
from pathlib import Path

import onnx

from nncomp.frontend import onnx as onnx_front_end  # noqa: F401
from nncomp.frontend import openvino
from nncomp.frontend.onnx.files import NARROW_TYPES
from nncomp.frontend.onnx.node import CONVERTERS
from nncomp.frontend.onnx.packed import FORMATS
from nncomp.frontend.onnx.survey import FUSED, NEWEST_OPSET, WITHDRAWN
from nncomp.frontend.torch import call, complex_numbers

PAGE = Path(__file__).with_suffix(".md")


def section(heading, introduction, names):
    listed = textwrap.fill(", ".join(sorted(names)), 100, break_on_hyphens=False)
    return f"## {heading}\n\n{textwrap.fill(introduction, 100)}\n\n{listed}.\n"


def page():
    known = {x.name for x in onnx.defs.get_all_schemas_with_history() if not x.domain}
    schemas = [
        onnx.defs.get_schema(n, NEWEST_OPSET) for n in known if onnx.defs.has(n, NEWEST_OPSET)
    ]
    others = [schema for schema in schemas if schema.name not in CONVERTERS]
    bodies = {x.name for x in others if x.has_function or x.has_context_dependent_function}
    ml = {x.name for x in onnx.defs.get_all_schemas() if x.domain == "ai.onnx.ml"}
    supported = {name for name in ml if f"ai.onnx.ml.{name}" in CONVERTERS}
    return "\n".join(
        [
            "# Operators\n\nThis page is written by `operators.py`, from the code.\n",
            section(
                "ONNX",
                "These have converters, for bool, 8 to 64-bit integers, float16, bfloat16, float32 "
                "and float64. A rare option of one may still be refused, with a message.",
                known & set(CONVERTERS),
            ),
            section(
                "ONNX, through the standard's own definition",
                "These compile when the ops in their function bodies do.",
                bodies,
            ),
            section(
                "ONNX ops that are refused",
                "So are strings. Sequences have [limits](control-flow.md#sequences).",
                {x.name for x in others} - bodies,
            ),
            section(
                "ONNX's narrow types",
                "QuantizeLinear, DequantizeLinear, Cast and the ops that only move elements take "
                "these, but a model's inputs and outputs may not have them. The floats are held as "
                "float32, so they save no memory. Nothing may be cast to float8_e8m0fnu, nor a "
                "float to a narrow integer.",
                NARROW_TYPES,
            ),
            section(
                "DequantizePacked",
                "It reads these formats of GGUF. Those with a large codebook, iq1 to iq3, are "
                "refused.",
                FORMATS,
            ),
            section(
                "ONNX ops that were withdrawn",
                "Models that were converted from Core ML have these. They compile in any opset.",
                WITHDRAWN,
            ),
            section(
                "ai.onnx.ml",
                "These surround a neural network. ZipMap leaves the scores as a tensor, with a "
                "column for each label. Labels that are strings are refused, and so are PROBIT and "
                f"any transform of a single score. So are {', '.join(sorted(ml - supported))}.",
                supported,
            ),
            section(
                "com.microsoft",
                "ONNX Runtime's optimisers, quantisers and model builder leave these, and also "
                f"{' and '.join(FUSED)}, which compile in any opset. GroupQueryAttention "
                "takes neither a quantised cache nor `query_seqlens`. An attribute or input that "
                "nncomp does not know is refused.",
                (name.rpartition(".")[2] for name in CONVERTERS if "com.microsoft" in name),
            ),
            section(
                "OpenVINO IR",
                "Each layer, with its opsets. Quantised layers compute in floats. Compressed "
                "weights may be integers of 4 or 8 bits, but not nf4.",
                (f"{name}-{opset}" for name, opset in openvino.layer.CONVERTERS),
            ),
            section(
                "ATen",
                "Any op that PyTorch decomposes into these also compiles.",
                (f"`{name}`" for name in call.CONVERTERS),
            ),
            section(
                "ATen, of complex numbers",
                "Likewise.",
                (f"`{name}`" for name in complex_numbers.COMPLEX_CONVERTERS),
            ),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page())
