"""Every FFT becomes forward, complex transforms of lines that fit a block, or else is left for cuFFT."""

import math
from functools import partial

import numpy as np

from hlocc.index.digits import power_of_two_above
from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType, complex_type
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import UNSCALED, is_marked, marked
from hlocc.ir.term import Term
from hlocc.options import Options, has_cufft
from hlocc.passes.legalise.driver import expand
from hlocc.passes.manager import Pass
from hlocc.tiling.ffts import fits_a_block, is_smooth

TABLE_SIZE = 1024  # Of roots of unity. Past this, a root is the product of entries of two tables.


def fit_ffts(module: Module, options: Options) -> Module:
    return expand(module, {Op.FFT: partial(fft, options=options)})


def fft(node: Instruction, options: Options) -> Instruction | None:
    """What one kernel can do is generated even where there is cuFFT, since it fuses with its neighbours."""
    how, x = node.attrs_as(attrs.Fft), Term(node.operands[0])
    owes_scale = how.fft_type.startswith("I") and not is_marked(node, UNSCALED)
    scale = 1 / math.prod(how.fft_length) if owes_scale else 1
    points = how.fft_length[-1] // (2 if _goes_in_pairs(how) else 1)
    is_one_kernel = len(how.fft_length) == 1 and fits_a_block(points, complex_type(x.dtype.real))
    if is_one_kernel or not (options.libraries and has_cufft()):
        return _scaled(_generated(x, how), scale).node
    if scale == 1:
        return None
    if x.node.op.kind is Kind.ELEMENTWISE:
        return marked(node.replace(operands=(_scaled(x, scale).node,), name=""), UNSCALED)
    return _scaled(Term(marked(node, UNSCALED)), scale).node


