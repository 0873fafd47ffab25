"""Turns speech into text: with Whisper's encoder and decoder, or with a CTC model."""

import html
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncomp.runtime import Module
from nncomp.runtime.errors import InputError, unknown_name
from nncomp.tasks import timestamps as stamps
from nncomp.tasks.audio import samples_of
from nncomp.tasks.cache import Cache, Caches
from nncomp.tasks.options import Options, options_of
from nncomp.tasks.rules import Rules
from nncomp.tasks.search import search_for, steps
from nncomp.tasks.task import Progress, Task

_FRAMES_PER_STEP = 2  # of Whisper's timestamps
_DECADES = 8  # of power below the loudest, beyond which Whisper hears nothing
_CTC_SECONDS, _CTC_MARGIN = 30, 3  # of a window, and of its ends that only give context


@dataclass(frozen=True)
class Segment:
    """Some words, and the seconds at which they start and end."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    """What was said. `tokens` has no prompt and no final token."""

    text: str
    segments: list[Segment]
    tokens: list[int]
    language: str | None = None

    def __str__(self) -> str:
        return self.text

    def subtitles(self, form: str = "srt") -> str:
        """The segments as the text of a SubRip file, or with "vtt" of a WebVTT file."""
        if form not in ("srt", "vtt"):
            raise unknown_name("form of subtitles", form, ["srt", "vtt"])
        cues = ["WEBVTT\n"] if form == "vtt" else []
        for number, x in enumerate((x for x in self.segments if x.text.strip()), 1):
            times, words = f"{_clock(x.start)} --> {_clock(x.end)}", " ".join(x.text.split())
            if form == "vtt":
                cues.append(f"{times}\n{html.escape(words, quote=False)}\n")
            else:
                cues.append(f"{number}\n{times.replace('.', ',')}\n{words}\n")
        return "\n".join(cues)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


class Transcriber(Task):
    """A speech model."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._caches = Caches(module)

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> Transcript:
        """The words in audio of any length.

        audio: a path, an open file, a file's bytes, or floats at 16 kHz.
        language: such as "en" or "german". By default the model listens for it.
        task: "translate" gives English.
        timestamps: split a short recording into segments too. One beyond 30 s always is.
        progress: is told the seconds that are done, and of how many.
        options: those of `generate`, such as `num_beams`.
        """
        settings, samples = self._settings, samples_of(audio, self._settings["rate"])
        chosen = options_of(settings["generation"], options)
        language, zero = self._language(language, task), settings["no_timestamps"] + 1
        features, window = self._features(samples), settings["frames"]
        timestamps = timestamps or features.shape[1] > window
        step, duration = _FRAMES_PER_STEP * settings["hop"], len(samples) / settings["rate"]
        segments, tokens, frame = [], [], 0
        while frame < features.shape[1] and len(samples):
            heard = features[:, frame : frame + window]
            with self._caches.borrowed() as cache:
                cache.read_sources([np.pad(heard, [(0, 0), (0, window - heard.shape[1])])])
                if settings["languages"]:
                    language = language or self._heard_language(cache)
                decoded = self._decoded(cache, self._rules(chosen, language, task, timestamps))
            count, first = math.ceil(heard.shape[1] / _FRAMES_PER_STEP), frame // _FRAMES_PER_STEP
            found, covered = stamps.split(decoded, zero, count)
            for *ends, part in found:
                start, end = (min((first + x) * step / settings["rate"], duration) for x in ends)
                if text := self.tokenizer.decode([x for x in part if x < zero]):
                    segments.append(Segment(start, end, text))
                tokens += part
            frame += covered * _FRAMES_PER_STEP
            if progress:
                done = min(frame * settings["hop"] / settings["rate"], duration)
                progress(round(done), round(duration))
        text = self.tokenizer.decode([token for token in tokens if token < zero])
        return Transcript(text, segments, tokens, language)

    def _rules(self, options: Options, language: str | None, task: str, timed: bool) -> Rules:
        settings, prompt = self._settings, list(self._settings["decoder_start"])
        if settings["languages"]:
            prompt += settings["languages"][language], settings["tasks"][task]
        if timed:
            return stamps.TimestampRules(options, prompt, settings)
        return Rules(options, [*prompt, settings["no_timestamps"]], settings["limit"])

    def _language(self, given: str | None, task: str) -> str | None:
        known, tasks = self._settings["languages"] or ["en"], self._settings["tasks"]
        if task not in tasks:
            raise unknown_name("task", task, tasks)
        if given is None:
            return None if self._settings["languages"] else "en"
        code = self._settings["language_names"].get(name := str(given).lower(), name)
        if code not in known:
            raise unknown_name("language", given, known)
        return str(code)

    def _heard_language(self, cache: Cache) -> str:
        languages = self._settings["languages"]
        (scores,) = cache.start(self._settings["decoder_start"])
        return str(list(languages)[scores.whole()[list(languages.values())].argmax()])

    def _features(self, samples: np.ndarray) -> np.ndarray:
        """The log-mel spectrogram, [bands, frames]. Silence fills a short recording's window."""
        hop, window = self._settings["hop"], self._settings["frames"]
        function = self.module["log_mel"]
        (length,), samples = function.inputs[0].shape, _filled(samples, hop * window)
        frames, reach = len(samples) // hop, int(length) - hop * (window - 1)
        samples = np.pad(samples, reach // 2, "reflect")
        windows = (samples[at * hop :][:length] for at in range(0, frames, window))
        parts = [function(_filled(x, int(length))).numpy() for x in windows]
        features = np.hstack(parts)[:, :frames]
        return (np.maximum(features, features.max() - _DECADES) + 4) / 4

    def _decoded(self, cache: Cache, rules: Rules) -> list[int]:
        if (search := search_for(rules, self.tokenizer)).width:
            for _ in steps(cache, [search], cache.start(rules.prompt)):
                pass
        return [token for token in search.tokens if token not in rules.options.eos_token_id]


def _filled(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples, (0, max(length - len(samples), 0)))


class CtcTranscriber(Transcriber):
    """A model that names a letter or a blank for each frame, as wav2vec 2.0 does."""

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> Transcript:
        """Each segment is a word. The model knows one language, and has no options."""
        unused = [name for name, x in options.items() if x is not None and x != 1]
        if unused := unused + ([] if task == "transcribe" else ["task"]):
            raise InputError(f"this model names a letter for each frame, and has no {unused[0]}")
        settings = self._settings
        frames = self._frames(samples_of(audio, settings["rate"]), progress)
        runs = (list(run) for _, run in itertools.groupby(range(len(frames)), frames.__getitem__))
        letters = [
            (frames[x[0]], x[0], x[-1] + 1) for x in runs if frames[x[0]] != settings["blank"]
        ]
        segments, seconds = [], settings["hop"] / settings["rate"]
        for is_gap, run in itertools.groupby(letters, lambda x: settings["alphabet"][x[0]] == " "):
            if not is_gap:
                tokens, starts, ends = zip(*run)
                word = "".join(settings["alphabet"][token] for token in tokens)
                segments.append(Segment(starts[0] * seconds, ends[-1] * seconds, word))
        return Transcript(" ".join(x.text for x in segments), segments, [x[0] for x in letters])

    def _frames(self, samples: np.ndarray, progress: Progress | None) -> list[int]:
        """Windows overlap, and each gives the frames of its middle."""
        rate, hop = self._settings["rate"], self._settings["hop"]
        window, margin = _CTC_SECONDS * rate // hop, _CTC_MARGIN * rate // hop
        frames, is_last = list[int](), not len(samples)
        while not is_last:
            first = max(len(frames) - margin, 0)
            is_last = (first + window) * hop >= len(samples)
            heard = _filled(samples[first * hop :][: window * hop], rate // 10)
            found = self.module(heard[None]).numpy()[0].tolist()
            frames += found[len(frames) - first : None if is_last else -margin]
            if progress:
                progress(
                    (len(samples) if is_last else len(frames) * hop) // rate, len(samples) // rate
                )
        return frames
