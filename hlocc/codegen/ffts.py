"""Stockham's FFT, which needs no reordering: each pass joins transforms of `span` points into longer ones."""

import cmath
import math
from collections.abc import Sequence
from functools import partial, reduce

from hlocc.codegen.builder import Value
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import barrier
from hlocc.codegen.residents import SharedLine
from hlocc.codegen.scalar.complexes import Complex
from hlocc.codegen.scalar.convert import pack, unpack
from hlocc.codegen.scalar.floats import fma
from hlocc.codegen.tile import points, registers
from hlocc.ir.dtypes import DType
from hlocc.tiling.ffts import PRIMES, Transform
from hlocc.tiling.lines import Lines

TAYLOR_TERMS = {DType.F32: 5, DType.F64: 9}  # Enough for sine and cosine up to an eighth of a turn.
FRESH_POWER = 4  # This power of a twiddle is computed anew, so that rounding errors do not pile up.


def emit_transform(k: Kernel, step: Transform) -> None:
    line, node, span = SharedLine(k, step), step.node, 1
    for butterflies in step.passes:
        term, number, count = butterflies.term, butterflies.axis.position, butterflies.axis.size
        # Term by term: reading all at once would start every load before using any, and hold them all in registers.
        read = partial(k.read, node.operands[0]) if span == 1 else line.read
        values = [read(step.team.index(Lines.of(node), number + t * count)) for t in range(term.size)]
        if span > 1:
            barrier(k.builder)
        for point in points(registers([number])):
            terms = [Complex(*unpack(tile[point])) for tile in values]
            if span > 1:
                terms = _twiddled(terms, k.indices.value(number % span, point), span * term.size)
            position = number // span * (span * term.size) + number % span + term.expr * span
            for t, z in enumerate(_butterfly(terms)):
                place = line.place(position, {**point, term: t})
                line.store(place, (pack(z.re, z.im),), k.indices.holds(number.guards, point))
        barrier(k.builder)
        span *= term.size


def _butterfly(terms: Sequence[Complex]) -> list[Complex]:
    """The discrete Fourier transform of a few values."""
    size = len(terms)
    if size == 2:
        return [terms[0] + terms[1], terms[0] - terms[1]]
    if size in PRIMES:
        return _odd_butterfly(terms)
    radix = next(n for n in (4, *PRIMES) if n < size and size % n == 0)
    parts = [_butterfly(terms[t::radix]) for t in range(radix)]
    joined = [_butterfly([_turned(z, t * f, size) for t, z in enumerate(row)]) for f, row in enumerate(zip(*parts))]
    return [z for column in zip(*joined) for z in column]


def _odd_butterfly(terms: Sequence[Complex]) -> list[Complex]:
    """Opposite terms share their cosines and sines, and so do opposite frequencies."""
    size, half = len(terms), range(1, len(terms) // 2 + 1)
    sums, differences = ({t: join(terms[t], terms[-t]) for t in half} for join in (Complex.__add__, Complex.__sub__))
    result = [reduce(Complex.__add__, sums.values(), terms[0])] * size
    for f in half:
        even, odd = terms[0], terms[0].like(0)
        for t in half:
            root = cmath.exp(2j * math.pi * (t * f % size) / size)
            even, odd = _add_multiple(even, root.real, sums[t]), _add_multiple(odd, root.imag, differences[t])
        result[f], result[-f] = even + odd.over_i(), even - odd.over_i()
    return result


def _twiddled(terms: Sequence[Complex], steps: Value, whole: int) -> list[Complex]:
    """Term t, turned by `t * steps / whole`."""
    powers: dict[int, Complex] = {}
    for t in range(1, len(terms)):
        if t in (1, FRESH_POWER):
            powers[t] = _root(steps * t, whole, terms[0].re.dtype)
        else:
            factor = FRESH_POWER if t > FRESH_POWER else 1
            powers[t] = _product(powers[t - factor], powers[factor])
    return [terms[0], *(_product(terms[t], power) for t, power in powers.items())]


def _root(steps: Value, whole: int, dtype: DType) -> Complex:
    """exp(-2 pi i steps / whole). Whole quarter turns come off exactly, as integers."""
    quarters = ((steps * 4 + whole // 2).bitcast(DType.U32) / whole).bitcast(DType.S32)
    angle = (steps * 4 - quarters * whole).cast("sitofp", dtype) * (-math.pi / 2 / whole)
    square = angle * angle

    def series(first_power: int) -> Value:
        *others, last = ((-1) ** n / math.factorial(first_power + 2 * n) for n in range(TAYLOR_TERMS[dtype]))
        return reduce(lambda total, c: fma(total, square, c), reversed(others), square.like(last))

    root = Complex(series(0), series(1) * angle)
    for count in (1, 2):
        root = root.unless((quarters & count).ne(0), _turned(root, count, 4))
    return root


def _turned(z: Complex, steps: int, whole: int) -> Complex:
    """Clockwise, by `steps / whole` of a turn."""
    quarters, rest = divmod(4 * (steps % whole), whole)
    if rest:
        factor = cmath.exp(-2j * math.pi * (steps % whole) / whole)
        return _product(z, z.like(factor.real, factor.imag))
    for _ in range(quarters):
        z = z.over_i()
    return z


def _product(z: Complex, w: Complex) -> Complex:
    """With FMA, which `z * w` may not use."""
    re, im = -z.im * w.im, z.im * w.re
    return Complex(fma(z.re, w.re, re), fma(z.re, w.im, im))


def _add_multiple(total: Complex, factor: float, z: Complex) -> Complex:
    return Complex(fma(z.re, factor, total.re), fma(z.im, factor, total.im))
