"""hlocc as JAX's back end: the samples, the project's own cases, and a sample of JAX's tests."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from scripts.gpu_kit.absence import need_packages
from scripts.gpu_kit.cases import ROOT, Case, Figures, Setting
from scripts.gpu_kit.workers import last_line, run_python

SAMPLES = {"train_flax": ("flax", "optax"), "torch_module": ("torch", "torchax")}
SEEDS, TESTS_FOR_EACH, TESTS_IN_A_REHEARSAL = 10, 40, 4


def cases(setting: Setting) -> list[Case]:
    need_packages("jax")
    own = Case(
        "cases", partial(_run, ("pytest",), "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/plugin/cases.py")
    )
    samples = [
        Case(name, partial(_run, needs, ROOT / "samples" / "jax" / f"{name}.py")) for name, needs in SAMPLES.items()
    ]
    return [*samples, own]


def jax_tests(setting: Setting) -> list[Case]:
    need_packages("jax", "absl", "hypothesis", "pytest")
    script, count = (
        setting.data("jax-tests") / "sample.py",
        TESTS_IN_A_REHEARSAL if setting.rehearsal else TESTS_FOR_EACH,
    )
    return [
        Case(f"seed_{seed}", partial(_run, (), script, "--count", str(count), "--seed", str(seed)))
        for seed in range(SEEDS)
    ]


def _run(packages: tuple[str, ...], *arguments: str | Path) -> Iterator[Figures]:
    need_packages(*packages)
    with mock.patch.dict(os.environ, JAX_PLATFORMS="hlocc", HLOCC_FLAGS="--device cuda --no-tf32"):
        yield {"last_line": last_line(run_python(*map(str, arguments)))}
