"""Splitting, joining and moving the dimensions of one array."""

from collections.abc import Iterable

from hlocc.ir import build
from hlocc.ir.dimensions import others
from hlocc.ir.graph import Instruction


def split(x: Instruction, axis: int, sizes: Iterable[int]) -> Instruction:
    return build.reshape(x, [*x.shape.dims[:axis], *sizes, *x.shape.dims[axis + 1 :]])


def moved(x: Instruction, axis: int, place: int) -> Instruction:
    order = list(others(x.shape.rank, [axis]))
    order.insert(place, axis)
    return build.transpose(x, order)


def absorbed(x: Instruction, axis: int, into: int, groups: int = 1) -> Instruction:
    """Without `axis`, whose copies of each group now lie side by side in the result's dimension `into`."""
    dims = [x.shape.dims[d] for d in others(x.shape.rank, [axis])]
    grouped = split(x, into + (into >= axis), [groups, dims[into] // groups])
    dims[into] *= x.shape.dims[axis]
    return build.reshape(moved(grouped, axis + (axis > into), into + 1), dims)


def released(x: Instruction, axis: int, size: int, out_of: int, groups: int = 1) -> Instruction:
    """The inverse of `absorbed`, for an axis of that size."""
    dims = list(x.shape.dims)
    dims[out_of] //= size
    grouped = split(x, out_of, [groups, size, dims[out_of] // groups])
    dims.insert(axis, size)
    return build.reshape(moved(grouped, out_of + 1, axis + (axis > out_of)), dims)
