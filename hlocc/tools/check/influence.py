"""Which elements of an instruction's operands can put a NaN or an infinity into which elements of its result.

Elements are given keys, and one bears on another if their keys are equal. That is exact for elementwise operations,
data movement, reductions and dots. Elsewhere it errs towards a link, so that nothing is wrongly called harmless.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hlocc.ir.attrs import Array, Convolution, Dims, Dot, Scatter, Sort, WindowDim, Windowed
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.reference.evaluator import evaluate_instruction
from hlocc.reference.movement import window_positions, window_starts
from hlocc.reference.values import flatten, other_dims
from hlocc.tools.compare import widened

# The class of a value. Here an array of floats is given by the classes of its elements.
FINITE, POSITIVE_INFINITY, NEGATIVE_INFINITY, NAN = range(4)

_CHOOSING = (Op.MAXIMUM, Op.MINIMUM, Op.CLAMP)  # The result is one of the operands.
_NO_KEY = -1


class Link(NamedTuple):
    """The keys broadcast to the shapes of their arrays."""

    operand: int
    operand_keys: Array
    result_keys: Array

    def forward(self, marked: Array) -> Array:
        """The elements of the result that the marked elements of the operand bear on."""
        return _sharing(self.result_keys, self.operand_keys, marked)

    def backward(self, marked: Array) -> Array:
        return _sharing(self.operand_keys, self.result_keys, marked)


def classes_of(array: Array) -> Array:
    wide = widened(array)
    infinity = np.where(wide.real < 0, NEGATIVE_INFINITY, POSITIVE_INFINITY)
    return np.where(np.isnan(wide), NAN, np.where(np.isinf(wide), infinity, FINITE)).astype(np.int8)


def links(node: Instruction, operands: Sequence[Array], result: Array, number: int) -> list[Link]:
    """To the result of that number. Floats are given by their classes; indices and predicates as they are."""
    shapes = [shape for operand in node.operands for shape in operand.shape.arrays()]
    is_static = [x.shape for x in (*operands, result)] == [s.dims for s in (*shapes, node.shape.arrays()[number])]
    if is_static and (found := list(_links(node, operands, result, number))):
        return [_between_equals(link, operands[link.operand], result) for link in found] if _chooses(node) else found
    return [Link(i, np.zeros((), int), np.zeros((), int)) for i in range(len(operands))]


def _links(node: Instruction, operands: Sequence[Array], result: Array, number: int) -> Iterator[Link]:
    def link(operand: int, operand_dims: Sequence[int], result_dims: Sequence[int]) -> Link:
        """Between elements whose indices agree along these dimensions."""
        return Link(operand, _keys(operands[operand], operand_dims), _keys(result, result_dims))

    everywhere = range(result.ndim)
    match node.attrs:
        case _ if node.op is Op.SELECT and not node.shape.is_tuple:
            for i, is_taken in ((1, operands[0]), (2, ~operands[0])):
                yield Link(i, _positions(result), np.where(is_taken, _positions(result), _NO_KEY))
        case _ if node.op.kind is Kind.ELEMENTWISE or node.op is Op.MAP:
            if not node.shape.is_tuple and node.op is not Op.BITCAST_CONVERT:
                yield from (link(i, range(x.ndim), range(x.ndim)) for i, x in enumerate(operands))
        case _ if node.op.kind in (Kind.REINDEX, Kind.MOVE):
            yield from _moved(node, operands)
        case Dims(reduced) if node.op is Op.REDUCE:
            for i, x in enumerate(operands):
                yield link(i, other_dims(x.ndim, *reduced), everywhere) if x.ndim else link(i, (), ())
        case Windowed(window) if node.op is Op.REDUCE_WINDOW:
            same = [d for d, w in enumerate(window) if w == WindowDim()]
            yield from (link(i, same, same) if x.ndim else link(i, (), ()) for i, x in enumerate(operands))
        case Dot() as how if node.op is Op.DOT:
            batch = range(len(how.lhs_batch_dims))
            rows = other_dims(operands[0].ndim, *how.lhs_batch_dims, *how.lhs_contracting_dims)
            columns = other_dims(operands[1].ndim, *how.rhs_batch_dims, *how.rhs_contracting_dims)
            yield link(0, [*how.lhs_batch_dims, *rows], everywhere[: len(batch) + len(rows)])
            yield link(1, [*how.rhs_batch_dims, *columns], [*batch, *everywhere[len(batch) + len(rows) :]])
        case Convolution(dim_labels=labels, batch_group_count=1):
            yield link(0, labels.lhs[:1], labels.result[:1])
            yield link(1, labels.rhs[:1], labels.result[1:2])
        case Scatter() as how if len(operands) == 3:
            yield from _scattered(node, how, operands[1], operands[2], result)
        case _ if node.op is Op.SORT:
            lines = other_dims(result.ndim, *node.attrs_as(Sort).dimensions)
            yield link(number, lines, lines)
        case _ if node.op is Op.TOPK:
            yield link(0, everywhere[:-1], everywhere[:-1])


def _moved(node: Instruction, operands: Sequence[Array]) -> Iterator[Link]:
    """The operation itself moves the keys, in place of the values."""
    carried = range({Op.CONCATENATE: len(operands), Op.PAD: 2, Op.DYNAMIC_UPDATE_SLICE: 2}.get(node.op, 1))
    keys, start = list(operands), 0
    for i in carried:
        keys[i] = np.asarray(start + _positions(operands[i]))
        start += operands[i].size
    (moved,) = flatten(evaluate_instruction(node.replace(shape=node.shape.with_dtype(DType.S64)), keys))
    return (Link(i, keys[i], moved) for i in carried)


def _scattered(node: Instruction, how: Scatter, indices: Array, updates: Array, result: Array) -> Iterator[Link]:
    batching = how.input_batching_dims, how.scatter_indices_batching_dims
    starts = window_starts(indices, how.index_vector_dim, result.ndim, how.scatter_dims_to_operand_dims, *batching)
    sizes = np.ones(result.ndim, np.int64)
    spanned = other_dims(result.ndim, *how.inserted_window_dims, *how.input_batching_dims)
    sizes[spanned] = [updates.shape[d] for d in how.update_window_dims]
    targets = window_positions(starts, sizes.tolist(), result.shape)
    targets[np.any((starts < 0) | (starts + sizes > result.shape), axis=-1)] = _NO_KEY
    order = [*other_dims(updates.ndim, *how.update_window_dims), *how.update_window_dims]
    positions, combiner = _positions(result), node.calls[0]
    yield Link(2, targets.reshape([updates.shape[d] for d in order]).transpose(np.argsort(order)), positions)
    overwrites = combiner.root is combiner.parameters[1]
    yield Link(0, np.where(overwrites & np.isin(positions, targets), _NO_KEY, positions), positions)


def _chooses(node: Instruction) -> bool:
    """Whether each element of the result is one of those that bear on it, so that only its like can be to blame."""
    return node.op in (*_CHOOSING, Op.SORT, Op.TOPK) or (
        node.op.kind is Kind.REDUCTION and node.calls[0].root.op in _CHOOSING and len(node.calls[0].instructions) == 3
    )


def _between_equals(link: Link, operand: Array, result: Array) -> Link:
    return Link(link.operand, link.operand_keys * (NAN + 1) + operand, link.result_keys * (NAN + 1) + result)


def _keys(array: Array, dims: Collection[int]) -> Array:
    """The position of each element within these dimensions, taken in this order."""
    sizes = [array.shape[d] for d in dims]
    keys = np.arange(math.prod(sizes)).reshape(sizes + [1] * (array.ndim - len(dims)))
    return np.moveaxis(keys, range(len(dims)), list(dims))


def _positions(array: Array) -> Array:
    return np.arange(array.size).reshape(array.shape)


def _sharing(keys: Array, other_keys: Array, marked: Array) -> Array:
    return np.asarray(np.isin(keys, np.broadcast_to(other_keys, marked.shape)[marked]))
