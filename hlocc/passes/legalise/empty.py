"""Removes work on arrays that have no elements."""

from dataclasses import replace

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.ops import Kind, Op
from hlocc.ir.shapes import Shape
from hlocc.options import Options
from hlocc.passes.legalise.driver import Expansions, expand, packed_like, zeros
from hlocc.passes.manager import Pass

from_empty_operands = Expansions()

_COMPUTING = (Kind.ELEMENTWISE, Kind.REINDEX, Kind.MOVE, Kind.REDUCTION, Kind.CONTRACTION, Kind.ALGORITHM)


def _is_empty(node: Instruction) -> bool:
    return 0 in node.shape.dims


def holds_nothing(shape: Shape) -> bool:
    return all(map(holds_nothing, shape.elements)) if shape.is_tuple else 0 in shape.dims


@from_empty_operands.of(Op.CONVOLUTION, Op.DOT, Op.FFT)
def empty_sum(node: Instruction) -> Instruction:
    return zeros(node.shape)


@from_empty_operands.of(Op.PAD, Op.REDUCE, Op.REDUCE_WINDOW)
def initial_values(node: Instruction) -> Instruction:
    dims = node.shape.arrays()[0].dims
    return packed_like(node.shape, [build.broadcast(x, dims) for x in node.operands[len(node.operands) // 2 :]])


@from_empty_operands.of(Op.CONCATENATE)
def concatenate(node: Instruction) -> Instruction:
    return build.concatenate([x for x in node.operands if not _is_empty(x)], node.attrs_as(attrs.Dims).dimensions[0])


@from_empty_operands.of(Op.DYNAMIC_UPDATE_SLICE)
def no_update(node: Instruction) -> Instruction:
    return node.operands[0]


@from_empty_operands.of(Op.GATHER)
def gather(node: Instruction) -> Instruction:
    (operand, indices), a = node.operands, node.attrs_as(attrs.Gather)
    if _is_empty(operand):
        return zeros(node.shape)
    extra = operand.shape.rank
    a = replace(
        a,
        start_index_map=(extra,),
        collapsed_slice_dims=(*a.collapsed_slice_dims, extra),
        slice_sizes=(*a.slice_sizes, 1),
    )
    return build.gather(_with_unit_dimension(operand), _zero_vectors(indices, a.index_vector_dim), a)


@from_empty_operands.of(Op.SCATTER)
def scatter(node: Instruction) -> Instruction:
    count, a = len(node.operands) // 2, node.attrs_as(attrs.Scatter)
    targets, indices, updates = node.operands[:count], node.operands[count], node.operands[count + 1 :]
    if _is_empty(updates[0]):
        return packed_like(node.shape, list(targets))
    dims = targets[0].shape.dims
    a = replace(a, scatter_dims_to_operand_dims=(len(dims),), inserted_window_dims=(*a.inserted_window_dims, len(dims)))
    indices = _zero_vectors(indices, a.index_vector_dim)
    results = build.scatter([_with_unit_dimension(x) for x in targets], indices, updates, a, node.calls[0])
    return packed_like(node.shape, [build.reshape(x, dims) for x in build.elements(results)])


def _with_unit_dimension(x: Instruction) -> Instruction:
    return build.reshape(x, (*x.shape.dims, 1))


def _zero_vectors(indices: Instruction, vector_dim: int) -> Instruction:
    """For index vectors of length 0, vectors of length 1 that index a new dimension of size 1."""
    return zeros(Shape(DType.S32, tuple(1 if d == vector_dim else n for d, n in enumerate(indices.shape.dims))))


def _without_empty_arrays(node: Instruction) -> Instruction | None:
    if holds_nothing(node.shape) and not node.has_effect and (node.shape.is_array or node.op.kind in _COMPUTING):
        return zeros(node.shape)
    if node.op in from_empty_operands and node.any_operand(_is_empty):
        return from_empty_operands[node.op](node)
    return None


def remove_empty_arrays(module: Module, options: Options) -> Module:
    shapes = {node.shape for computation in module.computations for node in computation.instructions}
    if all(leaf.size for shape in shapes for leaf in shape.arrays()):
        return module
    return expand(module, {op: _without_empty_arrays for op in Op if op not in (Op.PARAMETER, Op.CONSTANT)})


REMOVE_EMPTY_ARRAYS = Pass("remove-empty-arrays", remove_empty_arrays, "Removes work on arrays that have no elements.")
