"""Products by cuBLASLt, through the low-level bindings of nvmath-python."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from hlocc.diagnostics import DeviceError
from hlocc.ir.attrs import Array
from hlocc.ir.dtypes import DType
from hlocc.program.thunks import Gemm, Matrices
from hlocc.runtime.cuda.device import CudaDevice
from hlocc.runtime.device import LEAST_ALIGNMENT
from hlocc.support.frozen import frozen

WORKSPACE_BYTES = 32 << 20  # What NVIDIA recommends from Hopper on.
DATA_TYPES = {DType.F32: 0, DType.F64: 1, DType.F16: 2, DType.BF16: 14}  # cudaDataType_t


@frozen
class _Plan:
    operation: int
    a: int
    b: int
    result: int
    heuristic: Any  # It starts with the algorithm.
    alpha: Array
    beta: Array


class Cublas:
    def __init__(self, device: CudaDevice, gemms: Sequence[Gemm], cleanup: ExitStack) -> None:
        try:
            from nvmath.bindings import cublas, cublasLt
        except ImportError:
            raise DeviceError(
                f"'{gemms[0].label}' needs cuBLASLt: install hlocc's extra 'libraries', or compile with --no-libraries"
            ) from None
        self._device, self._cleanup = device, cleanup
        self._blas: Any = cublas
        self._lt: Any = cublasLt
        self._workspace = device.allocate(WORKSPACE_BYTES)
        cleanup.callback(device.free, self._workspace)
        with device.context:  # A handle belongs to the GPU that is current when it is made.
            with _reporting(gemms[0]):
                self._handle = self._kept(self._lt.create(), self._lt.destroy)
            self._plans = {gemm: self._plan(gemm) for gemm in gemms}

    def multiply(self, gemm: Gemm, a: int, b: int, result: int) -> None:
        plan = self._plans[gemm]

        def enqueue(stream: int) -> None:
            with _reporting(gemm):
                self._lt.matmul(
                    self._handle,
                    plan.operation,
                    *(plan.alpha.ctypes.data, a, plan.a, b, plan.b),
                    *(plan.beta.ctypes.data, result, plan.result),  # Since beta is 0, this is not read.
                    *(result, plan.result),
                    plan.heuristic.ptr,
                    *(self._workspace, WORKSPACE_BYTES, stream),
                )

        self._device.enqueue(gemm.label, enqueue)

    def _kept(self, handle: int, destroy: Callable[[int], None]) -> int:
        def release() -> None:
            with self._device.context:
                destroy(handle)

        self._cleanup.callback(release)
        return handle

    def _make_preference(self, gemm: Gemm) -> int:
        lt = self._lt
        preference = self._kept(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        a, b, result = (_alignment(array.spec.dtype, layout, gemm.batch) for array, layout in gemm.matrices)
        values: dict[str, np.generic] = {
            "MAX_WORKSPACE_BYTES": np.uint64(WORKSPACE_BYTES),
            # The other schemes of split-K round partial sums to the result's type.
            "REDUCTION_SCHEME_MASK": np.uint32(lt.ReductionScheme.COMPUTE_TYPE),
            **{f"MIN_ALIGNMENT_{matrix}_BYTES": np.uint32(n) for matrix, n in zip("ABCD", (a, b, result, result))},
        }
        for name, value in values.items():
            _set(lt.matmul_preference_set_attribute, preference, lt.MatmulPreferenceAttribute[name], value)
        return preference

    def _plan(self, gemm: Gemm) -> _Plan:
        lt, scale = self._lt, DType.F64 if gemm.result.spec.dtype is DType.F64 else DType.F32
        compute = self._blas.ComputeType["COMPUTE_32F_FAST_TF32" if gemm.tf32 else f"COMPUTE_{scale.bits}F"]
        with _reporting(gemm):
            operation = self._kept(lt.matmul_desc_create(compute, DATA_TYPES[scale]), lt.matmul_desc_destroy)
            for name, layout in (("TRANSA", gemm.a_layout), ("TRANSB", gemm.b_layout)):
                how = np.int32(self._blas.Operation["T" if layout.transposed else "N"])
                _set(lt.matmul_desc_set_attribute, operation, lt.MatmulDescAttribute[name], how)
            a, b, result = (self._layout(array.spec.dtype, layout, gemm.batch) for array, layout in gemm.matrices)
            preference = self._make_preference(gemm)
            heuristic, found = lt.MatmulHeuristicResult(1), np.zeros(1, np.int32)
            lt.matmul_algo_get_heuristic(
                self._handle, operation, a, b, result, result, preference, 1, heuristic.ptr, found.ctypes.data
            )
        if not found[0] or heuristic.state:  # An algorithm is valid only if its own status is success.
            raise DeviceError(f"cuBLASLt has no algorithm for '{gemm.label}': compile with --no-libraries")
        return _Plan(operation, a, b, result, heuristic, *(np.array(x, scale.numpy) for x in (float(gemm.alpha), 0)))

    def _layout(self, dtype: DType, layout: Matrices, batch: int) -> int:
        lt = self._lt
        handle = lt.matrix_layout_create(DATA_TYPES[dtype], layout.rows, layout.columns, layout.leading)
        self._kept(handle, lt.matrix_layout_destroy)
        values = {"BATCH_COUNT": np.int32(batch), "STRIDED_BATCH_OFFSET": np.int64(layout.batch_stride)}
        for name, value in values.items():
            _set(lt.matrix_layout_set_attribute, handle, lt.MatrixLayoutAttribute[name], value)
        return int(handle)


def _alignment(dtype: DType, layout: Matrices, batch: int) -> int:
    """That of every matrix of the batch."""
    return math.gcd(LEAST_ALIGNMENT, layout.batch_stride * dtype.bytes if batch > 1 else 0)


def _set(setter: Callable[..., None], handle: int, attribute: int, value: Any) -> None:
    data = np.array(value)
    setter(handle, attribute, data.ctypes.data, data.nbytes)


@contextmanager
def _reporting(gemm: Gemm) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A missing library, a missing function and a bad status share no base class.
        raise DeviceError(f"cuBLASLt failed for '{gemm.label}': {error}") from error
