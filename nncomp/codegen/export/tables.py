"""A manifest as C data. Text from a model is escaped, byte by byte."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.codegen.container import Weights
from nncomp.ir.program import joined
from nncomp.ir.types import bits
from nncomp.runtime.errors import ArtifactError
from nncomp.runtime.features import required_bits

_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_CHUNK_WORDS = 1 << 16


def _string(text: str) -> str:
    data = text.encode(errors="replace")
    return '"{}"'.format(
        "".join(c if re.match(r"[\w ,.:'()-]", c := chr(x), re.A) else f"\\{x:03o}" for x in data)
    )


def _braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items)) or 0}}}"


def _tensor(entry: Mapping[str, Any]) -> str:
    dtype, shape = entry["dtype"], entry["shape"]
    sizes = _braces(size if isinstance(size, int) else -1 for size in shape)
    axes = _braces(0 if isinstance(size, int) else _string(size) for size in shape)
    kind = _DLPACK_CODES[dtype.rstrip("0123456789")], bits(dtype)
    return _braces([_string(entry["name"]), _string(dtype), *kind, len(shape), sizes, axes])


def _message(parts: Sequence[str | int]) -> str:
    """The bytes 1 to 4 stand for the error record's values."""
    texts = (chr(1 + x) if isinstance(x, int) else re.sub("[\0-\4]", "?", x) for x in parts)
    return _string("".join(texts))


def _checksum(tensors: Sequence[np.ndarray]) -> tuple[int, tuple[int, int]]:
    """The bytes of the weights, and Fletcher's two sums of their 32-bit words, modulo 2^64. In C
    those keep up with memory, as a CRC without special instructions does not."""
    size = total = running = 0
    for tensor in tensors:
        words = joined([tensor]).view(np.uint32)
        for start in range(0, len(words), _CHUNK_WORDS):
            sums = np.cumsum(words[start : start + _CHUNK_WORDS], dtype=np.uint64)
            running += len(sums) * total + int(sums.sum())
            total += int(sums[-1])
        size += words.nbytes
    return size, (total % 2**64, running % 2**64)


def format_tables(
    manifest: Mapping[str, Any],
    variants: Sequence[Mapping[str, Any]],
    starts: Mapping[str, int],
    weights: Weights,
) -> str:
    tensors = [*manifest["inputs"], *manifest["outputs"]]
    lines = [
        f"enum {{ INPUTS = {len(manifest['inputs'])}, TENSORS = {len(tensors)} }};",
        f"enum {{ IS_RANDOM = {int(manifest.get('random', False))} }};",
        f"static const nncomp_tensor_info tensors[] = {_braces(map(_tensor, tensors))};",
    ]
    rows = []
    for number, variant in enumerate(variants):
        if not re.fullmatch(r"\w+", entry := variant["object_entry"], re.A):
            raise ArtifactError(f"{entry!r} is not the name of an entry point")
        needs = required_bits(variant["architecture"], variant["features"])
        listed = (_braces([_string(feature), *word, f"{mask}u"]) for feature, word, mask in needs)
        checks = _braces(map(_message, variant["checks"]))
        lines += (
            f"entry_point {entry};",
            f"static const struct need needs{number}[] = {_braces([*listed, '{0}'])};",
            f"static const char *const checks{number}[] = {checks};",
        )
        size, sums = _checksum(weights[variant["weights"]])
        place = (
            f"nncomp_embedded + {starts[variant['weights']]}",
            size,
            _braces(f"{x}u" for x in sums),
        )
        rows.append(
            _braces(
                [_string(variant["target"]), entry, *place, f"needs{number}", f"checks{number}"]
            )
        )
    return "\n".join([*lines, f"static const struct variant variants[] = {_braces(rows)};\n"])


def describe_tensors(manifest: Mapping[str, Any]) -> str:
    """Lines for a comment, which no name can end or continue."""

    def quoted(item: object) -> str:
        return re.sub(r"(?<=[*/?])(?=[*/?])", " ", json.dumps(item))

    return "\n".join(
        f" *   {kind} {number}: {quoted(x['name'])}, {x['dtype']}{quoted(x['shape'])}"
        for kind in ("input", "output")
        for number, x in enumerate(manifest[f"{kind}s"])
    )
