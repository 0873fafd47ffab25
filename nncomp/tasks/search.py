"""Chooses tokens: greedily, by sampling or by beam search, for several prompts at once."""

from collections.abc import Iterator, Sequence

import numpy as np

from nncomp.runtime import InputError
from nncomp.tasks.cache import Cache, Scores
from nncomp.tasks.rules import Rules
from nncomp.tasks.text import Tokenizer, before_stop


class Search:
    """The continuation of one prompt. It has `width` rows of the cache, and none once it ends."""

    def __init__(self, rules: Rules, tokenizer: Tokenizer) -> None:
        self.rules, self.options, self.tokenizer = rules, rules.options, tokenizer
        self.width, self.tokens = int(rules.longest > len(rules.prompt)), list[int]()

    def advance(self, rows: Sequence[Scores]) -> list[tuple[int, int]]:
        """For each row that goes on, the row that it follows and its next token."""
        raise NotImplementedError

    def is_stopped(self, new: list[int]) -> bool:
        """Whether these new tokens have come to an end of their own."""
        if new and new[-1] in self.options.end_tokens:
            return True
        stops = self.options.stop_strings
        # A token has a byte or more, so a stop string that has just appeared lies in the last few.
        recent = self.tokenizer.decode(new[-4 * max(map(len, stops)) - 1 :]) if stops else ""
        return before_stop(recent, stops) != recent


class OnePath(Search):
    """Takes the best token, or draws one."""

    def __init__(self, rules: Rules, tokenizer: Tokenizer, number: int) -> None:
        super().__init__(rules, tokenizer)
        self._sequence, seed = list(rules.prompt), self.options.seed
        if self.options.do_sample:  # each prompt of a list has numbers of its own
            self._random = np.random.default_rng(None if seed is None else [seed, number])

    def advance(self, rows: Sequence[Scores]) -> list[tuple[int, int]]:
        count = self.options.top_k if self.options.do_sample else 1
        ids, values = self.rules.best(self._sequence, rows[0], count)
        if values[0] == -np.inf:
            raise InputError("the options ban every token")
        token = int(ids[self._draw(values) if self.options.do_sample else 0])
        self._sequence.append(token)
        self.tokens.append(token)
        has_ended = len(self._sequence) >= self.rules.longest or self.is_stopped(self.tokens)
        return [] if has_ended else [(0, token)]

    def _draw(self, values: np.ndarray) -> int:
        with np.errstate(over="ignore"):
            weights = np.exp((values - values[0]).astype(np.float64) / self.options.temperature)
        totals = np.cumsum(weights)
        count = int(np.searchsorted(totals, self.options.top_p * totals[-1])) + 1
        count = min(count, int(np.count_nonzero(weights >= self.options.min_p)))
        return int(np.searchsorted(totals, self._random.random() * totals[count - 1], "right"))


class Beams(Search):
    """Keeps the `num_beams` likeliest sequences that go on, and as many that have ended."""

    def __init__(self, rules: Rules, tokenizer: Tokenizer) -> None:
        super().__init__(rules, tokenizer)
        self._running, self._totals = [list[int]()], np.zeros(1, np.float32)
        self._ended: list[tuple[float, list[int]]] = []

    def advance(self, rows: Sequence[Scores]) -> list[tuple[int, int]]:
        beams, prompt = self.options.num_beams, self.rules.prompt
        count = max(2, 1 + len(self.options.end_tokens)) * beams  # so that enough go on
        found = [
            (total + value, row, token)
            for row, (new, scores, total) in enumerate(zip(self._running, rows, self._totals))
            for token, value in zip(*self.rules.best(prompt + new, scores, count, True))
        ]
        found.sort(key=lambda x: -x[0])
        length, going = len(self._running[0]) + 1, []
        for rank, (total, row, token) in enumerate(found[:count]):
            new = [*self._running[row], int(token)]
            if len(prompt) + length < self.rules.longest and not self.is_stopped(new):
                going.append((total, row, new))
            elif rank < beams:
                self._ended.append((total / length**self.options.length_penalty, new))
        self._ended = sorted(self._ended, key=lambda x: -x[0])[:beams]
        if not going or not self._may_improve(going[0][0], length):
            self.tokens = self._ended[0][1]
            return []
        going = going[:beams] + [(-np.inf, *going[0][1:])] * (beams - len(going))
        self._totals = np.array([total for total, _, _ in going], np.float32)
        self._running = [new for _, _, new in going]
        return [(row, new[-1]) for _, row, new in going]

    def _may_improve(self, total: float, length: int) -> bool:
        options = self.options
        if len(self._ended) < options.num_beams:
            return True
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = self.rules.longest - len(self.rules.prompt)
        elif options.early_stopping is True:
            return False
        return bool(total / length**options.length_penalty > self._ended[-1][0])


def search_for(rules: Rules, tokenizer: Tokenizer, number: int = 0) -> Search:
    is_beam_search = rules.options.num_beams > 1
    return Beams(rules, tokenizer) if is_beam_search else OnePath(rules, tokenizer, number)


def steps(cache: Cache, searches: Sequence[Search], scores: Sequence[Scores]) -> Iterator[None]:
    """It pauses after each token is chosen. A search that ends leaves the batch."""
    while True:
        parents, tokens, first = [], [], 0
        for search in searches:
            chosen = search.advance(scores[first : first + search.width])
            parents += [first + row for row, _ in chosen]
            tokens += [token for _, token in chosen]
            first, search.width = first + search.width, len(chosen)
        yield
        if not parents:
            return
        if len(going := [at for at, x in enumerate(searches) if x.width]) < len(searches):
            searches = [searches[at] for at in going]
            cache.go_on_with(going, parents)
        scores = cache.step(parents, tokens)
