"""Mutants of program files. Most have their checksum made right again, so that they reach validation and a device."""

import json
from dataclasses import replace
from functools import cache

import numpy as np

import hlocc
from hlocc.diagnostics import InputError
from hlocc.program import thunks
from hlocc.program.codec import encode
from hlocc.program.file import DATA, MAGIC, parse_program
from hlocc.program.listing import format_thunks
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from hlocc.tools.inputs import seeded_inputs
from tests.fuzz.mutations import edits, mutate_json, mutate_text, simulated, step_counter
from tests.fuzz.ptx_text import mutate_ptx
from tests.program.support import every_thunk, sealed
from tests.support import ROOT

MATMUL = """a = bf16[64,64] parameter(0)
    ROOT c = bf16[64,64] dot(a, a), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
NEGATION = "x = f32[4] parameter(0)\n ROOT y = f32[4] negate(x)"
FOR_SEVERAL_RANKS = thunks.Collective | thunks.Wait | thunks.Transfer | thunks.RankId


@cache
def originals():
    """The JSON and the PTX of each program."""
    programs = [hlocc.compile(text, arch="sm_90a", cache=False) for text in (NEGATION, MATMUL)]
    programs.append(hlocc.compile(MATMUL, arch="sm_80", cublas=True, cache=False))
    executables = [parse_program(str(program)) for program in programs]
    executables.append(parse_program((ROOT / "tests/program/format_1.ptx").read_text()))
    every = every_thunk()
    every = replace(every, allocations=every.allocations[:3])
    executables += [every, _runnable(every, executables[0])]
    return [(json.dumps(encode(replace(executable, ptx=""))), executable.ptx) for executable in executables]


def _runnable(every, negation):
    """The program with every kind of thunk, for one device, with a kernel, and with a loop that ends."""
    [launch] = negation.thunks
    text = json.dumps(encode(every)).replace('"kernel": "kernel"', f'"kernel": "{launch.kernel}"')
    text = text.replace("[2, 1, 1]", "[1, 1, 1]").replace("[32, 1, 1]", json.dumps(launch.block))
    every = parse_program(sealed(text, negation.ptx))
    steps = [thunk for thunk in every.thunks if not isinstance(thunk, FOR_SEVERAL_RANKS)]
    return replace(every, thunks=(thunks.Memset("zero", thunks.BufferSlice(0, 0, 512), 0), *steps), replica_count=1)


def mutant(rng):
    text, ptx = rng.choice(originals())
    choice, data = rng.random(), json.loads(text)
    if choice < 0.05:
        return mutate_text(sealed(text, ptx), rng, [DATA, MAGIC], [])
    for _ in edits(rng):
        if choice < 0.15:
            text = mutate_text(text, rng, ["null", "NaN", "[" * 5000], [])
        elif choice < 0.3:
            ptx = mutate_ptx(ptx, rng)
        else:
            mutate_json(data, rng)
            text = json.dumps(data)
    return sealed(text, ptx)


def check(text, rng):
    try:
        executable = parse_program(text)
    except InputError:
        return "refused"
    format_thunks(executable)

    def run():
        handlers = {thunk.target: np.copy for thunk in executable.thunks if isinstance(thunk, thunks.HostCall)}
        host = Host.of(0, [np.zeros(4, np.float32)] * 9, None, handlers)
        with Executor(executable, Simulator(sanitize=rng.random() < 0.5, cores=1), step_counter()) as executor:
            executor.check_ready(host)
            executor.pool.take(sum(parameter.spec.bytes for parameter in executable.parameters), "the inputs")
            executor.run(seeded_inputs([parameter.spec for parameter in executable.parameters], 0), host)

    try:
        return simulated(run)
    except InputError:
        return "refused after loading"
