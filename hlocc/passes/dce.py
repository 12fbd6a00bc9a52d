"""Dead code elimination."""

from hlocc.ir import build
from hlocc.ir.attrs import TupleIndex
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import map_computations, rebuild
from hlocc.options import Options
from hlocc.passes.driver import apply_rules
from hlocc.passes.loops.state import Imports, WhileLoop, restated
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.simplify.tuples import element_of_tuple


def eliminate_dead(module: Module, options: Options) -> Module:
    module = map_computations(module, _without_dead_instructions)
    # What an outer loop drops may be the last use of something in an inner one.
    while (slimmer := map_computations(module, _without_dead_state)) is not module:
        module = apply_rules(slimmer, [element_of_tuple], options)
    return module


def _without_dead_instructions(computation: Computation) -> Computation:
    live = computation.ending_in(computation.root, computation.effects)
    if len(live.instructions) == len(computation.instructions):
        return computation
    note_fired("dead_instructions")
    return live


def _without_dead_state(computation: Computation) -> Computation:
    if Op.WHILE not in computation.ops:
        return computation
    # `rebuild` offers copies, in the same order, so what each loop must give is found first.
    used = _used_elements(computation)
    results = iter([used.get(node) for node in computation.callers if node.op is Op.WHILE])

    def slim(node: Instruction) -> Instruction | None:
        if node.op is not Op.WHILE or (wanted := next(results)) is None or not (loop := WhileLoop.of(node)):
            return None
        if len(loop.needed(wanted)) == len(loop.updates):
            return None
        note_fired("dead_loop_state")
        return build.inherit(restated(loop, wanted, Imports()), node)

    return rebuild(computation, slim)


def _used_elements(computation: Computation) -> dict[Instruction, set[int]]:
    """What is needed of each value that is not used as a whole. Users come first, so a chain of loops is one walk."""
    whole = {computation.root}
    parts: dict[Instruction, set[int]] = {node: set() for node in computation.effects}
    for node in reversed(computation.instructions):
        if node in whole:
            parts.pop(node, None)
        elif node not in parts:
            continue
        whole.update(node.after)
        if isinstance(node.attrs, TupleIndex):
            parts.setdefault(node.operands[0], set()).add(node.attrs.index)
        elif node.op is Op.TUPLE and node in parts:
            whole.update(node.operands[index] for index in parts[node])
        elif node.op is Op.WHILE and node in parts and (loop := WhileLoop.of(node)):
            parts.setdefault(node.operands[0], set()).update(loop.needed(parts[node]))
        else:
            whole.update(node.operands)
    return parts


DCE = Pass("dce", eliminate_dead, "Removes instructions, and elements of a loop's state, that nothing needs.")
