"""Triangular solves, by substitution. No block is inverted, which would lose digits where it is ill-conditioned."""

from hlocc.ir import attrs
from hlocc.ir.term import Term, concatenate
from hlocc.passes.legalise.linear_algebra.matrices import (
    COLUMN,
    ROW,
    block_size,
    corner,
    extended,
    index,
    loop,
    per_column,
    per_matrix,
    per_row,
    product,
    resized,
    rounded_up,
    spliced,
    stages,
    transposed,
)


def solve(a: Term, b: Term, how: attrs.TriangularSolve) -> Term:
    """Every form comes down to `x upper = b`, in which each row of x is independent of the others."""
    lower = how.lower
    if how.transpose_a == "ADJOINT":
        a = a.conjugate()
    if (how.transpose_a == "NO_TRANSPOSE") == how.left_side:  # Solving from the left transposes everything.
        a, lower = transposed(a), not lower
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
    for stage in stages(padded, width):
        bands = corner(upper, stage.start).slice(ROW, 0, len(stage))
        (x,) = loop("solve_blocks", len(stage) // width, [rest], solve_block, [bands])
        finished.append(x.slice(COLUMN, 0, len(stage)))
        rest = x.slice(COLUMN, len(stage), x.dims[COLUMN])
    return resized(concatenate(finished, COLUMN), rows, size)


def _unblocked(upper: Term, b: Term, unit_diagonal: bool) -> Term:
    def substitute(j: Term, x: Term, upper: Term) -> list[Term]:
        row, unknown = upper.at(ROW, j), x.at(COLUMN, j)
        if not unit_diagonal:
            unknown /= per_matrix(row.at(1, j), unknown)
        solved, place = per_row(unknown, x), index(x, COLUMN)
        return [solved.where(place.equals(j), (x - solved * per_column(row, x)).where(place > j, x))]

    return loop("triangular_solve", b.dims[COLUMN], [b], substitute, [upper])[0]
