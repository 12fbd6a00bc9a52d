"""Tridiagonal solves, and products with matrices in compressed rows."""

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Op
from hlocc.ir.term import Term, stack
from hlocc.passes.legalise.linear_algebra.matrices import (
    COLUMN,
    ROW,
    anywhere,
    epsilon,
    filled,
    index,
    loop,
    partwise,
    per_matrix,
    phase,
    resized,
    rough_size,
    scale_of,
)


def tridiagonal_solve(below: Term, middle: Term, above: Term, b: Term, perturb: bool) -> tuple[Term, Term]:
    """By elimination with partial pivoting: the solution, and which matrices are singular.

    With `perturb`, a pivot that is lost in rounding is enlarged instead, as inverse iteration needs.
    """
    size = b.dims[ROW]
    above = above.where(index(above, ROW) < size - 1, 0)
    bands = stack([below.where(index(below, ROW) > 0, 0), middle, above], COLUMN)

    def eliminate(j: Term, upper: Term, x: Term, row: Term, side: Term, bands: Term, b: Term) -> list[Term]:
        """A row is its three elements from column j on."""
        next_row, next_side = bands.at(ROW, j + 1), b.at(ROW, j + 1)
        swaps = rough_size(next_row.at(1, 0)) > rough_size(row.at(1, 0))
        (row, next_row), (side, next_side) = _exchanged(swaps, row, next_row), _exchanged(swaps, side, next_side)
        pivot = row.at(1, 0)
        factor = pivot.where(pivot.equals(0), next_row.at(1, 0) / pivot)
        next_row, next_side = next_row - per_matrix(factor, row) * row, next_side - per_matrix(factor, side) * side
        return [upper.updated(ROW, j, row), x.updated(ROW, j, side), _without_first(next_row), next_side]

    def substitute(k: Term, x: Term, first: Term, second: Term, upper: Term, pivots: Term) -> list[Term]:
        j = size - 1 - k
        near, far = (per_matrix(upper.at(ROW, j).at(1, place), first) for place in (1, 2))
        unknown = (x.at(ROW, j) - near * first - far * second) / per_matrix(pivots.at(ROW, j), first)
        return [x.updated(ROW, j, unknown), unknown, first]

    upper, zeros = filled(0, bands.dims, b.dtype), filled(0, b.at(ROW, 0).dims, b.dtype)
    state = [upper, filled(0, b.dims, b.dtype), _without_first(bands.at(ROW, 0)), b.at(ROW, 0)]
    given = [resized(bands, size + 1), resized(b, size + 1)]  # A row of zeros lets the last step be like the others.
    upper, x, _, _ = loop("tridiagonal_elimination", size, state, eliminate, given)
    pivots = upper.at(COLUMN, 0)
    if perturb:
        least = per_matrix(scale_of(bands) * epsilon(b.dtype), pivots)
        pivots = partwise(Op.MULTIPLY, phase(pivots), least).where(abs(pivots) < least, pivots)
    x, _, _ = loop("tridiagonal_substitution", size, [x, zeros, zeros], substitute, [upper, pivots])
    return x, anywhere(pivots.equals(0))


def _exchanged(flags: Term, x: Term, y: Term) -> tuple[Term, Term]:
    return y.where(per_matrix(flags, x), x), x.where(per_matrix(flags, x), y)


def _without_first(row: Term) -> Term:
    return row.slice(1, 1, 3).pad(1, 0, 1)


def csr_product(values: Term, columns: Term, row_starts: Term, dense: Term) -> Term:
    """A matrix in compressed sparse rows times a dense matrix. Values past the last row's end are padding."""
    rows, places = row_starts.dims[0] - 1, Term.iota(values.dims, 0, row_starts.dtype)
    row = filled(0, values.dims, DType.S32)
    for bit in reversed(range(rows.bit_length())):  # A binary search for the last row that starts by each place.
        further = row + (1 << bit)
        row = further.where(Term(build.take(row_starts.node, further.node, 0)) <= places, row)
    terms = Term(build.take(dense.node, columns.node, 0))
    terms *= values.broadcast(terms.dims, [0])
    numbers = attrs.Scatter(
        update_window_dims=(1,), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0,), index_vector_dim=1
    )
    total = filled(0, (rows, dense.dims[1]), dense.dtype)
    return Term(build.scatter([total.node], row.node, [terms.node], numbers, build.reducer(Op.ADD, dense.dtype)))
