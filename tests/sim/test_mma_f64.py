"""CuTe's f64 products, run unchanged."""

from pathlib import Path

import numpy as np
import pytest

from hlocc.diagnostics import Error
from hlocc.runtime.device import KernelCall
from hlocc.sim.simulator import Simulator
from tests.sim.kernels import fetch, place

PTX = (Path(__file__).parent / "calibration" / "mma_f64.ptx").read_text()


def product(shape, a, b, ptx=PTX):
    simulator, c = Simulator(sanitize=True), np.zeros((32, 16))
    pointers = tuple(place(simulator, array) for array in (a, b, c))
    simulator.launch(simulator.load(ptx), KernelCall(shape, (1, 1, 1), (32, 1, 1), pointers))
    return fetch(simulator, pointers[2], c)


@pytest.mark.parametrize("shape", ["m8n8k4", "m16n8k4", "m16n8k8"])
def test_each_shape_keeps_every_bit(shape):
    generator = np.random.default_rng(0)
    a, b = generator.integers(-(2**40), 2**40, (32, 24)), generator.integers(-99, 99, (24, 16))
    np.testing.assert_array_equal(product(shape, a.astype(np.float64), b.astype(np.float64)), a @ b)


@pytest.mark.simulator_only
def test_sixteen_rows_need_sm_90():
    with pytest.raises(Error, match="sm_80 does not have"):
        product("m16n8k4", np.zeros((32, 24)), np.zeros((24, 16)), PTX.replace("sm_90a", "sm_80"))
