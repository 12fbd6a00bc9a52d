"""Calls into the driver. The bindings return a status and raise nothing, so every call goes through `call`."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver

from hlocc.diagnostics import DeviceError
from hlocc.runtime.device import TensorMap

cu: Any = driver

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
SMALL_TENSOR_BYTES = 128 * 1024
LAST_FAULTY_ENCODER = 13010  # Drivers up to CUDA 13.1 set a flag that is wrong for small tensors.
# The statuses after which, says cuda.h, every call fails until the process is started again.
FATAL_STATUSES = frozenset({226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


class DriverError(DeviceError):
    def __init__(self, status: Any, doing: str) -> None:
        super().__init__(status, doing)
        self.status, self.doing = status, doing

    def __str__(self) -> str:
        _, meaning = cu.cuGetErrorString(self.status)
        return f"{self.doing} failed: {meaning.decode() if meaning else 'unknown error'} ({self.status.name})"


class GpuFault(DriverError):
    """A kernel has faulted, now or earlier. No new context cures that."""

    def __str__(self) -> str:
        return f"{super().__str__()}; after a kernel's fault the GPU is of no use until the process is restarted"


def call(function: Callable[..., Any], *arguments: Any, doing: str = "") -> Any:
    """What the function returns beside its status: nothing, one value or a list of them."""
    try:
        status, *values = function(*arguments)
    except RuntimeError as error:
        raise DeviceError(f"the NVIDIA driver cannot be used for {function.__name__}: {error}") from None
    if status != cu.CUresult.CUDA_SUCCESS:
        raise (GpuFault if status in FATAL_STATUSES else DriverError)(status, doing or function.__name__)
    return values[0] if len(values) == 1 else values


def encode_tensor_map(description: TensorMap) -> bytes:
    def array(element: Any, values: Sequence[int]) -> Any:
        return (element * max(len(values), 1))(*values)

    storage = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
    aligned = ctypes.addressof(storage) + -ctypes.addressof(storage) % TENSOR_MAP_ALIGNMENT
    status = _tensor_map_encoder()(
        aligned,
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{description.data_type}"),
        len(description.dims),
        description.base.address,
        array(ctypes.c_uint64, description.dims),
        array(ctypes.c_uint64, description.byte_strides),
        array(ctypes.c_uint32, description.box),
        array(ctypes.c_uint32, description.element_strides),
        getattr(cu.CUtensorMapInterleave, f"CU_TENSOR_MAP_INTERLEAVE_{description.interleave}"),
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{description.swizzle}"),
        getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_{description.l2_promotion}"),
        getattr(cu.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{description.oob_fill}"),
    )
    if status:
        raise DriverError(cu.CUresult(status), f"encoding {description}")
    encoded = bytearray(ctypes.string_at(aligned, TENSOR_MAP_BYTES))
    strides = (int("".join(filter(str.isdigit, description.data_type))) // 8, *description.byte_strides)
    span = 1 + sum((size - 1) * stride for size, stride in zip(description.dims, strides))
    if span < SMALL_TENSOR_BYTES and call(cu.cuDriverGetVersion) <= LAST_FAULTY_ENCODER:
        encoded[10] &= ~0x20  # Bit 21 of the second word, which CUTLASS and Triton also clear for these drivers.
    return bytes(encoded)


@cache
def _tensor_map_encoder() -> Callable[..., int]:
    """cuTensorMapEncodeTiled itself: some releases of the bindings hand it a map that is not aligned as it requires."""
    address, _ = call(cu.cuGetProcAddress, b"cuTensorMapEncodeTiled", 12000, 0)
    if not address:
        raise DeviceError("the NVIDIA driver is too old for tensor maps")
    number, pointer = ctypes.c_int, ctypes.c_void_p
    return ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)(int(address))
