"""Residuals and orthogonality stay within ten times LAPACK's, at the same precision, on hard matrices too."""

import numpy as np
import pytest

import hlocc
from hlocc.ir.dtypes import DType
from hlocc.ir.printer import format_module
from hlocc.reference.evaluator import evaluate
from tests.legalise.support import legalised, module_of, shrink_blocks

lapack = pytest.importorskip("scipy.linalg")  # NumPy's own routines always compute in 64 bits.

FACTOR = 10


def spectra(size, epsilon):
    rising = np.linspace(0, 1, size)
    return {
        "ordinary": 0.1 + rising,
        "ill-conditioned": (100 * epsilon) ** rising,
        "singular to working precision": (epsilon**2) ** rising,
        "rank-deficient": np.where(rising < 0.5, 1 + rising, 0),
        "rank one": rising == 0,
        "clustered": np.where(rising < 0.5, 1, 2) + rising * 30 * epsilon,
        "all equal": np.ones(size),
        "huge": (0.1 + rising) * 1e30,
        "tiny": (0.1 + rising) * 1e-25,
    }


def matrices(dtype, rows, columns, kind="general"):
    generator, size = np.random.default_rng([rows, columns]), min(rows, columns)

    def unitary(rows):
        real, imaginary = generator.normal(size=(2, rows, size))
        return np.linalg.qr(real + 1j * imaginary if dtype.is_complex else real).Q

    made = {}
    for name, values in spectra(size, float(np.finfo(dtype.numpy).eps)).items():
        if kind == "definite" and ("rank" in name or "singular" in name):
            continue
        u = unitary(rows)
        signs = generator.choice([-1, 1], size) if kind == "hermitian" else 1
        a = u * (values * signs) @ adjoint(unitary(columns) if kind == "general" else u)
        made[name] = a if kind == "general" else (a + adjoint(a)) / 2
    if kind != "definite":
        made["ones"] = np.ones((rows, columns))
    return {name: a.astype(dtype.numpy) for name, a in made.items()}


def adjoint(a):
    return a.conj().T


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def orthogonality(q):
    return distance(adjoint(q) @ q, np.eye(q.shape[1]))


def wide(arrays):
    return [x.astype(np.complex128) if x.dtype.kind in "fc" else x for x in arrays]


# Each gives the instructions after `a`, LAPACK's results for one matrix, and the errors of such results.


def qr(rows, columns):
    size = min(rows, columns)
    text = f"""
        f = (T[B,{rows},{columns}], T[B,{size}]) custom-call(a), custom_call_target="Qr"
        r = get-tuple-element(f), index=0  taus = get-tuple-element(f), index=1
        v = slice(r), slice={{[0:B], [0:{rows}], [0:{size}]}}
        q = T[B,{rows},{size}] custom-call(v, taus), custom_call_target="ProductOfElementaryHouseholderReflectors"
        ROOT results = tuple(q, r)"""
    return (
        text,
        lambda a: lapack.qr(a, mode="economic"),
        lambda a, q, r: [distance(q @ np.triu(r[:size]), a), orthogonality(q)],
    )


def lu(rows, columns):
    def errors(a, factors, swaps, *_):
        for j, other in enumerate(swaps):
            a[[j, other]] = a[[other, j]]
        return [distance((np.tril(factors, -1)[:, :size] + np.eye(rows, size)) @ np.triu(factors)[:size], a)]

    size = min(rows, columns)
    shape = f"(T[B,{rows},{columns}], s32[B,{size}], s32[B,{rows}])"
    return f'f = {shape} custom-call(a), custom_call_target="LuDecomposition"', lapack.lu_factor, errors


def cholesky(rows, columns):
    return "f = cholesky(a), lower=false", lambda a: [lapack.cholesky(a)], lambda a, r: [distance(adjoint(r) @ r, a)]


def triangular_solve(rows, columns):
    def theirs(a):
        return (r := lapack.cholesky(a)), lapack.solve_triangular(r, a)

    def errors(a, r, x):
        return [np.linalg.norm(r @ x - a) / np.linalg.norm(r) / np.linalg.norm(x)]

    solve = "triangular-solve(r, a), left_side=true, transpose_a=NO_TRANSPOSE"
    return f"r = cholesky(a), lower=false  x = {solve}  ROOT results = tuple(r, x)", theirs, errors


