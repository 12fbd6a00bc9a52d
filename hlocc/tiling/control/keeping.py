"""Which arrays of a nest are computed once and kept. The rest are computed wherever they are needed."""

import math
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from hlocc.index.folds import FOLDS, fold_size
from hlocc.ir.attrs import Comparison
from hlocc.ir.graph import Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import scalar_constant
from hlocc.tiling.control.nest import Carried, Nest, Repetition
from hlocc.tiling.control.split import Batch
from hlocc.tiling.cost import instructions_of

MOST_PLACES = 4  # At which an array is computed afresh, however cheap it is.
KEEPING_INSTRUCTIONS = 3  # For an element to go through shared memory.
LONGEST_CHECKED = 2**20  # Trips.


def is_compulsory(node: Instruction) -> bool:
    """A fold is, so that its terms are added up in one order only."""
    return node.op.kind in FOLDS or node.op is Op.GET_TUPLE_ELEMENT


def worth_keeping(nest: Nest, batch: Batch, members: int, in_registers: int, in_memory: int) -> set[Instruction]:
    """Of arrays of at most so many elements."""
    nodes = nest.region.inputs + nest.region.nodes
    sizes = {node: math.prod(batch.dims(node, members)) for node in nodes}
    effort: dict[Instruction, int] = {}  # Instructions for an element, if only small arrays are kept.
    for node in nodes:
        is_at_hand = node.op is Op.PARAMETER or is_compulsory(node)
        behind = sum(effort[x] if sizes[x] > in_registers else 0 for x in set(node.operands))
        effort[node] = 1 if is_at_hand else min(instructions_of(node) + behind, 100)

    # For each array, the places that would compute it, each with how many elements and how deep in loops.
    places: dict[Instruction, dict[Hashable, tuple[int, int]]] = defaultdict(dict)
    for value, parameter in nest.flows:
        depth = max(nest.depth[value], nest.depth[parameter] - (parameter not in _updated_by(nest, value)))
        places[value][batch.dims(parameter), depth] = sizes[parameter], depth
    for node in (*nest.region.outputs, *nest.conditions):
        places[node]["end", node] = sizes[node], nest.depth[node]

    kept = set()
    for node in reversed(nodes):
        size, own = sizes[node], places.pop(node, {})
        is_repeated = any(depth > nest.depth[node] for _, depth in own.values())
        if node.op is Op.PARAMETER:
            keeps = node not in nest.region and is_repeated and size <= in_registers
        elif not node.operands or node.op.kind is Kind.REINDEX:
            keeps = False
        elif size <= in_registers:
            keeps = is_repeated or len(own) > 1 or any(count > size for count, _ in own.values())
        else:
            again = sum(count for count, _ in own.values()) * (MOST_PLACES if is_repeated else 1) - size
            pays = again * (effort[node] - 1) > KEEPING_INSTRUCTIONS * size and effort[node] > KEEPING_INSTRUCTIONS
            keeps = size <= in_memory and (pays or len(own) > MOST_PLACES)
        if keeps or is_compulsory(node):
            kept.add(node)
            own = {node: (size, nest.depth[node])}
        for position, operand in enumerate(node.operands):
            for place, (count, depth) in own.items():
                if node.op.kind is Kind.ELEMENTWISE:
                    places[operand][place] = count, depth
                elif len(places[operand]) <= MOST_PLACES or depth > nest.depth[operand]:
                    count = count * fold_size(node) if node.op.kind in FOLDS else count
                    places[operand][hash((place, node, position))] = count, depth
    return kept


def _updated_by(nest: Nest, value: Instruction) -> list[Instruction]:
    return [x.current for loop in nest.loops for x in loop.state if x.update is value]


def updates_a_window(nest: Nest, x: Carried) -> bool:
    update = x.update
    return update.op is Op.DYNAMIC_UPDATE_SLICE and update.operands[0] is x.current and len(nest.users[update]) == 1


def is_stack(nest: Nest, x: Carried) -> bool:
    """Whether the loop only adds to it and it is an output, so that it can be written straight to memory."""
    is_only_written = set(nest.users[x.current]) == {x.update, x.final} and x.update.operands.count(x.current) == 1
    is_only_output = not nest.users[x.final] and nest.region.outputs.count(x.final) == 1
    return updates_a_window(nest, x) and is_only_written and is_only_output


def is_filled(loop: Repetition, stack: Carried) -> bool:
    """Whether the trips write all of a stack, so that its initial value does not matter."""
    target, update, *starts = stack.update.operands
    short = [d for d, size in enumerate(target.shape.dims) if update.shape.dims[d] < size]
    if len(short) != 1 or update.shape.dims[short[0]] != 1 or not 0 < (loop.trips or 0) <= LONGEST_CHECKED:
        return False
    positions = _on_each_trip(loop, starts[short[0]])
    return positions is not None and np.array_equal(np.unique(positions), np.arange(target.shape.dims[short[0]]))


def _on_each_trip(loop: Repetition, root: Instruction) -> np.ndarray | None:
    """The values of a scalar that follows from counters alone."""
    values: dict[Instruction, np.ndarray] = {}
    for x in loop.state:
        if x.update.op is Op.ADD and x.update.operands[0] is x.current and x.current.shape.dtype.is_integer:
            first, step = scalar_constant(x.initial), scalar_constant(x.update.operands[1])
            if first is not None and step is not None and not x.current.shape.dims:
                values[x.current] = first + step * np.arange(loop.trips or 0).astype(step.dtype)
    for node in post_order([root], lambda node: node.operands):
        match node.op, node.attrs, [values[x] for x in node.operands if x in values]:
            case Op.CONSTANT, _, _ if (value := scalar_constant(node)) is not None:
                values[node] = value.reshape(1)
            case Op.ADD, _, [a, b]:
                values[node] = a + b
            case Op.SUBTRACT, _, [a, b]:
                values[node] = a - b
            case Op.COMPARE, Comparison("LT"), [a, b] if a.dtype.kind in "iu":
                values[node] = a < b
            case Op.SELECT, _, [flag, a, b]:
                values[node] = np.where(flag, a, b)
    return values.get(root)
