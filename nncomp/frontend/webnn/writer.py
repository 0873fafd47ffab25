"""Writes the `.webnn` text format."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from nncomp import files
from nncomp.frontend.common.files import fingerprint
from nncomp.frontend.webnn.arguments import require, value_of
from nncomp.frontend.webnn.network import MLOperand, Network, Operation, descriptor
from nncomp.frontend.webnn.operators import spec_name
from nncomp.frontend.webnn.reader import NAME
from nncomp.frontend.webnn.weights import OWN_KEY, SHORT_TYPES, packed
from nncomp.ir import ops

_HEADING = 'webnn_graph "graph" v1'


def write_network(network: Network, path: Path, quantized: bool = False) -> None:
    """The text, and its constants in a `.safetensors` file of the same stem."""
    require(path.suffix != ".safetensors", f"{path} is the name that the weights need")
    tensors: dict[str, np.ndarray] = {}
    text = format_network(network, tensors, quantized)
    beside = path.with_suffix(".safetensors")
    if tensors:
        files.check_own(beside, lambda found: _holds_weights_of(path, found))
    with files.replacing_together(*([beside, path] if tensors else [path])) as opened:
        if tensors:
            opened[0].write(safetensors.numpy.save(tensors))
        opened[-1].write(text.encode())


def _holds_weights_of(path: Path, weights: Path) -> bool:
    """Says whether nncomp wrote these weights, and for the text at `path`."""
    try:
        with safetensors.safe_open(weights, "numpy") as stored:
            keys = set(stored.keys())
    except safetensors.SafetensorError:
        return False
    if keys and path.suffix == ".webnn" and all(map(OWN_KEY.fullmatch, keys)):
        return True
    text = path.read_text("utf-8", "replace") if path.is_file() else ""
    named = set(re.findall(r'@weights\("(t_*[0-9]+(?:-\w+)?)"\)', text))
    return bool(keys) and text.startswith(_HEADING) and keys == named


def format_network(
    network: Network, tensors: dict[str, np.ndarray] | None = None, quantized: bool = False
) -> str:
    """Constants go into `tensors` if that is given, and otherwise into the text."""
    names = _names(network)
    blocks: dict[str, list[str]] = {"inputs": [], "consts": []}
    for operand in network._operands:
        name, value = names[operand], value_of(operand._tensor)
        if operand._operation:
            continue
        sizes = (
            str(size) if isinstance(size, int) else f"dyn({_text([*size.values()], {})[1:-1]})"
            for size in descriptor(operand)["shape"]
        )
        line = f"{name}: {SHORT_TYPES[operand.data_type]}[{', '.join(sizes)}]"
        if not isinstance(value, ops.Constant):
            blocks["inputs"].append(line)
        elif tensors is None:
            raw = list(packed(value.data, operand.data_type).tobytes())
            blocks["consts"].append(f"{line} @bytes({raw})")
        else:
            key = f"{name}-{fingerprint(value.data)}"
            tensors[key] = packed(value.data, operand.data_type)
            blocks["consts"].append(f'{line} @weights("{key}")')
    blocks["nodes"] = [_statement(operation, names) for operation in network._operations]
    renamed = ((name, names[x]) for name, x in network._outputs.items() if names[x] != name)
    blocks["nodes"] += (f"{name} = identity({source})" for name, source in renamed)
    blocks["outputs"] = list(network._outputs)
    lines = [f"{_HEADING}{' @quantized' if quantized else ''} {{"]
    for heading, entries in blocks.items():
        lines += [f"  {heading} {{", *(f"    {entry};" for entry in entries), "  }"]
    return "\n".join([*lines, "}\n"])


def _names(network: Network) -> dict[MLOperand, str]:
    taken = [*network._inputs, *network._outputs]
    for name in taken:
        fits = re.fullmatch(NAME, name) and name not in ("true", "false", "null", "NaN")
        require(
            fits, f"the `.webnn` format cannot hold the name {name!r}; use letters, digits and _./"
        )
    prefix = "t"
    while any(re.fullmatch(f"{prefix}[0-9]+", name) for name in taken):
        prefix += "_"
    made = (x for operation in network._operations for x in operation.results)
    operands = dict.fromkeys([*network._operands, *made])
    names = {x: x.name or f"{prefix}{number}" for number, x in enumerate(operands)}
    return names | {x: name for name, x in network._outputs.items() if name not in network._inputs}


def _text(item: Any, names: dict[MLOperand, str]) -> str:
    if isinstance(item, MLOperand):
        return names[item]
    if isinstance(item, tuple | list):
        return f"[{', '.join(_text(entry, names) for entry in item)}]"
    # The format has no word for infinity, but this number rounds to it.
    text = json.dumps(item, ensure_ascii=False)
    return text.replace("Infinity", "1e999") if isinstance(item, float) else text


def _statement(operation: Operation, names: dict[MLOperand, str]) -> str:
    operator = operation.operator
    positional: list[MLOperand] = []
    options: dict[str, Any] = {}
    for name, argument in operation.arguments.items():
        parameter = operator.signature.parameters[name]
        if name in operator.operands and (
            parameter.default is parameter.empty or name == "zero_point"
        ):
            positional += argument if isinstance(argument, tuple) else [argument]
        elif (operator.name, name) == ("pad", "padding"):
            half = len(argument) // 2
            options |= {"beginningPadding": argument[:half], "endingPadding": argument[half:]}
        else:
            options["to" if name == "data_type" else spec_name(name)] = argument
    options |= {"label": operation.label} if operation.label else {}
    listed = [names[x] for x in positional] + [f"{k}={_text(x, names)}" for k, x in options.items()]
    results = _text(
        operation.results if len(operation.results) > 1 else operation.results[0], names
    )
    return f"{results} = {spec_name(operator.name)}({', '.join(listed)})"
