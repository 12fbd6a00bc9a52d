"""Arrays on the GPU, in and out through DLPack. cuda.core, which is slow to import, handles the capsules."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from hlocc.diagnostics import InputError
from hlocc.ir.attrs import Array
from hlocc.ir.dtypes import DType
from hlocc.program.signature import ArraySpec
from hlocc.runtime.buffers import Buffer
from hlocc.runtime.cuda.context import primary_context
from hlocc.runtime.cuda.driver import call, cu
from hlocc.runtime.device import DLPACK_CUDA, LEAST_ALIGNMENT

DEFAULT_STREAM = 1  # As DLPack numbers it.
DLPACK_BFLOAT = 4
TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # In what a capsule of that name points at.


class Borrowed(Buffer):
    """Another library's memory."""

    def __init__(self, view: Any, spec: ArraySpec) -> None:
        super().__init__(spec.bytes, spec, view.ptr)
        self._view, self.is_writable = view, not view.readonly


class GpuArray:
    """A result that stays on the GPU. `from_dlpack` of PyTorch, JAX or CuPy takes it, and `np.asarray` downloads it."""

    def __init__(self, buffer: Buffer, spec: ArraySpec, ordinal: int, on_export: Callable[[], None]) -> None:
        self._buffer, self._spec, self._ordinal, self._on_export = buffer, spec, ordinal, on_export
        self.shape, self.dtype = spec.dims, spec.dtype.numpy

    def __repr__(self) -> str:
        return f"<{self._spec} on the GPU>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot become a NumPy array without a copy")
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with primary_context(self._ordinal):
                call(cu.cuMemcpyDtoH, array.ctypes.data, self._buffer.address, array.nbytes)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self._ordinal

    def __dlpack__(self, *, stream: int | None = None, **request: Any) -> Any:
        """A run ends only when its results are ready, so the consumer's stream has nothing to wait for."""
        from cuda.core import Buffer as Handle
        from cuda.core.utils import StridedMemoryView

        self._on_export()
        buffer = Handle.from_handle(self._buffer.address, self._buffer.size, owner=self._buffer)
        is_bfloat = self._spec.dtype is DType.BF16  # Before 1.3.1, cuda.core takes that type in but not out.
        dtype = np.dtype(np.uint16) if is_bfloat else _exchanged_type(self._spec)
        capsule = StridedMemoryView.from_buffer(buffer, self.shape, dtype=dtype).__dlpack__(**request)
        if is_bfloat:
            _set_type_code(capsule, DLPACK_BFLOAT)
        return capsule


def borrow(array: object, spec: ArraySpec, role: str, ordinal: int) -> Buffer:
    """The memory of a DLPack producer, which is asked to have it ready for the default stream."""
    if isinstance(array, GpuArray) and (array.shape, array.dtype) == (spec.dims, spec.dtype.numpy):
        return array._buffer  # A view of it would keep every earlier step of a loop alive.
    from cuda.core.utils import StridedMemoryView

    name = f"{role} ('{spec.name}')"
    try:
        view = StridedMemoryView.from_dlpack(array, stream_ptr=DEFAULT_STREAM)
        dtype, dims, strides = view.dtype, view.shape, view.strides
    except Exception as error:  # The producer may raise anything.
        raise InputError(f"{name} must be {spec}{_as_bytes(spec)}, but DLPack cannot pass it: {error}") from error
    if view.device_id != ordinal:
        raise InputError(f"{name} is on GPU {view.device_id}, and the program runs on GPU {ordinal}")
    if dims != spec.dims or dtype not in (spec.dtype.numpy, _exchanged_type(spec)):
        raise InputError(f"{name} must be {spec}{_as_bytes(spec)}, but is {dtype}[{','.join(map(str, dims))}]")
    if spec.bytes and strides and not _is_row_major(dims, strides):
        raise InputError(f"{name} has the strides {strides}, and must be contiguous in row-major order: copy it")
    if spec.bytes and view.ptr % LEAST_ALIGNMENT:
        raise InputError(f"{name} is at {view.ptr:#x}, and must be at a multiple of {LEAST_ALIGNMENT} bytes: copy it")
    return Borrowed(view, spec)


def _exchanged_type(spec: ArraySpec) -> np.dtype[Any]:
    """Types of a byte or less that NumPy lacks travel as bytes: cuda.core does not know their codes."""
    is_foreign = spec.dtype.bytes == 1 and not hasattr(np, spec.dtype.numpy_name)
    return np.dtype(np.uint8) if is_foreign else spec.dtype.numpy


def _set_type_code(capsule: object, code: int) -> None:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    ctypes.c_uint8.from_address(tensor + TYPE_CODE_OFFSETS[name]).value = code


def _as_bytes(spec: ArraySpec) -> str:
    return "" if _exchanged_type(spec) == spec.dtype.numpy else ", viewed as uint8"


def _is_row_major(dims: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    packed = 1
    for size, stride in zip(reversed(dims), reversed(strides)):
        if size > 1 and stride != packed:
            return False
        packed *= size
    return True
