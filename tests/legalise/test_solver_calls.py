"""Each spelling that JAX has for linear algebra: the expansion and the reference, against JAX on the CPU."""

import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import hlocc
from hlocc.ir.ops import Op
from hlocc.ir.verifier import verify
from hlocc.reference.evaluator import evaluate
from hlocc.syntax.parser import parse_module
from tests.legalise.support import assert_close, assert_legalises, legalised, module_of, nodes, shrink_blocks

jax = pytest.importorskip("jax")
jnp, linalg = jax.numpy, jax.lax.linalg

QUICKLY = {"xla_backend_optimization_level": 0}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def random(dtype, *dims):
    generator = np.random.default_rng(dims)
    values = generator.normal(size=dims) + (1j * generator.normal(size=dims) if np.dtype(dtype).kind == "c" else 0)
    return values.astype(dtype)


def text_of(function, arguments, platform):
    with jax.enable_x64():
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text(dialect="hlo")


def on_cpu(function, arguments):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return [np.asarray(x) for x in jax.tree.leaves(jax.jit(function, compiler_options=QUICKLY)(*arguments))]


def assert_agrees(function, *arguments, platforms=("cpu", "cuda"), want=None):
    want = on_cpu(function, arguments) if want is None else want
    tolerance = 2e-4 if np.finfo(arguments[0].dtype).bits == 32 else 1e-11
    for platform in platforms:
        module = parse_module(text_of(function, arguments, platform))
        verify(module)
        core = legalised(module)
        assert all(x.attrs.custom_call_target.startswith("hlocc$") for x in nodes(core) if x.op is Op.CUSTOM_CALL)
        assert_close(evaluate(module, arguments), want, tolerance)
        assert_close(evaluate(core, arguments), want, tolerance)


def adjoint(a):
    return a.conj().mT


@pytest.fixture(
    params=[(np.float32, False), (np.complex128, False), (np.complex64, True)], ids=["f32", "c128", "blocked"]
)
def dtype(request, monkeypatch):
    dtype, is_blocked = request.param
    if is_blocked:
        shrink_blocks(monkeypatch, 128)
    return dtype


EVERYWHERE = ("cpu", "cuda", "tpu")


def test_lu_and_qr(dtype):
    def factors(*matrices):
        return [(linalg.lu(a), linalg.qr(a, full_matrices=a.ndim == 2)) for a in matrices]

    assert_agrees(factors, random(dtype, 2, 19, 13), random(dtype, 5, 11), platforms=EVERYWHERE)


def test_pivoted_qr_and_products_with_q(dtype):
    def function(a, c):
        packed, taus = jnp.linalg.qr(a, mode="raw")
        sides = [(c, True, False), (c, True, True), (c.mT, False, False), (c.mT, False, True)]
        products = [linalg.ormqr(packed.mT, taus, x, left=left, transpose=inverse) for x, left, inverse in sides]
        return products, linalg.qr(a, pivoting=True, full_matrices=False)

    assert_agrees(function, random(dtype, 2, 9, 6), random(dtype, 2, 9, 4), platforms=["cpu"])


def test_cholesky_and_triangular_solves(dtype):
    def function(a, b):
        factor = jnp.linalg.cholesky(a @ adjoint(a) + 4 * jnp.eye(11, dtype=dtype))
        adjoint_solve = linalg.triangular_solve(factor, b, lower=True, transpose_a=True, conjugate_a=True)
        return factor, adjoint_solve, linalg.triangular_solve(factor.mT, b.mT, left_side=True, unit_diagonal=True)

    assert_agrees(function, random(dtype, 2, 11, 11) / 4, random(dtype, 2, 3, 11))


