"""Which launches may start early. The stand-in driver refuses one that follows no kernel, or that would not wait."""

from pathlib import Path

import numpy as np
import pytest

import hlocc
from hlocc.program.file import parse_program
from hlocc.tools.inputs import seeded_inputs
from scripts.gpu_kit.steps.dependent_launch import LAYERS, OUTSIDE_KERNELS, TRIPS, chain
from tests.cuda.test_graphs import AROUND_THE_HOST, X
from tests.support import ROOT

THREE_KERNELS = """
HloModule three
ENTRY main {
  x = s32[8] parameter(0)
  a = negate(x)  b = opt-barrier(a)  c = multiply(b, b)  d = opt-barrier(c)  ROOT e = add(d, x)
}
"""


def starts_early(driver):
    return [launch.dependent for launch in driver.launches]


def test_all_kernels_of_a_run_but_the_first_start_early_in_graphs_too(driver):
    with hlocc.compile(THREE_KERNELS).open("cuda") as run:
        for shift in range(3):
            x = X + shift
            np.testing.assert_equal(run([x]), [x * x + x])
    assert starts_early(driver) == [False, True, True] * 3 and driver.programmatic_edges == 2


def test_a_kernel_after_other_work_starts_in_its_turn(driver):
    hlocc.compile(AROUND_THE_HOST).run([X], "cuda", custom_calls={"roll": np.flip})
    assert starts_early(driver) == [False, False]


@pytest.mark.parametrize("loop", ["counted", "conditional"])
def test_the_body_of_a_loop_has_programmatic_edges(driver, loop):
    program = hlocc.compile(chain(8, 64, loop), disable_passes=OUTSIDE_KERNELS)
    arrays = seeded_inputs([parameter.spec for parameter in parse_program(str(program)).parameters], 0)
    expected = program.run(arrays, "sim", sanitize=True)
    with program.open("cuda") as run:
        for _ in range(2):
            np.testing.assert_equal(run(arrays), expected)
    assert driver.programmatic_edges >= LAYERS * (TRIPS if loop == "counted" else 1) - 1
    assert ("cuGraphAddNode" in driver.calls) == (loop == "conditional")


@pytest.mark.parametrize("device", ["cuda", "sim"])
def test_a_program_that_the_first_release_wrote_runs_in_turn(driver, device):
    """The file is never regenerated. It is `(-x) @ w` for sm_90a, in two kernels that do not wait."""
    text = Path(ROOT, "tests/program/format_1_sm_90a.ptx").read_text()
    assert text.startswith("// hlocc program, format 1\n") and '"views"' in text
    program, generator = hlocc.load(text), np.random.default_rng(0)
    x, w = (generator.integers(-1, 2, each.shape).astype(each.dtype) for each in program.parameters)
    np.testing.assert_equal(program.run([x, w], device, sanitize=device == "sim"), [-x @ w])
    assert starts_early(driver) == [False, False] * (device == "cuda")
