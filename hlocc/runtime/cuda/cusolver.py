"""Factorisations by cuSOLVER, one matrix at a time, through the low-level bindings of nvmath-python.

The library does not promise that a graph can capture its calls, and several wait for the GPU. So none is recorded, and
the workspace may grow between them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from hlocc.diagnostics import DeviceError, Error
from hlocc.ir.dtypes import DType
from hlocc.program.thunks import LibraryCall
from hlocc.runtime.cuda.device import CudaDevice
from hlocc.support.frozen import frozen

DATA_TYPES = {DType.F32: 0, DType.F64: 1, DType.C64: 4, DType.C128: 5}  # cudaDataType_t
TYPE_LETTERS = {DType.F32: "s", DType.F64: "d", DType.C64: "c", DType.C128: "z"}
LOWER, LEFT, WITH_VECTORS, ECONOMY = 0, 0, 1, 1
AS_IT_IS, TRANSPOSED, ADJOINT = 0, 1, 2  # cublasOperation_t
INFO_BYTES = 4


@frozen
class _Invocation:
    """A function of the bindings, with its arguments between the handles and the workspace."""

    function: str
    arguments: tuple[int, ...]
    sizing: tuple[int, ...] | None = None  # Those that ask for the workspace's size, if they differ.

    @property
    def is_generic(self) -> bool:
        """These take any type, count their workspace in bytes, and have one on the host too."""
        return self.function.startswith("x")


class Cusolver:
    def __init__(self, device: CudaDevice, label: str, cleanup: ExitStack) -> None:
        try:
            from nvmath.bindings import cusolverDn
        except ImportError:
            raise DeviceError(
                f"'{label}' needs cuSOLVER: install hlocc's extra 'libraries', or compile with --no-libraries"
            ) from None
        self._device = device
        self._dn: Any = cusolverDn
        self._workspace = self._workspace_bytes = 0
        self._host_workspace = np.empty(0, np.uint8)
        with self._reporting(label):  # A handle belongs to the GPU that is current when it is made.
            self._handle = self._dn.create()
            cleanup.callback(self._destroy, self._dn.destroy, self._handle)
            self._settings = self._dn.create_params()
            cleanup.callback(self._destroy, self._dn.destroy_params, self._settings)
        cleanup.callback(self._free_workspace)

    def run(self, call: LibraryCall, operands: Sequence[int], results: Sequence[int]) -> None:
        arrays = (*call.operands[1:], *call.results)
        batch = call.operands[0].spec.dims[0]
        self._device.copy(results[0], operands[0], call.operands[0].spec.bytes)
        work = []
        for i in range(batch):
            starts = zip((*operands[1:], *results), arrays)
            *addresses, info = (start + i * array.spec.bytes // batch for start, array in starts)
            work.append((_invocation(call, addresses), info))
        with self._reporting(call.label):
            on_device, on_host = self._sizes(work[0][0])
        self._reserve(on_device * (1 if work[0][0].is_generic else call.operands[0].spec.dtype.bytes), on_host)
        self._device.enqueue(call.label, partial(self._submit, call.label, work, on_device, on_host))

    def _sizes(self, invocation: _Invocation) -> tuple[int, int]:
        ask = getattr(self._dn, f"{invocation.function}_buffer_size")
        if not invocation.is_generic:
            return ask(self._handle, *invocation.arguments), 0
        on_device, on_host = ask(self._handle, self._settings, *(invocation.sizing or invocation.arguments))
        return on_device, on_host

    def _submit(
        self, label: str, work: Sequence[tuple[_Invocation, int]], on_device: int, on_host: int, stream: int
    ) -> None:
        with self._reporting(label):
            self._dn.set_stream(self._handle, stream)
            for invocation, info in work:
                function = getattr(self._dn, invocation.function)
                if not invocation.is_generic:
                    function(self._handle, *invocation.arguments, self._workspace, on_device, info)
                    continue
                workspaces = self._workspace, on_device, self._host_workspace.ctypes.data, on_host
                perturbation = function(self._handle, self._settings, *invocation.arguments, *workspaces, info)
                if perturbation:  # Only gesvdp returns one. Its results are then those of another matrix.
                    self._device.fill(info, 1, INFO_BYTES)

    def _reserve(self, on_device: int, on_host: int) -> None:
        if on_device > self._workspace_bytes or not self._workspace:
            self._free_workspace()
            self._workspace, self._workspace_bytes = self._device.allocate(on_device), on_device
        if on_host > self._host_workspace.size:
            self._device.synchronize()  # Earlier calls may still use the old one.
            self._host_workspace = np.empty(on_host, np.uint8)

    def _free_workspace(self) -> None:
        address, self._workspace = self._workspace, 0
        if address:
            self._device.synchronize()
            self._device.free(address)

    def _destroy(self, destroy: Callable[[int], None], handle: int) -> None:
        with self._reporting("closing the program"):
            destroy(handle)

    @contextmanager
    def _reporting(self, label: str) -> Iterator[None]:
        try:
            with self._device.context:
                yield
        except Error:
            raise
        except Exception as error:  # A missing library, a missing function and a bad status share no base class.
            raise DeviceError(f"cuSOLVER failed for '{label}' (--no-libraries does without it): {error}") from error


def _invocation(call: LibraryCall, addresses: Sequence[int]) -> _Invocation:
    """For one matrix. The addresses are of the operands after the first, and of the results before `info`."""
    dtype, (_, columns, rows) = call.operands[0].spec.dtype, call.operands[0].spec.dims
    kind, real = DATA_TYPES[dtype], DATA_TYPES[dtype.real]
    orthogonal = TYPE_LETTERS[dtype] + ("un" if dtype.is_complex else "or")
    reflectors = call.operands[-1].spec.dims[1]

    def matrix(address: int) -> tuple[int, int, int]:
        return kind, address, rows

    match call.routine, addresses:
        case "potrf", [a]:
            return _Invocation("xpotrf", (LOWER, rows, *matrix(a), kind))
        case "getrf", [a, pivots]:
            return _Invocation("xgetrf", (rows, columns, *matrix(a), pivots, kind), (rows, columns, *matrix(a), kind))
        case "geqrf", [a, taus]:
            return _Invocation("xgeqrf", (rows, columns, *matrix(a), kind, taus, kind))
        case "orgqr", [taus, a]:
            return _Invocation(f"{orthogonal}gqr", (rows, columns, reflectors, a, rows, taus))
        case "ormqr" | "ormqr_adjoint", [a, taus, c]:
            how = AS_IT_IS if call.routine == "ormqr" else ADJOINT if dtype.is_complex else TRANSPOSED
            return _Invocation(f"{orthogonal}mqr", (LEFT, how, rows, columns, reflectors, a, rows, taus, c, rows))
        case "syevd", [a, values]:
            return _Invocation("xsyevd", (WITH_VECTORS, LOWER, rows, *matrix(a), real, values, kind))
        case "gesvd_values", [a, values]:
            function, jobs, u, v = "xgesvd", tuple(b"NN"), 0, 0
        case "gesvd", [a, values, u, v]:
            function, jobs = "xgesvd", tuple(b"SS")
        case "gesvdp", [a, values, u, v]:
            function, jobs = "xgesvdp", (WITH_VECTORS, ECONOMY)
        case _:
            raise AssertionError(call.routine)
    return _Invocation(function, (*jobs, rows, columns, *matrix(a), real, values, *matrix(u), *matrix(v), kind))
