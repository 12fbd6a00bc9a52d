"""Symbolic indices become instructions here, as late as possible: 32 bits wide wherever their bounds allow."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import repeat
from typing import TypeVar, cast

from hlocc.codegen.builder import Builder, Value
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.tile import Point, Tile, registers
from hlocc.index.expr import (
    ZERO,
    Atom,
    Digit,
    Expr,
    Index,
    Level,
    Lookup,
    Quotient,
    Remainder,
    Term,
    Within,
    evaluate,
    unguarded,
)
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.support.memo import memo

T = TypeVar("T")
Condition = Value | bool  # A bool where it is known at compile time.


def choose(condition: Condition, chosen: Value, otherwise: Value) -> Value:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return condition.select(chosen, otherwise)


def index_type(lo: int, hi: int) -> DType:
    return DType.S32 if lo >= -(2**31) and hi < 2**31 else DType.S64


@memo
def _separate(value: Expr) -> tuple[Expr, tuple[tuple[Atom, int], ...], int]:
    """The part that needs instructions, and the terms in register digits and the constant, which need none."""
    value = unguarded(value)
    unrolled = tuple((a, scale) for a, scale in value.terms if _is_unrolled(a))
    # What changes least comes first, so that its partial sums are shared and stay out of loops.
    computed = sorted((term for term in value.terms if term not in unrolled), key=lambda term: _volatility(term[0]))
    return Expr.of(tuple(computed), 0), unrolled, value.constant


def _is_unrolled(atom: Atom) -> bool:
    return not atom.lookups and all(digit.level is Level.REGISTER for digit in atom.digits)


def _value_at(atom: Atom, point: Point) -> int:
    if isinstance(atom, Digit):
        return point.get(atom, 0)
    return evaluate(atom, tuple((digit, point.get(digit, 0)) for digit in registers([atom])))


def _volatility(atom: Atom) -> tuple[bool, bool]:
    levels = {digit.level for digit in atom.digits}
    return Level.LOOP in levels, Level.REGISTER in levels


class Indices:
    def __init__(
        self,
        builder: Builder,
        block: Value,
        blocks: int,
        threads: int,
        read: Callable[[Instruction, Index], Tile[Value]],
    ) -> None:
        self.builder, self._read = builder, read
        thread = builder.call("llvm.nvvm.read.ptx.sreg.tid.x", DType.S32)
        self._ids = {Level.BLOCK: (block, blocks), Level.THREAD: (thread, threads)}
        self.assumed: frozenset[Within] = frozenset()  # Guards that are known to hold.

    def shared_by(self, name: Hashable, term: Term, point: Point, emit: Callable[[], T]) -> T:
        """Emit something once for all the points at which the term has one value."""
        return self.builder.memoised((name, term, *map(point.get, registers((term,)), repeat(0))), emit)

    def bind(self, digit: Digit, value: Value) -> None:
        """Give a loop digit its value until the innermost open scope closes."""
        assert not any(digit in scope for scope in self.builder.scopes), "what is known of it would be stale"
        self.builder.scopes[-1][digit] = value

    @contextmanager
    def blocks(self, grid: int) -> Iterator[None]:
        """Go through the schedule's blocks that fall to this one, where only `grid` were launched."""
        first, count = self._ids[Level.BLOCK]
        turns = (_unsigned(count + grid - 1 - first) / grid).bitcast(DType.S32) if count % grid else count // grid
        with self.builder.loop(turns) as turn:
            self._ids[Level.BLOCK] = first + turn * grid, count
            yield
        self._ids[Level.BLOCK] = first, count

    @contextmanager
    def each(self, digit: Digit) -> Iterator[None]:
        """As `loop`, but what a single trip computes stays known."""
        with self.loop(digit) if digit.size > 1 else nullcontext():
            yield

    @contextmanager
    def loop(self, digit: Digit, first: Expr = ZERO, end: Expr | None = None) -> Iterator[None]:
        """Run through the values of a loop digit."""
        count = (ZERO + digit.size if end is None else end) - first
        with self.builder.loop(self.value(count, {}) if count.terms else count.constant) as trip:
            self.bind(digit, trip if first is ZERO else trip + self.value(first, {}, trip.dtype))
            yield

    def split(self, value: Expr, point: Point) -> tuple[Expr, int]:
        """The value at a point, as a part to compute and a constant."""
        computed, unrolled, constant = _separate(value)
        return computed, constant + sum([scale * _value_at(atom, point) for atom, scale in unrolled])

    def value(self, value: Expr, point: Point, dtype: DType | None = None) -> Value:
        computed, constant = self.split(value, point)
        dtype = dtype or index_type(computed.lo + constant, computed.hi + constant)
        total = self._sum(computed, point, dtype)
        return total + constant if constant else total

    def holds(self, guards: Iterable[Within], point: Point) -> Condition:
        """Whether all the guards hold."""
        result: Condition = True
        for guard in guards:
            if guard in self.assumed:
                continue
            holds = self.shared_by("holds", guard, point, partial(self._holds, guard, point))
            if holds is False:
                return False
            if holds is not True:
                result = result & holds if isinstance(result, Value) else holds
        return result

    def _holds(self, guard: Within, point: Point) -> Condition:
        computed, constant = self.split(guard.value, point)
        lo, hi = computed.lo + constant, computed.hi + constant
        if hi < 0 or lo >= guard.size:
            return False
        if lo >= 0 and hi < guard.size:
            return True
        dtype = index_type(
            min(lo, computed.lo, guard.size - constant), max(hi, computed.hi, guard.size - constant, guard.size)
        )
        if lo >= 0:
            return self._sum(computed, point, dtype) < guard.size - constant
        return _unsigned(self.value(guard.value, point, dtype)) < guard.size

    def _sum(self, value: Expr, point: Point, dtype: DType) -> Value:
        def emit() -> Value:
            *others, (atom, scale) = value.terms
            term = self.shared_by("atom", atom, point, lambda: self._atom(atom, point)).resize(dtype)
            term = term * scale if scale != 1 else term
            return self._sum(Expr.of(tuple(others), 0), point, dtype) + term if others else term

        return self.shared_by(dtype, value, point, emit) if value.terms else self.builder.constant(0, dtype)

    def _atom(self, atom: Atom, point: Point) -> Value:
        match atom:
            case Digit(level=Level.LOOP):
                return cast(Value, next(scope[atom] for scope in reversed(self.builder.scopes) if atom in scope))
            case Digit():
                identifier, count = self._ids[atom.level]
                digit = _unsigned(identifier) / atom.stride
                return (digit % atom.size if atom.stride * atom.size < count else digit).bitcast(DType.S32)
            case Quotient() | Remainder():
                dtype = index_type(0, max(atom.dividend.hi, atom.divisor))
                dividend = _unsigned(self.value(atom.dividend, point, dtype))
                result = dividend / atom.divisor if isinstance(atom, Quotient) else dividend % atom.divisor
                return result.bitcast(dtype)
            case Lookup():
                return _clamped(self._read(atom.node, atom.at)[point], atom.lo, atom.hi)
        raise AssertionError(f"{atom} has no value of its own")


def _unsigned(value: Value) -> Value:
    return value.bitcast(DType.U32 if value.dtype.bits == 32 else DType.U64)


def _clamped(value: Value, lo: int, hi: int) -> Value:
    dtype = index_type(lo, hi)
    if not value.dtype.is_signed:
        value = convert(value, DType.U32 if max(value.dtype.bits, dtype.bits) <= 32 else DType.U64)
        return (value < hi).select(value, hi).resize(dtype)
    value = value.resize(value.dtype if value.dtype.bits > dtype.bits else dtype)
    value = (value < hi).select(value, hi)
    return (value > lo).select(value, lo).resize(dtype)
