"""The cost model: how long a schedule takes, from bytes, instructions and idle multiprocessors.

Its constants come from data sheets. None has been fitted to a GPU.
"""

import math
from collections import defaultdict

from hlocc.index.expr import Expr, Level, Quotient, Remainder, step_of
from hlocc.index.folds import FOLDS
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.support.frozen import frozen
from hlocc.support.memo import memo
from hlocc.target import Target
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Part, Schedule, writes_of
from hlocc.tiling.trace import extents

LAUNCH_US = 2.0
LOAD_LATENCY_US = 0.3
DEPENDENT_INSTRUCTION_US = 0.002
L2_SPEEDUP = 2  # Over the bandwidth of device memory.
HIDING_THREADS = 1024  # On one multiprocessor, to keep memory busy.
SECTOR_BYTES = 32
CACHED_WASTE = 4  # Strided accesses cost at most this many times their bytes, since neighbours hit the cache.

INSTRUCTIONS = {
    **dict.fromkeys([Op.DIVIDE, Op.SQRT, Op.RSQRT, Op.EXP, Op.EXP2], 8),
    **dict.fromkeys([Op.TANH, Op.LOGISTIC, Op.LOG, Op.LOG2, Op.LOG1P, Op.EXPM1, Op.ERF, Op.CBRT], 16),
    **dict.fromkeys([Op.ASIN, Op.ACOS, Op.ASINH, Op.ACOSH, Op.ATANH, Op.SINH, Op.COSH, Op.ATAN2], 40),
    **dict.fromkeys([Op.SIN, Op.COS, Op.TAN, Op.POWER, Op.REMAINDER], 70),
    **dict.fromkeys([Op.CONSTANT, Op.GET_TUPLE_ELEMENT], 0),
}
SLOWDOWN = {DType.F64: 3, DType.C64: 5, DType.C128: 15}


@memo
def instructions_of(node: Instruction) -> int:
    """Roughly, for one element, or for one position of a fold."""
    if node.op.kind is Kind.REINDEX:
        return 0
    if node.calls:
        return sum(instructions_of(inner) for inner in node.calls[0].instructions if inner.operands)
    dtype = node.operands[0].shape.dtype if node.operands else node.shape.dtype
    count = len(node.operands) if node.op.kind is Kind.MOVE else INSTRUCTIONS.get(node.op, 1)
    return count * SLOWDOWN.get(dtype, 8 if dtype.is_float and dtype.bits <= 8 else 1)


@frozen
class Estimate:
    """The time that each resource would take if it alone mattered."""

    memory_us: float
    cache_us: float
    arithmetic_us: float
    tensor_us: float
    latency_us: float  # Of the slowest block.
    us: float  # Of the whole launch.
    code_size: int  # Instructions in the kernel's text.

    @property
    def bound(self) -> str:
        limits = {
            "memory": self.memory_us,
            "cache": self.cache_us,
            "arithmetic": self.arithmetic_us,
            "tensor cores": self.tensor_us,
            "latency": self.latency_us,
        }
        return max(limits, key=limits.__getitem__) if self.us > 2 * LAUNCH_US else "launch"


def _overlapped(*times: float) -> float:
    """Resources work at the same time, though never perfectly."""
    return 0.9 * max(times) + 0.1 * sum(times)


