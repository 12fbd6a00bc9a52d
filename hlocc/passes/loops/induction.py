"""The integers of a counted loop's body that change by the same amount on every trip."""

import operator
from typing import NamedTuple

from hlocc.ir import build
from hlocc.ir.attrs import Comparison
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import rebuild_from_originals
from hlocc.passes.driver import rule
from hlocc.passes.loops.counting import counter_step, fixed_integer, proven_trips
from hlocc.passes.loops.state import WhileLoop
from hlocc.passes.simplify.values import limits, number


class Course(NamedTuple):
    """A value on the first trip and on the last. It goes from one to the other in equal steps, and never wraps."""

    first: int
    last: int


def courses(loop: WhileLoop, trips: int) -> dict[Instruction, Course]:
    known: dict[Instruction, Course] = {}
    for node in loop.body.instructions:
        if not (node.shape.is_array and node.shape.size == 1 and node.shape.dtype.is_integer):
            continue
        if (value := fixed_integer(loop, node)) is not None:
            course: Course | None = Course(value, value)
        elif node in loop.reads:
            start, step = number(loop.initial[loop.reads[node]]), counter_step(loop, loop.reads[node])
            course = None if start is None or step is None else Course(int(start), int(start) + (trips - 1) * step)
        else:
            course = _course(node, known) if all(x in known for x in node.operands) else None
        low, high = limits(node.shape.dtype)
        if course and low <= min(course) and max(course) <= high:
            known[node] = course
    return known


def _course(node: Instruction, known: dict[Instruction, Course]) -> Course | None:
    match node.op, [known[operand] for operand in node.operands]:
        case Op.RESHAPE | Op.CONVERT, [a]:
            return a
        case Op.ADD, [a, b]:
            return Course(a.first + b.first, a.last + b.last)
        case Op.SUBTRACT, [a, b]:
            return Course(a.first - b.first, a.last - b.last)
        case Op.MULTIPLY, [a, b] if a.first == a.last or b.first == b.last:
            return Course(a.first * b.first, a.last * b.last)
        case Op.CLAMP, [low, a, high] if max(low) <= min(a) and max(a) <= min(high):
            return a
    return None


@rule(Op.WHILE)
def decide_by_counter(node: Instruction) -> Instruction | None:
    """Drops the tests of an index that every trip passes, such as JAX's for a negative one."""
    loop = WhileLoop.of(node)
    if loop is None or loop.body.ops.isdisjoint((Op.COMPARE, Op.CLAMP)) or not (trips := proven_trips(node)):
        return None
    known = courses(loop, trips)

    def decided(original: Instruction, current: Instruction) -> Instruction | None:
        match original:
            case Instruction(Op.CLAMP) if original in known:
                return current.operands[1]
            case Instruction(Op.SELECT, [flag, _, _]) if (outcome := _outcome(flag, known)) is not None:
                return current.operands[1 if outcome else 2]
        outcome = _outcome(original, known)
        return None if outcome is None else build.inherit(build.full(outcome, current.shape), current)

    body = rebuild_from_originals(loop.body, decided)
    return None if body is loop.body else node.replace(calls=(loop.condition, body))


def _outcome(node: Instruction, known: dict[Instruction, Course]) -> bool | None:
    """Of a comparison, if it is the same on every trip."""
    match node:
        case Instruction(Op.COMPARE, [a, b], Comparison(direction)) if a in known and b in known:
            first, last = (x - y for x, y in zip(known[a], known[b]))
            between = [0] if first * last < 0 else []
            outcomes = {getattr(operator, direction.lower())(difference, 0) for difference in (first, *between, last)}
            return outcomes.pop() if len(outcomes) == 1 else None
    return None
