"""A `select` that leaves most of a large array as it was becomes an update of the rest."""

from hlocc.ir import build
from hlocc.ir.attrs import Comparison, Dims, Iota
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.term import Term
from hlocc.passes.driver import rule
from hlocc.passes.simplify.updates import as_guarded_updates, history
from hlocc.passes.simplify.values import either_way, limits

SMALLEST_BYTES = 2**20  # A select over less costs no more than the launch that an update may need.
FEWEST_POSITIONS = 4


@rule(Op.SELECT)
def update_by_lane(node: Instruction) -> Instruction | None:
    """As `vmap` makes of a `while` or a `cond` that updates an array."""
    return as_guarded_updates(node) if node.shape.bytes >= SMALLEST_BYTES else None


@rule(Op.SELECT)
def update_of_one_position(node: Instruction) -> Instruction | None:
    """`where(arange(n) == i, new, old)`. If `i` is out of range, the window's own flags keep what is there."""
    flag, on_true, on_false = node.operands
    if node.shape.bytes < SMALLEST_BYTES or not (found := _one_position(flag)):
        return None
    direction, axis, position = found
    old = on_false if direction == "EQ" else on_true
    given = history(old)[0]
    if (given.operands[0] if given.op is Op.GET_TUPLE_ELEMENT else given).op is not Op.PARAMETER:
        return None  # What is computed here is written whole anyway.
    window = build.select(*(Term(x).window(axis, position, 1).node for x in node.operands))
    return Term(old).with_window(axis, position, Term(window)).node


def _one_position(flag: Instruction) -> tuple[str, int, Term] | None:
    """The direction of a comparison that singles out a position, its axis, and the position."""
    if flag.op is Op.BROADCAST:
        comparison, axes = flag.operands[0], flag.attrs_as(Dims).dimensions
    else:
        comparison, axes = flag, tuple(range(flag.shape.rank))
    if not isinstance(comparison.attrs, Comparison) or comparison.attrs.direction not in ("EQ", "NE"):
        return None
    for pair in either_way(comparison):
        match pair:
            case Instruction(Op.IOTA, _, Iota(counted)), Instruction(Op.BROADCAST, [position], Dims([])):
                dtype, length = position.shape.dtype, comparison.shape.dims[counted]
                if dtype.is_integer and FEWEST_POSITIONS <= length <= limits(dtype)[1]:
                    return comparison.attrs.direction, axes[counted], Term(position)
    return None
