"""Reads sound, as one channel at the model's rate."""

import io
import os
from typing import Any

import numpy as np

from nncomp.runtime import InputError

_LOUDEST = 16  # decoders overshoot 1 a little, and far beyond that the scale is wrong


def samples_of(audio: Any, rate: int) -> np.ndarray:
    """From a path, an open file, a file's bytes, or samples that have this rate already."""
    if isinstance(audio, str | os.PathLike):
        try:
            with open(os.path.expanduser(audio), "rb") as file:
                samples = _decoded(file, os.fspath(audio), rate)
        except OSError as error:
            raise InputError(f"cannot read {audio}: {error.strerror}") from None
    elif isinstance(audio, bytes) or hasattr(audio, "read"):
        content = audio if isinstance(audio, bytes) else audio.read()  # a pipe cannot seek
        samples = _decoded(io.BytesIO(content), "the audio", rate)
    else:
        samples = np.asarray(audio)
        if samples.dtype == np.int16:
            samples = samples / np.float32(32768)
        if samples.dtype.kind != "f" or samples.ndim != 1:
            raise InputError(
                f"audio is a file, or one channel of floats at {rate} Hz; "
                f"got {samples.dtype}{list(samples.shape)}"
            )
    if not max(samples.max(initial=0), -samples.min(initial=0)) <= _LOUDEST:
        raise InputError("the audio's samples must be numbers from -1 to 1; scale them")
    return np.asarray(samples, np.float32)


def _decoded(file: Any, name: str, rate: int) -> np.ndarray:
    import av  # slow to import

    resampler, parts = av.AudioResampler("fltp", None, rate), [np.zeros(0, np.float32)]
    try:
        # A playlist could name other files and URLs to fetch; an empty whitelist would allow all.
        with av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            if not container.streams.audio:
                raise InputError(f"{name} has no sound in it")
            for frame in container.decode(audio=0):
                parts += (x.to_ndarray().mean(0) for x in resampler.resample(frame))
            parts += (x.to_ndarray().mean(0) for x in resampler.resample(None))
    except InputError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot read {name} as audio ({cause}); give a whole WAV, MP3, FLAC or the like"
        ) from None
    return np.concatenate(parts)