def eigh(rows, columns):
    def errors(a, vectors, values):
        assert (np.diff(values.real) >= 0).all()
        return [distance(vectors * values @ adjoint(vectors), a), orthogonality(vectors)]

    text = f'f = (T[B,{rows},{rows}], R[B,{rows}]) custom-call(a), custom_call_target="Eigh", backend_config="1,1,9,0"'
    return text, lambda a: lapack.eigh(a, driver="evd")[::-1], errors


def svd(rows, columns):
    def errors(a, *results):
        u, values, vh = results if len(results) == 3 else (results[2], results[1], results[3])
        assert (np.diff(values.real) <= 0).all()
        return [distance(u[:, :size] * values @ vh[:size], a), orthogonality(u), orthogonality(vh)]

    size = min(rows, columns)
    shape = f"(T[B,{rows},{columns}], R[B,{size}], T[B,{rows},{rows}], T[B,{columns},{columns}])"
    text = f'f = {shape} custom-call(a), custom_call_target="lapack_sgesdd_ffi", backend_config={{mode = 65 : ui8}}'
    return text, lapack.svd, errors


KINDS = {
    qr: "general",
    lu: "general",
    svd: "general",
    eigh: "hermitian",
    cholesky: "definite",
    triangular_solve: "definite",
}


def ratios(routine, dtype, rows, columns, run):
    """Of our errors to LAPACK's, for each matrix. LAPACK is sometimes exact, so half an epsilon is the least."""
    columns = columns if KINDS[routine] == "general" else rows
    cases, (text, theirs, errors) = matrices(dtype, rows, columns, KINDS[routine]), routine(rows, columns)
    text = f"a = T[B,{rows},{columns}] parameter(0)  {text}".replace("T[", f"{dtype}[").replace("R[", f"{dtype.real}[")
    results = run(
        module_of(text.replace("[B", f"[{len(cases)}").replace(":B", f":{len(cases)}")), [np.stack([*cases.values()])]
    )
    least = np.finfo(dtype.numpy).eps / 2
    return {
        name: max(np.divide(errors(*wide([a, *ours])), np.maximum(errors(*wide([a, *theirs(a)])), least)))
        for (name, a), *ours in zip(cases.items(), *results)
    }


def evaluated(module, arrays):
    return evaluate(legalised(module), arrays)


def simulated(module, arrays):
    return hlocc.compile(format_module(module)).run(arrays, device="sim", sanitize=True)


def assert_accurate(*arguments):
    found = ratios(*arguments)
    assert found and {name: ratio for name, ratio in found.items() if not ratio <= FACTOR} == {}


pytestmark = pytest.mark.filterwarnings("ignore:Diagonal number")


@pytest.mark.parametrize("routine", KINDS)
@pytest.mark.parametrize("dtype", [DType.F32, DType.F64, DType.C64, DType.C128], ids=str)
def test_one_block(routine, dtype):
    assert_accurate(routine, dtype, *((17, 24) if dtype.bits == 64 else (24, 17)), evaluated)


@pytest.mark.parametrize("routine", KINDS)
@pytest.mark.parametrize(("dtype", "rows", "columns"), [(DType.F32, 27, 21), (DType.C128, 19, 23)], ids=str)
def test_several_blocks(routine, dtype, rows, columns, monkeypatch):
    shrink_blocks(monkeypatch, 8 * 8 * dtype.bytes)
    assert_accurate(routine, dtype, rows, columns, evaluated)


@pytest.mark.parametrize("routine", [qr, lu, triangular_solve, eigh, svd])
def test_compiled(routine, monkeypatch):
    shrink_blocks(monkeypatch, 256)
    assert_accurate(routine, DType.F32, 11, 9, simulated)


def test_compiled_singular_values_stay_sorted_in_a_cluster():
    cases = matrices(DType.F32, 40, 40)
    a = np.stack([cases["singular to working precision"], cases["clustered"]])
    text = f"a = f32[2,40,40] parameter(0)  {svd(40, 40)[0]}".replace("T[B", "f32[2").replace("R[B", "f32[2")
    _, values, _, _ = simulated(module_of(text), [a])
    assert (np.diff(values) <= 0).all()
