"""Cholesky factors, triangular solves and LU factors of batches of matrices.

The first two halve the matrix until it is small, so most of the work is in dots. A small one, like any LU, takes a loop
of whole-array steps.
"""

import math

from hlocc.ir import attrs, build
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.term import Term, concatenate
from hlocc.passes.legalise.types import working_type

BLOCK = 128
ROW, COLUMN = 1, 2  # Dimension 0 is the batch.
_PRODUCT = attrs.Dot((0,), (COLUMN,), (0,), (ROW,), operand_precision=("highest", "highest"))


def cholesky(node: Instruction) -> Instruction:
    """Reads one triangle and zeroes the other. A matrix that is not positive definite gives NaN throughout."""
    (a,), lower = _batches(node), node.attrs_as(attrs.Cholesky).lower
    factor = _factor(a if lower else _transposed(a))
    failed = ~(_real(factor) > 0) & _index(a, ROW).equals(_index(a, COLUMN))
    any_failed = build.reduce(failed.node, failed.lift(False).node, [ROW, COLUMN], build.reducer(Op.OR, failed.dtype))
    factor = factor.where(~Term(any_failed).broadcast(a.dims, [0]), math.nan)
    return (factor if lower else _transposed(factor)).reshape(node.shape.dims).node


def triangular_solve(node: Instruction) -> Instruction:
    (a, b), how = _batches(node), node.attrs_as(attrs.TriangularSolve)
    lower = how.lower
    if how.transpose_a == "ADJOINT":
        a = a.conjugate()
    if (how.transpose_a != "NO_TRANSPOSE") == how.left_side:  # Solving from the right transposes everything.
        a, lower = _transposed(a), not lower
    b = b if how.left_side else _transposed(b)
    if lower:
        x = _solve(a, b, how.unit_diagonal)
    else:
        x = _reversed(_solve(_reversed(a, ROW, COLUMN), _reversed(b, ROW), how.unit_diagonal), ROW)
    return (x if how.left_side else _transposed(x)).reshape(node.shape.dims).node


def lu(node: Instruction) -> list[Instruction]:
    """LAPACK's getrf: both factors in one matrix, and the row that each step swapped in, counted from 1."""
    (matrix,) = node.operands
    *batch, rows, columns = matrix.shape.dims
    a, steps = Term(matrix).reshape((math.prod(batch), rows, columns)), min(rows, columns)
    swaps = Term.iota((math.prod(batch), steps), ROW)
    factors, found = map(Term, build.for_loop("lu", steps, [a.node, swaps.node], _pivot_and_eliminate))
    return [factors.reshape(matrix.shape.dims).node, (found + 1).reshape((*batch, steps)).node]


def permutation_of_swaps(node: Instruction) -> list[Instruction]:
    """The order of the rows after LU's swaps, which here count from 0."""

    def swap(*state: Instruction) -> list[Instruction]:
        j, order, swaps = map(Term, state)
        return [_swapped(order, j, swaps.at(ROW, j)).node, swaps.node]

    *batch, steps = node.operands[0].shape.dims
    swaps = Term(node.operands[0]).reshape((math.prod(batch), steps))
    order = Term.iota((math.prod(batch), node.shape.dims[-1]), ROW)
    return [build.reshape(build.for_loop("permutation", steps, [order.node, swaps.node], swap)[0], node.shape.dims)]


def _pivot_and_eliminate(*state: Instruction) -> list[Instruction]:
    j, a, swaps = map(Term, state)
    column = a.at(COLUMN, j)
    sizes = _real(column).apply(Op.ABS) + (column.apply(Op.IMAG).apply(Op.ABS) if a.dtype.is_complex else 0)
    candidates = sizes.where(_index(sizes, ROW) >= j, -1)
    best = Term(build.element(build.make(Op.TOPK, [candidates.node], attrs.TopK(1)), 1)).at(ROW, 0)
    a = _swapped(a, j, best)
    row, column = a.at(ROW, j), a.at(COLUMN, j)
    pivot = column.at(ROW, j).broadcast(column.dims, [0])
    down = column.where(pivot.equals(0), column / pivot).broadcast(a.dims, [0, ROW])
    place = _index(a, COLUMN)
    below = down.where(place.equals(j), (a - down * row.broadcast(a.dims, [0, COLUMN])).where(place > j, a))
    return [below.where(_index(a, ROW) > j, a).node, swaps.updated(ROW, j, best).node]


