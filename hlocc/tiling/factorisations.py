"""Rough times of a factorisation, generated and by cuSOLVER, to choose between the two.

Both wait for each column in turn. Generated kernels take the whole batch through that wait together, and the library
one matrix after another. The generated side is fitted to the cost model for f32 on sm_90a, with ten sweeps of Jacobi's
method. The library's side is an estimate that no GPU has confirmed: the GPU kit's step `cusolver` times both.
"""

from hlocc.ir.dtypes import DType
from hlocc.support.frozen import frozen
from hlocc.target import DEFAULT_ARCH, KIB, TARGETS, Target

LEAST_BYTES = 256 * KIB  # A smaller matrix takes so few generated kernels that the figures below overstate them.
CALL_US = 100  # The host's work for a call, which no graph can hold, and the transposes around it.


@frozen
class _Pace:
    column_us: float
    update_ps: float  # For each element of the matrix, and each column that is eliminated.

    def us(self, dtype: DType, together: int, elements: int, columns: int, target: Target) -> float:
        weight = dtype.bytes / 4 * (2 if dtype.is_complex else 1)
        slower = TARGETS[DEFAULT_ARCH].scalar_flops_per_us / target.scalar_flops_per_us
        return columns * (self.column_us + together * elements * self.update_ps * 1e-6 * weight * slower)


# Generated, then the library's.
_REFLECTING = _Pace(0.5, 0.135), _Pace(0.4, 0.06)
_SINGULAR_VALUES = _Pace(45, 7.5), _Pace(30, 3)
_PACES = {
    "potrf": (_Pace(0.85, 0.03), _Pace(0.35, 0.012)),
    "getrf": (_Pace(3.6, 0.08), _Pace(2.2, 0.03)),
    "geqrf": (_Pace(3.2, 0.2), _Pace(2.5, 0.06)),
    "syevd": (_Pace(38, 7), _Pace(10, 1)),
    **dict.fromkeys(("orgqr", "ormqr", "ormqr_adjoint"), _REFLECTING),
    **dict.fromkeys(("gesvd_values", "gesvd", "gesvdp"), _SINGULAR_VALUES),
}


def library_us(routine: str, dtype: DType, batch: int, elements: int, columns: int, target: Target) -> float:
    """Each matrix has so many `elements`, and so many `columns` are eliminated or reflectors applied."""
    return batch * (CALL_US + _PACES[routine][1].us(dtype, 1, elements, columns, target))


def library_is_faster(routine: str, dtype: DType, batch: int, elements: int, columns: int, target: Target) -> bool:
    generated_us = _PACES[routine][0].us(dtype, batch, elements, columns, target)
    is_large = elements * dtype.bytes >= LEAST_BYTES
    return is_large and library_us(routine, dtype, batch, elements, columns, target) < generated_us
