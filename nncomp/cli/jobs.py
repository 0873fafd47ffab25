"""The commands that embed, score, classify and transcribe."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from nncomp import files
from nncomp.cli import display, options, texts
from nncomp.runtime.errors import InputError

_sources = click.argument(
    "sources",
    nargs=-1,
    type=Path,
    metavar="[FILE]...",
    help="Files with a text on each line, or images. Default: standard input.",
)
_texts = click.option("--text", multiple=True, help="A text, in place of files; repeatable.")
_truncate = click.option(
    "--truncate/--no-truncate", default=None, help="Cut long texts. Default: as the model says."
)


def load_task(artifact: Path, job: str, threads: int | None) -> Any:
    if str(artifact).startswith("hf:/") or artifact.is_dir():
        raise InputError(f"{job} takes an artifact; make one with `nncomp compile`")
    from nncomp import tasks

    getattr(model := tasks.load(artifact, threads), job)  # or say now what it is for
    return model


def _items(model: Any, paths: Sequence[Path], given: Sequence[str]) -> tuple[list[Any], list[str]]:
    """What the model is given, and what the output calls each."""
    if not model.takes_images:
        lines = [*given, *(texts.read_lines(paths) if paths or not given else ())]
        return lines, lines
    if given:
        raise InputError("this model takes images, not --text")
    paths = paths or [texts.STANDARD_INPUT]
    files.note_input(*paths)
    items = [texts.read_bytes(x) if x == texts.STANDARD_INPUT else x for x in paths]
    return items, list(map(str, paths))


@options.artifact
@_sources
@_texts
@click.option("--output", "-o", type=Path, metavar="OUT.npy", help="Default: print JSON lines.")
@_truncate
@options.threads
def embed(
    artifact: Path,
    sources: Sequence[Path],
    text: Sequence[str],
    output: Path | None,
    truncate: bool | None,
    threads: int | None,
) -> None:
    """Turn each line of text, or each image, into a vector."""
    model = load_task(artifact, "embed", threads)
    items, names = _items(model, sources, text)
    options.check_output(output, artifact)
    with display.counting("items") as progress:
        vectors = model.embed(items, truncate=truncate, progress=progress)
    if output is None:
        for name, vector in zip(names, vectors):
            print(json.dumps({"input": name, "embedding": [float(str(x)) for x in vector]}))
        return
    with files.replacing(output) as file:
        np.save(file, vectors)
    print(f"Wrote {output} with {vectors.dtype}{list(vectors.shape)}")


@options.artifact
@click.argument("query", help="What each passage is scored against.")
@_sources
@_texts
@click.option("--sort", is_flag=True, help="Best first.")
@_truncate
@options.threads
def score(
    artifact: Path,
    query: str,
    sources: Sequence[Path],
    text: Sequence[str],
    sort: bool,
    truncate: bool | None,
    threads: int | None,
) -> None:
    """Score each line of text against a query, as a reranker does."""
    model = load_task(artifact, "score", threads)
    passages, _ = _items(model, sources, text)
    with display.counting("passages") as progress:
        scores = model.score([(query, x) for x in passages], truncate=truncate, progress=progress)
    rows = list(zip(scores.reshape(len(passages), -1).tolist(), passages))
    for logits, passage in sorted(rows, key=lambda row: -row[0][-1]) if sort else rows:
        print(*(f"{x:.4f}" for x in logits), texts.shown(passage), sep="\t")


@options.artifact
@_sources
@_texts
@click.option("--top", default=1, type=click.IntRange(1), help="How many labels to print for each.")
@_truncate
@options.threads
def classify(
    artifact: Path,
    sources: Sequence[Path],
    text: Sequence[str],
    top: int,
    truncate: bool | None,
    threads: int | None,
) -> None:
    """Label each line of text, or each image."""
    model = load_task(artifact, "classify", threads)
    items, names = _items(model, sources, text)
    with display.counting("items") as progress:
        results = model.classify(items, truncate=truncate, progress=progress)
    for name, result in zip(names, results):
        for label, chance in list(result.scores.items())[:top]:
            print(display.printable(label), f"{chance:.4f}", texts.shown(name), sep="\t")


@options.artifact
@click.argument(
    "sources",
    nargs=-1,
    type=Path,
    metavar="[FILE]...",
    help="Audio or video. Default: standard input.",
)
@click.option("--language", help="Default: the model listens for it.")
@click.option("--translate", is_flag=True, help="Into English.")
@click.option(
    "--format",
    "form",
    default="text",
    type=click.Choice(["text", "srt", "vtt", "json"]),
    help="All but text have timestamps.",
)
@options.num_beams
@options.threads
def transcribe(
    artifact: Path,
    sources: Sequence[Path],
    language: str | None,
    translate: bool,
    form: str,
    num_beams: int | None,
    threads: int | None,
) -> None:
    """Print the words in recordings of any length."""
    if form in ("srt", "vtt") and len(sources) > 1:
        raise InputError("subtitles are of one recording; give one file at a time")
    model = load_task(artifact, "transcribe", threads)
    for path in sources or [texts.STANDARD_INPUT]:
        with display.counting("seconds") as progress:
            result = model.transcribe(
                texts.read_bytes(path) if path == texts.STANDARD_INPUT else path,
                language=language,
                task="translate" if translate else "transcribe",
                timestamps=form != "text",
                num_beams=num_beams,
                progress=progress,
            )
        if form == "json":
            print(json.dumps({"file": str(path), **dataclasses.asdict(result)}))
        else:
            print(texts.shown(result.text.strip() if form == "text" else result.subtitles(form)))
