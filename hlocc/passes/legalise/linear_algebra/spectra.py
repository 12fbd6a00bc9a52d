"""Eigenvalues of Hermitian matrices, and singular values. A matrix that is not finite gives NaN throughout."""

from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.passes.legalise.linear_algebra import householder, jacobi
from hlocc.passes.legalise.linear_algebra.matrices import (
    COLUMN,
    ROW,
    adjoint,
    diagonal,
    extended,
    first_largest,
    hermitian,
    identity,
    index,
    nan_if,
    normalised,
    per_column,
    per_matrix,
    phase,
    real,
    resized,
    squared_size,
    taken,
)


def eigh(a: Term, lower: bool) -> tuple[Term, Term]:
    """The eigenvectors as columns, and the eigenvalues in rising order."""
    a, scale = normalised(hermitian(a, lower))
    values, vectors, failed = jacobi.diagonalised(a)
    failed |= ~scale.apply(Op.IS_FINITE)
    values, order = _sorted(values, "LT")
    vectors = taken(vectors, order, COLUMN)
    return nan_if(failed, vectors * per_column(_turns(vectors), vectors)), nan_if(
        failed, values * per_matrix(scale, values)
    )


def svd(a: Term, full: bool) -> tuple[Term, Term, Term]:
    """The singular values in falling order, and the U and V of `a = U S V*`.

    With `a = Q R`, the rotations J make the columns of `R* J` orthogonal. So U is `Q J`, and V has those columns'
    directions. A second QR finds them, also where a column is zero or mere rounding.
    """
    batch, rows, columns = a.dims
    if rows < columns:
        values, v, u = svd(adjoint(a), full)
        return values, u, v
    if not columns:
        return real(a).sum([ROW]), identity((batch, rows, rows if full else 0), a.dtype), resized(a, 0, 0)
    a, scale = normalised(a)
    packed, taus = householder.qr(a)
    r = resized(packed, columns, columns)
    orthogonal, rotations, failed = jacobi.orthogonalised(adjoint(r.where(index(r, ROW) <= index(r, COLUMN), 0)))
    failed |= ~scale.apply(Op.IS_FINITE)
    values, order = _sorted(squared_size(orthogonal).sum([ROW]).apply(Op.SQRT), "GT")

    directions, their_taus = householder.qr(taken(orthogonal, order, COLUMN))
    v = householder.orthogonal_factor(directions, their_taus) * per_column(phase(diagonal(directions)), r)
    turns = per_column(_turns(v), v)
    u = extended(taken(rotations, order, COLUMN) * turns, rows, rows if full else columns)
    u = householder.reflected(packed, taus, u)
    return nan_if(failed, values * per_matrix(scale, values)), nan_if(failed, u), nan_if(failed, v * turns)


def _sorted(values: Term, direction: str) -> tuple[Term, Term]:
    """And where each came from."""
    shapes = [Shape(values.dtype)] * 2 + [Shape(DType.S32)] * 2
    before = build.computation("by_value", shapes, lambda a, b, *_: build.compare(direction, a, b, total_order=True))
    values, order = map(Term, build.elements(build.sort([values.node, index(values, 1).node], 1, before)))
    return values, order


def _turns(vectors: Term) -> Term:
    """The factors that make each column's largest element positive. Of equal ones, a slight slope picks the first."""
    sizes = abs(vectors)
    slope = 1 - index(sizes, ROW).to(sizes.dtype) / (64 * sizes.dims[ROW])
    largest = per_column(first_largest(sizes * slope, ROW), vectors)
    return phase(vectors.where(index(vectors, ROW).equals(largest), 0).sum([ROW])).conjugate()