@pytest.mark.parametrize(("dtype", "lower"), [(np.float32, True), (np.complex64, False), (np.complex128, True)])
def test_eigh(dtype, lower):
    def function(a, **how):
        vectors, values = linalg.eigh(a, lower=lower, symmetrize_input=False, **how)
        return values, abs(vectors), vectors * values[:, None] @ adjoint(vectors)

    a = random(dtype, 2, 7, 7)
    assert_agrees(function, a)
    by_jacobi = linalg.EighImplementation.JACOBI
    assert_agrees(lambda a: function(a, implementation=by_jacobi), a, platforms=["tpu"], want=on_cpu(function, [a]))


@pytest.mark.parametrize(
    ("dtype", "platform", "algorithm"),
    [
        (np.complex64, "cpu", "DEFAULT"),
        (np.float64, "cpu", "QR"),
        (np.complex128, "cuda", "JACOBI"),
        (np.float32, "cuda", "POLAR"),
        (np.complex64, "cuda", "QR"),
    ],
)
def test_svd(dtype, platform, algorithm):
    def function(tall, wide, algorithm=None):
        results = [linalg.svd(tall, compute_uv=False, algorithm=algorithm)]
        for a, full in ((tall, False), (wide, True)):
            u, s, vh = linalg.svd(a, full_matrices=full, algorithm=algorithm)
            results += [s, u[..., :5] * s[..., None, :] @ vh[..., :5, :], adjoint(u) @ u, vh @ adjoint(vh)]
        return results

    arguments, chosen = [random(dtype, 2, 7, 5), random(dtype, 5, 8)], linalg.SvdAlgorithm[algorithm]
    assert_agrees(lambda *x: function(*x, chosen), *arguments, platforms=[platform], want=on_cpu(function, arguments))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_hessenberg_and_tridiagonal_forms(dtype):
    a = random(dtype, 2, 6, 6)
    assert_agrees(linalg.hessenberg, a, platforms=["cpu"])
    assert_agrees(lambda a: [linalg.tridiagonal(a, lower=lower) for lower in (True, False)], a)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_tridiagonal_solves_pivot(dtype):
    below, middle, above = random(dtype, 3, 2, 9)
    middle[0, 0] = 0
    assert_agrees(linalg.tridiagonal_solve, below, middle, above, random(dtype, 2, 9, 2))
    perturbed = partial(linalg.tridiagonal_solve, perturb_singular=True)
    assert_agrees(perturbed, below, middle, above, random(dtype, 2, 9, 2))


def test_inverse_iteration_survives_a_singular_matrix():
    def vectors(middle, beside):
        return abs(jax.scipy.linalg.eigh_tridiagonal(middle, beside)[1])

    assert_agrees(vectors, np.ones(3, np.float32), np.ones(2, np.float32))


def test_updates_of_symmetric_matrices():
    def function(upper, vector):
        return linalg.cholesky_update(upper, vector), linalg.symmetric_product(upper[:, :3], upper, alpha=2, beta=3)

    assert_agrees(function, np.triu(random(np.float64, 5, 5)), random(np.float64, 5), platforms=["cuda"])


def test_sparse_products():
    from jax.experimental import sparse

    dense = random(np.float32, 7, 5)
    dense[abs(dense) < 0.7], dense[[0, 3, 6]] = 0, 0
    matrix = sparse.BCSR.fromdense(dense, nse=20)

    def function(values, columns, starts, x):
        a = sparse.BCSR((values, columns, starts), shape=dense.shape)
        return a @ x, a @ x[:, 0]

    arguments = *map(np.asarray, (matrix.data, matrix.indices, matrix.indptr)), random(np.float32, 5, 3)
    assert "cpu_csr_sparse_dense_ffi" in text_of(function, arguments, "cpu")
    assert_agrees(function, *arguments, platforms=["cpu"])


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_eig_and_schur(dtype):
    def residuals(a):
        values, left, right = linalg.eig(a)
        form, z = linalg.schur(a)
        sizes = jnp.sort(abs(jnp.linalg.eigvals(a))), jnp.linalg.norm(left, axis=1), jnp.linalg.norm(right, axis=1)
        by_left = adjoint(left) @ a - values[..., None] * adjoint(left)
        return sizes, a @ right - right * values[:, None], by_left, z @ form @ adjoint(z), jnp.tril(form, -2)

    a = random(dtype, 4, 6, 6)
    a[1], a[2] = np.roll(np.eye(6), 1, 0), np.eye(6) + np.eye(6, k=1)
    assert_agrees(residuals, a, platforms=["cpu"])


