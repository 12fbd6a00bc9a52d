"""Shape rules of the operations that move elements."""

from collections.abc import Sequence

from hlocc.ir import attrs
from hlocc.ir.attrs import Ints
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.inference.checks import (
    Rules,
    arrays,
    braces,
    common_type,
    declared_array,
    fail,
    need,
    need_combiner,
    need_dimensions,
    need_one_for_each_dimension,
    need_same_dims,
    one_dimension,
    one_or_tuple,
)
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape

rules = Rules()


@rules.of(Op.BROADCAST)
def broadcast(node: Instruction) -> Shape:
    (operand,), dims = arrays(node), declared_array(node).dims
    dimensions = node.attrs_as(attrs.Dims).dimensions
    need_one_for_each_dimension(node, "entry in dimensions", len(dimensions), operand)
    need_dimensions(node, "dimensions", dimensions, len(dims))
    if tuple(dims[d] for d in dimensions) != operand.shape.dims:
        fail(node, f"its dimensions {braces(dimensions)} to have the operand's sizes", node, operand)
    return operand.shape.with_dims(dims)


@rules.of(Op.RESHAPE)
def reshape(node: Instruction) -> Shape:
    operand = arrays(node)[0]
    need(declared_array(node).size == operand.shape.size, node, "to keep the number of elements", node, operand)
    return operand.shape.with_dims(node.shape.dims)


@rules.of(Op.REVERSE)
def reverse(node: Instruction) -> Shape:
    (operand,) = arrays(node)
    need_dimensions(node, "dimensions", node.attrs_as(attrs.Dims).dimensions, operand.shape.rank)
    return operand.shape.with_dims(operand.shape.dims)


@rules.of(Op.TRANSPOSE)
def transpose(node: Instruction) -> Shape:
    (operand,), order = arrays(node), node.attrs_as(attrs.Dims).dimensions
    need_one_for_each_dimension(node, "entry in dimensions", len(order), operand)
    need_dimensions(node, "dimensions", order, operand.shape.rank)
    return operand.shape.with_dims(operand.shape.dims[d] for d in order)


