"""The shared cliffs: their values, and their times beside XLA. Most are too large for the simulator."""

import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import hlocc
from hlocc.compiler import verified_module
from hlocc.diagnostics import Source
from hlocc.ir.attrs import Array
from hlocc.ir.graph import Module
from hlocc.ir.ops import Op
from hlocc.options import Options
from hlocc.program.signature import ArraySpec, checked_arrays, parameter_specs
from hlocc.support.void import restored
from hlocc.tools.arrays import read_in_order
from hlocc.tools.inputs import seeded_inputs
from hlocc.tools.measure import default_tolerance, deviation
from scripts.gpu_kit.cases import Case, Failed, Figures, Setting
from scripts.gpu_kit.timing import compile_file, open_xla, timed_case, xla_rival

STORED, REFERENCE, XLA = JUDGES = "the stored results", "the reference", "XLA"  # The quickest first.
DIAGONAL = 8  # Over twice the norm of a drawn matrix, less its mean.


def cases(setting: Setting) -> list[Case]:
    platform = "cpu" if setting.rehearsal else "cuda"
    return [Case(path.stem, partial(_check, path, judge, platform)) for path, judge in _judged(setting)]


def times(setting: Setting) -> list[Case]:
    """Their limits count launches, bytes and flops, which a slow kernel can meet."""
    found = []
    for path, _ in _judged(setting):
        inputs, rival = partial(_inputs_of_file, path), xla_rival(setting, "XLA", partial(compile_file, path))
        found.append(timed_case(setting, f"time_{path.stem}", path.read_text, inputs, None, rival, libraries=False))
    return found


def _judged(setting: Setting) -> list[tuple[Path, str]]:
    folder = setting.data("cliffs")
    limits = json.loads((folder / "limits.json").read_text())
    judges = {
        name: STORED if (folder / f"{name}.out.npz").exists() else REFERENCE if its.get("check") else XLA
        for name, its in limits.items()
    }
    return [(folder / f"{name}.hlo", judges[name]) for name in sorted(judges, key=lambda x: JUDGES.index(judges[x]))]


def _inputs_of_file(path: Path) -> list[Array]:
    return _inputs_for(path, verified_module(Source(path.name, path.read_text())))


def _inputs_for(path: Path, module: Module) -> list[Array]:
    if (stored := path.with_suffix(".in.npz")).exists():
        return checked_arrays(read_in_order(stored), parameter_specs(module))
    return _inputs(module)


def _check(path: Path, judge: str, platform: str) -> Iterator[Figures]:
    text = path.read_text()
    module, program = verified_module(Source(path.name, text)), hlocc.compile(text, libraries=False)
    arrays = _inputs_for(path, module)
    results = program.run(arrays, "cuda")
    if judge == STORED:
        stored = read_in_order(path.with_suffix(".out.npz"))
        expected = [restored(want, got.dtype) for got, want in zip(results, stored, strict=True)]
    elif judge == REFERENCE:
        expected = program.run(arrays, "reference")
    else:
        xla = open_xla(platform)
        expected = xla.load(xla.compile(text), arrays).results()
    apart, tolerance = deviation(results, expected), default_tolerance(module, Options())
    yield {"deviation": min(apart, 1.0), "tolerance": tolerance}
    if apart > tolerance:
        raise Failed(f"it differs from {judge} by {apart:.2g}, over {tolerance:.2g}")


def _inputs(module: Module) -> list[Array]:
    """Floats have few bits, so that a product's sums are exact in any order, and ties are the same for all."""
    specs, generator = parameter_specs(module), np.random.default_rng(0)
    factorises = any(
        not computation.ops.isdisjoint({Op.CHOLESKY, Op.CUSTOM_CALL}) for computation in module.computations
    )

    def floats(spec: ArraySpec) -> Array:
        width = spec.dims[-1] if len(spec.dims) > 1 else 1
        step = np.float32(0.5 / 2 ** math.ceil(math.log2(width) / 2))
        values = step * generator.integers(-2, 4, spec.dims, np.int8)
        if spec.dtype.is_complex:
            values = values + 1j * generator.permutation(values)
        if factorises and len(spec.dims) > 1:  # Then it is definite, and its pivots are not in doubt.
            values = values + DIAGONAL * np.eye(*spec.dims[-2:], dtype=np.float32)
        return np.asarray(values).astype(spec.dtype.numpy)

    return [floats(spec) if spec.dtype.real.is_float else seeded_inputs([spec], i)[0] for i, spec in enumerate(specs)]
