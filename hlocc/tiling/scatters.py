"""Scatter, in place. Threads share out the updates, and combine those that meet as early as they can."""

import math
from collections.abc import Sequence
from enum import Enum, auto

from hlocc.index.digits import ceil_div, hardware_digits, loop_digit, power_of_two_above, register_digit, vector_run
from hlocc.index.expr import Digit, Index, Level, Within, delinearize, guards_of, linearize
from hlocc.index.folds import Axis
from hlocc.index.moves import Access
from hlocc.index.scatters import ScatterOperands, leading_batch, row_length, scattered_index, window_sizes
from hlocc.ir.attrs import Scatter, TupleIndex
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import covers_target, reducer_op
from hlocc.kernel.steps import Custom, Step, Write
from hlocc.kernel.storage import VECTOR_BYTES, Buffer
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.target import KIB, WARP_SIZE, Target
from hlocc.tiling.cost import LOAD_LATENCY_US, SECTOR_BYTES, atomics_time, cache_time
from hlocc.tiling.lines import power_of_two_below
from hlocc.tiling.loops import THREADS
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Part, Refusal
from hlocc.tiling.trace import trace

ATOMICS = {Op.ADD: "add", Op.MINIMUM: "min", Op.MAXIMUM: "max", Op.AND: "and", Op.OR: "or", Op.XOR: "xor"}
EXTREMES = (Op.MINIMUM, Op.MAXIMUM)
HELD_ROWS = 4  # Of one thread, once the GPU is full.
BINS_BYTES = 48 * KIB
UPDATES_PER_BIN = 8  # The least that makes a block's bins worth clearing and passing on.
BINNING_BLOCKS = 4  # For each multiprocessor.
BINNING_US = 1.0  # To clear the bins and to read them back.


class Method(Enum):
    UNIQUE = auto()  # No two updates meet.
    ATOMIC = auto()
    RUNS = auto()  # Updates that meet are neighbours. The thread of the first applies them all, in order.


