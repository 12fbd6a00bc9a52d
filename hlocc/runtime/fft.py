"""FFT thunks. On a GPU they call cuFFT; in the simulator NumPy stands in for that one vendor call."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hlocc.diagnostics import DeviceError
from hlocc.ir.attrs import Array
from hlocc.program.thunks import Fft
from hlocc.runtime import hermitian
from hlocc.runtime.device import Device
from hlocc.runtime.gpu import as_gpu

if TYPE_CHECKING:
    from hlocc.runtime.cuda.device import CudaDevice

Transform = Callable[[int, int], None]  # From one address to another. An inverse is not divided by the length.


def prepare_ffts(device: Device, ffts: Iterable[Fft], cleanup: ExitStack) -> dict[Fft, Transform]:
    """All plans are made at the start, so that a missing library stops a run before any of it is done."""
    gpu = as_gpu(device)
    transforms = {fft: _cufft(gpu, fft, cleanup) if gpu else partial(_with_numpy, device, fft) for fft in ffts}
    if real_inverses := [fft for fft in transforms if fft.kind == "IRFFT"]:
        module = device.load(hermitian.PTX)
        cleanup.callback(device.unload, module)
        for fft in real_inverses:
            transforms[fft] = partial(_on_hermitian_part, device, module, fft, transforms[fft])
    return transforms


def _on_hermitian_part(device: Device, module: int, fft: Fft, then: Transform, source: int, destination: int) -> None:
    device.launch(module, hermitian.kernel_call(fft, source))
    then(source, destination)


def _with_numpy(device: Device, fft: Fft, source: int, destination: int) -> None:
    operand, result = fft.operand.spec, fft.result.spec
    data = device.download(source, operand.bytes).view(operand.dtype.numpy).reshape(operand.dims)
    transform = getattr(np.fft, f"{fft.kind.lower()}n")
    with np.errstate(all="ignore"):
        wide = data.astype(np.result_type(data, np.float64))
        values = transform(wide, fft.lengths, range(-fft.rank, 0), "forward" if fft.is_inverse else "backward")
        if fft.kind == "IRFFT":
            values[~_is_hermitian(data, fft)] = np.nan  # cuFFT's result is undefined.
            device.fill(source, 0xFF, operand.bytes)  # It also overwrites its input.
        device.upload(destination, values.astype(result.dtype.numpy).reshape(-1).view(np.uint8))


def _is_hermitian(spectra: Array, fft: Fft) -> Array:
    """For each transform of the batch."""
    edges, others = spectra[..., hermitian.edges(fft)], tuple(range(-fft.rank, -1))
    mirrored = np.roll(np.flip(edges, others), 1, others) if others else edges
    return np.asarray(np.all(edges == mirrored.conj(), (*others, -1)))


def _cufft(gpu: "CudaDevice", fft: Fft, cleanup: ExitStack) -> Transform:
    try:
        from nvmath.bindings import cufft
    except ImportError:
        raise DeviceError(
            f"'{fft.label}' needs cuFFT: install hlocc's extra 'libraries', or compile with --no-libraries"
        ) from None

    def call(function: Callable[..., Any], *arguments: object) -> Any:
        try:
            with gpu.context:
                return function(*arguments)
        except Exception as error:  # A missing library, a missing function and a bad status share no base class.
            raise DeviceError(f"cuFFT failed for '{fft.label}': {error}") from error

    real, complex_ = ("R", "C") if fft.result.spec.dtype.real.bytes == 4 else ("D", "Z")
    kind = "2".join(complex_ if array.spec.dtype.is_complex else real for array in (fft.operand, fft.result))
    batch = math.prod(fft.operand.spec.dims[: -fft.rank])
    plan = call(cufft.create)
    cleanup.callback(call, cufft.destroy, plan)
    # Null embeddings ask for packed arrays, and the strides and distances are then ignored.
    call(cufft.make_plan_many64, plan, fft.rank, list(fft.lengths), 0, 1, 0, 0, 1, 0, cufft.Type[kind], batch)
    direction = 1 if fft.is_inverse else -1

    def execute(source: int, destination: int, stream: int) -> None:
        call(cufft.set_stream, plan, stream)
        call(cufft.xt_exec, plan, source, destination, direction)

    return lambda source, destination: gpu.enqueue(fft.label, partial(execute, source, destination))
