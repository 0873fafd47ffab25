"""Runs a task on a column of texts, or of the bytes of images or recordings."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from nncomp.runtime import InputError
from nncomp.runtime.errors import unknown_name

TASK_FILE = "task.json"  # `nncomp.tasks` names it too, but needs packages that a worker may lack
RESULTS = {
    "embed": {"embedding": pa.large_list(pa.float32())},
    "classify": {"label": pa.string(), "score": pa.float64()},
    "generate": {"generated_text": pa.string()},
    "transcribe": {"transcript": pa.string()},
}
_USUAL_NAMES = ("text", "prompt", "image", "audio")


def chosen_columns(known: Sequence[str], given: Sequence[str]) -> list[str]:
    """If none is given: the only one, or one with a usual name."""
    for name in given:
        if name not in known:
            raise unknown_name("column", name, known)
    if len(given) > 2:
        raise InputError("a task reads one column, or two for pairs of texts")
    usual = known if len(known) == 1 else [name for name in known if name in _USUAL_NAMES]
    if not given and len(usual) != 1:
        raise InputError(f"name the column to read, out of {', '.join(map(repr, known))}")
    return list(given or usual)


def _item(name: str, cell: Any) -> Any:
    """Hugging Face's data sets keep a file as a struct."""
    cell = cell.get("bytes") if isinstance(cell, Mapping) else cell
    if cell is None:
        raise InputError(f"column {name!r} has missing values")
    return cell


def run_task(
    model: Any, columns: Mapping[str, Sequence[Any]], options: Mapping[str, Any]
) -> dict[str, Any]:
    cells = [[_item(name, cell) for cell in column] for name, column in columns.items()]
    items = cells[0] if len(cells) == 1 else list(zip(*cells))
    if len(cells) > 1 and model.task != "classify":
        raise InputError("only a classifier or a reranker reads two columns")
    # A path in a row would make a worker read whatever file the data names.
    takes_files = model.task == "transcribe" or getattr(model, "takes_images", False)
    if takes_files and not all(isinstance(item, bytes) for item in items):
        raise InputError(f"column {next(iter(columns))!r} must hold the bytes of files")
    if model.task == "embed":
        return {"embedding": model.embed(items, **options)}
    if model.task == "classify":
        results = model.classify(items, **options)
        return {"label": [x.label for x in results], "score": [x.score for x in results]}
    if model.task == "transcribe":
        return {"transcript": [model.transcribe(x, **options).text.strip() for x in items]}
    if model.tokenizer.has_chat_template:
        items = [[{"role": "user", "content": x}] if isinstance(x, str) else x for x in items]
    return {"generated_text": [x.text for x in model.generate(items, **options)]}