@frozen
class Spread:
    """The updates as [batch, rows, columns], where a row is as much of a window as lies together in memory."""

    batch: Digit  # Of blocks that keep to one batch of the target.
    rows: Axis
    columns: Axis

    @staticmethod
    def of(node: Instruction, vector: int, apart: int = 1, together: int = 1, blocks: int | None = None) -> "Spread":
        """A thread holds `apart` runs of `together` rows. Given `blocks`, about so many loop over all the rows."""
        batch, columns = leading_batch(node) if blocks else 1, row_length(node)
        rows, vectors = node.operands[-1].shape.size // (batch * columns), columns // vector
        lanes = min(power_of_two_above(vectors), WARP_SIZE)
        while lanes < min(vectors, THREADS) and (vectors % (2 * lanes) == 0 or THREADS // lanes >= 2 * rows):
            lanes *= 2
        across, tiles = ceil_div(vectors, lanes), ceil_div(rows, THREADS // lanes * apart * together)
        sweeps = ceil_div(tiles, max(blocks // (batch * across), 1)) if blocks else 1
        of_block = hardware_digits(Level.BLOCK, batch=batch, down=ceil_div(tiles, sweeps), across=across)
        row, lane = hardware_digits(Level.THREAD, row=THREADS // lanes, lane=lanes)
        down = loop_digit("sweep", sweeps), register_digit("apart", apart), row, register_digit("together", together)
        along = of_block[2], lane, register_digit("vector", vector)
        return Spread(of_block[0], Axis((of_block[1], *down), rows), Axis(along, columns))

    @property
    def blocks(self) -> int:
        return self.batch.size * self.rows.digits[0].size * self.columns.digits[0].size

    @property
    def sweep(self) -> Digit:
        return self.rows.digits[1]

    @property
    def apart(self) -> Digit:
        return self.rows.digits[2]

    @property
    def row(self) -> Digit:
        return self.rows.digits[3]

    @property
    def together(self) -> Digit:
        return self.rows.digits[4]

    @property
    def vector(self) -> Digit:
        return self.columns.digits[2]

    @property
    def rows_in_warp(self) -> int:
        return max(WARP_SIZE // self.row.stride, 1)

    @property
    def guards(self) -> tuple[Within, ...]:
        return *self.rows.guards, *self.columns.guards

    def index(self, node: Instruction) -> Index:
        """In the updates."""
        dims, at = node.operands[-1].shape.dims, (self.batch.expr, self.rows.position, self.columns.position)
        return delinearize(linearize(at, (self.batch.size, self.rows.size, self.columns.size)), dims)


@frozen
class Bins:
    """A block's own target, in shared memory. Each element has a copy for each row of a warp, or as many as fit."""

    buffer: Buffer
    size: int
    copies: int


@frozen
class Update(Custom):
    node: Instruction
    method: Method
    spread: Spread
    writes: dict[int, Write]  # By the position of the array among the scatter's results.
    later: Digit  # For RUNS: how many rows past its own a thread has got.
    bins: Bins | None = None
    joins_lanes: bool = False  # Whether a warp combines neighbouring rows that meet, as each thread does its own.

    @property
    def title(self) -> str:
        how = f", in {self.bins.size} bins" if self.bins else ""
        return f"scatter {self.node.name}, {self.method.name.lower()}{how}{', joining lanes' * self.joins_lanes}"

    @property
    def inner(self) -> tuple[Step, ...]:
        return tuple(self.writes.values())

    @property
    def stores(self) -> Sequence[Buffer]:
        return [self.bins.buffer] if self.bins else []

    @property
    def at(self) -> Index:
        return self.spread.index(self.node)

    @property
    def later_at(self) -> Index:
        return (self.at[0] + self.later.expr).within(self.later.size), *self.at[1:]


def scatter_behind(node: Instruction) -> tuple[Instruction, int] | None:
    """The scatter of which the node is a result, and which one."""
    if isinstance(node.attrs, TupleIndex):
        return (node.operands[0], node.attrs.index) if node.operands[0].op is Op.SCATTER else None
    return (node, 0) if node.op is Op.SCATTER and not covers_target(node) else None


def has_atomic(op: Op | None, dtype: DType, options: Options) -> bool:
    """Only a sum of floats depends on the order."""
    if op in EXTREMES:
        return dtype.bits >= 16 and not dtype.is_complex
    if dtype.is_integer:
        return dtype.bits >= 32 and op in ATOMICS
    has_add = options.target.capability >= 90 if dtype is DType.BF16 else dtype.real.bits >= 16
    return has_add and op is Op.ADD and not options.deterministic


def atomic_bytes(op: Op | None, dtype: DType, target: Target) -> int:
    """The most that one instruction updates in global memory."""
    if op is not Op.ADD or dtype.is_integer or dtype.real is DType.F64:
        return dtype.bytes
    return VECTOR_BYTES if target.capability >= 90 else 4


def unsorted_method(node: Instruction, options: Options) -> Method | None:
    """How to run a scatter without sorting its indices, if there is a way."""
    numbers = node.attrs_as(Scatter)
    not_choices = (numbers.index_vector_dim, *numbers.scatter_indices_batching_dims)
    choices = math.prod(n for d, n in enumerate(ScatterOperands.of(node).indices.shape.dims) if d not in not_choices)
    if numbers.unique_indices or choices == 1:
        return Method.UNIQUE
    return Method.ATOMIC if has_atomic(reducer_op(node.calls[0]), node.operands[0].shape.dtype, options) else None


def is_in_runs(node: Instruction) -> bool:
    """Whether it has the form that the pass for scatters gives it: sorted rows of indices, with windows apart."""
    numbers, sizes = node.attrs_as(Scatter), window_sizes(node)
    rows = ScatterOperands.of(node).indices.shape.rank == 2 and numbers.index_vector_dim == 1
    apart = all(sizes[d] == 1 for d in numbers.scatter_dims_to_operand_dims) and not numbers.input_batching_dims
    return numbers.indices_are_sorted and rows and apart and 0 not in numbers.update_window_dims


def _mean_run(node: Instruction) -> float:
    """How many updates meet at each element, if they fall evenly."""
    indexed = (*node.attrs_as(Scatter).scatter_dims_to_operand_dims, *node.attrs_as(Scatter).input_batching_dims)
    dims, sizes = node.operands[0].shape.dims, window_sizes(node)
    return node.operands[-1].shape.size / math.prod(dims[d] if d in indexed else sizes[d] for d in range(len(dims)))


def serial_run_us(node: Instruction) -> float:
    """For one thread to go through a run, with a load in each trip that decides whether there is another."""
    return _mean_run(node) * LOAD_LATENCY_US


def plan_scatter(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    results = {piece: found for piece in pieces if piece.node in region and (found := scatter_behind(piece.node))}
    if not results:
        return None
    node, _ = next(iter(results.values()))
    operands = ScatterOperands.of(node)
    method = unsorted_method(node, options) or (Method.RUNS if is_in_runs(node) else None)
    if method is None:
        raise Refusal(f"the indices of '{node.name}' must be sorted first")
    sources = [region.input_behind(target) for target in operands.targets]
    others = [x for x in region.outputs if not (found := scatter_behind(x)) or found[0] is not node]
    if None in sources or not set(sources).isdisjoint(region.behind([operands.indices, *operands.updates, *others])):
        raise Refusal(f"'{node.name}' updates its operand in place, so that must be complete and otherwise unused")

    if method is Method.ATOMIC:
        spread, bins, joins_lanes, serial_us = _plan_atomics(node, options.target)
    else:
        spread, bins, joins_lanes = Spread.of(node, _vector(node, VECTOR_BYTES)), None, False
        serial_us = serial_run_us(node) if method is Method.RUNS else 0
    at = spread.index(node)
    destination = scattered_index(node, at)
    guards = tuple(dict.fromkeys((*spread.guards, *guards_of(destination))))
    writes = {}
    for piece, (scatter, position) in results.items():
        if scatter is node:
            value = Access(piece.node, destination, guards)
            writes[position] = Write(piece.output, value, value.offset)
    later = loop_digit("later", operands.updates[0].shape.dims[0] if method is Method.RUNS else 1)
    step = Update(node, method, spread, writes, later, bins, joins_lanes)
    reads = [Access(x, at) for x in operands.updates] + [Access(x, destination) for x in operands.targets]
    return Part("scatter", spread.blocks, THREADS, (step,), trace(region, reads), serial_us=serial_us)


def _vector(node: Instruction, most_bytes: int) -> int:
    """How many of a row's elements a thread should take: as many as are sure to stay an aligned vector."""
    dtype = node.operands[-1].shape.dtype
    wanted = math.gcd(max(most_bytes // dtype.bytes, 1), row_length(node))
    destination = scattered_index(node, Spread.of(node, wanted).index(node))
    offset = linearize(destination, node.operands[0].shape.dims)
    return vector_run(offset, guards_of(destination), wanted)[1]


def _plan_atomics(node: Instruction, target: Target) -> tuple[Spread, Bins | None, bool, float]:
    """Straight to global memory or through bins, whichever is quicker. It ends with how long the atomics queue."""
    updates, is_sorted = node.operands[-1].shape, node.attrs_as(Scatter).indices_are_sorted
    vector = _vector(node, atomic_bytes(reducer_op(node.calls[0]), updates.dtype, target))
    row_bytes, run = row_length(node) * updates.dtype.bytes, _mean_run(node)
    held = HELD_ROWS if updates.size >= 4 * HELD_ROWS * vector * THREADS * target.multiprocessors else 1
    # Ids are often sorted without saying so. Where a row fills sectors, it costs nothing to take neighbouring rows.
    is_together = is_sorted or row_bytes >= SECTOR_BYTES
    direct = Spread.of(node, vector, together=held) if is_together else Spread.of(node, vector, apart=held)
    joins_lanes = is_sorted and direct.rows_in_warp > 1 and run > 1
    joined = min(held * direct.rows_in_warp, max(run, 1)) if is_sorted else 1
    sectors = updates.size / row_length(node) * ceil_div(row_bytes, SECTOR_BYTES)
    direct_us = atomics_time(sectors / joined, node.shape.bytes, target)

    dtype = DType.F32 if updates.dtype.is_float and updates.dtype.bits < 32 else updates.dtype
    size = node.shape.size // leading_batch(node)
    blocks = min(BINNING_BLOCKS * target.multiprocessors, updates.size // (UPDATES_PER_BIN * max(size, THREADS)))
    if dtype.is_complex or dtype.bits < 32 or size * dtype.bytes > BINS_BYTES or blocks < leading_batch(node):
        return direct, None, joins_lanes, direct_us
    binned = Spread.of(node, 1, 2, HELD_ROWS, blocks)
    passed_on = binned.blocks * ceil_div(size * updates.dtype.bytes, SECTOR_BYTES)
    binned_us = BINNING_US + atomics_time(passed_on, node.shape.bytes, target)
    if binned_us + cache_time(updates.bytes / min(binned.blocks, target.multiprocessors), target) >= direct_us:
        return direct, None, joins_lanes, direct_us
    copies = min(binned.rows_in_warp, power_of_two_below(BINS_BYTES // (size * dtype.bytes)))
    bins = Bins(Buffer(f"{node.name}.bins", dtype, size * copies), size, copies)
    return binned, bins, copies < binned.rows_in_warp, binned_us
