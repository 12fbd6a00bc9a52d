"""The steps that floating-point routines are made of, for the types that the hardware has."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache

import ml_dtypes

from hlocc.codegen.builder import Value
from hlocc.ir.dtypes import DType, integer_type
from hlocc.support.frozen import frozen

Operand = Value | float


@frozen
class Format:
    exponent_bits: int
    mantissa_bits: int  # Without the leading one.
    bias: int


@cache
def format_of(dtype: DType) -> Format:
    facts = ml_dtypes.finfo(dtype.numpy)
    return Format(facts.nexp, facts.nmant, 1 - facts.minexp)


@cache
def pieces(number: Fraction, dtype: DType, count: int = 2) -> tuple[float, ...]:
    """Values of the type, the largest first, whose sum is the number to `count` times the precision."""
    head = float(dtype.numpy.type(float(number)))
    return (head,) if count == 1 else (head, *pieces(number - Fraction(head), dtype, count - 1))


def to_bits(x: Value, *, signed: bool = True) -> Value:
    return x.bitcast(integer_type(8 * x.dtype.bytes, signed=signed))


def intrinsic(name: str, x: Value, *others: Operand) -> Value:
    """An LLVM intrinsic whose arguments and result have one type."""
    suffix = x.dtype.spelling if x.dtype.is_float else f"i{x.dtype.bits}"
    return x.builder.call(f"llvm.{name}.{suffix}", x.dtype, x, *map(x.like, others))


def approximate(name: str, x: Value, *, subnormals: bool = False) -> Value:
    """The special function unit's estimate in f32. To keep subnormals costs about three more instructions."""
    return x.builder.asm(f"{name}.approx{'' if subnormals else '.ftz'}.f32 $0, $1;", [DType.F32], x)[0]


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return intrinsic("fma", a, b, c)


def absolute(x: Value) -> Value:
    return intrinsic("fabs", x)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def trunc(x: Value) -> Value:
    return intrinsic("trunc", x)


def copysign(magnitude: Operand, sign: Value) -> Value:
    return intrinsic("copysign", sign.like(magnitude), sign)


def is_nan(x: Value) -> Value:
    return x.ne(x)


def is_infinite(x: Value) -> Value:
    return absolute(x).eq(math.inf)


def is_finite(x: Value) -> Value:
    return absolute(x) < math.inf


def sign_bit(x: Value) -> Value:
    return to_bits(x) < 0


def at_most(x: Value, limit: float) -> Value:
    """Keeps a NaN. Only f32 has one instruction for that."""
    return intrinsic("minimum", x, limit) if x.dtype is DType.F32 else (x > limit).select(limit, x)


def at_least(x: Value, limit: float) -> Value:
    return intrinsic("maximum", x, limit) if x.dtype is DType.F32 else (x < limit).select(limit, x)


def ordered_magnitudes(x: Value, y: Value) -> tuple[Value, Value]:
    """The larger and the smaller of |x| and |y|. A NaN stays one of the two."""
    a, b = absolute(x), absolute(y)
    swap = a < b
    return swap.select(b, a), swap.select(a, b)


def reciprocal(x: Value) -> Value:
    """Within an ulp, where neither the argument nor the result is subnormal."""
    return approximate("rcp", x) if x.dtype is DType.F32 else 1 / x


def polynomial(x: Value, table: Mapping[DType, Sequence[float]]) -> Value:
    *lower, highest = table[x.dtype]
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def odd_polynomial(x: Value, table: Mapping[DType, Sequence[float]]) -> Value:
    """x + x^3 P(x^2), but for the sign of a zero."""
    square = x * x
    return fma(square * polynomial(square, table), x, x)


def nearest_integer(x: Value, factor: float) -> tuple[Value, Value]:
    """x * factor rounded, as a float and as an s32. Adding a large number rounds faster than converting does."""
    shifter = 1.5 * 2.0 ** format_of(x.dtype).mantissa_bits
    shifted = fma(x, factor, shifter)
    return shifted - shifter, (to_bits(shifted) - to_bits(x.like(shifter))).resize(DType.S32)


def power_of_two(exponent: Value, dtype: DType) -> Value:
    """For an integer exponent in the normal range."""
    form = format_of(dtype)
    return ((exponent + form.bias).resize(integer_type(dtype.bits, signed=True)) << form.mantissa_bits).bitcast(dtype)


def ldexp(x: Value, exponent: Value) -> Value:
    """x * 2^exponent for x near 1, in two steps so that the result may be subnormal or overflow."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def split_normal(x: Value) -> tuple[Value, Value]:
    """A positive normal x as m * 2^e, with m from sqrt(1/2) to sqrt(2) and e an s32."""
    width = format_of(x.dtype).mantissa_bits
    exponent = (to_bits(x) - to_bits(x.like(math.sqrt(0.5)))) >> width
    return (to_bits(x) - (exponent << width)).bitcast(x.dtype), exponent.resize(DType.S32)


def split(x: Value) -> tuple[Value, Value]:
    """As `split_normal`, for subnormals too."""
    form = format_of(x.dtype)
    tiny = x < 2.0 ** (1 - form.bias)
    mantissa, exponent = split_normal(tiny.select(x * 2.0**form.mantissa_bits, x))
    return mantissa, tiny.select(exponent - form.mantissa_bits, exponent)


@frozen
class Extended:
    """A number held to twice the precision, as a sum."""

    high: Value
    low: Value

    @staticmethod
    def constant(number: Fraction, model: Value) -> "Extended":
        return Extended(*map(model.like, pieces(number, model.dtype)))

    @staticmethod
    def product(a: Value, b: Value) -> "Extended":
        high = a * b
        return Extended(high, fma(a, b, -high))

    def __add__(self, other: "Extended | Value") -> "Extended":
        """The left side must be zero or the larger."""
        high, low = (other.high, self.low + other.low) if isinstance(other, Extended) else (other, self.low)
        total = self.high + high
        return Extended(total, self.high - total + high + low)

    def __mul__(self, other: "Extended | Value") -> "Extended":
        if isinstance(other, Extended):
            most = self * other.high
            return Extended(most.high, fma(self.high, other.low, most.low))
        most = Extended.product(self.high, other)
        return Extended(most.high, fma(self.low, other, most.low))
