"""The modules that sentence-transformers puts after a model, as its files describe them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from nncomp.huggingface.source import Source
from nncomp.runtime.errors import ModelError


def _sum(states: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    weights = weights[:, :, None].float()
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _last(states: Tensor, mask: Tensor) -> Tensor:
    return _sum(states, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True)))


# Each with its flag in older files. Texts are padded on the right.
_MODES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda x, _: x[:, 0]),
    "max": ("max_tokens", lambda x, mask: x.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", _sum),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, mask: _sum(x, mask, 0.5)),
    "weightedmean": ("weightedmean_tokens", lambda x, mask: _sum(x, mask * mask.cumsum(1))),
    "lasttoken": ("lasttoken", _last),
}


class _Normalize(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.normalize(x, dim=1)


class Pooling(torch.nn.Module):
    """From the tokens' states to a text's vector. A model with no such files takes their mean."""

    def __init__(self, source: Source, prefix: str) -> None:
        super().__init__()
        is_causal = (source.config.architectures or [""])[0].endswith("ForCausalLM")
        self.modes: Sequence[str] = ["lasttoken" if is_causal else "mean"]
        self.after = torch.nn.Sequential()
        for number, module in enumerate(source.json("modules.json") or ()):
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if not module["type"].startswith("sentence_transformers."):
                raise _unknown(source, f"the module {module['type']!r}")
            if kind == "Pooling" and number == 1:
                self.modes = _modes(source, source.json(f"{folder}/config.json") or {}, prefix)
            elif kind == "Dense":
                self.after.append(_dense(source, folder))
            elif kind == "Normalize":
                self.after.append(_Normalize())
            elif (kind, folder, number) != ("Transformer", "", 0):
                raise _unknown(source, f"the module {kind!r} in the folder {folder!r}")
        self.eval()

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return self.after(torch.cat([_MODES[x][1](states, mask) for x in self.modes], 1))


def _unknown(source: Source, what: str) -> ModelError:
    return ModelError(
        f"{source.name} has {what}, which nncomp lacks; load it with sentence-transformers, and "
        "compile that as a PyTorch module"
    )


def _modes(source: Source, config: Mapping[str, Any], prefix: str) -> Sequence[str]:
    flagged = [name for name, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if not set(modes) <= set(_MODES) or (prefix and not config.get("include_prompt", True)):
        raise _unknown(source, f"the pooling {config!r:.200}")
    return modes


def _dense(source: Source, folder: str) -> torch.nn.Module:
    config, path = source.json(f"{folder}/config.json"), source.path(f"{folder}/model.safetensors")
    if not config or not path or config.get("use_residual"):
        raise _unknown(source, "a Dense module with a residual, or without safetensors")
    home, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not home.startswith("torch.nn") or not hasattr(torch.nn, name):
        raise _unknown(source, f"the activation {name!r}")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
    weights = safetensors.torch.load_file(path)
    linear.load_state_dict({name.removeprefix("linear."): x for name, x in weights.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, name)())
