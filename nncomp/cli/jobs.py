"""The commands that embed, score, classify and transcribe."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

from nncomp import files
from nncomp.cli import display, options, texts
from nncomp.runtime.errors import InputError

Items = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[FILE]...",
        help="Files with a text on each line, or images. Default: standard input.",
    ),
]
Texts = Annotated[
    list[str] | None, typer.Option("--text", help="A text, in place of files; repeatable.")
]
Truncate = Annotated[
    bool | None,
    typer.Option("--truncate/--no-truncate", help="Cut long texts. Default: as the model says."),
]


def load_task(artifact: Path, job: str, threads: int | None) -> Any:
    if str(artifact).startswith("hf:/") or artifact.is_dir():
        raise InputError(f"{job} takes an artifact; make one with `nncomp compile`")
    from nncomp import tasks

    getattr(model := tasks.load(artifact, threads), job)  # or say now what it is for
    return model


def _items(
    model: Any, paths: list[Path] | None, given: list[str] | None
) -> tuple[list[Any], list[str]]:
    """What the model is given, and what the output calls each."""
    if not model.takes_images:
        lines = [*(given or ()), *(texts.read_lines(paths) if paths or not given else ())]
        return lines, lines
    if given:
        raise InputError("this model takes images, not --text")
    paths = paths or [texts.STANDARD_INPUT]
    files.note_input(*paths)
    items = [texts.read_bytes(x) if x == texts.STANDARD_INPUT else x for x in paths]
    return items, list(map(str, paths))


def embed(
    artifact: options.ArtifactPath,
    sources: Items = None,
    text: Texts = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.npy", help="Default: print JSON lines."),
    ] = None,
    truncate: Truncate = None,
    threads: options.Threads = None,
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


def score(
    artifact: options.ArtifactPath,
    query: Annotated[str, typer.Argument(help="What each passage is scored against.")],
    sources: Items = None,
    text: Texts = None,
    sort: Annotated[bool, typer.Option("--sort", help="Best first.")] = False,
    truncate: Truncate = None,
    threads: options.Threads = None,
) -> None:
    """Score each line of text against a query, as a reranker does."""
    model = load_task(artifact, "score", threads)
    passages, _ = _items(model, sources, text)
    with display.counting("passages") as progress:
        scores = model.score([(query, x) for x in passages], truncate=truncate, progress=progress)
    rows = list(zip(scores.reshape(len(passages), -1).tolist(), passages))
    for logits, passage in sorted(rows, key=lambda row: -row[0][-1]) if sort else rows:
        print(*(f"{x:.4f}" for x in logits), texts.shown(passage), sep="\t")


def classify(
    artifact: options.ArtifactPath,
    sources: Items = None,
    text: Texts = None,
    top: Annotated[int, typer.Option(min=1, help="How many labels to print for each.")] = 1,
    truncate: Truncate = None,
    threads: options.Threads = None,
) -> None:
    """Label each line of text, or each image."""
    model = load_task(artifact, "classify", threads)
    items, names = _items(model, sources, text)
    with display.counting("items") as progress:
        results = model.classify(items, truncate=truncate, progress=progress)
    for name, result in zip(names, results):
        for label, chance in list(result.scores.items())[:top]:
            print(display.printable(label), f"{chance:.4f}", texts.shown(name), sep="\t")


def transcribe(
    artifact: options.ArtifactPath,
    sources: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Audio or video. Default: standard input."),
    ] = None,
    language: Annotated[str | None, typer.Option(help="Default: the model listens for it.")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Into English.")] = False,
    form: Annotated[
        Literal["text", "srt", "vtt", "json"],
        typer.Option("--format", help="All but text have timestamps."),
    ] = "text",
    num_beams: options.Beams = None,
    threads: options.Threads = None,
) -> None:
    """Print the words in recordings of any length."""
    if form in ("srt", "vtt") and len(sources or ()) > 1:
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
