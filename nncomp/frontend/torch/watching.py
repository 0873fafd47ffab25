"""Watches a module's own code while it runs, for what an export does not record.

An export settles `if batch == 1` without a trace, loses an assignment to `tensor.data`, and lets
`forward` write to tensors that are plain attributes.
"""

import collections
import contextlib
import copy
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from nncomp.runtime.errors import ModelError

TORCH_FOLDER = Path(torch.__file__).parent
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_RELATIONS |= {"sym_max": ">=", "sym_min": "<="}
_PASSING_ON = ("__bool__", "sym_max", "sym_min", "_tensor_min_max")
# Python that eager PyTorch runs too, and the place where Dynamo runs a branch's own comparisons.
_LIKE_USERS_CODE = ("nn/", "distributions/", "functional.py", "_tensor.py", "_dynamo/utils.py")
_patching = threading.RLock()


@dataclass(frozen=True)
class Comparison:
    left: Any
    relation: str
    right: Any
    place: str


def _in_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(f"{TORCH_FOLDER}{os.sep}")


def _is_models_code(frame: FrameType) -> bool:
    folders = tuple(str(TORCH_FOLDER / name) for name in _LIKE_USERS_CODE)
    return not _in_torch(frame) or frame.f_code.co_filename.startswith(folders)


@contextlib.contextmanager
def _patched(replacements: Mapping[tuple[type, str], Any]) -> Iterator[None]:
    with _patching, contextlib.ExitStack() as undo:
        for (kind, name), replacement in replacements.items():
            if name in vars(kind):
                undo.callback(setattr, kind, name, vars(kind)[name])
            else:
                undo.callback(delattr, kind, name)
            setattr(kind, name, replacement)
        yield


@contextlib.contextmanager
def comparisons_of_sizes() -> Iterator[list[Comparison]]:
    """Those that the model makes inside. PyTorch has no hook for one that it finds obvious."""
    found: list[Comparison] = []
    thread = threading.get_ident()

    def note(frame: FrameType, left: Any, relation: str, right: Any) -> None:
        while _in_torch(frame) and frame.f_code.co_name in _PASSING_ON and frame.f_back:
            frame = frame.f_back
        if threading.get_ident() == thread and _is_models_code(frame):
            place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            found.append(Comparison(left, relation, right, place))

    def is_contiguous(x: torch.Tensor, *arguments: Any, **keywords: Any) -> bool:
        for size in () if _in_torch(sys._getframe(1)) else x.shape:
            if isinstance(size, torch.SymInt):
                note(sys._getframe(1), size, "==", 1)
        return torch._C.TensorBase.is_contiguous(x, *arguments, **keywords)

    def noting(method: Callable[[Any, Any], Any], relation: str) -> Callable[[Any, Any], Any]:
        @functools.wraps(method)
        def compare(left: Any, right: Any) -> Any:
            if isinstance(right, int | float | torch.SymInt | torch.SymFloat):
                note(sys._getframe(1), left, relation, right)
            return method(left, right)

        return compare

    methods = {
        (kind, f"__{name}__"): noting(getattr(kind, f"__{name}__"), relation)
        for kind in (torch.SymInt, torch.SymFloat)
        for name, relation in _RELATIONS.items()
    }
    with _patched({**methods, (torch.Tensor, "is_contiguous"): is_contiguous}):
        yield found


def _guarded_data() -> property:
    """Reading `.data` is `detach`, which an export follows. It follows no assignment."""
    plain, thread = torch._C.TensorBase.data, threading.get_ident()

    def is_the_model() -> bool:
        return threading.get_ident() == thread and not _in_torch(sys._getframe(2))

    def read(x: torch.Tensor) -> Any:
        return x.detach() if is_the_model() else plain.__get__(x)

    def assign(x: torch.Tensor, value: torch.Tensor) -> None:
        if not is_the_model():
            plain.__set__(x, value)
        elif not torch._C._is_alias_of(x, value) or _layout(x) != _layout(value):
            raise ModelError("an export cannot follow an assignment to .data; use the new tensor")

    return property(read, assign)


def _layout(x: torch.Tensor) -> str:
    return str((x.dtype, x.shape, x.stride(), x.storage_offset()))


@contextlib.contextmanager
def left_unchanged(model: torch.nn.Module) -> Iterator[None]:
    """Inside, the module has copies of its tensors, parameters aside. Its attributes, and the
    lists and dictionaries among them, get their contents back afterwards."""
    attributes = [vars(module) for module in model.modules()]
    kinds = list, dict, collections.OrderedDict
    held = (x for own in attributes for x in own.values() if type(x) in kinds)
    saved = [(x, copy.copy(x)) for x in {id(x): x for x in (*attributes, *held)}.values()]
    copies: dict[int, torch.Tensor] = {}
    try:
        for container, contents in saved:
            for key, x in contents.items() if isinstance(contents, dict) else enumerate(contents):
                if type(x) is torch.Tensor:
                    container[key] = copies.setdefault(id(x), copy.deepcopy(x.detach()))
                    vars(container[key]).update(vars(x))
        with _patched({(torch.Tensor, "data"): _guarded_data()}):
            yield
    finally:
        for container, contents in saved:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)
