"""Complex arithmetic and functions. The sign of a zero picks the side of a branch cut, as in C."""

import math

from hlocc.codegen.builder import Value
from hlocc.codegen.scalar import algebraic, exponential, floats, logarithm, trigonometric
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.scalar.floats import Extended, Operand, absolute, copysign, fma, is_finite, is_infinite, is_nan
from hlocc.codegen.scalar.logarithm import HUGE
from hlocc.ir.dtypes import DType
from hlocc.support.frozen import frozen

LN2 = math.log(2)


@frozen
class Complex:
    re: Value
    im: Value

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.re - other.re, self.im - other.im)

    def __neg__(self) -> "Complex":
        return Complex(-self.re, -self.im)

    def __mul__(self, other: "Complex") -> "Complex":
        return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def like(self, re: float, im: float = 0) -> "Complex":
        return Complex(self.re.like(re), self.re.like(im))

    def to(self, part: DType) -> "Complex":
        return Complex(convert(self.re, part), convert(self.im, part))

    def scaled(self, factor: Operand) -> "Complex":
        return Complex(self.re * factor, self.im * factor)

    def plus(self, real: float) -> "Complex":
        """Unlike the sum with a complex number, this keeps the sign of a zero imaginary part."""
        return Complex(self.re + real, self.im)

    def times_i(self) -> "Complex":
        return Complex(-self.im, self.re)

    def over_i(self) -> "Complex":
        return Complex(self.im, -self.re)

    def unless(self, condition: Value, other: "Complex") -> "Complex":
        return Complex(condition.select(other.re, self.re), condition.select(other.im, self.im))

    def is_zero(self) -> Value:
        return self.re.eq(0) & self.im.eq(0)

    def is_nan(self) -> Value:
        return is_nan(self.re) | is_nan(self.im)

    def is_finite(self) -> Value:
        return is_finite(self.re) & is_finite(self.im)

    def exceeds(self, limit: float) -> Value:
        return (absolute(self.re) > limit) | (absolute(self.im) > limit)

    def is_infinite(self) -> Value:
        return is_infinite(self.re) | is_infinite(self.im)


def compare(z: Complex, relation: str, w: Complex) -> Value:
    """In dictionary order. A NaN in any part leaves the two unordered."""
    by_imaginary = z.re.eq(w.re) | is_nan(z.im) | is_nan(w.im)
    return by_imaginary.select(z.im.compare(relation, w.im), z.re.compare(relation, w.re))


def maximum(z: Complex, w: Complex) -> Complex:
    return w.unless(compare(z, ">=", w) | z.is_nan(), z)


def minimum(z: Complex, w: Complex) -> Complex:
    return w.unless(compare(z, "<=", w) | z.is_nan(), z)


def multiply_add(z: Complex, w: Complex, total: Complex) -> Complex:
    return Complex(fma(z.re, w.re, fma(-z.im, w.im, total.re)), fma(z.re, w.im, fma(z.im, w.re, total.im)))


