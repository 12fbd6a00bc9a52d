import numpy as np
import pytest

import hlocc
from hlocc.ir.dtypes import DTYPES
from hlocc.ir.ops import Op
from hlocc.passes.algorithms import ffts
from hlocc.reference.evaluator import evaluate
from tests.kernels.harness import check, compiled
from tests.kernels.test_sorts import shape

TYPES = {32: ("f32", "c64", 2e-6), 64: ("f64", "c128", 4e-15)}


def fft(kind, batch, lengths, bits=32):
    """Scaled so that results are about 1, where the tolerance is a few rounding errors."""
    real, complex_, tolerance = TYPES[bits]
    whole, half = (*batch, *lengths), (*batch, *lengths[:-1], lengths[-1] // 2 + 1)
    source = (real if kind == "RFFT" else complex_, half if kind == "IRFFT" else whole)
    result = (real if kind == "IRFFT" else complex_, half if kind == "RFFT" else whole)
    parts = np.random.default_rng(0).normal(size=(2, *source[1])) * np.prod(lengths) ** (
        0.5 if kind[0] == "I" else -0.5
    )
    x = parts[0] if kind == "RFFT" else parts[0] + 1j * parts[1]
    body = f"""x = {shape(*source)} parameter(0)
        ROOT y = {shape(*result)} fft(x), fft_type={kind}, fft_length={{{",".join(map(str, lengths))}}}"""
    return {"body": body, "arrays": [x.astype(DTYPES[source[0]].numpy)], "rtol": tolerance}


@pytest.mark.parametrize(
    ("kind", "batch", "length", "bits"),
    [
        ("FFT", (70,), 2, 32),
        ("FFT", (), 8192, 32),
        ("IFFT", (3,), 1001, 32),
        ("RFFT", (2, 3), 360, 32),
        ("RFFT", (), 16384, 32),
        ("RFFT", (3,), 45, 32),
        ("IRFFT", (3,), 6, 32),
        ("IRFFT", (5,), 45, 32),
        ("IRFFT", (2,), 512, 64),
        ("FFT", (3,), 210, 64),
    ],
)
def test_a_length_with_small_factors_is_one_kernel(kind, batch, length, bits):
    assert check(**fft(kind, batch, (length,), bits)).kinds == ["fft"]


@pytest.mark.parametrize(
    ("kind", "batch", "lengths", "bits"),
    [
        ("FFT", (2,), (17,), 64),
        ("RFFT", (2,), (601,), 32),
        ("RFFT", (3,), (2,), 32),
        ("IRFFT", (3,), (2,), 32),
        ("RFFT", (), (34,), 64),
        ("IRFFT", (), (18000,), 32),
        ("IFFT", (), (12000,), 32),
        ("IRFFT", (2,), (6, 10), 32),
        ("RFFT", (), (3, 4, 5), 64),
        ("IFFT", (2,), (1, 1), 32),
    ],
)
def test_any_other_transform_needs_no_library(kind, batch, lengths, bits):
    outcome = check(**fft(kind, batch, lengths, bits), libraries=False)
    assert all(node.op is not Op.FFT for node in outcome.launches)


def test_a_real_line_takes_half_the_points_and_keeps_its_errors_to_itself():
    case = fft("RFFT", (4,), (256,))
    case["arrays"][0][0, 7], case["arrays"][0][2] = np.nan, case["arrays"][0][2] * 1e20
    compilation = compiled(case["body"])
    assert "c64[4,128]" in compilation.emit("hlo")
    (got,) = hlocc.load(compilation.emit("program")).run(case["arrays"], "sim", sanitize=True)
    assert np.isnan(got[0]).all()
    np.testing.assert_allclose(got[1::2], np.fft.rfft(case["arrays"][0][1::2]), atol=case["rtol"])
    assert not got[1:, [0, -1]].imag.any()


def test_a_filter_stays_in_shared_memory():
    body = """x = f32[2,1024] parameter(0)
        h = c64[513] parameter(1)
        s = c64[2,513] fft(x), fft_type=RFFT, fft_length={1024}
        b = c64[2,513] broadcast(h), dimensions={1}
        p = c64[2,513] multiply(s, b)
        ROOT y = f32[2,1024] fft(p), fft_type=IRFFT, fft_length={1024}"""
    assert check(body, rtol=1e-5).kinds == ["fft"]


@pytest.mark.parametrize(("batch", "length", "bits"), [(1, 4096, 32), (32, 64, 32), (2, 512, 64)])
def test_a_power_of_two_is_free_of_bank_conflicts(batch, length, bits):
    outcome = check(**fft("FFT", (batch,), (length,), bits))
    assert outcome.total("shared_accesses") > 0 == outcome.total("bank_conflicts")


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize("kind", ["IFFT", "IRFFT"])
def test_cufft_is_used_where_installed_and_the_emitted_hlo_means_the_same(monkeypatch, kind, installed):
    monkeypatch.setattr(ffts, "has_cufft", lambda: installed)
    case = fft(kind, (), (4, 6))
    outcome = check(**case)
    assert any(node.op is Op.FFT for node in outcome.launches) == installed
    text = outcome.compilation.emit("hlo")
    assert ('unscaled="true"' in text) == installed and "launches=" not in text
    (wanted,) = evaluate(outcome.compilation.module, case["arrays"])
    for device, libraries in [("reference", True), ("sim", True), ("sim", False)]:
        got = hlocc.compile(text, libraries=libraries).run(case["arrays"], device)
        np.testing.assert_allclose(np.reshape(got, wanted.shape), wanted, atol=1e-5)
