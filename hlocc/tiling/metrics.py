"""Bytes, flops and estimated time of one launch, for statistics and reports."""

from collections import defaultdict

from hlocc.index.folds import fold_size
from hlocc.ir.graph import Instruction
from hlocc.ir.library_calls import library_routine
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import trip_count
from hlocc.options import Options
from hlocc.tiling.communication import communication
from hlocc.tiling.control.plan import has_control
from hlocc.tiling.cost import LAUNCH_US
from hlocc.tiling.factorisations import library_us
from hlocc.tiling.plan import plan_alike
from hlocc.tiling.region import Region

TAKES_A_PART = {Op.SLICE, Op.DYNAMIC_SLICE, Op.GATHER}
PASSES_A_PART_ON = {
    *(Op.RESHAPE, Op.TRANSPOSE, Op.CONVERT, Op.COPY),
    *(Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.SELECT),
}


def flops(node: Instruction) -> int:
    """Of dots and convolutions. Nothing else counts. A loop of unknown length in a kernel counts as one trip."""
    if node.op not in (Op.FUSION, Op.WHILE, Op.CONDITIONAL):
        return 2 * node.shape.size * fold_size(node) if node.op.kind is Kind.CONTRACTION else 0
    trips = trip_count(node) if node.op is Op.WHILE else None
    callees = node.calls if trips is None else node.calls[1:]
    return (1 if trips is None else trips) * sum(flops(inner) for callee in callees for inner in callee.instructions)


def traffic_bytes(node: Instruction) -> int:
    """Each operand once and the results, but only the part taken of a slice and the part written of an update."""
    if node.op is Op.ASYNC_START:
        node = node.calls[0].root
    if node.op is not Op.FUSION or has_control(node.calls[0]):
        return node.shape.bytes + sum(operand.shape.bytes for operand in set(node.operands))
    region = Region.of_fusion(node)
    written = 0
    for output in region.outputs:
        update = _update_in_place(region, output)
        written += min(update.shape.bytes, output.shape.bytes) if update else output.shape.bytes
    return written + round(sum(fraction * source.shape.bytes for source, fraction in fractions_read(region).items()))


def fractions_read(region: Region) -> dict[Instruction, float]:
    """Of each input."""
    needed: dict[Instruction, float] = defaultdict(float)
    for output in region.outputs:
        needed[output] += _update_in_place(region, output) is None
    for user in reversed(region.nodes):
        for position, operand in enumerate(user.operands):
            needed[operand] += _fraction(user, position, min(needed[user], 1))
    return {source: min(needed[source], 1) for source in region.inputs}


def _update_in_place(region: Region, output: Instruction) -> Instruction | None:
    if output.op in (Op.DYNAMIC_UPDATE_SLICE, Op.SCATTER) and region.input_behind(output.operands[0]):
        return output.operands[1 if output.op is Op.DYNAMIC_UPDATE_SLICE else 2]
    return None


def _fraction(user: Instruction, position: int, of_user: float) -> float:
    size = user.operands[position].shape.size
    if user.op in PASSES_A_PART_ON or (position == 0 and user.op is Op.DYNAMIC_UPDATE_SLICE):
        return of_user
    if position == 0 and user.op in TAKES_A_PART:
        return of_user * user.shape.size / size
    if position == 0 and user.op is Op.SCATTER:
        return of_user + user.operands[2].shape.size / size
    return 1


def estimate_us(node: Instruction, options: Options) -> float:
    if node.op is Op.FUSION:
        return plan_alike(node, options).us
    if exchange := communication(node, options.target):
        return exchange.us
    if routine := library_routine(node):
        first, (batch, *last) = node.operands[0].shape, node.operands[-1].shape.dims
        return library_us(routine, first.dtype, batch, first.size // batch, min(last), options.target)
    return LAUNCH_US + traffic_bytes(node) / options.target.bytes_per_us
