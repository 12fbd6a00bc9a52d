"""Eigenvalues of Hermitian matrices, and singular values. A matrix that is not finite gives NaN throughout."""

from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.passes.legalise.linear_algebra import cusolver, jacobi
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
from hlocc.passes.legalise.linear_algebra.solver import Solver


def eigh(solver: Solver, a: Term, lower: bool) -> tuple[Term, Term]:
    """The eigenvectors as columns, and the eigenvalues in rising order."""
    a, scale = normalised(hermitian(a, lower))
    if solver.calls_library("syevd", a, a.dims[ROW]):
        values, vectors, failed = cusolver.eigh(a)
    else:
        values, vectors, failed = jacobi.diagonalised(a)
        values, order = _sorted(values, "LT")
        vectors = taken(vectors, order, COLUMN)
    failed |= ~scale.apply(Op.IS_FINITE)
    return nan_if(failed, vectors * per_column(_turns(vectors), vectors)), _rescaled(values, scale, failed)


def svd(solver: Solver, a: Term, full: bool) -> tuple[Term, Term, Term]:
    """The singular values in falling order, and the U and V of `a = U S V*`. With `a = Q R`, U is Q times that of R."""
    batch, rows, columns = a.dims
    if rows < columns:
        values, v, u = svd(solver, adjoint(a), full)
        return values, u, v
    if not columns:
        return real(a).sum([ROW]), identity((batch, rows, rows if full else 0), a.dtype), resized(a, 0, 0)
    a, scale = normalised(a)
    packed, taus = solver.qr(a)
    r = _triangle(packed)
    values, u, v, failed = cusolver.svd(r) if solver.calls_library("gesvdp", r, columns) else _by_jacobi(solver, r)
    failed |= ~scale.apply(Op.IS_FINITE)
    turns = per_column(_turns(v), v)
    u = solver.reflected(packed, taus, extended(u * turns, rows, rows if full else columns))
    return _rescaled(values, scale, failed), nan_if(failed, u), nan_if(failed, v * turns)


def singular_values(solver: Solver, a: Term) -> Term:
    a = a if a.dims[ROW] >= a.dims[COLUMN] else adjoint(a)
    columns = a.dims[COLUMN]
    if not solver.calls_library("gesvd_values", resized(a, columns, columns), columns):
        return svd(solver, a, full=False)[0]
    a, scale = normalised(a)
    values, failed = cusolver.singular_values(a if a.dims[ROW] == columns else _triangle(solver.qr(a)[0]))
    return _rescaled(values, scale, failed | ~scale.apply(Op.IS_FINITE))


def _by_jacobi(solver: Solver, r: Term) -> tuple[Term, Term, Term, Term]:
    """S, U, V and which failed. The rotations that make the columns of `R*` orthogonal are U, and V has those
    columns' directions. A second QR finds them, also where a column is zero or mere rounding."""
    orthogonal, rotations, failed = jacobi.orthogonalised(adjoint(r))
    values, order = _sorted(squared_size(orthogonal).sum([ROW]).apply(Op.SQRT), "GT")
    directions, taus = solver.qr(taken(orthogonal, order, COLUMN))
    v = solver.orthogonal_factor(directions, taus) * per_column(phase(diagonal(directions)), r)
    return values, taken(rotations, order, COLUMN), v, failed


def _triangle(packed: Term) -> Term:
    """The R of a QR with no more columns than rows."""
    r = resized(packed, packed.dims[COLUMN], packed.dims[COLUMN])
    return r.where(index(r, ROW) <= index(r, COLUMN), 0)


def _rescaled(values: Term, scale: Term, failed: Term) -> Term:
    return nan_if(failed, values * per_matrix(scale, values))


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
