"""A product of which only a small part is used, as with `logits[:, -1]`, is computed for just that part."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from hlocc.ir import build
from hlocc.ir.attrs import Dims, Ints, Slice
from hlocc.ir.dimensions import others
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.term import Term
from hlocc.passes.dots import sides
from hlocc.passes.driver import ELEMENTWISE, Context, rule_in_context

MOST_INSTRUCTIONS = 256  # That one slice is moved across at a time.


class Factor(NamedTuple):
    """Where the sliced axis lies in an array. After a reshape it may be only a factor of a dimension."""

    dimension: int
    inner: int  # The product of that dimension's factors that come after it.


@rule_in_context(Op.SLICE, Op.DYNAMIC_SLICE)
def slice_before_products(node: Instruction, context: Context) -> Instruction | None:
    """Moves one axis of the slice across all that nothing else uses. Sums may then run in another order."""
    source = node.operands[0]
    if not context.has_one_use(source) or (node.op is Op.DYNAMIC_SLICE and len(node.operands) != 1 + node.shape.rank):
        return None
    for axis, (size, length) in enumerate(zip(node.shape.dims, source.shape.dims)):
        if 2 * size <= length:
            cone = _cone(source, Factor(axis, 1), length, context)
            if any(member.op is Op.DOT for member in cone):
                return _rest_of_slice(node, axis, _narrowed(cone, length, size, _taker(node, axis)))
    return None


Cone = dict[Instruction, tuple[Factor, list[Factor | None]]]  # Users first, with the axis's place in each operand too.


def _cone(source: Instruction, place: Factor, length: int, context: Context) -> Cone:
    """The instructions of which every user wants the same slice."""
    cone: Cone = {}
    wanted: dict[Instruction, list[Factor | None]] = defaultdict(list)
    pending = [(source, place)]
    while pending and len(cone) < MOST_INSTRUCTIONS:
        node, place = pending.pop()
        if (places := _operand_places(node, place, length)) is None:
            continue
        cone[node] = place, places
        for operand, own in zip(node.operands, places):
            wanted[operand].append(own)
            if own and len(wanted[operand]) == context.uses[operand] and len(set(wanted[operand])) == 1:
                pending.append((operand, own))
    return cone


def _operand_places(node: Instruction, place: Factor, length: int) -> list[Factor | None] | None:
    """None for an operand that is needed whole, and None altogether where the slice must stop."""
    dimension, inner = place
    match node:
        case Instruction(Op.RESHAPE, [x]):
            found = _place_by_stride(x.shape.dims, inner * math.prod(node.shape.dims[dimension + 1 :]), length)
            return [found] if found else None
        case Instruction(Op.TRANSPOSE, _, Dims(order)):
            return [Factor(order[dimension], inner)]
        case Instruction(Op.BROADCAST, _, Dims(own)) if dimension not in own:
            return [None]
        case Instruction(Op.BROADCAST, [x], Dims(own)) if x.shape.dims[own.index(dimension)] > 1:
            return [Factor(own.index(dimension), inner)]
        case Instruction(Op.REDUCE, [x, _], Dims(reduced)):
            return [Factor(others(x.shape.rank, reduced)[dimension], inner), None]
        case Instruction(Op.DOT):
            lhs, rhs = sides(node)
            if lhs.batch:  # It may be attention, which is found by its form.
                return None
            if dimension < len(lhs.free):
                return [Factor(lhs.free[dimension], inner), None]
            return [None, Factor(rhs.free[dimension - len(lhs.free)], inner)]
        case Instruction(op, operands) if op in ELEMENTWISE and all(x.shape.dims == node.shape.dims for x in operands):
            return [place] * len(operands)
    return None


def _place_by_stride(dims: Ints, stride: int, length: int) -> Factor | None:
    for dimension in reversed(range(len(dims))):
        if dims[dimension] % (stride * length) == 0:
            return Factor(dimension, stride)
        if stride % dims[dimension]:
            break
        stride //= dims[dimension]
    return None


def _taker(node: Instruction, axis: int) -> Callable[[Term, int], Term]:
    """What takes the same positions as the slice, along a dimension of another array."""
    if isinstance(node.attrs, Slice):
        taken = node.attrs.slice[axis]
        return lambda x, dimension: x.slice(dimension, taken.start, taken.stop, taken.step)
    return lambda x, dimension: x.window(dimension, Term(node.operands[1 + axis]), node.shape.dims[axis])


def _narrowed(cone: Cone, length: int, size: int, take: Callable[[Term, int], Term]) -> Instruction:
    def smaller(dims: Ints, dimension: int) -> Ints:
        return (*dims[:dimension], dims[dimension] // length * size, *dims[dimension + 1 :])

    def sliced(x: Instruction, place: Factor) -> Instruction:
        dims, d = x.shape.dims, place.dimension
        outer = dims[d] // (length * place.inner)
        if outer == place.inner == 1:
            return take(Term(x), d).node
        factored = Term(x).reshape((*dims[:d], outer, length, place.inner, *dims[d + 1 :]))
        return take(factored, d + 1).reshape(smaller(dims, d)).node

    new: dict[tuple[Instruction, Factor], Instruction] = {}
    for node, (place, places) in reversed(cone.items()):
        for operand, own in zip(node.operands, places):
            if own and (operand, own) not in new:
                new[operand, own] = sliced(operand, own)
        operands = tuple(new[x, own] if own else x for x, own in zip(node.operands, places))
        shape = node.shape.with_dims(smaller(node.shape.dims, place.dimension))
        new[node, place] = node.replace(operands=operands, shape=shape, after=())
    return new[node, place]


def _rest_of_slice(node: Instruction, axis: int, narrowed: Instruction) -> Instruction:
    if isinstance(node.attrs, Slice):
        ranges = node.attrs.slice
        return build.slice(narrowed, (*ranges[:axis], range(len(ranges[axis])), *ranges[axis + 1 :]))
    return node.with_inputs((narrowed, *node.operands[1:]))  # A start is clamped to 0 where all is taken.
