"""Runs a module's kernels under the sanitizer, and compares with the reference exactly.

Inputs are small integers, so that no order of summation and no TF32 rounding can change a result.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hlocc.compiler import Compilation
from hlocc.ir.ops import Op
from hlocc.lowering.launches import launching
from hlocc.options import Options
from hlocc.reference.evaluator import evaluate
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from hlocc.target import TARGETS
from hlocc.tiling.plan import plan_fusion
from tests.support import graph_of

REDUCERS = "".join(
    f"{op}_{t} {{\n a = {t}[] parameter(0)\n b = {t}[] parameter(1)\n ROOT r = {t}[] {op}(a, b)\n}}\n"
    for op in ("add", "maximum", "multiply", "subtract")
    for t in ("f32", "bf16", "s32", "s8", "f64", "c64")
)


@dataclass
class Outcome:
    compilation: Compilation
    arrays: list
    results: list | None = None

    @cached_property
    def profiles(self):
        simulator = Simulator(profile=True)
        with Executor(self.compilation.executable, simulator) as executor:
            executor.run(self.arrays, Host())
        return simulator.profiles

    @property
    def launches(self):
        return [node for node, _ in launching(self.compilation.schedule.module.entry)]

    @property
    def schedules(self):
        return [plan_fusion(node, self.compilation.options)[1] for node in self.launches if node.op is Op.FUSION]

    @property
    def kinds(self):
        """Of each kernel's parts."""
        return ["+".join(part.title for part in schedule.parts) for schedule in self.schedules]

    @property
    def ptx(self):
        return self.compilation.executable.ptx

    def total(self, counter):
        return sum(getattr(profile, counter) for profile in self.profiles)


def compiled(body, *, arch="sm_80", multiprocessors=None, before="", **options):
    """With few multiprocessors, small arrays get the schedules of large ones."""
    target = TARGETS[arch]
    if multiprocessors:
        target = target.with_multiprocessors(multiprocessors)
    module = graph_of(f"HloModule m\n{REDUCERS}{before}\nENTRY main {{\n{body}\n}}")
    return Compilation(module, Options(target=target, **options), verify_each=True)


def small_integers(module, low=-3, high=4):
    generator = np.random.default_rng(0)
    shapes = [shape for parameter in module.entry.parameters for shape in parameter.shape.arrays()]
    return [np.asarray(generator.integers(low, high, shape.dims)).astype(shape.dtype.numpy) for shape in shapes]


def check(body, *, arrays=None, rtol=0.0, **options):
    compilation = compiled(body, **options)
    arrays = small_integers(compilation.module) if arrays is None else arrays
    device = Simulator(sanitize=True)
    with Executor(compilation.executable, device) as executor:
        results = executor.run(arrays, Host())
    for got, want in zip(results, evaluate(compilation.module, arrays), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got.astype(np.complex128), want.astype(np.complex128), rtol=rtol, atol=rtol)
    return Outcome(compilation, arrays, results)
