"""Ragged and block-scaled dots as ordinary ones."""

from hlocc.ir import attrs, build
from hlocc.ir.dimensions import others
from hlocc.ir.dtypes import DType, holds
from hlocc.ir.graph import Instruction
from hlocc.ir.inference.contractions import outside_ragged
from hlocc.ir.term import Term
from hlocc.passes.legalise.driver import zeros
from hlocc.passes.legalise.types import working_type


def scaled_dot(node: Instruction) -> Instruction:
    operands, scales = node.operands[:2], node.operands[2:]
    powers_of_two = all(scale.shape.dtype is DType.F8E8M0FNU for scale in scales)
    exact_in_bf16 = powers_of_two and all(holds(DType.BF16, x.shape.dtype) for x in operands)
    dtype = DType.BF16 if exact_in_bf16 else working_type(*(x.shape.dtype for x in node.operands))
    lhs, rhs = (Term(x).to(dtype) * _over_blocks(Term(s).to(dtype), x.shape.dims) for x, s in zip(operands, scales))
    return build.dot(lhs.node, rhs.node, node.attrs_as(attrs.Dot), node.shape.dtype)


def _over_blocks(scale: Term, dims: attrs.Ints) -> Term:
    if not scale.dims:
        return scale
    blocked = [size for count, whole in zip(scale.dims, dims) for size in (count, whole // max(count, 1))]
    return scale.broadcast(blocked, range(0, len(blocked), 2)).reshape(dims)


def ragged_dot(node: Instruction) -> Instruction:
    """A loop over the groups, each with a dense, masked dot: the work is that of the whole times their number."""
    a, (lhs, rhs, sizes) = node.attrs_as(attrs.RaggedDot), node.operands
    (ragged,), outer = a.lhs_ragged_dims, outside_ragged(a, lhs.shape.rank)[: sizes.shape.rank - 1]
    left_free = others(lhs.shape.rank, a.lhs_batch_dims + a.lhs_contracting_dims)
    left_paired, right_paired = a.lhs_batch_dims + a.lhs_contracting_dims, a.rhs_batch_dims + a.rhs_contracting_dims

    def without_groups(dimensions: attrs.Ints) -> attrs.Ints:
        return tuple(d - sum(group < d for group in a.rhs_group_dims) for d in dimensions)

    def product(left: Term, right: Term) -> Term:
        batch, contracting = without_groups(a.rhs_batch_dims), without_groups(a.rhs_contracting_dims)
        dense = attrs.Dot(
            a.lhs_batch_dims, a.lhs_contracting_dims, batch, contracting, a.operand_precision, a.algorithm
        )
        return Term(build.dot(left.node, right.node, dense, node.shape.dtype))

    def step(*state: Instruction) -> list[Instruction]:
        group, result, start, left, right, counts = map(Term, state)
        stop = start + counts.at(start.rank, group)

        def inside(x: Term, place: dict[int, int]) -> Term:
            """Which of its elements are the group's. `place` maps the left operand's dimensions to its own."""
            first, last = (bound.broadcast(x.dims, (place[d] for d in outer)) for bound in (start, stop))
            position = Term.iota(x.dims, place[ragged], start.dtype)
            return (position >= first) & (position < last)

        if ragged in a.lhs_contracting_dims:
            left = left.where(inside(left, {d: d for d in left_paired}), 0)
            right = right.where(inside(right, dict(zip(left_paired, right_paired))), 0)
            result = result.updated(0, group, product(left, right))
        else:
            rows = inside(result, {d: i for i, d in enumerate([*a.lhs_batch_dims, *left_free])})
            result = product(left, right.at(a.rhs_group_dims[0], group)).where(rows, result)
        return [result.node, stop.node, *state[3:]]

    if ragged in a.lhs_batch_dims:
        return product(Term(lhs), Term(rhs)).node
    sizes = build.convert(sizes, DType.S64)
    *varying, groups = sizes.shape.dims
    state = [zeros(node.shape), zeros(sizes.shape.with_dims(varying)), lhs, rhs, sizes]
    return build.for_loop("ragged_dot", groups, state, step)[0] if groups else state[0]