def estimate(region: Region, schedule: Schedule, target: Target) -> Estimate:
    multiprocessors = target.multiprocessors
    resident_threads = target.shared_bytes // max(schedule.shared_bytes, 1) * schedule.threads
    totals = [0.0] * 4
    busy_us = latency_us = 0.0
    code_size = 0
    for part in schedule.parts:
        instructions, size, iterations = _instructions(region, part)
        device_bytes, block_bytes = _traffic(region, part)
        cache_us = block_bytes * multiprocessors / (L2_SPEEDUP * target.bytes_per_us)
        threads = part.finishers or part.threads
        arithmetic_us = instructions * threads * multiprocessors / (target.scalar_flops_per_us / 2)
        # Without finishers, the warps that feed the tensor cores also do a prologue's and an epilogue's arithmetic.
        tensor_us = part.tensor_us + (arithmetic_us if part.tensor_us and not part.finishers else 0)
        waiting_us = 0 if part.pipelined else iterations * LOAD_LATENCY_US + instructions * DEPENDENT_INSTRUCTION_US
        waves = part.blocks / multiprocessors
        times = device_bytes / target.bytes_per_us, cache_us * waves, arithmetic_us * waves, tensor_us * waves
        # A part that hides latency with threads has few of them if another part's shared memory crowds it.
        crowding = (
            1 if part.pipelined or part.shared_bytes == schedule.shared_bytes else HIDING_THREADS / resident_threads
        )
        busy_us += _overlapped(*times) * max(crowding, 1)
        totals = [total + time for total, time in zip(totals, times)]
        latency_us = max(latency_us, cache_us, arithmetic_us, tensor_us, waiting_us)
        code_size += size
    memory_us, cache_us, arithmetic_us, tensor_us = totals
    us = LAUNCH_US + _overlapped(busy_us, latency_us)
    return Estimate(memory_us, cache_us, arithmetic_us, tensor_us, latency_us, us, code_size)


def _instructions(region: Region, part: Part) -> tuple[int, int, int]:
    """What one thread executes, the length of its code, and the most iterations that any of it runs for."""
    executed, size = part.instructions, 0
    iterations = 1
    inside = region.position
    for access, needs in part.reads.items():
        node, at, _ = access
        if node not in inside:
            code, repeats = _load_instructions(access)
        elif not (each := instructions_of(node)):
            continue
        else:
            if node.op.kind in FOLDS:
                if node.op.kind is Kind.CONTRACTION and part.tensor_us:
                    continue
                at = tuple([i for need in (access, *needs) for i in need.at])
            unrolled, repeats = extents(at)
            code = each * unrolled
        size += code
        executed += code * repeats
        iterations = max(iterations, repeats)
    return executed, size, iterations


@memo
def _load_instructions(load: Access) -> tuple[int, int]:
    """The length of its code, and how often that runs."""
    unrolled, repeats = extents(load.at)
    divisions = _divisions(load.offset)
    return (1 + divisions) * unrolled if divisions else max(unrolled * load.node.shape.dtype.bytes // 16, 1), repeats


def _divisions(offset: Expr) -> int:
    """Instructions to divide anew for each element."""
    divisions = [atom for atom, _ in offset.terms if isinstance(atom, Quotient | Remainder)]
    return 3 * sum(any(digit.name.endswith("vector") for digit in atom.digits) for atom in divisions)


def _traffic(region: Region, part: Part) -> tuple[float, float]:
    """Bytes that the part moves to and from device memory, and that one block moves through the cache."""
    touched: dict[object, float] = defaultdict(float)
    block_bytes, inside = 0.0, region.position
    loads = [(access.node, access.node.shape, access.offset) for access in part.reads if access.node not in inside]
    stores = [(write.output, region.outputs[write.output].shape, write.offset) for write in writes_of(part)]
    for buffer, shape, offset in (*loads, *stores):
        width = shape.dtype.bytes
        elements, in_block = _elements(offset)
        touched[buffer] = min(touched[buffer] + elements * width, shape.bytes)
        block_bytes += min(in_block * width * _waste(offset, width), shape.bytes)
    return sum(touched.values()), block_bytes


@memo
def _elements(offset: Expr) -> tuple[float, float]:
    """How many an access reaches in the whole grid, and in one block."""
    share = math.prod(min(guard.size / (guard.value.hi - guard.value.lo + 1), 1) for guard in offset.guards)
    in_block = math.prod(digit.size for digit in offset.digits if digit.level is not Level.BLOCK)
    return share * math.prod(digit.size for digit in offset.digits), share * in_block


@memo
def _waste(offset: Expr, width: int) -> float:
    """Bytes in the sectors that a block's access touches, for each byte that it wants."""
    local = [digit for digit in offset.digits if digit.level in (Level.THREAD, Level.REGISTER)]
    run = 1
    for step, size in sorted((abs(step_of(offset, digit)), digit.size) for digit in local):
        if step > run:
            return min(max(SECTOR_BYTES / (run * width), 1), CACHED_WASTE * L2_SPEEDUP)
        run = max(run, step * size)
    return 1
