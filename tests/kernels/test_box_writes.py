"""Results that leave by TMA."""

import re
from dataclasses import replace

import pytest

from hlocc.diagnostics import SanitizerError
from hlocc.kernel.steps import Sync, WaitWrites, WriteBoxes, steps_of
from hlocc.program.file import format_program, parse_program
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from tests.kernel_language.test_verifier import changed, is_refused
from tests.kernels.test_hopper import check, forced, planned
from tests.kernels.test_products import matmul

BY_TMA = "global.shared::cta.bulk_group"


def product(m, n, rest="ROOT y = bf16[M,N] convert(c)"):
    return f"{matmul('bf16', m, 256, n)}\n{rest}".replace("[M,N]", f"[{m},{n}]")


def in_tiles(body, m, n, **options):
    return forced(body, "tma", m, n, multiprocessors=1, **options)


def part_of(outcome):
    (part,) = [part for schedule in outcome.schedules for part in schedule.parts if part.tiling]
    return part


TURNED = "d = f16[M,N] convert(c)  ROOT y = transpose(d), dimensions={1,0}"
BIASED = """bias = f32[264] parameter(2)  each = f32[M,N] broadcast(bias), dimensions={1}
    d = add(c, each)  e = abs(d)  ROOT y = bf16[M,N] convert(e)"""
JOINED = "d = bf16[M,N] convert(c)  x = bf16[136,16] parameter(2)  ROOT y = concatenate(x, d, x), dimensions={1}"
HEADS = "d = bf16[M,N] convert(c)  e = bf16[136,4,64] reshape(d)  ROOT y = transpose(e), dimensions={1,0,2}"


@pytest.mark.parametrize(
    ("body", "m", "n"),
    [
        (product(136, 264), 128, 256),
        (product(200, 200), 128, 192),
        (product(72, 104), 64, 96),
        (product(136, 24), 128, 16),
        (product(136, 264, TURNED), 128, 256),
        (product(136, 264, BIASED), 128, 128),
        (product(136, 72, JOINED), 128, 64),
        (product(136, 256, HEADS), 128, 64),
    ],
    ids=["two buffers", "three panels", "one warpgroup", "narrow", "turned", "biased", "joined", "heads"],
)
def test_tiles_with_ragged_edges_leave_as_boxes(body, m, n):
    outcome = check(body, **in_tiles(body, m, n))
    assert steps_of(WriteBoxes, part_of(outcome).lowered) and BY_TMA in outcome.ptx
    assert outcome.total("bank_conflicts") == 0


@pytest.mark.parametrize(
    "body",
    [
        product(136, 72, "ROOT y = negate(c)"),
        product(136, 72, "d = bf16[M,N] convert(c)  x = bf16[M,N] parameter(2)  ROOT y = add(d, x)"),
        product(136, 72, JOINED.replace("136,16", "136,3")),
        product(132, 72, TURNED),
    ],
    ids=["f32", "a residual", "an unaligned start", "unaligned rows"],
)
def test_other_results_leave_by_threads(body):
    assert BY_TMA not in check(body, **in_tiles(body, 128, 64)).ptx


@pytest.mark.simulator_only
def test_deleting_any_wait_for_a_write_is_refused_and_is_a_finding():
    body = product(256, 256, "ROOT y = bf16[M,N] convert(c)").replace("c = f32", "c = bf16")
    outcome = check(body, **in_tiles(body, 128, 256))
    part, ptx = part_of(outcome), outcome.ptx
    positions = [i for i, step in enumerate(steps_of(Sync, part.lowered)) if isinstance(step, WaitWrites)]
    waits = list(re.finditer(r"cp\.async\.bulk\.wait_group[^;]*;", ptx))
    assert len(waits) == len(positions) == 5
    for position, wait in zip(positions, waits):
        for change in (lambda step: [], lambda step: [replace(step, pending=step.pending + 1)]):
            assert is_refused(part, changed(part.lowered, position, change), "sm_90a")
        mutant = replace(outcome.compilation.executable, ptx=ptx[: wait.start()] + ptx[wait.end() :])
        with pytest.raises(SanitizerError) as caught, Executor(mutant, Simulator(sanitize=True)) as executor:
            executor.run(outcome.arrays, Host())
        assert caught.value.kind == "async_hazard"


def test_a_view_of_an_output_needs_format_2():
    body = product(136, 72)
    executable = planned(body, **in_tiles(body, 128, 64, dependent_launch=False)).compilation.executable
    text = format_program(executable)
    assert text.startswith("// hlocc program, format 2") and parse_program(text).thunks == executable.thunks
