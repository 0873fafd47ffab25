"""Text to tokens and back."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from nncomp.runtime import InputError


class Tokenizer:
    """A model's tokenizer and chat template. A model that came without one takes token ids."""

    def __init__(self, stored: bytes | None, settings: Mapping[str, Any]) -> None:
        self._stored, self._settings = stored, settings
        self.has_chat_template = bool(settings.get("chat_template"))

    def _parsed(self) -> tokenizers.Tokenizer:
        if self._stored is None:
            raise InputError("the model came without a tokenizer, so it takes only token ids")
        return tokenizers.Tokenizer.from_buffer(self._stored)

    _whole = functools.cached_property(_parsed)

    @functools.cached_property
    def _cutting(self) -> tokenizers.Tokenizer:
        (cutting := self._parsed()).enable_truncation(
            self._settings["limit"], direction=self._settings["truncation_side"]
        )
        return cutting

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the model expects around it."""
        return self.encode_all([text])[0].ids

    def encode_all(self, texts: Sequence[Any], cut: bool = False, special: bool = True) -> Any:
        """Each is a text or a pair of texts."""
        tokenizer = self._cutting if cut else self._whole
        try:
            return tokenizer.encode_batch_fast(texts, add_special_tokens=special)
        except (TypeError, UnicodeError) as error:
            raise InputError(f"a text is not valid Unicode ({error})") from None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The conversation, up to where the assistant is to speak."""
        from nncomp.tasks.chat import render  # jinja2 is slow to import

        if not self.has_chat_template:
            raise InputError("the model has no chat template; give the prompt as a string")
        text = render(self._settings["chat_template"], messages, self._settings["special_tokens"])
        return self.encode_all([text], special=False)[0].ids

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens. Empty if the model has no tokenizer."""
        return "" if self._stored is None else self._whole.decode(tokens)

    def stream(self) -> "TextStream":
        return TextStream(None if self._stored is None else self._whole)


class TextStream:
    """Decodes a token at a time. A character may take several tokens, and comes with the last."""

    def __init__(self, tokenizer: tokenizers.Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)

    def add(self, token: int) -> str:
        return "" if self._tokenizer is None else self._stream.step(self._tokenizer, token) or ""


def before_stop(text: str, stops: Sequence[str]) -> str:
    """Up to the first of the stop strings."""
    return text[: min((at for x in stops if (at := text.find(x)) >= 0), default=len(text))]


def held_back(text: str, stops: Sequence[str]) -> int:
    """How many of the last characters may be the start of a stop string."""
    return max((n for x in stops for n in range(len(x)) if text.endswith(x[:n])), default=0)
