"""Triangular solves, by substitution. No block is inverted, which would lose digits where it is ill-conditioned."""

from hlocc.ir import attrs
from hlocc.ir.term import Term, concatenate
from hlocc.passes.legalise.linear_algebra.matrices import (
    COLUMN,
    ROW,
    block_size,
    corner,
    extended,
    fits_block,
    index,
    loop,
    per_matrix,
    product,
    resized,
    rounded_up,
    spliced,
    stages,
    transposed,
)


def solve(a: Term, b: Term, how: attrs.TriangularSolve) -> Term:
    """A large system of any form comes down to `x upper = b`, in which each row of x is independent of the others."""
    lower = how.lower
    if how.transpose_a == "ADJOINT":
        a = a.conjugate()
    if (how.transpose_a == "NO_TRANSPOSE") == how.left_side:  # Solving from the left transposes everything.
        a, lower = transposed(a), not lower
    if a.dims[ROW] <= block_size(a.dtype) and (fits_block(b) or not how.left_side):
        return _unblocked(a, b, how.unit_diagonal, ROW if how.left_side else COLUMN, backwards=lower)
    b = transposed(b) if how.left_side else b
    if lower:
        x = _blocked(a.reverse(ROW, COLUMN), b.reverse(COLUMN), how.unit_diagonal).reverse(COLUMN)
    else:
        x = _blocked(a, b, how.unit_diagonal)
    return transposed(x) if how.left_side else x


def _blocked(upper: Term, b: Term, unit_diagonal: bool) -> Term:
    (_, rows, size), width = b.dims, block_size(b.dtype)
    if size <= width:
        return _unblocked(upper, b, unit_diagonal)

    def solve_block(k: Term, x: Term, upper: Term) -> list[Term]:
        start = k * width
        band = upper.window(ROW, start, width)
        solved = _unblocked(band.window(COLUMN, start, width), x.window(COLUMN, start, width), unit_diagonal)
        return [spliced(x, solved, x - product(solved, band), COLUMN, start)]

    padded = rounded_up(size, width)
    upper, rest, finished = extended(upper, padded, padded), resized(b, rows, padded), []
    for stage in stages(padded, b.dtype):
        bands = corner(upper, stage.start).slice(ROW, 0, len(stage))
        (x,) = loop("solve_blocks", len(stage) // width, [rest], solve_block, [bands])
        finished.append(x.slice(COLUMN, 0, len(stage)))
        rest = x.slice(COLUMN, len(stage), x.dims[COLUMN])
    return resized(concatenate(finished, COLUMN), rows, size)


def _unblocked(a: Term, b: Term, unit_diagonal: bool, axis: int = COLUMN, backwards: bool = False) -> Term:
    """The unknowns lie along `axis`, and row j of `a` has the coefficients of unknown j."""
    size = b.dims[axis]

    def substitute(k: Term, x: Term, a: Term) -> list[Term]:
        j = size - 1 - k if backwards else k
        coefficients, unknown = a.at(ROW, j), x.at(axis, j)
        if not unit_diagonal:
            unknown /= per_matrix(coefficients.at(1, j), unknown)
        solved, place = unknown.repeat(axis, size), index(x, axis)
        rest = x - solved * coefficients.broadcast(x.dims, [0, axis])
        return [solved.where(place.equals(j), rest.where(place < j if backwards else place > j, x))]

    return loop("triangular_solve", size, [b], substitute, [a])[0]
