"""The cost model: how long a launch takes, from its bytes, its instructions and its idle multiprocessors.

Fusion, tiles, splitting and `explain` all come to `price`. docs/internals/cost-model.md gives each constant's source.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hlocc.hardware.atoms import MMA, SQUARE, tensor_rate
from hlocc.index.digits import ceil_div, vector_run
from hlocc.index.expr import Expr, Level, Quotient, Remainder, guards_of, step_of, unguarded
from hlocc.index.folds import FOLDS
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import SOFTMAX, is_marked
from hlocc.kernel.steps import Stage, steps_of
from hlocc.support.frozen import frozen
from hlocc.support.memo import memo
from hlocc.target import MAX_THREAD_REGISTERS, REGISTERS, WARP_SIZE, WARPGROUP_SIZE, Target
from hlocc.tiling.products.problem import Problem, Raw, Tiling
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Part, Schedule
from hlocc.tiling.trace import extents, repetitions

LAUNCH_US = 2.0
LOAD_LATENCY_US = 0.3
DEPENDENT_INSTRUCTION_US = 0.002
UNROLLED_INSTRUCTION_US = 0.0013  # In one warp, which has several in flight.
WGMMA_LATENCY_US = 0.08  # From the end of one to the start of the next, if the warpgroup waits between them.
L2_SPEEDUP = 2  # Over the bandwidth of device memory,
TILE_L2_SPEEDUP = 3.5  # and the same for tiles, of which many blocks ask for the same at once.
SHARED_BYTES_PER_US = 128 * 1600  # Of one multiprocessor.
MMA_SHARE = 0.63  # Of the tensor cores' peak, where only wgmma reaches that.
UNFED_SHARE = 0.8  # Of wgmma's rate, where its own threads also fetch the operands.
IMPERFECTION = 0.1  # How much of the other resources' times adds to that of the busiest,
ASYNCHRONOUS_IMPERFECTION = 0.02  # and the same where TMA fetches the operands.
HIDING_THREADS = 1024  # On one multiprocessor, to keep memory busy.
SCHEDULERS = 4  # Of a multiprocessor, each with a tensor core.
SPILL_SLOWDOWN = 4  # Of a part that has fewer registers than it needs, because another wants larger blocks.
BASE_REGISTERS = 32  # Of a thread, for addresses and for what it computes.
SECTOR_BYTES = 32
ATOMIC_US = 0.002  # Between two atomic updates of one sector.
CACHED_WASTE = 4  # Strided accesses cost at most this many times their bytes, since neighbours hit the cache.

INSTRUCTIONS = {
    **dict.fromkeys([Op.DIVIDE, Op.SQRT, Op.RSQRT, Op.EXP, Op.EXP2], 8),
    **dict.fromkeys([Op.TANH, Op.LOGISTIC, Op.LOG, Op.LOG2, Op.LOG1P, Op.EXPM1, Op.ERF, Op.CBRT, Op.REMAINDER], 16),
    **dict.fromkeys([Op.ASIN, Op.ACOS, Op.ASINH, Op.ACOSH, Op.ATANH, Op.SINH, Op.COSH, Op.ATAN2], 40),
    **dict.fromkeys([Op.CONSTANT, Op.GET_TUPLE_ELEMENT, Op.REAL, Op.IMAG, Op.COMPLEX], 0),
    **dict.fromkeys([Op.SIN, Op.COS, Op.TAN, Op.POWER], 70),
}
SLOWDOWN = {DType.F64: 3, DType.C64: 5, DType.C128: 15}


@memo
def instructions_of(node: Instruction) -> int:
    """Roughly, for one element, or for one position of a fold."""
    if node.op.kind is Kind.REINDEX:
        return 0
    if node.op is Op.EXP and is_marked(node, SOFTMAX):
        return 2
    if node.calls:
        return sum(instructions_of(inner) for inner in node.calls[0].instructions if inner.operands)
    dtype = node.operands[0].shape.dtype if node.operands else node.shape.dtype
    if node.op is Op.CONVERT and dtype in (DType.F8E4M3FN, DType.F8E5M2):
        return 2  # These are widened by the hardware, or by a shift.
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


@frozen
class Work:
    """What a part asks of the GPU. All but the first three are for one block, on a multiprocessor of its own."""

    waves: float  # Blocks for each multiprocessor.
    memory_us: float
    waiting_us: float  # The least that it could take if no resource were short.
    cache_us: float
    arithmetic_us: float
    tensor_us: float = 0
    imperfection: float = IMPERFECTION
    crowding: float = 1  # How much longer it takes because a hungrier part keeps its blocks off the multiprocessors.


def overlapped(times: Sequence[float], imperfection: float = IMPERFECTION) -> float:
    """Resources work at the same time, though never perfectly."""
    return (1 - imperfection) * max(times) + imperfection * sum(times)


def price(parts: Sequence[Work], code_size: int = 0) -> Estimate:
    totals = [0.0] * 4
    busy_us = latency_us = 0.0
    for work in parts:
        of_block = work.cache_us, work.arithmetic_us, work.tensor_us
        times = [work.memory_us, *(us * work.waves for us in of_block)]
        busy_us += overlapped(times, work.imperfection) * work.crowding
        totals = [total + us for total, us in zip(totals, times)]
        latency_us = max(latency_us, work.waiting_us, *of_block)
    memory_us, cache_us, arithmetic_us, tensor_us = totals
    us = LAUNCH_US + overlapped([busy_us, latency_us], max(work.imperfection for work in parts))
    return Estimate(memory_us, cache_us, arithmetic_us, tensor_us, latency_us, us, code_size)


def estimate(region: Region, schedule: Schedule, target: Target) -> Estimate:
    """From a dry run of the generator, which lists every element that a thread would compute or load."""
    works, code_size = [], 0
    for part, crowding in zip(schedule.parts, _crowding(region, schedule, target)):
        instructions, size, iterations = _instructions(region, part)
        device_bytes, block_bytes = _traffic(region, part)
        code_size += size
        if part.tiling:
            threads = WARPGROUP_SIZE if part.tiling.tiles.has_epilogue_role else part.threads
            block_bytes = max(block_bytes, _typical_demand(part.tiling)[1])  # Most blocks have whole tiles.
            work = _product_work(part.tiling, target, device_bytes, block_bytes, instructions * threads)
            works.append(_skipping(work, part.skipped))
            continue
        waiting_us = iterations * LOAD_LATENCY_US + instructions * DEPENDENT_INSTRUCTION_US + part.serial_us
        cache_us, arithmetic_us = cache_time(block_bytes, target), _issue_time(instructions * part.threads, target)
        waves, memory_us = part.blocks / target.multiprocessors, device_bytes / target.bytes_per_us
        works.append(Work(waves, memory_us, waiting_us, cache_us, arithmetic_us, crowding=crowding))
    return price(works, code_size)


def ideal_us(size: float, computing_us: float, target: Target) -> float:
    """No launch that moves so many bytes and computes for so long is faster."""
    return LAUNCH_US + max(size / target.bytes_per_us, computing_us)


def cache_time(size: float, target: Target, speedup: float = L2_SPEEDUP) -> float:
    """For one multiprocessor to move so many bytes through L2."""
    return size * target.multiprocessors / (speedup * target.bytes_per_us)


def atomics_time(sectors: float, target_bytes: int, target: Target) -> float:
    """For L2 to read and write so many sectors, or for the queue at one sector, if they fall evenly on the array."""
    queue_us = sectors / ceil_div(target_bytes, SECTOR_BYTES) * ATOMIC_US
    return max(queue_us, cache_time(2 * sectors * SECTOR_BYTES / target.multiprocessors, target))


def _issue_time(instructions: float, target: Target) -> float:
    return instructions * target.multiprocessors / (target.scalar_flops_per_us / 2)


def _blocks_at_once(threads: int, registers: int, shared_bytes: int, target: Target) -> int:
    by_registers = REGISTERS // (threads * min(registers, MAX_THREAD_REGISTERS))
    return max(min(by_registers, target.shared_bytes // max(shared_bytes, 1)), 1)


def _crowding(region: Region, schedule: Schedule, target: Target) -> list[float]:
    """Every part gets the registers and the shared memory of the hungriest, and so fewer threads to hide latency."""
    if len(schedule.parts) == 1:
        return [1]
    registers = [_registers(region, part) for part in schedule.parts]

    def threads(count: int, shared_bytes: int) -> int:
        return min(schedule.threads * _blocks_at_once(schedule.threads, count, shared_bytes, target), HIDING_THREADS)

    together = threads(max(registers), schedule.shared_bytes)
    most = REGISTERS // schedule.threads
    return [
        threads(count, part.memory.bytes)
        / together
        * (SPILL_SLOWDOWN if min(count, MAX_THREAD_REGISTERS) > most else 1)
        for count, part in zip(registers, schedule.parts)
    ]


def _registers(region: Region, part: Part) -> int:
    """Roughly. A thread starts all its loads before it uses any."""
    if part.tiling:
        return min(_product_registers(part.tiling), REGISTERS // part.block_threads)
    loaded = sum(extents(at)[0] * node.shape.dtype.bytes for node, at, _ in part.reads if node not in region)
    return BASE_REGISTERS + loaded // 4


# Products.

STAGING_INSTRUCTIONS = 5  # For each element of an operand that passes through registers.


def tiling_us(tiling: Tiling, target: Target) -> float:
    """The time of the products with a typical epilogue, from their sizes alone."""
    return price([_product_work(tiling, target, *_typical_demand(tiling))]).us


def least_us(problem: Problem, m: int, n: int, target: Target) -> float:
    """No tiling of that size is priced lower: it must fetch and multiply its first operands, in whole waves."""
    first = problem.products[0]
    k, dtype, count = first.k or 0, first.right.dtype, target.multiprocessors
    tiles = problem.batch * ceil_div(problem.m, m) * ceil_div(problem.n, max(n, problem.span or 0))
    tensor_us = 2 * m * n * k * count / tensor_rate(dtype, target)
    cache_us = cache_time((m + n) * k * dtype.bytes, target, TILE_L2_SPEEDUP)
    return LAUNCH_US + ceil_div(tiles, count) * max(tensor_us, cache_us)


def _typical_demand(tiling: Tiling) -> tuple[int, int, int]:
    """Bytes to and from device memory, and one block's bytes and instructions."""
    problem, tiles = tiling.problem, tiling.tiles
    span = problem.span or 0
    block_bytes = device_bytes = 0
    instructions = problem.work * tiles.m * tiles.n * tiling.trips
    for size, width in problem.results:
        block_bytes += tiles.m * tiling.columns(size) * width
        device_bytes += problem.batch * problem.m * (size or problem.n) * width
    for product in problem.products:
        steps = tiling.depth_trips(product)
        left, right = tiling.feeds(product)
        operands = []  # Each with the rows of all the tiles that a block fetches, and with its own.
        if left and not product.shares_left:
            operands.append((left, tiles.m * (tiling.runs(product) * steps if steps > 1 else 1), problem.m))
        if not product.shares_right:
            fetched = tiling.columns(product.n) * tiling.runs(product) * steps
            operands.append((right, fetched, product.n or problem.n))
        for feed, fetched, rows in operands:
            elements = fetched * tiling.depth(product)
            block_bytes += feed.bytes(elements)
            device_bytes += feed.bytes(problem.batch * rows * (product.k or span))
            if tiling.raw and feed is tiling.raw.feed:
                instructions += elements * tiling.raw.work
            if not tiles.by_tma:
                each = STAGING_INSTRUCTIONS + (feed.raw.work if feed.raw else 0)
                instructions += elements // (feed.vector * feed.packing) if feed.direct else each * elements
    return device_bytes, block_bytes, instructions


