"""LU factors with partial pivoting, which chooses the rows that LAPACK's getrf does."""

from hlocc.ir import attrs
from hlocc.ir.term import Term, concatenate
from hlocc.passes.legalise.linear_algebra.matrices import (
    COLUMN,
    ROW,
    corner,
    first_largest,
    index,
    loop,
    lowered,
    panel_width,
    per_column,
    per_matrix,
    per_row,
    picked,
    product,
    raised,
    resized,
    rough_size,
    rounded_up,
    spliced,
    stages,
    stored,
    swapped,
    taken,
    with_part,
)
from hlocc.passes.legalise.linear_algebra.triangular import solve

_UNIT_LOWER = attrs.TriangularSolve(left_side=True, lower=True, unit_diagonal=True, transpose_a="NO_TRANSPOSE")


def lu(a: Term) -> tuple[Term, Term, Term]:
    """Both factors in one matrix, the row that each step swapped in, from 0, and the order of the rows after that."""
    (batch, rows, columns), width = a.dims, panel_width(a)
    steps = min(rows, columns)
    if columns <= width:
        return _unblocked(a)

    def eliminate_block(k: Term, a: Term, swaps: Term) -> list[Term]:
        start = k * width
        panel, found, order = lu(raised(a.window(COLUMN, start, width), start))
        pivot_rows = taken(a, resized(order, width) + start, ROW)
        right = solve(resized(panel, width), pivot_rows, _UNIT_LOWER)
        # With these two apart, the update can overwrite the matrix.
        right, displaced = stored(pivot_rows.where(index(right, COLUMN) < start, right), a.window(ROW, start, width))
        # Below the block, a row either stays or comes from the block.
        left, sources = lowered(panel, start), lowered(order, start)
        below = taken(displaced, sources, ROW).where(per_row(sources < width, a), a)
        below = below.where(index(a, COLUMN) < start, below - product(left, right))
        rest = spliced(a, right, below, ROW, start)
        a = a.where(index(a, ROW) < start, spliced(rest, left, rest, COLUMN, start))
        return [a, spliced(swaps, found + start, swaps, ROW, start)]

    # Rows of zeros come last, so they are never chosen.
    a, all_swaps = resized(a, rounded_up(rows, width), rounded_up(columns, width)), []
    for stage in stages(rounded_up(steps, width), a.dtype):
        state = [corner(a, stage.start), Term.iota((batch, len(stage)), ROW)]
        rest, swaps = loop("lu_blocks", len(stage) // width, state, eliminate_block)
        if stage.start:
            finished = a.slice(ROW, stage.start, a.dims[ROW]).slice(COLUMN, 0, stage.start)
            rest = concatenate([taken(finished, permutation(swaps, rest.dims[ROW]), ROW), rest], COLUMN)
        a = with_part(a, rest, stage.start, 0)
        all_swaps.append(swaps + stage.start)
    swaps = resized(concatenate(all_swaps, ROW), steps)
    return resized(a, rows, columns), swaps, permutation(swaps, rows)


def _unblocked(a: Term) -> tuple[Term, Term, Term]:
    def eliminate(j: Term, a: Term, swaps: Term, order: Term) -> list[Term]:
        best = first_largest(rough_size(a.at(COLUMN, j)), ROW, j)
        row, a = picked(a, ROW, best), swapped(a, ROW, j, best)
        column = a.at(COLUMN, j)
        pivot = per_matrix(row.at(1, j), column)
        down = per_row(column.where(pivot.equals(0), column / pivot), a)  # A singular matrix has factors too.
        place = index(a, COLUMN)
        below = down.where(place.equals(j), (a - down * per_column(row, a)).where(place > j, a))
        swaps = per_matrix(best, swaps).where(index(swaps, ROW).equals(j), swaps)
        return [below.where(index(a, ROW) > j, a), swaps, swapped(order, ROW, j, best)]

    batch, rows, columns = a.dims
    steps = min(rows, columns)
    a, swaps, order = loop("lu", steps, [a, Term.iota((batch, steps), ROW), Term.iota((batch, rows), ROW)], eliminate)
    return a, swaps, order


def permutation(swaps: Term, rows: int) -> Term:
    """The order of the rows after these swaps."""

    def swap(j: Term, order: Term, swaps: Term) -> list[Term]:
        return [swapped(order, ROW, j, swaps.at(ROW, j))]

    batch, steps = swaps.dims
    return loop("permutation", min(steps, rows), [Term.iota((batch, rows), ROW)], swap, [swaps])[0]
