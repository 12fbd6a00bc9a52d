"""Transforms, factorisations and batch norm. They compute in 64 bits, and the caller rounds."""

import numpy as np

from hlocc.ir.attrs import Array, BatchNorm, Fft, TriangularSolve
from hlocc.ir.graph import Instruction
from hlocc.ir.queries import UNSCALED, is_marked
from hlocc.reference.movement import along
from hlocc.reference.numbers import widest
from hlocc.reference.values import other_dims


def fft(node: Instruction, x: Array) -> Array:
    how = node.attrs_as(Fft)
    if not x.size or not node.shape.size:
        return np.zeros(node.shape.dims)
    transform = getattr(np.fft, f"{how.fft_type.lower()}n")
    norm = "forward" if how.fft_type.startswith("I") and is_marked(node, UNSCALED) else "backward"
    return np.asarray(transform(widest(x), s=how.fft_length, axes=range(-len(how.fft_length), 0), norm=norm))


def cholesky(a: Array, lower: bool) -> Array:
    """Reads one triangle and zeroes the other. A matrix that is not positive definite gives NaN throughout."""
    a = widest(a) if lower else widest(a).mT
    factor = np.zeros_like(a)
    for j in range(a.shape[-1]):
        column = a[..., j:, j] - (factor[..., j:, :j] @ factor[..., j, :j, None].conj())[..., 0]
        pivot = np.sqrt(column[..., :1].real)
        factor[..., j:, j] = np.concatenate([pivot, column[..., 1:] / pivot], axis=-1)
    definite = np.all(factor.diagonal(axis1=-2, axis2=-1).real > 0, axis=-1)
    factor = np.where(definite[..., None, None], factor, np.nan)
    return factor if lower else factor.mT


def lu(a: Array) -> tuple[Array, Array]:
    """Both factors in one matrix, and the row that each step swapped in, counted from 1 as in LAPACK."""
    factors = widest(a).copy()
    swaps = np.zeros((*a.shape[:-2], min(a.shape[-2:])), np.int64)
    for at in np.ndindex(a.shape[:-2]):
        matrix = factors[at]
        for j in range(swaps.shape[-1]):
            pivot = j + int(np.argmax(abs(matrix[j:, j].real) + abs(matrix[j:, j].imag)))
            matrix[[j, pivot]], swaps[at][j] = matrix[[pivot, j]], pivot + 1
            matrix[j + 1 :, j] /= matrix[j, j] or 1  # A singular matrix has factors too.
            matrix[j + 1 :, j + 1 :] -= np.outer(matrix[j + 1 :, j], matrix[j, j + 1 :])
    return factors, swaps


def triangular_solve(a: Array, b: Array, how: TriangularSolve) -> Array:
    a, b, lower = widest(a), widest(b), how.lower
    if how.transpose_a == "ADJOINT":
        a = a.conj()
    if (how.transpose_a in ("TRANSPOSE", "ADJOINT")) == how.left_side:  # x A = b is A' x' = b'.
        a, lower = a.mT, not lower
    x: Array = np.array(b if how.left_side else b.mT)
    size = a.shape[-1]
    for i in range(size) if lower else reversed(range(size)):
        known = slice(i) if lower else slice(i + 1, size)
        x[..., i, :] -= (a[..., i, None, known] @ x[..., known, :])[..., 0, :]
        if not how.unit_diagonal:
            x[..., i, :] /= a[..., i, i, None]
    return x if how.left_side else x.mT


def _per_feature(node: Instruction, *vectors: Array) -> list[Array]:
    return [along(node.attrs_as(BatchNorm).feature_index, node.operands[0].shape.rank, widest(v)) for v in vectors]


def _feature_sums(node: Instruction, x: Array) -> Array:
    return np.asarray(x.sum(axis=tuple(other_dims(x.ndim, node.attrs_as(BatchNorm).feature_index))))


def _feature_means(node: Instruction, x: Array) -> Array:
    return np.asarray(_feature_sums(node, x) * x.shape[node.attrs_as(BatchNorm).feature_index] / x.size)


def batch_norm_inference(node: Instruction, x: Array, *vectors: Array) -> Array:
    scale, offset, mean, variance = _per_feature(node, *vectors)
    return np.asarray((widest(x) - mean) / np.sqrt(variance + node.attrs_as(BatchNorm).epsilon) * scale + offset)


def batch_norm_training(node: Instruction, x: Array, scale: Array, offset: Array) -> tuple[Array, ...]:
    x = widest(x)
    mean = _feature_means(node, x)
    variance = _feature_means(node, (x - _per_feature(node, mean)[0]) ** 2)
    return batch_norm_inference(node, x, scale, offset, mean, variance), mean, variance


def batch_norm_grad(
    node: Instruction, x: Array, scale: Array, mean: Array, variance: Array, gradient: Array
) -> tuple[Array, ...]:
    scale, mean, variance = _per_feature(node, scale, mean, variance)
    deviation = np.sqrt(variance + node.attrs_as(BatchNorm).epsilon)
    normal, gradient = (widest(x) - mean) / deviation, widest(gradient)
    shift, slope = _per_feature(node, _feature_means(node, gradient), _feature_means(node, gradient * normal))
    by_operand = scale / deviation * (gradient - shift - normal * slope)
    return by_operand, _feature_sums(node, gradient * normal), _feature_sums(node, gradient)
