"""Dead code elimination."""

from dataclasses import replace

from hlocc.ir import build
from hlocc.ir.attrs import TupleIndex
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import map_computations, rebuild
from hlocc.options import Options
from hlocc.passes.driver import apply_rules
from hlocc.passes.loops.state import Imports, Loop, restated
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.simplify.tuples import element_of_tuple


def eliminate_dead(module: Module, options: Options) -> Module:
    module = map_computations(module, _without_dead_instructions)
    # What an outer loop drops may be the last use of something in an inner one.
    while (slimmer := map_computations(module, _without_dead_state)) is not module:
        module = apply_rules(slimmer, [element_of_tuple], options)
    return module


def _without_dead_instructions(computation: Computation) -> Computation:
    live = Computation.of(computation.name, computation.parameters, computation.root, computation.effects)
    if len(live.instructions) == len(computation.instructions):
        return computation
    note_fired("dead_instructions")
    return replace(live, extras=computation.extras)


def _without_dead_state(computation: Computation) -> Computation:
    # `rebuild` offers copies, so the users of each loop are found first. It keeps the order.
    loops = [node for node in computation.callers if node.op is Op.WHILE]
    results = iter([_used_elements(node, computation) for node in loops])

    def slim(node: Instruction) -> Instruction | None:
        if node.op is not Op.WHILE or (used := next(results)) is None or not (loop := Loop.of(node)):
            return None
        if len(loop.needed(used)) == len(loop.updates):
            return None
        note_fired("dead_loop_state")
        return build.inherit(restated(loop, used, Imports()), node)

    return rebuild(computation, slim) if loops else computation


def _used_elements(node: Instruction, computation: Computation) -> list[int] | None:
    """None if the value is used as a whole."""
    users = computation.users[node]
    if node is computation.root or any(user.op is not Op.GET_TUPLE_ELEMENT for user in users):
        return None
    return [user.attrs_as(TupleIndex).index for user in users]


DCE = Pass("dce", eliminate_dead, "Removes instructions, and elements of a loop's state, that nothing needs.")
