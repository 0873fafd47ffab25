"""Reads an image, and resizes and crops it as its model was trained."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from nncomp.runtime import InputError

_MOST_PIXELS = 1 << 26  # after resizing, which stretches a sliver a long way


def pixels_of(source: Any, settings: Mapping[str, Any]) -> np.ndarray:
    """[height, width, 3] of uint8. The artifact scales and normalises them."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "an image"
    try:
        image = _opened(source)
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {name}: {cause}; give a PNG, a JPEG or the like") from None
    if isinstance(size := settings["resize"], int):
        size = [size * side // max(min(image.size), 1) for side in image.size[::-1]]
    if not 0 < size[0] * size[1] <= _MOST_PIXELS:
        raise InputError(f"{name} is {image.width} x {image.height}, which is too thin")
    pixels = np.asarray(image.resize((size[1], size[0]), settings["resample"]))
    margins = ((whole - part) / 2 for whole, part in zip(size, settings["crop"]))
    top, left = map(round if settings.get("rounds") else int, margins)
    return pixels[top:, left:][: settings["crop"][0], : settings["crop"][1]]


def _opened(source: Any) -> Image.Image:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] not in ((), (3,), (4,)):
            raise ValueError(f"it is {source.dtype}{list(source.shape)}, not uint8[h, w, 3]")
        return Image.fromarray(source).convert("RGB")
    if isinstance(source, Image.Image):
        return _upright(source)
    if isinstance(source, str | os.PathLike):
        source = os.path.expanduser(source)
    elif not hasattr(source, "read"):
        source = io.BytesIO(source)
    with Image.open(source) as image:
        return _upright(image)


def _upright(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")
