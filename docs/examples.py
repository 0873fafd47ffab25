"""Runs the README's examples, and the one that opens each guide: python docs/examples.py [PAGE ...]

Each block is a program of its own, and all share a folder that holds `model.onnx`. A block whose
first line names a file is saved under that name instead. Some download a model from Hugging Face.
"""

import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

DOCS = Path(__file__).resolve().parent
CLASSIFIER = """
<ir_version: 10, opset_import: ["": 21]>
classifier (float[batch, 3, height, width] image) => (float[batch, 100] logits) {
    convolved = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, filters)
    active = Relu(convolved)
    pooled = GlobalAveragePool(active)
    features = Flatten(pooled)
    [head] logits = MatMul(features, matrix)
}"""


def write_model(path):
    model, random = onnx.parser.parse_model(CLASSIFIER), np.random.default_rng(0)
    for name, shape in ("filters", (64, 3, 3, 3)), ("matrix", (64, 100)):
        weights = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)


def blocks_of(page):
    """Each block's language and text."""
    heading = {"README": "## Examples", "start": "## A first model"}.get(page, "# ")
    text = ((DOCS.parent if page == "README" else DOCS) / f"{page}.md").read_text()
    section = text[text.index(heading) :].split("\n## ")[0]
    return re.findall(r"^```(python|sh)\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def main(pages, folder):
    write_model(folder / "model.onnx")
    (folder / "tutorials").symlink_to(DOCS.parent / "tutorials")
    done = set()
    for page in pages:
        if not (blocks := blocks_of(page)):
            sys.exit(f"{page}.md does not open with an example")
        for language, text in (block for block in blocks if block not in done):
            print(f"== {page}.md", flush=True)
            done.add((language, text))
            if name := re.match(r"# (\w+\.py)\n", text):
                (folder / name[1]).write_text(text)
            else:
                program = ["bash", "-e"] if language == "sh" else [sys.executable]
                subprocess.run([*program, "-c", text], cwd=folder, check=True)


if __name__ == "__main__":
    sections = runpy.run_path(str(DOCS / "conf.py"))["SECTIONS"]
    guides = " ".join(sections[name] for name in ("Start", "Guides", "Extending")).split()
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:] or ["README", *guides], Path(temporary))
