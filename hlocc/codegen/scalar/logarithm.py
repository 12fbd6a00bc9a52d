"""The logarithm, and the functions that are built on it, in f32 and f64."""

import math
from fractions import Fraction

from hlocc.codegen.builder import Value
from hlocc.codegen.scalar.constants import LN2, LOG
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.scalar.exponential import LOG2E, precise_exp
from hlocc.codegen.scalar.floats import (
    Extended,
    absolute,
    approximate,
    copysign,
    fma,
    format_of,
    is_finite,
    polynomial,
    power_of_two,
    reciprocal,
    sign_bit,
    split,
    split_normal,
    sqrt,
    trunc,
)

HUGE = 2.0**30  # Beyond this, 1 is lost beside x^2, even in f64.


def _log1p_near_zero(f: Value) -> Value:
    """log(1 + f) = 2 atanh(s) for s = f / (2 + f). Its first term is written f - s f, so that s need not be exact."""
    s = f * reciprocal(f + 2)
    square = s * s
    return fma(s, fma(square, fma(square, polynomial(square, LOG), 2 / 3), -f), f)


def _with_special_values(x: Value, logarithm: Value) -> Value:
    """The logarithm given where x is positive and finite, and the right one elsewhere."""
    return (x > 0).select((x < math.inf).select(logarithm, x), x.eq(0).select(-math.inf, x.like(math.nan)))


def log(x: Value) -> Value:
    mantissa, exponent = split(x)
    return _with_special_values(x, fma(convert(exponent, x.dtype), float(LN2), _log1p_near_zero(mantissa - 1)))


def log2(x: Value) -> Value:
    mantissa, exponent = split(x)
    return _with_special_values(x, fma(_log1p_near_zero(mantissa - 1), LOG2E, convert(exponent, x.dtype)))


def coarse_log2(x: Value) -> Value:
    return approximate("lg2", x, subnormals=True)


def coarse_log(x: Value) -> Value:
    return coarse_log2(x) * float(LN2)


def log1p(x: Value) -> Value:
    total = x + 1
    mantissa, exponent = split_normal(total)
    scale = power_of_two(-exponent, x.dtype)
    excess = (x < HUGE * HUGE).select(fma(x, scale, scale - 1), mantissa - 1)  # With the bits that the sum lost.
    logarithm = fma(convert(exponent, x.dtype), float(LN2), _log1p_near_zero(excess))
    return total.eq(1).select(x, _with_special_values(total, logarithm))


def asinh(x: Value) -> Value:
    size = absolute(x)
    return copysign(_log_of_double(size, fma(size, size / (sqrt(fma(x, x, 1)) + 1), size)), x)


def acosh(x: Value) -> Value:
    excess = x - 1
    return (x < 1).select(math.nan, _log_of_double(x, excess + sqrt(fma(excess, excess, excess * 2))))


def _log_of_double(x: Value, excess: Value) -> Value:
    """log(1 + excess), where that tends to log(2 x) and may overflow on the way."""
    huge = x > HUGE
    logarithm = log1p(huge.select(x - 1, excess))
    return huge.select(logarithm + float(LN2), logarithm)


def atanh(x: Value) -> Value:
    size = absolute(x)
    return copysign(log1p(size * 2 / (1 - size)) * 0.5, x)


def _precise_log(x: Value) -> Extended:
    mantissa, exponent = split(x)
    f = mantissa - 1
    inverse = reciprocal(f + 2)
    estimate = f * inverse
    s = Extended(estimate, fma(-estimate, f, fma(estimate, -2, f)) * inverse)
    square = s * s
    series = Extended.constant(Fraction(2, 3), x) + (square.high + square.low) * polynomial(square.high, LOG)
    near_one = Extended(s.high * 2, s.low * 2) + square * s * series
    total = Extended.constant(LN2, x) * convert(exponent, x.dtype) + near_one
    return Extended(_with_special_values(x, total.high), total.low)


def power(x: Value, y: Value) -> Value:
    """exp(y log|x|), with the exponent at twice the precision, and C's special cases."""
    size = absolute(x)
    exponent = _precise_log(size) * y
    in_range = absolute(exponent.high) < format_of(x.dtype).bias
    result = precise_exp(exponent.high, in_range.select(exponent.low, 0))
    integral, half = trunc(y).eq(y), y * 0.5
    result = (size.eq(1) & integral).select(1, result)
    result = (sign_bit(x) & integral & trunc(half).ne(half)).select(-result, result)
    result = ((x < 0) & is_finite(x) & ~integral).select(math.nan, result)
    return (x.eq(1) | y.eq(0)).select(1, result)
