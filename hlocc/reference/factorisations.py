"""Dense linear algebra on one matrix, in 64 bits and in LAPACK's forms. NumPy's routines serve where it has them."""

import numpy as np

from hlocc.ir.attrs import Array


def qr(a: Array) -> tuple[Array, Array]:
    """R with the reflectors below it, and their taus."""
    transposed, taus = np.linalg.qr(a, mode="raw")
    return transposed.T, taus


def reflected(packed: Array, taus: Array, c: Array, inverse: bool = False) -> Array:
    """`Q c`, or `Q* c`."""
    c = c.copy()
    for j in range(len(taus)) if inverse else reversed(range(len(taus))):
        v = np.concatenate([[1], packed[j + 1 :, j]])
        c[j:] -= (taus[j].conj() if inverse else taus[j]) * np.outer(v, v.conj() @ c[j:])
    return c


def pivoted_qr(a: Array, leading: Array) -> tuple[Array, Array, Array]:
    """With the order of the columns, from 1, between the two."""
    a, order, taus = a.copy(), np.arange(a.shape[1]), np.zeros(min(a.shape), a.dtype)
    for j in range(len(taus)):
        lengths = np.where(leading[order[j:]], np.inf, np.hypot.reduce(abs(a[j:, j:]), axis=0))
        best = j + int(np.argmax(lengths))
        a[:, [j, best]], order[[j, best]] = a[:, [best, j]], order[[best, j]]
        a[j:, j : j + 1], taus[j : j + 1] = qr(a[j:, j : j + 1])
        a[j:, j + 1 :] = reflected(a[j:, j:], taus[j : j + 1], a[j:, j + 1 :], inverse=True)
    return a, order + 1, taus


def hessenberg(a: Array) -> tuple[Array, Array]:
    a, taus = a.copy(), np.zeros(max(len(a) - 1, 0), a.dtype)
    for j in range(len(taus)):
        column, tau = a[j + 1 :, j : j + 1], taus[j : j + 1]
        column[:], tau[:] = qr(column)
        a[j + 1 :, j + 1 :] = reflected(column, tau, a[j + 1 :, j + 1 :], inverse=True)
        a[:, j + 1 :] = reflected(column, tau, a[:, j + 1 :].conj().T, inverse=True).conj().T
    return a, taus


def tridiagonal(a: Array, lower: bool) -> tuple[Array, ...]:
    if not lower:
        return tuple(map(np.flip, tridiagonal(np.flip(a), lower=True)))
    reduced, taus = hessenberg(np.tril(a, -1) + np.diag(a.diagonal().real) + np.tril(a, -1).conj().T)
    middle = reduced.diagonal().real
    return np.tril(reduced, -1) + np.diag(middle) + np.triu(a, 1), middle, reduced.diagonal(-1).real, taus


def _phases(vectors: Array) -> Array:
    """Of each column's largest element, or the first of nearly equal ones. The compiler makes these 1."""
    if not vectors.size:
        return np.ones(vectors.shape[1])
    slope = 1 - np.arange(len(vectors)) / (64 * len(vectors))
    return np.asarray(np.sign(vectors[np.argmax(abs(vectors).T * slope, axis=1), np.arange(vectors.shape[1])]))


def eigh(a: Array, lower: bool) -> tuple[Array, Array]:
    stored = np.tril(a) if lower else np.triu(a)
    if not np.isfinite(stored).all():
        return np.full(a.shape, np.nan), np.full(len(a), np.nan)
    values, vectors = np.linalg.eigh(stored, "L" if lower else "U")
    return vectors / _phases(vectors), values


def svd(a: Array, full: bool) -> tuple[Array, Array, Array]:
    """S, U and V."""
    is_finite = np.isfinite(a).all()
    u, values, v_adjoint = np.linalg.svd(a if is_finite else np.zeros_like(a), full_matrices=full)
    v, count = v_adjoint.conj().T, len(values)
    phases = _phases((u if a.shape[0] < a.shape[1] else v)[:, :count])
    u[:, :count] /= phases
    v[:, :count] /= phases
    return (values, u, v) if is_finite else (values * np.nan, u * np.nan, v * np.nan)


def cholesky_update(upper: Array, vector: Array) -> Array:
    r = np.linalg.qr(np.vstack([np.triu(upper), vector])).R
    return np.asarray(r * np.copysign(1, r.diagonal())[:, None] + np.tril(upper, -1))


def tridiagonal_solve(
    below: Array, middle: Array, above: Array, b: Array, least_pivot: float = 0
) -> tuple[Array, bool]:
    """The solution, and whether the matrix is singular."""
    size = len(b)
    below, middle, above = np.append(below[1:], 0), middle.copy(), np.append(above[:-1], 0)
    fill, x = np.zeros_like(middle), np.pad(b, ((0, 2), (0, 0)))
    for j in range(size - 1):
        if abs(below[j].real) + abs(below[j].imag) > abs(middle[j].real) + abs(middle[j].imag):
            middle[j], below[j] = below[j], middle[j]
            above[j], middle[j + 1] = middle[j + 1], above[j]
            fill[j], above[j + 1] = above[j + 1], 0
            x[[j, j + 1]] = x[[j + 1, j]]
        factor = below[j] / middle[j] if middle[j] else 0
        middle[j + 1] -= factor * above[j]
        above[j + 1] -= factor * fill[j]
        x[j + 1] -= factor * x[j]
    pivots = np.where(abs(middle) < least_pivot, least_pivot * np.where(middle == 0, 1, np.sign(middle)), middle)
    for j in reversed(range(size)):
        x[j] = (x[j] - above[j] * x[j + 1] - fill[j] * x[j + 2]) / pivots[j]
    return x[:size], not pivots.all()