def _swapped(x: Term, j: Term, others: Term) -> Term:
    """With row j of each in the batch exchanged for another."""
    rest = [d for d in range(x.rank) if d != ROW]
    numbers = attrs.Gather(
        offset_dims=tuple(range(1, x.rank - 1)),
        collapsed_slice_dims=(ROW,),
        start_index_map=(ROW,),
        operand_batching_dims=(0,),
        start_indices_batching_dims=(0,),
        index_vector_dim=1,
        slice_sizes=(1, 1, *x.dims[COLUMN:]),
    )
    ours, theirs = x.at(ROW, j), Term(build.gather(x.node, others.node, numbers))
    place = _index(x, ROW)
    moved = ours.broadcast(x.dims, rest).where(place.equals(others.broadcast(x.dims, [0])), x)
    return theirs.broadcast(x.dims, rest).where(place.equals(j), moved)


def _factor(a: Term) -> Term:
    """The lower triangular L of `a = L L*`."""
    size = a.dims[ROW]
    if size <= BLOCK:
        factor = Term(build.for_loop("cholesky", size, [a.node], _eliminate_column)[0])
        return factor.where(_index(a, ROW) >= _index(a, COLUMN), 0)
    corner, below, rest = _quarters(a)
    corner = _factor(corner)
    beside = _solve(corner, _adjoint(below), unit_diagonal=False)
    below = _adjoint(beside)
    rest = _factor(rest - _product(below, beside))
    top = concatenate([corner, a.lift(0).broadcast(beside.dims)], COLUMN)
    return concatenate([top, concatenate([below, rest], COLUMN)], ROW)


def _eliminate_column(index: Instruction, matrix: Instruction) -> list[Instruction]:
    j, a = Term(index), Term(matrix)
    column = a.at(COLUMN, j)
    pivot = _real(column.at(ROW, j)).apply(Op.SQRT).to(a.dtype).broadcast(column.dims, [0])
    column = pivot.where(_index(column, ROW).equals(j), column / pivot)
    down, across = column.broadcast(a.dims, [0, ROW]), column.conjugate().broadcast(a.dims, [0, COLUMN])
    place = _index(a, COLUMN)
    return [down.where(place.equals(j), (a - down * across).where(place > j, a)).node]


def _solve(a: Term, b: Term, unit_diagonal: bool) -> Term:
    """The X of `a X = b`, reading only the lower triangle."""

    def substitute(*state: Instruction) -> list[Instruction]:
        j, x, a = map(Term, state)
        column, row = a.at(COLUMN, j), x.at(ROW, j)
        if not unit_diagonal:
            row /= column.at(ROW, j).broadcast(row.dims, [0])
        solved, place = row.broadcast(x.dims, [0, COLUMN]), _index(x, ROW)
        remaining = x - column.broadcast(x.dims, [0, ROW]) * solved
        return [solved.where(place.equals(j), remaining.where(place > j, x)).node, a.node]

    size = a.dims[ROW]
    if size <= BLOCK:
        return Term(build.for_loop("triangular_solve", size, [b.node, a.node], substitute)[0])
    corner, below, rest = _quarters(a)
    half = corner.dims[ROW]
    first = _solve(corner, b.slice(ROW, 0, half), unit_diagonal)
    return concatenate([first, _solve(rest, b.slice(ROW, half, size) - _product(below, first), unit_diagonal)], ROW)


def _batches(node: Instruction) -> list[Term]:
    dtype = working_type(*(x.shape.dtype for x in node.operands))
    count = math.prod(node.shape.dims[:-2])
    return [Term(x).to(dtype).reshape((count, *x.shape.dims[-2:])) for x in node.operands]


def _quarters(a: Term) -> tuple[Term, Term, Term]:
    """The top left, bottom left and bottom right parts, split at a multiple of the block size."""
    size = a.dims[ROW]
    half = math.ceil(size / (2 * BLOCK)) * BLOCK
    left, bottom = a.slice(COLUMN, 0, half), a.slice(ROW, half, size)
    return left.slice(ROW, 0, half), left.slice(ROW, half, size), bottom.slice(COLUMN, half, size)


def _index(x: Term, axis: int) -> Term:
    return Term.iota(x.dims, axis)


def _product(a: Term, b: Term) -> Term:
    return Term(build.dot(a.node, b.node, _PRODUCT))


def _reversed(x: Term, *axes: int) -> Term:
    return Term(build.reverse(x.node, axes))


def _transposed(x: Term) -> Term:
    return x.transpose([0, COLUMN, ROW])


def _real(x: Term) -> Term:
    return x.apply(Op.REAL) if x.dtype.is_complex else x


def _adjoint(x: Term) -> Term:
    return _transposed(x).conjugate()
