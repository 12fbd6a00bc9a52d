"""Digits for a schedule, and what can be proved about an address made of them."""

import math
from collections.abc import Iterable

from hlocc.index.expr import Digit, Expr, Level, Within, linearize, unguarded
from hlocc.support.memo import memo


@memo
def hardware_digits(level: Level, **sizes: int) -> tuple[Digit, ...]:
    """The digits of the block's or the thread's id, most significant first."""
    radices = list(sizes.values())
    return tuple(Digit.of(level, name, sizes[name], math.prod(radices[i + 1 :])) for i, name in enumerate(sizes))


@memo
def register_digit(name: str, size: int) -> Digit:
    return Digit.of(Level.REGISTER, name, size, 1)


@memo
def loop_digit(name: str, size: int) -> Digit:
    return Digit.of(Level.LOOP, name, size, 1)


@memo
def number(*digits: Digit) -> Expr:
    """The mixed-radix number with these digits, most significant first."""
    return linearize(tuple(digit.expr for digit in digits), tuple(digit.size for digit in digits))


def only_first(*digits: Digit) -> tuple[Within, ...]:
    """Guards that pick one of the threads that differ only in these digits."""
    return number(*digits).within(1).guards


def at_level(digits: Iterable[Digit], level: Level) -> tuple[Digit, ...]:
    return tuple(sorted((digit for digit in digits if digit.level is level), key=lambda digit: digit.order))


def _aligned_run(value: Expr, digit: Digit) -> int:
    """The value counts up by one with the digit, in runs this long that start at multiples of their length."""
    others = [(atom, scale) for atom, scale in value.terms if atom is not digit]
    if (digit, 1) not in value.terms or any(digit in atom.digits for atom, _ in others):
        return 1
    return math.gcd(digit.size, value.constant, *(scale for _, scale in others))


def vector_run(offset: Expr, guards: Iterable[Within], limit: int) -> tuple[Digit | None, int]:
    """A register digit along which elements can move as one aligned vector under one mask, and how many.

    The limit is a power of two.
    """
    return _vector_run(unguarded(offset), tuple(guards), limit)


@memo
def _vector_run(offset: Expr, guards: tuple[Within, ...], limit: int) -> tuple[Digit | None, int]:
    for digit in at_level(offset.digits, Level.REGISTER):
        width = math.gcd(limit, _aligned_run(offset, digit))
        for guard in guards:
            if digit in (value := unguarded(guard.value)).digits:
                width = math.gcd(width, _aligned_run(value, digit), guard.size)
        if width > 1:
            return digit, width
    return None, 1


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two_above(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def divisors(size: int) -> list[int]:
    """Rising."""
    low = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    return sorted({*low, *(size // n for n in low)})
