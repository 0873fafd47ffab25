"""Models that the tests of several parts use."""

from pathlib import Path

import numpy as np
import onnx
from support import (
    assert_close,
)

import nncomp

TRAPS = sorted((Path(__file__).parent / "data").glob("onnx-traps/*/model.onnxtxt"))


def assert_passes_trap(text, target):
    module = nncomp.compile(onnx.parser.parse_model(text.read_text("utf-8")), target).load()
    inputs, outputs = (np.load(text.with_name(f"{kind}.npz")) for kind in ("inputs", "outputs"))
    results = module.run({spec.name: inputs[f"arr_{n}"] for n, spec in enumerate(module.inputs)})
    assert len(results) == len(outputs)
    for number, actual in enumerate(results.values()):
        assert_close(actual, outputs[f"arr_{number}"], 1e-4)


BRANCH = """g (float[n] x, int64 at) => (float y) {
    size = Size(x)
    inside = Less(at, size)
    y = If(inside) <
        then_branch = a () => (float found) { found = Gather(x, at) },
        else_branch = b () => (float mean) { mean = ReduceMean <keepdims = 0> (x) }>
}"""


OLD = """<?xml version="1.0" ?>
<net name="old" version="10"><layers>
<layer id="4" name="sum" type="Add" version="opset1">
 <input><port id="0"/><port id="1"/></input>
 <output><port id="2"><dim>-1</dim><dim>2</dim></port></output>
</layer>
<layer id="1" name="bias" type="Const" version="opset1">
 <data element_type="f16" shape="1, 2" offset="1" size="4"/><output><port id="1"/></output>
</layer>
<layer id="2" name="wide" type="Convert" version="opset1"><data destination_type="f32"/>
 <input><port id="0"/></input><output><port id="1"/></output>
</layer>
<layer id="7" name="x" type="Parameter" version="opset1">
 <data element_type="f32" shape="1..8,2"/><output><port id="0"/></output>
</layer>
<layer id="5" name="sink" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges>
<edge from-layer="1" from-port="1" to-layer="2" to-port="0"/>
<edge from-layer="7" from-port="0" to-layer="4" to-port="0"/>
<edge from-layer="2" from-port="1" to-layer="4" to-port="1"/>
<edge from-layer="4" from-port="2" to-layer="5" to-port="0"/>
</edges></net>"""


OLD_WEIGHTS = b"\0" + np.array([0.5, 2], np.float16).tobytes()
