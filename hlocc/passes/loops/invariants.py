"""Moving what does not change between trips to the side of the loop where it costs least."""

from hlocc.ir import build
from hlocc.ir.attrs import TupleIndex
from hlocc.ir.graph import Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.passes.driver import pass_of, rule
from hlocc.passes.loops.induction import decide_by_counter
from hlocc.passes.loops.sinking import sink_sliced
from hlocc.passes.loops.stacking import stack_products
from hlocc.passes.loops.state import Imports, WhileLoop, restated
from hlocc.passes.relink import relink
from hlocc.passes.safety import is_pure
from hlocc.passes.simplify.tuples import element_of_tuple

_FREE = (Kind.SOURCE, Kind.REINDEX, Kind.STRUCTURE)  # Kernels do these as they load.
_CHEAP = (Kind.ELEMENTWISE, Kind.MOVE)


@rule(Op.GET_TUPLE_ELEMENT)
def unchanged_result(node: Instruction) -> Instruction | None:
    """An element that the body only passes on is, after the loop, what it was before.

    Not if the loop has effects: this may be the element through which `restated` keeps it alive.
    """
    match node:
        case Instruction(_, [Instruction(Op.WHILE, [start], calls=[_, body]) as loop], TupleIndex(index)):
            if loop.has_effect:
                return None
            update = body.root.operands[index] if body.root.op is Op.TUPLE else None
            if update and update.attrs == node.attrs and update.operands == body.parameters and node.shape.is_array:
                return build.element(start, index)
    return None


@rule(Op.WHILE)
def sink_generated(node: Instruction) -> Instruction | None:
    """Constants, iotas and broadcasts are made where they are used, rather than stored and loaded."""
    loop = WhileLoop.of(node)
    if loop is None:
        return None
    values = {
        read: loop.initial[index]
        for read, index in loop.reads.items()
        if loop.is_invariant(index) and _is_generated(loop.initial[index])
    }
    sources = [x.operands[0] for x in values.values() if x.op is Op.BROADCAST]
    carried = dict.fromkeys(x for x in sources if not _is_generated(x) or x.op is Op.BROADCAST)
    return restated(loop, loop.varying(), Imports(values, list(carried))) if values else None


def _is_generated(node: Instruction) -> bool:
    return node.op in (Op.CONSTANT, Op.IOTA, Op.BROADCAST) and node.shape.is_array


@rule(Op.WHILE)
def hoist(node: Instruction) -> Instruction | None:
    """Work on values that never change is done once, before the loop."""
    loop = WhileLoop.of(node)
    if loop is None:
        return None
    worthy = _worth_hoisting(loop)
    roots = [loop.condition.root, *loop.updates, *loop.body.effects]
    hoisted = [x for x in post_order(roots, lambda x: () if x in worthy else x.operands) if x in worthy]
    if not hoisted:
        return None
    outside: dict[Instruction, Instruction] = {}
    for x in post_order(hoisted, lambda x: () if x in loop.reads else x.operands):
        outside[x] = loop.initial[loop.reads[x]] if x in loop.reads else relink(x.replace(after=()), outside)
    values = {x: outside[x] for x in hoisted}
    return restated(loop, loop.varying(), Imports(values, list(values.values())))


def _worth_hoisting(loop: WhileLoop) -> set[Instruction]:
    """The invariant arrays that take work to make, and no more bytes to load than what they are made from."""
    loaded: dict[Instruction, int] = {}  # For each invariant, about how many bytes a kernel loads to have it.
    worthy: set[Instruction] = set()
    for node in (*loop.condition.instructions, *loop.body.instructions):
        if node in loop.reads:
            if loop.is_invariant(loop.reads[node]):
                loaded[node] = node.shape.bytes
        elif all(operand in loaded for operand in node.operands) and _may_run_early(node):
            inputs = sum(loaded[operand] for operand in set(node.operands))
            if node.op is Op.GET_TUPLE_ELEMENT:
                pays = node.operands[0] in worthy
            elif node.op.kind in _CHEAP:
                pays = node.shape.size > 1 and node.shape.bytes <= inputs
            else:
                pays = node.op.kind not in _FREE
            if pays:
                worthy.add(node)
            loaded[node] = node.shape.bytes if pays else min(inputs, node.shape.bytes)
    return {node for node in worthy if node.shape.is_array}


def _may_run_early(node: Instruction) -> bool:
    """Even if the loop makes no trip. An inner loop might never end, and a custom call might fail."""
    return node.op.kind is not Kind.CONTROL and node.op not in (Op.PARAMETER, Op.OPT_BARRIER) and is_pure(node)


LOOP_INVARIANTS = pass_of(
    "loop-invariants",
    [element_of_tuple, unchanged_result, sink_generated, hoist, stack_products, sink_sliced, decide_by_counter],
    "Hoists unchanging work out of loops, and sinks into them what is cheaper made there.",
)
