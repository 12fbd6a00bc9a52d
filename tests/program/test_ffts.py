"""The inverse real transform of a spectrum that is not Hermitian, on which cuFFT's is undefined."""

import numpy as np
import pytest

import hlocc
from hlocc.runtime import fft, hermitian
from hlocc.tools import ptxas
from tests.support import needs_ptxas


def inverse(x, lengths, **options):
    real, complex_ = ("f32", "c64") if x.dtype == np.complex64 else ("f64", "c128")
    text = f"""HloModule m
    ENTRY main {{
      x = {complex_}{list(x.shape)} parameter(0)
      ROOT y = {real}{[*x.shape[:-1], lengths[-1]]} fft(x), fft_type=IRFFT, fft_length={{{str(list(lengths))[1:-1]}}}
    }}"""
    program = hlocc.compile(text, **options)
    return program.run([x], "sim", sanitize=True)[0], '"type":"Fft"' in str(program)


def spectrum(batch, lengths, dtype=np.complex64):
    real, imaginary = np.random.default_rng(0).normal(size=(2, *batch, *lengths[:-1], lengths[-1] // 2 + 1))
    return (real + 1j * imaginary).astype(dtype)


@pytest.fixture(autouse=True)
def with_cufft(monkeypatch):
    monkeypatch.setattr("hlocc.passes.algorithms.ffts.has_cufft", lambda: True)


@pytest.mark.parametrize(
    ("batch", "lengths", "dtype"),
    [
        ((3,), (202,), np.complex64),
        ((), (101,), np.complex128),
        ((2,), (6, 10), np.complex64),
        ((2,), (5, 1), np.complex64),
        ((7, 3), (4, 5, 6), np.complex128),
    ],
)
def test_the_library_is_given_only_the_hermitian_part(batch, lengths, dtype):
    x = spectrum(batch, lengths, dtype)
    got, calls_library = inverse(x, lengths)
    assert calls_library
    want = np.fft.irfftn(x.astype(np.complex128), lengths, range(-len(lengths), 0))
    np.testing.assert_allclose(got, want, rtol=0, atol=4 * np.finfo(dtype).eps)


@pytest.mark.simulator_only
def test_the_simulator_does_not_forgive_a_spectrum_that_is_not_hermitian(monkeypatch):
    monkeypatch.setattr(fft, "_on_hermitian_part", lambda device, module, thunk, then, *addresses: then(*addresses))
    assert np.isnan(inverse(spectrum((), (6, 10)), (6, 10))[0]).all()


@pytest.mark.parametrize(("length", "libraries"), [(16, False), (202, False), (202, True)])
def test_the_imaginary_parts_that_numpy_ignores_may_be_anything(length, libraries):
    x = spectrum((3,), (length,))
    want = np.fft.irfft(x, length)
    x.imag[:, 0], x.imag[:, -1] = [np.nan, np.inf, 1e30], [1e30, 0, np.nan]
    np.testing.assert_allclose(inverse(x, (length,), libraries=libraries)[0], want, rtol=0, atol=1e-6)


@needs_ptxas
def test_ptxas_takes_the_kernel():
    assert ptxas.assemble(hermitian.PTX).cubin
