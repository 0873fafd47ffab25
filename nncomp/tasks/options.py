"""The options of generation, under transformers' names."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from nncomp.runtime.errors import InputError, unknown_name

_NEW_TOKENS = 512  # if neither the caller nor the model says
_ASK_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def _option(default: Any, wanted: str, fits: Callable[[Any], bool]) -> Any:
    return dataclasses.field(default=default, metadata={"wanted": wanted, "fits": fits})


def _count(default: int | None, least: int = 0) -> Any:
    wanted = f"a whole number from {least}"
    return _option(default, wanted, lambda x: isinstance(x, Integral) and int(x) >= least)


def _number(default: float, wanted: str = "", fits: Callable[[Any], bool] = lambda _: True) -> Any:
    return _option(
        default, f"a number{wanted}", lambda x: isinstance(x, Real) and math.isfinite(x) and fits(x)
    )


def _flag() -> Any:
    return _option(False, "True or False", lambda x: x in (True, False))


def _are_tokens(x: Any) -> bool:
    return isinstance(x, list | tuple) and all(isinstance(token, Integral) for token in x)


def _tokens() -> Any:
    return _option((), "a token id or a list of them", _are_tokens)


@dataclasses.dataclass(frozen=True)
class Options:
    """What `generate` and `stream` take. docs/tasks.md explains each."""

    max_new_tokens: int | None = _count(None)
    max_length: int | None = _count(None, 1)
    min_new_tokens: int | None = _count(None)
    min_length: int = _count(0)
    stop_strings: Sequence[str] = _option(
        (),
        "a text or a list of texts",
        lambda x: isinstance(x, list | tuple) and all(isinstance(y, str) and y for y in x),
    )
    eos_token_id: Sequence[int] = _tokens()
    ignore_eos: bool = _flag()

    do_sample: bool = _flag()
    temperature: float = _number(1.0, " from 0", lambda x: x >= 0)
    top_k: int = _count(50)
    top_p: float = _number(1.0, " from 0 to 1", lambda x: 0 <= x <= 1)
    min_p: float = _number(0.0, " from 0 to 1", lambda x: 0 <= x <= 1)
    seed: int | None = _count(None)

    num_beams: int = _count(1, 1)
    length_penalty: float = _number(1.0)
    early_stopping: bool | str = _option(
        False, 'True, False or "never"', lambda x: x in (True, False, "never")
    )
    renormalize_logits: bool = _flag()

    repetition_penalty: float = _number(1.0, " above 0", lambda x: x > 0)
    presence_penalty: float = _number(0.0)
    frequency_penalty: float = _number(0.0)
    no_repeat_ngram_size: int = _count(0)
    bad_words_ids: Sequence[Sequence[int]] = _option(
        (),
        "a list of lists of token ids",
        lambda x: isinstance(x, list | tuple) and all(_are_tokens(y) and y for y in x),
    )
    suppress_tokens: Sequence[int] = _tokens()
    begin_suppress_tokens: Sequence[int] = _tokens()
    forced_bos_token_id: Sequence[int] = _tokens()
    forced_eos_token_id: Sequence[int] = _tokens()

    @property
    def end_tokens(self) -> Sequence[int]:
        return () if self.ignore_eos else self.eos_token_id

    def longest(self, prompt: int, limit: int | None) -> int:
        """The length at which a sequence ends, with its prompt."""
        wanted = self.max_length or prompt + _NEW_TOKENS
        wanted = wanted if self.max_new_tokens is None else prompt + self.max_new_tokens
        return min(wanted, limit or wanted)

    def shortest(self, prompt: int) -> int:
        return self.min_length if self.min_new_tokens is None else prompt + self.min_new_tokens


FIELDS = {x.name: x for x in dataclasses.fields(Options)}


def options_of(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """The caller's options over the model's. None leaves an option to the model."""
    for name in given:
        if name not in FIELDS:
            raise unknown_name("option", name, FIELDS)
    own = {name: x for name, x in given.items() if x is not None}
    chosen = {name: _checked(name, x) for name, x in {**defaults, **own}.items()}
    if "max_length" in own and "max_new_tokens" not in own:
        chosen["max_new_tokens"] = None
    options = Options(**chosen)
    asked = own.get("do_sample", any(name in own for name in _ASK_FOR_SAMPLING) or None)
    if asked and options.temperature and options.num_beams > 1:
        if "num_beams" in own:
            raise InputError("beam search does not sample; give num_beams=1 or temperature=0")
        options = dataclasses.replace(options, num_beams=1)
    samples = options.do_sample if asked is None else asked
    samples = samples and options.temperature > 0 and options.num_beams == 1
    return dataclasses.replace(options, do_sample=samples)


def _checked(name: str, value: Any) -> Any:
    field = FIELDS[name]
    listed = [value] if field.default == () and isinstance(value, str | Integral) else value
    if not field.metadata["fits"](listed):
        raise InputError(f"{name} is {field.metadata['wanted']}, got {value!r:.60}")
    return listed
