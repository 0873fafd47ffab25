"""Finds a model's task, and gathers what the artifact needs for it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.models.auto import modeling_auto as auto

from nncomp.huggingface import encoders, generators, speech
from nncomp.huggingface.exporting import Exported, Wishes
from nncomp.huggingface.source import Source
from nncomp.runtime.errors import ModelError, unknown_name
from nncomp.tasks.task import SETTINGS, VERSION

# By task: transformers' table of the classes that do it, and what exports one.
_KINDS: dict[str, list[tuple[Any, Callable[[Source, Wishes], Exported]]]] = {
    "transcribe": [
        (auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, speech.whisper),
        (auto.MODEL_FOR_CTC_MAPPING_NAMES, speech.ctc),
    ],
    "generate": [
        (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, generators.encoder_decoder),
        (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, generators.causal),
    ],
    "classify": [
        (auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES, encoders.text_classifier),
        (auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, encoders.image_classifier),
    ],
    "embed": [
        (auto.MODEL_MAPPING_NAMES, encoders.embedder),
        (auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, encoders.embedder),
    ],
}


def package_of(place: str | Path, task: str | None, wishes: Wishes) -> Exported:
    task = "classify" if task == "score" else task
    if task is not None and task not in _KINDS:
        raise unknown_name("task", task, [*_KINDS, "score"])
    source = Source(place)
    kind, task = source.config.model_type, task or _guessed_task(source)
    if not (export := next((x for table, x in _KINDS[task] if kind in table), None)):
        others = [name for name, kinds in _KINDS.items() if any(kind in x for x, _ in kinds)]
        raise ModelError(
            f"a {kind!r} model cannot {task}; its tasks: {', '.join(others) or 'none'}"
        )
    exported = export(source, wishes)
    settings = {"version": VERSION, "task": task, "model": source.name, **exported.settings}
    exported.files[SETTINGS] = json.dumps(settings).encode()
    return exported


def _guessed_task(source: Source) -> str:
    config = source.config
    architecture = (config.architectures or ["a model that names no architecture"])[0]
    for task, kinds in _KINDS.items():
        for table, _ in kinds:
            classes = table.get(config.model_type, ())
            if architecture in ([classes] if isinstance(classes, str) else classes):
                is_embedder = task == "generate" and encoders.has_pooling(source)
                return "embed" if is_embedder else task
    if encoders.has_pooling(source):
        return "embed"
    if config.model_type == "timm_wrapper":
        return "classify"
    raise ModelError(
        f"{source.name} is {architecture}, and nncomp has no task for that. Name one with `task` "
        f"({', '.join(_KINDS)}), or load the model and compile it as a PyTorch module"
    )
