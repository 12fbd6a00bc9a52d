"""GEMM thunks. On a GPU they call cuBLASLt; in the simulator NumPy stands in for that one vendor call."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hlocc.ir.attrs import Array
from hlocc.program.thunks import DeviceArray, Gemm, Matrices
from hlocc.runtime.device import Device
from hlocc.runtime.gpu import as_gpu
from hlocc.support.tf32 import rounded_to_tf32

Multiply = Callable[[Gemm, int, int, int], None]  # Takes the addresses of A, B and the result.


def prepare_gemms(device: Device, gemms: Iterable[Gemm], cleanup: ExitStack) -> Multiply:
    """All are planned at the start, so that a missing library stops a run before any of it is done."""
    if (gemms := list(gemms)) and (gpu := as_gpu(device)):
        from hlocc.runtime.cuda.cublas import Cublas

        return Cublas(gpu, gemms, cleanup).multiply
    return partial(_with_numpy, device)


def _with_numpy(device: Device, gemm: Gemm, a: int, b: int, destination: int) -> None:
    def operand(address: int, array: DeviceArray, layout: Matrices) -> Array:
        data = device.download(address, array.buffer.size)
        if gemm.tf32:
            data = rounded_to_tf32(data.view(np.float32)).view(np.uint8)
        matrices = _viewed(data.view(array.spec.dtype.numpy).astype(np.float64), layout, gemm.batch)
        return matrices.swapaxes(1, 2) if layout.transposed else matrices

    result = np.full(gemm.result.buffer.size, 0xFF, np.uint8)
    matrices = _viewed(result.view(gemm.result.spec.dtype.numpy), gemm.result_layout, gemm.batch)
    with np.errstate(all="ignore"):
        product = operand(a, gemm.a, gemm.a_layout) @ operand(b, gemm.b, gemm.b_layout)
        matrices[...] = float(gemm.alpha) * product
    device.upload(destination, result)


def _viewed(elements: Array, layout: Matrices, batch: int) -> Array:
    strides = [stride * elements.itemsize for stride in (layout.batch_stride, 1, layout.leading)]
    return as_strided(elements, (batch, layout.rows, layout.columns), strides)
