"""Describes an image processor in the few steps that `nncomp.tasks.images` takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from nncomp.huggingface.source import Source
from nncomp.runtime.errors import ModelError
from nncomp.tasks.images import pixels_of

_UNCROPPED = 384  # from this size on, a processor with `crop_pct` only resizes


@dataclass(frozen=True)
class Preprocessing:
    geometry: dict[str, Any]  # "resize" is a height and a width, or the shorter side
    scale: float
    mean: Any
    deviation: Any

    def normalized(self, pixels: torch.Tensor) -> torch.Tensor:
        mean, deviation = (torch.tensor(x) for x in (self.mean, self.deviation))
        return ((pixels.float() * self.scale - mean) / deviation).permute(0, 3, 1, 2)


def preprocessing_of(source: Source) -> Preprocessing:
    """It is tried beside the model's own processor, which may have steps that this lacks."""
    if timm := getattr(source.config, "pretrained_cfg", None):
        crop = list(timm["input_size"][1:])
        resize = [int(side / timm["crop_pct"]) for side in crop]
        keeps_aspect = crop[0] == crop[1] and timm.get("crop_mode", "center") == "center"
        geometry = {"resize": resize[0] if keeps_aspect else resize, "crop": crop, "rounds": True}
        geometry["resample"] = int(Image.Resampling[timm["interpolation"].upper()])
        return Preprocessing(geometry, 1 / 255, timm["mean"], timm["std"])
    processor = source.load(transformers.AutoImageProcessor, backend="pil")
    pixels = np.random.default_rng(0).integers(0, 256, (301, 413, 3), np.uint8)
    expected = processor(Image.fromarray(pixels), return_tensors="pt").pixel_values
    if found := _described(processor):
        actual = found.normalized(torch.tensor(pixels_of(pixels, found.geometry)[None]))
        if actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-4):
            return found
    raise ModelError(
        f"{source.name}'s {type(processor).__name__} does more than resize, crop and normalise; "
        "load the model, and compile it as a PyTorch module"
    )


def _described(processor: Any) -> Preprocessing | None:
    size = processor.size or {}
    crop = [size.get("height"), size.get("width")]
    resize: Any = crop
    if side := size.get("shortest_edge"):
        crop, resize = [side, side], side
        if share := getattr(processor, "crop_pct", None):
            resize = int(side / share) if side < _UNCROPPED else crop
    if getattr(processor, "do_center_crop", False):
        crop = [processor.crop_size.get("height"), processor.crop_size.get("width")]
    if None in crop:
        return None
    scale = processor.rescale_factor if processor.do_rescale else 1.0
    moments = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    geometry = {"resize": resize, "crop": crop, "resample": int(processor.resample)}
    return Preprocessing(geometry, scale, *moments)
