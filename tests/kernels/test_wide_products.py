"""f64 and complex products on the tensor cores."""

import numpy as np
import pytest

import hlocc
from hlocc.tools.compare import uses_tensor_cores
from hlocc.tools.ptxas import assemble
from tests.kernels.harness import check, compiled
from tests.kernels.test_products import matmul
from tests.support import needs_ptxas

FORMS = {"sm_80": "m8n8k4.row.col.f64", "sm_90a": "m16n8k4.row.col.f64"}
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def integers(body, dtype, bits):
    """Of so many bits in the first operand, and of three in the others: every sum is exact, if no bit is dropped."""
    generator, arrays = np.random.default_rng(0), []
    for parameter in compiled(body).module.entry.parameters:
        parts = generator.integers(-(2**bits), 2**bits, (2, *parameter.shape.dims))
        arrays.append((parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype))
        bits = 2
    return arrays


@pytest.mark.parametrize("arch", FORMS)
@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False), (True, True)])
def test_f64_keeps_every_bit_and_has_no_conflicts(arch, turned):
    body = matmul("f64", 136, 72, 70, turned)
    outcome = check(body, arrays=integers(body, np.float64, 40), arch=arch, multiprocessors=2)
    assert outcome.kinds == ["matmul"] and FORMS[arch] in outcome.ptx and "ld.global" not in outcome.ptx
    assert outcome.total("tensor_flops") >= 2 * 136 * 72 * 70 and outcome.total("bank_conflicts") == 0
    assert not uses_tensor_cores(outcome.compilation.executable)  # Comparisons need no more tolerance for it.


@pytest.mark.parametrize(("m", "k", "n"), [(97, 131, 75), (2, 9, 8), (130, 70, 6), (9, 4000, 10)])
def test_f64_of_any_shape(m, k, n):
    body = matmul("f64", m, k, n)
    assert "matmul" in check(body, arrays=integers(body, np.float64, 36), arch="sm_90a", multiprocessors=8).kinds


@pytest.mark.parametrize(
    ("rest", "kinds"),
    [
        (
            "zero = f64[] constant(0)  ROOT y = f64[40] reduce(c, zero), dimensions={1}, to_apply=maximum_f64",
            ["matmul and reduction"],
        ),
        (f"v = f64[48,16] parameter(2)  ROOT y = f64[40,16] dot(c, v), {DOT}", ["matmul", "matmul"]),
        (
            f"v = f32[24,48] parameter(2)  w = f64[24,48] convert(v)  d = dot(a, w), {DOT}  ROOT y = multiply(c, d)",
            ["matmul"],
        ),
    ],
    ids=["reduced", "chained", "widened"],
)
def test_f64_with_its_neighbours(rest, kinds):
    assert check(f"{matmul('f64', 40, 24, 48)}\n{rest}", arch="sm_90a", multiprocessors=1).kinds == kinds


def test_an_f64_convolution():
    body = """x = f64[2,9,9,8] parameter(0)  w = f64[3,3,8,16] parameter(1)
        ROOT y = f64[2,9,9,16] convolution(x, w), window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f"""
    assert check(body, arrays=integers(body, np.float64, 40), multiprocessors=1).total("tensor_flops")


@pytest.mark.parametrize(("dtype", "numpy", "bits"), [("c64", np.complex64, 10), ("c128", np.complex128, 40)])
@pytest.mark.parametrize(
    "body",
    [
        f"a = T[150,134] parameter(0)  b = T[134,125] parameter(1)  ROOT c = dot(a, b), {DOT}",
        f"a = T[120,128] parameter(0)  b = T[128,192] parameter(1)  ROOT c = dot(a, b), {DOT}",
        """a = T[16,2,14,8,9] parameter(0)  b = T[8,120,16,2] parameter(1)
        ROOT c = dot(a, b), lhs_batch_dims={1}, rhs_batch_dims={3}, lhs_contracting_dims={0,3},
            rhs_contracting_dims={2,0}""",
    ],
    ids=["tall", "wide", "scrambled"],
)
def test_a_complex_dot_is_a_real_one(body, dtype, numpy, bits):
    body = body.replace("T[", f"{dtype}[")
    outcome = check(body, arrays=integers(body, numpy, bits), arch="sm_90a", multiprocessors=1)
    assert outcome.total("tensor_flops") and "FMA matmul" not in outcome.kinds


def test_infinities_and_nans_fall_where_they_do_in_the_complex_dot():
    body = matmul("c64", 150, 134, 125)
    a, b = integers(body, np.complex64, 2)
    a[1, 2], a[3, 4], b[5, 6] = complex(np.inf, 0), complex(1, np.nan), complex(2, -np.inf)
    expanded, plain = (
        hlocc.load(compiled(body, multiprocessors=1, disabled_passes=names).emit("program"))
        for names in ((), ("complex-dots",))
    )
    assert "mma" in str(expanded) and "mma" not in str(plain)
    got, want = (program.run([a, b], "sim")[0].view(np.float32) for program in (expanded, plain))
    assert np.isinf(want).any() and np.isnan(want).any()
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("m", "k", "n"), [(4096, 4096, 1), (8, 8, 8)])
def test_a_complex_dot_that_would_gain_nothing_stays(m, k, n):
    assert "mma" not in compiled(matmul("c64", m, k, n), arch="sm_90a").executable.ptx


@needs_ptxas
@pytest.mark.parametrize("arch", FORMS)
def test_a_large_f64_product_does_not_spill(arch):
    (used,) = assemble(compiled(matmul("f64", 4096, 4096, 4096), arch=arch).executable.ptx).kernels.values()
    assert used.spill_bytes == 0
