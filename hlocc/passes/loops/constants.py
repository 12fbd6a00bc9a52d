"""A kernel reads a large constant from memory, so a loop that becomes one is handed its constants from outside."""

from collections.abc import Mapping

from hlocc.ir import build
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import trip_count, with_trip_count
from hlocc.ir.shapes import Shape
from hlocc.tiling.control.nest import is_literal


def large_constants(node: Instruction) -> list[Instruction]:
    """Those in a loop or a conditional, at any depth."""
    found = []
    for callee in node.calls if node.op in (Op.WHILE, Op.CONDITIONAL) else ():
        for inner in callee.instructions:
            is_large = inner.op is Op.CONSTANT and inner.shape.is_array and not is_literal(inner)
            found += [inner] if is_large else large_constants(inner)
    return list(dict.fromkeys(found))


def with_constants_passed(node: Instruction, values: Mapping[Instruction, Instruction]) -> Instruction:
    """The result of a loop or a conditional that is given a value for each of its large constants."""
    constants = large_constants(node)
    if not constants:
        return node

    def given(argument: Instruction) -> Instruction:
        return build.tuple_([argument, *(values[constant] for constant in constants)])

    def taking(old: Computation, shape: Shape, *, hands_on: bool = False) -> Computation:
        def result(parameter: Instruction) -> Instruction:
            argument, *passed = build.elements(parameter)
            new = {old.parameters[0]: argument, **dict(zip(constants, passed))}
            for inner in old.instructions:
                if inner not in new:
                    new[inner] = with_constants_passed(inner.with_inputs(tuple(new[x] for x in inner.operands)), new)
            return build.tuple_([new[old.root], *passed]) if hands_on else new[old.root]

        return build.computation(old.name, [shape], result)

    if node.op is Op.CONDITIONAL:
        arguments = [given(argument) for argument in node.operands[1:]]
        branches = [taking(branch, argument.shape) for branch, argument in zip(node.calls, arguments)]
        return build.conditional(node.operands[0], arguments, branches).replace(name=node.name)
    start, (condition, body) = given(node.operands[0]), node.calls
    loop = build.while_(start, taking(condition, start.shape), taking(body, start.shape, hands_on=True))
    trips = trip_count(node)
    return build.element((loop if trips is None else with_trip_count(loop, trips)).replace(name=node.name), 0)