def _product_registers(tiling: Tiling) -> int:
    if tiling.tiles.is_persistent or (tiling.tiles.by_tma and tiling.tiles.threads > WARPGROUP_SIZE):
        return MAX_THREAD_REGISTERS
    operands = tiling.accumulator_registers // 2 if tiling.problem.span or tiling.tiles.atom is MMA else 0
    operands //= tiling.problem.products[0].words  # A square of f64 takes no more than another.
    operands += tiling.tiles.k // 2 if tiling.raw else 0
    return BASE_REGISTERS + tiling.accumulator_registers + operands + tiling.staging_registers


def _product_work(tiling: Tiling, target: Target, device_bytes: float, block_bytes: float, instructions: float) -> Work:
    """`instructions` are those of all a block's threads, beside the products' own."""
    tiles = tiling.tiles
    waves = ceil_div(tiling.blocks, target.multiprocessors)
    at_once = _blocks_at_once(tiles.block_threads, _product_registers(tiling), tiling.shared_bytes, target)
    at_once = 1 if tiles.is_persistent else at_once
    tensor_us, arithmetic_us = _multiplying_time(tiling, target), _issue_time(instructions, target)

    # The warps that feed the tensor cores stop them while they compute and store, unless others take turns with them.
    stored = tiles.m * sum(tiling.columns(size) * width for size, width in tiling.problem.results)
    epilogue_us = cache_time(stored, target)
    if tiling.raw and tiles.by_tma:
        tensor_us = _taking_turns(tiling, tiling.raw, tensor_us) + (0 if tiles.has_epilogue_role else epilogue_us)
    elif tiles.has_epilogue_role:
        tensor_us += (arithmetic_us + epilogue_us) / waves  # Nothing hides the last tile's.
    else:
        takes_turns = tiles.by_tma and tiling.trips > 1 and (tiles.threads > WARPGROUP_SIZE or at_once > 1)
        tensor_us += (IMPERFECTION if takes_turns else 1) * arithmetic_us + (epilogue_us if at_once == 1 else 0)

    # A stage is asked for only so many trips ahead, and a warp has only its own scheduler's tensor core.
    trips = max(tiling.runs(product) * tiling.depth_trips(product) for product in tiling.problem.products)
    feeds = [feed for product in tiling.problem.products for feed in tiling.feeds(product) if feed]
    ahead = max(tiles.stages - 1, 1) if all(feed.direct for feed in feeds) or tiles.by_tma else 1
    ahead = min(ahead, 2) if tiling.raw and tiling.raw.reads_more else ahead
    fetching_us = 2 * LOAD_LATENCY_US * (trips / ahead + (not tiles.is_persistent))
    starting_us = 2 * LOAD_LATENCY_US * (tiles.is_persistent + tiles.by_tma)  # TMA first fetches its tensor maps.
    warps = tiles.threads // WARP_SIZE
    issuing_us = instructions / (WARPGROUP_SIZE if tiles.has_epilogue_role else tiles.threads) * UNROLLED_INSTRUCTION_US
    block_us = max(fetching_us, issuing_us, tensor_us * SCHEDULERS / warps if warps < SCHEDULERS else 0)
    return Work(
        waves,
        device_bytes / target.bytes_per_us,
        ceil_div(waves, at_once) * block_us + starting_us,
        cache_time(block_bytes, target, TILE_L2_SPEEDUP),
        arithmetic_us,
        tensor_us,
        ASYNCHRONOUS_IMPERFECTION if tiles.by_tma else IMPERFECTION,
    )


