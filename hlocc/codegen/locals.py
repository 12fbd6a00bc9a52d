"""Arrays in a thread's registers. An index that is known only at run time chooses among them by selects."""

import math
from collections.abc import Callable

from hlocc.codegen.builder import Value
from hlocc.codegen.indices import Indices
from hlocc.codegen.tile import Point, Tile, registers
from hlocc.index.expr import Expr


def pick(indices: Indices, element: Callable[[int], Value], size: int, slot: Expr) -> Tile[Value]:
    """It is arbitrary where the slot is out of range."""

    def picked(point: Point) -> Value:
        computed, constant = indices.split(slot, point)
        step = math.gcd(*(scale for _, scale in computed.terms)) or 1
        reachable = range(computed.lo + constant, min(computed.hi + constant + 1, size), step)
        first, *others = [i for i in range(max(reachable.start, 0), reachable.stop) if i in reachable] or [0]
        result = element(first)
        for i in others:
            result = indices.value(computed, point).eq(i - constant).select(element(i), result)
        return result

    return Tile.of(registers([slot]), picked)
