"""Drives a decoder's session, whose states are the key-value cache.

The cache is a log, to which each call appends. A table, the state `slots`, has a row for each
sequence, with the place in that log of each of its tokens, or -1 for padding on the left:

    log     The cat sat ran        slots   0 1 2     "The cat sat"
            0   1   2   3                  0 1 3     "The cat ran"

So beams and prompts share a prefix, and to drop or reorder sequences moves no keys.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.runtime import Module, NDArray

_CHUNK = 512  # tokens of a prompt in one call, which bounds the memory of masks
_SHORTEST_PREFIX = 64  # to reuse; to read fewer again is quick, and gives the very same bits
_SLACK = 256  # dead entries that the log may always have
_KEPT_ENTRIES = 4096
_IDLE_CACHES = 4  # conversations whose prefixes are kept


class Scores:
    """The logits of one sequence's next token. The device has picked out the best ones."""

    def __init__(
        self, ids: np.ndarray, values: np.ndarray, normalizer: float, logits: NDArray, row: int
    ) -> None:
        self.ids, self.values, self.normalizer = ids, values, normalizer
        self._logits, self._row = logits, row

    def whole(self) -> np.ndarray:
        return np.array(self._logits.numpy()[self._row, -1])


def _scores(results: Mapping[str, NDArray]) -> list[Scores]:
    parts = zip(*(results[name].numpy() for name in ("best_tokens", "best_logits", "normalizers")))
    return [Scores(a, b, c, results["logits"], row) for row, (a, b, c) in enumerate(parts)]


def _table(rows: Sequence[np.ndarray]) -> np.ndarray:
    table = np.full((len(rows), max(map(len, rows))), -1, np.int32)
    for line, row in zip(table, rows):
        line[len(line) - len(row) :] = row
    return table