@rules.of(Op.SLICE)
def slice_(node: Instruction) -> Shape:
    (operand,), ranges = arrays(node), node.attrs_as(attrs.Slice).slice
    need_one_for_each_dimension(node, "range", len(ranges), operand)
    for part, size in zip(ranges, operand.shape.dims):
        if not (0 <= part.start <= part.stop <= size and part.step > 0):
            fail(node, "rising ranges inside the operand", f"it has [{part.start}:{part.stop}:{part.step}]", operand)
    return operand.shape.with_dims(-((part.start - part.stop) // part.step) for part in ranges)


@rules.of(Op.CONCATENATE)
def concatenate(node: Instruction) -> Shape:
    first, *rest = arrays(node, at_least=1)
    axis = one_dimension(node, node.attrs_as(attrs.Dims).dimensions, first.shape.rank)
    before, after = first.shape.dims[:axis], first.shape.dims[axis + 1 :]
    for operand in rest:
        dims = operand.shape.dims
        if len(dims) != first.shape.rank or (dims[:axis], dims[axis + 1 :]) != (before, after):
            fail(node, f"shapes that differ only in dimension {axis}", first, operand)
    length = sum(operand.shape.dims[axis] for operand in node.operands)
    return Shape(common_type(node, node.operands), (*before, length, *after))


@rules.of(Op.PAD)
def pad(node: Instruction) -> Shape:
    (operand, fill), padding = arrays(node), node.attrs_as(attrs.Padding).padding
    need(fill.shape.is_scalar(), node, "a scalar to pad with", fill)
    need_one_for_each_dimension(node, "padding", len(padding), operand)
    need(all(p.interior >= 0 for p in padding), node, "interior padding that is not negative")
    dims = tuple(p.low + n + max(n - 1, 0) * p.interior + p.high for n, p in zip(operand.shape.dims, padding))
    need(min(dims, default=0) >= 0, node, "padding that removes no more than there is", operand)
    return Shape(common_type(node, node.operands), dims)


def _need_starts(node: Instruction, starts: Sequence[Instruction]) -> None:
    need_one_for_each_dimension(node, "start index", len(starts), node.operands[0])
    for start in starts:
        need(start.shape.is_scalar() and start.shape.dtype.is_integer, node, "scalar integer start indices", start)


def _need_slice_sizes(node: Instruction, sizes: Ints) -> None:
    operand = node.operands[0]
    need_one_for_each_dimension(node, "slice size", len(sizes), operand)
    if not all(0 <= size <= limit for size, limit in zip(sizes, operand.shape.dims)):
        fail(node, "a slice that fits in the operand", f"its sizes are {braces(sizes)}", operand)


@rules.of(Op.DYNAMIC_SLICE)
def dynamic_slice(node: Instruction) -> Shape:
    operand, *starts = arrays(node, at_least=1)
    sizes = node.attrs_as(attrs.DynamicSlice).dynamic_slice_sizes
    _need_starts(node, starts)
    _need_slice_sizes(node, sizes)
    return operand.shape.with_dims(sizes)


@rules.of(Op.DYNAMIC_UPDATE_SLICE)
def dynamic_update_slice(node: Instruction) -> Shape:
    operand, update, *starts = arrays(node, at_least=2)
    _need_starts(node, starts)
    _need_slice_sizes(node, update.shape.dims)
    return Shape(common_type(node, (operand, update)), operand.shape.dims)


def _index_batch(
    node: Instruction, indices: Instruction, vector_dim: int, targets: Ints, pairs: Ints, own: Ints
) -> Ints:
    """The dimensions that count the index vectors of a gather or scatter.

    A vector's entries index the operand's dimensions `targets`. Its dimensions `pairs` go with the indices' `own`.
    """
    operand, dims = node.operands[0], indices.shape.dims
    need(indices.shape.dtype.is_integer, node, "integer indices", indices)
    need(0 <= vector_dim <= len(dims), node, "an index_vector_dim of at most the indices' rank", indices)
    if (*dims, 1)[vector_dim] != len(targets):
        fail(node, f"index vectors of length {len(targets)} along dimension {vector_dim}", indices)
    need_dimensions(node, "the indexed and the batching dimensions", targets + pairs, operand.shape.rank)
    need_dimensions(node, "the indices' batching dimensions", own, len(dims))
    need(vector_dim not in own, node, "an index_vector_dim that is not a batching dimension")
    paired = [operand.shape.dims[d] for d in pairs] == [dims[d] for d in own]
    need(paired, node, "batching dimensions of equal sizes", operand, indices)
    return dims[:vector_dim] + dims[vector_dim + 1 :]


def _need_window_dims(node: Instruction, key: str, dimensions: Ints, count: int, rank: int) -> None:
    need_dimensions(node, key, dimensions, rank)
    if len(dimensions) != count or list(dimensions) != sorted(dimensions):
        fail(node, f"{count} {key} in rising order", f"they are {braces(dimensions)}")


@rules.of(Op.GATHER)
def gather(node: Instruction) -> Shape:
    (operand, indices), a = arrays(node), node.attrs_as(attrs.Gather)
    batch = _index_batch(
        node, indices, a.index_vector_dim, a.start_index_map, a.operand_batching_dims, a.start_indices_batching_dims
    )
    _need_slice_sizes(node, a.slice_sizes)
    dropped = a.collapsed_slice_dims + a.operand_batching_dims
    need_dimensions(node, "the collapsed and the batching dimensions", dropped, operand.shape.rank)
    if any(a.slice_sizes[d] > 1 for d in dropped):
        fail(node, f"slice sizes of 1 in dimensions {braces(dropped)}", f"slice_sizes={braces(a.slice_sizes)}")
    window = [size for d, size in enumerate(a.slice_sizes) if d not in dropped]
    _need_window_dims(node, "offset_dims", a.offset_dims, len(window), len(batch) + len(window))
    dims = list(batch)
    for d, size in zip(a.offset_dims, window):
        dims.insert(d, size)
    return operand.shape.with_dims(dims)


@rules.of(Op.SCATTER)
def scatter(node: Instruction) -> Shape:
    count, a = len(arrays(node, at_least=3)) // 2, node.attrs_as(attrs.Scatter)
    need(len(node.operands) % 2 == 1, node, "some arrays, one array of indices, and an update for each array")
    targets, indices, updates = node.operands[:count], node.operands[count], node.operands[count + 1 :]
    need_same_dims(node, targets)
    need_same_dims(node, updates)
    pairs, own = a.input_batching_dims, a.scatter_indices_batching_dims
    batch = _index_batch(node, indices, a.index_vector_dim, a.scatter_dims_to_operand_dims, pairs, own)

    dims, update_dims = targets[0].shape.dims, updates[0].shape.dims
    dropped = a.inserted_window_dims + pairs
    need_dimensions(node, "the inserted and the batching dimensions", dropped, len(dims))
    limits = [size for d, size in enumerate(dims) if d not in dropped]
    _need_window_dims(node, "update_window_dims", a.update_window_dims, len(limits), len(update_dims))
    inside = all(update_dims[d] <= limit for d, limit in zip(a.update_window_dims, limits))
    need(inside, node, "update windows that fit in the operand", targets[0], updates[0])
    counted = tuple(size for d, size in enumerate(update_dims) if d not in a.update_window_dims)
    need(counted == batch, node, "one update window for each index vector", indices, updates[0])
    need_combiner(node, node.calls[0], [common_type(node, pair) for pair in zip(targets, updates)])
    return one_or_tuple([target.shape.with_dims(dims) for target in targets])


def _need_sizes(node: Instruction, sizes: Sequence[Instruction]) -> None:
    for size in sizes:
        need(size.shape.is_scalar(DType.S32), node, "sizes of shape s32[]", size)


@rules.of(Op.DYNAMIC_RESHAPE)
def dynamic_reshape(node: Instruction) -> Shape:
    _, *sizes = arrays(node, at_least=1)
    need_one_for_each_dimension(node, "size", len(sizes), node)
    _need_sizes(node, sizes)
    return reshape(node)


@rules.of(Op.GET_DIMENSION_SIZE, Op.SET_DIMENSION_SIZE)
def dimension_size(node: Instruction) -> Shape:
    operand, *size = arrays(node)
    one_dimension(node, node.attrs_as(attrs.Dims).dimensions, operand.shape.rank)
    _need_sizes(node, size)
    return operand.shape if size else Shape(DType.S32)
