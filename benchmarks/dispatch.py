"""The host's cost of a call through JAX, beside XLA:CPU's.

    python -m benchmarks.dispatch

Each call adds 1 to each of its small arrays, and its results are the next call's arguments. XLA:CPU does the sums.
hlocc's devices do nothing, as a GPU's driver would queue one graph and return, so their figures are the cost of all
above the driver. A GPU is driven from the calling thread, and the simulator from its stream's. Figures are
microseconds of CPU time in all threads: the least of several rounds that alternate.
"""

import os
import time
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np

from hlocc.runtime.cuda.gpus import Gpu
from hlocc.sim.simulator import Simulator

ROUNDS, CALLS = 15, 200


class IdleDevice(Simulator):
    def launch(self, module: int, call: object) -> None:
        pass

    def record(self, work: object) -> nullcontext:
        return nullcontext(lambda: None)


class IdleGpu(IdleDevice):
    gpu = Gpu(0, "no GPU", 90, 0, "")


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "hlocc,cpu"
    import jax

    with patch("hlocc.plugin.settings._open_devices", lambda *_: (IdleGpu(), IdleDevice())):
        devices = dict(zip(("as a GPU", "as the simulator", "XLA:CPU"), jax.devices("hlocc") + jax.devices("cpu")))
    print(f"JAX {jax.__version__}")
    for count, donated in ((1, False), (100, False), (100, True)):
        step = jax.jit(lambda arrays: [x + 1 for x in arrays], donate_argnums=(0,) * donated)
        least = dict.fromkeys(devices, np.inf)
        for _ in range(ROUNDS):
            for name, device in devices.items():
                arrays = [jax.device_put(np.zeros(8, np.float32), device) for _ in range(count)]
                arrays = jax.block_until_ready(step(arrays))
                start = time.process_time()
                for _ in range(CALLS):
                    arrays = step(arrays)
                arrays[0].block_until_ready()
                least[name] = min(least[name], 1e6 * (time.process_time() - start) / CALLS)
        figures = (f"{name} {cost:4.0f} ({cost / least['XLA:CPU']:.2f}x)" for name, cost in least.items())
        print(f"{count:3} arrays{', donated' * donated:9}", *figures, sep="   ")


if __name__ == "__main__":
    main()
