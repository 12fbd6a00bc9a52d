"""The spellings of each routine: HLO's opcodes, XLA's expander calls, and JAX's calls of cuSOLVER and LAPACK."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.library_calls import CUSOLVER, ROUTINES, result_shapes
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.options import Options
from hlocc.passes.legalise.backend_config import MalformedCall, mlir_flag, mlir_letter, mlir_number
from hlocc.passes.legalise.linear_algebra import cholesky, householder, lu, sparse, spectra, triangular
from hlocc.passes.legalise.linear_algebra.cusolver import other_order
from hlocc.passes.legalise.linear_algebra.matrices import (
    COLUMN,
    ROW,
    adjoint,
    filled,
    nan_if,
    parts,
    per_column,
    product,
    real,
    transposed,
)
from hlocc.passes.legalise.linear_algebra.solver import Solver
from hlocc.passes.legalise.types import working_type
from hlocc.reference import host_routines

Reader = Callable[[Instruction], list[Instruction]]
# From the call and its operands, with one batch dimension, to its leading results. None is a workspace.
Routine = Callable[..., Sequence[Term | None]]

READERS: dict[str, Reader] = {}
_SOLVING: dict[str, Callable[[Solver, Instruction], list[Instruction]]] = {}  # Those that may call a library.


def readers(options: Options) -> dict[str, Reader]:
    return READERS | {target: partial(read, Solver(options)) for target, read in _SOLVING.items()}


def expand_cholesky(solver: Solver, node: Instruction) -> Instruction:
    (a,) = _batched(node.operands, node.shape.rank - 2)
    return solver.cholesky(a, node.attrs_as(attrs.Cholesky).lower).reshape(node.shape.dims).node


def expand_triangular_solve(node: Instruction) -> Instruction:
    a, b = _batched(node.operands, node.shape.rank - 2)
    return triangular.solve(a, b, node.attrs_as(attrs.TriangularSolve)).reshape(node.shape.dims).node


def _batched(operands: Sequence[Instruction], batch_rank: int) -> list[Term]:
    """With one batch dimension, and all but the integers in one type of at least 32 bits."""
    dtype = working_type(*(x.shape.dtype for x in operands if not x.shape.dtype.is_integer))
    terms = [Term(x) if x.shape.dtype.is_integer else Term(x).to(dtype) for x in operands]
    return [x.reshape((math.prod(x.dims[:batch_rank]), *x.dims[batch_rank:])) for x in terms]


def _lapack(name: str, complex_name: str = "") -> list[str]:
    return [f"lapack_{kind}{complex_name or name if kind in 'cz' else name}_ffi" for kind in "sdcz"]


def _target(node: Instruction) -> str:
    return node.attrs_as(attrs.CustomCall).custom_call_target


def _reads(signature: str, *targets: str) -> Callable[[Routine], Routine]:
    """The signature has a letter for each dimension of each operand after the batch. Capitals mean s32."""

    def register(routine: Routine) -> Routine:
        READERS.update(dict.fromkeys(targets, lambda node: _read(node, signature.split(), routine)))
        return routine

    return register


def _solves(signature: str, *targets: str) -> Callable[[Routine], Routine]:
    """As `_reads`, for a routine that takes the solver first."""

    def register(routine: Routine) -> Routine:
        for target in targets:
            _SOLVING[target] = lambda solver, node: _read(node, signature.split(), partial(routine, solver))
        return routine

    return register


def _read(node: Instruction, signature: list[str], routine: Routine) -> list[Instruction]:
    batch, declared = _checked_batch(node, signature), node.shape.arrays()
    if not any(shape.size for shape in declared if shape.rank > len(batch)):
        return []
    computed = routine(node, *_batched(node.operands, len(batch)))
    if len(computed) > len(declared):
        raise MalformedCall(f"it must have {len(computed)} results or more, but has {len(declared)}")
    results = []
    for number, (x, shape) in enumerate(zip(computed, declared)):
        x = filled(0, shape.dims, shape.dtype) if x is None else x.reshape((*batch, *x.dims[1:]))
        if x.dims != shape.dims or x.dtype.family is not shape.dtype.family:
            raise MalformedCall(f"its result {number} must be {x.node.shape}, but is {shape.without_layout()}")
        results.append(x.to(shape.dtype).node)
    return results


def _checked_batch(node: Instruction, signature: list[str]) -> attrs.Ints:
    shapes = [x.shape for x in node.operands]
    needed = ", ".join(f"{'s32' if word.isupper() else 'T'}[...,{','.join(word.lower())}]" for word in signature)
    found = ", ".join(str(shape.without_layout()) for shape in shapes)
    refusal = MalformedCall(f"its operands must be ({needed}), with T a float or complex type, but are ({found})")
    if len(shapes) != len(signature):
        raise refusal
    if any(shape.dynamic for shape in shapes):
        raise ValueError("dynamic sizes")
    batch, sizes = shapes[0].dims[: -len(signature[0])], dict[str, int]()
    for shape, word in zip(shapes, signature):
        is_inexact = shape.dtype is shapes[0].dtype and (shape.dtype.is_float or shape.dtype.is_complex)
        dims = (
            *batch,
            *(sizes.setdefault(letter, size) for letter, size in zip(word.lower(), shape.dims[len(batch) :])),
        )
        if not (shape.dtype is DType.S32 if word.isupper() else is_inexact):
            raise refusal
        if shape.dims != dims or shape.rank != len(batch) + len(word):
            raise refusal
    return batch


def _is_lower(node: Instruction) -> bool:
    if _target(node).startswith("lapack"):
        return mlir_letter(node, "uplo", "LU") == "L"
    if _target(node) != "Eigh":
        return mlir_flag(node, "lower")
    found = re.match(r'"([01]),', node.extra("backend_config") or "")
    if not found:
        raise MalformedCall('its backend_config must be "lower,sort,sweeps,tolerance", with 0 or 1 for lower')
    return found[1] == "1"


# These have opcodes, which take dynamic batch dimensions too.


def _potrf(node: Instruction) -> list[Instruction]:
    return [build.make(Op.CHOLESKY, node.operands[:1], attrs.Cholesky(_is_lower(node)))]


def _trsm(node: Instruction) -> list[Instruction]:
    a, b, *alpha = node.operands  # Older versions of JAX pass a factor.
    transpose = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[mlir_letter(node, "trans_x", "NTC")]
    left_side, unit_diagonal = mlir_letter(node, "side", "LR") == "L", mlir_letter(node, "diag", "UN") == "U"
    how = attrs.TriangularSolve(left_side, _is_lower(node), unit_diagonal, transpose)
    return [build.make(Op.TRIANGULAR_SOLVE, [a, build.elementwise(Op.MULTIPLY, b, *alpha) if alpha else b], how)]


READERS |= dict.fromkeys(["cusolver_potrf_ffi", *_lapack("potrf")], _potrf) | dict.fromkeys(_lapack("trsm"), _trsm)


@_reads("nn n", "cu_cholesky_update_ffi")
def _cholesky_update(node: Instruction, upper: Term, vector: Term) -> list[Term]:
    return [cholesky.updated(upper, vector)]


@_solves("mn", "cusolver_getrf_ffi", *_lapack("getrf"))
def _getrf(solver: Solver, node: Instruction, a: Term) -> list[Term]:
    factors, swaps, _ = solver.lu(a)
    return [factors, swaps + 1]


@_solves("mn", "LuDecomposition")
def _lu_decomposition(solver: Solver, node: Instruction, a: Term) -> Sequence[Term]:
    return solver.lu(a)


@_reads("K", "cu_lu_pivots_to_permutation")
def _pivots_to_permutation(node: Instruction, swaps: Term) -> list[Term]:
    return [lu.permutation(swaps, node.shape.dims[-1])]


@_solves("mn", "Qr", "cusolver_geqrf_ffi", *_lapack("geqrf"))
def _geqrf(solver: Solver, node: Instruction, a: Term) -> Sequence[Term]:
    return solver.qr(a)


@_reads("mn N", "cuhybrid_geqp3", *_lapack("geqp3"))
def _geqp3(node: Instruction, a: Term, leading: Term) -> list[Term]:
    packed, order, taus = householder.pivoted_qr(a, leading)
    return [packed, order + 1, taus]


@_solves("mn k", "ProductOfElementaryHouseholderReflectors", "cusolver_orgqr_ffi", *_lapack("orgqr", "ungqr"))
def _orgqr(solver: Solver, node: Instruction, packed: Term, taus: Term) -> list[Term]:
    if not taus.dims[1] <= packed.dims[COLUMN] <= packed.dims[ROW]:
        raise MalformedCall("it must have no more taus than columns, and no more columns than rows")
    return [solver.orthogonal_factor(packed, taus)]


@_solves("mn k pq", "cusolver_ormqr_ffi", *_lapack("ormqr", "unmqr"))
def _ormqr(solver: Solver, node: Instruction, packed: Term, taus: Term, c: Term) -> list[Term]:
    left, inverse = mlir_flag(node, "left"), mlir_flag(node, "transpose")
    if c.dims[ROW if left else COLUMN] != packed.dims[ROW] or taus.dims[1] > min(packed.dims[ROW:]):
        raise MalformedCall("its reflectors must have one tau each, and the length of what they reflect")
    if left:
        return [solver.reflected(packed, taus, c, inverse)]
    return [adjoint(solver.reflected(packed, taus, adjoint(c), not inverse))]


@_reads("nn", *_lapack("gehrd"))
def _gehrd(node: Instruction, a: Term) -> Sequence[Term]:
    if (mlir_number(node, "low"), mlir_number(node, "high")) != (1, a.dims[ROW]):
        raise ValueError("only part of the matrix")
    return householder.hessenberg(a)


@_reads("nn", "cusolver_sytrd_ffi", *_lapack("sytrd", "hetrd"))
def _sytrd(node: Instruction, a: Term) -> Sequence[Term]:
    return householder.tridiagonal(a, _is_lower(node))


@_solves("nn", "Eigh", "cusolver_syevd_ffi", *_lapack("syevd", "heevd"))
def _syevd(solver: Solver, node: Instruction, a: Term) -> Sequence[Term]:
    return spectra.eigh(solver, a, _is_lower(node))


@_solves("mn", "cusolver_gesvd_ffi", "cusolver_gesvdj_ffi", "cusolver_gesvdp_ffi", *_lapack("gesdd"), *_lapack("gesvd"))
def _gesvd(solver: Solver, node: Instruction, a: Term) -> list[Term | None]:
    if _target(node).startswith("lapack"):
        mode = mlir_letter(node, "mode", "ASN")
        has_vectors, full = mode != "N", mode == "A"
    else:
        has_vectors, full = mlir_flag(node, "compute_uv"), mlir_flag(node, "full_matrices")
    if not has_vectors:
        return [None, spectra.singular_values(solver, a)]
    values, u, v = spectra.svd(solver, a, full)
    if _target(node) in ("cusolver_gesvdj_ffi", "cusolver_gesvdp_ffi"):
        return [None, values, u, v]
    if _target(node) == "cusolver_gesvd_ffi" and mlir_flag(node, "transposed"):
        return [None, values, adjoint(v), u]
    return [None, values, u, adjoint(v)]


@_reads("n n n nk", "cusparse_gtsv2_ffi", *_lapack("gtsv"))
@_reads("n n n nk", "cu_tridiagonal_solve_perturbed", "tridiagonal_solve_perturbed_ffi")
def _gtsv(node: Instruction, below: Term, middle: Term, above: Term, b: Term) -> list[Term | None]:
    x, is_singular = sparse.tridiagonal_solve(below, middle, above, b, perturb="perturbed" in _target(node))
    return [None, None, None, nan_if(is_singular, x)] if _target(node).startswith("lapack") else [x]


def _syrk(node: Instruction) -> list[Instruction]:
    """`alpha a a' + beta c`, in both triangles."""
    a, c, alpha, beta = node.operands
    a_s, c_s = _batched([a, c], a.shape.rank - 2)
    a_s = transposed(a_s) if mlir_flag(node, "transpose") else a_s
    first, second = (Term(x).reshape(()) for x in (alpha, beta))
    return [(product(a_s, transposed(a_s)) * first + c_s * second).reshape(c.shape.dims).node]


def _csr_times_dense(node: Instruction) -> list[Instruction]:
    values, row_starts, columns, dense = map(Term, node.operands)
    matrix = dense.reshape((dense.dims[0], math.prod(dense.dims[1:])))
    return [sparse.csr_product(values, columns, row_starts, matrix).reshape(node.shape.dims).node]


READERS |= {"cusolver_syrk_ffi": _syrk, "cpu_csr_sparse_dense_ffi": _csr_times_dense}


# What `--emit hlo` prints may be compiled again, with other flags or on a machine that has no cuSOLVER.


def _library_call(routine: str, solver: Solver, node: Instruction) -> list[Instruction]:
    declared = [shape.without_layout() for shape in node.shape.arrays()]
    expected = result_shapes(routine, [x.shape.without_layout() for x in node.operands])
    if expected != declared or not node.shape.is_tuple or len(node.shape.elements) != len(declared):
        raise MalformedCall("its operands and results are not those of the routine")
    if any(shape.dynamic for shape in declared):
        raise MalformedCall("its sizes must be static")
    a, *others = (other_order(Term(x)) for x in node.operands)
    results: Sequence[Term]
    match routine:
        case "potrf":
            results = [solver.cholesky(a, lower=True)]
        case "getrf":
            factors, swaps, _ = solver.lu(a)
            results = factors, (swaps + 1).to(DType.S64)
        case "geqrf":
            results = solver.qr(a)
        case "orgqr":
            results = [solver.orthogonal_factor(a, others[0])]
        case "ormqr" | "ormqr_adjoint":
            results = [solver.reflected(others[0], others[1], a, inverse=routine != "ormqr")]
        case "syevd":
            results = spectra.eigh(solver, a, lower=True)
        case "gesvd_values":
            results = a, spectra.singular_values(solver, a)
        case _:
            values, u, v = spectra.svd(solver, a, full=False)
            results = a, values, u, adjoint(v) if routine == "gesvd" else v
    return [other_order(x).node for x in results]


_SOLVING |= {CUSOLVER + routine: partial(_library_call, routine) for routine in ROUTINES}


# These run on the host.


def _on_host(target: str, a: Term, dtype: DType, matrices: int) -> list[Term]:
    """The eigenvalues, then some matrices of this type."""
    shapes = [Shape(_complex_type(a), a.dims[:COLUMN]), *[Shape(dtype, a.dims)] * matrices]
    call = build.make(Op.CUSTOM_CALL, [a.node], attrs.CustomCall(target), like=Shape.tuple_of(shapes))
    return [Term(x) for x in build.elements(call)]


def _complex_type(a: Term) -> DType:
    return DType.C64 if real(a).dtype is DType.F32 else DType.C128


def _eig(a: Term, left: bool, right: bool) -> tuple[Term, Term | None, Term | None]:
    target = host_routines.LEFT_EIG if left else host_routines.EIG if right else host_routines.EIGENVALUES
    values, *vectors = _on_host(target, a, _complex_type(a), 2 if left else int(right))
    return values, vectors[1] if left else None, vectors[0] if right else None


def _as_given(values: Term, a: Term) -> list[Term]:
    """LAPACK's routines for real matrices give the two parts of the eigenvalues apart."""
    return [values] if a.dtype.is_complex else parts(values)


