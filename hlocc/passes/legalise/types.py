"""Choosing the type in which to compute."""

from collections.abc import Iterable

from hlocc.ir.dtypes import DType, holds

_USUAL = (DType.S8, DType.S16, DType.S32, DType.S64, DType.BF16, DType.F16, DType.F32, DType.F64, DType.C64, DType.C128)


def holder(dtypes: Iterable[DType]) -> DType:
    """The narrowest usual type that holds them all. Integers too wide for any are rounded to the widest float."""
    dtypes = tuple(dtypes)
    inexact = [dtype for dtype in dtypes if dtype.is_float or dtype.is_complex]
    if inexact and any(dtype.is_integer and dtype.bits > 16 for dtype in dtypes):
        dtypes = (*inexact, DType.F32)
    candidates = (wide for wide in (*dtypes, *_USUAL) if inexact or not (wide.is_float or wide.is_complex))
    return next((wide for wide in candidates if all(holds(wide, dtype) for dtype in dtypes)), DType.U64)


def working_type(*dtypes: DType) -> DType:
    """For the inside of an operation that should round only its result: at least f32."""
    return holder((*dtypes, DType.F32))
