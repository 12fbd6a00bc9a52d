"""What one thread holds of an array: a value for each setting of some register digits."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from hlocc.index.digits import at_level
from hlocc.index.expr import Digit, Level, Term, digits_of
from hlocc.support.memo import memo

T = TypeVar("T")
Point = Mapping[Digit, int]  # Digits that it leaves out are 0.


def registers(terms: Iterable[Term]) -> tuple[Digit, ...]:
    return _registers(tuple(terms))


@memo
def _registers(terms: tuple[Term, ...]) -> tuple[Digit, ...]:
    return at_level(digits_of(terms), Level.REGISTER)


@memo
def points(digits: tuple[Digit, ...]) -> tuple[Point, ...]:
    return tuple(dict(zip(digits, values)) for values in itertools.product(*(range(digit.size) for digit in digits)))


@dataclass(slots=True)
class Tile(Generic[T]):
    """It leaves out the digits that it does not vary with, so a broadcast value is computed once."""

    digits: tuple[Digit, ...]
    values: list[T]  # In the order of `points(digits)`.

    @staticmethod
    def of(digits: tuple[Digit, ...], value: Callable[[Point], T]) -> "Tile[T]":
        return Tile(digits, [value(point) for point in points(digits)])

    def __getitem__(self, point: Point) -> T:
        position = 0
        for digit in self.digits:
            position = position * digit.size + point.get(digit, 0)
        return self.values[position]


def each(function: Callable[..., T], *tiles: Tile[Any]) -> Tile[T]:
    """Apply a function point by point."""
    digits = registers(digit for tile in tiles for digit in tile.digits)
    spread = (tile.values if tile.digits == digits else [tile[point] for point in points(digits)] for tile in tiles)
    return Tile(digits, [function(*values) for values in zip(*spread)])
