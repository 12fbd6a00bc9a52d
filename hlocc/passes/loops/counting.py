"""Finding how often a loop runs."""

import operator

from hlocc.ir.attrs import Comparison
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.queries import trip_count, with_trip_count
from hlocc.ir.rewrite import map_computations, rebuild
from hlocc.options import Options
from hlocc.passes.driver import pass_of, rule
from hlocc.passes.loops.state import WhileLoop
from hlocc.passes.manager import Pass
from hlocc.passes.safety import is_pure
from hlocc.passes.simplify.values import MIRRORED, either_way, limits, number


def forget_trip_counts(module: Module, options: Options) -> Module:
    """A count in the input may be wrong, as some in XLA's tests are. The condition says what a loop means."""

    def unmarked(node: Instruction) -> Instruction | None:
        if node.op is not Op.WHILE or trip_count(node) is None:
            return None
        return node.replace(extras=tuple(pair for pair in node.extras if pair[0] != "backend_config"))

    def has_mark(computation: Computation) -> bool:
        return any(map(unmarked, computation.callers))

    return map_computations(module, lambda c: rebuild(c, unmarked) if has_mark(c) else c)


@rule(Op.WHILE)
def count_trips(node: Instruction) -> Instruction | None:
    trips = proven_trips(node)
    return None if trips is None or trips == trip_count(node) else with_trip_count(node, trips)


def proven_trips(node: Instruction) -> int | None:
    """None also if the condition has an effect, since a counted loop does not run its condition."""
    loop = WhileLoop.of(node)
    return _trips(loop) if loop and all(map(is_pure, loop.condition.instructions)) else None


def _trips(loop: WhileLoop) -> int | None:
    match loop.condition.root:
        case Instruction(Op.COMPARE, [a, b], Comparison(direction)) if a.shape.dtype.is_integer:
            trips = _trips_until(loop, a, direction, b)
            return _trips_until(loop, b, MIRRORED[direction], a) if trips is None else trips
    return 0 if number(loop.condition.root) == 0 else None


def _trips_until(loop: WhileLoop, counter: Instruction, direction: str, limit: Instruction) -> int | None:
    if counter not in loop.reads:
        return None
    index = loop.reads[counter]
    start, stop, step = _integer(loop.initial[index]), fixed_integer(loop, limit), counter_step(loop, index)
    if start is None or stop is None:
        return None
    holds = getattr(operator, direction.lower())
    if not holds(start, stop):
        return 0
    if not step:
        return None
    # The comparison can only turn false where the counter reaches or passes the limit.
    reached = max((stop - start) // step, 0)
    low, high = limits(counter.shape.dtype)
    for trips in (reached, reached + 1):
        last = start + trips * step
        if low <= last <= high and not holds(last, stop):
            return trips
    return None


def counter_step(loop: WhileLoop, index: int) -> int | None:
    update = loop.updates[index]
    match update:
        case Instruction(Op.ADD):
            return next(
                (fixed_integer(loop, step) for x, step in either_way(update) if loop.reads.get(x) == index), None
            )
        case Instruction(Op.SUBTRACT, [x, amount]) if loop.reads.get(x) == index:
            step = fixed_integer(loop, amount)
            return None if step is None else -step
    return None


def fixed_integer(loop: WhileLoop, node: Instruction) -> int | None:
    """The value of a constant, or of an element of the state that starts as one and never changes."""
    if node in loop.reads and loop.is_invariant(loop.reads[node]):
        return _integer(loop.initial[loop.reads[node]])
    return _integer(node)


def _integer(node: Instruction) -> int | None:
    value = number(node)
    return None if value is None else int(value)


FORGET_TRIP_COUNTS = Pass("forget-trip-counts", forget_trip_counts, "Drops the trip counts that the input claims.")
COUNT_TRIPS = pass_of("count-trips", [count_trips], "Marks each loop whose counter fixes how often it runs.")