def _taking_turns(tiling: Tiling, raw: Raw, tensor_us: float) -> float:
    """A warpgroup works out an operand, multiplies it and waits. Only another keeps the tensor cores busy meanwhile."""
    tiles, trips = tiling.tiles, tiling.depth_trips(tiling.problem.products[0])
    instructions = raw.work * tiles.k * SQUARE / WARP_SIZE
    gap_us = instructions * UNROLLED_INSTRUCTION_US + WGMMA_LATENCY_US + raw.reads_more * LOAD_LATENCY_US
    own_us = tensor_us * WARPGROUP_SIZE / tiles.threads + trips * gap_us
    return overlapped([tensor_us, own_us])


def _skipping(work: Work, skipped: float) -> Work:
    """Some block may still take every trip."""
    waiting_us = max(work.waiting_us * (1 - skipped), work.waiting_us / work.waves)
    return replace(work, waves=work.waves * (1 - skipped), waiting_us=waiting_us) if skipped else work


def _multiplying_time(tiling: Tiling, target: Target) -> float:
    """For one block's whole tiles, by the tensor cores or by the shared memory that they read, whichever is slower."""
    tiles, tensor_us, shared_bytes = tiling.tiles, 0.0, 0
    for product in tiling.problem.products:
        columns, dtype = tiling.accumulated(product.n), product.right.dtype
        depth_bytes = tiling.runs(product) * tiling.depth_trips(product) * tiling.depth(product) * dtype.bytes
        depth_bytes *= product.pieces
        flops = 2 * tiles.m * columns * depth_bytes // dtype.bytes
        tensor_us += flops * target.multiprocessors / tensor_rate(dtype, target)
        if raw := tiling.raw:
            rows, others = (tiles.n, tiles.m) if tiles.is_turned else (tiles.m, tiles.n)
            shared_bytes += 2 * raw.feed.bytes(rows * depth_bytes // dtype.bytes)
            shared_bytes += others * (1 + tiles.threads // tiles.atom.threads) * depth_bytes
            continue
        left_reads = tiles.warps_n if tiles.atom is MMA else columns // tiling.instruction_columns(columns, dtype)
        right_reads = tiles.warps_m * WARP_SIZE // tiles.atom.threads
        left_uses = left_reads + (not product.shares_left) if product.left else 0  # Each tile is also written once.
        shared_bytes += (tiles.m * left_uses + columns * (right_reads + (not product.shares_right))) * depth_bytes
    if tiles.atom is MMA:
        tensor_us /= MMA_SHARE if target.has_wgmma and dtype is not DType.F64 else 1
    elif not tiles.by_tma:
        tensor_us /= UNFED_SHARE
    return max(tensor_us, shared_bytes / SHARED_BYTES_PER_US)


# The dry run.


def _instructions(region: Region, part: Part) -> tuple[int, int, int]:
    """What one thread executes, the length of its code, and the most iterations that any of it runs for."""
    executed, size = part.instructions, 0
    iterations = 1
    inside = region.position
    stages = steps_of(Stage, part.steps) if part.tiling and part.tiling.tiles.by_tma else []
    by_tma = {box.view.node for stage in stages for box in stage.boxes}
    again = {} if part.tiling else repetitions(region, part.reads)
    for access, needs in part.reads.items():
        node, at, _ = access
        if node not in inside:
            if node in by_tma:
                continue
            code, repeats = _load_instructions(access)
            code += _gathering_instructions(access) if part.tiling else 0
        elif not (each := instructions_of(node)):
            continue
        else:
            if node.op.kind in FOLDS:
                if node.op.kind is Kind.CONTRACTION and part.tiling:
                    continue
                at = (*at, part.window.position) if part.window else tuple([i for x in (access, *needs) for i in x.at])
            unrolled, repeats = extents(at)
            code = each * unrolled
        repeats *= again.get(access, 1)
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


@memo
def _gathering_instructions(load: Access) -> int:
    """Where a tile is loaded element by element, each has an address, guards and divisions of its own."""
    guards = guards_of(load.at)
    if len(guards) < 2 or vector_run(load.offset, guards, 2)[1] > 1:
        return 0
    divisions = sum(isinstance(atom, Quotient | Remainder) for atom, _ in unguarded(load.offset).terms)
    return extents(load.at)[0] * (2 + 2 * len(guards) + 2 * divisions)


def _divisions(offset: Expr) -> int:
    """Instructions to divide anew for each element."""
    simplified = (unguarded(atom.expr) for atom, _ in offset.terms if isinstance(atom, Quotient | Remainder))
    divisions = [atom for value in simplified for atom, _ in value.terms if isinstance(atom, Quotient | Remainder)]
    return 3 * sum(any(digit.name.endswith("vector") for digit in atom.digits) for atom in divisions)


def _traffic(region: Region, part: Part) -> tuple[float, float]:
    """Bytes that the part moves to and from device memory, and that one block moves through the cache."""
    touched: dict[object, float] = defaultdict(float)
    block_bytes, inside = 0.0, region.position
    loads = [(access.node, access.node.shape, access.offset) for access in part.reads if access.node not in inside]
    stores = [(write.output, region.outputs[write.output].shape, write.offset) for write in part.writes]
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
