"""Signs, rounding, remainders and roots, in f32 and f64."""

from hlocc.codegen.builder import Value
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.scalar.floats import (
    absolute,
    approximate,
    copysign,
    fma,
    format_of,
    intrinsic,
    is_finite,
    power_of_two,
    reciprocal,
    split,
    sqrt,
    to_bits,
    trunc,
)
from hlocc.ir.dtypes import DType

SPARE_BITS = 4  # Of a quotient in a remainder, which keep its error under a half.


def sign(x: Value) -> Value:
    return (absolute(x) > 0).select(copysign(1, x), x)


def round_half_away(x: Value) -> Value:
    whole = trunc(x)
    return (absolute(x - whole) >= 0.5).select(whole + copysign(1, x), whole)


def remainder(x: Value, y: Value) -> Value:
    """C's fmod, exactly: long division whose digits are so short that a rough quotient leaves an exact rest."""
    builder, dividend, divisor, form = x.builder, absolute(x), absolute(y), format_of(x.dtype)
    unit = split(divisor)[0] * 2.0 ** (SPARE_BITS - form.mantissa_bits)
    exponent_mask = (1 << form.exponent_bits) - 1 << form.mantissa_bits
    # An infinite dividend, a zero divisor or a NaN makes the rest a NaN, which ends the loop.
    rest, going = builder.variable(dividend), builder.variable(~(dividend < divisor))
    with builder.when(going.value), builder.repeat_at_least_once(going):
        candidate = (to_bits(rest.value) & exponent_mask).bitcast(x.dtype) * unit
        multiple = intrinsic("maximum", candidate, divisor)  # The divisor times a power of two.
        rest.value = fma(-intrinsic("rint", _rough_quotient(rest.value, multiple, y)), multiple, rest.value)
        going.value = absolute(rest.value) >= divisor
    return copysign((rest.value < 0).select(rest.value + divisor, rest.value), x)


def _rough_quotient(rest: Value, multiple: Value, y: Value) -> Value:
    """Within two ulps. A reciprocal will do where the divisor is known to be far from the ends of the range."""
    if rest.dtype is not DType.F32:
        return rest / multiple
    (quotient,) = rest.builder.asm("div.full.f32 $0, $1, $2;", [rest.dtype], rest, multiple)
    if not y.is_constant:
        return quotient
    return ((absolute(y) > 1e-30) & (absolute(y) < 1e30)).select(rest * reciprocal(multiple), quotient)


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
