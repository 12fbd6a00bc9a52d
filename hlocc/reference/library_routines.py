"""What cuSOLVER's routines give, by NumPy. `ir/library_calls.py` has their conventions."""

from collections.abc import Callable, Sequence

import numpy as np

from hlocc.ir.attrs import Array
from hlocc.reference import factorisations, numerical
from hlocc.reference.numbers import widest

# For one matrix, in rows and columns: the results, and last `info`.
Routine = Callable[..., Sequence[Array | int]]


def _potrf(a: Array) -> Sequence[Array | int]:
    factor = numerical.cholesky(a, lower=True)
    return (a, 1) if np.isnan(factor[0, 0]) else (factor + np.triu(a, 1), 0)


def _getrf(a: Array) -> Sequence[Array | int]:
    factors, swaps = numerical.lu(a)
    zero_pivots = np.flatnonzero(factors.diagonal() == 0)
    return factors, swaps, int(zero_pivots[0]) + 1 if zero_pivots.size else 0


def _gesvdp(a: Array) -> Sequence[Array | int]:
    return np.zeros_like(a), *factorisations.svd(a, full=False), 0


def _gesvd(a: Array) -> Sequence[Array | int]:
    values, u, v = factorisations.svd(a, full=False)
    return np.zeros_like(a), values, u, v.conj().T, 0


_ROUTINES: dict[str, Routine] = {
    "potrf": _potrf,
    "getrf": _getrf,
    "geqrf": lambda a: (*factorisations.qr(a), 0),
    "orgqr": lambda a, taus: (factorisations.reflected(a, taus, np.eye(*a.shape, dtype=a.dtype)), 0),
    "ormqr": lambda c, a, taus: (factorisations.reflected(a, taus, c), 0),
    "ormqr_adjoint": lambda c, a, taus: (factorisations.reflected(a, taus, c, inverse=True), 0),
    "syevd": lambda a: (*factorisations.eigh(a, lower=True), 0),
    "gesvd_values": lambda a: (*_gesvdp(a)[:2], 0),
    "gesvd": _gesvd,
    "gesvdp": _gesvdp,
}


def run_routine(routine: str, operands: Sequence[Array]) -> list[Array]:
    """In 64 bits. The caller rounds."""
    with np.errstate(all="ignore"):
        each = [_ROUTINES[routine](*(widest(x).T for x in matrices)) for matrices in zip(*operands)]
    return [np.array([np.transpose(x) for x in results]) for results in zip(*each)]