@pytest.mark.parametrize(("dtype", "vectors"), [("f32", "f32"), ("c64", "c64"), ("f32", "c64")])
def test_eig_as_lowered_for_a_gpu(dtype, vectors):
    """JAX cannot lower these without a GPU. Only cuSOLVER packs a real matrix's conjugate pairs."""
    a = random(np.float32 if dtype == "f32" else np.complex64, 5, 5)
    target, first = (
        ("cusolver_geev_ffi", f"{dtype}[5,5], c64[5]") if dtype == vectors else ("cuhybrid_eig_real", "f32[5], f32[5]")
    )
    module = module_of(
        f"a = {dtype}[5,5] parameter(0)  r = ({first}, {vectors}[5,5], {vectors}[5,5], s32[]) custom-call(a),"
        f'custom_call_target="{target}", backend_config={{left = false, right = true}}'
    )
    for form in (module, legalised(module)):
        real, values, _, right, _ = evaluate(form, [a])
        values = values if dtype == vectors else real + 1j * values
        if vectors == "f32":
            right = np.asarray(jax._src.lax.linalg._unpack_conjugate_pairs(jnp.asarray(values), jnp.asarray(right)))
        assert values.imag.any() and np.allclose(np.linalg.norm(right, axis=0), 1)
        np.testing.assert_allclose(a @ right, right * values, atol=1e-5)


def test_narrow_floats_are_computed_in_f32():
    text = 'a = bf16[5,3] parameter(0)  r = (bf16[5,3], bf16[3]) custom-call(a), custom_call_target="Qr"'
    assert_legalises(text, tolerance=2**-8)


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_singular_and_non_finite_matrices_give_what_jax_gives(value):
    def function(a):
        band = jnp.diagonal(a)
        solves = jnp.linalg.solve(a, a[0]), linalg.tridiagonal_solve(band, band, band, a[:, :1])
        values = jnp.linalg.eigvalsh(a), jnp.linalg.svd(a, compute_uv=False), jnp.linalg.det(a)
        return values, jnp.linalg.cholesky(a), abs(jnp.linalg.qr(a).R), [jnp.isfinite(x).all() for x in solves]

    a = np.full((2, 2), value, np.float32)
    want = on_cpu(function, [a])
    module = parse_module(text_of(function, [a], "cpu"))
    assert_close(evaluate(module, [a]), want, 1e-5)
    assert_close(evaluate(legalised(module), [a]), want, 1e-5)


@pytest.mark.parametrize("dims", [(0, 3, 3), (0, 0), (3, 0), (0, 3), (1, 1)])
def test_empty_matrices(dims):
    def function(a):
        return linalg.lu(a), linalg.qr(a), jnp.linalg.eigvalsh(a @ a.mT), [abs(x) for x in linalg.svd(a)]

    assert_agrees(function, random(np.float32, *dims), platforms=["cpu"])


def test_eig_runs_on_the_host_and_says_so(tmp_path):
    a = random(np.float32, 4, 4)
    (tmp_path / "m.hlo").write_text(text_of(lambda a: jnp.linalg.eigvals(2 * a), [a], "cpu"))
    command = [sys.executable, "-m", "hlocc", "compile", str(tmp_path / "m.hlo")]
    compiled = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"m.hlo:\d+:\d+: warning: .* on the host", compiled.stderr)
    (values,) = hlocc.load(compiled.stdout).run([a], device="sim")
    np.testing.assert_allclose(values, np.linalg.eigvals(2 * a), rtol=1e-5)
