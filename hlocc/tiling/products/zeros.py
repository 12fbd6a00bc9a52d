"""Operands that a select makes zero outside some bounds. A copy leaves such zeros by itself, and a step of k in which
both operands have only those can be left out."""

from hlocc.index.expr import Expr, Within
from hlocc.index.moves import Access
from hlocc.ir.ops import Op
from hlocc.ir.queries import constant_array
from hlocc.tiling.products.comparisons import Comparisons
from hlocc.tiling.region import Region

MOST_COMPARISONS = 4


def zeroing(region: Region, operand: Access) -> tuple[Access, list[Expr]] | None:
    """If it is `select(flag, kept, 0)` and the flag means that no margin is negative: `kept`, and those margins."""
    comparisons = Comparisons(region)
    op, _, operands = comparisons.operation(operand)
    if op is not Op.SELECT:
        return None
    flag, kept, other = operands
    fill, zero, _ = comparisons.operation(other)
    if fill is not Op.CONSTANT or not is_zero_bits(zero):
        return None
    flags, margins = [flag], []
    for flag in flags:
        op, flag, sides = comparisons.operation(flag)
        if op is Op.AND and len(flags) < 2 * MOST_COMPARISONS:
            flags += sides
        elif op is Op.COMPARE and (found := comparisons.inequality(flag, *sides, outcome=True)) and found.exact:
            margins.append(found.margin)
        else:
            return None
    return kept, margins


def is_zero_bits(element: Access) -> bool:
    value = constant_array(element.node) if element.node.op is Op.CONSTANT else None
    return value is not None and not any(value.tobytes())


def as_guards(margins: list[Expr]) -> tuple[Within, ...]:
    return tuple(Within.of(margin, max(margin.hi, 0) + 1) for margin in margins if margin.lo < 0)
