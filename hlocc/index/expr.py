"""Integer expressions with known bounds, kept in a normal form: a constant plus multiples of atoms.

Expressions are interned, so equal forms are one object and cost nothing to compare or to use as keys.
"""

import math
import zlib
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import cached_property
from typing import Any, Self
from weakref import WeakValueDictionary

from hlocc.ir.graph import Instruction
from hlocc.support.memo import memo

_INTERNED: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()


class Term:
    """What atoms and sums have in common."""

    lo: int  # Both bounds are inclusive, and hold wherever the guards do.
    hi: int
    digits: frozenset["Digit"]
    guards: tuple["Within", ...] = ()
    lookups: tuple["Lookup", ...] = ()
    depth = 0  # Of parts within parts.
    order: int  # A hash of the form alone, so that terms sort alike in every run.

    @classmethod
    def of(cls, *fields: Any) -> Self:
        term: Self | None = _INTERNED.get((cls, *fields))
        if term is None:
            term = _INTERNED[cls, *fields] = cls(*fields)
        return term

    def _derive(self, parts: Iterable["Term"], *numbers: int) -> None:
        depth, orders = 0, list(numbers)
        digits: frozenset[Digit] = frozenset()
        guards: tuple[Within, ...] = ()
        lookups: tuple[Lookup, ...] = ()
        for part in parts:
            depth, digits = max(depth, part.depth), digits | part.digits
            guards, lookups = guards + part.guards, lookups + part.lookups
            orders.append(part.order)
        self.depth, self.digits, self.order = depth + 1, digits, hash(tuple(orders))
        self.guards, self.lookups = guards and tuple(dict.fromkeys(guards)), lookups and tuple(dict.fromkeys(lookups))


class Atom(Term):
    @cached_property
    def expr(self) -> "Expr":
        return Expr.of(((self, 1),), 0)


class Level(IntEnum):
    BLOCK = 0
    THREAD = 1
    LOOP = 2
    REGISTER = 3  # Unrolled: a thread holds a value for each of the digit's values.


class Digit(Atom):
    """A variable in `range(size)`. A block or thread digit is `id // stride % size` of the block's or thread's id."""

    def __init__(self, level: Level, name: str, size: int, stride: int) -> None:
        self.level, self.name, self.size, self.stride = level, name, size, stride
        self.lo, self.hi, self.digits = 0, size - 1, frozenset([self])
        self.order = hash((int(level), zlib.crc32(name.encode()), size, stride))

    @cached_property
    def expr(self) -> "Expr":
        return Expr.of(((self, 1),), 0) if self.size > 1 else ZERO

    def __repr__(self) -> str:
        return self.name


