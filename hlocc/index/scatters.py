"""Where each element of a scatter's updates goes."""

import math
from typing import NamedTuple

from hlocc.index.expr import ZERO, Index, Lookup
from hlocc.index.moves import index_component
from hlocc.ir.attrs import Scatter
from hlocc.ir.graph import Instruction


class ScatterOperands(NamedTuple):
    targets: tuple[Instruction, ...]
    indices: Instruction
    updates: tuple[Instruction, ...]

    @staticmethod
    def of(node: Instruction) -> "ScatterOperands":
        count = len(node.operands) // 2
        return ScatterOperands(node.operands[:count], node.operands[count], node.operands[count + 1 :])


def window_dims(node: Instruction) -> dict[int, int]:
    """For each dimension of the targets that the window has, the updates' dimension."""
    numbers = node.attrs_as(Scatter)
    dropped = numbers.inserted_window_dims + numbers.input_batching_dims
    return dict(zip((d for d in range(node.operands[0].shape.rank) if d not in dropped), numbers.update_window_dims))


def window_sizes(node: Instruction) -> list[int]:
    window, dims = window_dims(node), node.operands[-1].shape.dims
    return [dims[window[d]] if d in window else 1 for d in range(node.operands[0].shape.rank)]


def row_length(node: Instruction) -> int:
    """How many neighbouring elements of the updates share their indices."""
    dims, window = node.operands[-1].shape.dims, node.attrs_as(Scatter).update_window_dims
    return math.prod(dims[max((d + 1 for d in range(len(dims)) if d not in window), default=0) :])


def leading_batch(node: Instruction) -> int:
    """The size of the batching dimensions that come first in both the targets and the updates, as under `vmap`."""
    numbers, count = node.attrs_as(Scatter), 0
    pairs = list(zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims))
    while (count, count) in pairs and count < numbers.index_vector_dim and count not in numbers.update_window_dims:
        count += 1
    return math.prod(node.operands[0].shape.dims[:count])


def scattered_index(node: Instruction, at: Index) -> Index:
    """Its guards fail if any of the window is out of bounds."""
    numbers, indices = node.attrs_as(Scatter), ScatterOperands.of(node).indices
    dims, window, sizes = node.operands[0].shape.dims, window_dims(node), window_sizes(node)
    batch = tuple(i for d, i in enumerate(at) if d not in numbers.update_window_dims)
    index = [at[window[d]] if d in window else ZERO for d in range(len(dims))]
    for component, d in enumerate(numbers.scatter_dims_to_operand_dims):
        starts = dims[d] - sizes[d] + 1
        where = index_component(indices, batch, numbers.index_vector_dim, component)
        index[d] += Lookup.of(indices, where, -1, starts).expr.within(starts)
    for d, paired in zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims):
        index[d] = batch[paired - (paired > numbers.index_vector_dim)]
    return tuple(index)
