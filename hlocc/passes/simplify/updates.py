"""Rules that let an update of a small part of an array be made in place."""

from dataclasses import replace
from typing import NamedTuple

from hlocc.index.scatters import ScatterOperands, window_sizes
from hlocc.ir import build
from hlocc.ir.attrs import Dims, Scatter, Slice
from hlocc.ir.dimensions import is_rising
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import parts_along
from hlocc.ir.term import Term
from hlocc.passes.driver import Context, rule, rule_in_context
from hlocc.passes.legalise.mapping import is_straight_line, map_elements
from hlocc.passes.simplify.values import limits, number
from hlocc.support.memo import memo

LONGEST_HISTORY = 32  # The most updates and reshapes that a rule looks back through.
JOINED_BYTES = 4096  # Larger updates are worth a loop of their own.

Window = tuple[range, ...]


@rule(Op.SCATTER)
def scatter_of_one_window(node: Instruction) -> Instruction | None:
    """`x.at[i].set(y)` is an update, which can fuse. A scatter drops a window that an update would move to fit."""
    numbers, (targets, indices, updates) = node.attrs_as(Scatter), ScatterOperands.of(node)
    indexed = numbers.scatter_dims_to_operand_dims
    if len(targets) > 1 or not indexed or indices.shape.size != len(indexed) or not updates[0].shape.size:
        return None
    if not is_straight_line(node.calls[0]) or not is_rising(numbers.update_window_dims):
        return None
    (target,), sizes, vector = targets, window_sizes(node), Term(indices).reshape([len(indexed)])
    starts = [vector.lift(0)] * len(sizes)
    fits = Term.constant(True, DType.PRED)
    for component, d in enumerate(indexed):
        starts[d] = vector.at(0, component)
        fits &= (starts[d] >= 0) & (starts[d] <= min(target.shape.dims[d] - sizes[d], limits(vector.dtype)[1]))
    place = [start.node for start in starts]
    old = build.dynamic_slice(target, place, sizes)
    (new,) = map_elements(node.calls[0], [old, build.reshape(updates[0], sizes)])
    return build.dynamic_update_slice(target, build.select(fits.node, build.convert(new, old.shape.dtype), old), place)


@rule(Op.SELECT)
def guarded_update(node: Instruction) -> Instruction | None:
    """With one flag for the whole array. Others wait for the pass `in-place`, as loops in kernels must see them."""
    flag = node.operands[0]
    return as_guarded_updates(node) if flag.op is Op.BROADCAST and not flag.operands[0].shape.dims else None


def as_guarded_updates(select: Instruction) -> Instruction | None:
    """A choice between updates of an array, or between one and the array, is a choice of what to write."""
    flag, *sides = select.operands
    first, second = map(history, sides)
    original = next((x for x in reversed(first) if x in second), None)
    if original is None or flag.shape.dims != select.shape.dims:
        return None
    branches = [steps[steps.index(original) + 1 :] for steps in (first, second)]
    updates = [step for steps in branches for step in steps if step.op is not Op.RESHAPE]
    if not updates or not all(_can_be_guarded(step, flag) for step in updates):
        return None
    result = original
    for steps, is_taken in zip(branches, (True, False)):
        for step in (step for step in steps if step.op is not Op.RESHAPE):
            result = _guarded(step, build.reshape(result, step.shape.dims), flag, is_taken)
    return build.reshape(result, select.shape.dims)


def _can_be_guarded(step: Instruction, flag: Instruction) -> bool:
    """A scatter's flag may differ only between the lanes of a `vmap`."""
    if step.op is not Op.SCATTER:
        return len(step.operands) == 2 + step.shape.rank
    numbers = step.attrs_as(Scatter)
    if flag.op is not Op.BROADCAST or not step.operands[1].shape.dtype.is_signed:
        return False
    lanes = flag.attrs_as(Dims).dimensions
    is_by_lane = step.shape.dims == flag.shape.dims and set(lanes) <= set(numbers.input_batching_dims)
    return bool(numbers.scatter_dims_to_operand_dims) and (not lanes or is_by_lane)


def _guarded(step: Instruction, target: Instruction, flag: Instruction, is_taken: bool) -> Instruction:
    def chosen(flags: Instruction, if_taken: Instruction, otherwise: Instruction) -> Instruction:
        return build.select(flags, if_taken, otherwise) if is_taken else build.select(flags, otherwise, if_taken)

    if step.op is Op.DYNAMIC_UPDATE_SLICE:
        _, update, *starts = step.operands
        flags = build.dynamic_slice(build.reshape(flag, step.shape.dims), starts, update.shape.dims)
        old = build.dynamic_slice(target, starts, update.shape.dims)
        return build.dynamic_update_slice(target, chosen(flags, update, old), starts)
    numbers, (_, indices, updates) = step.attrs_as(Scatter), step.operands
    in_indices = dict(zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims))
    lanes = [in_indices[d] for d in flag.attrs_as(Dims).dimensions]
    flags = build.broadcast(flag.operands[0], indices.shape.dims, lanes)
    numbers = replace(numbers, indices_are_sorted=False) if lanes else numbers
    dropped = build.full(-1, indices.shape)
    return step.replace(operands=(target, chosen(flags, indices, dropped), updates), attrs=numbers)


