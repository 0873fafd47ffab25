"""A value is one immutable node: an op applied to earlier values, with one typed result.

An op is a subclass. Its fields are its operands and attributes, so rules take values apart with
`match`, and the text form, copying and comparison need no code for each op.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Polynomial, Shape, Symbol
from nncomp.ir.errors import MisfitError
from nncomp.ir.guards import BROADCAST_FAILS, FITS, Guard
from nncomp.ir.types import TensorType
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import ModelError

_source_name = contextvars.ContextVar("source_name", default="")


def _leaves(change: Callable[[Any], Any], item: Any) -> Any:
    """Through nested tuples. A closure that recursed would be a cycle, and keep weights alive."""
    return tuple([_leaves(change, x) for x in item]) if isinstance(item, tuple) else change(item)


@contextlib.contextmanager
def named(name: str) -> Iterator[None]:
    """Values made inside take the name of this node of the source model."""
    token = _source_name.set(name)
    try:
        yield
    finally:
        _source_name.reset(token)


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class _Node:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        make, other = Value.ops[op], self.like(other)
        return make(other, self) if reflected else make(self, other)

    return apply


class Value(_Node):
    ops: ClassVar[dict[str, Any]] = {}  # by qualified name
    qualified_op: ClassVar[str]  # `user.Name` for a user's op, which so replaces no built-in one
    _operand_fields: ClassVar[set[str]] = set()
    __array_ufunc__ = None  # so that `array * value` comes here

    name: str = field(default_factory=_source_name.get, kw_only=True)
    type: TensorType = field(init=False)
    operands: tuple[Value, ...] = field(init=False)
    guards: list[Guard] = field(init=False, default_factory=list)
    follows_from_constants: bool = field(init=False, default=False)  # so it can be computed now

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        built_in = cls.__module__.startswith("nncomp.") and cls.__module__ != "nncomp.tools.custom"
        cls.qualified_op = cls.__name__ if built_in else f"user.{cls.__name__}"
        Value.ops[cls.qualified_op] = cls
        cls._operand_fields = {
            x.name for x in dataclasses.fields(cls) if x.type in (Value, "Value")
        }

    def __post_init__(self) -> None:
        operands: list[Value] = []
        for name, argument in self.arguments().items():
            if isinstance(argument, list):
                object.__setattr__(self, name, argument := tuple(argument))
            if name in self._operand_fields and not isinstance(argument, Value):
                object.__setattr__(self, name, argument := self._as_operand(name, argument))
            items = argument if isinstance(argument, tuple) else (argument,)
            operands += (item for item in items if isinstance(item, Value))
        object.__setattr__(self, "operands", tuple(operands))
        object.__setattr__(self, "type", self.infer())
        object.__setattr__(self, "follows_from_constants", self._follows_from_constants())

    def _follows_from_constants(self) -> bool:
        fixed = bool(self.operands) and all(x.follows_from_constants for x in self.operands)
        return fixed and not self.is_symbolic()

    def is_symbolic(self) -> bool:
        """Whether an attribute holds a symbol."""
        tuples = (x if isinstance(x, tuple) else (x,) for x in self.arguments().values())
        return any(isinstance(item, Polynomial) for items in tuples for item in items)

    def _as_operand(self, name: str, given: Any) -> Value:
        raise ModelError(f"{self.op}: {name} must be a Value, got {given!r:.60}")

    def infer(self) -> TensorType:
        """The type rule. It calls `require` and its kin for what must hold of the operands."""
        raise NotImplementedError

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        """The result by NumPy. Sizes are static here, and 16-bit floats have been widened."""
        raise NotImplementedError

    @property
    def op(self) -> str:
        return self.__class__.__name__

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def arguments(self) -> dict[str, Any]:
        """Operands and attributes, in the order that the constructor takes them."""
        names: tuple[str, ...] = self.__match_args__
        return {name: getattr(self, name) for name in names}

    def rebuilt(self, operands: Sequence[Value], sizes: Mapping[Symbol, Dim] | None = None) -> Self:
        """The same op on other operands, with `sizes` substituted in its attributes."""
        if not sizes and all(new is old for new, old in zip(operands, self.operands)):
            return self
        remaining = iter(operands)

        def update(item: Any) -> Any:
            if isinstance(item, Polynomial):
                return dims.substitute(item, sizes or {})
            if isinstance(item, Value):
                return next(remaining)
            return self._with_sizes(item, sizes) if sizes else item

        changes = {name: _leaves(update, x) for name, x in self.arguments().items()}
        return dataclasses.replace(self, **changes)

    def _with_sizes(self, attribute: Any, sizes: Mapping[Symbol, Dim]) -> Any:
        if not hasattr(attribute, "substitute"):  # as a graph has
            return attribute
        return attribute.substitute(
            {s: sizes[s] for s in attribute.mentioned_symbols() if s in sizes}
        )

    def signature(self, operand_key: Callable[[Value], Any] = id) -> tuple[Any, ...]:
        """A hashable key, equal for values that apply the same op to the same operands."""

        def key(item: Any) -> Any:
            if isinstance(item, np.ndarray):
                return item.dtype, item.shape, item.tobytes() if item.size <= 64 else id(item)
            if isinstance(item, float):
                return item.hex()  # 0.0 and -0.0 differ
            return ("operand", operand_key(item)) if isinstance(item, Value) else item

        return self.__class__, _leaves(key, tuple(self.arguments().values()))

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise MisfitError(f"{self._call()}: {problem}")

    def require_equal(self, left: Dim, right: Dim, problem: str) -> Dim:
        """Guard that two sizes are equal, and give the simpler one."""
        if left == right:
            return left
        self._guard(left, "==", right, problem)
        return min(left, right, key=lambda size: (isinstance(size, Polynomial), len(str(size))))

    def require_at_most(self, left: Dim, right: Dim, problem: str) -> None:
        if not dims.at_most(left, right):
            self._guard(left, "<=", right, problem)

    def require_fit(self, size: Dim, common: Dim) -> None:
        if size != common:
            self._guard(size, FITS, common, BROADCAST_FAILS)

    def _guard(self, left: Dim, relation: str, right: Dim, problem: str) -> None:
        if not Guard(left, relation, right, f"{self._call()}: {problem}").is_proved():
            self.guards.append(Guard(left, relation, right, f"{self.describe()}: {problem}"))

    def _call(self) -> str:
        return f"{self.op}({', '.join(str(operand.type) for operand in self.operands)})"

    def describe(self) -> str:
        return f"node {self.name!r} ({self.op})" if self.name else self.op

    def like(self, number: Any) -> Value:
        """A number or array as a constant of this value's type. A Value is left as it is."""
        if isinstance(number, Value):
            return number
        with np.errstate(over="ignore"):
            data = np.asarray(number).astype(numpy_dtype(self.dtype))
        return Value.ops["Constant"](data)

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)
    __lt__, __gt__ = _operator("Less"), _operator("Less", reflected=True)
    __le__, __ge__ = _operator("LessEqual"), _operator("LessEqual", reflected=True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", reflected=True)
    __and__, __or__ = _operator("And"), _operator("Or")

    def __neg__(self) -> Value:
        return Value.ops["Neg"](self)

    def __repr__(self) -> str:
        return f"<{self.describe()}: {self.type}>"
