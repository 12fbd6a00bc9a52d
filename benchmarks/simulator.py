"""The simulator's own speed, on kernels that hlocc generates: python benchmarks/simulator.py

Rates on one core are by CPU time, the best of a few runs, and leave out uploads and downloads.
"""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import hlocc
from hlocc.program.file import parse_program
from hlocc.runtime.device import KernelCall
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from hlocc.support.machine import available_cores
from hlocc.tools.inputs import seeded_inputs

REPEATS = 3
ELEMENTS, SIDE = 1 << 23, 512
SMALL_MODULE = Path(__file__).parent.parent / "samples" / "axpy.hlo"

ELEMENTWISE = f"""HloModule elementwise
ENTRY main {{
  x = f32[{ELEMENTS}] parameter(0)
  y = f32[{ELEMENTS}] parameter(1)
  product = f32[{ELEMENTS}] multiply(x, y)
  ROOT sum = f32[{ELEMENTS}] add(product, x)
}}"""


def matmul(dtype: str) -> str:
    matrix = f"{dtype}[{SIDE},{SIDE}]"
    return f"""HloModule matmul
ENTRY main {{
  a = {matrix} parameter(0)
  b = {matrix} parameter(1)
  ROOT product = {matrix} dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
}}"""


# The name, the module, and its work in the unit that follows.
CASES = (
    ("f32 elementwise", ELEMENTWISE, ELEMENTS / 1e6, "M elements/s"),
    ("bf16 matmul", matmul("bf16"), 2 * SIDE**3 / 1e9, "GFLOP/s"),
    ("tf32 matmul", matmul("f32"), 2 * SIDE**3 / 1e9, "GFLOP/s"),
)


class TimedSimulator(Simulator):
    def __init__(self, sanitize: bool, cores: int) -> None:
        super().__init__(sanitize, cores=cores)
        self.clock: Callable[[], float] = time.process_time if cores == 1 else time.perf_counter
        self.seconds = 0.0

    def launch(self, module: int, call: KernelCall) -> None:
        start = self.clock()
        super().launch(module, call)
        self.seconds += self.clock() - start


def seconds_in_kernels(program: hlocc.Program, sanitize: bool, cores: int) -> float:
    executable, simulator, times = parse_program(str(program)), TimedSimulator(sanitize, cores), []
    inputs = seeded_inputs([parameter.spec for parameter in executable.parameters], 0)
    with Executor(executable, simulator) as executor:
        for _ in range(REPEATS):
            simulator.seconds = 0.0
            executor.run(inputs, Host())
            times.append(simulator.seconds)
    return min(times)


def cpu_seconds_of_a_small_run() -> float:
    command = [sys.executable, "-m", "hlocc", "run", str(SMALL_MODULE), "--device", "sim"]
    times = []
    for _ in range(REPEATS):
        before = os.times()
        subprocess.run(command, check=True, capture_output=True)
        after = os.times()
        times.append(after.children_user + after.children_system - before.children_user - before.children_system)
    return min(times)


def main() -> None:
    cores = available_cores()
    print(f"The simulator on {platform.machine()}, {cores} cores")
    for name, text, work, unit in CASES:
        program = hlocc.compile(text, arch="sm_90a", libraries=False)
        one, sanitized = (seconds_in_kernels(program, sanitize, 1) for sanitize in (False, True))
        every = seconds_in_kernels(program, False, cores)
        print(
            f"{name}: {work / one:.1f} {unit} on one core, {work / every:.1f} on all (by the wall clock), "
            f"{work / sanitized:.1f} sanitized ({sanitized / one:.1f} times slower)"
        )
    print(f"hlocc run {SMALL_MODULE.name}, start-up included: {cpu_seconds_of_a_small_run():.2f} s of CPU time")


if __name__ == "__main__":
    main()
