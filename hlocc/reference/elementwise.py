"""Elementwise operations. Each computes in a type that is wide enough, then rounds once to its result's type."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import ml_dtypes
import numpy as np

from hlocc.ir.attrs import Array, Comparison, ReducePrecision
from hlocc.ir.dtypes import DType, integer_type
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.reference import complexes, numbers
from hlocc.reference.numbers import convert, from_bits, native, to_bits, type_of, widest
from hlocc.reference.values import cropped

Formula = Callable[..., Array]


def elementwise(node: Instruction, operands: Sequence[Array]) -> Array:
    """The operands may have more dimensions than the instruction says: that is how reducers run on whole arrays."""
    op, dtype = node.op, node.shape.dtype
    operands = cropped(operands)
    if op in _COMPLEX and any(x.dtype.kind == "c" for x in operands):
        result = _COMPLEX[op](*(x.astype(np.complex128) for x in operands))
    elif op in _MATH:
        result = _MATH[op](*map(widest, operands))
    elif op in _EXACT:
        result = _EXACT[op](*map(native, operands))
    else:
        result = _TYPED[op](node, *operands)
    return convert(np.asarray(result), dtype)


def _is_integer(x: Array) -> bool:
    return x.dtype.kind in "iub"


def _maximum(a: Array, b: Array) -> Array:
    larger: Array = np.maximum(a, b)
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, larger)) if a.dtype.kind == "f" else larger


def _minimum(a: Array, b: Array) -> Array:
    smaller: Array = np.minimum(a, b)
    return np.where((a == b) & np.signbit(a), a, np.where(a == b, b, smaller)) if a.dtype.kind == "f" else smaller


def _remainder(a: Array, b: Array) -> Array:
    if not _is_integer(a):
        return np.asarray(np.fmod(a, b))
    return np.where(b == 0, a, np.fmod(a, np.where((b == 0) | (b == -1), np.ones_like(b), b)))


def _divide(a: Array, b: Array) -> Array:
    if not _is_integer(a):
        return np.asarray(a / b)
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b)


def _power(base: Array, exponent: Array) -> Array:
    if not _is_integer(base):
        return np.where(exponent == 0, 1, np.power(base, exponent))
    wrapped = np.power(base.astype(np.uint64), exponent.astype(np.uint64))
    return np.where((exponent < 0) & (base != 1) & (base != -1), 0, wrapped)


def _sign(x: Array) -> Array:
    return np.where(x == 0, x, np.sign(x))


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _multiply(a: Array, b: Array) -> Array:
    return complexes.multiply(a, b) if a.dtype.kind == "c" else np.asarray(a * b)


def _logistic(x: Array) -> Array:
    return np.asarray(np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))))


def _fma_float64(a: float, b: float, c: float) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma(node: Instruction, *operands: Array) -> Array:
    a, b, c = map(widest, operands)
    if node.shape.dtype is DType.F64:
        return np.asarray(np.frompyfunc(_fma_float64, 3, 1)(a, b, c), np.float64)
    return numbers.sum_to_odd(a * b, c) if node.shape.dtype.is_float else a * b + c


def _mulhi(node: Instruction, a: Array, b: Array) -> Array:
    product = widest(a).astype(object) * widest(b).astype(object)
    return np.asarray(product >> node.shape.dtype.bits, widest(a).dtype)


def _shift(node: Instruction, x: Array, count: Array) -> Array:
    width = node.shape.dtype.bits
    count = to_bits(count).astype(np.uint64)
    bounded = np.minimum(count, width - 1)
    if node.op is Op.SHIFT_RIGHT_ARITHMETIC:
        signed = widest(from_bits(to_bits(x), integer_type(width, signed=True)))
        return np.asarray(signed >> bounded.astype(np.int64))
    shifted = to_bits(x) << bounded if node.op is Op.SHIFT_LEFT else to_bits(x) >> bounded
    return np.where(count < width, shifted, 0)


def _leading_zeros(node: Instruction, x: Array) -> Array:
    smeared: Array = to_bits(x).astype(np.uint64)
    for step in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> step
    return np.asarray(node.shape.dtype.bits - np.bitwise_count(smeared))


_DIRECTIONS: dict[str, Formula] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def _compare(node: Instruction, a: Array, b: Array) -> Array:
    how = node.attrs_as(Comparison)
    if a.dtype != b.dtype:
        a, b = widest(a), widest(b)
    key = numbers.order_key if how.total_order else native
    return _DIRECTIONS[how.direction](key(a), key(b))


def _select(node: Instruction, chosen: Array, on_true: Array, on_false: Array) -> Array:
    return np.where(chosen, convert(on_true, node.shape.dtype), convert(on_false, node.shape.dtype))


def _reduce_precision(node: Instruction, x: Array) -> Array:
    wanted, info = node.attrs_as(ReducePrecision), ml_dtypes.finfo(x.dtype)
    reduced = x
    if (dropped := info.nmant - wanted.mantissa_bits) > 0:
        bits = to_bits(x)
        bias = (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)  # Ties go to even.
        reduced = from_bits((bits + bias) >> dropped << dropped, type_of(x))
    result = widest(reduced)
    if wanted.exponent_bits < info.nexp:
        top = 2 ** (wanted.exponent_bits - 1)
        result = np.where(abs(result) >= 2.0**top, np.copysign(np.inf, result), result)
        result = np.where(abs(result) < 2.0 ** (2 - top), np.copysign(0, result), result)  # It has no subnormals.
    return np.where(np.isnan(native(x)), x, convert(result, type_of(x)))


def _stochastic_convert(node: Instruction, x: Array, random: Array) -> Array:
    """Round away from zero when the random bits, read as a fraction, are below the part to be dropped."""
    wide = widest(x)
    whole = np.trunc(wide)
    threshold = convert(np.asarray(np.ldexp(abs(wide - whole), type_of(random).bits)), DType.U64)
    return np.where(widest(random) < threshold, whole + np.sign(wide), whole)


def _bitcast_convert(node: Instruction, x: Array) -> Array:
    source, target = node.operands[0].shape, node.shape
    outer = x.shape[:-1] if source.rank > target.rank else x.shape
    return numbers.reinterpret(x, target.dtype).reshape(outer + target.dims[source.rank :])


# Computed in 64 bits.
_MATH: dict[Op, Formula] = {
    Op.ACOS: np.arccos,
    Op.ACOSH: np.arccosh,
    Op.ASIN: np.arcsin,
    Op.ASINH: np.arcsinh,
    Op.ATAN2: np.arctan2,
    Op.ATANH: np.arctanh,
    Op.CBRT: np.cbrt,
    Op.COS: np.cos,
    Op.COSH: np.cosh,
    Op.ERF: lambda x: np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64),
    Op.EXP: np.exp,
    Op.EXP2: np.exp2,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.LOG2: np.log2,
    Op.LOGISTIC: _logistic,
    Op.POWER: _power,
    Op.RSQRT: lambda x: 1 / np.sqrt(x),
    Op.SIN: np.sin,
    Op.SINH: np.sinh,
    Op.SQRT: np.sqrt,
    Op.TAN: np.tan,
    Op.TANH: np.tanh,
}

# These take the others' place for complex operands.
_COMPLEX: dict[Op, Formula] = {
    Op.ATAN2: complexes.atan2,
    Op.CBRT: complexes.cbrt,
    Op.DIVIDE: complexes.divide,
    Op.EXPM1: complexes.expm1,
    Op.LOG1P: complexes.log1p,
    Op.LOGISTIC: complexes.logistic,
    Op.POWER: complexes.power,
    Op.RSQRT: complexes.rsqrt,
    Op.SIGN: complexes.sign,
    Op.TAN: complexes.tan,
    Op.TANH: complexes.tanh,
}

# Computed in the operands' type, or in f32 for narrower floats: it has over twice their digits, so that rounding
# twice does no harm.
_EXACT: dict[Op, Formula] = {
    Op.ABS: np.abs,
    Op.ADD: np.add,
    Op.AND: np.bitwise_and,
    Op.CEIL: np.ceil,
    Op.CLAMP: lambda low, x, high: _minimum(_maximum(x, low), high),
    Op.COMPLEX: complexes.joined,
    Op.DIVIDE: _divide,
    Op.FLOOR: np.floor,
    Op.IMAG: np.imag,
    Op.IS_FINITE: np.isfinite,
    Op.MAXIMUM: _maximum,
    Op.MINIMUM: _minimum,
    Op.MULTIPLY: _multiply,
    Op.NEGATE: np.negative,
    Op.NOT: np.invert,
    Op.OR: np.bitwise_or,
    Op.REAL: np.real,
    Op.REMAINDER: _remainder,
    Op.ROUND_NEAREST_AFZ: _round_away,
    Op.ROUND_NEAREST_EVEN: np.rint,
    Op.SIGN: _sign,
    Op.SUBTRACT: lambda a, b: a ^ b if a.dtype == np.bool_ else a - b,
    Op.XOR: np.bitwise_xor,
}

# These need the instruction, or the operands' own types.
_TYPED: dict[Op, Formula] = {
    Op.BITCAST_CONVERT: _bitcast_convert,
    Op.CLZ: _leading_zeros,
    Op.COMPARE: _compare,
    Op.CONVERT: lambda _, x: x,
    Op.FMA: _fma,
    Op.MULHI: _mulhi,
    Op.POPCNT: lambda _, x: np.bitwise_count(to_bits(x)),
    Op.REDUCE_PRECISION: _reduce_precision,
    Op.SELECT: _select,
    Op.SHIFT_LEFT: _shift,
    Op.SHIFT_RIGHT_ARITHMETIC: _shift,
    Op.SHIFT_RIGHT_LOGICAL: _shift,
    Op.STOCHASTIC_CONVERT: _stochastic_convert,
}

ELEMENTWISE_OPS = frozenset({*_MATH, *_EXACT, *_TYPED})