class Quotient(Atom):
    def __init__(self, dividend: "Expr", divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        self.lo, self.hi = dividend.lo // divisor, dividend.hi // divisor
        self._derive([dividend], 1, divisor)

    def __repr__(self) -> str:
        return f"({self.dividend}) // {self.divisor}"


class Remainder(Atom):
    def __init__(self, dividend: "Expr", divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        self.lo, self.hi = 0, divisor - 1
        self._derive([dividend], 2, divisor)

    def __repr__(self) -> str:
        return f"({self.dividend}) % {self.divisor}"


class Within(Atom):
    """A value that matters only where it is in `range(size)`; also the condition that it is, a guard.

    An index carries its guards with it, so a load knows its own mask, and the simplifier may use the narrower bounds.
    """

    def __init__(self, value: "Expr", size: int) -> None:
        self.value, self.size = value, size
        self.never = value.hi < 0 or value.lo >= size
        self.lo, self.hi = (0, 0) if self.never else (max(value.lo, 0), min(value.hi, size - 1))
        self._derive([value], 3, size)
        self.guards += (self,)

    def __repr__(self) -> str:
        return f"within({self.value}, {self.size})"


class Lookup(Atom):
    """An element of an integer array, clamped to the bounds."""

    def __init__(self, node: Instruction, at: "Index", lo: int, hi: int) -> None:
        self.node, self.at, self.lo, self.hi = node, at, lo, hi
        self._derive(at, 4, lo, hi)
        self.guards, self.lookups = (), (self,)  # Whatever a masked load gives, clamping makes it safe.

    def __repr__(self) -> str:
        return f"{self.node.name}{list(self.at)}"


class Expr(Term):
    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        self.terms, self.constant = terms, constant
        self.lo = self.hi = constant
        for atom, scale in terms:
            self.lo += scale * (atom.lo if scale > 0 else atom.hi)
            self.hi += scale * (atom.hi if scale > 0 else atom.lo)
        atoms, scales = zip(*terms) if terms else ((), ())
        self._derive(atoms, constant, *scales)

    def __add__(self, other: "Expr | int") -> "Expr":
        return _added(self, other)

    def __sub__(self, other: "Expr | int") -> "Expr":
        return self + other * -1

    def __mul__(self, factor: int) -> "Expr":
        return self if factor == 1 else _scaled(self, factor)

    def __floordiv__(self, divisor: int) -> "Expr":
        return self if divisor == 1 else _quotient(self, divisor)

    def __mod__(self, divisor: int) -> "Expr":
        return ZERO if divisor == 1 else _remainder(self, divisor)

    def within(self, size: int) -> "Expr":
        return self if self.lo >= 0 and self.hi < size else Within.of(self, size).expr

    def __repr__(self) -> str:
        parts = [f"{atom}" if scale == 1 else f"{atom} * {scale}" for atom, scale in self.terms]
        return " + ".join(parts + [str(self.constant)] * (self.constant != 0 or not parts))


Index = tuple[Expr, ...]


def guards_of(terms: Iterable[Term]) -> tuple[Within, ...]:
    return tuple({guard: None for term in terms for guard in term.guards})


def digits_of(terms: Iterable[Term]) -> frozenset[Digit]:
    return frozenset().union(*[term.digits for term in terms])


ZERO = Expr.of((), 0)


def _sum(scales: Mapping[Atom, int], constant: int) -> Expr:
    terms = [term for term in scales.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: (-abs(term[1]), term[0].order))
    return Expr.of(tuple(terms), constant)


def combination(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """The sum of the parts, each times its factor."""
    scales: dict[Atom, int] = {}
    for part, factor in parts:
        constant += part.constant * factor
        for atom, scale in part.terms:
            scales[atom] = scales.get(atom, 0) + scale * factor
    return _sum(scales, constant)


@memo
def _added(value: Expr, other: Expr | int) -> Expr:
    if isinstance(other, int):
        return Expr.of(value.terms, value.constant + other)
    return combination([(value, 1), (other, 1)])


@memo
def _scaled(value: Expr, factor: int) -> Expr:
    return combination([(value, factor)])


@memo
def _split(value: Expr, unit: int) -> tuple[Expr, Expr]:
    """High and low such that `value == high * unit + low`, with all evident multiples in high."""
    high = {atom: scale // unit for atom, scale in value.terms if scale % unit == 0}
    low = _sum({atom: scale for atom, scale in value.terms if scale % unit}, value.constant)
    carry = low.lo // unit
    return _sum(high, carry), low - carry * unit


def _split_at_factor(value: Expr, divisor: int) -> tuple[Expr, Expr, int] | None:
    """As `_split`, at a factor of the divisor that the low part stays under."""
    unit = divisor
    for _, scale in value.terms:
        if (unit := math.gcd(unit, scale)) == 1:
            break
        high, low = _split(value, unit)
        if low.hi < unit:
            return high, low, unit
    return None


@memo
def _quotient(value: Expr, divisor: int) -> Expr:
    whole, rest = _split(value, divisor)
    if rest.hi < divisor:
        return whole
    if parts := _split_at_factor(rest, divisor):
        high, _, unit = parts
        return whole + high // (divisor // unit)
    match rest.terms:
        case [(Quotient() as inner, 1)]:
            return whole + (inner.dividend + rest.constant * inner.divisor) // (inner.divisor * divisor)
        case [(Remainder() as inner, 1)] if inner.divisor % divisor == 0 and rest.constant == 0:
            return whole + inner.dividend // divisor % (inner.divisor // divisor)
    return whole + Quotient.of(rest, divisor).expr


@memo
def _remainder(value: Expr, divisor: int) -> Expr:
    _, rest = _split(value, divisor)
    if rest.hi < divisor:
        return rest
    if parts := _split_at_factor(rest, divisor):
        high, low, unit = parts
        return high % (divisor // unit) * unit + low
    match rest.terms:
        case [(Remainder() as inner, 1)] if inner.divisor % divisor == 0:
            return (inner.dividend + rest.constant) % divisor
    return Remainder.of(rest, divisor).expr


def _rejoined(value: Expr) -> Expr | None:
    """The value with one remainder joined to the digits above it, if the sum has them."""
    scales = dict(value.terms)
    remainders = [atom for atom in scales if isinstance(atom, Remainder)]
    for low in remainders:
        scale, above = scales[low], low.dividend // low.divisor
        step = scale * low.divisor
        if all(scales.get(atom) == factor * step for atom, factor in above.terms):
            return combination([(value, 1), (low.expr, -scale), (above, -step), (low.dividend, scale)])
        for high in remainders:
            if scales[high] == step and high.expr is above % high.divisor:
                joined = low.dividend % (low.divisor * high.divisor)
                return combination([(value, 1), (low.expr, -scale), (high.expr, -step), (joined, scale)])
    return None


@memo
def linearize(at: Index, dims: tuple[int, ...]) -> Expr:
    """The row-major position of an index."""
    position = combination([(value, math.prod(dims[d + 1 :])) for d, value in enumerate(at)])
    while joined := _rejoined(position):
        position = joined
    return position


@memo
def delinearize(position: Expr, dims: tuple[int, ...]) -> Index:
    # The top digit is taken modulo its size too: bounds can be looser than the truth, and an index must be in range.
    return tuple(position // math.prod(dims[d + 1 :]) % size for d, size in enumerate(dims))


@memo
def unguarded(value: Expr) -> Expr:
    """Equal to the value wherever its guards hold, and simplified across them."""
    if not value.guards:
        return value
    return combination([(_unguarded_atom(atom), scale) for atom, scale in value.terms], value.constant)


def _unguarded_atom(atom: Atom) -> Expr:
    match atom:
        case Within():
            return unguarded(atom.value)
        case Quotient():
            return unguarded(atom.dividend) // atom.divisor
        case Remainder():
            return unguarded(atom.dividend) % atom.divisor
    return atom.expr


def step_of(value: Expr, digit: Digit) -> int:
    """How the value changes as the digit goes from 0 to 1, while other digits and all looked-up data are 0."""
    return evaluate(value, ((digit, 1),)) - evaluate(value, ())


@memo  # Each reshape uses its position several times, so a plain walk would be exponential.
def evaluate(term: Term, point: tuple[tuple[Digit, int], ...]) -> int:
    """The value at a point, taking other digits and all looked-up data as 0."""
    match term:
        case Expr():
            return term.constant + sum([scale * evaluate(atom, point) for atom, scale in term.terms])
        case Digit():
            return dict(point).get(term, 0)
        case Quotient():
            return evaluate(term.dividend, point) // term.divisor
        case Remainder():
            return evaluate(term.dividend, point) % term.divisor
        case Within():
            return evaluate(term.value, point)
    return 0


@memo
def substituted(value: Expr, digit: Digit, replacement: Expr) -> Expr:
    """The replacement must lie in the digit's range."""
    if digit not in value.digits:
        return value
    parts = [(_substituted_atom(atom, digit, replacement), scale) for atom, scale in value.terms]
    return combination(parts, value.constant)


def _substituted_atom(atom: Atom, digit: Digit, replacement: Expr) -> Expr:
    match atom:
        case Within():
            return Within.of(substituted(atom.value, digit, replacement), atom.size).expr
        case Quotient():
            return substituted(atom.dividend, digit, replacement) // atom.divisor
        case Remainder():
            return substituted(atom.dividend, digit, replacement) % atom.divisor
        case Lookup():
            at = tuple(substituted(i, digit, replacement) for i in atom.at)
            return Lookup.of(atom.node, at, atom.lo, atom.hi).expr
    return replacement if atom is digit else atom.expr