@rule(Op.DYNAMIC_UPDATE_SLICE)
def write_back(node: Instruction) -> Instruction | None:
    target, update, *starts = node.operands
    is_read_there = update.op is Op.DYNAMIC_SLICE and update.operands == (target, *starts)
    if is_read_there or (update.operands == (target,) and update.attrs == Slice(known_window(node) or ())):
        return target
    return None


@rule(Op.SLICE)
def slice_of_update(node: Instruction) -> Instruction | None:
    """What has just been written need not be read back, and a small untouched part need not wait for updates."""
    source, taken = node.operands[0], node.attrs_as(Slice).slice
    if node.shape.bytes <= JOINED_BYTES and known_window(source) and _misses(taken, (extent := _extent(source)).bounds):
        return build.slice(extent.original, taken)
    for _ in range(LONGEST_HISTORY):
        if not (written := known_window(source)):
            return None
        if all(a[0] in b and a[-1] in b for a, b in zip(taken, written)):
            inside = [range(a[0] - b.start, a[-1] - b.start + 1, a.step) for a, b in zip(taken, written)]
            return build.slice(source.operands[1], inside)
        if not _misses(taken, written):
            return None
        source = source.operands[0]
    return None


def _misses(taken: Window, written: Window) -> bool:
    return any(a[0] >= b.stop or a[-1] < b.start for a, b in zip(taken, written))


class _Extent(NamedTuple):
    """An array, and a box around all that a chain of updates with constant starts has written to it."""

    original: Instruction
    bounds: Window


@memo
def _extents() -> dict[Instruction, _Extent]:
    """Those found so far in this compilation. A chain is too long to recurse through."""
    return {}


def _extent(update: Instruction) -> _Extent:
    known, pending, node = _extents(), [], update
    while node not in known and (window := known_window(node)):
        pending.append((node, window))
        node = node.operands[0]
    for step, window in reversed(pending):
        original, bounds = known.get(step.operands[0], (step.operands[0], window))
        bounds = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(bounds, window))
        known[step] = _Extent(original, bounds)
    return known[update]


@rule_in_context(Op.DYNAMIC_UPDATE_SLICE)
def join_updates(node: Instruction, context: Context) -> Instruction | None:
    """Small updates that lie side by side are one."""
    earlier = node.operands[0]
    if not context.has_one_use(earlier) or not (first := known_window(earlier)) or not (second := known_window(node)):
        return None
    if earlier.operands[1].shape.bytes + node.operands[1].shape.bytes > JOINED_BYTES:
        return None
    match [d for d in range(node.shape.rank) if first[d] != second[d]]:
        case [axis] if first[axis].stop == second[axis].start:
            low, high = earlier, node
        case [axis] if second[axis].stop == first[axis].start:
            low, high = node, earlier
        case _:
            return None
    parts = [part for update in (low.operands[1], high.operands[1]) for part in parts_along(update, axis)]
    if len(parts) > LONGEST_HISTORY:
        return None
    starts = [build.constant(min(a.start, b.start), DType.S64) for a, b in zip(first, second)]
    return build.dynamic_update_slice(earlier.operands[0], build.concatenate(parts, axis), starts)


@memo  # Each slice of a chain of updates looks back through it.
def known_window(node: Instruction) -> Window | None:
    """The positions that an update with constant starts writes."""
    if node.op is not Op.DYNAMIC_UPDATE_SLICE or len(node.operands) != 2 + node.shape.rank:
        return None
    ranges = []
    for start, size, whole in zip(node.operands[2:], node.operands[1].shape.dims, node.shape.dims):
        if (value := 0 if size == whole else number(start)) is None or not size:
            return None
        first = min(max(int(value), 0), whole - size)
        ranges.append(range(first, first + size))
    return tuple(ranges)


def history(node: Instruction) -> list[Instruction]:
    """An array, and the updates and reshapes that make the node of it, in order."""
    steps = [node]
    while len(steps) <= LONGEST_HISTORY and steps[-1].op in (Op.RESHAPE, Op.DYNAMIC_UPDATE_SLICE, Op.SCATTER):
        steps.append(steps[-1].operands[0])
    return steps[::-1]


def updates_since(original: Instruction, node: Instruction) -> list[Instruction]:
    """Empty if the node does not come from the original by updates and reshapes alone."""
    steps = history(node)
    return steps[steps.index(original) + 1 :] if original in steps else []