@_reads("nn", "cuhybrid_eig_real", "cuhybrid_eig_comp", *_lapack("geev"))
def _geev(node: Instruction, a: Term) -> list[Term | None]:
    if _target(node).startswith("lapack"):
        left, right = (mlir_letter(node, key, "VN") == "V" for key in ("compute_left", "compute_right"))
    else:
        left, right = mlir_flag(node, "left"), mlir_flag(node, "right")
    values, *vectors = _eig(a, left, right)
    return [*_as_given(values, a), *vectors]


@_reads("nn", "cusolver_geev_ffi")
def _cusolver_geev(node: Instruction, a: Term) -> list[Term | None]:
    def packed(vectors: Term | None) -> Term | None:
        """Of a real matrix's conjugate pair, the first vector's real part and then its imaginary part."""
        if vectors is None or a.dtype.is_complex:
            return vectors
        return (-vectors.apply(Op.IMAG)).where(per_column(values.apply(Op.IMAG) < 0, a), real(vectors))

    values, left, right = _eig(a, mlir_flag(node, "left"), mlir_flag(node, "right"))
    return [None, values, packed(left), packed(right)]


@_reads("nn", *_lapack("gees"))
def _gees(node: Instruction, a: Term) -> list[Term]:
    if mlir_letter(node, "sort", "NS") == "S":
        raise ValueError("sorted eigenvalues")
    values, form, vectors = _on_host(host_routines.SCHUR, a, a.dtype, 2)
    return [form, vectors, *_as_given(values, a)]
