"""Telling a GPU from other devices without importing the driver's bindings."""

from typing import TYPE_CHECKING, cast

from hlocc.runtime.device import Device

if TYPE_CHECKING:
    from hlocc.runtime.cuda.device import CudaDevice


def as_gpu(device: Device) -> "CudaDevice | None":
    """Vendor libraries need a real one."""
    return cast("CudaDevice", device) if hasattr(device, "gpu") else None
