"""A manifest as C data. Text from a model is escaped, byte by byte."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.codegen.container import Weights
from nncomp.ir.program import joined
from nncomp.ir.types import bits
from nncomp.runtime.archive import functions_of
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


def _function_tables(manifest: Mapping[str, Any]) -> list[str]:
    """Each array ends in an empty row, since C has no empty arrays."""
    functions, lines, rows = [x[:2] for x in functions_of(manifest, {})], [], []
    for number, (name, own) in enumerate(functions):
        listed = _braces([*map(_tensor, own["inputs"] + own["outputs"]), "{0}"])
        lines.append(f"static const nncomp_tensor_info tensors{number}[] = {listed};")
        counts = len(own["inputs"]), len(own["outputs"])
        info = [_string(name), *counts, f"tensors{number}", f"tensors{number} + {counts[0]}"]
        rows.append(_braces([_braces(info), *(int(bool(own.get(x))) for x in ("random", "uses"))]))
    states = [
        _braces([_tensor(x), _braces(x["start"]), x["outer_axis"]])
        for x in manifest.get("states", ())
    ]
    most = max(len(own["inputs"] + own["outputs"]) for _, own in functions)
    has_main = len(functions) == 1 or functions[0][0] == "main"
    return [
        f"enum {{ FUNCTIONS = {len(functions)}, TENSORS = {max(most, 1)} }};",
        f"enum {{ STATES = {len(states)}, HAS_MAIN = {int(has_main)} }};",
        *lines,
        f"static const struct function functions[] = {_braces(rows)};",
        f"static const struct state_info states[] = {_braces([*states, '{{0}}'])};",
    ]


def _entries(table: str, rows: Iterable[tuple[str, str, int]]) -> str:
    listed = (_braces([_string(name), data, size]) for name, data, size in rows)
    return f"static const struct entry {table}[] = {_braces([*listed, '{0}'])};"


def format_tables(
    manifest: Mapping[str, Any],
    variants: Sequence[Mapping[str, Any]],
    starts: Mapping[str, int],
    code: Mapping[str, bytes],
    weights: Weights,
) -> str:
    texts, attached = (manifest.get(key, {}).items() for key in ("metadata", "attachments"))
    files = ((name, f"nncomp_embedded + {starts[x]}", len(code[x])) for name, x in attached)
    lines = [
        *_function_tables(manifest),
        _entries("metadata", ((key, _string(text), 0) for key, text in texts)),
        _entries("attachments", files),
    ]
    rows = []
    for number, variant in enumerate(variants):
        entries = [own["object_entry"] for *_, own in functions_of(manifest, dict(variant))]
        if wrong := [entry for entry in entries if not re.fullmatch(r"\w+", entry, re.A)]:
            raise ArtifactError(f"{wrong[0]!r} is not the name of an entry point")
        initial = (int(variant["initial"].get(x["name"], -1)) for x in manifest.get("states", ()))
        needs = required_bits(variant["architecture"], variant["features"])
        listed = (_braces([_string(feature), *word, f"{mask}u"]) for feature, word, mask in needs)
        checks = _braces(map(_message, variant["checks"]))
        lines += (
            f"entry_point {', '.join(entries)};",
            f"static entry_point *const entries{number}[] = {_braces(entries)};",
            f"static const int64_t initial{number}[] = {_braces(initial)};",
            f"static const struct need needs{number}[] = {_braces([*listed, '{0}'])};",
            f"static const char *const checks{number}[] = {checks};",
        )
        size, sums = _checksum(weights[variant["weights"]])
        place = (
            f"nncomp_embedded + {starts[variant['weights']]}",
            size,
            _braces(f"{x}u" for x in sums),
        )
        tables = (f"{name}{number}" for name in ("needs", "checks", "initial"))
        rows.append(_braces([_string(variant["target"]), f"entries{number}", *place, *tables]))
    return "\n".join([*lines, f"static const struct variant variants[] = {_braces(rows)};\n"])


def describe_tensors(manifest: Mapping[str, Any]) -> str:
    """Lines for a comment, which no name can end or continue."""

    def quoted(item: object) -> str:
        return re.sub(r"(?<=[*/?])(?=[*/?])", " ", json.dumps(item))

    def lines(kind: str, tensors: Iterable[Mapping[str, Any]]) -> list[str]:
        return [
            f" *   {kind} {number}: {quoted(x['name'])}, {x['dtype']}{quoted(x['shape'])}"
            for number, x in enumerate(tensors)
        ]

    found = []
    for name, own, _ in functions_of(manifest, {}):
        found += [f" * function {quoted(name)}"] if "functions" in manifest else []
        found += lines("input", own["inputs"]) + lines("output", own["outputs"])
    states = lines("state", manifest.get("states", ()))
    return "\n".join([*found, " * kept by a session", *states] if states else found)
