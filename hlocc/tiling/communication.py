"""The cost model of communication: a latency, and the bytes that each rank sends over its link."""

from hlocc.ir.attrs import Collective
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.support.frozen import frozen
from hlocc.target import Target

START_US = 10.0
STEP_US = 1.0  # For each doubling of the group.


@frozen
class Communication:
    op: Op
    ranks: int  # In a group.
    sent_bytes: int  # By each of them.
    us: float


def communication(node: Instruction, target: Target) -> Communication | None:
    """What an instruction of an optimised module sends to other ranks, if anything, as a ring would send it."""
    if node.op is Op.ASYNC_START:
        node = node.calls[0].root
    if not isinstance(node.attrs, Collective) and node.op is not Op.SEND:
        return None
    groups = node.attrs.replica_groups if isinstance(node.attrs, Collective) else ()
    ranks = max(map(len, groups), default=2)
    given = sum(operand.shape.bytes for operand in node.operands)
    others = (ranks - 1) / ranks
    shares = {Op.ALL_REDUCE: 2 * others, Op.ALL_GATHER: ranks - 1, Op.REDUCE_SCATTER: others, Op.ALL_TO_ALL: others}
    sent = round(given * shares.get(node.op, 1))
    latency = START_US + STEP_US * (ranks - 1).bit_length()
    return Communication(node.op, ranks, sent, latency + sent / target.link_bytes_per_us)
