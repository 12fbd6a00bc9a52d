"""Factorisations that go to cuSOLVER. NumPy stands in for it, except under `--on-gpu`."""

import numpy as np
import pytest

import hlocc
from hlocc.compiler import Compilation
from hlocc.devices import usable_gpu
from hlocc.ir.dtypes import DType
from hlocc.ir.library_calls import ROUTINES, SOLVER_TYPES, library_routine
from hlocc.ir.printer import format_module
from hlocc.options import Options, has_cusolver
from hlocc.passes.legalise import LEGALISING
from hlocc.passes.manager import run_passes
from hlocc.reference.evaluator import evaluate
from tests.legalise import test_factorisations as accuracy
from tests.legalise.support import module_of, nodes
from tests.support import graph_of

ALWAYS = Options(cusolver=True)
FACTORISATIONS = [accuracy.cholesky, accuracy.lu, accuracy.qr, accuracy.eigh, accuracy.svd]
SIZES = (150, 131) if usable_gpu() else (7, 5)
pytestmark = accuracy.pytestmark

EVERY_ROUTINE = """
    a = T[4,5,5] parameter(0)
    cholesky = cholesky(a), lower=true
    lu = (T[4,5,5], s32[4,5], s32[4,5]) custom-call(a), custom_call_target="LuDecomposition"
    qr = (T[4,5,5], T[4,5]) custom-call(a), custom_call_target="Qr"
    r = get-tuple-element(qr), index=0  taus = get-tuple-element(qr), index=1
    q = T[4,5,5] custom-call(r, taus), custom_call_target="cusolver_orgqr_ffi"
    aq = T[4,5,5] custom-call(r, taus, a), custom_call_target="cusolver_ormqr_ffi",
      backend_config={left = false, transpose = false}
    eigh = (T[4,5,5], R[4,5]) custom-call(a), custom_call_target="Eigh", backend_config="1,1,9,0"
    svd = (T[4,5,5], R[4,5], T[4,5,5], T[4,5,5]) custom-call(a), custom_call_target="lapack_sgesdd_ffi",
      backend_config={mode = 83 : ui8}
    values = (T[4,5,5], R[4,5]) custom-call(a), custom_call_target="lapack_sgesdd_ffi", backend_config={mode = 78 : ui8}
    ROOT results = tuple(cholesky, lu, qr, q, aq, eigh, svd, values)"""


def every_routine(dtype):
    return module_of(EVERY_ROUTINE.replace("T[", f"{dtype}[").replace("R[", f"{dtype.real}["))


def four_matrices(dtype):
    """A definite one, an indefinite one, and two that are not finite."""
    real, imaginary = np.random.default_rng(0).normal(size=(2, 4, 5, 5))
    a = (real + 1j * imaginary if dtype.is_complex else real).astype(dtype.numpy)
    a += 10 * np.eye(5)
    a[1, 3, 3], a[2, 3, 1], a[3, 3, 1] = -5, np.nan, np.inf
    return a


def assert_as_the_reference(results, module, a):
    """But for LU and QR of what is not finite, where LAPACK's own versions differ in how far the NaNs spread."""
    for number, (got, want) in enumerate(zip(results, evaluate(module, [a]), strict=True)):
        compared = 2 if 1 <= number <= 7 else 4
        np.testing.assert_allclose(got[:compared], want[:compared], atol=2e-4, err_msg=f"result {number}")
        assert np.isfinite(want[0]).all()


def run(module, arrays, device="sim"):
    program = hlocc.load(Compilation(module, ALWAYS).emit("program"))
    return program.run(arrays, device, sanitize=device == "sim")


def routines(module, options):
    return {library_routine(node) for node in nodes(run_passes(module, LEGALISING, options))} - {None}


@pytest.mark.parametrize("routine", FACTORISATIONS)
@pytest.mark.parametrize("dtype", SOLVER_TYPES, ids=str)
def test_hard_matrices(routine, dtype):
    def with_library(module, arrays):
        assert routines(module, ALWAYS)
        return run(module, arrays) if usable_gpu() else evaluate(run_passes(module, LEGALISING, ALWAYS), arrays)

    accuracy.assert_accurate(routine, dtype, *(SIZES if dtype.bits == 64 else SIZES[::-1]), with_library)


@pytest.mark.parametrize("dtype", SOLVER_TYPES if usable_gpu() else [DType.F32], ids=str)
def test_indefinite_and_non_finite_matrices(dtype):
    module, a = every_routine(dtype), four_matrices(dtype)
    assert routines(module, ALWAYS) == set(ROUTINES)
    assert_as_the_reference(run(module, [a]), module, a)


def test_the_optimised_module_compiles_again_without_the_library():
    module, a = every_routine(DType.C64), four_matrices(DType.C64)
    printed = graph_of(format_module(run_passes(module, LEGALISING, ALWAYS)))
    assert routines(printed, Options(libraries=False)) == set()
    assert_as_the_reference(evaluate(run_passes(printed, LEGALISING, Options(libraries=False)), [a]), module, a)


def test_a_call_with_the_wrong_shapes_is_refused():
    call = 'b = (f32[1,4,5], s32[1]) custom-call(a), custom_call_target="hlocc$cusolver$potrf"'
    with pytest.raises(hlocc.CompileError, match="not a valid call"):
        routines(module_of(f"a = f32[1,4,5] parameter(0)  {call}"), ALWAYS)


def test_only_large_matrices_go_to_a_library_that_is_installed(tmp_path, monkeypatch):
    pytest.importorskip("nvmath")

    def chosen(batch, size, **options):
        return routines(module_of(f"a = f32[{batch},{size},{size}] parameter(0)  b = cholesky(a)"), Options(**options))

    if not has_cusolver():
        assert not chosen(1, 1024)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libcusolver.so.12").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert chosen(1, 1024) == chosen(2, 4096) == {"potrf"}
    assert not (chosen(1, 128) or chosen(64, 1024) or chosen(1, 1024, libraries=False))