def _generated(x: Term, how: attrs.Fft) -> Term:
    """Without an inverse's scale. An inverse is the forward transform between two conjugations."""
    length, leading = how.fft_length[-1], range(x.rank - len(how.fft_length), x.rank - 1)
    match how.fft_type:
        case "FFT":
            return _along(_transform(x), leading)
        case "IFFT":
            return _along(_transform(x.conjugate()), leading).conjugate()
        case "RFFT" if _goes_in_pairs(how):
            return _along(_from_pairs(x), leading)
        case "RFFT":
            return _along(_transform(x.apply(Op.COMPLEX, 0)).slice(x.rank - 1, 0, length // 2 + 1), leading)
    half = _along(x.conjugate(), leading)
    return _to_pairs(half) if _goes_in_pairs(how) else _transform(_mirrored(half, length)).apply(Op.REAL)


def _goes_in_pairs(how: attrs.Fft) -> bool:
    """Neighbours in a real line are one complex point. Two lines would share their NaNs and their rounding errors."""
    return "R" in how.fft_type and how.fft_length[-1] % 2 == 0


def _from_pairs(x: Term) -> Term:
    """The first half of a real line's spectrum."""
    axis, length = x.rank - 1, x.dims[-1]
    even, odd = (x.slice(axis, start, length, 2) for start in (0, 1))
    periodic = _transform(even.apply(Op.COMPLEX, odd)).repeat(axis, 2).reshape(x.dims)
    return _untangled(periodic.slice(axis, 0, length // 2 + 1))


def _to_pairs(half: Term) -> Term:
    """The transform of the spectrum that `_mirrored` would give, which is real."""
    axis, points = half.rank - 1, half.dims[-1] - 1
    frequency = Term.iota([points + 1], 0, DType.S32 if points < 2**31 else DType.S64)
    imaginary = half.apply(Op.IMAG).where(_on_lines((frequency > 0) & (frequency < points), half), 0)
    pairs = _transform(_untangled(half.apply(Op.REAL).apply(Op.COMPLEX, imaginary)).slice(axis, 0, points))
    even, odd = (part.repeat(axis + 1, 2) for part in (pairs.apply(Op.REAL), -pairs.apply(Op.IMAG)))
    return even.where(Term.iota(even.dims, axis + 1).equals(0), odd).reshape((*half.dims[:-1], 2 * points)) * 2


def _untangled(z: Term) -> Term:
    """From the spectrum of the pairs to that of the line, or back between their conjugates. Both ends are included.

    With c the conjugate of z's mirror image, the even samples have the spectrum (z + c) / 2, and the odd ones
    (z - c) / 2i. Joined by the root w, these make c + (z - c) (1 - iw) / 2.
    """
    points, mirror = z.dims[-1] - 1, z.reverse(z.rank - 1).conjugate()
    if fits_a_block(points, z.dtype):
        weights = Term.constant((1 - 1j * np.exp(-1j * np.pi * np.arange(points + 1) / points)) / 2, z.dtype)
    else:
        weights = 0.5 - 0.5j * _roots(Term.iota([points + 1], 0, DType.S64), 2 * points, z.dtype)
    return mirror + (z - mirror) * _on_lines(weights, z)


def _scaled(x: Term, scale: float) -> Term:
    if scale == 1:
        return x
    if not x.dtype.is_complex:
        return x * scale
    return (x.apply(Op.REAL) * scale).apply(Op.COMPLEX, x.apply(Op.IMAG) * scale)


def _mirrored(half: Term, length: int) -> Term:
    """The whole spectrum of a real signal. A frequency that is its own mirror image is real, whatever `half` says."""
    frequency, is_stored = _folded(length)
    whole = Term(build.take(half.node, frequency.node, half.rank - 1))
    imaginary = whole.apply(Op.IMAG)
    signed = imaginary.where(_on_lines(is_stored, whole), -imaginary)
    has_a_mirror_image = (frequency > 0) & (frequency < (length + 1) // 2)
    return whole.apply(Op.REAL).apply(Op.COMPLEX, signed.where(_on_lines(has_a_mirror_image, whole), 0))


def _folded(length: int) -> tuple[Term, Term]:
    """Each position's distance from 0 around a circle, and whether it is in the first half."""
    position = Term.iota([length], 0, DType.S32 if length < 2**31 else DType.S64)
    return position.apply(Op.MINIMUM, length - position), position <= length // 2


def _on_lines(factor: Term, x: Term) -> Term:
    return factor.broadcast(x.dims, range(x.rank - factor.rank, x.rank))


def _along(x: Term, axes: range) -> Term:
    for axis in axes:
        x = _swapped(_transform(_swapped(x, axis)), axis)
    return x


def _swapped(x: Term, axis: int) -> Term:
    """With that dimension and the last exchanged."""
    return x.transpose({axis: x.rank - 1, x.rank - 1: axis}.get(d, d) for d in range(x.rank))


def _transform(x: Term) -> Term:
    """Forward, along the last dimension."""
    length = x.dims[-1]
    if length == 1:
        return x
    if fits_a_block(length, x.dtype):
        return Term(build.make(Op.FFT, [x.node], attrs.Fft("FFT", (length,))))
    return _in_two_steps(x) if is_smooth(length) else _by_convolution(x)


def _in_two_steps(x: Term) -> Term:
    """Cooley and Tukey's: fold the line into a matrix, and transform the columns and then the rows."""
    length, axis = x.dims[-1], x.rank - 1
    rows = next(n for n in range(math.isqrt(length), 1, -1) if length % n == 0)
    columns = _transform(_swapped(x.reshape((*x.dims[:-1], rows, length // rows)), axis))
    column, frequency = (Term.iota(columns.dims[-2:], d, DType.S64) for d in (0, 1))
    twiddled = columns * _on_lines(_roots(column * frequency, length, x.dtype), columns)
    return _swapped(_transform(_swapped(twiddled, axis)), axis).reshape(x.dims)


def _by_convolution(x: Term) -> Term:
    """Bluestein's: since 2jk = j^2 + k^2 - (k - j)^2, a transform of any length is a convolution with a chirp."""
    length, axis = x.dims[-1], x.rank - 1
    size = power_of_two_above(2 * length - 1)

    def chirp(position: Term) -> Term:
        wide = position.to(DType.S64)
        return _roots(wide * wide % (2 * length), 2 * length, x.dtype)

    weights = _on_lines(chirp(Term.iota([length], 0)), x)
    distance, _ = _folded(size)
    response = _transform(chirp(distance).conjugate().where(distance < length, 0))
    spectrum = _transform(Term(build.pad_along((x * weights).node, x.lift(0).node, axis, high=size - length)))
    convolved = _transform((spectrum * _on_lines(response, spectrum)).conjugate()).slice(axis, 0, length)
    return _scaled(convolved.conjugate(), 1 / size) * weights


def _roots(steps: Term, whole: int, dtype: DType) -> Term:
    """exp(-2 pi i steps / whole), for steps below `whole`."""

    def look_up(index: Term, stride: int, end: int) -> Term:
        table = build.constant(np.exp(-2j * np.pi * np.arange(0, end, stride) / whole), dtype)
        return Term(build.take(table, index.node, 0))

    if whole <= TABLE_SIZE:
        return look_up(steps, 1, whole)
    unit = power_of_two_above(math.isqrt(whole))
    return look_up(steps / unit, unit, whole) * look_up(steps % unit, 1, unit)


FIT_FFTS = Pass("fit-ffts", fit_ffts, "Turns FFTs into transforms that a block can hold, or prepares them for cuFFT.")
