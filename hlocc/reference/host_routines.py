"""Eigenvalues of general matrices. They have no kernels: a compiled program calls these on the host.

Each takes `[batch, n, n]` and gives the eigenvalues first. A matrix that is not finite, or on which the iteration does
not converge, gives NaN throughout.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from hlocc.ir.attrs import Array
from hlocc.reference.numbers import widest

EIGENVALUES, EIG, LEFT_EIG, SCHUR = "hlocc$eigenvalues", "hlocc$eig", "hlocc$left_eig", "hlocc$schur"
MAX_STEPS_PER_EIGENVALUE = 300
EPSILON = np.finfo(np.float64).eps


def _left_eig(a: Array) -> Sequence[Array]:
    """The right vectors, then the left. Those are the adjoint's, since the right ones may have no inverse."""
    a = widest(a)
    values, right = np.linalg.eig(a)
    if np.linalg.cond(right) < 1e3:  # Then each left vector is also orthogonal to the others' right ones.
        left = np.linalg.inv(right).conj().T
        return values, right, left / np.linalg.norm(left, axis=0)
    theirs, left = np.linalg.eig(a.conj().T)
    unmatched, order = list(range(len(a))), []
    for value in values:
        order.append(unmatched.pop(np.argmin(abs(theirs[unmatched].conj() - value))))
    left = left[:, order].astype(complex)
    residuals = abs(left.conj().T @ a - values[:, None] * left.conj().T).max(axis=1)
    for j in np.flatnonzero(residuals > len(a) * 10 * EPSILON * abs(a).max()):  # Defective, so the two values differ.
        left[:, j] = np.linalg.svd(a - values[j] * np.eye(len(a))).U[:, -1]
    return values, right, left


def _schur(a: Array) -> Sequence[Array]:
    """The T and Z of `a = Z T Z*`. A real T has a 2x2 block for each conjugate pair.

    NumPy has no such routine. SciPy comes with JAX and gives JAX's own signs and order, but hlocc does not require it.
    """
    if not find_spec("scipy"):
        return _schur_by_francis(widest(a))
    t, z = import_module("scipy.linalg").schur(a)
    imaginary = np.sqrt(abs(t.diagonal(1))) * np.sqrt(abs(t.diagonal(-1)))
    return t.diagonal() + 1j * (np.append(imaginary, 0) - np.append(0, imaginary)), t, z


def _schur_by_francis(a: Array) -> Sequence[Array]:
    scale = 2.0 ** (np.frexp(abs(a).max())[1] - 1)
    size, t, z = len(a), a / scale, np.eye(len(a), dtype=a.dtype)
    values = np.zeros(size, complex)

    def turn(start: int, x: Array) -> None:
        """By the unitary matrix whose first column has the direction of x."""
        q, span = np.linalg.qr(x[:, None], mode="complete").Q, slice(start, start + len(x))
        t[span] = q.conj().T @ t[span]
        t[:, span], z[:, span] = t[:, span] @ q, z[:, span] @ q

    def clear_below(column: int, stop: int) -> None:
        turn(column + 1, t[column + 1 : stop, column])
        t[column + 2 : stop, column] = 0

    for column in range(size - 2):
        clear_below(column, size)
    stop, steps, negligible = size, 0, EPSILON * abs(t).max()
    while stop:
        start = next((i for i in range(stop - 1, 0, -1) if abs(t[i, i - 1]) <= negligible), 0)
        t[start:, :start] = 0
        if stop - start <= 2:
            values[start:stop] = _standardised(t[start:stop, start:stop], lambda x: turn(start, x))  # noqa: B023
            stop, steps = start, 0
            continue
        if (steps := steps + 1) > MAX_STEPS_PER_EIGENVALUE:
            raise np.linalg.LinAlgError
        shifts = np.linalg.eigvals(t[stop - 2 : stop, stop - 2 : stop])
        if steps % 10 == 0:  # Breaks a cycle, such as a permutation's.
            shifts = shifts + abs(t[stop - 1, stop - 2]) * 0.75
        first, second = (t[start : start + 3, start : start + 3] - shift * np.eye(3) for shift in shifts)
        direction = first @ second[:, 0]
        turn(start, direction if np.iscomplexobj(t) else direction.real)
        for column in range(start, stop - 2):
            clear_below(column, min(column + 4, stop))
    return values * scale, t * scale, z


def _standardised(block: Array, turn: Callable[[Array], None]) -> Array:
    """Makes a block triangular, or if it has no real eigenvalue, its diagonal equal. Gives the eigenvalues."""
    if len(block) == 1:
        return block.diagonal()
    if not np.iscomplexobj(block):
        angle = np.arctan2(block[1, 1] - block[0, 0], block[0, 1] + block[1, 0]) / 2
        turn(np.array([np.cos(angle), np.sin(angle)]))
        block[0, 0] = block[1, 1] = block.trace() / 2
        if block[0, 1] * block[1, 0] < 0:
            return np.asarray(block[0, 0] + np.array([1j, -1j]) * np.sqrt(-block[0, 1] * block[1, 0]))
    half_gap = (block[0, 0] - block[1, 1]) / 2
    root = np.sqrt(half_gap**2 + block[0, 1] * block[1, 0])
    turn(np.array([max(half_gap + root, half_gap - root, key=abs), block[1, 0]]))
    block[1, 0] = 0
    return block.diagonal()


def _for_each(
    routine: Callable[[Array], Sequence[Array]], matrices: int, keeps_type: bool = False
) -> Callable[[Array], list[Array]]:
    def handler(batch: Array) -> list[Array]:
        complex_type = np.result_type(batch.dtype, np.complex64)
        results = [np.full(batch.shape[:-1], complex(np.nan, np.nan), complex_type)]
        results += [np.full(batch.shape, np.nan, batch.dtype if keeps_type else complex_type) for _ in range(matrices)]
        for at in np.ndindex(batch.shape[:-2]):
            if batch.size and np.isfinite(batch[at]).all():
                with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
                    for result, x in zip(results, routine(batch[at])):
                        result[at] = x
        return results

    return handler


HANDLERS = {
    EIGENVALUES: _for_each(lambda a: [np.linalg.eigvals(a)], 0),
    EIG: _for_each(np.linalg.eig, 1),
    LEFT_EIG: _for_each(_left_eig, 2),
    SCHUR: _for_each(_schur, 2, keeps_type=True),
}
