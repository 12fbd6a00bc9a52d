"""Updates that are worth making in place. Whatever else reads the old array must then run first, or it is copied."""

from collections.abc import Collection

from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Op
from hlocc.ir.queries import without_reshapes

SMALLEST_BYTES = 2**16  # To copy a smaller array costs no more than the launch that keeping the order may cost.
MOST_READERS = 16  # Among more, one copy matters little, and their order would take long to keep.
_UPDATES = (Op.DYNAMIC_UPDATE_SLICE, Op.SCATTER)
_NOT_IN_MEMORY = (Op.BROADCAST, Op.IOTA, Op.CONSTANT, Op.SLICE)


def contested_updates(computation: Computation) -> dict[Instruction, Instruction]:
    """For each large array that is updated and has other readers too, its last update."""
    found = {}
    for node in computation.instructions:
        if node.op in _UPDATES and node.shape.is_array and node.shape.bytes >= SMALLEST_BYTES:
            target = without_reshapes(node.operands[0])
            if target.op not in _NOT_IN_MEMORY and 1 < len(readers_of(target, computation)) <= MOST_READERS:
                found[target] = node
    return found


def readers_of(array: Instruction, computation: Computation) -> list[Instruction]:
    """Its users, seen through reshapes."""

    def users(node: Instruction) -> list[Instruction]:
        return computation.users[node] if node is array or node.op is Op.RESHAPE else []

    return [node for node in post_order(users(array), users) if node.op is not Op.RESHAPE]


def updates_of_state(computation: Computation, borrowed: Collection[Instruction]) -> set[Instruction]:
    """The updates of a loop's state or a donated parameter. One that is not made in place is followed by a copy."""
    if Op.DYNAMIC_UPDATE_SLICE not in computation.ops:
        return set()
    found = {node for node in computation.parameters if node not in borrowed}
    for node in computation.instructions:
        if node.op in (Op.GET_TUPLE_ELEMENT, Op.RESHAPE, *_UPDATES) and node.operands[0] in found:
            found.add(node)
    return {node for node in found if node.op is Op.DYNAMIC_UPDATE_SLICE}
