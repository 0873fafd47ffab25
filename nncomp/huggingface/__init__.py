"""Turns a Hugging Face model into the functions and files that `nncomp.tasks` runs.

Nothing here knows an architecture. The model's own code in `transformers` is exported, inside a
small module for each kind of task.
"""

from nncomp.runtime.errors import NncompError

try:
    from nncomp.huggingface.exporting import Wishes
    from nncomp.huggingface.package import package_of
    from nncomp.huggingface.with_cache import export_with_cache
except ModuleNotFoundError as error:
    raise NncompError(f"a Hugging Face model needs nncomp's `hf` extra ({error})") from error

__all__ = ["Wishes", "export_with_cache", "package_of"]
