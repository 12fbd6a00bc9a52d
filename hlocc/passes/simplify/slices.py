"""Rules for slices, pads and concatenations."""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, pairwise

from hlocc.ir import build
from hlocc.ir.attrs import Dims, Iota, PadDim, Padding, Slice
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import scalar_constant
from hlocc.passes.driver import Context, rule, rule_in_context
from hlocc.passes.simplify.values import either_way, is_exactly, number, same_constant
from hlocc.support.memo import memo

MAX_MERGED_PARTS = 64  # Bounds the work on a long chain of concatenations, each of which adds one part.


@rule(Op.SLICE, Op.DYNAMIC_SLICE)
def slice_of_everything(node: Instruction) -> Instruction | None:
    x = node.operands[0]
    return x if x.shape.dims == node.shape.dims else None


@rule(Op.SLICE)
def merge_slices(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.SLICE, [x], Slice(first))], Slice(second)):
            return _slice(x, [a[b.start : b.stop : b.step] for a, b in zip(first, second)])
    return None


@rule(Op.SLICE)
def slice_of_broadcast(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.BROADCAST, [x], Dims(own))], Slice(ranges)):
            return build.broadcast(build.slice(x, [ranges[d] for d in own]), node.shape.dims, own)
        case Instruction(_, [Instruction(Op.IOTA, _, Iota(counted))], Slice(ranges)):
            if ranges[counted] == range(len(ranges[counted])):
                return build.iota(node.shape, counted)
    return None


@rule(Op.SLICE)
def slice_of_concatenate(node: Instruction) -> Instruction | None:
    """Slices the parts that the slice touches, if that leaves some out."""
    match node:
        case Instruction(_, [Instruction(Op.CONCATENATE, parts, Dims([axis])) as joined], Slice(ranges)):
            taken, starts = ranges[axis], _starts(joined)
            touched = []
            for k in range(bisect(starts, taken[0]) - 1, bisect(starts, taken[-1])):
                if inside := _within(taken, starts[k], parts[k].shape.dims[axis]):
                    touched.append((parts[k], [*ranges[:axis], inside, *ranges[axis + 1 :]]))
            if len(touched) < len(parts):
                return build.concatenate([_slice(part, inside) for part, inside in touched], axis)
    return None


@rule(Op.SLICE)
def slice_of_pad(node: Instruction) -> Instruction | None:
    """A slice that takes only padding, or none of it."""
    match node:
        case Instruction(_, [Instruction(Op.PAD, [x, fill], Padding(padding))], Slice(ranges)):
            if any(pad.interior for pad in padding):
                return None
            inside = [_within(taken, pad.low, size) for taken, pad, size in zip(ranges, padding, x.shape.dims)]
            if not all(inside):
                return build.broadcast(fill, node.shape.dims)
            if tuple(map(len, inside)) == node.shape.dims:
                return _slice(x, inside)
    return None


@rule(Op.DYNAMIC_SLICE)
def constant_starts(node: Instruction) -> Instruction | None:
    x, *starts = node.operands
    if len(starts) != x.shape.rank:
        return None
    ranges = []
    for start, size, limit in zip(starts, node.shape.dims, x.shape.dims):
        value = 0 if size == limit else number(start)
        if value is None:
            return None
        first = min(max(int(value), 0), limit - size)
        ranges.append(range(first, first + size))
    return build.slice(x, ranges)


@rule(Op.DYNAMIC_SLICE, Op.GATHER)
def part_of_uniform(node: Instruction) -> Instruction | None:
    match node.operands[0]:
        case Instruction(Op.BROADCAST, [scalar], Dims([])):
            return build.broadcast(scalar, node.shape.dims)
    return None


@rule(Op.DYNAMIC_SLICE)
def read_back_update(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.DYNAMIC_UPDATE_SLICE, [_, update, *written_at]), *read_at]):
            if read_at == written_at and update.shape.dims == node.shape.dims:
                return update
    return None


@rule(Op.DYNAMIC_UPDATE_SLICE)
def update_of_everything(node: Instruction) -> Instruction | None:
    update = node.operands[1]
    return update if update.shape.dims == node.shape.dims else None


@rule(Op.PAD)
def pad_that_adds_nothing(node: Instruction) -> Instruction | None:
    """It is a slice if it crops."""
    x, padding = node.operands[0], node.attrs_as(Padding).padding
    if any(pad.low > 0 or pad.high > 0 or (pad.interior and n > 1) for pad, n in zip(padding, x.shape.dims)):
        return None
    return build.slice(x, [range(-pad.low, n + pad.high) for pad, n in zip(padding, x.shape.dims)])


@rule(Op.PAD)
def pad_with_own_value(node: Instruction) -> Instruction | None:
    x, fill = node.operands
    return build.broadcast(fill, node.shape.dims) if same_constant(x, fill) else None


