"""The choice, for each factorisation, between generated kernels and cuSOLVER."""

from hlocc.ir.library_calls import MOST_ELEMENTS
from hlocc.ir.term import Term
from hlocc.options import Options, has_cusolver
from hlocc.passes.legalise.linear_algebra import cholesky, cusolver, householder, lu
from hlocc.passes.legalise.linear_algebra.matrices import COLUMN, ROW
from hlocc.support.frozen import frozen
from hlocc.tiling.factorisations import library_is_faster


@frozen
class Solver:
    options: Options

    def calls_library(self, routine: str, a: Term, columns: int) -> bool:
        """For a routine that changes `a`, and eliminates so many columns or applies so many reflectors."""
        options, batch, elements = self.options, a.dims[0], a.dims[ROW] * a.dims[COLUMN]
        if not (options.libraries and batch and columns and 0 < elements <= MOST_ELEMENTS):
            return False
        if options.cusolver is not None:
            return options.cusolver
        return library_is_faster(routine, a.dtype, batch, elements, columns, options.target) and has_cusolver()

    def cholesky(self, a: Term, lower: bool) -> Term:
        if self.calls_library("potrf", a, a.dims[ROW]):
            return cusolver.cholesky(a, lower)
        return cholesky.cholesky(a, lower)

    def lu(self, a: Term) -> tuple[Term, Term, Term]:
        return cusolver.lu(a) if self.calls_library("getrf", a, min(a.dims[ROW:])) else lu.lu(a)

    def qr(self, a: Term) -> tuple[Term, Term]:
        return cusolver.qr(a) if self.calls_library("geqrf", a, min(a.dims[ROW:])) else householder.qr(a)

    def orthogonal_factor(self, packed: Term, taus: Term) -> Term:
        if self.calls_library("orgqr", packed, taus.dims[1]):
            return cusolver.orthogonal_factor(packed, taus)
        return householder.orthogonal_factor(packed, taus)

    def reflected(self, packed: Term, taus: Term, c: Term, inverse: bool = False) -> Term:
        if self.calls_library("ormqr", c, taus.dims[1]) and c.dims[ROW] * taus.dims[1] <= MOST_ELEMENTS:
            return cusolver.reflected(packed, taus, c, inverse)
        return householder.reflected(packed, taus, c, inverse)
