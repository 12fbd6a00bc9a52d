"""What an instruction evaluates to, and the flat lists that users pass and get."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from hlocc.diagnostics import InputError
from hlocc.ir.attrs import Array
from hlocc.ir.shapes import Shape
from hlocc.support.void import restored

# An array, a tuple, or None for a token. Arrays are never written to, so one may be a view of another.
# Along a dynamic dimension an array has its actual size, not its bound.
Value: TypeAlias = Array | tuple["Value", ...] | None


def flatten(value: Value) -> list[Array]:
    """The arrays in a value, depth first."""
    if isinstance(value, tuple):
        return [array for element in value for array in flatten(element)]
    return [] if value is None else [value]


def unflatten(shape: Shape, arrays: Iterator[Array]) -> Value:
    """The value of this shape that holds the next few arrays."""
    if shape.is_tuple:
        return tuple(unflatten(element, arrays) for element in shape.elements)
    return np.asarray(next(arrays)) if shape.is_array else None


def zeros(shape: Shape) -> Value:
    return unflatten(shape, (np.zeros(leaf.dims, leaf.dtype.numpy) for leaf in shape.arrays()))


def accepted(shapes: Sequence[Shape], arrays: Sequence[Array], what: str) -> list[Array]:
    """A user's arrays, checked against the shapes that they stand for."""
    if len(arrays) != len(shapes):
        needed = ", ".join(str(shape.without_layout()) for shape in shapes)
        raise InputError(f"expected {len(shapes)} {what} arrays ({needed}), but got {len(arrays)}")
    return [_accepted(shape, np.asarray(x), f"{what} array {n}") for n, (shape, x) in enumerate(zip(shapes, arrays))]


def _accepted(shape: Shape, array: Array, what: str) -> Array:
    dtype = shape.dtype.numpy
    array = restored(array, dtype)
    fits = array.ndim == shape.rank and all(bound in (size, -1) for size, bound in zip(array.shape, shape.dims))
    if not fits or array.dtype.name != dtype.name:
        found = f"{array.dtype.name}[{','.join(map(str, array.shape))}]"
        raise InputError(f"{what} must be {shape.without_layout()}, but it is {found}")
    return array.astype(dtype, copy=False)


def handed_out(shapes: Iterable[Shape], value: Value) -> list[Array]:
    """Copies of a value's arrays for the user, each filled with zeros up to its shape's bounds."""
    leaves = [leaf for shape in shapes for leaf in shape.arrays()]
    return [resized(x, list(map(max, x.shape, leaf.dims))) for x, leaf in zip(flatten(value), leaves)]


def resized(x: Array, dims: Sequence[int]) -> Array:
    """A copy that is cut, or padded with zeros, to these sizes."""
    result = np.zeros(dims, x.dtype)
    common = tuple(slice(min(sizes)) for sizes in zip(dims, x.shape))
    result[common] = x[common]
    return result


def cropped(arrays: Sequence[Array]) -> Sequence[Array]:
    """The part that the arrays have in common, where a dynamic size meets its bound. Scalars stay as they are."""
    shapes = {array.shape for array in arrays if array.ndim}
    if len(shapes) < 2:
        return arrays
    common = tuple(slice(min(sizes)) for sizes in zip(*shapes))
    return [array[common] if array.ndim else array for array in arrays]


def other_dims(rank: int, *taken: int) -> list[int]:
    return [d for d in range(rank) if d not in taken]