@rule(Op.PAD)
def merge_pads(node: Instruction) -> Instruction | None:
    """Not if the first crops: what it removed would come back."""
    match node:
        case Instruction(_, [Instruction(Op.PAD, [x, inner_fill], Padding(first)), fill], Padding(second)):
            same_fill = fill is inner_fill or same_constant(fill, inner_fill)
            if same_fill and all(a.low >= 0 and a.high >= 0 and not b.interior for a, b in zip(first, second)):
                merged = [PadDim(a.low + b.low, a.high + b.high, a.interior) for a, b in zip(first, second)]
                return build.pad(x, fill, merged)
    return None


@rule(Op.ADD)
def sum_of_adjacent_pads(node: Instruction) -> Instruction | None:
    """Arrays padded with zeros so that they lie side by side, as in the gradient of slices, are concatenated.

    One zero is still added, because that turns -0 into +0.
    """
    if node.any_operand(lambda x: x.op is not Op.PAD or not is_exactly(x.operands[1], 0)):
        return None
    for left, right in either_way(node):
        (a, zero), b = left.operands, right.operands[0]
        first, second = left.attrs_as(Padding).padding, right.attrs_as(Padding).padding
        match [d for d in range(node.shape.rank) if first[d] != second[d]]:
            case [axis] if _only_extends(first + second) and first[axis].low + a.shape.dims[axis] == second[axis].low:
                joined = build.concatenate([_without_added_zero(a), _without_added_zero(b)], axis)
                padding = [*first[:axis], PadDim(first[axis].low, second[axis].high), *first[axis + 1 :]]
                return build.pad(build.elementwise(Op.ADD, joined, zero), zero, padding)
    return None


@rule(Op.CONCATENATE)
def needless_parts(node: Instruction) -> Instruction | None:
    parts = [part for part in node.operands if part.shape.size]
    if len(parts) == len(node.operands) > 1:
        return None
    return build.concatenate(parts, node.attrs_as(Dims).dimensions[0])


@rule(Op.CONCATENATE)
def concatenate_one_value(node: Instruction) -> Instruction | None:
    first = node.operands[0]
    if first.op is Op.BROADCAST and all(same_constant(first, part) for part in node.operands):
        return build.full(scalar_constant(first), node.shape)
    return None


@rule_in_context(Op.CONCATENATE)
def merge_concatenates(node: Instruction, context: Context) -> Instruction | None:
    parts: list[Instruction] = []
    for part in node.operands:
        nested = part.op is Op.CONCATENATE and part.attrs == node.attrs and context.has_one_use(part)
        parts += part.operands if nested else [part]
    return node.replace(operands=tuple(parts)) if len(node.operands) < len(parts) <= MAX_MERGED_PARTS else None


@rule(Op.CONCATENATE)
def rejoin_slices(node: Instruction) -> Instruction | None:
    """Consecutive slices of one array are one slice."""
    [axis] = node.attrs_as(Dims).dimensions
    if node.any_operand(lambda part: part.op is not Op.SLICE or part.operands != node.operands[0].operands):
        return None
    ranges = [part.attrs_as(Slice).slice for part in node.operands]
    for a, b in pairwise(ranges):
        consecutive = a[axis].stop == b[axis].start and a[axis].step == b[axis].step == 1
        if not consecutive or (a[:axis], a[axis + 1 :]) != (b[:axis], b[axis + 1 :]):
            return None
    first, whole = ranges[0], range(ranges[0][axis].start, ranges[-1][axis].stop)
    return build.slice(node.operands[0].operands[0], [*first[:axis], whole, *first[axis + 1 :]])


def _slice(x: Instruction, ranges: Sequence[range]) -> Instruction:
    """A slice by ranges that are not empty. A strided one may stop past the end, which HLO does not allow."""
    return build.slice(x, [range(taken.start, taken[-1] + 1, taken.step) for taken in ranges])


@memo  # A concatenation of thousands of parts may have as many slices.
def _starts(joined: Instruction) -> list[int]:
    [axis] = joined.attrs_as(Dims).dimensions
    return [0, *accumulate(part.shape.dims[axis] for part in joined.operands[:-1])]


def _within(taken: range, offset: int, size: int) -> range:
    """The indices of `taken` that fall in a stretch, counted from the stretch's start."""
    skipped = len(range(taken.start, offset, taken.step))
    return range(taken.start + skipped * taken.step - offset, min(taken.stop - offset, size), taken.step)


def _only_extends(padding: Sequence[PadDim]) -> bool:
    return all(pad.low >= 0 and pad.high >= 0 and not pad.interior for pad in padding)


def _without_added_zero(node: Instruction) -> Instruction:
    return node.operands[0] if node.op is Op.ADD and is_exactly(node.operands[1], 0) else node
