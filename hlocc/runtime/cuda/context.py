"""A GPU's primary context, which JAX and PyTorch use too."""

import threading
from functools import cache

from hlocc.runtime.cuda.driver import call, cu


class Context:
    """Inside a `with` block it is current on that thread. Afterwards the thread has what it had before."""

    def __init__(self, ordinal: int) -> None:
        self.handle = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, ordinal), doing=f"opening GPU {ordinal}")
        self.capture_lock = threading.RLock()  # A wait for the whole context spoils any thread's capture of a graph.

    def __enter__(self) -> None:
        call(cu.cuCtxPushCurrent, self.handle)

    def __exit__(self, *failure: object) -> None:
        cu.cuCtxPopCurrent()


@cache
def primary_context(ordinal: int) -> Context:
    """Making one takes far longer than most programs do, so it stays for the life of the process."""
    return Context(ordinal)
