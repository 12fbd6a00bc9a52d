"""What the machine has, and whether the samples run at all."""

import shutil
import subprocess
from functools import partial
from importlib import metadata
from pathlib import Path

import hlocc
from hlocc.compiler import verified_module
from hlocc.diagnostics import Source
from hlocc.options import Options
from hlocc.program.signature import parameter_specs
from hlocc.tools.inputs import seeded_inputs
from hlocc.tools.measure import default_tolerance, deviation
from scripts.gpu_kit.cases import ROOT, Case, Failed, Setting
from scripts.gpu_kit.workers import run_python

SAMPLES = ROOT / "samples"
RUNS = ("call by call", "recorded as a graph", "replayed")


def cases(setting: Setting) -> list[Case]:
    samples = [Case(path.stem, partial(_run_sample, path)) for path in sorted(SAMPLES.glob("*.hlo"))]
    outside = Case("conditional-nodes", partial(_run_sample, SAMPLES / "branches.hlo", ("fuse-loops",)))
    return [*samples, outside, Case("doctor", _describe_machine), Case("bench", _bench)]


def _run_sample(path: Path, disabled_passes: tuple[str, ...] = ()) -> None:
    module = verified_module(Source(path.name, path.read_text()))
    program = hlocc.compile(path.read_text(), disable_passes=disabled_passes)
    tolerance = default_tolerance(module, Options())
    with program.open("cuda") as run:
        for seed, how in enumerate(RUNS):
            arrays = seeded_inputs(parameter_specs(module), seed)
            if (apart := deviation(run(arrays), program.run(arrays, "reference"))) > tolerance:
                raise Failed(f"{how}, it differs from the reference by {apart:.2g}")


def _describe_machine() -> None:
    run_python("-m", "hlocc", "doctor")
    print(*sorted(f"{package.name}=={package.version}" for package in metadata.distributions()))
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"])


def _bench() -> None:
    """Only whether the command works: it does not have the GPU to itself."""
    run_python("-m", "hlocc", "bench", SAMPLES / "axpy.hlo", "--runs", 1)
