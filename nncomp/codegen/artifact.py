"""A compiled model, in one variant for each of its targets."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nncomp.codegen.container import Weights, bytes_of, write_container
from nncomp.codegen.export import export_library
from nncomp.files import replacing, user_path
from nncomp.ir.program import aligned_offsets, joined
from nncomp.runtime.archive import Archive, code_members
from nncomp.runtime.devices import Device
from nncomp.runtime.errors import OutOfMemoryError
from nncomp.runtime.loading import module_of, opened_archive
from nncomp.runtime.module import Module

Listing = Callable[[str, str], object]  # takes the name and the text of some generated code


class Artifact:
    """What `nncomp.compile` gives: save it, export it, pickle it, or load it into this process."""

    def __init__(
        self, manifest: Mapping[str, Any], code: Mapping[str, bytes], weights: Weights
    ) -> None:
        self._manifest, self._code, self._weights = manifest, code, weights
        # Where a target could not do just what was asked.
        notes = (note for variant in manifest["variants"] for note in variant["notes"])
        self.notes: tuple[str, ...] = tuple(dict.fromkeys(notes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file whole, or leave what was there."""
        with replacing(path) as file:
            write_container(file, self._manifest, self._code, self._weights)

    def load(
        self,
        threads: int | None = None,
        *,
        device: Device | str | None = None,
        seed: int | None = None,
    ) -> Module:
        """A Module, as `load_module` would give for the saved file."""
        try:
            return module_of(_Unsaved(self), threads, device, seed)
        except OutOfMemoryError:
            raise
        except MemoryError as error:
            raise OutOfMemoryError("not enough memory for a copy of the weights") from error

    def export_library(
        self,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        architecture: str | None = None,
    ) -> Path:
        """Write a shared library that needs no Python, and give the path of its C header.

        For `libmodel.so`, `name` is "model": the header is `model.h` and each function starts with
        `model_`. If there are variants for two architectures, the default is this machine's.
        """
        return export_library(
            self._manifest, self._code, self._weights, user_path(path), name, architecture
        )


class _Unsaved(Archive):
    """An artifact as the runtime would read it from a file."""

    def __init__(self, artifact: Artifact) -> None:
        self.manifest = json.loads(json.dumps(artifact._manifest))
        self._code, self._weights = artifact._code, artifact._weights

    def read(self, name: str) -> bytes:
        return self._code[name]

    def size(self, name: str) -> int:
        return aligned_offsets(self._weights[name])[-1]

    def weights(self, name: str, *, mapped: bool, verify: bool) -> np.ndarray:
        return joined(self._weights[name])


def read_artifact(path: str | os.PathLike[str]) -> Artifact:
    """A saved artifact with every checksum verified. None of its code is loaded."""
    with opened_archive(path) as archive:
        variants = archive.manifest["variants"]
        small = [name for x in variants for name in code_members(x)]
        small += archive.manifest.get("attachments", {}).values()
        code = {name: archive.read(name) for name in small}
        names = dict.fromkeys(variant["weights"] for variant in variants)
        weights = {name: [archive.weights(name, mapped=False, verify=True)] for name in names}
        return Artifact(archive.manifest, code, weights)


def _are_equal(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    pairs = zip(map(bytes_of, first), map(bytes_of, second))
    return len(first) == len(second) and all(np.array_equal(*pair) for pair in pairs)


def merge(
    artifacts: Sequence[Artifact], metadata: Mapping[str, str], attachments: Mapping[str, bytes]
) -> Artifact:
    """Of one model and one variant each. A runtime takes the first variant that it can run, so the
    most demanding come first. Equal weights are stored once."""

    def demands(artifact: Artifact) -> int:
        return len(artifact._manifest["variants"][0].get("features", ()))

    variants: dict[str, dict[str, Any]] = {}
    code: dict[str, bytes] = {}
    weights: dict[str, Sequence[np.ndarray]] = {}
    for artifact in sorted(artifacts, key=demands, reverse=True):
        (variant,), ((own, tensors),) = artifact._manifest["variants"], artifact._weights.items()
        if variant["target"] not in variants:
            shared = next((name for name in weights if _are_equal(weights[name], tensors)), own)
            weights.setdefault(shared, tensors)
            code |= artifact._code
            variants[variant["target"]] = variant | {"weights": shared}
    members = {name: f"attachments/{number}" for number, name in enumerate(attachments)}
    code |= {members[name]: content for name, content in attachments.items()}
    own_keys = {"variants": list(variants.values()), "metadata": metadata, "attachments": members}
    return Artifact({**artifacts[0]._manifest, **own_keys}, code, weights)
