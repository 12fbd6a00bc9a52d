"""The cheapest way to run a fusion that has a loop or a conditional."""

import math
from collections.abc import Iterator

from hlocc.index.digits import power_of_two_above
from hlocc.index.folds import FOLDS
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.support.frozen import frozen
from hlocc.target import MAX_GRID, WARP_SIZE, Target
from hlocc.tiling.control.keeping import is_stack
from hlocc.tiling.control.nest import Nest, nest_of
from hlocc.tiling.control.planner import COPIED_ELEMENTS, THREAD_ELEMENTS, TILE_ELEMENTS, Crew, NestPlanner
from hlocc.tiling.control.pricing import price_inside
from hlocc.tiling.control.split import Batch, batches
from hlocc.tiling.cost import Estimate
from hlocc.tiling.lines import MOST_THREADS, USUAL_THREADS
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Refusal, Schedule

MAX_CODE_SIZE = 40_000  # Instructions, for the sake of the time to compile.
SHARING_MEMBERS = 16  # In one block, so that they load a product's other operand once.


@frozen(eq=False)
class NestPlan:
    region: Region
    schedule: Schedule
    estimate: Estimate
    members: int


def has_control(fused: Computation) -> bool:
    return not fused.ops.isdisjoint((Op.WHILE, Op.CONDITIONAL))


def plan_nest(fused: Computation, target: Target) -> NestPlan:
    nest = nest_of(fused)
    plans: list[NestPlan] = []
    reasons: list[str] = []
    for batch in batches(nest):
        try:
            if isinstance(batch, Refusal):
                raise batch
            plans += _plans(nest, batch, target)
        except Refusal as refusal:
            reasons.append(str(refusal))
    if not plans:
        raise Refusal("; ".join(dict.fromkeys(reasons)))
    return min(plans, key=lambda plan: plan.estimate.us)


def _plans(nest: Nest, batch: Batch, target: Target) -> list[NestPlan]:
    stacks = {y for loop in nest.loops for x in loop.state if is_stack(nest, x) for y in (x.current, x.final)}
    finals = {x.final for loop in nest.loops for x in loop.state}
    held = [x for x in nest.region.nodes if (x.op is Op.PARAMETER or x.op.kind in FOLDS) and x not in stacks | finals]
    sizes = {node: math.prod(batch.dims(node)) for node in held}
    for node, size in sizes.items():
        if (needed := size * node.shape.arrays()[0].dtype.bytes) > target.shared_bytes:
            whole = "as a whole" if batch.size == 1 else f"in {batch.size} parts"
            raise Refusal(f"{whole}, '{node.name}' takes {needed} bytes, more than a block has")
    plans, refusal = [], Refusal()
    for crew in _crews(nest, batch, sizes, target):
        try:
            plans.append(_plan(nest, batch, crew, target))
        except Refusal as reason:
            refusal = reason
    if not plans:
        raise refusal
    return plans


def _crews(nest: Nest, batch: Batch, sizes: dict[Instruction, int], target: Target) -> Iterator[Crew]:
    def threads(elements: int, each: int) -> int:
        return min(max(power_of_two_above(elements // each), WARP_SIZE), MOST_THREADS)

    largest = max(sizes.values(), default=1)
    widest = max((math.prod(batch.dims(x)) for x in nest.region.nodes if x in batch.axes or batch.size == 1), default=1)
    if largest <= THREAD_ELEMENTS:
        yield Crew(min(threads(batch.size, target.multiprocessors), USUAL_THREADS))
    if max(largest, widest) > COPIED_ELEMENTS:
        counts = {threads(largest, TILE_ELEMENTS), threads(max(largest, widest // TILE_ELEMENTS), 4)}
        yield from (Crew(count, 1) for count in sorted(counts))
    shares = any(x.op.kind is Kind.CONTRACTION and x.any_operand(lambda y: y not in batch.axes) for x in sizes)
    if shares and not batch.votes and (members := math.gcd(batch.size, SHARING_MEMBERS)) > 1:
        yield Crew(threads(largest * members, TILE_ELEMENTS // 2), members)


def _plan(nest: Nest, batch: Batch, crew: Crew, target: Target) -> NestPlan:
    """It keeps less and less, until shared memory is enough."""
    for share in (4, 32, 256):
        planner = NestPlanner(nest, batch, crew, target.shared_bytes // share)
        part = planner.part()
        if part.memory.bytes <= target.shared_bytes:
            break
    else:
        raise Refusal(f"it needs {part.memory.bytes} bytes of shared memory, over {target.shared_bytes}")
    if planner.effort.code_size > MAX_CODE_SIZE:
        raise Refusal(f"it unrolls to about {planner.effort.code_size} machine instructions, over {MAX_CODE_SIZE}")
    if part.blocks > MAX_GRID[0]:
        raise Refusal(f"it needs {part.blocks} blocks, over {MAX_GRID[0]}")
    device_bytes = sum(node.shape.bytes for node in nest.region.inputs + nest.region.outputs)
    estimate = price_inside(part, planner.effort, device_bytes, target)
    return NestPlan(nest.region, Schedule((part,), {}, planner.overwritable), estimate, batch.size)
