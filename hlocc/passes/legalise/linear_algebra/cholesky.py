"""Cholesky factors, and their updates."""

import math

from hlocc.ir.ops import Op
from hlocc.ir.term import Term, concatenate
from hlocc.passes.legalise.linear_algebra.matrices import (
    COLUMN,
    ROW,
    adjoint,
    anywhere,
    block_size,
    corner,
    extended,
    index,
    loop,
    nan_if,
    on_diagonal,
    partwise,
    per_column,
    per_matrix,
    per_row,
    product,
    real,
    resized,
    rounded_up,
    spliced,
    stages,
    transposed,
    with_part,
)

STRIP_ROWS = 32


def cholesky(a: Term, lower: bool) -> Term:
    """Reads one triangle and zeroes the other. A matrix that is not positive definite gives NaN throughout."""
    a = a if lower else transposed(a)
    factor = _unblocked(a) if a.dims[ROW] <= block_size(a.dtype) else _blocked(a)
    failed = anywhere(on_diagonal(a) & ~(real(factor) > 0))
    factor = nan_if(failed, factor.where(index(a, ROW) >= index(a, COLUMN), 0))
    return factor if lower else transposed(factor)


def _blocked(a: Term) -> Term:
    size, width = a.dims[ROW], block_size(a.dtype)

    def eliminate_block(k: Term, a: Term) -> list[Term]:
        start = k * width
        panel = a.window(COLUMN, start, width)
        top, below = _panel(panel.window(ROW, start, width), panel)
        return [spliced(a, spliced(below, top, below, ROW, start), a - product(below, adjoint(below)), COLUMN, start)]

    padded = rounded_up(size, width)
    a = extended(a, padded, padded)
    for stage in stages(padded, a.dtype):
        (rest,) = loop("cholesky_blocks", len(stage) // width, [corner(a, stage.start)], eliminate_block)
        a = with_part(a, rest, stage.start, stage.start)
    return resized(a, size, size)


def _panel(top: Term, panel: Term) -> tuple[Term, Term]:
    """The factor of a diagonal block, and the panel solved against it.

    Each strip of the panel factors its own copy of the block, so that one loop does both and no strip waits.
    """
    batch, rows, width = panel.dims
    height = math.gcd(width, STRIP_ROWS)
    strips = panel.reshape((batch, rows // height, height, width))
    stacked = concatenate([top.repeat(1, rows // height), strips], 2)
    done = _unblocked(stacked.reshape((batch * rows // height, width + height, width))).reshape(stacked.dims)
    return done.at(1, 0).slice(ROW, 0, width), done.slice(2, width, width + height).reshape(panel.dims)


def _unblocked(a: Term) -> Term:
    """There may be more rows than columns. What is left above the diagonal means nothing."""

    def eliminate(j: Term, a: Term) -> list[Term]:
        column = a.at(COLUMN, j)
        pivot = per_matrix(real(column.at(ROW, j)).apply(Op.SQRT), column)
        column = pivot.to(a.dtype).where(index(column, ROW).equals(j), partwise(Op.DIVIDE, column, pivot))
        down, across = per_row(column, a), per_column(resized(column, a.dims[COLUMN]).conjugate(), a)
        place = index(a, COLUMN)
        return [down.where(place.equals(j), (a - down * across).where(place > j, a))]

    return loop("cholesky", a.dims[COLUMN], [a], eliminate)[0]


def updated(upper: Term, vector: Term) -> Term:
    """The real upper factor of `upper' upper + vector vector'`, by rotating the vector into each row."""

    def rotate(j: Term, upper: Term, vector: Term) -> list[Term]:
        row = upper.at(ROW, j)
        x, y = row.at(1, j), vector.at(1, j)
        length = abs(x.apply(Op.COMPLEX, y))
        cosine = per_matrix(x.lift(1).where(y.equals(0), x / length), row)
        sine = per_matrix(y.where(y.equals(0), y / length), row)
        rotated = (cosine * row + sine * vector).where(index(row, 1) >= j, row)
        return [upper.updated(ROW, j, rotated), cosine * vector - sine * row]

    return loop("cholesky_update", vector.dims[1], [upper, vector], rotate)[0]
