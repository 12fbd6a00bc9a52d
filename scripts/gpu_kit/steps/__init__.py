"""The steps, the most valuable first. A new step is a function that lists its cases, and a row here."""

from functools import partial

from scripts.gpu_kit.cases import Step
from scripts.gpu_kit.steps import (
    cliffs,
    collectives,
    dependent_launch,
    factorisations,
    gpt2,
    jax_back_end,
    memory,
    smoke,
    suites,
    tests,
    workloads,
    yardsticks,
)

CONFORMANCE_NEED = 0.995  # docs/internals/performance.md has the cases that are not right in the simulator either.

STEPS = (
    Step("smoke", smoke.cases, rehearsed=8),
    Step("calibration", partial(suites.cases, "ptx-calibration"), rehearsed=6),
    Step("dependent-launch", dependent_launch.values, rehearsed=4),
    Step("small", partial(suites.cases, "workloads/small"), rehearsed=8),
    Step("gpt2", gpt2.cases, seconds=150, rehearsed=2),
    Step("models", workloads.models, seconds=120, timed=True, rehearsed=2),
    Step("kernels", workloads.kernels, seconds=60, timed=True, rehearsed=4),
    Step("cublas", yardsticks.products, seconds=60, timed=True, rehearsed=2),
    Step("cudnn", yardsticks.attentions, seconds=60, timed=True, rehearsed=2),
    Step("copies", yardsticks.copies, seconds=60, timed=True),
    Step("overlap", dependent_launch.times, seconds=60, timed=True, rehearsed=1),
    Step("cusolver", factorisations.cases, seconds=150, timed=True, rehearsed=2),
    Step("cliffs", cliffs.cases, seconds=150, rehearsed=2),
    Step("pitfalls", partial(suites.cases, "pitfalls")),
    Step("memory", memory.cases, timed=True, rehearsed=1),  # Between checks, so that its worker is a new one.
    Step("programs", partial(suites.cases, "programs/small"), seconds=150, rehearsed=1),
    Step("collectives", collectives.cases, seconds=150, rehearsed=1),
    Step("jax", jax_back_end.cases, seconds=150, rehearsed=2),
    Step("jax-tests", jax_back_end.jax_tests, seconds=300, rehearsed=1),
    Step("cliff-times", cliffs.times, seconds=150, timed=True, rehearsed=1),
    Step("forms", partial(suites.cases, "forms")),
    Step("conformance-stablehlo", partial(suites.cases, "conformance/stablehlo"), need=CONFORMANCE_NEED, rehearsed=20),
    Step("conformance-xla", partial(suites.cases, "conformance/xla"), need=CONFORMANCE_NEED, rehearsed=20),
    Step("tests", tests.cases, seconds=300, rehearsed=len(tests.FIRST)),
)
