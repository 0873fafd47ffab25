"""Reads a model's files, from a folder or from the Hub. None of its code is run."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors

from nncomp import files
from nncomp.runtime.errors import ModelError, NncompError


class _Unreachable(NncompError):
    pass


class Source:
    """`place` is a folder, or "hf://org/name" with an optional "@revision"."""

    def __init__(self, place: str | Path) -> None:
        self._folder = place if isinstance(place, Path) else None
        name, _, revision = str(place).removeprefix("hf://").strip("/").partition("@")
        self._where = str(self._folder or name)
        self._options = {} if self._folder else {"revision": revision or None}
        self.name = self._folder.resolve().name if self._folder else name
        files.note_input(*(self._folder.iterdir() if self._folder else ()))
        if not (config := self.json("config.json")):
            raise ModelError(
                f"{place} is a folder with no config.json; give a model's file, or a folder that "
                "transformers has saved"
                if self._folder
                else f"the Hub has no model of transformers called {self.name!r}; check the name, "
                "as in hf://org/name, and for a private one run `hf auth login`"
            )
        kind = config.get("model_type")
        if "auto_map" in config and kind not in transformers.CONFIG_MAPPING:
            raise ModelError(
                f"{self.name} brings code of its own, which nncomp does not run; if you trust it, "
                "load the model yourself and compile that PyTorch module"
            )
        self.config = self.load(transformers.AutoConfig)

    def has(self, name: str) -> bool:
        """With no network, whether it is in the cache."""
        try:
            return self.path(name) is not None
        except _Unreachable:
            return False

    def path(self, name: str) -> Path | None:
        """Of one of the model's files, if it has that."""
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise ModelError(f"{self.name} names the file {name!r}, which lies outside it")
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self._where, name, **self._options))
        except errors.GatedRepoError as error:
            advice = "accept its terms on its page, and run `hf auth login`"
            raise ModelError(f"hf://{self.name} is gated; {advice}") from error
        except (OSError, errors.HTTPError, errors.HFValidationError) as error:
            answers = (getattr(x, "response", None) for x in (error, error.__cause__))
            is_refused = any(x is not None and x.status_code in (401, 403, 404) for x in answers)
            if is_refused or isinstance(error, errors.HFValidationError):
                return None
            known = huggingface_hub.try_to_load_from_cache(self._where, name, **self._options)
            if known is not None:  # that the model has no such file
                return None
            raise _Unreachable(
                f"cannot fetch {name} of hf://{self.name}, and it is not in the cache; check the "
                "network and HF_HUB_OFFLINE, or give the folder of a downloaded model"
            ) from error

    def json(self, name: str) -> Any:
        try:
            return json.loads(path.read_bytes()) if (path := self.path(name)) else None
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {name} of {self.name}: {error}") from error

    def load(self, kind: Any, **options: Any) -> Any:
        """`kind` is one of transformers' classes."""
        try:
            with _quietly():
                options |= {"trust_remote_code": False, **self._options}
                return kind.from_pretrained(self._where, **options)
        except MemoryError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            raise ModelError(f"transformers cannot load {self.name}: {cause}") from error

    def model(self, kind: Any, unused: str = "\0", dtype: Any = torch.float32) -> Any:
        """Only weights with `unused` in their names may be missing."""
        if getattr(self.config, "quantization_config", None):
            raise ModelError(f"{self.name} is quantised; compile its original, with `quantize`")
        model, report = self.load(kind, dtype=dtype, output_loading_info=True)
        if missing := sorted(name for name in report["missing_keys"] if unused not in name):
            raise ModelError(
                f"{self.name} has no weights for {missing[0]!r}, which {type(model).__name__} "
                "needs; it was not trained for this task"
            )
        if any(name.endswith(".experts") for name, _ in model.named_modules()):
            raise ModelError(
                f"{self.name} is a mixture of experts, which has no task yet; load it with "
                'experts_implementation="batched_mm", and see `export_with_cache`'
            )
        return model.eval().requires_grad_(False)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers reports the weights that a task leaves unused, which is no news, and draws a
    bar for each load, even in a log."""
    logging = transformers.logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)
