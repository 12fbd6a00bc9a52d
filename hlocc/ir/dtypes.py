"""Element types."""

from enum import Enum, auto
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np


class Family(Enum):
    PRED = auto()
    SIGNED = auto()
    UNSIGNED = auto()
    FLOAT = auto()
    COMPLEX = auto()
    OTHER = auto()  # Not the type of an array.


class DType(Enum):
    PRED = "pred", 1, Family.PRED, "bool"
    S1 = "s1", 1, Family.SIGNED, "int1"
    S2 = "s2", 2, Family.SIGNED, "int2"
    S4 = "s4", 4, Family.SIGNED, "int4"
    S8 = "s8", 8, Family.SIGNED, "int8"
    S16 = "s16", 16, Family.SIGNED, "int16"
    S32 = "s32", 32, Family.SIGNED, "int32"
    S64 = "s64", 64, Family.SIGNED, "int64"
    U1 = "u1", 1, Family.UNSIGNED, "uint1"
    U2 = "u2", 2, Family.UNSIGNED, "uint2"
    U4 = "u4", 4, Family.UNSIGNED, "uint4"
    U8 = "u8", 8, Family.UNSIGNED, "uint8"
    U16 = "u16", 16, Family.UNSIGNED, "uint16"
    U32 = "u32", 32, Family.UNSIGNED, "uint32"
    U64 = "u64", 64, Family.UNSIGNED, "uint64"
    F4E2M1FN = "f4e2m1fn", 4, Family.FLOAT, "float4_e2m1fn"
    F6E2M3FN = "f6e2m3fn", 6, Family.FLOAT, "float6_e2m3fn"
    F6E3M2FN = "f6e3m2fn", 6, Family.FLOAT, "float6_e3m2fn"
    F8E3M4 = "f8e3m4", 8, Family.FLOAT, "float8_e3m4"
    F8E4M3 = "f8e4m3", 8, Family.FLOAT, "float8_e4m3"
    F8E4M3B11FNUZ = "f8e4m3b11fnuz", 8, Family.FLOAT, "float8_e4m3b11fnuz"
    F8E4M3FN = "f8e4m3fn", 8, Family.FLOAT, "float8_e4m3fn"
    F8E4M3FNUZ = "f8e4m3fnuz", 8, Family.FLOAT, "float8_e4m3fnuz"
    F8E5M2 = "f8e5m2", 8, Family.FLOAT, "float8_e5m2"
    F8E5M2FNUZ = "f8e5m2fnuz", 8, Family.FLOAT, "float8_e5m2fnuz"
    F8E8M0FNU = "f8e8m0fnu", 8, Family.FLOAT, "float8_e8m0fnu"
    BF16 = "bf16", 16, Family.FLOAT, "bfloat16"
    F16 = "f16", 16, Family.FLOAT, "float16"
    F32 = "f32", 32, Family.FLOAT, "float32"
    F64 = "f64", 64, Family.FLOAT, "float64"
    C64 = "c64", 64, Family.COMPLEX, "complex64"
    C128 = "c128", 128, Family.COMPLEX, "complex128"
    TOKEN = "token", 0, Family.OTHER, ""
    OPAQUE = "opaque", 0, Family.OTHER, ""
    TUPLE = "tuple", 0, Family.OTHER, ""

    def __init__(self, spelling: str, bits: int, family: Family, numpy_name: str) -> None:
        self.spelling, self.bits, self.family, self.numpy_name = spelling, bits, family, numpy_name
        self.bytes = (bits + 7) // 8  # As in NumPy, a type narrower than a byte sits in the low bits of one.
        self.is_signed = family is Family.SIGNED
        self.is_integer = family in (Family.SIGNED, Family.UNSIGNED)
        self.is_float = family is Family.FLOAT
        self.is_complex = family is Family.COMPLEX

    __hash__ = object.__hash__  # Enum's own hashes the name, in Python.

    def __str__(self) -> str:
        return self.spelling

    __repr__ = __str__

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.numpy_name, self.numpy_name))

    @property
    def real(self) -> "DType":
        """The type of a complex number's parts; any other type is its own."""
        return {DType.C64: DType.F32, DType.C128: DType.F64}.get(self, self)


DTYPES = {dtype.spelling: dtype for dtype in DType}

# The operands that go to cuBLASLt, and the results that it gives for each.
GEMM_TYPES = {
    DType.BF16: (DType.BF16, DType.F32),
    DType.F16: (DType.F16, DType.F32),
    DType.F32: (DType.F32,),
    DType.F64: (DType.F64,),
}

# The types that NCCL reduces. Its 8-bit floats are left out: they need sm_90, and would round after every step.
NCCL_INTEGERS = (DType.S8, DType.U8, DType.S32, DType.U32, DType.S64, DType.U64)
NCCL_FLOATS = (DType.F16, DType.BF16, DType.F32, DType.F64)


_WITH_ALL_SPECIAL_VALUES = (DType.BF16, DType.F16, DType.F32, DType.F64)


@cache
def holds(wide: DType, narrow: DType) -> bool:
    """Whether converting from `narrow` to `wide` loses nothing."""
    if wide is narrow:
        return True
    narrow = DType.U1 if narrow is DType.PRED else narrow
    if wide.is_integer and narrow.is_integer:
        return wide.bits - wide.is_signed >= narrow.bits - narrow.is_signed and wide.is_signed >= narrow.is_signed
    if wide.real not in _WITH_ALL_SPECIAL_VALUES or narrow.is_complex > wide.is_complex:
        return False
    ours = ml_dtypes.finfo(wide.real.numpy)
    if narrow.is_integer:
        return bool(narrow.bits <= ours.nmant + 1)
    theirs = ml_dtypes.finfo(narrow.real.numpy)
    return bool(ours.nmant >= theirs.nmant and ours.nexp >= theirs.nexp)


def integer_type(bits: int, *, signed: bool) -> DType:
    return DTYPES[f"{'s' if signed else 'u'}{bits}"]


def complex_type(part: DType) -> DType:
    return DType.C128 if part is DType.F64 else DType.C64
