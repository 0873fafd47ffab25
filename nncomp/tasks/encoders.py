"""Embeds and classifies texts and images, and scores pairs of texts."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncomp.runtime import InputError
from nncomp.tasks.task import Progress, Task

_TEXTS_AT_ONCE = 4096  # that are tokenised and sorted together
_BATCH_TOKENS = 1024  # with padding. More would only push activations out of the cache.
_GPU_BATCH_TOKENS, _BATCH_IMAGES = 16384, 8


class _Encoder(Task):
    """A model that gives a vector for each text or image."""

    @property
    def takes_images(self) -> bool:
        """Rather than texts."""
        return "image" in self._settings

    def _is_one(self, items: Any) -> bool:
        if not self.takes_images:
            return isinstance(items, str)
        is_array = isinstance(items, np.ndarray) and items.ndim < 4
        is_file = isinstance(items, str | bytes | os.PathLike) or hasattr(items, "read")
        return is_array or is_file or not isinstance(items, Iterable)

    def _vectors(self, items: Any, truncate: bool | None, progress: Progress | None) -> np.ndarray:
        if not isinstance(items, Iterable):
            raise InputError(f"expected a text or a list of them, got {items!r:.60}")
        items, done = list(items), 0
        vectors = np.empty((len(items), int(self.module.outputs[0].shape[1])), np.float32)
        batches = self._images(items) if self.takes_images else self._texts(items, truncate)
        for rows, inputs in batches:
            vectors[rows] = self.module(**inputs).numpy()[: len(rows)]
            if progress:
                progress(done := done + len(rows), len(items))
        return vectors

    def _images(self, images: Sequence[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
        from nncomp.tasks.images import pixels_of  # Pillow is slow to import

        for start in range(0, len(images), _BATCH_IMAGES):
            rows = range(start, min(start + _BATCH_IMAGES, len(images)))
            pixels = [pixels_of(images[row], self._settings["image"]) for row in rows]
            yield rows, {"pixels": np.stack(pixels)}

    def _texts(self, texts: Sequence[Any], cut: bool | None) -> Iterator[tuple[Any, Any]]:
        """Batches of like lengths."""
        budget = _BATCH_TOKENS if self.module.kind == "cpu" else _GPU_BATCH_TOKENS
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            encodings = self._encoded(texts[start : start + _TEXTS_AT_ONCE], start, cut)
            order = sorted(range(len(encodings)), key=lambda at: len(encodings[at]))
            while order:
                length = len(encodings[order[-1]])
                least = 0 if self._settings["text"]["takes_padding"] else length
                fitting = order[: -max(budget // length, 1) - 1 : -1]
                rows = [at for at in fitting if len(encodings[at]) >= least]
                del order[-len(rows) :]
                yield [start + at for at in rows], self._padded([encodings[at] for at in rows])

    def _encoded(self, texts: Sequence[Any], first: int, cut: bool | None) -> Any:
        settings, given = self._settings["text"], list[Any]()
        for number, text in enumerate(texts, first):
            parts = tuple(text) if isinstance(text, list | tuple) and len(text) == 2 else (text,)
            if not all(isinstance(part, str) for part in parts):
                raise InputError(f"item {number} is neither a text nor a pair: {text!r:.60}")
            given.append(parts if parts[1:] else settings.get("prefix", "") + text)
        encodings = self.tokenizer.encode_all(given, settings["cuts"] if cut is None else cut)
        for number, encoding in enumerate(encodings, first):
            if not 0 < len(encoding) <= settings["limit"]:
                raise InputError(
                    f"text {number} has {len(encoding):,} tokens, and the model takes from 1 to "
                    f"{settings['limit']:,}; split a long one, or ask for `truncate`"
                )
        return encodings

    def _padded(self, encodings: Sequence[Any]) -> dict[str, np.ndarray]:
        """The first is the longest."""
        settings = self._settings["text"]
        encodings = [*encodings, *encodings[:1] * (settings["fewest"] - len(encodings))]
        length = max(len(encodings[0]), settings["shortest"])
        ids, mask, types = np.zeros((3, len(encodings), length), np.int64)
        ids += settings["padding"]
        for row, encoding in enumerate(encodings):
            real = row, slice(len(encoding))
            ids[real], mask[real], types[real] = encoding.ids, 1, encoding.type_ids
        known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        return {x.name: known[x.name] for x in self.module.inputs}


class Embedder(_Encoder):
    """A model that turns texts or images into vectors."""

    def embed(
        self, items: Any, *, truncate: bool | None = None, progress: Progress | None = None
    ) -> np.ndarray:
        """[items, width], in the order given. A lone text or image gives [width].

        truncate: whether to cut a text that is too long. By default, the model's files say.
        """
        if self._is_one(items):
            return self._vectors([items], truncate, progress)[0]
        return self._vectors(items, truncate, progress)


@dataclass(frozen=True)
class Classification:
    """The likeliest label and its probability. `scores` has every label's, best first."""

    label: str
    score: float
    scores: dict[str, float]

    def __repr__(self) -> str:
        return f"Classification(label={self.label!r}, score={self.score:.4g})"


class Classifier(_Encoder):
    """A model that labels texts, pairs of texts or images."""

    @property
    def labels(self) -> list[str]:
        """In the order of the model's logits."""
        return list(self._settings["labels"])

    def classify(
        self, items: Any, *, truncate: bool | None = None, progress: Progress | None = None
    ) -> Any:
        """A Classification for each item, or for a lone text or image one alone.

        An image is a path, an open file, bytes, a Pillow image or an array of uint8.
        """
        is_one, labels = self._is_one(items), self._settings["labels"]
        scores = self._vectors([items] if is_one else items, truncate, progress).astype(np.float64)
        if self._settings["activation"] == "softmax":
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        elif self._settings["activation"] == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        results = []
        for row, order in zip(scores.tolist(), np.argsort(-scores, kind="stable").tolist()):
            ranked: dict[str, float] = {}
            for at in order:  # ImageNet has two classes called "crane"
                ranked.setdefault(labels[at], row[at])
            results.append(Classification(labels[order[0]], row[order[0]], ranked))
        return results[0] if is_one else results

    def score(
        self, pairs: Any, *, truncate: bool | None = None, progress: Progress | None = None
    ) -> np.ndarray:
        """The logits of each (query, passage): [pairs], or with several labels [pairs, labels]."""
        pairs = list(pairs) if isinstance(pairs, Iterable) else [pairs]
        if wrong := [x for x in pairs if not isinstance(x, list | tuple) or len(x) != 2]:
            raise InputError(f"score takes a list of (query, passage), got {wrong[0]!r:.60} in it")
        logits = self._vectors(pairs, truncate, progress)
        return logits[:, 0] if logits.shape[1] == 1 else logits
