"""The sanitizer bites: each barrier, wait and fence of a generated kernel is deleted in turn."""

import re
from dataclasses import replace

import numpy as np
import pytest

import hlocc
from hlocc.diagnostics import SanitizerError
from hlocc.program.file import parse_program
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from hlocc.tools.inputs import seeded_inputs

SYNCHRONISATION = re.compile(
    r"\b(?:bar|barrier|membar|fence|wgmma\.fence|(?:cp\.async|cp\.async\.bulk|wgmma)\.(?:wait|commit)_\w+)\b[^;\n]*;"
)
ADD = "add {\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b)\n}"


def reduction(dims, result, axis):
    return f"""x = f32[{dims}] parameter(0)
        zero = f32[] constant(0)
        ROOT y = f32[{result}] reduce(x, zero), dimensions={{{axis}}}, to_apply=add"""


def matmul(dtype):
    return f"""a = {dtype}[128,512] parameter(0)
        b = {dtype}[512,128] parameter(1)
        ROOT c = {dtype}[128,128] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"""


BODIES = {
    "row reduction": reduction("4,8192", "4", 1),
    "column reduction": reduction("512,64", "64", 0),
    "transpose": "x = f32[128,192] parameter(0)\n ROOT y = f32[192,128] transpose(x), dimensions={1,0}",
    "bf16 matmul": matmul("bf16"),
    "tf32 matmul": matmul("f32"),
}


def output(executable, inputs, simulator):
    with Executor(executable, simulator) as executor:
        return executor.run(inputs, Host())[0]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", BODIES)
def test_each_deletion_is_caught_or_harmless(name, arch):
    """Harmless: the bits are the same whichever warp runs ahead, with copies landing as late as they may."""
    program = hlocc.compile(f"HloModule m\n{ADD}\nENTRY main {{\n{BODIES[name]}\n}}", arch=arch, libraries=False)
    executable = parse_program(str(program))
    inputs = seeded_inputs([parameter.spec for parameter in executable.parameters], 0)
    expected, caught = output(executable, inputs, Simulator(sanitize=True)), 0
    for match in SYNCHRONISATION.finditer(executable.ptx):
        mutant = replace(
            executable, ptx=f"{executable.ptx[: match.start()]}nanosleep.u32 0;{executable.ptx[match.end() :]}"
        )
        try:
            output(mutant, inputs, Simulator(sanitize=True))
        except SanitizerError:
            caught += 1
            continue
        for backwards in (False, True):
            got = output(mutant, inputs, Simulator(backwards=backwards))
            np.testing.assert_array_equal(got, expected, err_msg=f"the sanitizer missed the loss of '{match[0]}'")
    assert caught > 0
