"""The exponential, and the functions that are built on it, in f32 and f64."""

import math
from collections.abc import Callable

from hlocc.codegen.builder import Value
from hlocc.codegen.scalar.constants import ERF, ERFC, EXP, LN2, TANH
from hlocc.codegen.scalar.floats import (
    absolute,
    approximate,
    at_least,
    at_most,
    copysign,
    fma,
    format_of,
    ldexp,
    nearest_integer,
    odd_polynomial,
    pieces,
    polynomial,
    power_of_two,
    reciprocal,
)
from hlocc.ir.dtypes import DType

LOG2E = float(1 / LN2)
NEGLIGIBLE = 40.0  # Beyond this, exp(-x) is lost beside 1, even in f64.
ERF_IS_ONE = {DType.F32: 4.0, DType.F64: 6.0}


def _clamped(x: Value) -> Value:
    """Limited to where exp and exp2 have long since overflowed or vanished."""
    limit = 1.3 * format_of(x.dtype).bias
    return at_most(at_least(x, -limit), limit)


def _expm1_near_zero(r: Value) -> Value:
    return fma(r * r, polynomial(r, EXP), r)


def _reduced(x: Value, low: Value | None = None) -> tuple[Value, Value]:
    """(m, n) such that exp(x + low) = (1 + m) 2^n."""
    x = _clamped(x)
    multiple, exponent = nearest_integer(x, LOG2E)
    ln2_high, ln2_low = pieces(LN2, x.dtype)
    r = fma(multiple, -ln2_high, x)
    r = fma(multiple, -ln2_low, r) if low is None else r + fma(multiple, -ln2_low, low)
    return _expm1_near_zero(r), exponent


def precise_exp(x: Value, low: Value | None = None, *, halved: bool = False) -> Value:
    """exp(x + low), or half of it, without the hardware's estimate."""
    excess, exponent = _reduced(x, low)
    return ldexp(excess + 1, exponent - int(halved))


def exp(x: Value) -> Value:
    if x.dtype is DType.F64:
        return precise_exp(x)
    x = _clamped(x)
    power = x * LOG2E
    ln2_high, ln2_low = pieces(LN2, x.dtype)
    missed = fma(power, -ln2_low, fma(power, -ln2_high, x))  # What rounding the product lost.
    return exp2(power) * (missed + 1)


def coarse_exp(x: Value) -> Value:
    return exp2(x * LOG2E)


def exp2(x: Value) -> Value:
    if x.dtype is DType.F32:
        return approximate("ex2", x, subnormals=True)
    x = _clamped(x)
    whole, exponent = nearest_integer(x, 1)
    return ldexp(_expm1_near_zero((x - whole) * float(LN2)) + 1, exponent)


def expm1(x: Value) -> Value:
    overflowed = (format_of(x.dtype).bias + 1.4) * float(LN2)
    excess, exponent = _reduced(at_most(at_least(x, -NEGLIGIBLE), overflowed))
    half_scale = power_of_two(exponent - 1, x.dtype)  # The whole scale can overflow where the result does not.
    return (absolute(x) < math.exp(-NEGLIGIBLE)).select(x, fma(excess, half_scale, half_scale - 0.5) * 2)


def logistic(x: Value, exponential: Callable[[Value], Value] = exp) -> Value:
    small = exponential(-absolute(x))
    upper = reciprocal(small + 1)
    return (x < 0).select(small * upper, upper)


def coarse_logistic(x: Value) -> Value:
    return logistic(x, coarse_exp)


def _tanh_away_from_zero(x: Value) -> Value:
    grown = approximate("ex2", x * (2 * LOG2E)) if x.dtype is DType.F32 else exp(x * 2)
    return fma(reciprocal(grown + 1), -2, 1)


def tanh(x: Value) -> Value:
    size = absolute(x)
    return copysign((size < 0.75).select(odd_polynomial(size, TANH), _tanh_away_from_zero(size)), x)


def coarse_tanh(x: Value) -> Value:
    square = x * x
    return (square < 2**-8).select(x * fma(square, -1 / 3, 1), _tanh_away_from_zero(x))


def sinh(x: Value) -> Value:
    size = absolute(x)
    grown = expm1(size)
    return copysign((size < NEGLIGIBLE).select((grown + grown / (grown + 1)) * 0.5, precise_exp(size, halved=True)), x)


def cosh(x: Value) -> Value:
    half = precise_exp(absolute(x), halved=True)
    return fma(reciprocal(half), 0.25, half)


def erf(x: Value) -> Value:
    size = absolute(x)
    near = fma(polynomial(x * x, ERF), x, x)
    exponent = polynomial(at_most(size, ERF_IS_ONE[x.dtype]) - 1, ERFC)
    complement = approximate("ex2", exponent) if x.dtype is DType.F32 else exp2(exponent)
    return (size < 1).select(near, copysign(1 - complement, x))


def quick_exp(x: Value) -> Value:
    """For the weights of a softmax. Its error grows with the argument, to 63 ulps, and it flushes subnormals."""
    return approximate("ex2", x * LOG2E)
