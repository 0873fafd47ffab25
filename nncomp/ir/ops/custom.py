"""An op whose kernel is a user's numba function. `nncomp.custom_op` makes a subclass for each."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from nncomp.ir import dims
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import literal
from nncomp.ir.kernel.statements import Array, CallFunction
from nncomp.ir.ops.memory import MultiResult
from nncomp.ir.types import HALVES, TensorType
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _is_plain(item: Any) -> bool:
    return all(map(_is_plain, item)) if type(item) is tuple else type(item) in (bool, int, float)


class Custom(MultiResult):
    inputs: tuple[Value, ...]
    attributes: tuple[Any, ...] = ()
    function: ClassVar[Any]  # of the inputs, the outputs and the attributes; numba compiles it
    type_rule: ClassVar[Callable[..., Any]]  # of the inputs and the attributes

    @functools.cached_property
    def result_types(self) -> list[TensorType]:
        self.require(self.inputs == self.operands, "its inputs must be Values")
        self.require(_is_plain(self.attributes), "an attribute is a number, or a tuple of them")
        given = self.__class__.type_rule(*self.inputs, *self.attributes)
        parts = list(given) if isinstance(given, list | tuple) else [given]
        fits = parts and all(isinstance(part, TensorType) for part in parts)
        self.require(fits, f"the type rule must give TensorTypes, got {given!r:.60}")
        self.require(
            not any(x.dtype in HALVES for x in itertools.chain(self.inputs, parts)),
            "numba has no 16-bit floats; cast to float32",
        )
        return [TensorType(part.dtype, tuple(part.shape)) for part in parts]

    def evaluate_results(self, *operands: np.ndarray) -> list[np.ndarray]:
        inputs = [np.array(x, order="C") for x in operands]
        results = [np.zeros(dims.static(x.shape), x.dtype) for x in self.result_types]
        try:
            self.__class__.function(*inputs, *results, *self.attributes)
        except Exception as error:
            raise ModelError(f"{self.describe()}: {error}") from error
        return results

    def emit(self, kernel: KernelBuilder) -> None:
        inputs, outputs = (
            tuple(Array(kernel.memory_of(x), x.shape) for x in tensors)
            for tensors in (self.inputs, kernel.results)
        )
        with kernel.parallel([], 0):
            function, failed = self.__class__.function, kernel.variable(literal(0, "bool"))
            kernel.append(CallFunction(function, inputs, outputs, self.attributes, failed))
            kernel.check(self, failed, "its function used an index out of bounds, or raised")
