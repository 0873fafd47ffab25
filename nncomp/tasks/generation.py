"""Generates text, with a causal model or with an encoder and a decoder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncomp.runtime import InputError, Module
from nncomp.tasks.cache import Cache, Caches
from nncomp.tasks.options import Options, options_of
from nncomp.tasks.rules import Rules
from nncomp.tasks.search import Search, search_for, steps
from nncomp.tasks.task import Progress, Task, check_positive
from nncomp.tasks.text import before_stop, held_back

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Generation:
    """What followed a prompt.

    text: without special tokens, and cut before a stop string.
    tokens: all that were chosen, with the one that ended them.
    finish_reason: "stop" if the model or a stop string ended it, and otherwise "length".
    """

    text: str
    tokens: list[int]
    finish_reason: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Piece:
    """One new token, and the text that is certain now. The last has a `finish_reason`."""

    text: str
    token: int
    finish_reason: str | None = None

    def __str__(self) -> str:
        return self.text


class Generator(Task):
    """A language model. A prompt is a string, a list of chat messages or a list of token ids."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._start: list[int] | None = self._settings.get("decoder_start")
        self._caches = Caches(module)

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        batch_size: int = 16,
        progress: Progress | None = None,
        **options: Any,
    ) -> Any:
        """The Generation that follows a prompt, or for a list of prompts a list of them.

        Up to `batch_size` prompts run together. Options that are left out are the model's own.
        """
        check_positive("batch_size", batch_size)
        is_list = _is_list_of_prompts(prompt)
        prompts = [self._tokens(x) for x in (prompt if is_list else [prompt])]
        chosen = self._options(options)
        searches = [self._search(tokens, chosen, at) for at, tokens in enumerate(prompts)]
        waiting = [x for x in zip(prompts, searches) if x[1].width]
        waiting.sort(key=lambda x: len(x[0]))
        if not self._settings["takes_padding"] and len(set(map(len, prompts))) > 1:
            batch_size = 1
        for start in range(0, len(waiting), batch_size):
            for _ in self._steps(*zip(*waiting[start : start + batch_size])):
                pass
            if progress:
                progress(min(start + batch_size, len(waiting)), len(waiting))
        results = list(map(self._result, searches))
        return results if is_list else results[0]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Piece]:
        """One Piece for each new token. Their texts add up to what `generate` gives.

        Beam search knows its tokens only at the end, and gives them all then.
        """
        tokens = self._tokens(prompt)
        return self._pieces(tokens, self._search(tokens, self._options(options)))

    def logits(self, prompt: Prompt, target: str | Sequence[int] | None = None) -> np.ndarray:
        """[length, vocabulary], in which row n scores the token after the prompt's token n.

        For an encoder and a decoder, row n scores token n of `target`.
        """
        tokens, cache = self._tokens(prompt), Cache(self.module)
        if (target is None) != (self._start is None):
            raise InputError("logits takes a target if the model has an encoder, and only then")
        if target is not None and self._start:
            cache.read_sources([np.array(tokens)])
            tokens = (self._start + self._tokens(target))[:-1]
        return cache.all_logits(tokens)

    def _options(self, given: Mapping[str, Any]) -> Options:
        options = options_of(self._settings["generation"], given)
        self._check_ids([*options.forced_bos_token_id, *options.forced_eos_token_id])
        if options.stop_strings:
            self.tokenizer.encode("")  # without one, no stop string could be seen
        return options

    def _search(self, tokens: list[int], options: Options, number: int = 0) -> Search:
        limit = self._settings["limit"]
        if not self._start and len(tokens) == limit:
            raise InputError(f"the prompt fills all {limit:,} of the model's tokens; shorten it")
        return search_for(Rules(options, self._start or tokens, limit), self.tokenizer, number)

    def _tokens(self, prompt: Any) -> list[int]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            tokens = self.tokenizer.encode_chat(prompt)
        elif isinstance(prompt, list | tuple) and all(hasattr(x, "__index__") for x in prompt):
            tokens = list(map(int, prompt))
        else:
            kinds = "a string, a list of chat messages or a list of token ids"
            raise InputError(f"a prompt is {kinds}, got {prompt!r:.60}")
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) > (limit := self._settings["limit"] or len(tokens)):
            raise InputError(
                f"the prompt has {len(tokens):,} tokens, and the model takes {limit:,}; shorten it"
            )
        self._check_ids(tokens)
        return tokens

    def _check_ids(self, tokens: Sequence[int]) -> None:
        size = self._settings["vocabulary"]
        if wrong := [token for token in tokens if not 0 <= token < size]:
            raise InputError(f"there is no token {wrong[0]}; the model has {size:,}")

    def _steps(self, prompts: Sequence[list[int]], searches: Sequence[Search]) -> Iterator[None]:
        options = searches[0].options
        with self._caches.borrowed(prompts[0]) as cache:
            if self._start:
                cache.read_sources([np.array(x) for x in prompts])
                scores = cache.start(self._start)
            else:  # a prefix that was read in other parts may differ in its last bits
                scores = cache.read_prompts(prompts, reuse=options.seed is None)
            yield from steps(cache, searches, scores)
            if len(prompts) == options.num_beams == 1 and not self._start:
                cache.remember(prompts[0] + searches[0].tokens[:-1])

    def _result(self, search: Search) -> Generation:
        text = before_stop(self.tokenizer.decode(search.tokens), search.options.stop_strings)
        reason = "stop" if search.is_stopped(search.tokens) else "length"
        return Generation(text, search.tokens, reason)

    def _pieces(self, prompt: list[int], search: Search) -> Iterator[Piece]:
        stream, stops, waiting = self.tokenizer.stream(), search.options.stop_strings, ""
        given, characters = 0, 0
        for _ in self._steps([prompt], [search]) if search.width else ():
            for token in search.tokens[given:]:
                given += 1
                if given == len(search.tokens) and not search.width:
                    result = self._result(search)
                    yield Piece(result.text[characters:], token, result.finish_reason)
                else:
                    waiting += stream.add(token)
                    certain = len(waiting) - held_back(waiting, stops)
                    yield Piece(waiting[:certain], token)
                    waiting, characters = waiting[certain:], characters + certain


def _is_list_of_prompts(given: Any) -> bool:
    if not isinstance(given, list | tuple):
        return getattr(given, "ndim", 0) == 2
    return not given or isinstance(given[0], str | list | tuple) or getattr(given[0], "ndim", 0) > 0
