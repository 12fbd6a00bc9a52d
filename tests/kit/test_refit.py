"""The times are made by the cost model itself, with other constants."""

from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from hlocc.compiler import Compilation
from hlocc.options import Options
from hlocc.tiling import cost
from hlocc.tiling.plan import plan_alike
from scripts.gpu_kit import refit
from scripts.gpu_kit.cases import FAILED, PASSED, Outcome
from scripts.gpu_kit.journal import Journal
from scripts.gpu_kit.timing import launch_terms
from tests.support import graph_of

LAUNCH_US, SCALES = 3.5, dict(zip(refit.RESOURCES, (1.2, 0.7, 2.0, 1.5, 0.5)))


def launches(noise=0.0):
    generator = np.random.default_rng(0)
    for number in range(200):
        terms = dict(zip(refit.RESOURCES, (10 ** generator.uniform(-1, 2, 5)).tolist()))
        us = LAUNCH_US + refit.combined({name: SCALES[name] * time for name, time in terms.items()})
        estimate = terms | {"launch_us": 2.0, "us": 2.0 + refit.combined(terms)}
        yield {"name": f"k{number}", "us": us * generator.normal(1, noise), "estimate": estimate}


@pytest.mark.parametrize(("noise", "within"), [(0, 1e-4), (0.03, 0.05)])
def test_known_constants_are_found(noise, within):
    found = refit.fit([refit.Sample(each["name"], each["estimate"], each["us"]) for each in launches(noise)])
    assert found.launch_us == pytest.approx(LAUNCH_US, rel=within)
    assert found.scales == pytest.approx(SCALES, rel=within)


def test_a_slower_multiplier_is_found_from_the_models_own_estimates():
    """So `refit.combined` must keep in step with the model."""
    options, samples = Options(), []
    slower = replace(options.target, scalar_flops_per_us=options.target.scalar_flops_per_us / 2)
    for op, size in ((op, 4**n) for op in ("negate", "tanh", "sine") for n in (8, 11, 12, 13)):
        text = f"HloModule m\nENTRY e {{\n x = f32[{size}] parameter(0)\n ROOT y = f32[{size}] {op}(x)\n}}"
        compilation = Compilation(graph_of(text), options)
        (launch,) = launch_terms(compilation)
        plan = plan_alike(compilation.schedule.module.entry.root, options)
        samples.append(refit.Sample(op, launch["estimate"], cost.estimate(plan.region, plan.schedule, slower).us))
    found = refit.fit(samples)
    assert (found.scales["arithmetic_us"], found.scales["memory_us"]) == pytest.approx((2, 1), rel=0.05)
    assert found.scales["tensor_us"] == 1  # Nothing uses it.


def test_the_command_fits_what_passed(tmp_path):
    assert "no timed case" in CliRunner().invoke(refit.main, [str(tmp_path)]).output
    for status, noise in ((FAILED, 0.2), (PASSED, 0)):
        outcome = Outcome(status, figures={"launches": [*launches(noise), {"name": "a copy", "us": 1}]})
        Journal(tmp_path).record("models", status, outcome, "H100", False)
    printed = CliRunner().invoke(refit.main, [str(tmp_path)]).output
    expected = ["200 distinct launches on H100", "overhead: 3.50 us", "tensor_us: times 1.500", "after: 0.0% root"]
    assert [text for text in expected if text not in printed] == [] and "before: 0.0%" not in printed, printed
