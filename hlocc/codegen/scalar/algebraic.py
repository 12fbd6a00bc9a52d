"""Signs, rounding, remainders and roots, in f32 and f64."""

import math

from hlocc.codegen.builder import Value
from hlocc.codegen.scalar import integers
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.scalar.floats import (
    absolute,
    approximate,
    copysign,
    fma,
    format_of,
    is_finite,
    ldexp,
    power_of_two,
    reciprocal,
    split,
    sqrt,
    trunc,
)
from hlocc.ir.dtypes import DType


def sign(x: Value) -> Value:
    return (absolute(x) > 0).select(copysign(1, x), x)


def round_half_away(x: Value) -> Value:
    whole = trunc(x)
    return (absolute(x - whole) >= 0.5).select(whole + copysign(1, x), whole)


def remainder(x: Value, y: Value) -> Value:
    """C's fmod, exactly: long division in which each digit is a quotient small enough for a float to hold."""
    builder, dividend, divisor = x.builder, absolute(x), absolute(y)
    digit_bits = format_of(x.dtype).mantissa_bits - 2
    defined = is_finite(x) & (divisor > 0)
    # Most quotients have one digit and skip the loop. The factor keeps the estimate from ever being too low.
    estimate = dividend * ((1 + 2.0 ** (1 - digit_bits)) / divisor)
    is_short = (dividend >= divisor) & (estimate < 2.0 ** (digit_bits - 3))
    first = is_short.select(_left_over(dividend, divisor, estimate), dividend)
    rest, going = builder.variable(first), builder.variable(defined & (first >= divisor))
    with builder.repeat_while(going):
        (mantissa, exponent), (_, reached) = split(divisor), split(rest.value)
        multiple = ldexp(mantissa, integers.maximum(exponent, reached - digit_bits))
        rest.value = _left_over(rest.value, multiple, rest.value / multiple)
        going.value = rest.value >= divisor
    return defined.select(copysign(rest.value, x), math.nan)


def _left_over(dividend: Value, divisor: Value, quotient: Value) -> Value:
    """The quotient's whole part may be too high by one."""
    left = fma(-trunc(quotient), divisor, dividend)
    return (left < 0).select(left + divisor, left)


def rsqrt(x: Value) -> Value:
    return approximate("rsqrt", x, subnormals=True) if x.dtype is DType.F32 else 1 / sqrt(x)


def cbrt(x: Value) -> Value:
    size = absolute(x)
    mantissa, exponent = split(size)
    third = exponent / 3
    cube = mantissa * power_of_two(exponent - third * 3, x.dtype)
    root = convert(approximate("ex2", approximate("lg2", convert(cube, DType.F32)) * (1 / 3)), x.dtype)
    for _ in range(1 if x.dtype is DType.F32 else 2):  # Newton's steps, from 20 good bits.
        square = root * root
        root = fma(fma(square, root, -cube), reciprocal(square * -3), root)
    return (is_finite(x) & (size > 0)).select(copysign(root * power_of_two(third, x.dtype), x), x)
