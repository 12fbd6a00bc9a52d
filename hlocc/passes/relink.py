"""Giving an instruction new operands, whose layouts may differ from those of the old."""

from collections.abc import Mapping

from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import relinked


def relink(node: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction:
    """As `relinked`, and a bitcast keeps its meaning. It alone reads a layout, so passes need not keep any other."""
    current = relinked(node, new)
    if current is node or node.op is not Op.BITCAST:
        return current
    [before], [now] = node.operands, current.operands
    if now.shape.minor_to_major == before.shape.minor_to_major:
        return current
    return current.replace(operands=(Instruction(Op.COPY, (now,), shape=before.shape, span=node.span),))
