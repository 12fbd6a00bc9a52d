"""What the executor needs of a device. The GPU and the simulator both provide it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from hlocc.support.frozen import frozen
from hlocc.target import Dim3

DLPACK_CUDA = 2
LEAST_ALIGNMENT = 16  # Of any buffer: kernels load this many bytes at once.

Bytes = NDArray[np.uint8]


class Access(Enum):
    READ = "read"
    WRITE = "write"  # What the range held before the launch is dead.
    UPDATE = "update"


@frozen
class Pointer:
    """An address, with the range that the kernel may touch through it. Only the simulator holds a kernel to that."""

    address: int
    size: int
    access: Access = Access.UPDATE


@frozen
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled, innermost dimension first. Names are the driver's, without prefix."""

    data_type: str  # "BFLOAT16"
    base: Pointer
    dims: tuple[int, ...]
    byte_strides: tuple[int, ...]  # Of all dimensions but the innermost.
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    interleave: str = "NONE"
    swizzle: str = "NONE"  # "128B"
    l2_promotion: str = "NONE"
    oob_fill: str = "NONE"


Argument = Pointer | TensorMap | bytes  # Bytes are a parameter passed by value.


@frozen
class KernelCall:
    kernel: str
    grid: Dim3
    block: Dim3
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0  # Dynamic shared memory. The device opts in where that is needed.
    label: str = ""  # The HLO instruction, for messages and profiles.
    dependent: bool = False  # Whether it may start before the kernel just before it has ended, and waits by itself.


class Device(Protocol):
    """Work runs in the order in which it was asked for. Every failure is a `hlocc.Error`."""

    @property
    def description(self) -> str: ...

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> int:
        """The address, a multiple of 256, of `size` uninitialised bytes. A size of 0 is allowed."""

    def free(self, address: int) -> None: ...

    def upload(self, address: int, data: Bytes) -> None: ...

    def download(self, address: int, size: int) -> Bytes:
        """A copy of device memory, once all earlier work is done."""

    def copy(self, destination: int, source: int, size: int) -> None: ...

    def fill(self, address: int, byte: int, size: int) -> None: ...

    def load(self, ptx: str) -> int:
        """A handle for the kernels in a PTX text."""

    def unload(self, module: int) -> None: ...

    def launch(self, module: int, call: KernelCall) -> None: ...

    def record(self, work: Callable[[], None]) -> AbstractContextManager[Callable[[], None]]:
        """Gives a function that has the effect of `work`, which is not done now.

        `work` only launches, copies, fills and calls libraries, and in the same way whenever it is called.
        """

    def synchronize(self) -> None: ...

    def interrupt(self) -> None:
        """Have the launch under way, and all later ones, fail soon, if the device can. Any thread may call this."""

    def close(self) -> None:
        """Release all memory and modules."""


def is_on_gpu(array: Any) -> bool:
    """Whether DLPack says that it is in the memory of one NVIDIA GPU."""
    try:
        return bool(array.__dlpack_device__()[0] == DLPACK_CUDA)
    except (AttributeError, BufferError):
        return False
