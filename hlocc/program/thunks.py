"""The steps of a compiled program. Thunks are data: they hold no device handle and no graph node."""

from collections.abc import Iterable, Iterator
from typing import Literal

from hlocc.program.signature import ArraySpec
from hlocc.support.frozen import frozen
from hlocc.target import Dim3


@frozen
class BufferSlice:
    allocation: int  # Its position in the program's list.
    offset: int
    size: int

    def overlaps(self, other: "BufferSlice") -> bool:
        end, other_end = self.offset + self.size, other.offset + other.size
        return self.allocation == other.allocation and max(self.offset, other.offset) < min(end, other_end)


@frozen
class DeviceArray:
    """A slice that the host or a library must read as an array."""

    spec: ArraySpec
    buffer: BufferSlice


@frozen
class Allocation:
    """Memory that the executor provides. All temporaries are slices of one allocation."""

    kind: Literal["parameter", "result", "constant", "temporary"]
    size: int
    data: bytes = b""  # Of a constant.


@frozen
class TensorView:
    """What a tensor map describes: a strided part of one of a launch's buffers, innermost dimension first.

    A row of its box has 32, 64 or 128 bytes, and is swizzled over that span.
    """

    read: int  # Among its `reads`. From format 2, it counts on through its `writes`.
    element_bytes: int
    start: int  # In elements, like the rest.
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    tf32: bool = False  # Whether its f32 elements are rounded to TF32 as they are copied. New in format 2.

    @property
    def data_type(self) -> str:
        """The driver's name for it. A plain copy cares only for the width."""
        return "TFLOAT32" if self.tf32 else f"UINT{8 * self.element_bytes}"


@frozen
class Launch:
    """The kernel's parameters are the addresses of `reads`, then of `writes`, then a tensor map for each view."""

    label: str  # The instruction's name in the optimised HLO.
    kernel: str
    grid: Dim3
    block: Dim3
    reads: tuple[BufferSlice, ...]
    writes: tuple[BufferSlice, ...]  # One that is also in `reads` is updated in place.
    shared_bytes: int = 0
    views: tuple[TensorView, ...] = ()


@frozen
class Copy:
    label: str
    destination: BufferSlice
    source: BufferSlice


@frozen
class Upload:
    """A copy from the host, of a constant that needs no other place on the device."""

    label: str
    destination: BufferSlice
    data: bytes


@frozen
class Memset:
    label: str
    destination: BufferSlice
    byte: int


@frozen
class While:
    label: str
    condition: tuple["Thunk", ...]
    flag: BufferSlice  # The pred that `condition` writes.
    body: tuple["Thunk", ...]


@frozen
class Repeat:
    """A loop whose trip count is known, so that the host need not wait for a condition."""

    label: str
    trips: int
    body: tuple["Thunk", ...]


@frozen
class Conditional:
    label: str
    selector: BufferSlice  # A pred (true takes branch 0) or an s32 (out of range takes the last branch).
    branches: tuple[tuple["Thunk", ...], ...]


@frozen
class Infeed:
    label: str
    results: tuple[DeviceArray, ...]


@frozen
class Outfeed:
    label: str
    operands: tuple[DeviceArray, ...]


@frozen
class RngState:
    """Writes the run's random state, the u64 pair {counter, seed}, then advances the counter."""

    label: str
    destination: BufferSlice
    delta: int


@frozen
class Fft:
    """A transform of the last `rank` dimensions, by cuFFT. An inverse is not divided by the length."""

    label: str
    kind: Literal["FFT", "IFFT", "RFFT", "IRFFT"]
    rank: int
    operand: DeviceArray  # IRFFT destroys it.
    result: DeviceArray

    @property
    def lengths(self) -> tuple[int, ...]:
        return (self.result if self.kind == "IRFFT" else self.operand).spec.dims[-self.rank :]

    @property
    def is_inverse(self) -> bool:
        return self.kind.startswith("I")


@frozen
class Matrices:
    """How cuBLASLt is to see an array: as a batch of column-major matrices. Strides count elements."""

    rows: int
    columns: int
    leading: int  # The stride between columns.
    batch_stride: int
    transposed: bool = False  # Whether the product takes their transposes.

    @property
    def taken(self) -> tuple[int, int]:
        """The rows and columns that the product sees."""
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)


@frozen
class Gemm:
    """`result = alpha a b`, by cuBLASLt. Sums are in f32, or in f64 if the arrays are."""

    label: str
    a: DeviceArray
    b: DeviceArray
    result: DeviceArray
    a_layout: Matrices
    b_layout: Matrices
    result_layout: Matrices
    batch: int = 1
    alpha: str = "1.0"  # In decimal.
    tf32: bool = False

    @property
    def matrices(self) -> tuple[tuple[DeviceArray, Matrices], ...]:
        return (self.a, self.a_layout), (self.b, self.b_layout), (self.result, self.result_layout)


@frozen
class LibraryCall:
    """One routine of a vendor's library, on whole arrays. `ir/library_calls.py` lists them. New in format 2."""

    label: str
    library: Literal["cusolver"]
    routine: str
    operands: tuple[DeviceArray, ...]
    results: tuple[DeviceArray, ...]


@frozen
class HostCall:
    """A custom call, which the user's Python handler computes."""

    label: str
    target: str
    operands: tuple[DeviceArray, ...]
    results: tuple[DeviceArray, ...]


@frozen
class Collective:
    """An exchange among ranks. Arrays are cut and joined along their first dimension, so as plain bytes."""

    label: str
    opcode: Literal[
        "all-reduce", "reduce-scatter", "all-gather", "all-to-all", "collective-broadcast", "collective-permute"
    ]
    operands: tuple[DeviceArray, ...]
    results: tuple[DeviceArray, ...]
    groups: tuple[tuple[int, ...], ...]  # Of ranks, in order. For a permute, each is a source and its target.
    reducer: Literal["", "add", "multiply", "minimum", "maximum"] = ""
    overlapped: bool = False  # If so, its arrays are in use until its `Wait`.


@frozen
class Wait:
    label: str
    collective: str  # The label of one earlier in the same block.


@frozen
class Transfer:
    """One end of a message. A rank that is the target of no pair receives zeros."""

    label: str
    end: Literal["send", "recv"]
    arrays: tuple[DeviceArray, ...]
    channel: int
    pairs: tuple[tuple[int, ...], ...] | None  # Sources and targets. None if the other end is a host program.


@frozen
class RankId:
    """Writes a u32."""

    label: str
    destination: BufferSlice
    axis: Literal["replica", "partition"]


Thunk = (
    (Launch | Copy | Upload | Memset | RngState | Fft | Gemm | LibraryCall)
    | (Collective | Wait | Transfer | RankId)
    | (While | Repeat | Conditional)
    | (Infeed | Outfeed | HostCall)
)


def blocks(thunk: Thunk) -> tuple[tuple[Thunk, ...], ...]:
    """The lists of thunks directly inside one."""
    match thunk:
        case Repeat():
            return (thunk.body,)
        case While():
            return thunk.condition, thunk.body
        case Conditional():
            return thunk.branches
    return ()


def walk(thunks: Iterable[Thunk]) -> Iterator[Thunk]:
    """Every thunk, each before those inside it."""
    for thunk in thunks:
        yield thunk
        for block in blocks(thunk):
            yield from walk(block)
