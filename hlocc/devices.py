"""Choosing a device by name."""

from pathlib import Path
from typing import TYPE_CHECKING

from hlocc.diagnostics import DeviceError, InputError, suggestion
from hlocc.runtime.cuda.gpus import Gpu, find_gpu
from hlocc.target import DEFAULT_ARCH

if TYPE_CHECKING:  # Compiling has no need of these.
    from hlocc.runtime.collectives.job import Job
    from hlocc.runtime.device import Device

DEVICE_NAMES = ("auto", "cuda", "sim")
DRIVER_BYTES = 2**30  # An allowance for the context, the kernels' code and libraries.


def usable_gpu(ordinal: int = 0) -> Gpu | None:
    try:
        return find_gpu(ordinal)
    except DeviceError:
        return None


def needed_gpu(purpose: str) -> Gpu:
    try:
        return find_gpu()
    except DeviceError as error:
        raise DeviceError(f"{purpose} needs a GPU, and there is none: {error}") from None


def tuned_choices(record: str | Path, arch: str) -> tuple[tuple[str, str], ...]:
    """What a tuning record holds for the GPU present or, when compiling for another machine, for the architecture."""
    from hlocc.program.tuning import choices, read_record

    gpu = usable_gpu()
    return choices(read_record(record), arch, gpu.name if gpu and gpu.arch == arch else None)


def default_arch() -> str:
    """That of the GPU, if there is one."""
    gpu = usable_gpu()
    return gpu.arch if gpu else DEFAULT_ARCH


def default_memory_limit(arch: str) -> int | None:
    """What a program can have of the GPU that it is being compiled for, if that is here."""
    gpu = usable_gpu()
    return max(gpu.memory_bytes - DRIVER_BYTES, gpu.memory_bytes // 2) if gpu and gpu.arch == arch else None


def open_device(name: str, *, sanitize: bool = False, profile: bool = False, job: "Job | None" = None) -> "Device":
    """`auto` is the GPU if there is one, else the simulator. Only the simulator can sanitize.

    The ranks of a job each take a GPU of their own, and choose alike.
    """
    if name not in DEVICE_NAMES:
        raise InputError(f"unknown device '{name}' (known: {', '.join(DEVICE_NAMES)}){suggestion(name, DEVICE_NAMES)}")
    ordinal = job.gpu_ordinal if job else 0
    if name == "auto":
        found = not sanitize and usable_gpu(ordinal) is not None
        name = "cuda" if all(job.gather(found) if job else [found]) else "sim"
    if name == "sim":
        from hlocc.sim.simulator import Simulator

        return Simulator(sanitize=sanitize, profile=profile)
    if sanitize:
        raise InputError("only the simulator can sanitize: choose the device 'sim'")
    try:
        gpu = find_gpu(ordinal)
    except DeviceError as error:
        raise DeviceError(f"cannot use a GPU: {error}; the device 'sim' needs none") from None
    from hlocc.runtime.cuda.device import CudaDevice

    return CudaDevice(gpu, profile=profile)
