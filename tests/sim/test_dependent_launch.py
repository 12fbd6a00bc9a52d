"""Kernels that start early: chains of CUTLASS's, and generated ones whose wait has been moved."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hlocc
from hlocc.diagnostics import SanitizerError
from hlocc.runtime.device import Access, KernelCall
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from tests.kernels.harness import check, compiled
from tests.sim.kernels import fetch, place

CALIBRATION = (Path(__file__).parent / "calibration" / "dependent_launch.ptx").read_text()
X = np.arange(128, dtype=np.int32)
WAIT = "griddepcontrol.wait;"


def run_chain(*links, dependent=True):
    """A link is a kernel, then the letters of its input, weights and output. Each buffer starts as `X`."""
    simulator = Simulator(sanitize=True)
    module, buffers = simulator.load(CALIBRATION), {letter: place(simulator, X) for letter in "abcdw"}
    for kernel, letters in map(str.split, links):
        accesses = Access.READ, Access.READ, Access.WRITE
        arguments = [replace(buffers[letter], access=access) for letter, access in zip(letters, accesses)]
        arguments += [bytes(128)] * (kernel == "prefetches")
        simulator.launch(module, KernelCall(kernel, (2, 1, 1), (64, 1, 1), tuple(arguments), dependent=dependent))
    return fetch(simulator, buffers[letters[-1]], X)


@pytest.mark.parametrize(
    ("links", "power"),
    [
        (["wait_then_release awb", "wait_then_release bwa", "wait_then_release awb"], 4),
        (["release_then_wait awb", "release_then_wait bwc", "release_then_wait cwa"], 4),
        (["never_waits awb", "one_thread_waits bwa"], 3),
        (["never_waits awb", "prefetches bwa"], 3),
        (["never_waits awb", "never_waits awc"], 2),
        (["never_waits awb", "cached_load awc"], 2),
        (["never_waits awb", "wait_then_release awc", "wait_then_release cbd"], 4),
    ],
)
def test_a_sound_chain_passes(links, power):
    np.testing.assert_array_equal(run_chain(*links), X**power)


@pytest.mark.parametrize(
    ("links", "kind", "words"),
    [
        (["never_waits awb", "never_waits bwc"], "missing_dependency_wait", "may still write"),
        (["never_waits awb", "never_waits cwa"], "missing_dependency_wait", "may still read"),
        (["never_waits awb", "wait_then_release abc"], "missing_dependency_wait", "before griddepcontrol.wait"),
        (["never_waits awb", "first_warp_waits bwc"], "missing_dependency_wait", "before griddepcontrol.wait"),
        (["never_waits awb", "first_block_waits bwc"], "missing_dependency_wait", "before griddepcontrol.wait"),
        (["never_waits awb", "release_then_wait awc", "wait_then_release cbd"], "missing_dependency_wait", "never_w"),
        (["never_waits awb", "never_waits awc", "one_thread_waits bwd"], "missing_dependency_wait", "between the two"),
        (["never_waits awb", "cached_load bwc"], "stale_read", "non-coherent"),
    ],
)
def test_a_faulty_chain_is_found_unless_it_is_launched_in_turn(links, kind, words):
    with pytest.raises(SanitizerError, match=words) as caught:
        run_chain(*links)
    assert caught.value.kind == kind
    run_chain(*links, dependent=False)


def after_a_kernel(x, rest):
    return f"p = {x} parameter(0)  q = {x} negate(p)  x = {x} opt-barrier(q)\n{rest}"


def product(m, k, n):
    dot = f"ROOT y = bf16[{m},{n}] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
    return after_a_kernel(f"bf16[{m},{k}]", f"w = bf16[{k},{n}] parameter(1)  {dot}")


SCALED = after_a_kernel("f32[4096]", "w = f32[4096] parameter(1)  ROOT y = multiply(x, w)")
LOADS = {"ld.global.v4": SCALED, "cp.async.cg": product(32, 64, 64), "cp.async.bulk.tensor": product(128, 1024, 128)}


@pytest.mark.parametrize("load", LOADS)
def test_moving_the_wait_past_a_load_is_a_finding(load):
    outcome = check(LOADS[load], arch="sm_90a", multiprocessors=2)
    first, last = outcome.ptx.rsplit(WAIT, 1)
    moved, count = re.subn(rf"{re.escape(load)}[^;]*;", rf"\g<0> {WAIT}", last)
    assert count
    mutant = replace(outcome.compilation.executable, ptx=first + moved)
    with pytest.raises(SanitizerError) as caught, Executor(mutant, Simulator(sanitize=True)) as executor:
        executor.run(outcome.arrays, Host())
    assert caught.value.kind == "missing_dependency_wait"


def last_kernel(body, **options):
    return compiled(body, **options).executable.ptx.split(".entry")[-1]


def test_only_weights_are_fetched_early_or_through_the_non_coherent_cache():
    before, after = last_kernel(SCALED, arch="sm_90a").split(WAIT)
    assert before.count("prefetch.global.L2") == 1 and "ld.global" not in before
    assert after.count("ld.global.nc") == after.count("ld.global.v4") > 0


@pytest.mark.parametrize("options", [{"arch": "sm_80"}, {"arch": "sm_90a", "dependent_launch": False}])
def test_serial_kernels_do_not_wait(options):
    executable = compiled(SCALED, **options).executable
    assert not executable.dependent_launch and "griddepcontrol" not in executable.ptx


def test_a_donated_parameter_is_no_weight():
    program = hlocc.compile(
        """HloModule m, input_output_alias={ {0}: (0, {}, may-alias) }
        ENTRY main {
          p = f32[4096] parameter(0)  q = negate(p)  x = opt-barrier(q)  y = reverse(x), dimensions={0}
          ROOT both = tuple(x, y)
        }""",
        arch="sm_90a",
    )
    assert "global.nc" not in str(program) and "prefetch" not in str(program)
    x = np.arange(4096, dtype=np.float32)
    np.testing.assert_equal(program.run([x], "sim", sanitize=True), [-x, -x[::-1]])
