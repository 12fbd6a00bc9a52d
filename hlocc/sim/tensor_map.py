"""Tensor maps: the driver's rules for them, the simulator's own 128-byte encoding, and the boxes that they describe."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hlocc.diagnostics import LaunchError
from hlocc.runtime.device import Pointer, TensorMap

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
MAX_RANK = 5

DATA_TYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name.lower()) for name in ("UINT8", "UINT16", "UINT32", "INT32", "UINT64", "INT64")},
    **{name: np.dtype(name.lower()) for name in ("FLOAT16", "FLOAT32", "FLOAT64")},
    "BFLOAT16": np.dtype(ml_dtypes.bfloat16),
    "TFLOAT32": np.dtype(np.float32),  # Loads round it.
}
SWIZZLE_BYTES = {"NONE": 16, "32B": 32, "64B": 64, "128B": 128}
L2_PROMOTIONS = ("NONE", "L2_64B", "L2_128B", "L2_256B")
OOB_FILLS = ("NONE", "NAN_REQUEST_ZERO_FMA")
REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

_MAGIC = b"hlocc:tm"
_LAYOUT = struct.Struct(f"<8s4BQ{MAX_RANK}Q{MAX_RANK - 1}Q{MAX_RANK}H{MAX_RANK}B")


def _broken_rules(tensor: TensorMap) -> Iterator[str]:
    rank = len(tensor.dims)
    choices = (
        ("data type", tensor.data_type, DATA_TYPES),
        ("interleave", tensor.interleave, ("NONE",)),
        ("swizzle", tensor.swizzle, SWIZZLE_BYTES),
        ("L2 promotion", tensor.l2_promotion, L2_PROMOTIONS),
        ("fill", tensor.oob_fill, OOB_FILLS),
    )
    for what, value, known in choices:
        if value not in known:
            yield f"its {what} is {value}, and the simulator has only {', '.join(known)}"
    if not 1 <= rank <= MAX_RANK:
        yield f"its rank is {rank}, not 1 to {MAX_RANK}"
    if (len(tensor.byte_strides) + 1, len(tensor.box), len(tensor.element_strides)) != (rank,) * 3:
        yield f"at rank {rank} it needs {rank - 1} byte strides, {rank} box sizes and {rank} element strides"
    if tensor.base.address % 16 or not 0 <= tensor.base.address < 1 << 64:
        yield "its address is not a multiple of 16"
    if not all(0 < size <= 1 << 32 for size in tensor.dims):
        yield f"its sizes {tensor.dims} are not all from 1 to 2^32"
    if not all(0 <= stride < 1 << 40 and stride % 16 == 0 for stride in tensor.byte_strides):
        yield f"its strides {tensor.byte_strides} are not all multiples of 16 below 2^40"
    if not all(0 < size <= 256 for size in tensor.box):
        yield f"its box sizes {tensor.box} are not all from 1 to 256"
    if not all(0 < stride <= 8 for stride in tensor.element_strides):
        yield f"its element strides {tensor.element_strides} are not all from 1 to 8"
    row = tensor.box[0] * DATA_TYPES[tensor.data_type].itemsize
    if row % 16:
        yield f"a row of its box has {row} bytes, not a multiple of 16"
    if tensor.swizzle != "NONE" and row > SWIZZLE_BYTES[tensor.swizzle]:
        yield f"a row of its box has {row} bytes, more than the {tensor.swizzle} swizzle spans"
    if tensor.oob_fill != "NONE" and "FLOAT" not in tensor.data_type:
        yield "only floating-point types can be filled with NaN"


def encode_tensor_map(tensor: TensorMap) -> bytes:
    """What cuTensorMapEncodeTiled does: check the documented rules and return 128 opaque bytes."""
    if rule := next(_broken_rules(tensor), None):
        raise LaunchError(f"invalid tensor map: {rule}")

    def padded(numbers: Sequence[int]) -> list[int]:
        return [*numbers, *[0] * (MAX_RANK - len(tensor.dims))]

    kinds = (
        list(DATA_TYPES).index(tensor.data_type),
        list(SWIZZLE_BYTES).index(tensor.swizzle),
        OOB_FILLS.index(tensor.oob_fill),
    )
    arrays = (tensor.dims, tensor.byte_strides, tensor.box, tensor.element_strides)
    numbers = [number for array in arrays for number in padded(array)]
    return _LAYOUT.pack(_MAGIC, len(tensor.dims), *kinds, tensor.base.address, *numbers).ljust(TENSOR_MAP_BYTES, b"\0")


def decode_tensor_map(raw: bytes) -> TensorMap | None:
    """The map that `encode_tensor_map` made these bytes from, if it did. Its base has no extent."""
    if len(raw) != TENSOR_MAP_BYTES or not raw.startswith(_MAGIC):
        return None
    _, rank, data_type, swizzle, fill, address, *numbers = _LAYOUT.unpack_from(raw)
    if data_type >= len(DATA_TYPES) or swizzle >= len(SWIZZLE_BYTES) or fill >= len(OOB_FILLS):
        return None
    starts = (0, MAX_RANK, 2 * MAX_RANK - 1, 3 * MAX_RANK - 1)
    dims, strides, box, steps = (tuple(numbers[start : start + rank]) for start in starts)
    tensor = TensorMap(
        list(DATA_TYPES)[data_type], Pointer(address, 0), dims, strides[: rank - 1], box, steps,
        swizzle=list(SWIZZLE_BYTES)[swizzle], oob_fill=OOB_FILLS[fill],
    )  # fmt: skip
    return None if next(_broken_rules(tensor), None) else tensor


def box_steps(tensor: TensorMap) -> list[range]:
    """The offsets from a box's corner along each axis. The innermost axis ignores its element stride."""
    return [range(0, size, step) for size, step in zip(tensor.box, (1, *tensor.element_strides[1:]))]


def box_elements(tensor: TensorMap, corner: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The address of each element of a box that lies inside the tensor, and which of the box's elements those are."""
    addresses, inside = np.array(tensor.base.address, np.uint64).view(np.int64), np.array(True)
    strides = (DATA_TYPES[tensor.data_type].itemsize, *tensor.byte_strides)
    for start, steps, size, stride in zip(corner, box_steps(tensor), tensor.dims, strides):
        indices = start + np.array(steps, np.int64)
        addresses = np.add.outer(indices * stride, addresses)
        inside = np.logical_and.outer((indices >= 0) & (indices < size), inside)
    return addresses[inside], inside.ravel()


def box_chunks(tensor: TensorMap, start: int, count: int) -> NDArray[np.int64]:
    """The shared address of each 16 bytes of a box. The swizzle applies to the address, not the offset."""
    span = SWIZZLE_BYTES[tensor.swizzle]
    per_row = tensor.box[0] * DATA_TYPES[tensor.data_type].itemsize // 16
    rows, columns = np.divmod(np.arange(count), per_row)
    addresses: NDArray[np.int64] = start + rows * max(span, 16 * per_row) + 16 * columns
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4
