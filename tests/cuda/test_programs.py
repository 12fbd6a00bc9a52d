"""Whole programs on the CUDA device, over the stand-in driver."""

import json

import numpy as np
import pytest

import hlocc
from hlocc.tools.arrays import read_in_order
from hlocc.tools.compare import Tolerance, difference
from tests.support import ROOT, SHARED, needs_shared

WORKLOADS = SHARED / "workloads"
SAMPLES = ROOT / "samples"


@needs_shared
@pytest.mark.parametrize("name", sorted(path.stem for path in WORKLOADS.glob("small/*.hlo")) or ["absent"])
def test_small_workload(driver, name):
    case = WORKLOADS / "small" / name
    # The stand-in has no cuFFT behind it.
    program = hlocc.compile(case.with_suffix(".hlo").read_text(), libraries=False)
    results = program.run(read_in_order(f"{case}.in.npz"), device="cuda")
    bounds = json.loads((WORKLOADS / "tolerances.json").read_text())[name]
    assert driver.launches
    for got, want, bound in zip(results, read_in_order(f"{case}.out.npz"), bounds, strict=True):
        largest = abs(want.view(got.dtype).astype(np.complex128)).max()
        assert difference(got, want, Tolerance(0, bound * largest)) is None


def test_auto_takes_the_gpu_and_a_loop_reads_its_condition_back(driver):
    assert hlocc.compile((SAMPLES / "collatz.hlo").read_text(), disable_passes=["fuse-loops"]).run([]) == [111]
    assert len(driver.launches) > 111


def test_a_program_too_large_for_the_gpu_is_refused_before_it_starts(driver):
    driver.memory_bytes = 20_000
    ones = np.ones(4096, np.float32)
    with pytest.raises(hlocc.Error, match="Stand-in GPU"):
        hlocc.compile((SAMPLES / "axpy.hlo").read_text()).run([ones[0], ones, ones], device="cuda")
    assert driver.launches == []