class Cache:
    """One thread uses it at a time. `tokens` is the sequence whose keys `prefix` would reuse."""

    def __init__(self, module: Module) -> None:
        self._session = session = module.session()
        self._decode = session["decode"]
        self._step = session["step"] if "step" in module.functions else self._decode
        self._stored, self._sources = 0, list[np.ndarray]()
        self._empty = {
            x.name: np.zeros([n if isinstance(n, int) else 0 for n in x.shape], x.dtype)
            for x in module.states
        }
        self.tokens: Sequence[int] = ()
        self._slots = np.zeros(0, np.int32)

    @property
    def is_reusable(self) -> bool:
        return len(self.tokens) >= _SHORTEST_PREFIX

    def prefix(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's tokens need not be read again. The last one always is."""
        length = min(len(self.tokens), len(prompt) - 1)
        same = np.equal(self.tokens[:length], prompt[:length])
        common = length if same.all() else int(same.argmin())
        return common if common >= _SHORTEST_PREFIX else 0

    def clear(self) -> None:
        """A small log keeps its memory, since fresh pages would cost more than filling them."""
        if self._stored > _KEPT_ENTRIES:
            self._session.reset()
        elif self._stored:
            self._session.state.update(self._empty)
        self._stored, self._sources, self.tokens, self._slots = 0, [], (), self._slots[:0]

    def read_prompts(self, prompts: Sequence[Sequence[int]], reuse: bool) -> list[Scores]:
        """Each is read alone, so none waits for padding. Then they are the table's rows."""
        self._keep(max(map(self.prefix, prompts)) if reuse else 0)
        rows, scores = [], []
        for prompt in prompts:
            known = self.prefix(prompt)
            self._session.state["slots"] = self._slots[None, :known]
            for start in range(known, len(prompt), _CHUNK):
                results = self._run(self._decode, [prompt[start : start + _CHUNK]], [0])
            scores += _scores(results)
            self.remember(prompt)
            rows.append(self._slots)
        if len(rows) > 1:
            self._session.state["slots"] = _table(rows)
        return scores

    def remember(self, tokens: Sequence[int]) -> None:
        """The table's only row holds these."""
        self.tokens, self._slots = tokens, self._session.state["slots"].numpy()[0]

    def _keep(self, count: int) -> None:
        """Forget all but the first remembered tokens, once most of the log is dead."""
        if not count:
            self.clear()
        elif self._stored > 2 * count + _SLACK:
            state = self._session.state
            for name in (name for name in state if name != "slots"):
                state[name] = state[name].numpy()[self._slots[:count]]
            self.tokens, self._slots = self.tokens[:count], np.arange(count, dtype=np.int32)
            self._stored = count

    def read_sources(self, sources: Sequence[np.ndarray]) -> None:
        """Run the encoder on each. Their keys are a log with a table too."""
        self.clear()
        start = 0
        for source in sources:
            length = int(self._session["encode"](source[None]).numpy())
            self._sources.append(np.arange(start, start := start + length, dtype=np.int32))
        self._session.state["source_slots"], self._stored = _table(self._sources), start

    def start(self, tokens: Sequence[int]) -> list[Scores]:
        """Begin a sequence for each source with these tokens."""
        count = len(self._sources)
        self._session.state["slots"] = np.zeros((count, 0), np.int32)
        return _scores(self._run(self._decode, [tokens] * count, range(count)))

    def go_on_with(self, prompts: Sequence[int], rows: Sequence[int]) -> None:
        """Drop the other sources, or the padding that only the table's other rows called for."""
        if self._sources:
            self._sources = [self._sources[number] for number in prompts]
            self._session.state["source_slots"] = _table(self._sources)
        else:
            table = self._session.state["slots"].numpy()
            self._session.state["slots"] = table[:, (table[rows] >= 0).any(0)]

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> list[Scores]:
        """Row n of the table becomes row `parents[n]`, followed by `tokens[n]`."""
        rows = self._step.inputs[0].shape[0]
        function = self._step if rows != 1 or len(tokens) == 1 else self._decode
        return _scores(self._run(function, np.reshape(tokens, (-1, 1)), parents))

    def all_logits(self, tokens: Sequence[int]) -> np.ndarray:
        """[tokens, vocabulary] of one sequence."""
        self._session.state["slots"] = np.zeros((1, 0), np.int32)
        chunks = (tokens[start : start + _CHUNK] for start in range(0, len(tokens), _CHUNK))
        parts = (self._run(self._decode, [x], [0], range(len(x))) for x in chunks)
        return np.concatenate([x["logits"].numpy()[0] for x in parts])

    def _run(self, function: Any, tokens: Any, parents: Any, wanted: Any = None) -> Any:
        tokens = np.array(tokens, np.int64)
        rows, length = tokens.shape
        inputs = {
            "tokens": tokens.reshape(len(self._sources), -1, length) if self._sources else tokens,
            "parents": np.array(parents, np.int64),
            "wanted": np.array([length - 1] if wanted is None else wanted, np.int64),
        }
        results = function.run(inputs)
        self._stored += rows * length
        return results


class Caches:
    """Lends each thread a cache of its own, and keeps a few between calls."""

    def __init__(self, module: Module) -> None:
        self._module, self._idle, self._lock = module, list[Cache](), threading.Lock()

    @contextlib.contextmanager
    def borrowed(self, prompt: Sequence[int] = (0,)) -> Iterator[Cache]:
        """The idle one that knows most of the prompt, or else a new one."""
        with self._lock:
            best = max(
                self._idle, key=lambda x: (x.prefix(prompt), not x.is_reusable), default=None
            )
            if best and (best.prefix(prompt) or not best.is_reusable):
                self._idle.remove(best)
            else:
                best = None
        cache = best or Cache(self._module)
        with contextlib.suppress(GeneratorExit):  # a stream that is left early has done no harm
            yield cache
        if not cache.is_reusable:
            cache.clear()
        with self._lock:
            self._idle = [cache, *self._idle[: _IDLE_CACHES - 1]]
