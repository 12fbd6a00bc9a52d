"""The custom calls for linear algebra: XLA's own, and JAX's calls of cuSOLVER, cuSPARSE and LAPACK."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from hlocc.ir.attrs import Array, CustomCall, TriangularSolve
from hlocc.ir.graph import Instruction
from hlocc.ir.library_calls import CUSOLVER, ROUTINES
from hlocc.reference import factorisations, host_routines, numerical
from hlocc.reference.library_routines import run_routine
from hlocc.reference.numbers import widest

Call = Callable[..., Sequence[Array]]
Results = Sequence[Array | None]  # None is a workspace.


def _option(node: Instruction, key: str) -> str:
    """From an MLIR dictionary: true, false, or the letter whose code is there."""
    found = re.search(rf"\b{key}\s*=\s*(true|false|\d+)", node.extra("backend_config") or "")
    if not found:
        raise ValueError(f"'{key}' is missing")
    return chr(int(found[1])) if found[1].isdigit() else found[1]


def _target(node: Instruction) -> str:
    return node.attrs_as(CustomCall).custom_call_target


def _is_lapack(node: Instruction) -> bool:
    return _target(node).startswith("lapack")


def _is_lower(node: Instruction) -> bool:
    if _target(node) == "Eigh":
        return bool(int((node.extra("backend_config") or "").strip('"').split(",")[0]))
    return _option(node, "uplo" if _is_lapack(node) else "lower") in ("L", "true")


def _for_each(routine: Callable[..., Results], rank: int = 2) -> Call:
    """Runs on each in the batch. The first operand has this rank after it."""

    def call(node: Instruction, *operands: Array) -> list[Array]:
        results = [widest(np.zeros(shape.dims, shape.dtype.numpy)) for shape in node.shape.arrays()]
        batch = operands[0].shape[:-rank]
        for at in np.ndindex(batch):
            for number, x in enumerate(routine(node, *(widest(operand[at]) for operand in operands))):
                if x is None:
                    continue
                if results[number].shape != batch + x.shape:
                    raise ValueError(f"result {number} would have the dimensions {list(batch + x.shape)}")
                np.copyto(results[number][*at, ...], x)
        return results

    return call


def _trsm(node: Instruction, a: Array, b: Array, *alpha: Array) -> list[Array]:
    transpose = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[_option(node, "trans_x")]
    how = TriangularSolve(_option(node, "side") == "L", _is_lower(node), _option(node, "diag") == "U", transpose)
    return [numerical.triangular_solve(a, b * alpha[0] if alpha else b, how)]


def _order(swaps: Array, rows: int) -> Array:
    """Of the rows after LU's swaps, which here count from 0."""
    order = np.arange(rows)
    for j, other in enumerate(swaps):
        order[[j, other]] = order[[other, j]]
    return order


def _lu_decomposition(node: Instruction, a: Array) -> Results:
    factors, swaps = numerical.lu(a)
    return factors, swaps - 1, _order(swaps - 1, len(a))


def _orgqr(node: Instruction, packed: Array, taus: Array) -> Results:
    return [factorisations.reflected(packed, taus, np.eye(*packed.shape, dtype=packed.dtype))]


def _ormqr(node: Instruction, packed: Array, taus: Array, c: Array) -> Results:
    inverse = _option(node, "transpose") == "true"
    if _option(node, "left") == "true":
        return [factorisations.reflected(packed, taus, c, inverse)]
    return [c @ factorisations.reflected(packed, taus, np.eye(len(packed), dtype=c.dtype), inverse)]


def _gehrd(node: Instruction, a: Array) -> Results:
    if (ord(_option(node, "low")), ord(_option(node, "high"))) != (1, len(a)):
        raise ValueError("only the whole matrix can be reduced")
    return factorisations.hessenberg(a)


def _lapack_svd(node: Instruction, a: Array) -> Results:
    values, u, v = factorisations.svd(a, full=_option(node, "mode") == "A")
    return [None, values] if _option(node, "mode") == "N" else [None, values, u, v.conj().T]


def _cusolver_svd(node: Instruction, a: Array) -> Results:
    values, u, v = factorisations.svd(a, full=_option(node, "full_matrices") == "true")
    if _option(node, "compute_uv") == "false":
        return None, values
    if _target(node) != "cusolver_gesvd_ffi":
        return None, values, u, v
    return (None, values, v.conj().T, u) if _option(node, "transposed") == "true" else (None, values, u, v.conj().T)


def _gtsv(node: Instruction, below: Array, middle: Array, above: Array, b: Array) -> Results:
    x, is_singular = factorisations.tridiagonal_solve(below, middle, above, b)
    return [None, None, None, x * np.nan if is_singular else x] if _is_lapack(node) else [x]


def _perturbed_gtsv(node: Instruction, below: Array, middle: Array, above: Array, b: Array) -> Results:
    facts, elements = np.finfo(node.shape.dtype.numpy), np.concatenate([below[1:], middle, above[:-1]])
    largest = max(abs(elements.real).max(), abs(elements.imag).max(), float(facts.smallest_normal))
    return factorisations.tridiagonal_solve(below, middle, above, b, 2 ** np.floor(np.log2(largest)) * facts.eps)[:1]


