"""Writing `copy` instructions into an ordered computation."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from hlocc.ir import build
from hlocc.ir.attrs import TupleIndex
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import relinked

SMALL_BYTES = 2**20  # Such a copy takes less time than its launch.
FEWEST_GATHERED = 2
MOST_GATHERED = 128


def with_copied_leaves(node: Instruction, leaves: Collection[int], emitted: list[Instruction]) -> Instruction:
    """The node's value with copies in place of the given leaves. The instructions that this takes join `emitted`."""
    indices = [index for number, (index, _) in enumerate(node.shape.leaves()) if number in leaves]
    paths = {index[:length] for index in indices for length in range(len(index) + 1)}

    def emit(new: Instruction) -> Instruction:
        emitted.append(new)
        return new

    def element(whole: Instruction, i: int) -> Instruction:
        if whole.op is Op.TUPLE:
            return whole.operands[i]
        shape = whole.shape.elements[i]
        return emit(Instruction(Op.GET_TUPLE_ELEMENT, (whole,), TupleIndex(i), shape=shape, name=f"{whole.name}.{i}"))

    def copied(part: Instruction, index: tuple[int, ...]) -> Instruction:
        if index not in paths:
            return part
        if not part.shape.is_tuple:
            return emit(Instruction(Op.COPY, (part,), shape=part.shape, name=f"copy.{part.name}", span=part.span))
        parts = tuple([copied(element(part, i), (*index, i)) for i in range(len(part.shape.elements))])
        return emit(Instruction(Op.TUPLE, parts, shape=part.shape, name="tuple"))

    return copied(node, ())


def with_copied_results(computation: Computation, results: Collection[int], *, gather: bool = False) -> Computation:
    """The copies come last. With `gather`, many small ones share a launch."""
    added: list[Instruction] = []
    with_copied_leaves(computation.root, set(results), added)
    if gather:
        added = _gathered(added)
    return _ordered(computation, [*computation.instructions, *added], added[-1])


def _gathered(added: list[Instruction]) -> list[Instruction]:
    small = [node for node in added if node.op is Op.COPY and node.shape.bytes <= SMALL_BYTES]
    if len(small) < FEWEST_GATHERED:
        return added
    gathered = [node for node in added if node.op is Op.GET_TUPLE_ELEMENT]
    new = {node: node for node in gathered}
    for first in range(0, len(small), MOST_GATHERED):
        copies = small[first : first + MOST_GATHERED]
        body = build.computation("copies", [node.shape for node in copies], _copy_each)
        fusion = build.fusion([node.operands[0] for node in copies], body).replace(name="copies")
        new |= {node: build.element(fusion, i).replace(name=node.name) for i, node in enumerate(copies)}
        gathered += [fusion, *(new[node] for node in copies)]
    for node in added:
        if node not in new:
            new[node] = relinked(node, new)
            gathered.append(new[node])
    return gathered


def _copy_each(*arrays: Instruction) -> Instruction:
    return build.tuple_(build.elementwise(Op.COPY, array) for array in arrays)


def with_changes(
    computation: Computation,
    copied_operands: Mapping[Instruction, Mapping[int, Collection[int]]],
    callees: Mapping[Instruction, tuple[Computation, ...]],
) -> Computation:
    """The computation with new callees, and with copies of operands' leaves just before their users."""
    new: dict[Instruction, Instruction] = {}
    instructions: list[Instruction] = []
    for node in computation.instructions:
        current = relinked(node, new) if new else node
        if copies := copied_operands.get(node):
            added: list[Instruction] = []
            operands = [with_copied_leaves(x, copies.get(i, ()), added) for i, x in enumerate(current.operands)]
            if node.op is Op.WHILE and node.shape.is_tuple:  # Its counter's copy shares a launch with the others.
                added = _gathered(added)
                operands = added[-1:]
            instructions += added
            current = current.replace(operands=tuple(operands))
        if node in callees:
            current = current.replace(calls=callees[node])
        if current is not node:
            new[node] = current
        instructions.append(current)
    return _ordered(computation, instructions, new.get(computation.root, computation.root))


def _ordered(computation: Computation, instructions: list[Instruction], root: Instruction) -> Computation:
    """Drops the tuples that were rebuilt with copies in them."""
    needed = {root}
    kept = []
    for node in reversed(instructions):
        if node in needed or node.op is not Op.TUPLE:
            needed.update(node.operands + node.after)
            kept.append(node)
    return replace(computation, root=root, instructions=tuple(reversed(kept)))
