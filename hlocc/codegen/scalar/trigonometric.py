"""The circular functions and their inverses, in f32 and f64."""

import math
from itertools import pairwise

from hlocc.codegen.builder import Value
from hlocc.codegen.scalar.constants import ATAN, COS, PI, SIN, TWO_OVER_PI
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.scalar.floats import (
    absolute,
    copysign,
    fma,
    format_of,
    is_finite,
    nearest_integer,
    odd_polynomial,
    ordered_magnitudes,
    pieces,
    polynomial,
    sign_bit,
    sqrt,
    to_bits,
)
from hlocc.codegen.scalar.integers import multiply_high
from hlocc.ir.dtypes import DType

# Up to here, pi/2 in three pieces is precise enough.
MODERATE = {DType.F32: 2.0**17, DType.F64: 2.0**30}


def _reduced(size: Value) -> tuple[Value, Value]:
    """(r, n) such that size = r + n pi/2 and |r| is about pi/4 at most. Only the last two bits of n count."""
    builder = size.builder
    multiple, turns = nearest_integer(size, 2 / math.pi)
    r = size
    for piece in pieces(PI / 2, size.dtype, 3):
        r = fma(multiple, -piece, r)
    angle, quadrant = builder.variable(r), builder.variable(turns)
    with builder.when((size > MODERATE[size.dtype]) & is_finite(size)):
        angle.value, quadrant.value = _reduced_exactly(size)
    return angle.value, quadrant.value


def _reduced_exactly(size: Value) -> tuple[Value, Value]:
    """Payne and Hanek's way: multiply the integer mantissa by just those bits of 2/pi that matter modulo 4."""
    form = format_of(size.dtype)
    bits = to_bits(size, signed=False).resize(DType.U64)
    mantissa = bits & (1 << form.mantissa_bits) - 1 | 1 << form.mantissa_bits
    offset = form.bias + form.mantissa_bits + 2 - 64  # Two bits stay before the point; the table starts a word early.
    first, second, third = _window((bits >> form.mantissa_bits) - offset, 2 * form.bias - offset)
    lower = mantissa * second + (carried := multiply_high(mantissa, third))
    upper = mantissa * first + multiply_high(mantissa, second) + (lower < carried).resize(DType.U64)
    fraction = (upper << 2).bitcast(DType.S64) >> 2
    quarter_turns = fma(convert(lower, DType.F64), 2.0**-64, convert(fraction, DType.F64))
    angle = convert(quarter_turns * (math.pi / 2 * 2.0**-62), size.dtype)
    return angle, (upper + (1 << 61) >> 62).resize(DType.S32)


def _window(start: Value, greatest_start: int) -> list[Value]:
    """Three words of 2/pi from a bit position. Selects find them, since a table would need memory."""
    words = [start.like(word) for word in (0, *TWO_OVER_PI)]
    for level in reversed(range((greatest_start // 64).bit_length())):
        step, moved = 1 << level, (start & 64 << level).ne(0)
        words = [moved.select(words[min(i + step, len(words) - 1)], words[i]) for i in range(step + 3)]
    shift = start & 63
    return [word << shift | following >> 1 >> 63 - shift for word, following in pairwise(words)]


def _near_zero(r: Value) -> tuple[Value, Value]:
    square = r * r
    return odd_polynomial(r, SIN), fma(square, polynomial(square, COS), 1)


def _turned_sine(sine: Value, cosine: Value, quadrant: Value) -> Value:
    """The sine of an angle that is so many quarter turns further on."""
    value = (quadrant & 1).ne(0).select(cosine, sine)
    return (quadrant & 2).ne(0).select(-value, value)


def sin_and_cos(x: Value) -> tuple[Value, Value]:
    r, quadrant = _reduced(absolute(x))
    near = _near_zero(r)
    return _turned_sine(*near, sign_bit(x).select(quadrant + 2, quadrant)), _turned_sine(*near, quadrant + 1)


def sin(x: Value) -> Value:
    return sin_and_cos(x)[0]


def cos(x: Value) -> Value:
    return sin_and_cos(x)[1]


def tan(x: Value) -> Value:
    sine, cosine = sin_and_cos(x)
    return sine / cosine


def atan2(y: Value, x: Value) -> Value:
    larger, smaller = ordered_magnitudes(x, y)
    ratio = larger.eq(smaller).select(convert(larger > 0, x.dtype), smaller / larger)  # Also two zeros or infinities.
    angle = odd_polynomial(ratio, ATAN)
    angle = (absolute(x) < absolute(y)).select(math.pi / 2 - angle, angle)
    return copysign(sign_bit(x).select(math.pi - angle, angle), y)


def asin(x: Value) -> Value:
    return atan2(x, sqrt(fma(-x, x, 1)))


def acos(x: Value) -> Value:
    return atan2(sqrt(fma(-x, x, 1)), x)
