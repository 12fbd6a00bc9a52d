"""Each `sync` line of a schedule is deleted in turn: the verifier refuses that, or the sanitizer finds no harm."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from hlocc.kernel.printer import format_steps
from hlocc.kernel.steps import Sync, WaitCopies, WaitMma, steps_of, with_bodies
from hlocc.kernel.verifier import Unsound, verify
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from hlocc.target import TARGETS
from tests.kernel_language.support import compilation_with, only_part
from tests.kernels.harness import REDUCERS, small_integers
from tests.kernels.test_attention import resized
from tests.kernels.test_products import matmul

pytestmark = pytest.mark.simulator_only


def module(body):
    return f"HloModule m\n{REDUCERS}\nENTRY main {{\n{body}\n}}"


MATMUL = module(matmul("bf16", 256, 704, 32))
ATTENTION = resized("textbook", _530=400, _2=1, _40=32)
REDUCTION = module("""x = f32[40,1024] parameter(0)
    zero = f32[] constant(0)
    rows = f32[40] reduce(x, zero), dimensions={1}, to_apply=add_f32
    columns = f32[1024] reduce(x, zero), dimensions={0}, to_apply=add_f32
    ROOT both = (f32[40], f32[1024]) tuple(rows, columns)""")
KERNELS = {
    "mma": (MATMUL, "sm_80", "mma 128x32"),
    "wgmma": (MATMUL, "sm_90a", "wgmma 128x32"),
    "wgmma in tf32": (module(matmul("f32", 128, 192, 32, (False, True))), "sm_90a", "wgmma 128x32"),
    "tma": (MATMUL, "sm_90a", "tma 128x32"),
    "tma with boxes written": (MATMUL.replace("c = f32", "c = bf16"), "sm_90a", "tma 128x32"),
    "relay": (MATMUL, "sm_90a", "relay 128x32"),
    "attention by mma": (ATTENTION, "sm_80", "mma 64x64"),
    "attention by tma": (ATTENTION, "sm_90a", "tma-once 128x64"),
    "persistent attention": (ATTENTION, "sm_90a", "tma 128x64"),
    "ping-pong": (ATTENTION, "sm_90a", "ping-pong 128x64"),
    "reduction": (REDUCTION, "sm_80", None),
}


def changed(steps, position, change):
    """With the sync at this position among all replaced by what `change` gives for it."""
    positions = count()

    def rewrite(body):
        for step in body:
            yield from (
                change(step) if isinstance(step, Sync) and next(positions) == position else [with_bodies(step, rewrite)]
            )

    return tuple(rewrite(steps))


def is_refused(part, steps, arch):
    try:
        verify(steps, part.block_threads, part.memory, TARGETS[arch])
    except Unsound:
        return True
    return False


def results(compilation):
    with Executor(compilation.executable, Simulator(sanitize=True)) as executor:
        return executor.run(small_integers(compilation.module), Host())


@pytest.mark.parametrize("name", KERNELS)
def test_each_deletion_is_refused_or_harmless(name, monkeypatch):
    text, arch, tiles = KERNELS[name]
    compilation = compilation_with(text, arch, tiles)
    part, expected = only_part(compilation), results(compilation)
    lines = [line.strip() for line in format_steps(part.lowered) if line.strip().startswith("sync")]
    mutants = [changed(part.lowered, position, lambda step: []) for position in range(len(lines))]
    accepted = {
        line + str(i): steps for i, (line, steps) in enumerate(zip(lines, mutants)) if not is_refused(part, steps, arch)
    }
    assert len(accepted) < len(lines) / 2
    for line, steps in accepted.items():
        monkeypatch.setitem(vars(part), "lowered", steps)
        again = replace(compilation)
        vars(again)["optimised"] = compilation.optimised  # So that it has this very part.
        assert again.executable.ptx != compilation.executable.ptx
        for got, want in zip(results(again), expected):
            np.testing.assert_array_equal(got, want, err_msg=line)


@pytest.mark.parametrize("name", ["mma", "wgmma", "tma", "attention by tma"])
def test_a_wait_that_leaves_one_more_in_flight_is_refused(name):
    text, arch, tiles = KERNELS[name]
    part = only_part(compilation_with(text, arch, tiles))
    syncs = steps_of(Sync, part.lowered)
    position = next(i for i, step in enumerate(syncs) if isinstance(step, WaitCopies | WaitMma) and step.pending)
    assert is_refused(
        part, changed(part.lowered, position, lambda step: [replace(step, pending=step.pending + 1)]), arch
    )


def test_a_schedule_that_overfills_shared_memory_is_refused():
    part = only_part(compilation_with(*KERNELS["tma"]))
    assert not is_refused(part, part.lowered, "sm_90a")
    with pytest.raises(Unsound, match="bytes of shared memory"):
        verify(part.lowered, part.block_threads, part.memory, TARGETS["sm_86"])


def test_roles_that_ask_for_too_many_registers_are_refused():
    part = only_part(compilation_with(*KERNELS["tma"]))
    *start, consumer, producer = part.lowered
    assert is_refused(part, (*start, replace(consumer, registers=consumer.registers + 8), producer), "sm_90a")
