"""The command that generates text."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from nncomp.cli import display, options, texts
from nncomp.cli.jobs import load_task
from nncomp.runtime.errors import InputError

_OWN = "Default: the model's own."


def generate(
    artifact: options.ArtifactPath,
    prompt: Annotated[
        str | None,
        typer.Argument(help="Default: standard input, which on a terminal is a conversation."),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", metavar="FILE", help="Text that follows PROMPT, if any."),
    ] = None,
    lines: Annotated[
        bool, typer.Option("--lines", help="Each line is a prompt. Print JSON for each.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="A chat's system message.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, without the chat template.")
    ] = False,
    max_new_tokens: Annotated[int | None, typer.Option(help=f"{_OWN[:-1]}, or 512.")] = None,
    temperature: Annotated[float | None, typer.Option(help=f"0 is greedy. {_OWN}")] = None,
    top_k: Annotated[int | None, typer.Option(help=_OWN)] = None,
    top_p: Annotated[float | None, typer.Option(help=_OWN)] = None,
    min_p: Annotated[float | None, typer.Option(help=_OWN)] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help=_OWN)] = None,
    num_beams: options.Beams = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this; repeatable.")
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Generate text, and print it as it comes."""
    model = load_task(artifact, "generate", threads)
    given: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": num_beams, "seed": seed}
    given |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    given |= {"repetition_penalty": repetition_penalty, "stop_strings": stop}
    is_chat = model.tokenizer.has_chat_template and not raw
    if system is not None and not is_chat:
        raise InputError("--system needs a model with a chat template, and no --raw")
    history = [] if system is None else [{"role": "system", "content": system}]

    def prompt_of(text: str) -> Any:
        return [*history, {"role": "user", "content": text}] if is_chat else text

    if lines:
        prompts = [
            f"{prompt} {x}" if prompt else x for x in texts.read_lines([file] if file else None)
        ]
        with display.counting("prompts") as progress:
            results = model.generate(list(map(prompt_of, prompts)), progress=progress, **given)
        for text, result in zip(prompts, results):
            print(json.dumps({"prompt": text, "text": result.text, "end": result.finish_reason}))
    elif prompt is None and file is None and sys.stdin.isatty():
        while (typed := _typed()) is not None:
            if typed.strip():
                answer = _streamed(model, messages := prompt_of(typed), given)
                history = [*messages, {"role": "assistant", "content": answer}] if is_chat else []
    else:
        parts = [] if prompt in (None, "-") else [str(prompt)]
        if file or not parts:
            parts.append(texts.read_text(file or texts.STANDARD_INPUT))
        _streamed(model, prompt_of("\n\n".join(parts)), given)


def _typed() -> str | None:
    try:
        return input("> ")
    except EOFError:
        print()
        return None


def _streamed(model: Any, prompt: Any, given: Mapping[str, Any]) -> str:
    pieces = []
    for piece in model.stream(prompt, **given):
        print(texts.shown(piece.text), end="", flush=True)
        pieces.append(piece)
    print(flush=True)
    if pieces and pieces[-1].finish_reason == "length" and given["max_new_tokens"] is None:
        print(f"(Cut off after {len(pieces):,} tokens; see --max-new-tokens.)", file=sys.stderr)
    return "".join(piece.text for piece in pieces)