def _balanced(z: Complex) -> tuple[Complex, Value]:
    """(w, n) such that z = w 2^n, n is even, and |w|^2 neither overflows nor underflows."""
    reach = floats.format_of(z.re.dtype).bias + 1
    step, limit = z.re.builder.constant(3 * reach // 4, DType.S32), 2.0 ** (0.4 * reach)
    exponent = z.exceeds(limit).select(step, z.exceeds(1 / limit).select(0, -step))
    return z.scaled(floats.power_of_two(-exponent, z.re.dtype)), exponent


def _balanced_modulus(w: Complex) -> Value:
    return w.is_infinite().select(math.inf, floats.sqrt(fma(w.re, w.re, w.im * w.im)))


def modulus(z: Complex) -> Value:
    w, exponent = _balanced(z)
    return _balanced_modulus(w) * floats.power_of_two(exponent, z.re.dtype)


def sign(z: Complex) -> Complex:
    w, _ = _balanced(z)
    size = _balanced_modulus(w)
    return Complex(w.re / size, w.im / size).unless(z.is_zero(), z)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, with C's results for zeros and infinities."""
    (top, top_exponent), (bottom, bottom_exponent) = _balanced(z), _balanced(w)
    upright = absolute(w.re) < absolute(w.im)
    top, bottom = top.unless(upright, top.over_i()), bottom.unless(upright, bottom.over_i())
    ratio = bottom.im / bottom.re
    size = fma(bottom.im, ratio, bottom.re)
    half_scale = floats.power_of_two(top_exponent - bottom_exponent >> 1, size.dtype)
    quotient = Complex(fma(top.im, ratio, top.re) / size, fma(-top.re, ratio, top.im) / size)
    quotient = quotient.scaled(half_scale).scaled(half_scale)

    direction = _direction(z) * _direction(Complex(w.re, -w.im))
    limit = quotient.unless(z.is_infinite() & w.is_finite(), direction.scaled(math.inf))
    limit = limit.unless(w.is_infinite() & z.is_finite(), Complex(copysign(0, direction.re), copysign(0, direction.im)))
    limit = limit.unless(w.is_zero(), z.scaled(copysign(math.inf, w.re)))
    return quotient.unless(is_nan(quotient.re) & is_nan(quotient.im), limit)


def _direction(z: Complex) -> Complex:
    """A finite number that points the same way."""
    re, im = (copysign(convert(is_infinite(part), part.dtype), part) for part in (z.re, z.im))
    return z.unless(z.is_infinite(), Complex(re, im))


def sqrt(z: Complex) -> Complex:
    w, exponent = _balanced(z)
    larger = floats.sqrt((absolute(w.re) + _balanced_modulus(w)) * 0.5) * floats.power_of_two(exponent >> 1, w.re.dtype)
    smaller = z.is_zero().select(0, absolute(z.im) / (larger * 2))
    root = Complex(larger, copysign(smaller, z.im)).unless(z.re < 0, Complex(smaller, copysign(larger, z.im)))
    return root.unless(is_infinite(z.im), Complex(absolute(z.im), z.im))


def rsqrt(z: Complex) -> Complex:
    inverse = divide(z.like(1), sqrt(z))
    return Complex(absolute(inverse.re), copysign(inverse.im, -z.im))


def cbrt(z: Complex) -> Complex:
    sine, cosine = trigonometric.sin_and_cos(trigonometric.atan2(z.im, z.re) / 3)
    w, exponent = _balanced(z)
    size = algebraic.cbrt(_balanced_modulus(w)) * floats.power_of_two(exponent / 3, z.re.dtype)
    return Complex(size * cosine, _times(size, sine))


def _times(size: Value, factor: Value) -> Value:
    """A zero factor wins over an infinity or a NaN."""
    return factor.eq(0).select(factor, size * factor)


def exp(z: Complex) -> Complex:
    sine, cosine = trigonometric.sin_and_cos(z.im)
    # Where exp(x) is about to overflow, its product with a sine need not.
    large = z.re > floats.format_of(z.re.dtype).bias * LN2
    first = exponential.exp(large.select(z.re * 0.5, z.re))
    second = large.select(first, 1)
    result = Complex(first * cosine * second, _times(second, _times(first, sine)))
    limit = z.like(math.inf, math.nan).unless(z.re < 0, Complex(z.re.like(0), copysign(0, z.im)))
    return result.unless(is_infinite(z.re) & ~is_finite(z.im), limit)


def exp2(z: Complex) -> Complex:
    return exp(z.to(DType.F64).scaled(LN2)).to(z.re.dtype)


def expm1(z: Complex) -> Complex:
    whole = exp(z).unless(~is_finite(z.im), z.like(math.nan, math.nan))  # C has no expm1, and JAX's tests want this.
    half_sine = trigonometric.sin(z.im * 0.5)
    versine = half_sine * half_sine * 2  # 1 - cos(y), without its cancellation.
    near_zero = fma(exponential.expm1(z.re), 1 - versine, -versine)
    return Complex((absolute(z.re) < 1).select(near_zero, whole.re - 1), whole.im)


def logistic(z: Complex) -> Complex:
    left = z.re < 0
    small = exp((-z).unless(left, z))
    return divide(z.like(1).unless(left, small), small.plus(1))


def _log_modulus(z: Complex) -> Value:
    w, exponent = _balanced(z)
    return fma(convert(exponent, z.re.dtype), LN2, logarithm.log(_balanced_modulus(w)))


def _log(z: Complex, excess: Value) -> Complex:
    """Near the unit circle, the real part comes from `excess`, which is |z|^2 - 1."""
    real = ((excess > -0.75) & (excess < 8)).select(logarithm.log1p(excess) * 0.5, _log_modulus(z))
    return Complex(real, trigonometric.atan2(z.im, z.re))


def log(z: Complex) -> Complex:
    larger, smaller = (Extended.product(part, part) for part in floats.ordered_magnitudes(z.re, z.im))
    return _log(z, larger.high - 1 + smaller.high + (larger.low + smaller.low))


def log1p(z: Complex) -> Complex:
    return _log(z.plus(1), fma(z.re, z.re, fma(z.im, z.im, z.re * 2)))


def log2(z: Complex) -> Complex:
    return log(z).scaled(1 / LN2)


def power(z: Complex, w: Complex) -> Complex:
    """Always in f64, since the exponential multiplies the error of its argument by that argument's size."""
    result = exp(w.to(DType.F64) * log(z.to(DType.F64))).to(z.re.dtype)
    result = result.unless(z.is_zero() & (w.re > 0), z.like(0))
    return result.unless(w.is_zero() | z.plus(-1).is_zero(), z.like(1))


def _hyperbolic(x: Value, of_cosh: Value, of_sinh: Value) -> tuple[Value, Value]:
    """cosh(x) and sinh(x), each times its factor, with no overflow on the way."""
    size = absolute(x)
    large = size > exponential.NEGLIGIBLE
    root = exponential.precise_exp(size * 0.5)
    first, second = (large.select(root * 0.5, function(size)) for function in (exponential.cosh, exponential.sinh))
    rest = large.select(root, 1)
    odd = _times(rest, _times(second, of_sinh)) * copysign(1, x)
    return _times(rest, _times(first, of_cosh)), (x.eq(0) & is_nan(of_sinh)).select(x, odd)


def _unbounded(z: Complex, result: Complex) -> Complex:
    """An infinite size at an unknown angle is still an infinity."""
    return result.unless(is_infinite(z.re) & ~is_finite(z.im), z.like(math.inf, math.nan))


def sinh(z: Complex) -> Complex:
    im, re = _hyperbolic(z.re, *trigonometric.sin_and_cos(z.im))
    return _unbounded(z, Complex(re, im))


def cosh(z: Complex) -> Complex:
    sine, cosine = trigonometric.sin_and_cos(z.im)
    return _unbounded(z, Complex(*_hyperbolic(z.re, cosine, sine)))


def tanh(z: Complex) -> Complex:
    """(sinh x cosh x + i sin y cos y) / (sinh^2 x + cos^2 y), in which nothing cancels."""
    sine, cosine = trigonometric.sin_and_cos(z.im)
    grown = exponential.sinh(z.re)
    size = fma(grown, grown, cosine * cosine)
    near = Complex(grown * floats.sqrt(fma(grown, grown, 1)) / size, _times(cosine / size, sine))
    faded = is_infinite(z.re).select(
        copysign(0, is_finite(z.im).select(sine * cosine, z.im)),
        sine * cosine * 4 * exponential.exp(absolute(z.re) * -2),
    )
    is_saturated = (absolute(z.re) > exponential.NEGLIGIBLE / 2) & (is_finite(z.im) | is_infinite(z.re))
    return near.unless(is_saturated, Complex(copysign(1, z.re), faded))


def sin(z: Complex) -> Complex:
    return sinh(z.times_i()).over_i()


def cos(z: Complex) -> Complex:
    return cosh(z.times_i())


def tan(z: Complex) -> Complex:
    return tanh(z.times_i()).over_i()


def _arcs(z: Complex) -> tuple[Value, Value, Value]:
    """The real parts of asin and of acos, and the size of their imaginary parts, by Kahan's formulas."""
    below, above = sqrt((-z).plus(1)), sqrt(z.plus(1))
    huge = z.exceeds(HUGE)
    sine = trigonometric.atan2(z.re, huge.select(absolute(z.im), (below * above).re))
    cosine = huge.select(trigonometric.atan2(absolute(z.im), z.re), trigonometric.atan2(below.re, above.re) * 2)
    height = logarithm.asinh(absolute(below.re * above.im - below.im * above.re))
    on_axis = z.re.eq(0)  # These hold even beside a NaN.
    return on_axis.select(z.re, sine), on_axis.select(math.pi / 2, cosine), huge.select(_log_modulus(z) + LN2, height)


def asin(z: Complex) -> Complex:
    angle, _, height = _arcs(z)
    return Complex(angle, copysign(height, z.im))


def acos(z: Complex) -> Complex:
    _, angle, height = _arcs(z)
    return Complex(angle, copysign(height, -z.im))


def asinh(z: Complex) -> Complex:
    return asin(z.times_i()).over_i()


def acosh(z: Complex) -> Complex:
    _, angle, height = _arcs(z)
    return Complex(height, copysign(angle, z.im))


def atanh(z: Complex) -> Complex:
    x, y = absolute(z.re), z.im
    gap = 1 - x
    distance = fma(gap, gap, y * y)  # From the pole, squared.
    at_pole = (LN2 - _log_modulus(Complex(gap, y))) * 0.5
    real = (distance < HUGE**-4).select(at_pole, logarithm.log1p(x * 4 / distance) * 0.25)
    near = Complex(real, trigonometric.atan2(y * 2, fma(gap, x + 1, -y * y)) * 0.5)
    inverse = divide(z.like(1), z).unless(z.is_infinite(), z.like(0))
    far = Complex(inverse.re, is_nan(y).select(y, copysign(math.pi / 2, y) + inverse.im))
    result = near.unless(z.exceeds(HUGE), far)
    return Complex(copysign(x.eq(0).select(x, result.re), z.re), result.im)


def atan2(y: Complex, x: Complex) -> Complex:
    wide_y, wide_x = y.to(DType.F64), x.to(DType.F64)
    ratio = divide(wide_x + wide_y.times_i(), sqrt(wide_x * wide_x + wide_y * wide_y))
    # Where y is zero the ratio is 1 or -1, and y's sign, not rounding, picks the side of the cut.
    ratio = ratio.unless(y.is_zero() & ratio.is_finite(), Complex(copysign(1, ratio.re), wide_y.re))
    return log(ratio).over_i().to(x.re.dtype)
