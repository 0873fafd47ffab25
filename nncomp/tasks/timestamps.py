"""Whisper's timestamps, which are tokens: <0.00> Some words. <2.40> <2.40> More words. <5.00>"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.tasks.options import Options
from nncomp.tasks.rules import Rules, log_sum_exp


class TimestampRules(Rules):
    """Times come in pairs around text, and never go back."""

    def __init__(
        self, options: Options, prompt: Sequence[int], settings: Mapping[str, Any]
    ) -> None:
        super().__init__(options, prompt, settings["limit"])
        self._zero = settings["no_timestamps"] + 1  # the token of the time 0
        self._latest_start, self.need_whole = settings["latest_start"], True

    def apply(self, sequence: list[int], ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        values, new = super().apply(sequence, ids, values), sequence[len(self.prompt) :]
        words, times = values[: self._zero], values[self._zero :]
        words[-1] = -np.inf
        said = [token - self._zero for token in new if token >= self._zero]
        after_time = bool(new) and new[-1] >= self._zero
        has_closed = after_time and len(new) > 1 and new[-2] < self._zero
        if not new:
            words[:] = times[self._latest_start + 1 :] = -np.inf
        elif has_closed:
            words[: self.options.eos_token_id[0]] = times[: said[-1]] = -np.inf
        else:
            times[: None if after_time else said[-1] + 1] = -np.inf
        if log_sum_exp(times) > words.max():
            words[:] = -np.inf
        return values


def split(tokens: list[int], zero: int, steps: int) -> tuple[list[tuple[int, int, list[int]]], int]:
    """A window's segments, each with its first and last step, and the steps that they cover.

    Words that the window's end cut short are left for the next window.
    """
    is_time = [token >= zero for token in tokens]
    ends = [at + 1 for at in range(len(tokens) - 1) if is_time[at] and is_time[at + 1]]
    if not ends:
        last = max(tokens, default=0) - zero
        return [(0, last if last > 0 else steps, tokens)], steps
    is_whole = is_time[-2:] == [False, True]
    ends = [*ends, len(tokens)] if is_whole else [*ends[:-1], ends[-1] + 1]
    parts = [tokens[start:end] for start, end in zip([0, *ends], ends)]
    lasts = [x[-1] for x in parts[:-1]] + [parts[-1][-1 if is_whole else -2]]
    segments = [(max(x[0] - zero, 0), last - zero, x) for x, last in zip(parts, lasts)]
    return segments, steps if is_whole else segments[-1][1] or steps
