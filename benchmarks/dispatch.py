"""The host's cost of a call through JAX, beside XLA:CPU's.

    python -m benchmarks.dispatch

Each call adds 1 to each of its small arrays, and its results are the next call's arguments. XLA:CPU does the sums.
hlocc's device does nothing, as a GPU's driver would queue one graph and return, so its figure is the cost of all above
the driver. Figures are microseconds of CPU time in all threads: the least of several rounds that alternate.
"""

import os
import time
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np

from hlocc.sim.simulator import Simulator

ROUNDS, CALLS = 15, 200


class IdleDevice(Simulator):
    def launch(self, module: int, call: object) -> None:
        pass

    def record(self, work: object) -> nullcontext:
        return nullcontext(lambda: None)


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "hlocc,cpu"
    import jax

    with patch("hlocc.plugin.settings.open_device", lambda *_, **__: IdleDevice()):
        devices = {"hlocc": jax.devices("hlocc")[0], "XLA:CPU": jax.devices("cpu")[0]}
    print(f"JAX {jax.__version__}\n{'arrays':>6} {'donated':>8} {'hlocc':>8} {'XLA:CPU':>8} {'ratio':>6}")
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
        ours, theirs = least.values()
        print(f"{count:6} {'yes' if donated else 'no':>8} {ours:8.0f} {theirs:8.0f} {ours / theirs:6.2f}")


if __name__ == "__main__":
    main()
