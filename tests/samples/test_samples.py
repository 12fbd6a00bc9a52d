"""The samples compute what their comments say."""

import numpy as np
import pytest

import hlocc
from hlocc.tools.compare import Tolerance, difference
from tests.support import ROOT

SAMPLES = ROOT / "samples"


def branches(x):
    trips = -1
    while np.abs(x).max() > 0.01:
        x, trips = {0: x, 1: -x}.get(trips, x / 2), trips + 1
    return trips, -x if trips % 2 else x


MEANINGS = {
    "axpy": lambda a, x, y: a * x + y,
    "branches": branches,
    "collatz": lambda: 111,
    "dense_relu": lambda x, w, bias: np.maximum(x @ w + bias, 0),
    "embedding": lambda table, ids: table[ids[:, 0].astype(int)].mean(0),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    "transpose": lambda x: x.transpose(0, 2, 1),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in SAMPLES.glob("*.hlo")))
def test_sample(name):
    program = hlocc.compile((SAMPLES / f"{name}.hlo").read_text())
    generator = np.random.default_rng(0)

    def draw(spec):
        values = (
            generator.integers(1000, size=spec.shape) if spec.dtype.kind == "i" else generator.normal(size=spec.shape)
        )
        return np.asarray(values).astype(spec.dtype)

    arrays = [draw(spec) for spec in program.parameters]
    results = program.run(arrays, device="sim", sanitize=True)
    meant = MEANINGS[name](*(array.astype(np.float64) for array in arrays))
    for got, want in zip(results, meant if isinstance(meant, tuple) else [meant], strict=True):
        assert difference(got, np.asarray(want).astype(got.dtype), Tolerance()) is None


@pytest.mark.parametrize("name", ["axpy", "dense_relu", "softmax", "transpose"])
def test_a_sample_said_to_be_one_kernel_is(name):
    assert str(hlocc.compile((SAMPLES / f"{name}.hlo").read_text())).count(".entry") == 1
