"""An atom is one such instruction: who issues it, where its operands lie, and how it is waited for."""

from collections.abc import Mapping

from hlocc.ir.dtypes import DType
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE, WARPGROUP_SIZE, Target

FRAGMENT_BYTES = 32  # What every matrix atom takes along k.
FRAGMENT_WORDS = 4  # What a thread holds of that, of a left operand in registers.
SQUARE = 16  # A warp's share of an accumulator is made of squares of this side.
WIDEST_TILE = 256  # In columns: an f32 accumulator then takes half of a thread's registers.


@frozen(eq=False)
class MatrixAtom:
    name: str
    threads: int  # That issue it together.
    rows: int  # Of its result.
    is_asynchronous: bool  # If so, it reads shared memory itself, through the async proxy, and must be waited for.
    types: Mapping[DType, str]  # The end of its opcode, by the type of its operands. F32 stands for TF32.
    transposes: tuple[int, ...]  # The widths, in bytes, at which an operand's k need not run along memory.

    def takes(self, dtype: DType, k_major: bool) -> bool:
        return dtype in self.types and (k_major or dtype.bytes in self.transposes)


MMA = MatrixAtom(
    "mma",
    WARP_SIZE,
    16,
    is_asynchronous=False,
    types={
        DType.BF16: "m16n8k16.row.col.f32.bf16.bf16.f32",
        DType.F16: "m16n8k16.row.col.f32.f16.f16.f32",
        DType.F32: "m16n8k8.row.col.f32.tf32.tf32.f32",
        DType.S8: "m16n8k32.row.col.s32.s8.s8.s32",
        DType.F64: "m16n8k4.row.col.f64.f64.f64.f64",
    },
    transposes=(2, 4, 8),
)
HALF_F64 = "m8n8k4.row.col.f64.f64.f64.f64"  # Before sm_90, f64 takes two of these.
WGMMA = MatrixAtom(
    "wgmma",
    WARPGROUP_SIZE,
    64,
    is_asynchronous=True,
    types={
        DType.BF16: "k16.f32.bf16.bf16",
        DType.F16: "k16.f32.f16.f16",
        DType.F32: "k8.f32.tf32.tf32",
        DType.F8E4M3FN: "k32.f32.e4m3.e4m3",
        DType.F8E5M2: "k32.f32.e5m2.e5m2",
        DType.S8: "k32.s32.s8.s8",
    },
    transposes=(2,),
)


def matrix_atoms(target: Target) -> tuple[MatrixAtom, ...]:
    """The fastest first."""
    return (WGMMA, MMA) if target.has_wgmma else (MMA,)


def total_type(dtype: DType) -> DType:
    """What products of that type are added up in."""
    return DType.S32 if dtype.is_integer else DType.F64 if dtype is DType.F64 else DType.F32


def tensor_rate(dtype: DType, target: Target) -> float:
    """Flops in a microsecond."""
    return target.f64_flops_per_us if dtype is DType.F64 else target.tensor_flops_per_us * 2 / dtype.bytes


@frozen(eq=False)
class CopyAtom:
    """A way into shared memory."""

    name: str
    is_asynchronous: bool = False
    uses_mbarrier: bool = False  # If so, one thread copies a whole box, through the async proxy.


STORE = CopyAtom("st.shared")
STMATRIX = CopyAtom("stmatrix")  # From an accumulator's layout, in 16 bits.
CP_ASYNC = CopyAtom("cp.async", is_asynchronous=True)
TMA = CopyAtom("tma", is_asynchronous=True, uses_mbarrier=True)
