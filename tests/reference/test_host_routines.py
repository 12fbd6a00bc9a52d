"""General eigenproblems, on matrices of small integers: many are defective, singular or permutations."""

import numpy as np
import pytest

from hlocc.reference import host_routines
from hlocc.reference.host_routines import HANDLERS, LEFT_EIG, SCHUR


def awkward(dtype):
    generator = np.random.default_rng(0)
    cases = [generator.integers(-1, 2, (size, size)) for size in generator.integers(1, 7, 100)]
    return [a.astype(dtype) for a in (*cases, np.roll(np.eye(7), 1, 0), np.eye(8, k=-1), np.zeros((3, 3)))]


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("has_scipy", [True, False])
def test_schur(dtype, has_scipy, monkeypatch):
    if has_scipy:
        pytest.importorskip("scipy")
    else:
        monkeypatch.setattr(host_routines, "find_spec", lambda name: None)
    for a in awkward(dtype):
        values, t, z = HANDLERS[SCHUR](a)
        np.testing.assert_allclose(z @ t @ z.conj().T, a, atol=1e-13)
        np.testing.assert_allclose(z.conj().T @ z, np.eye(len(a)), atol=1e-13)
        np.testing.assert_allclose(np.poly(values), np.poly(a), atol=1e-11)
        starts_pair = t.diagonal(-1) != 0
        assert not np.tril(t, -2).any() and not (starts_pair[1:] & starts_pair[:-1]).any()
        assert (values.imag[:-1][starts_pair] > 0).all() and not (dtype is np.complex128 and starts_pair.any())


def test_left_eigenvectors():
    for a in awkward(np.float64):
        values, _, left = HANDLERS[LEFT_EIG](a)
        np.testing.assert_allclose(left.conj().T @ a, values[:, None] * left.conj().T, atol=1e-12)
        np.testing.assert_allclose(np.linalg.norm(left, axis=0), 1)


@pytest.mark.parametrize("target", HANDLERS)
def test_only_the_matrix_that_is_not_finite_gives_nan(target):
    batch = np.array([[[1, np.inf], [0, 1]], [[1, 2], [3, 4]]], np.float32)
    for bad, good in HANDLERS[target](batch):
        assert np.isnan(bad).all() and np.isfinite(good).all()
