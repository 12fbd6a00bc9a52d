"""A layer that is taken from a stack, updated and put back, as a decoder's cache is, is updated in the stack."""

import math
from dataclasses import replace
from itertools import accumulate
from operator import mul

from hlocc.ir import build
from hlocc.ir.attrs import Ints, Scatter, Slice
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import without_reshapes
from hlocc.ir.rewrite import rebuild_from_originals
from hlocc.ir.term import Term, concatenate
from hlocc.passes.manager import note_fired
from hlocc.passes.simplify.updates import history
from hlocc.passes.simplify.values import limits, number
from hlocc.support.frozen import frozen


@frozen
class Layer:
    """One position along some neighbouring dimensions of a stack."""

    dims: Ints  # The stack's.
    axis: int  # The first of those dimensions.
    place: tuple[Instruction | int, ...]

    @staticmethod
    def of(node: Instruction) -> "Layer | None":
        """What a slice takes or an update writes."""
        starts: list[Instruction | int]
        match node:
            case Instruction(Op.SLICE, [stack], Slice(ranges)):
                sizes, starts = node.shape.dims, [taken.start for taken in ranges]
            case Instruction(Op.DYNAMIC_SLICE, [stack, *given]):
                sizes, starts = node.shape.dims, list(map(_known, given))
            case Instruction(Op.DYNAMIC_UPDATE_SLICE, [stack, update, *given]):
                sizes, starts = update.shape.dims, list(map(_known, given))
            case _:
                return None
        dims = stack.shape.dims
        axes = [d for d in range(len(dims)) if sizes[d] != dims[d]]
        if not axes or len(starts) != len(dims) or any(size != 1 for size in sizes[axes[0] : axes[-1] + 1]):
            return None
        return Layer(dims, axes[0], tuple(starts[d] if dims[d] > 1 else 0 for d in range(axes[0], axes[-1] + 1)))

    @property
    def counts(self) -> Ints:
        return self.dims[self.axis : self.axis + len(self.place)]

    def number(self) -> Term:
        """Its place when those dimensions are one."""
        total = None
        for start, count in zip(self.place, self.counts):
            term = Term.constant(start, DType.S64) if isinstance(start, int) else Term(start)
            term = _clamped(term, count - 1)
            total = term if total is None else total * count + term
        assert total
        return total

    def axis_among(self, dims: Ints) -> int | None:
        """Where the layers' dimension goes among those of a reshaped layer."""
        sizes, before = [1, *accumulate(dims, mul)], math.prod(self.dims[: self.axis])
        return sizes.index(before) if before in sizes else None


def _known(start: Instruction) -> Instruction | int:
    return start if (value := number(start)) is None else int(value)


def _clamped(start: Term, highest: int) -> Term:
    """Starts may be of any integer type, and those of one update must agree."""
    clamped = start.lift(0).apply(Op.CLAMP, start, min(highest, limits(start.dtype)[1]))
    return clamped.to(DType.S32 if highest < 2**31 else DType.S64)


def patch_layers(computation: Computation) -> Computation:
    """Whatever else uses the updated layer reads it from the stack."""
    if Op.DYNAMIC_UPDATE_SLICE not in computation.ops:
        return computation
    patches: dict[Instruction, tuple[Instruction, list[Instruction]]] = {}  # By step: the putting back, and all steps.
    for node in computation.instructions:
        if (steps := _patch(node)) and patches.keys().isdisjoint([node, *steps]):
            patches |= dict.fromkeys([*steps, node], (node, steps))
    if not patches:
        return computation
    new: dict[Instruction, Instruction] = {}
    stacks: dict[Instruction, Instruction] = {}  # For each putting back, the stack with the steps so far.

    def patched(original: Instruction, current: Instruction) -> Instruction:
        if original in patches:
            back, steps = patches[original]
            if original is back:
                note_fired("patch_layer")
                current = stacks[back]
            else:
                taken = new[_taken(steps[0])]
                stacks[back] = _in_stack(current, stacks.get(back, taken.operands[0]), taken)
                layer = taken.with_inputs((stacks[back], *taken.operands[1:]))
                current = build.inherit(build.reshape(layer, current.shape.dims), current)
        new[original] = current
        return current

    return rebuild_from_originals(computation, patched)


def _taken(step: Instruction) -> Instruction:
    return without_reshapes(step.operands[0])


def _patch(back: Instruction) -> list[Instruction]:
    """The updates of a layer between its being taken and put back. Empty if the node is no such putting back."""
    if back.op is not Op.DYNAMIC_UPDATE_SLICE or not (layer := Layer.of(back)):
        return []
    taken, *steps = history(back.operands[1])
    if taken.operands[:1] != back.operands[:1] or Layer.of(taken) != layer:
        return []
    steps = [step for step in steps if step.op is not Op.RESHAPE]
    return steps if all(_can_lift(step, layer) for step in steps) else []


def _can_lift(step: Instruction, layer: Layer) -> bool:
    if layer.axis_among(step.shape.dims) is None:
        return False
    if step.op is Op.SCATTER:
        indices = step.operands[1].shape
        return indices.size > 0 and math.prod(layer.counts) <= limits(indices.dtype)[1]
    return len(step.operands) == 2 + step.shape.rank


def _in_stack(step: Instruction, stack: Instruction, taken: Instruction) -> Instruction:
    """The stack after a step on its layer."""
    layer, dims = Layer.of(taken), step.shape.dims
    axis = layer.axis_among(dims) if layer else None
    assert layer and axis is not None
    target = build.reshape(stack, (*dims[:axis], math.prod(layer.counts), *dims[axis:]))
    if step.op is Op.SCATTER:
        updated = _scattered(step, target, axis, layer.number())
    else:
        _, update, *given = step.operands
        sizes = update.shape.dims
        starts = list(map(Term, given))
        if len({start.dtype for start in (*starts, layer.number())}) > 1:
            starts = [_clamped(start, whole - size) for start, whole, size in zip(starts, dims, sizes)]
        starts.insert(axis, layer.number())
        widest = max((start.dtype for start in starts), key=lambda dtype: dtype.bits)
        update = build.reshape(update, (*sizes[:axis], 1, *sizes[axis:]))
        updated = build.dynamic_update_slice(target, update, [start.to(widest).node for start in starts])
    return build.inherit(build.reshape(updated, layer.dims), step)


def _scattered(step: Instruction, target: Instruction, axis: int, place: Term) -> Instruction:
    """Each index gets the layer's number as one more component."""
    numbers, indices = step.attrs_as(Scatter), Term(step.operands[1])
    vector = numbers.index_vector_dim
    indices = indices.reshape((*indices.dims, 1)) if vector == indices.rank else indices
    component = place.to(indices.dtype).broadcast((*indices.dims[:vector], 1, *indices.dims[vector + 1 :]))

    def moved(dimensions: Ints) -> Ints:
        return tuple(d + (d >= axis) for d in dimensions)

    numbers = replace(
        numbers,
        inserted_window_dims=tuple(sorted((axis, *moved(numbers.inserted_window_dims)))),
        scatter_dims_to_operand_dims=(axis, *moved(numbers.scatter_dims_to_operand_dims)),
        input_batching_dims=moved(numbers.input_batching_dims),
    )
    joined = concatenate([component, indices], vector)
    return build.scatter([target], joined.node, step.operands[2:], numbers, step.calls[0])
