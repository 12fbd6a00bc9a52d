"""What each launch does, and what the cost model says of it."""

import math
from collections import Counter

from hlocc.compiler import Compilation
from hlocc.ir.graph import Instruction
from hlocc.ir.library_calls import library_routine
from hlocc.ir.ops import Kind, Op
from hlocc.kernel.steps import Let, steps_of
from hlocc.lowering.launches import launching, memset_byte
from hlocc.support.frozen import frozen
from hlocc.tiling import metrics
from hlocc.tiling.communication import communication
from hlocc.tiling.cost import LAUNCH_US, instructions_of
from hlocc.tiling.plan import plan_alike, plan_fusion
from hlocc.tiling.schedule import Schedule
from hlocc.tools.explain.labels import Labels

ON_THE_HOST = (Op.CUSTOM_CALL, Op.INFEED, Op.OUTFEED)


@frozen
class Kernel:
    name: str
    blocks: int
    threads: int
    shared_bytes: int


@frozen
class Launch:
    """Bytes, flops and time are those of one run."""

    name: str
    kind: str
    source: str
    op_name: str
    ops: dict[str, int]  # How many of each opcode, those that do the most first.
    operands: tuple[str, ...]  # Shapes.
    results: tuple[str, ...]
    runs: int  # The trips of the counted loops around it.
    kernels: tuple[Kernel, ...]  # None for a copy, a collective or a call of a library.
    traffic_bytes: int
    communicated_bytes: int  # What one rank sends.
    flops: int  # Of dots and convolutions.
    scalar_instructions: int
    us: float
    bound: str
    skipping: str | None = None  # Of masked tiles.

    @property
    def total_us(self) -> float:
        return self.runs * self.us


def describe_launches(compilation: Compilation, labels: Labels) -> list[Launch]:
    """In the order in which they first run."""
    return [_describe(node, runs, compilation, labels) for node, runs in launching(compilation.schedule.module.entry)]


def _describe(node: Instruction, runs: int, compilation: Compilation, labels: Labels) -> Launch:
    options, target = compilation.options, compilation.options.target
    kernels = [launch] if (launch := compilation.kernels.launches.get(node)) else []
    exchange, us = communication(node, target), metrics.estimate_us(node, options)
    skipping = None
    if node.op is Op.FUSION and memset_byte(node) is None:
        _, schedule = plan_fusion(node, options)
        cost = plan_alike(node, options).estimate
        kind = " + ".join(dict.fromkeys(part.title for part in schedule.parts)) if kernels else "cuBLAS"
        bound, arithmetic_us, skipping = cost.bound, cost.arithmetic_us, _skipping(schedule)
    elif routine := library_routine(node):
        kind, bound, arithmetic_us = f"cuSOLVER {routine}", "latency", 0
    elif exchange:
        kind, bound, arithmetic_us = str(exchange.op), "network", 0
    else:
        kind, arithmetic_us = "memset" if node.op is Op.FUSION else str(node.op), 0
        bound = "host" if node.op in ON_THE_HOST else "memory" if us > 2 * LAUNCH_US else "launch"
    return Launch(
        name=labels.name(node),
        kind=kind,
        source=labels.source(node),
        op_name=labels.op_name(node),
        ops=_ops(node),
        operands=tuple(str(shape) for operand in node.operands for shape in operand.shape.arrays()),
        results=tuple(map(str, (node.calls[0].root if node.op is Op.ASYNC_START else node).shape.arrays())),
        runs=runs,
        kernels=tuple(Kernel(k.kernel, math.prod(k.grid), math.prod(k.block), k.shared_bytes) for k in kernels),
        traffic_bytes=metrics.traffic_bytes(node),
        communicated_bytes=exchange.sent_bytes if exchange else 0,
        flops=metrics.flops(node),
        scalar_instructions=round(arithmetic_us * target.scalar_flops_per_us / 2),
        us=round(us, 3),
        bound=bound,
        skipping=skipping,
    )


def _skipping(schedule: Schedule) -> str | None:
    part = max(schedule.parts, key=lambda part: part.skipped)
    if part.skipped and part.tiling and not part.tiling.problem.span:  # Groups share out k, whatever their sizes.
        return f"about {part.skipped:.0%}"
    bounds = [value for part in schedule.parts if part.tiling for x in steps_of(Let, part.steps) for value in x.values]
    shares = [f"{part.skipped:.0%}"] if part.skipped else []
    if any(bound.lookups for bound in bounds):
        shares.append("what the data allows, which the time leaves out")
    return ", and ".join(shares) or None


def _ops(node: Instruction) -> dict[str, int]:
    inside = [*node.calls[0].instructions] if node.op in (Op.FUSION, Op.ASYNC_START) else [node]
    for inner in inside:
        if inner.op in (Op.WHILE, Op.CONDITIONAL):
            inside += [x for callee in inner.calls for x in callee.instructions]
    working = [inner for inner in inside if inner.op.kind is not Kind.STRUCTURE and inner.op is not Op.PARAMETER]
    working.sort(key=lambda inner: (-inner.op.kind.value * bool(instructions_of(inner)), -instructions_of(inner)))
    return dict(Counter(str(inner.op) for inner in working if inner.op is not Op.CONSTANT))
