"""Which instructions of a schedule are launches, and what they add up to."""

from collections.abc import Iterator
from typing import Any

from hlocc.ir.attrs import Array
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import CUBLAS, is_marked, scalar_constant
from hlocc.lowering.buffers import Buffers
from hlocc.lowering.schedule import Schedule, callees_run, counted_trips
from hlocc.options import Options
from hlocc.tiling import metrics

_NO_LAUNCH = (Op.PARAMETER, Op.CONSTANT, Op.WHILE, Op.CONDITIONAL, Op.ASYNC_DONE, Op.RECV, Op.SEND_DONE)


def is_launch(node: Instruction) -> bool:
    return node.op.kind is not Kind.STRUCTURE and node.op not in _NO_LAUNCH


def launching(computation: Computation, times: int = 1) -> Iterator[tuple[Instruction, int]]:
    """Each instruction that launches, with how often it runs. A loop of unknown length counts as one trip."""
    for node in computation.instructions:
        if is_launch(node):
            yield node, times
        for callee in callees_run(node):
            yield from launching(callee, times * ((node.op is Op.WHILE and counted_trips(node)) or 1))


def repeated_byte(array: Array | None) -> int | None:
    """The byte of which the array wholly consists, if there is one."""
    data = b"" if array is None else array.tobytes()
    return data[0] if data and not data.strip(data[:1]) else None


def memset_byte(fusion: Instruction) -> int | None:
    """The byte with which a fusion fills its result, if that is all that it does."""
    return repeated_byte(scalar_constant(fusion.calls[0].root, fusion))


def kernel_fusions(schedule: Schedule) -> list[Instruction]:
    fusions = (node for node, _ in launching(schedule.module.entry) if node.op is Op.FUSION)
    return [node for node in fusions if memset_byte(node) is None and not is_marked(node, CUBLAS)]


def kernel_weights(schedule: Schedule, buffers: Buffers) -> dict[Instruction, frozenset[int]]:
    """For each kernel's fusion, the numbers of the operands that are constants or parameters that stay as they are."""
    entry = schedule.chains[schedule.module.entry].flow
    donated = {buffers.slice(entry.parameters[number]).allocation for number in entry.convention.homes.values()}
    fixed = {i for i, each in enumerate(buffers.allocations) if each.kind in ("constant", "parameter")} - donated
    flows = {node: chains.flow for computation, chains in schedule.chains.items() for node in computation.instructions}

    def is_weight(fusion: Instruction, operand: Instruction) -> bool:
        return all(buffers.slice(leaf).allocation in fixed for leaf in flows[fusion].leaves(operand))

    return {
        fusion: frozenset(i for i, operand in enumerate(fusion.operands) if is_weight(fusion, operand))
        for fusion in kernel_fusions(schedule)
    }


def launch_totals(schedule: Schedule, options: Options) -> dict[str, Any]:
    """The cost model's totals with each loop body counted once, and under "executed" once for each trip."""
    once = dict.fromkeys(("launches", "traffic_bytes", "flops"), 0)
    executed, microseconds = dict(once), 0.0
    for node, times in launching(schedule.module.entry):
        for key, amount in zip(once, (1, metrics.traffic_bytes(node), metrics.flops(node))):
            once[key] += round(amount)
            executed[key] += times * round(amount)
        microseconds += times * metrics.estimate_us(node, options)
    return once | {"executed": executed, "cost_model_us": round(microseconds, 1)}
