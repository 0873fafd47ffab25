"""The command that generates text."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from nncomp.cli import display, options, texts
from nncomp.cli.jobs import load_task
from nncomp.runtime.errors import InputError

_OWN = "Default: the model's own."


@options.artifact
@click.argument(
    "prompt", required=False, help="Default: standard input, which on a terminal is a conversation."
)
@click.option("--file", "-f", type=Path, metavar="FILE", help="Text that follows PROMPT, if any.")
@click.option("--lines", is_flag=True, help="Each line is a prompt. Print JSON for each.")
@click.option("--system", help="A chat's system message.")
@click.option("--raw", is_flag=True, help="Continue the text, without the chat template.")
@click.option("--max-new-tokens", type=int, help=f"{_OWN[:-1]}, or 512.")
@click.option("--temperature", type=float, help=f"0 is greedy. {_OWN}")
@click.option("--top-k", type=int, help=_OWN)
@click.option("--top-p", type=float, help=_OWN)
@click.option("--min-p", type=float, help=_OWN)
@click.option("--repetition-penalty", type=float, help=_OWN)
@options.num_beams
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this; repeatable.")
@options.threads
def generate(
    artifact: Path,
    prompt: str | None,
    file: Path | None,
    lines: bool,
    system: str | None,
    raw: bool,
    max_new_tokens: int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
    repetition_penalty: float | None,
    num_beams: int | None,
    seed: int | None,
    stop: Sequence[str],
    threads: int | None,
) -> None:
    """Generate text, and print it as it comes."""
    model = load_task(artifact, "generate", threads)
    given: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": num_beams, "seed": seed}
    given |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    given |= {"repetition_penalty": repetition_penalty, "stop_strings": stop or None}
    is_chat = model.tokenizer.has_chat_template and not raw
    if system is not None and not is_chat:
        raise InputError("--system needs a model with a chat template, and no --raw")
    history = [] if system is None else [{"role": "system", "content": system}]

    def prompt_of(text: str) -> Any:
        return [*history, {"role": "user", "content": text}] if is_chat else text

    if lines:
        prompts = [
            f"{prompt} {x}" if prompt else x for x in texts.read_lines([file] if file else ())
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
