"""CuTe's stores from two buffers in turn, run unchanged and with each wait made too weak."""

from pathlib import Path

import numpy as np
import pytest

from hlocc.diagnostics import SanitizerError
from hlocc.runtime.device import KernelCall, TensorMap
from hlocc.sim.simulator import Simulator
from tests.sim.kernels import fetch, place

PTX = (Path(__file__).parent / "calibration" / "tma_store.ptx").read_text()


def stored(ptx):
    simulator, out = Simulator(sanitize=True), np.zeros((32, 32), np.int32)
    pointer = place(simulator, out)
    tensor = TensorMap("INT32", pointer, dims=(32, 32), byte_strides=(128,), box=(32, 8), element_strides=(1, 1))
    simulator.launch(simulator.load(ptx), KernelCall("tma_store", (1, 1, 1), (256, 1, 1), (tensor,)))
    return fetch(simulator, pointer, out)


def test_waiting_for_the_reads_is_enough():
    np.testing.assert_array_equal(stored(PTX).ravel(), np.arange(1024))


@pytest.mark.simulator_only
@pytest.mark.parametrize("pending", [0, 1])
def test_one_more_in_flight_is_a_finding(pending):
    with pytest.raises(SanitizerError, match=r"\[async_hazard\]"):
        stored(PTX.replace(f"wait_group.read {pending}", f"wait_group.read {pending + 1}"))
