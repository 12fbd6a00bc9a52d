"""A ragged dot as a grouped product, whose work follows the sizes of its groups.

Ragged rows are cut into slots of one tile's height, each within one group. A batched dot takes each slot's rows and its
group's weights, and writes the rows where they belong. A ragged contraction is a dot for each group under a mask, and
the planner takes only those steps of k that the mask lets through.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlocc.index.digits import ceil_div, power_of_two_above
from hlocc.ir import attrs, build
from hlocc.ir.dimensions import others
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.inference.contractions import outside_ragged
from hlocc.ir.ops import Op
from hlocc.ir.queries import COVERS, SEED, WHOLE_ROWS, marked, with_groups_sharing_k
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.options import Options
from hlocc.passes.legalise.driver import zeros
from hlocc.passes.legalise.types import holder, working_type
from hlocc.tiling.products.planner import on_tensor_cores
from hlocc.tiling.products.tiles import HEIGHTS
from hlocc.tiling.region import Region

INDEX = DType.S32


class Slots(NamedTuple):
    """Each has the dimensions [segment, slot]. What lies beyond the last group is one more."""

    group: Term
    first: Term
    end: Term  # An empty slot's is not past its first.


def ragged_dot(options: Options, node: Instruction) -> Instruction:
    a, (lhs, rhs, _) = node.attrs_as(attrs.RaggedDot), node.operands
    (ragged,), dtype = a.lhs_ragged_dims, holder([lhs.shape.dtype, rhs.shape.dtype])
    left, right = Term(lhs).to(dtype), Term(rhs).to(dtype)
    if ragged in a.lhs_batch_dims:
        numbers = a.lhs_batch_dims, a.lhs_contracting_dims, a.rhs_batch_dims, a.rhs_contracting_dims
        return build.dot(left.node, right.node, attrs.Dot(*numbers, a.operand_precision, a.algorithm), node.shape.dtype)
    if not all(operand.shape.size for operand in node.operands):
        return zeros(node.shape)
    if ragged in a.lhs_contracting_dims:
        return _ragged_contraction(node, left, right, options).node
    return _ragged_rows(node, left, right).reshape(node.shape.dims).node


def _size(x: Term, dimensions: Sequence[int]) -> int:
    return math.prod(x.dims[d] for d in dimensions)


def _batched_dot(node: Instruction, left: Term, right: Term, contracted: int, dtype: DType) -> Term:
    """Of two arrays of three dimensions. The right one's second is contracted."""
    a = node.attrs_as(attrs.RaggedDot)
    numbers = attrs.Dot((0,), (contracted,), (0,), (1,), a.operand_precision, a.algorithm)
    return Term(build.dot(left.node, right.node, numbers, dtype))


