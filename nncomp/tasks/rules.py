"""Penalties and bans on the next token, which transformers calls logits processors."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nncomp.runtime import NncompError
from nncomp.tasks.cache import Scores
from nncomp.tasks.options import Options


def log_sum_exp(x: np.ndarray) -> float:
    peak = x.max(initial=np.finfo(x.dtype).min)
    with np.errstate(divide="ignore"):
        return float(peak + np.log(np.exp(x - peak).sum()))


class Rules:
    """For one prompt. A `sequence` is that prompt and the tokens so far."""

    def __init__(self, options: Options, prompt: Sequence[int], limit: int | None) -> None:
        self.options, self.prompt = options, list(prompt)
        self.longest = options.longest(len(prompt), limit)
        penalties = options.presence_penalty, options.frequency_penalty
        # If rules only lower scores, the best tokens are often among the device's shortlist.
        self.need_whole = options.renormalize_logits or options.repetition_penalty < 1
        self.need_whole |= min(penalties) < 0

    def best(
        self, sequence: list[int], scores: Scores, count: int, as_log_probabilities: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `count` best tokens and their scores, best first. A count of 0 gives all."""
        if not np.isfinite(scores.normalizer):
            raise NncompError(
                "the model's logits are not finite; if it was compiled with `quantize` or "
                "`precision`, its keys may exceed 16 bits, so compile it without"
            )
        if forced := self._forced(len(sequence)):
            return np.array(forced), np.zeros(len(forced), np.float32)
        shift = scores.normalizer if as_log_probabilities else 0
        if not self.need_whole and 0 < count <= len(scores.ids):
            ids, values = scores.ids, scores.values - shift
            least, values = values[-1], self.apply(sequence, ids, values)
            order = np.argsort(-values, kind="stable")[:count]
            if values[order[-1]] >= least:
                return ids[order], values[order]
        values = scores.whole() - shift
        values = self.apply(sequence, ids := np.arange(len(values)), values)
        values -= log_sum_exp(values) if self.options.renormalize_logits else 0
        if 0 < count < len(ids):
            ids = np.flatnonzero(values >= np.partition(values, -count)[-count])
        ids = ids[np.argsort(-values[ids], kind="stable")[: count or None]]
        return ids, values[ids]

    def _forced(self, length: int) -> Sequence[int]:
        last = self.options.forced_eos_token_id if length == self.longest - 1 else ()
        return last or (self.options.forced_bos_token_id if length == 1 else ())

    def apply(self, sequence: list[int], ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The new scores of these tokens."""
        options = self.options
        if (penalty := options.repetition_penalty) != 1:
            lowered = np.where(values < 0, values * penalty, values / penalty)
            values = np.where(np.isin(ids, sequence), lowered, values)
        if options.presence_penalty or options.frequency_penalty:
            new = np.array(sequence[len(self.prompt) :], np.int64)
            counts = np.bincount(new, minlength=ids.max() + 1)[ids].astype(np.float32)
            values = values - counts * options.frequency_penalty
            values -= np.sign(counts) * options.presence_penalty
        banned = self._banned(sequence)
        return np.where(np.isin(ids, banned), -np.inf, values) if banned else values

    def _banned(self, sequence: list[int]) -> list[int]:
        options, banned = self.options, list(self.options.suppress_tokens)
        is_forced = len(self.prompt) == 1 and bool(options.forced_bos_token_id)
        if len(sequence) == (2 if is_forced else len(self.prompt)):
            banned += options.begin_suppress_tokens
        if len(sequence) < options.shortest(len(self.prompt)):
            banned += options.eos_token_id
        for *start, last in options.bad_words_ids:
            if sequence[-len(start) :] == start if start else last not in options.eos_token_id:
                banned.append(last)
        if 0 < (size := options.no_repeat_ngram_size) <= len(sequence):
            grams = sliding_window_view(np.array(sequence), size)
            banned += grams[(grams[:, :-1] == grams[-1, 1:]).all(1), -1].tolist()
        return banned
