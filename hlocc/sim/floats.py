"""Floating-point formats and rounding, built from the host's f32 and f64 arithmetic alone.

An operation that the host cannot round directly is computed as an f64 value plus the error of that value. From those
two, any narrower format and any direction can be rounded exactly once.
"""

from enum import Enum
from math import inf, nan

from hlocc.sim.native.values import F32, F64, S64, U32, U64, Type, Value, intrinsic, select
from hlocc.support.frozen import frozen


class Rounding(Enum):
    """Each with the LLVM intrinsic that rounds to an integer that way."""

    NEAREST = "rint"
    ZERO = "trunc"
    DOWN = "floor"
    UP = "ceil"
    AWAY = "round"  # To nearest, with ties away from zero.


ROUNDINGS = {"rn": Rounding.NEAREST, "rz": Rounding.ZERO, "rm": Rounding.DOWN, "rp": Rounding.UP}


@frozen
class Format:
    exponent_bits: int
    mantissa_bits: int
    bits: int
    has_infinity: bool = True

    @property
    def storage(self) -> Type:
        return Type("unsigned", self.bits)

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def sign(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def infinity(self) -> int:
        return ((1 << self.exponent_bits) - 1) << (self.bits - 1 - self.exponent_bits)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def largest(self) -> float:
        if self.has_infinity:
            return (2 - 2.0**-self.mantissa_bits) * 2.0**self.bias
        return (2 - 2.0 ** (1 - self.mantissa_bits)) * 2.0 ** (self.bias + 1)

    def decode(self, raw: Value) -> Value:
        """The number that the bits stand for, as f32 unless it is an f64."""
        if self is DOUBLE:
            return raw.view(F64)
        if self is TF32:
            return (raw & -(1 << 13)).view(F32)
        if self.exponent_bits == SINGLE.exponent_bits:
            return (U32(raw) << (32 - self.bits)).view(F32)
        magnitude = U32(raw) & (self.sign - 1)
        number = (magnitude << (23 - self.mantissa_bits)).view(F32) * 2.0 ** (SINGLE.bias - self.bias)
        if self.has_infinity:
            number = select(magnitude == self.infinity, inf, select(magnitude > self.infinity, nan, number))
        else:
            number = select(magnitude == self.sign - 1, nan, number)
        return select(raw >= self.sign, -number, number)

    def encode(self, x: Value) -> Value:
        """The bits of a number that this format holds exactly. Below f64, every NaN becomes the canonical one."""
        if self is DOUBLE:
            return F64(x).view(U64)
        x = F32(x)
        if self.exponent_bits == SINGLE.exponent_bits:
            raw = x.view(U32) >> (32 - self.bits)
        else:
            magnitude = (abs(x) * 2.0 ** (self.bias - SINGLE.bias)).view(U32) >> (23 - self.mantissa_bits)
            raw = select(abs(x) == inf, self.infinity, magnitude) | (x.view(U32) >> 31 << (self.bits - 1))
        return self.storage(select(is_nan(x), self.sign - 1, raw))

    def flush(self, x: Value) -> Value:
        return select(abs(x) < self.smallest_normal, x * 0.0, x)

    def round(self, x: Value, mode: Rounding = Rounding.NEAREST, error: Value | None = None) -> Value:
        """`x + error`, rounded to this format. Only the sign of the error matters: it is less than an ulp of f64."""
        if self is DOUBLE:
            return F64(x) if error is None else _round_double(x, error, mode)
        if error is not None:
            x = _round_to_odd(x, error)
        if self is SINGLE and (mode is Rounding.NEAREST or x.type.bits == 32):
            return F32(x)
        if self is BFLOAT and mode is Rounding.NEAREST and x.type.bits == 32:
            raw = x.view(U32)
            return select(is_nan(x), x, ((raw + 0x7FFF + (raw >> 16 & 1)) & 0xFFFF0000).view(F32))
        x = F64(x)
        ulp = self.ulp(x)
        inverse = ((2 * DOUBLE.bias << 52) - ulp.view(U64)).view(F64)
        rounded = intrinsic(mode.value, x * inverse) * ulp
        overflow = intrinsic("copysign", select(_stops_short(x, mode), self.largest, F64(inf)), x)
        return F32(select((abs(rounded) > self.largest) & (abs(x) != inf), overflow, rounded))

    def ulp(self, x: Value) -> Value:
        """The spacing of this format around an f64."""
        exponent = abs(x).view(U64) >> 52
        lowest = DOUBLE.bias + 1 - self.bias
        return ((select(exponent < lowest, lowest, exponent) - self.mantissa_bits) << 52).view(F64)


DOUBLE, SINGLE, TF32 = Format(11, 52, 64), Format(8, 23, 32), Format(8, 10, 32)
HALF, BFLOAT = Format(5, 10, 16), Format(8, 7, 16)
E5M2, E4M3 = Format(5, 2, 8), Format(4, 3, 8, has_infinity=False)


@frozen
class FloatType:
    """A PTX type: one number, or several side by side in a register."""

    format: Format
    count: int = 1

    @property
    def storage(self) -> Type:
        return Type("unsigned", self.format.bits * self.count)

    def unpack(self, raw: Value) -> list[Value]:
        return [self.format.decode(self.format.storage(raw >> n * self.format.bits)) for n in range(self.count)]

    def pack(self, numbers: list[Value]) -> Value:
        low, *high = (self.storage(self.format.encode(x)) for x in numbers)
        return low | high[0] << self.format.bits if high else low


FLOAT_TYPES = {
    "f64": FloatType(DOUBLE),
    "f32": FloatType(SINGLE),
    "f16": FloatType(HALF),
    "bf16": FloatType(BFLOAT),
    "f32x2": FloatType(SINGLE, 2),
    "f16x2": FloatType(HALF, 2),
    "bf16x2": FloatType(BFLOAT, 2),
}


def is_nan(x: Value) -> Value:
    return x != x


def is_negative(x: Value) -> Value:
    """Also of -0."""
    return x.view(Type("signed", x.type.bits)) < 0


def exact_sum(a: Value, b: Value, mode: Rounding) -> tuple[Value, Value]:
    """The nearest f64 to `a + b`, and its error."""
    total = -(-a - b) if mode is Rounding.DOWN else a + b  # Only downwards is `x - x` the negative zero.
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    overflowed = (abs(total) == inf) & (abs(a) < inf) & (abs(b) < inf)
    return total, select(overflowed, -total, error)


def _stops_short(x: Value, mode: Rounding) -> Value:
    """Whether `mode` takes `x` towards zero."""
    if mode in (Rounding.DOWN, Rounding.UP):
        return is_negative(x) ^ (mode is Rounding.DOWN)
    return (x == x) & (mode is Rounding.ZERO)


def _step(x: Value, towards: Value) -> Value:
    """The next f64 in the direction of the sign of `towards`."""
    return (x.view(S64) + select(is_negative(x) == is_negative(towards), S64(1), -1)).view(F64)


def _round_to_odd(x: Value, error: Value) -> Value:
    """Keeps in the last bit that the value is inexact, so that a second rounding to fewer bits is the only one."""
    return select((abs(error) > 0) & ((x.view(U64) & 1) == 0), _step(x, error), x)


def _round_double(x: Value, error: Value, mode: Rounding) -> Value:
    if mode is Rounding.NEAREST:
        return x
    exact_is_smaller = is_negative(x) != is_negative(error)
    return select((abs(error) > 0) & (exact_is_smaller == _stops_short(x, mode)), _step(x, error), x)