def _edges(node: Instruction, segments: int, length: int) -> Term:
    """For each segment, where each group starts and where the last ends. Sizes that overrun it are cut short."""
    lhs, _, given = node.operands
    positions, groups = lhs.shape.dims[node.attrs_as(attrs.RaggedDot).lhs_ragged_dims[0]], given.shape.dims[-1]
    wide = DType.U64 if not given.shape.dtype.is_signed else DType.S64
    sizes = Term(given).to(wide).apply(Op.MAXIMUM, 0).apply(Op.MINIMUM, positions)
    sizes = sizes.to(INDEX if positions * groups < 2**31 else DType.S64)
    sizes = sizes.reshape((segments, groups)) if sizes.rank > 1 else sizes.repeat(0, segments)
    dims = segments, groups + 1, groups
    starts = sizes.repeat(1, groups + 1).where(Term.iota(dims, 2) < Term.iota(dims, 1), 0).sum([2])
    return starts.apply(Op.MINIMUM, positions).to(INDEX) * (length // positions)


def _slots(edges: Term, length: int, height: int) -> Slots:
    """Group g has those from `start // height + g` on. That leaves some empty, but takes no second prefix sum."""
    segments, count = edges.dims
    dims = segments, length // height + count, count
    starts = edges.repeat(1, dims[1])
    is_reached = starts / height + Term.iota(dims, 2) <= Term.iota(dims, 1)
    group = Term.iota(dims, 2).where(is_reached, 0).reduce(Op.MAXIMUM, 0, [2])
    start = starts.where(is_reached, 0).reduce(Op.MAXIMUM, 0, [2])
    end = starts.where(~is_reached, length).reduce(Op.MINIMUM, length, [2])
    return Slots(group, start + (Term.iota(dims[:2], 1) - start / height - group) * height, end)


def _windows(matrix: Term, origins: Term, height: int) -> Term:
    numbers = attrs.Gather((1, 2), (), (0,), 1, (height, matrix.dims[1]))
    return Term(build.gather(matrix.node, origins.node, numbers))


def _rows_of(slots: Slots, length: int, height: int) -> list[Term]:
    """Among the rows of all segments: where each slot's window starts, and where its own rows start and end."""
    offset = Term.iota(slots.first.dims, 0) * length
    bounds = slots.first.apply(Op.MINIMUM, length - height), slots.first, slots.end
    return [(bound + offset).reshape([math.prod(bound.dims)]) for bound in bounds]


def _own_rows(origin: Term, first: Term, end: Term, height: int) -> tuple[Term, Term]:
    """The rows of each window, and which are its slot's."""
    rows = origin.repeat(1, height) + Term.iota((*origin.dims, height), 1)
    return rows, (rows >= first.repeat(1, height)) & (rows < end.repeat(1, height))


def _seed(name: str, operands: Sequence[Term], body: Callable[..., Term]) -> Term:
    """A fusion from the start, since its broadcasts and gathers must never be written out."""
    computation = build.computation(name, (x.node.shape for x in operands), lambda *xs: body(*map(Term, xs)).node)
    return Term(marked(build.fusion([x.node for x in operands], computation, attrs.Fusion("kInput")), SEED))


def _ragged_rows(node: Instruction, left: Term, right: Term) -> Term:
    a, groups = node.attrs_as(attrs.RaggedDot), node.operands[2].shape.dims[-1]
    rows = (*a.lhs_batch_dims, *others(left.rank, a.lhs_batch_dims + a.lhs_contracting_dims))
    columns = others(right.rank, a.rhs_batch_dims + a.rhs_contracting_dims + a.rhs_group_dims)
    total, segments = _size(left, rows), _size(left, outside_ragged(a, left.rank))
    length = total // segments
    # A slot that is twice the mean group seldom has its weights read again for a second.
    height = min(max(power_of_two_above(ceil_div(2 * length, groups)), HEIGHTS[-1]), HEIGHTS[0], length)
    slots = _slots(_edges(node, segments, length), length, height)
    batch = Term.iota(slots.group.dims, 0) / (segments // _size(left, a.lhs_batch_dims))
    weights = batch * groups + slots.group.apply(Op.MINIMUM, groups - 1)
    is_used = ((slots.group < groups) & (slots.first < slots.end)).to(INDEX)

    def product(left: Term, right: Term, weights: Term, is_used: Term, origin: Term, first: Term, end: Term) -> Term:
        matrices = right.grouped(a.rhs_batch_dims + a.rhs_group_dims, a.rhs_contracting_dims, columns)
        x = _windows(left.grouped(rows, a.lhs_contracting_dims), origin, height)
        w = Term(build.take(matrices.node, weights.node, 0))
        x, w = (each.where((is_used > 0).broadcast(each.dims, [0]), 0) for each in (x, w))
        result = _batched_dot(node, x, w, 2, node.shape.dtype)
        places, is_own = _own_rows(origin, first, end, height)
        blank, scalar = zeros(Shape(result.dtype, (total, result.dims[2]))), Shape(result.dtype, ())
        overwrite = build.computation("overwrite", [scalar, scalar], lambda _, new: new)
        scatter = build.scatter([blank], places.where(is_own, total).node, [result.node], WHOLE_ROWS, overwrite)
        return Term(marked(scatter, COVERS))

    tables = [x.reshape([math.prod(x.dims)]) for x in (weights, is_used)]
    return _seed("grouped_rows", [left, right, *tables, *_rows_of(slots, length, height)], product)


def _ragged_contraction(node: Instruction, left: Term, right: Term, options: Options) -> Term:
    a, sizes = node.attrs_as(attrs.RaggedDot), node.operands[2].shape
    (ragged,), groups = a.lhs_ragged_dims, sizes.dims[-1]
    outer = outside_ragged(a, left.rank) if sizes.rank > 1 else a.lhs_batch_dims
    along = (ragged, *(d for d in a.lhs_contracting_dims if d != ragged and d not in outer))
    paired = dict(zip(a.lhs_batch_dims + a.lhs_contracting_dims, a.rhs_batch_dims + a.rhs_contracting_dims))
    segments, length, batch = _size(left, outer), _size(left, along), _size(left, a.lhs_batch_dims)
    edges = _edges(node, segments, length)
    # Segments of one batch are added up afterwards, as slots are.
    dtype = node.shape.dtype if segments == batch else working_type(node.shape.dtype)

    def arranged(left: Term, right: Term) -> list[Term]:
        """As [segment, position, side]."""
        pair = [paired[d] for d in outer], [paired[d] for d in along], others(right.rank, tuple(paired.values()))
        return [left.grouped(outer, along, others(left.rank, tuple(paired))), right.grouped(*pair)]

    def masked_product(left: Term, right: Term, edges: Term) -> Term:
        dims = groups, segments, length
        start, end = (edges.slice(1, i, i + groups).transpose((1, 0)).repeat(2, length) for i in (0, 1))
        is_inside = (Term.iota(dims, 2) >= start) & (Term.iota(dims, 2) < end)
        x, y = (each.repeat(0, groups).where(is_inside.repeat(3, each.dims[2]), 0) for each in arranged(left, right))
        product = _batched_dot(node, x.grouped((0, 1), [2], [3]), y.grouped((0, 1), [2], [3]), 1, dtype)
        return Term(with_groups_sharing_k(product.node, groups))

    dense = masked_product(left, right, edges).node
    if on_tensor_cores(Region.of_nodes((dense,)), dense, options) or dtype is DType.PRED:
        products = _seed("grouped_sums", [left, right, edges], masked_product)
    else:
        products = _sums_of_slots(node, *arranged(left, right), edges=edges)
    return products.reshape((groups, batch, segments // batch, *products.dims[-2:])).sum([2]).reshape(node.shape.dims)


def _sums_of_slots(node: Instruction, *operands: Term, edges: Term) -> Term:
    """Only tensor cores skip steps. Slots as long as the mean group make at most twice the work."""
    length, groups = operands[0].dims[1], edges.dims[1] - 1
    height = ceil_div(length, groups)
    slots = _slots(edges, length, height)
    origin, first, end = _rows_of(slots, length, height)
    _, is_own = _own_rows(origin, first, end, height)
    x, y = (_windows(each.grouped((0, 1), [2]), origin, height) for each in operands)
    x, y = (each.where(is_own.repeat(2, each.dims[2]), 0) for each in (x, y))
    parts = _batched_dot(node, x, y, 1, working_type(node.shape.dtype))
    parts = parts.reshape((*slots.group.dims, *parts.dims[1:])).repeat(0, groups)
    return parts.where(slots.group.broadcast(parts.dims, (1, 2)).equals(Term.iota(parts.dims, 0)), 0).sum([2])
