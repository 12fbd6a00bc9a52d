"""Work for the kit's workers, which must be able to import it."""

import os
import time
from contextlib import closing

from cuda.pathfinder import DynamicLibNotFoundError

from hlocc.devices import open_device
from hlocc.diagnostics import DeviceError
from hlocc.runtime.device import KernelCall

TRAP = ".version 8.7\n.target sm_80\n.address_size 64\n.visible .entry k()\n{\ntrap;\n}\n"


def note_process():
    started = time.monotonic()
    time.sleep(0.05)
    yield {"pid": os.getpid(), "from": started, "to": time.monotonic()}


def die_half_way():
    print("last words", flush=True)
    yield {"us": 7}
    os._exit(9)


def hang():
    time.sleep(600)


def lack_a_library():
    raise DeviceError("cuFFT failed") from DynamicLibNotFoundError("no libcufft")


def lack_a_module():
    __import__("a_module_that_the_kit_forgot")


def fault(device):
    with closing(device):
        device.launch(device.load(TRAP), KernelCall("k", (1, 1, 1), (1, 1, 1), (), 0))
        device.synchronize()


def fault_on_the_gpu():
    fault(open_device("cuda"))
