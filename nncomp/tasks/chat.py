"""Renders a chat template. It comes with a model, so it runs in a sandbox."""

import functools
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nncomp.runtime import InputError


class _GenerationTag(Extension):
    """Templates mark the assistant's words with it, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(8)
def _compiled(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    return environment.from_string(template)


def render(
    template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]
) -> str:
    for message in messages:
        has_words = isinstance(message, Mapping) and {"content", "tool_calls"} & set(message)
        if not has_words or "role" not in message:
            raise InputError(f'a chat message has a "role" and a "content", got {message!r:.80}')
    given = {"messages": messages, "tools": None, "documents": None, **special_tokens}
    try:
        return _compiled(template).render(given, add_generation_prompt=True)
    except (jinja2.TemplateError, TypeError, OverflowError) as error:
        raise InputError(f"the model's chat template refuses these messages: {error}") from None
