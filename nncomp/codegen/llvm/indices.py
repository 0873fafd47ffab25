"""Emits index arithmetic, each part in the outermost scope that has its symbols."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from llvmlite import ir

from nncomp.codegen.llvm.abi import BIT, INT64, call, lanes_of, splat
from nncomp.ir import dims
from nncomp.ir.dims import Atom, Dim, Monomial, Symbol

_ASSUMED_TURNS = 32  # by LLVM, of any loop


def _hidden(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The same int64, of which LLVM knows nothing."""
    return builder.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", [value], False)


@dataclass
class _Scope:
    builder: ir.IRBuilder
    known: dict[Hashable, ir.Value] = field(default_factory=dict)


class Indices:
    """The scopes of one function. While a loop or branch is open, the builder of each enclosing
    scope waits just before the jump into it."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._scopes = [_Scope(builder)]
        self._symbols: dict[Symbol, ir.Value] = {}
        self._levels: dict[str, int] = {}  # of the scope that defines each, by its key

    @property
    def builder(self) -> ir.IRBuilder:
        return self._scopes[-1].builder

    def define(self, symbol: Symbol, value: ir.Value) -> None:
        self._symbols[symbol], self._levels[symbol.key] = value, len(self._scopes) - 1

    @contextlib.contextmanager
    def when(self, condition: ir.Value) -> Iterator[None]:
        outer = self.builder
        body, after = outer.append_basic_block("then"), outer.append_basic_block("after")
        outer.position_before(outer.cbranch(condition, body, after))
        self._scopes.append(_Scope(ir.IRBuilder(body)))
        yield
        if not (inner := self._scopes.pop().builder).block.is_terminated:
            inner.branch(after)
        outer.position_at_end(after)

    @contextlib.contextmanager
    def loop(
        self,
        begin: ir.Value,
        end: ir.Value,
        going: Callable[[], ir.Value] | None = None,
        most_turns: int = _ASSUMED_TURNS,
    ) -> Iterator[ir.Value]:
        before = self.builder.block
        with self.when(self.builder.icmp_signed("<", begin, end)):
            top, counter = self.builder.block, self.builder.phi(INT64)
            yield counter
            following = self.builder.add(counter, INT64(1), flags=["nsw"])
            counter.add_incoming(begin, before)
            counter.add_incoming(following, self.builder.block)
            done = self.builder.append_basic_block("done")
            more = self.builder.icmp_signed("<", following, end)
            again = self.builder.and_(more, going()) if going else more
            branch = self.builder.cbranch(again, top, done)
            # Or LLVM takes a nest of short loops for the hottest code, and spills a tile for it.
            if 1 < most_turns < _ASSUMED_TURNS:
                branch.set_weights([most_turns - 1, 1])
            self.builder.position_at_end(done)

    def value(self, dim: Dim) -> ir.Value:
        """An int64, or a vector of them if `dim` varies by lane."""
        if isinstance(dim, int):
            return self._constant(dim)
        if known := self._scopes[self._level(dim)].known.get(dim):
            return known
        total: Dim = 0
        result = INT64(0)
        for part in self._parts(dim):
            for term in dims.terms(part):
                first, total = total == 0, total + dims.from_term(*term)
                addend = self._term(*term)
                result = addend if first else self._once(total, self.combine, "add", result, addend)
        return result

    def address(self, base: ir.Value, element: ir.Type, offset: Dim) -> ir.Value:
        """`base + offset`, with a pointer for each scope, so that inner loops add the least."""
        if offset == 0:
            return base
        scope = self._scopes[self._level(offset)]
        if (key := (base.name, str(element), offset)) not in scope.known:
            monomial, constant = dims.terms(offset)[-1]
            last = self._parts(offset)[-1] if monomial else constant
            pointer = self.address(base, element, offset - last)
            scope.known[key] = scope.builder.gep(pointer, [self.value(last)], source_etype=element)
        return scope.known[key]

    def hidden_false(self) -> ir.Value:
        """A false that LLVM cannot see through."""
        builder, known = self._scopes[0].builder, self._scopes[0].known
        if _hidden not in known:
            known[_hidden] = builder.trunc(_hidden(builder, INT64(0)), BIT)
        return known[_hidden]

    def _level(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return 0
        return max([self._levels.get(symbol.key, 0) for symbol in dim.symbols])

    def _parts(self, dim: Dim) -> list[Dim]:
        """The terms, grouped from the outermost scope inwards; vectors and the constant last."""

        def rank(term: tuple[Monomial, int]) -> tuple[bool, bool, int]:
            part = dims.from_term(*term)
            return not term[0], dims.lanes(part) > 1, self._level(part)

        groups = itertools.groupby(sorted(dims.terms(dim), key=rank), rank)
        return [dims.from_terms(group) for _, group in groups]

    def _once(self, dim: Dim, make: Callable[..., ir.Value], *arguments: object) -> ir.Value:
        scope = self._scopes[self._level(dim)]
        if dim not in scope.known:
            scope.known[dim] = make(scope.builder, *arguments)
        return scope.known[dim]

    def _term(self, monomial: Monomial, coefficient: int) -> ir.Value:
        product: Dim = coefficient
        result = self._constant(coefficient)
        for atom in sorted(monomial, key=lambda atom: self._level(dims.of(atom))):
            factor, plain, product = self._atom(atom), product == 1, product * dims.of(atom)
            result = factor if plain else self._once(product, self.combine, "mul", result, factor)
        return result

    def _constant(self, number: int) -> ir.Value:
        return INT64((number + (1 << 63)) % (1 << 64) - (1 << 63))

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Symbol):
            if atom.lanes > 1 and atom not in self._symbols:  # the lane number
                return ir.VectorType(INT64, atom.lanes)(list(range(atom.lanes)))
            return self._symbols[atom]
        if known := self._scopes[self._level(dim := dims.of(atom))].known.get(dim):
            return known
        left, right, function = self.value(atom.left), self.value(atom.right), atom.function
        if function == "//":
            function = "udiv" if dims.bounds(atom.left)[0] >= 0 else "floordiv"
            if not isinstance(atom.right, int):  # hoisted, it may run where a size is zero
                scope = self._scopes[self._level(atom.right)]
                right = self.combine(scope.builder, "max", right, INT64(1))
        return self._once(dim, self.combine, function, left, right)

    def combine(self, builder: ir.IRBuilder, function: str, a: ir.Value, b: ir.Value) -> ir.Value:
        lanes = max(lanes_of(a), lanes_of(b))
        a, b = splat(builder, a, lanes), splat(builder, b, lanes)
        if function in ("min", "max"):
            return call(builder, f"llvm.s{function}", a.type, [a, b], a.type)
        if function == "floordiv":  # for negative a, it is the complement of ~a // b
            sign = builder.ashr(a, splat(builder, INT64(63), lanes))
            return builder.xor(builder.udiv(builder.xor(a, sign), b), sign)
        result = getattr(builder, function)(a, b)
        if function == "udiv" and lanes == 1 and not isinstance(b, ir.Constant):
            # If LLVM sees a division in an address, it recomputes that address in the inner loop.
            return _hidden(builder, result)
        return result


class CheckedIndices(Indices):
    """Also notes whether a size has overflowed. For code with no loops."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        super().__init__(builder)
        self.overflowed: ir.Value = BIT(0)

    def _constant(self, number: int) -> ir.Value:
        if abs(number) >> 63:
            self.overflowed = BIT(1)
        return super()._constant(number)

    def combine(self, builder: ir.IRBuilder, function: str, a: ir.Value, b: ir.Value) -> ir.Value:
        if function not in ("add", "mul"):
            return super().combine(builder, function, a, b)
        result = getattr(builder, f"s{function}_with_overflow")(a, b)
        self.overflowed = builder.or_(self.overflowed, builder.extract_value(result, 1))
        return builder.extract_value(result, 0)
