"""Writes operators.md from the converters: python docs/operators.py"""

import textwrap
from pathlib import Path

import onnx

from nncomp.frontend import onnx as onnx_front_end  # noqa: F401
from nncomp.frontend import openvino
from nncomp.frontend.onnx.node import CONVERTERS
from nncomp.frontend.onnx.survey import NEWEST_OPSET, OF_ANY_OPSET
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
                "So are strings, and types narrower than 8 bits, but for integer initializers of 2 "
                "or 4 bits that are only dequantised. Sequences have "
                "[limits](control-flow.md#sequences).",
                {x.name for x in others} - bodies,
            ),
            section(
                "com.microsoft",
                "ONNX Runtime's optimisers, quantisers and model builder leave these, and also "
                f"{' and '.join(OF_ANY_OPSET)}, which compile in any opset. GroupQueryAttention "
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
