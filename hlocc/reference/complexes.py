"""Complex functions where NumPy's own mishandle zeros, infinities or NaNs. Annex G of C99 says what is right."""

import numpy as np

from hlocc.ir.attrs import Array

NAN = complex(np.nan, np.nan)


def joined(real: Array, imag: Array) -> Array:
    pairs = np.stack(np.broadcast_arrays(real, imag), axis=-1)
    return np.asarray(np.ascontiguousarray(pairs).view(f"c{2 * pairs.itemsize}")[..., 0])


def multiply(a: Array, b: Array) -> Array:
    return joined(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)  # NumPy's own may use FMA.


def _scaled(z: Array, factor: Array | float) -> Array:
    return joined(z.real * factor, z.imag * factor)


def _plus_one(z: Array) -> Array:
    return joined(z.real + 1, z.imag)


def _times_i(z: Array) -> Array:
    return joined(-z.imag, z.real)


def _over_i(z: Array) -> Array:
    return joined(z.imag, -z.real)


def _direction(z: Array) -> Array:
    """A finite number that points the same way."""
    return np.where(np.isinf(z), joined(*(np.copysign(np.isinf(x) * 1.0, x) for x in (z.real, z.imag))), z)


def _shrinkage(z: Array) -> Array:
    """A factor after which the parts can be added without overflow."""
    return np.where(np.maximum(abs(z.real), abs(z.imag)) > 2.0**1020, 1 / 8, 1)


def divide(z: Array, w: Array) -> Array:
    top, bottom = _shrinkage(z), _shrinkage(w)
    quotient = _scaled(_scaled(z, top) / _scaled(w, bottom), bottom / top)
    direction = multiply(_direction(z), _direction(w).conj())
    limits = [
        (w == 0, _scaled(z, np.copysign(np.inf, w.real))),
        (~(np.isnan(quotient.real) & np.isnan(quotient.imag)), quotient),
        (np.isinf(z) & np.isfinite(w), _scaled(direction, np.inf)),
        (np.isfinite(z) & np.isinf(w), joined(np.copysign(0, direction.real), np.copysign(0, direction.imag))),
    ]
    return np.select([case for case, _ in limits], [limit for _, limit in limits], NAN)


def sign(z: Array) -> Array:
    small = _scaled(z, _shrinkage(z))
    return np.where(z == 0, z, joined(small.real / abs(small), small.imag / abs(small)))


def rsqrt(z: Array) -> Array:
    inverse = divide(np.ones_like(z), np.sqrt(z))
    return joined(abs(inverse.real), np.copysign(inverse.imag, -z.imag))


def cbrt(z: Array) -> Array:
    size, angle = np.cbrt(abs(_scaled(z, _shrinkage(z)))) / np.cbrt(_shrinkage(z)), np.angle(z) / 3
    return joined(size * np.cos(angle), np.where(angle == 0, angle, size * np.sin(angle)))


def expm1(z: Array) -> Array:
    """C has none. An angle that is not finite gives NaN, as JAX's tests require."""
    whole = np.exp(z)
    real = np.where(abs(z.real) < 1, np.expm1(z).real, whole.real - 1)
    return np.where(np.isfinite(z.imag), joined(real, whole.imag), NAN)


def log1p(z: Array) -> Array:
    near_zero = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2  # NumPy's own forms 1 + z, and loses a small z.
    whole = np.log(_plus_one(z))
    return joined(np.where(abs(z) < 0.5, near_zero, whole.real), whole.imag)


def logistic(z: Array) -> Array:
    small = np.exp(np.where(z.real < 0, z, -z))
    return divide(np.where(z.real < 0, small, 1), _plus_one(small))


def tanh(z: Array) -> Array:
    """Later standards keep a zero real part beside a NaN. C99 and JAX's tests do not."""
    return np.where(np.isfinite(z.real) & ~np.isfinite(z.imag), NAN, np.tanh(z))


def tan(z: Array) -> Array:
    return _over_i(tanh(_times_i(z)))


def power(z: Array, w: Array) -> Array:
    """NumPy's own is exact for small whole exponents, so it serves for ordinary operands."""
    formula, numpys = np.exp(multiply(w, np.log(z))), np.power(z, w)
    is_ordinary = np.isfinite(z) & np.isfinite(w) & np.isfinite(numpys) & (numpys != 0)
    parts = ((numpys.real, formula.real), (numpys.imag, formula.imag))
    result = joined(*(np.where(is_ordinary & (theirs != ours), theirs, ours) for theirs, ours in parts))
    return np.where((w == 0) | (z == 1), 1, np.where((z == 0) & (w.real > 0), 0, result))


def atan2(y: Array, x: Array) -> Array:
    """Where y is zero the ratio is 1 or -1, and y's sign, not rounding, picks the side of the cut."""
    ratio = divide(x + _times_i(y), np.sqrt(multiply(x, x) + multiply(y, y)))
    on_axis = joined(np.copysign(1, ratio.real), y.real)
    return _over_i(np.log(np.where((y == 0) & np.isfinite(ratio), on_axis, ratio)))
