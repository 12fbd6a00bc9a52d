"""Factorisations as calls of cuSOLVER, with the results of the generated ones."""

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.library_calls import CUSOLVER, result_shapes
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.passes.legalise.linear_algebra.lu import permutation
from hlocc.passes.legalise.linear_algebra.matrices import (
    COLUMN,
    ROW,
    adjoint,
    anywhere,
    identity,
    index,
    nan_if,
    on_diagonal,
    per_matrix,
    real,
    resized,
    rough_size,
    transposed,
)


def other_order(x: Term) -> Term:
    """Matrices from row-major to column-major, or back. Vectors stay as they are."""
    return transposed(x) if x.rank == 3 else x


def _call(routine: str, *operands: Term) -> list[Term]:
    stored = [other_order(x).node for x in operands]
    shapes = result_shapes(routine, [x.shape for x in stored])
    assert shapes, routine
    call = build.make(Op.CUSTOM_CALL, stored, attrs.CustomCall(CUSOLVER + routine), like=Shape.tuple_of(shapes))
    return [other_order(Term(x)) for x in build.elements(call)]


def cholesky(a: Term, lower: bool) -> Term:
    factor, info = _call("potrf", a if lower else transposed(a))
    failed = ~info.equals(0) | anywhere(on_diagonal(a) & ~(real(factor) > 0))  # The library may let a NaN pass.
    factor = nan_if(failed, factor.where(index(a, ROW) >= index(a, COLUMN), 0))
    return factor if lower else transposed(factor)


def lu(a: Term) -> tuple[Term, Term, Term]:
    """`info` would only point at a zero pivot, and a singular matrix has factors too."""
    factors, pivots, _ = _call("getrf", a)
    swaps = pivots.to(DType.S32) - 1
    return factors, swaps, permutation(swaps, a.dims[ROW])


def qr(a: Term) -> tuple[Term, Term]:
    packed, taus, _ = _call("geqrf", a)
    return packed, taus


def orthogonal_factor(packed: Term, taus: Term) -> Term:
    return _call("orgqr", packed, taus)[0]


def reflected(packed: Term, taus: Term, c: Term, inverse: bool) -> Term:
    return _call("ormqr_adjoint" if inverse else "ormqr", c, resized(packed, c.dims[ROW], taus.dims[1]), taus)[0]


# These take square matrices, and say last which of them failed. The iterations are never given what is not finite.


def eigh(a: Term) -> tuple[Term, Term, Term]:
    """The eigenvalues in rising order, and the vectors."""
    a, is_unfit = _finite(a)
    vectors, values, info = _call("syevd", a)
    return values, vectors, is_unfit | ~info.equals(0)


def singular_values(a: Term) -> tuple[Term, Term]:
    a, is_unfit = _finite(a)
    _, values, info = _call("gesvd_values", a)
    return values, is_unfit | ~info.equals(0)


def svd(a: Term) -> tuple[Term, Term, Term, Term]:
    """S, U and V. The polar method is much the faster, but perturbs a nearly singular matrix: gesvd then takes over."""

    def by_qr_iteration(matrices: Instruction) -> Instruction:
        _, values, u, v_adjoint, info = _call("gesvd", Term(matrices))
        return build.tuple_(x.node for x in (values, u, adjoint(v_adjoint), info))

    a, is_unfit = _finite(a)
    _, values, u, v, info = _call("gesvdp", a)
    polar = build.tuple_(x.node for x in (values, u, v, info))
    is_spoilt = (~info.equals(0) | _not_finite(values) | _not_finite(u)).reduce(Op.OR, False, [0])
    again = build.computation("svd_by_qr_iteration", [a.node.shape], by_qr_iteration)
    kept = build.computation("svd_by_polar_method", [polar.shape], lambda results: results)
    values, u, v, info = map(Term, build.elements(build.conditional(is_spoilt.node, [a.node, polar], [again, kept])))
    return values, u, v, is_unfit | ~info.equals(0)


def _not_finite(x: Term) -> Term:
    return anywhere(~rough_size(x).apply(Op.IS_FINITE))


def _finite(a: Term) -> tuple[Term, Term]:
    """With the identity in place of each matrix that is not, and which those are."""
    is_unfit = _not_finite(a)
    return identity(a.dims, a.dtype).where(per_matrix(is_unfit, a), a), is_unfit
