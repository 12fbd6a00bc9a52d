"""Stepping a loop's counter with no launch of its own.

The next count cannot be written over the old one while kernels still read that. So the kernel that computes it also
saves the old count, and the trip's last kernel reads the saved one and writes the next where the loop expects it.
"""

from dataclasses import replace

from hlocc.ir import build
from hlocc.ir.attrs import Fusion
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import CUBLAS, LOOP, is_marked
from hlocc.ir.rewrite import relinked
from hlocc.lowering.dataflow import Dataflow
from hlocc.options import Options
from hlocc.tiling.cost import LAUNCH_US
from hlocc.tiling.plan import plan_alike
from hlocc.tiling.schedule import Refusal


def with_counter_delivered(flow: Dataflow, result: int, options: Options) -> Computation | None:
    """The ordered computation, in which a scalar result no longer needs a copy. None if its kernels cannot help."""
    computation, count, home = flow.computation, flow.results[result], flow.convention.homes.get(result)
    if count is None or home is None or count.shape.dims or len(computation.results) != len(flow.results):
        return None
    first, last = count.node, next(node for node in reversed(computation.instructions) if flow.reads[node])
    old = next((operand for operand in first.operands if flow.trees[operand] is flow.parameters[home]), None)
    if old is None or first is last or computation.root.op is not Op.TUPLE:
        return None
    if computation.root.operands[result].shape != count.shape:  # It is reshaped on its way out.
        return None
    if not (_can_grow(computation, first) and _can_grow(computation, last)):
        return None
    if any(flow.trees[operand] is flow.trees[old] and operand.shape != old.shape for operand in last.operands):
        return None

    new: dict[Instruction, Instruction] = {}
    instructions: list[Instruction] = []

    def grow(node: Instruction, fusion: Instruction, extra: Instruction) -> list[Instruction]:
        grown = _also_copying(fusion, extra)
        if plan_alike(grown, options).us > plan_alike(node, options).us + LAUNCH_US / 2:
            raise Refusal("a copy is cheaper")
        results = [part.replace(name=f"{node.name}.{i}") for i, part in enumerate(build.elements(grown))]
        new[node] = grown if node.shape.is_tuple else results[0]
        instructions.extend([grown, *results])
        return results

    try:
        for node in computation.instructions:
            current = relinked(node, new)
            if node is first:
                *early, saved = grow(node, current, new.get(old, old))
            elif node is last:
                pairs = zip(node.operands, current.operands)
                operands = tuple(saved if flow.trees[before] is flow.trees[old] else now for before, now in pairs)
                following = early[flow.leaves(first).index(count)]
                *_, delivered = grow(node, current.replace(operands=operands), following)
            elif node is not computation.root:
                new[node] = current
                instructions.append(current)
    except Refusal:
        return None
    root = relinked(computation.root, new)
    root = root.replace(operands=(*root.operands[:result], delivered, *root.operands[result + 1 :]))
    return replace(computation, root=root, instructions=(*instructions, root))


def _can_grow(computation: Computation, node: Instruction) -> bool:
    if node.op is not Op.FUSION or is_marked(node, CUBLAS) or is_marked(node, LOOP):
        return False
    return not node.shape.is_tuple or all(user.op is Op.GET_TUPLE_ELEMENT for user in computation.users[node])


def _also_copying(fusion: Instruction, array: Instruction) -> Instruction:
    """With a copy of the array as one more result."""
    (body,), record = fusion.calls, fusion.attrs_as(Fusion)
    operands, parameters = fusion.operands, body.parameters
    if array not in operands:
        parameters += (build.parameter(len(operands), array.shape, f"{array.name}.in"),)
        operands += (array,)
    copy = build.elementwise(Op.COPY, parameters[operands.index(array)]).replace(name=f"copy.{array.name}")
    root = build.tuple_([*body.results, copy])
    aliases = tuple(replace(alias, output=alias.output or (0,)) for alias in record.output_to_operand_aliasing)
    grown = Computation.of(body.name, parameters, root)
    return fusion.replace(
        operands=operands, attrs=replace(record, output_to_operand_aliasing=aliases), shape=root.shape, calls=(grown,)
    )
