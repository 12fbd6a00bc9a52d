"""Finding the GPU. Without a driver this costs nothing: the bindings, which are slow to import, stay unloaded."""

import ctypes
import sys
from importlib.util import find_spec

from hlocc.diagnostics import DeviceError
from hlocc.support.frozen import frozen
from hlocc.target import TARGETS

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@frozen
class Gpu:
    ordinal: int
    name: str
    capability: int  # 10 * major + minor
    memory_bytes: int
    cuda_version: str  # The newest that the driver supports.

    @property
    def arch(self) -> str:
        """The newest architecture whose PTX it runs. PTX for one that ends in 'a' runs on that architecture alone."""
        fitting = [
            target
            for target in TARGETS.values()
            if target.capability == self.capability
            or (target.capability < self.capability and not target.arch.endswith("a"))
        ]
        return max(fitting, key=lambda target: target.capability).arch

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability}, {self.memory_bytes / 2**30:.0f} GiB, CUDA {self.cuda_version})"


def find_gpu(ordinal: int = 0) -> Gpu:
    """The GPU, or a `DeviceError` that says why there is none to use."""
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        raise DeviceError(f"no NVIDIA driver was found ({DRIVER_LIBRARY} cannot be loaded)") from None
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        raise DeviceError("the package cuda-bindings is not installed")
    from hlocc.runtime.cuda.driver import call, cu

    call(cu.cuInit, 0, doing="starting the NVIDIA driver")
    device = call(cu.cuDeviceGet, ordinal, doing=f"opening GPU {ordinal}")
    major = call(cu.cuDeviceGetAttribute, cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call(cu.cuDeviceGetAttribute, cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    version = call(cu.cuDriverGetVersion)
    gpu = Gpu(
        ordinal,
        name=call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(),
        capability=10 * major + minor,
        memory_bytes=call(cu.cuDeviceTotalMem, device),
        cuda_version=f"{version // 1000}.{version % 1000 // 10}",
    )
    oldest = min(TARGETS.values(), key=lambda target: target.capability)
    if gpu.capability < oldest.capability:
        raise DeviceError(f"{gpu} is older than {oldest.arch}, the oldest architecture that hlocc compiles for")
    return gpu
