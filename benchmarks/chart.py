"""Draws the times that race.py recorded.

python benchmarks/race.py --record times.jsonl
python benchmarks/chart.py times.jsonl docs/performance.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

ENGINES = {
    "nncomp": ("nncomp", "#0072b2"),
    "openvino": ("OpenVINO", "#e69f00"),
    "onnxruntime": ("ONNX Runtime", "#009e73"),
    "torch_compile": ("torch.compile", "#999999"),
}

if __name__ == "__main__":
    source, picture = sys.argv[1:]
    rows = [json.loads(line) for line in Path(source).read_text().splitlines()]
    figure, axes = plt.subplots(figsize=(10, 3.6), layout="constrained")
    engines = {name: x for name, x in ENGINES.items() if name in rows[0]["seconds"]}
    for number, (engine, (label, colour)) in enumerate(engines.items()):
        speeds = [row["seconds"]["nncomp"] / row["seconds"].get(engine, np.nan) for row in rows]
        axes.bar(
            np.arange(len(rows)) + 0.2 * number - 0.1 * (len(engines) - 1),
            speeds,
            0.19,
            label=label,
            color=colour,
        )
    axes.set_xticks(range(len(rows)), [row["model"].removesuffix("-encoder") for row in rows])
    axes.set_ylabel("Speed relative to nncomp")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(ENGINES), frameon=False)
    figure.savefig(picture, dpi=110)
