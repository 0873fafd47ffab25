"""An op whose kernel is a user's numba function. `nncomp.custom_op` makes a subclass for each."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import literal
from nncomp.ir.kernel.statements import Array, CallFunction
from nncomp.ir.ops.kinds import Serial
from nncomp.ir.ops.memory import Part, part_of, part_offsets
from nncomp.ir.types import HALVES, TensorType
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _is_plain(item: Any) -> bool:
    return all(map(_is_plain, item)) if type(item) is tuple else type(item) in (bool, int, float)


class Custom(Serial):
    """With several results, its own is bytes, from which `Part` takes each."""

    inputs: tuple[Value, ...]
    attributes: tuple[Any, ...] = ()
    function: ClassVar[Any]  # of the inputs, the outputs and the attributes; numba compiles it
    type_rule: ClassVar[Callable[..., Any]]  # of the inputs and the attributes
    rereads = True

    @functools.cached_property
    def parts(self) -> list[TensorType]:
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

    def infer(self) -> TensorType:
        whole = TensorType("uint8", (part_offsets(self.parts)[-1],))
        return self.parts[0] if len(self.parts) == 1 else whole

    def results(self) -> list[Value]:
        if len(self.parts) == 1:
            return [self]
        places = zip(part_offsets(self.parts), self.parts)
        return [Part(self, offset, part.dtype, part.shape) for offset, part in places]

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        result = np.zeros(dims.static(self.shape), self.dtype)
        whole, places = result.reshape(-1).view(np.uint8), zip(part_offsets(self.parts), self.parts)
        inputs = [np.array(x, order="C") for x in operands]
        try:
            self.__class__.function(
                *inputs, *(part_of(whole, *x) for x in places), *self.attributes
            )
        except Exception as error:
            raise ModelError(f"{self.describe()}: {error}") from error
        return result

    def emit(self, kernel: KernelBuilder) -> None:
        def array(value: Value | None, offset: Dim, kind: TensorType) -> Array:
            start = offset // np.dtype(kind.dtype).itemsize
            return Array(kernel.memory_of(value, kind.dtype), start, kind.shape)

        inputs = tuple(array(x, 0, x.type) for x in self.inputs)
        outputs = tuple(array(None, *x) for x in zip(part_offsets(self.parts), self.parts))
        with kernel.parallel([], 0):
            function, failed = self.__class__.function, kernel.variable(literal(0, "bool"))
            kernel.append(CallFunction(function, inputs, outputs, self.attributes, failed))
            kernel.check(self, failed, "its function used an index out of bounds, or raised")
