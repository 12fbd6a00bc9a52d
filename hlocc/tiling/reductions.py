"""Kernels in which threads fold together: along rows, along columns, or along both in one pass.

The data is seen as [outer, middle, inner]. A row fold runs along inner and a column fold along middle. An output has
an element for each row, for each column, or for each element of the data.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from hlocc.index.digits import (
    ceil_div,
    hardware_digits,
    loop_digit,
    only_first,
    power_of_two_above,
    register_digit,
)
from hlocc.index.expr import Digit, Expr, Level, delinearize, digits_of
from hlocc.index.folds import (
    FOLDS,
    Axis,
    fold_accesses,
    fold_needs,
    fold_size,
    kept_minor_size,
    result_dims,
)
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.kernel.steps import Accumulate, Barrier, Clear, Compute, Step, Steps, Write, along
from hlocc.kernel.storage import Total
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.support.grouping import grouped_by_use
from hlocc.target import WARP_SIZE
from hlocc.tiling.cost import instructions_of
from hlocc.tiling.loops import THREADS, vector_width
from hlocc.tiling.reducer import reduce_and_take
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Part, Reads, Refusal
from hlocc.tiling.trace import extents, trace, written

WIDE_THREADS = 512  # For long rows. More would leave a thread only 64 registers.
HELD_ELEMENTS = 32  # Of a row, by one thread.
STREAMED_ELEMENTS = 64  # Of all its arrays in one trip, by a thread of a wide block, which has 128 registers.
HOISTED_REGISTERS = 48
WORTH_HOISTING = 4  # Instructions.
SHORT_FOLD = 32  # One thread can fold fewer positions than this about as fast as several.
TINY_ROW = 8
MOST_UNSORTED = 6  # So few steps of a sweep fit the registers in any order.


@frozen
class Runs:
    """The rows, or the columns: how many there are, which one a thread is on, and how it goes along that."""

    count: int
    position: Expr
    along: Axis


@frozen
class Arrangement:
    blocks: int
    threads: int
    rows: Runs | None
    columns: Runs | None


def plan_reduction(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    folds = [node for node in region.behind(p.node for p in pieces) if node in region and node.op.kind in FOLDS]
    # A column fold goes first, since its frame has room for row folds too.
    folds.sort(key=lambda fold: (-_volume(fold), -kept_minor_size(fold)))
    for hero in folds:
        if frame := _frame(region, hero, folds, pieces, options):
            writes = list(_place(region, hero, frame, pieces))
            if writes:
                return _Planner(region, frame, writes).part()
    return None


def _volume(fold: Instruction) -> int:
    return fold_size(fold) * math.prod(result_dims(fold))


def _frame(
    region: Region, hero: Instruction, folds: Sequence[Instruction], pieces: Sequence[Piece], options: Options
) -> Arrangement | None:
    size, kept, inner = fold_size(hero), math.prod(result_dims(hero)), kept_minor_size(hero)
    busy = options.target.multiprocessors * THREADS
    spread_again = hero.op is Op.REDUCE and any(piece.size == _volume(hero) for piece in pieces)
    if size < SHORT_FOLD and not spread_again and (inner > 1 or hero.op is not Op.REDUCE):
        return None
    if hero.op in (Op.REDUCE_WINDOW, Op.CONVOLUTION) and kept >= busy:
        return None
    vector = vector_width(region, pieces, _volume(hero))
    if size < TINY_ROW and vector % size and not spread_again:
        return None  # It would have a lane for each element or two, and all would repeat what follows the fold.
    # A part of a concatenation takes as many registers as the whole would.
    arrays = sum(node not in region and node.shape.size >= _volume(hero) // 4 for node in region.behind(folds))
    if size < SHORT_FOLD and not spread_again and not arrays and kept >= busy:
        return None  # Lanes share a short row only so as to load it together.
    if inner == 1:
        vector, streams = math.gcd(vector, size), _streams(region, hero, folds, pieces)
        has_windows = any(fold is not hero and fold.op in (Op.REDUCE_WINDOW, Op.CONVOLUTION) for fold in folds)
        frame = _row_frame(kept, size, vector, arrays, streams, has_windows, options)
        if frame.threads == WIDE_THREADS and len(folds) > 2 and streams * vector > 2 * STREAMED_ELEMENTS:
            raise Refusal(f"a thread has too few registers for its share of {streams} arrays")
        return frame
    whole_rows = any(kept_minor_size(f) == 1 and (fold_size(f), _volume(f)) == (inner, _volume(hero)) for f in folds)
    return _column_frame(kept // inner, size, inner, math.gcd(vector, inner), arrays, whole_rows, options)


def _streams(region: Region, hero: Instruction, folds: Sequence[Instruction], pieces: Sequence[Piece]) -> int:
    """How many arrays pass through in one sweep, or 0 if a fold's result is needed for another sweep."""
    written = [piece.node for piece in pieces if piece.size == _volume(hero)]
    swept = region.behind([*written, *(operand for fold in folds for operand in fold.operands)])
    if any(node in region and node.op.kind in FOLDS for node in swept):
        return 0
    read = sum(node not in region and node.shape.size >= _volume(hero) // 4 for node in swept)
    return len(written) + max(read, 1)


def _row_frame(
    rows: int, size: int, vector: int, arrays: int, streams: int, has_windows: bool, options: Options
) -> Arrangement:
    """A row stays in registers if it fits, so that what follows a fold need not load it again."""
    vectors = size // vector
    held = max(min(HELD_ELEMENTS // vector, 8) // power_of_two_above(ceil_div(arrays, 2)), 1)
    lanes = power_of_two_above(max(ceil_div(vectors, held), min(vectors, 8)))
    while lanes < vectors and rows * lanes < 2 * THREADS * options.target.multiprocessors:
        lanes *= 2
    # Wide blocks are for holding a row, or for filling the GPU with few.
    is_long = lanes >= WIDE_THREADS
    lanes = min(lanes, THREADS if streams and rows >= 4 * options.target.multiprocessors else WIDE_THREADS)
    threads = max(lanes, THREADS)
    unroll = ceil_div(vectors, lanes)
    if unroll * vector > HELD_ELEMENTS:
        # An element that is folded from a window takes the registers of several.
        unroll = min(held, (4 if vector > 1 else 8) // (2 if has_windows else 1))
    if streams and is_long:
        steps = ceil_div(vectors, lanes * min(unroll, max(STREAMED_ELEMENTS // (streams * vector), 1)))
        unroll = ceil_div(vectors, lanes * steps)
    (block,) = hardware_digits(Level.BLOCK, block=ceil_div(rows, threads // lanes))
    row, lane = hardware_digits(Level.THREAD, row=threads // lanes, lane=lanes)
    step = loop_digit("step", ceil_div(vectors, unroll * lanes))
    along = Axis((step, register_digit("unroll", unroll), lane, register_digit("vector", vector)), size)
    return Arrangement(block.size, threads, Runs(rows, Axis((block, row), rows).position, along), None)


def _column_frame(
    outer: int, middle: int, inner: int, vector: int, arrays: int, whole_rows: bool, options: Options
) -> Arrangement:
    vectors, unroll = inner // vector, 1
    if whole_rows:
        lanes = min(power_of_two_above(ceil_div(vectors, max(8 // vector, 1))), WIDE_THREADS)
        unroll = ceil_div(vectors, lanes)
        if unroll * vector > HELD_ELEMENTS // 2:
            raise Refusal(f"rows of {inner} elements are too long to reduce in the same pass as the columns")
    else:
        lanes = min(power_of_two_above(vectors), WARP_SIZE)
        while lanes > 8 and outer * ceil_div(vectors, lanes) < options.target.multiprocessors:
            lanes //= 2
        lanes = max(lanes, THREADS // power_of_two_above(middle))
    threads = max(lanes, THREADS)
    batch, tile = hardware_digits(Level.BLOCK, batch=outer, tile=ceil_div(vectors, unroll * lanes))
    row, lane = hardware_digits(Level.THREAD, row=threads // lanes, lane=lanes)
    depth = 2 if whole_rows or arrays > 2 or vector > 8 else 4
    if not whole_rows:
        depth *= max(4 // vector, 1)  # Narrow loads need more in flight.
    depth = min(depth if unroll * vector <= 8 or not whole_rows else 1, ceil_div(middle, row.size))
    across = Axis((tile, register_digit("unroll", unroll), lane, register_digit("vector", vector)), inner)
    down = Axis((loop_digit("step", ceil_div(middle, depth * row.size)), register_digit("depth", depth), row), middle)
    rows = Runs(outer * middle, batch.expr * middle + down.position, across) if whole_rows else None
    columns = Runs(outer * inner, batch.expr * inner + across.position, down)
    return Arrangement(batch.size * tile.size, threads, rows, columns)


def _place(region: Region, hero: Instruction, frame: Arrangement, pieces: Sequence[Piece]) -> Iterator[Write]:
    """Writes for those pieces that have the size of something in the frame."""
    own = frame.columns or frame.rows
    assert own
    for piece in pieces:
        sources = [node for node in region.behind([piece.node]) if node in region and node.op.kind in FOLDS]
        fitting = [lines for lines in (frame.columns, frame.rows) if lines and lines.count == piece.size]
        if len(fitting) == 2 and all(kept_minor_size(fold) == 1 for fold in sources):
            fitting.reverse()
        if fitting and sources:
            yield piece.write_flat(fitting[0].position, only_first(*fitting[0].along.at_level(Level.THREAD)))
        elif hero.op is Op.REDUCE and piece.size == _volume(hero):
            element = fold_accesses(hero, delinearize(own.position, result_dims(hero)), own.along.position)[0]
            yield piece.write_flat(element.offset, own.position.guards + own.along.guards)


def _registers(value: Access) -> int:
    return extents(value.at)[0] * sum(ceil_div(array.dtype.bytes, 4) for array in value.node.shape.arrays())


class _Planner:
    """Orders the folds that the writes need into as few sweeps as their dependences allow."""

    def __init__(self, region: Region, frame: Arrangement, writes: Sequence[Write]) -> None:
        self.frame, self.writes = frame, writes
        self.claimed: dict[Access, Axis] = {}
        self.reads: Reads = trace(region, written(writes), self._claim)

    def _claim(self, access: Access) -> list[Access] | None:
        if access.node.op.kind in FOLDS:
            for lines in (self.frame.rows, self.frame.columns):
                # All threads on a line must want the same element.
                if (
                    lines
                    and fold_size(access.node) == lines.along.size
                    and digits_of(access.at) <= lines.position.digits
                ):
                    self.claimed[access] = lines.along
                    return fold_needs(access, lines.along)
        return None

    def part(self) -> Part:
        frame = self.frame
        steps = self._sweeps(frame.columns, self.writes, [], self._along_rows)
        kind = " and ".join(name for name, lines in (("row", frame.rows), ("column", frame.columns)) if lines)
        return Part(f"{kind} reduction", frame.blocks, frame.threads, steps, self.reads)

    def _along_rows(self, writes: Sequence[Write], wanted: Sequence[Access]) -> tuple[Step, ...]:
        return self._sweeps(self.frame.rows, writes, wanted, lambda inside, _: tuple(inside))

    def _sweeps(
        self,
        lines: Runs | None,
        writes: Sequence[Write],
        wanted: Sequence[Access],
        body: Callable[[Sequence[Write], Sequence[Access]], tuple[Step, ...]],
    ) -> tuple[Step, ...]:
        """Steps that make the writes, and after which the folds along the lines that `wanted` needs are known."""
        if lines is None:
            return body(writes, wanted)
        axis = lines.along
        depth = self._depths(axis, [*written(writes), *wanted], through_others=lines is self.frame.columns)
        moving: set[Digit] = {digit for digit in axis.digits if digit.size > 1}
        inside = [write for write in writes if moving & write.offset.digits]
        sweeps: list[tuple[Step, ...]] = []
        own = [access for access in depth if self.claimed.get(access) is axis]
        for phase in range(max(depth.values(), default=0) + 1):
            folds = [access for access in own if depth[access] == phase + 1]
            ready = [write for write in inside if max(depth[access] for access in written([write])) == phase]
            if folds or ready:
                sweeps.append(self._sweep(axis, body(ready, [x for fold in folds for x in self.reads[fold]]), folds))
        outside = body([write for write in writes if write not in inside], [])
        if outside and ready and any(x.offset.lookups for x in self.reads):
            # What is gathered from a row is taken first, so that the last sweep can write over the row.
            sweeps.insert(-1, (*outside, Barrier(self.frame.threads)))
        else:
            sweeps.append(outside)
        return tuple(step for sweep in sweeps for step in sweep)

    def _sweep(self, axis: Axis, steps: Sequence[Step], folds: Sequence[Access]) -> tuple[Step, ...]:
        """Go along the axis, taking the steps and folding."""
        totals = [Total(fold, starts_at_initial=not axis.at_level(Level.THREAD)) for fold in folds]
        trip = self._side_by_side([*steps, *(Accumulate(total, axis) for total in totals)])
        hoisted = [Compute(values)] if (values := self._invariants(axis, trip)) else []
        return *map(Clear, totals), *hoisted, *along(axis, trip), *reduce_and_take(totals, axis, self.frame.threads)

    def _invariants(self, axis: Axis, trip: Steps) -> tuple[Access, ...]:
        """What each trip would work out again for its lines, the costliest first, as far as registers allow.

        LLVM moves no load out of a loop, and so nothing that is computed from one.
        """
        loop = axis.at_level(Level.LOOP)
        if not loop or (self.frame.rows and self.frame.columns):
            return ()

        def is_invariant(access: Access) -> bool:
            return digits_of(access.at).isdisjoint(loop)

        def work(access: Access) -> int:
            behind = post_order([access], lambda x: () if x in self.claimed else self.reads[x])
            inside = [x.node for x in behind if self.reads[x] and x not in self.claimed]
            return sum(instructions_of(x) * (fold_size(x) if x.op.kind in FOLDS else 1) for x in inside)

        def needs(access: Access) -> list[Access]:
            return [] if is_invariant(access) else self.reads[access]

        def source(access: Access) -> Access:
            while access.node.op.kind is Kind.REINDEX and len(self.reads[access]) == 1:
                (access,) = self.reads[access]
            return access

        reached = post_order([need for step in trip for need in step.needs], needs)
        inner = {digit for x in reached for digit in digits_of(x.at) if digit.level is Level.LOOP}
        works = {source(x): work(x) for x in reached if is_invariant(x) and inner.isdisjoint(digits_of(x.at))}
        chosen, registers = [], 0
        for access in sorted(works, key=lambda x: -works[x]):
            registers += _registers(access)
            if works[access] >= WORTH_HOISTING and registers <= HOISTED_REGISTERS:
                chosen.append(access)
        return tuple(chosen)

    def _side_by_side(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """Those that share elements stay together, so that a thread need not hold the elements of all at once."""
        if len(steps) <= MOST_UNSORTED or not all(isinstance(step, Write | Accumulate) for step in steps):
            return tuple(steps)

        def elements(number: int) -> list[Access]:
            behind = post_order(steps[number].needs, lambda access: self.reads.get(access, ()))
            return [access for access in behind if digits_of(access.at)]

        return tuple(steps[number] for group in grouped_by_use(range(len(steps)), elements) for number in sorted(group))

    def _depths(self, axis: Axis, roots: Sequence[Access], through_others: bool) -> dict[Access, int]:
        """How many folds along the axis, one after another, each element waits for."""

        own = {fold for fold, along in self.claimed.items() if along is axis}
        needs = self.reads if through_others else self.reads | {fold: [] for fold in self.claimed if fold not in own}
        depth: dict[Access, int] = {}
        for access in post_order(roots, needs.__getitem__):
            depth[access] = max(map(depth.__getitem__, needs[access]), default=0) + (access in own)
        return depth