def _syrk(node: Instruction, a: Array, c: Array, alpha: Array, beta: Array) -> list[Array]:
    a = widest(a).mT if _option(node, "transpose") == "true" else widest(a)
    return [alpha * (a @ a.mT) + beta * widest(c)]


def _csr_times_dense(node: Instruction, values: Array, starts: Array, columns: Array, dense: Array) -> list[Array]:
    rows = [widest(values[start:stop]) @ widest(dense[columns[start:stop]]) for start, stop in pairwise(starts)]
    return [np.array(rows).reshape(len(rows), *dense.shape[1:])]


def _geev(node: Instruction, a: Array) -> Results:
    left, right = (_option(node, "compute_" * _is_lapack(node) + side) in ("V", "true") for side in ("left", "right"))
    target = host_routines.LEFT_EIG if left else host_routines.EIG if right else host_routines.EIGENVALUES
    values, *found = host_routines.HANDLERS[target](a)
    vectors = [found[1] if left else None, found[0] if right else None]
    if np.iscomplexobj(a):
        return [None] * (_target(node) == "cusolver_geev_ffi") + [values, *vectors]
    if _target(node) != "cusolver_geev_ffi":
        return values.real, values.imag, *vectors
    # A conjugate pair's two columns hold the first vector's real part and its imaginary part.
    return None, values, *(None if v is None else np.where(values.imag < 0, -v.imag, v.real) for v in vectors)


def _gees(node: Instruction, a: Array) -> Results:
    if _option(node, "sort") != "N":
        raise ValueError("the eigenvalues cannot be sorted")
    values, form, vectors = host_routines.HANDLERS[host_routines.SCHUR](a)
    return (form, vectors, values) if np.iscomplexobj(a) else (form, vectors, values.real, values.imag)


def _on_host(node: Instruction, a: Array) -> list[Array]:
    return host_routines.HANDLERS[_target(node)](a)


def _in_library(node: Instruction, *operands: Array) -> list[Array]:
    return run_routine(_target(node).removeprefix(CUSOLVER), operands)


# Brackets hold LAPACK's letters for the types.
_SPELLINGS: dict[str, Call] = {
    "cusolver_potrf_ffi lapack_[sdcz]potrf_ffi": lambda node, a: [numerical.cholesky(a, _is_lower(node))],
    "cu_cholesky_update_ffi": _for_each(lambda _, upper, vector: [factorisations.cholesky_update(upper, vector)]),
    "lapack_[sdcz]trsm_ffi": _trsm,
    "cusolver_getrf_ffi lapack_[sdcz]getrf_ffi": lambda _, a: numerical.lu(a),
    "LuDecomposition": _for_each(_lu_decomposition),
    "cu_lu_pivots_to_permutation": _for_each(lambda node, swaps: [_order(swaps, node.shape.dims[-1])], rank=1),
    "Qr cusolver_geqrf_ffi lapack_[sdcz]geqrf_ffi": _for_each(lambda _, a: factorisations.qr(a)),
    "cuhybrid_geqp3 lapack_[sdcz]geqp3_ffi": _for_each(lambda _, a, leading: factorisations.pivoted_qr(a, leading)),
    "ProductOfElementaryHouseholderReflectors": _for_each(_orgqr),
    "cusolver_orgqr_ffi lapack_[sd]orgqr_ffi lapack_[cz]ungqr_ffi": _for_each(_orgqr),
    "cusolver_ormqr_ffi lapack_[sd]ormqr_ffi lapack_[cz]unmqr_ffi": _for_each(_ormqr),
    "lapack_[sdcz]gehrd_ffi": _for_each(_gehrd),
    "cusolver_sytrd_ffi lapack_[sd]sytrd_ffi lapack_[cz]hetrd_ffi": _for_each(
        lambda node, a: factorisations.tridiagonal(a, _is_lower(node))
    ),
    "Eigh cusolver_syevd_ffi lapack_[sd]syevd_ffi lapack_[cz]heevd_ffi": _for_each(
        lambda node, a: factorisations.eigh(a, _is_lower(node))
    ),
    "lapack_[sdcz]gesdd_ffi lapack_[sdcz]gesvd_ffi": _for_each(_lapack_svd),
    "cusolver_gesvd_ffi cusolver_gesvdj_ffi cusolver_gesvdp_ffi": _for_each(_cusolver_svd),
    "cusparse_gtsv2_ffi lapack_[sdcz]gtsv_ffi": _for_each(_gtsv, rank=1),
    "cu_tridiagonal_solve_perturbed tridiagonal_solve_perturbed_ffi": _for_each(_perturbed_gtsv, rank=1),
    "cusolver_syrk_ffi": _syrk,
    "cpu_csr_sparse_dense_ffi": _csr_times_dense,
    "cusolver_geev_ffi cuhybrid_eig_real cuhybrid_eig_comp lapack_[sdcz]geev_ffi": _for_each(_geev),
    "lapack_[sdcz]gees_ffi": _for_each(_gees),
    " ".join(host_routines.HANDLERS): _on_host,
    " ".join(CUSOLVER + routine for routine in ROUTINES): _in_library,
}


def _spelt_out(name: str) -> list[str]:
    start, *rest = re.split(r"[\[\]]", name)
    return [start + letter + rest[1] for letter in rest[0]] if rest else [name]


CALLS = {target: call for names, call in _SPELLINGS.items() for name in names.split() for target in _spelt_out(name)}
