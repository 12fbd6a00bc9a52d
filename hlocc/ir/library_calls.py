"""The custom calls that stand for one routine of a vendor's library, and the arrays that each takes and gives.

cuSOLVER's matrices are column-major, so a batch of them is `[batch, column, row]`. Its routines work in place: the
first result starts as a copy of the first operand. The last is LAPACK's `info` for each matrix.
"""

from collections.abc import Sequence

from hlocc.ir.attrs import CustomCall
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.shapes import Shape

CUSOLVER = "hlocc$cusolver$"  # A target is this and a routine.
SOLVER_TYPES = (DType.F32, DType.F64, DType.C64, DType.C128)
MOST_ELEMENTS = 2**31 - 1  # Of a matrix: some routines count in 32 bits.

# Complex routines go by the names of the real ones. Cholesky and eigenvalues read the lower triangle.
ROUTINES = ("potrf", "getrf", "geqrf", "orgqr", "ormqr", "ormqr_adjoint", "syevd", "gesvd_values", "gesvd", "gesvdp")
WITH_FREE_SIGNS = ("syevd", "gesvd", "gesvdp")  # Their vectors are not unique.


def library_routine(node: Instruction) -> str | None:
    target = node.attrs.custom_call_target if isinstance(node.attrs, CustomCall) else ""
    routine = target.removeprefix(CUSOLVER)
    return routine if target.startswith(CUSOLVER) and routine in ROUTINES else None


def result_shapes(routine: str, operands: Sequence[Shape]) -> list[Shape] | None:
    """None if the routine does not take such operands."""
    if not operands or operands[0].rank != 3 or operands[0].dtype not in SOLVER_TYPES:
        return None
    matrices, *others = operands
    dtype, (batch, columns, rows) = matrices.dtype, matrices.dims
    if any(x.dtype is not dtype or not 0 < x.size <= batch * MOST_ELEMENTS for x in operands):
        return None
    steps, values = min(rows, columns), Shape(dtype.real, (batch, rows))
    reflectors = others[-1].size // batch if others else 0
    more: list[Shape]
    match routine, [x.dims for x in others]:
        case "potrf", [] if rows == columns:
            more = []
        case "getrf", []:
            more = [Shape(DType.S64, (batch, steps))]
        case "geqrf", []:
            more = [Shape(dtype, (batch, steps))]
        case "orgqr", [taus] if taus == (batch, reflectors) and reflectors <= columns <= rows:
            more = []
        case "ormqr" | "ormqr_adjoint", [vectors, taus] if reflectors <= rows:
            if (vectors, taus) != ((batch, reflectors, rows), (batch, reflectors)):
                return None
            more = []
        case "syevd" | "gesvd_values", [] if rows == columns:
            more = [values]
        case "gesvd" | "gesvdp", [] if rows == columns:
            more = [values, matrices, matrices]  # U, and then V* from gesvd but V from gesvdp.
        case _:
            return None
    return [matrices, *more, Shape(DType.S32, (batch,))]
