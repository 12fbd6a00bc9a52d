"""Derives the math routines' constants. Needs mpmath.

python scripts/fit_polynomials.py > hlocc/codegen/scalar/constants.py
"""

import sys
import textwrap
from collections.abc import Callable

from mpmath import mp, mpf

from hlocc.support.frozen import frozen

mp.prec = 320
NODES = 120
TWO_OVER_PI_BITS = 1280


@frozen(slots=False)
class Fit:
    name: str
    formula: str
    function: Callable[[mpf], mpf]
    weight: Callable[[mpf], mpf]  # The relative error of the routine for a unit of error in the polynomial.
    shapes: dict[int, tuple[float, float, int]]  # For each width: the interval's ends and the number of terms.


def odd_tail(function: Callable[[mpf], mpf]) -> Callable[[mpf], mpf]:
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


FITS = (
    Fit("EXP", "exp(r) = 1 + r + r^2 P(r)", lambda r: (mp.expm1(r) - r) / r**2, abs,
        {32: (-0.347, 0.347, 6), 64: (-0.347, 0.347, 11)}),
    Fit("LOG", "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)", lambda z: 2 * (odd_tail(mp.atanh)(z) - mpf(1) / 3) / z,
        lambda z: z**2, {32: (0, 0.0295, 3), 64: (0, 0.0295, 7)}),
    Fit("SIN", "sin(r) = r + r^3 P(r^2)", odd_tail(mp.sin), abs, {32: (0, 0.63, 3), 64: (0, 0.62, 6)}),
    Fit("COS", "cos(r) = 1 + r^2 P(r^2)", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, abs,
        {32: (0, 0.63, 4), 64: (0, 0.62, 7)}),
    Fit("ATAN", "atan(t) = t + t^3 P(t^2)", odd_tail(mp.atan), abs, {32: (0, 1, 8), 64: (0, 1, 20)}),
    Fit("TANH", "tanh(x) = x + x^3 P(x^2)", odd_tail(mp.tanh), abs, {32: (0, 0.5625, 5), 64: (0, 0.5625, 12)}),
    Fit("ERF", "erf(x) = x + x P(x^2)", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: 1,
        {32: (0, 1, 7), 64: (0, 1, 12)}),
    Fit("ERFC", "erfc(1 + t) = 2^P(t)", lambda t: mp.log(mp.erfc(1 + t), 2), lambda t: mp.erfc(1 + t) ** 0.9,
        {32: (0, 3, 7), 64: (0, 5, 19)}),
)  # fmt: skip


def coefficients(fit: Fit, width: int) -> list[float]:
    """Weighted least squares at Chebyshev nodes. Each term is rounded in turn, and the later ones make up for it."""
    low, high, count = fit.shapes[width]
    nodes = [low + (high - low) * (1 + mp.cospi(mpf(2 * i + 1) / (2 * NODES))) / 2 for i in range(NODES)]
    weights = [fit.weight(x) for x in nodes]
    rest = [fit.function(x) * w for x, w in zip(nodes, weights)]
    terms = []
    for power in range(count):
        basis = mp.matrix([[w * x**k for k in range(power, count)] for x, w in zip(nodes, weights)])
        exact = mp.lu_solve(basis, rest)[0]
        with mp.workprec({32: 24, 64: 53}[width]):
            terms.append(float(+exact))
        rest = [r - terms[-1] * basis[i, 0] for i, r in enumerate(rest)]
    print(f"{fit.name} f{width}: error 2^{float(mp.log(max(map(abs, rest)), 2)):.1f}", file=sys.stderr)
    return terms


def indented(text: str, depth: int) -> str:
    return textwrap.indent(textwrap.fill(text, 112), "    " * depth)


def main() -> None:
    print('"""Written by scripts/fit_polynomials.py. Coefficients start with the constant term."""\n')
    print("from fractions import Fraction\n\nfrom hlocc.ir.dtypes import DType\n")
    print(f'PI = Fraction("{mp.nstr(mp.pi, 60)}")\nLN2 = Fraction("{mp.nstr(mp.ln2, 60)}")\n\n# fmt: off')
    with mp.workprec(2 * TWO_OVER_PI_BITS):
        bits = int(2 ** (TWO_OVER_PI_BITS + 1) / mp.pi)
    words = (f"0x{bits >> shift & 2**64 - 1:016X}," for shift in reversed(range(0, TWO_OVER_PI_BITS, 64)))
    print(f"TWO_OVER_PI = (  # The bits after the point.\n{indented(' '.join(words), 1)}\n)")
    for fit in FITS:
        print(f"{fit.name} = {{  # {fit.formula}")
        for width in fit.shapes:
            terms = (f"{term:.9g}," if width == 32 else f"{term!r}," for term in coefficients(fit, width))
            print(f"    DType.F{width}: (\n{indented(' '.join(terms), 2)}\n    ),")
        print("}")
    print("# fmt: on")


if __name__ == "__main__":
    main()
