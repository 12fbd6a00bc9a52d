"""What a loop costs inside a kernel, and roughly what it would cost as launches."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hlocc.index.digits import ceil_div
from hlocc.index.folds import FOLDS, fold_size
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import trip_count
from hlocc.target import WARP_SIZE, Target
from hlocc.tiling.cost import (
    HIDING_THREADS,
    LAUNCH_US,
    LOAD_LATENCY_US,
    SHARED_BYTES_PER_US,
    UNROLLED_INSTRUCTION_US,
    Estimate,
    Work,
    cache_time,
    instructions_of,
    price,
)
from hlocc.tiling.schedule import Part

ASSUMED_TRIPS = 16  # Of a loop whose count is not known.
HOST_WAIT_US = 8.0  # For the host, or a graph's conditional node, to read a condition and launch what follows.
BARRIER_US = 0.03  # With the trip through shared memory that it orders.
CACHED_BYTES = 64 * 1024  # Of an array that all members read, and that stays in a multiprocessor's own cache.
MOST_BLOCKS = 32  # On a multiprocessor.


@dataclass
class Effort:
    """What one thread does, with each loop counted for all its trips."""

    instructions: float = 0
    barriers: float = 0
    waits: float = 0  # For device memory.
    near_bytes: float = 0  # Through shared memory or the multiprocessor's own cache,
    far_bytes: float = 0  # and through L2.
    code_size: int = 0


def price_inside(part: Part, effort: Effort, device_bytes: int, target: Target) -> Estimate:
    waves = part.blocks / target.multiprocessors
    at_once = min(MOST_BLOCKS, 2 * HIDING_THREADS // part.threads, target.shared_bytes // max(part.memory.bytes, 1))
    alone_us = effort.instructions * UNROLLED_INSTRUCTION_US + effort.barriers * BARRIER_US
    waiting_us = ceil_div(math.ceil(waves), at_once) * (alone_us + effort.waits * LOAD_LATENCY_US)
    threads = max(part.threads, WARP_SIZE)
    cache_us = cache_time(effort.far_bytes * threads, target) + effort.near_bytes * threads / SHARED_BYTES_PER_US
    arithmetic_us = _computing_us(effort.instructions * threads, target) * target.multiprocessors
    work = Work(waves, device_bytes / target.bytes_per_us, waiting_us, cache_us, arithmetic_us)
    return price([work], effort.code_size)


def _computing_us(instructions: float, target: Target) -> float:
    return instructions / (target.scalar_flops_per_us / 2)


def launches_us(nodes: Iterable[Instruction], control_us: Callable[[Instruction], float], target: Target) -> float:
    """If fusion did very well: a launch for each fold or scatter of the longest chain, and few arrays in memory."""
    chain: dict[Instruction, int] = {}  # The launches that must have started for each to be there.
    us = 0.0
    for node in nodes:
        chain[node] = max((chain.get(x, 0) for x in node.operands), default=0)
        if node.op in (Op.WHILE, Op.CONDITIONAL):
            us += control_us(node)
        elif node.op.kind in (*FOLDS, Kind.ALGORITHM):
            chain[node] += 1
            us += _fold_us(node, target)
        elif node.op.kind in (Kind.ELEMENTWISE, Kind.MOVE) and node.shape.is_array:
            chain[node] = max(chain[node], 1)
            size = node.operands[1].shape.size if node.op is Op.DYNAMIC_UPDATE_SLICE else node.shape.size
            us += _computing_us(instructions_of(node) * size, target)
    return us + max(chain.values(), default=0) * (LAUNCH_US + 2 * LOAD_LATENCY_US)


def _fold_us(node: Instruction, target: Target) -> float:
    us = sum(operand.shape.bytes for operand in node.operands) / target.bytes_per_us
    if node.op.kind is Kind.CONTRACTION:
        us += 2 * node.shape.size * fold_size(node) / target.tensor_flops_per_us + 2 * LOAD_LATENCY_US
    return us


def outside_us(node: Instruction, control_us: Callable[[Instruction], float], target: Target) -> float:
    """A loop or a conditional that the host runs. `control_us` prices those inside it."""
    times = [launches_us(callee.instructions, control_us, target) for callee in node.calls]
    if node.op is Op.CONDITIONAL:
        return HOST_WAIT_US + max(times)
    changed = [x for x in node.calls[1].results if x.op not in (Op.GET_TUPLE_ELEMENT, Op.DYNAMIC_UPDATE_SLICE)]
    trip_us = times[1] + 2 * sum(x.shape.bytes for x in changed) / target.bytes_per_us
    trips = trip_count(node)
    return ASSUMED_TRIPS * (trip_us + times[0] + HOST_WAIT_US) if trips is None else trips * trip_us
