"""Library calls. On a GPU they go to cuSOLVER; in the simulator NumPy stands in for that one vendor call."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from hlocc.program.thunks import LibraryCall
from hlocc.reference.library_routines import run_routine
from hlocc.runtime.device import Device
from hlocc.runtime.gpu import as_gpu

Library = Callable[[LibraryCall, Sequence[int], Sequence[int]], None]  # Takes the addresses of operands and results.


def prepare_library(device: Device, calls: Sequence[LibraryCall], cleanup: ExitStack) -> Library:
    """It is opened at the start, so that a missing library stops a run before any of it is done."""
    if calls and (gpu := as_gpu(device)):
        from hlocc.runtime.cuda.cusolver import Cusolver

        return Cusolver(gpu, calls[0].label, cleanup).run
    return partial(_with_numpy, device)


def _with_numpy(device: Device, call: LibraryCall, operands: Sequence[int], results: Sequence[int]) -> None:
    arrays = [
        device.download(address, array.spec.bytes).view(array.spec.dtype.numpy).reshape(array.spec.dims)
        for address, array in zip(operands, call.operands)
    ]
    for address, array, values in zip(results, call.results, run_routine(call.routine, arrays)):
        with np.errstate(all="ignore"):
            device.upload(address, values.astype(array.spec.dtype.numpy).reshape(-1).view(np.uint8))
