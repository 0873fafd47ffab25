"""Batch inference on Ray. Workers need only the runtime. See docs/deployment.md."""

from nncomp.runtime import NncompError

try:
    from nncomp.ray.predictor import Predictor
except ModuleNotFoundError as error:
    raise NncompError(f"this needs nncomp's `ray` extra ({error})") from error

__all__ = ["Predictor"]
