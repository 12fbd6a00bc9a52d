"""Windows that overlap, off the tensor cores: depthwise convolutions, filters of signals, moving sums.

A thread takes neighbouring results along one dimension, and loads once the *run* of elements that their windows cover.
Where a long window runs along memory, the block first stages its elements and the weights in shared memory. Where
results are few, as in a depthwise filter's gradient, a team of threads shares each window.
"""

import math
from collections.abc import Iterator, Sequence

from hlocc.index.digits import at_level, ceil_div, hardware_digits, loop_digit, number, only_first, register_digit
from hlocc.index.expr import ZERO, Digit, Expr, Index, Level, delinearize, guards_of, linearize, unguarded
from hlocc.index.folds import (
    FOLDS,
    Axis,
    SlidingAxis,
    accumulator_types,
    fold_accesses,
    fold_needs,
    fold_size,
    folded_dims,
    folded_filter_dims,
    folded_operands,
    result_dims,
)
from hlocc.index.moves import Access
from hlocc.ir.attrs import Convolution, WindowDim, Windowed
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.kernel.steps import Accumulate, Assume, Clear, Fetch, Stage, Steps, When, looped
from hlocc.kernel.storage import VECTOR_BYTES, Buffer, Total
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.target import KIB, WARP_SIZE
from hlocc.tiling.loops import THREADS
from hlocc.tiling.products.follow import follow
from hlocc.tiling.reducer import reduce_and_take
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Part
from hlocc.tiling.trace import trace, written

ACCUMULATOR_BYTES = 128  # Of a thread.
MOST_NEIGHBOURS = 8
MOST_UNROLLED_TAPS = 16
UNROLLED_TERMS = 384  # A thread that has no more needs no loop.
SHORTEST_SHARE = 32  # Of a window, for each thread of a team.
MOST_MEMBERS = 32
LEAST_REUSE = 1.5
LOAD_INSTRUCTIONS = 4  # A warp's load keeps the cache busy for at least as long as so many take to issue.

STAGING_THREADS = 128
STAGED_TAPS = 32  # Unrolled.
STAGED_STEPS = (20, 12, 4)  # Between lanes. Odd numbers of vectors fall in different banks.
STAGED_WINDOW_BYTES = 8 * KIB  # A longer window is staged piece by piece.
SHORTEST_STAGED_LINE = 3 * STAGING_THREADS


@frozen
class Slide:
    """One dimension of a window, and where it is in the result, in the image and among the folded dimensions."""

    node: Instruction
    window: WindowDim
    result: int
    image: int
    folded: int

    @property
    def results(self) -> int:
        return result_dims(self.node)[self.result]

    @property
    def elements(self) -> int:
        return self.node.operands[0].shape.dims[self.image]

    @property
    def is_minor(self) -> bool:
        return math.prod(self.node.operands[0].shape.dims[self.image + 1 :]) == 1

    @property
    def vector(self) -> int:
        return max(VECTOR_BYTES // self.node.operands[0].shape.dtype.bytes, 1)

    def trips(self, taps: int) -> list[int]:
        """Along each folded dimension."""
        return [ceil_div(n, taps) if d == self.folded else n for d, n in enumerate(folded_dims(self.node))]

    def run(self, neighbours: int, taps: int) -> int:
        return (neighbours - 1) * self.window.stride + (taps - 1) * self.window.window_dilation + 1


@frozen
class Portion:
    """What each thread takes."""

    neighbours: int
    taps: int  # That are unrolled.
    channels: int = 1  # A vector of the result's last dimension, if the window does not slide along that.
    team: int = 1  # Threads that share its windows.
    is_staged: bool = False


def plan_window(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    folds = [node for node in region.behind(p.node for p in pieces) if node in region and node.op.kind in FOLDS]
    if len(folds) != 1 or folds[0].op not in (Op.CONVOLUTION, Op.REDUCE_WINDOW):
        return None
    (node,) = folds
    slide = max(_slides(node), key=lambda slide: slide.result, default=None)
    busy = THREADS * options.target.multiprocessors
    portion = slide and (_staged_portion(slide, busy) or _direct_portion(slide, busy))
    return _Window(slide, portion).part(region, pieces) if slide and portion else None


def _slides(node: Instruction) -> Iterator[Slide]:
    """The dimensions in which windows overlap."""
    if isinstance(conv := node.attrs, Convolution):
        labels, order = conv.dim_labels, folded_filter_dims(node)
        places = zip(conv.window, labels.result[2:], labels.lhs[2:], map(order.index, labels.rhs[2:]))
    else:
        window = node.attrs_as(Windowed).window
        places = zip(window, *[range(len(window))] * 3)
    for place in places:
        slide = Slide(node, *place)
        if slide.window.base_dilation == 1 and slide.window.size > slide.window.stride and slide.results > 1:
            yield slide


def _accumulators(node: Instruction) -> int:
    """How many results a thread can hold."""
    return ACCUMULATOR_BYTES // sum(max(dtype.bytes, 4) for dtype in accumulator_types(node))


def _staged_portion(slide: Slide, busy: int) -> Portion | None:
    node, window = slide.node, slide.window
    if not slide.is_minor or window.size <= MOST_UNROLLED_TAPS or slide.results < SHORTEST_STAGED_LINE:
        return None
    lines = math.prod(result_dims(node)) // slide.results
    if (most_taps := min(STAGED_TAPS // window.window_dilation, _accumulators(node)) // 4 * 4) == 0:
        return None
    taps = ceil_div(window.size, 4 * ceil_div(window.size, most_taps)) * 4
    counts = {step // math.gcd(step, window.stride) for step in STAGED_STEPS} | {4}
    counts = {n for n in counts if n * window.stride <= STAGED_TAPS and n <= _accumulators(node)}

    def time(neighbours: int) -> int:
        threads = lines * ceil_div(slide.results, neighbours * STAGING_THREADS) * STAGING_THREADS
        return max(threads, busy) * (neighbours * taps + slide.run(neighbours, taps) + taps)

    if not counts or lines * slide.results < busy:
        return None
    return Portion(min(sorted(counts), key=time), taps, is_staged=True)


def _direct_portion(slide: Slide, busy: int) -> Portion | None:
    node, dims = slide.node, result_dims(slide.node)
    taps = ceil_div(slide.window.size, ceil_div(slide.window.size, MOST_UNROLLED_TAPS))
    channels = 1 if slide.result == len(dims) - 1 else math.gcd(dims[-1], slide.vector, _accumulators(node) // 8 or 1)
    lines = math.prod(dims) // (slide.results * channels)

    trips = max(slide.trips(taps))

    def time(portion: Portion) -> int:
        neighbours, loads = portion.neighbours, slide.run(portion.neighbours, taps)
        if slide.is_minor:  # Lanes are far apart, so a narrow load takes as long as a vector.
            vector = math.gcd(neighbours * slide.window.stride, slide.elements, slide.vector)
            loads = ceil_div(loads + vector - 1, vector) * ceil_div(neighbours, slide.vector)
        threads = lines * ceil_div(slide.results, neighbours) * portion.team
        each = ceil_div(trips, portion.team) * (neighbours * taps + LOAD_INSTRUCTIONS * (loads + taps))
        return max(threads, 2 * busy) * each

    most_neighbours = min(MOST_NEIGHBOURS, _accumulators(node) // channels)
    largest_team = min(fold_size(node) // SHORTEST_SHARE if channels > 1 else 1, MOST_MEMBERS)
    teams = [2**i for i in range(max(largest_team, 1).bit_length())]
    counts = [n for n in range(2, most_neighbours + 1) if _reuse(slide, n, taps) >= LEAST_REUSE]
    best = min((Portion(n, taps, channels, team) for team in teams for n in counts), key=time, default=None)
    return best if best and math.prod(dims) * best.team >= busy else None


def _reuse(slide: Slide, neighbours: int, taps: int) -> float:
    """How many terms a loaded element is in, on average."""
    if slide.node.op is Op.CONVOLUTION:
        return 2 * neighbours * taps / (slide.run(neighbours, taps) + taps)
    return neighbours * taps / slide.run(neighbours, taps)


class _Window:
    """The digits of one kernel."""

    def __init__(self, slide: Slide, portion: Portion) -> None:
        self.slide, self.portion = slide, portion
        self.threads = STAGING_THREADS if portion.is_staged else THREADS
        self.member, self.thread = hardware_digits(
            Level.THREAD, member=portion.team, thread=self.threads // portion.team
        )
        self.neighbour, self.tap = register_digit("neighbour", portion.neighbours), register_digit("tap", portion.taps)

        steps, pieces = ceil_div(slide.window.size, portion.taps), 1
        if portion.is_staged:
            element_bytes = sum(operand.shape.dtype.bytes for operand in folded_operands(slide.node))
            pieces = ceil_div(slide.run(1, slide.window.size) * element_bytes, STAGED_WINDOW_BYTES)
        trips = slide.trips(portion.taps)
        self.shared = trips.index(max(trips)) if portion.team > 1 else None  # The dimension that a team divides.
        self.piece = self.member if self.shared == slide.folded else loop_digit("piece", pieces)
        self.step = loop_digit("step", ceil_div(steps, self.piece.size))

        # The first result that the block stages for, and the thread's first one after that.
        self.block_start, self.thread_start = ZERO, ZERO
        self.blocks, at = self._deal()
        self.fold = Access(slide.node, at)
        self.axis = self._axis()

    def _deal(self) -> tuple[int, Index]:
        slide, portion = self.slide, self.portion
        counts = list(result_dims(slide.node))
        counts[-1] //= portion.channels
        if portion.is_staged:
            counts[slide.result] = ceil_div(slide.results, portion.neighbours * self.threads)
            (block,) = hardware_digits(Level.BLOCK, block=math.prod(counts))
            at = list(delinearize(block.expr, tuple(counts)))
            self.block_start = at[slide.result] * (portion.neighbours * self.threads)
            self.thread_start = self.thread.expr * portion.neighbours
        elif portion.team > 1:  # Blocks that read the same channels are neighbours, and so find them in the cache.
            counts[slide.result] = ceil_div(slide.results, portion.neighbours)
            order = ceil_div(counts[-1], self.thread.size), *counts[:-1]
            (block,) = hardware_digits(Level.BLOCK, block=math.prod(order))
            tile, *at = delinearize(block.expr, order)
            at.append((tile * self.thread.size + self.thread.expr).within(counts[-1]))
            self.thread_start = at[slide.result] * portion.neighbours
        else:
            counts[slide.result] = ceil_div(slide.results, portion.neighbours)
            (block,) = hardware_digits(Level.BLOCK, block=ceil_div(math.prod(counts), self.threads))
            at = list(delinearize(number(block, self.thread).within(math.prod(counts)), tuple(counts)))
            self.thread_start = at[slide.result] * portion.neighbours
        at[-1] = at[-1] * portion.channels + register_digit("vector", portion.channels).expr
        at[slide.result] = (self.block_start + self.thread_start + self.neighbour.expr).within(slide.results)
        return block.size, tuple(at)

    def _axis(self) -> SlidingAxis:
        slide, portion, window = self.slide, self.portion, self.slide.window
        sizes = {d: size for d, size in enumerate(folded_dims(slide.node)) if d != slide.folded}
        terms = portion.neighbours * portion.channels * self.tap.size
        self.others: dict[int, Axis] = {}
        digits: tuple[Digit, ...]
        for d in reversed(sizes):
            terms *= sizes[d]
            if d == self.shared:
                digits = loop_digit(f"fold{d}", ceil_div(sizes[d], portion.team)), self.member
            elif terms * self.step.size <= UNROLLED_TERMS and not portion.is_staged:
                digits = (register_digit(f"fold{d}", sizes[d]),)
            else:
                digits = (loop_digit(f"fold{d}", sizes[d]),)
            self.others[d] = Axis(digits, sizes[d])

        start = (self.block_start + self.thread_start) * window.stride
        start += number(self.piece, self.step) * (portion.taps * window.window_dilation) - window.pad_low
        # The run is widened to whole vectors, where they can be loaded as such.
        vector = math.gcd(slide.vector, *(scale for _, scale in start.terms)) if slide.is_minor else 1
        vector = vector if portion.is_staged else math.gcd(vector, slide.elements)
        self.lead = start.constant % vector
        run = register_digit("run", ceil_div(self.lead + slide.run(portion.neighbours, portion.taps), vector) * vector)
        return SlidingAxis(
            (*(x for d in sizes for x in self.others[d].digits), self.piece, self.step, self.tap),
            fold_size(slide.node),
            self._position(number(self.step, self.tap)),
            slide.image,
            (start - self.lead + run.expr).within(slide.elements),
            run,
            self.neighbour.expr * window.stride + self.tap.expr * window.window_dilation + self.lead,
        )

    def _position(self, in_piece: Expr) -> Expr:
        at = [self.others[d].position for d in sorted(self.others)]
        tap = self.piece.expr * (self.step.size * self.tap.size) + in_piece
        at.insert(self.slide.folded, tap.within(self.slide.window.size))
        return linearize(tuple(at), folded_dims(self.slide.node))

    def part(self, region: Region, pieces: Sequence[Piece]) -> Part | None:
        node, at, _ = self.fold
        reached, size = follow(region, node, at), math.prod(result_dims(node))
        taken = [piece for piece in pieces if piece.node in reached and piece.size == size]
        writes = tuple(piece.write(reached[piece.node], guards_of(at) + only_first(self.member)) for piece in taken)
        if not writes:
            return None

        total, needs = Total(self.fold, starts_at_initial=self.portion.team == 1), fold_needs(self.fold, self.axis)
        stages, fetches = self._staging(needs) if self.portion.is_staged else ([], [])
        steps: Steps = (*fetches, Accumulate(total, self.axis))
        if stages or (self.step.size > 1 and not self.slide.is_minor):  # Else most warps would take both paths.
            steps = self._with_fast_path(steps)
        steps = (*stages, *self._skipping_padded_lines(looped(self.step, steps)))
        for digit in reversed(self.axis.at_level(Level.LOOP)):
            steps = steps if digit is self.step else looped(digit, steps)

        sources = [*(stage.value for stage in stages), *needs[len(stages) :]]
        reads = trace(region, written(writes), lambda access: sources if access == self.fold else None)
        steps = (Clear(total), *steps, *reduce_and_take([total], self.axis, self.threads), *writes)
        return Part("sliding window", self.blocks, self.threads, steps, reads, window=self.axis)

    def _staging(self, needs: Sequence[Access]) -> tuple[list[Stage], list[Fetch]]:
        """For each folded operand."""
        slide, window = self.slide, self.slide.window
        stages, fetches = [], []
        for i, need in enumerate(needs[: len(folded_operands(slide.node))]):
            if self.axis.slides(slide.node, i):
                slot = self.thread_start * window.stride + self.axis.run.expr
                slot += self.step.expr * (self.tap.size * window.window_dilation)
                place = self._spread(f"staged{i}", slot.hi + 1)
                coordinate = (self._staged_start + place).within(slide.elements)
                value = Access(need.node, (*need.at[: slide.image], coordinate, *need.at[slide.image + 1 :]))
            else:
                slot = number(self.step, self.tap)
                place = self._spread(f"staged{i}", slot.hi + 1)
                value = fold_accesses(slide.node, self.fold.at, self._position(place))[i].element
            buffer = Buffer(f"{slide.node.name}.{i}", need.node.shape.dtype, place.hi + 1)
            stages.append(Stage(value, buffer, place, place.guards))
            fetches.append(Fetch(need.element, buffer, slot))
        return stages, fetches

    @property
    def _staged_start(self) -> Expr:
        window = self.slide.window
        start = self.block_start * window.stride - window.pad_low - self.lead
        return start + self.piece.expr * (self.step.size * self.tap.size * window.window_dilation)

    def _spread(self, name: str, size: int) -> Expr:
        """The slots that a thread fills, of at least so many."""
        vector = register_digit("staged_vector", self.slide.vector)
        vectors = ceil_div(size, vector.size)
        portion: tuple[Digit, ...] = register_digit(name, ceil_div(vectors, self.threads)), self.thread
        return number(*portion).within(vectors) * vector.size + vector.expr

    @property
    def _element(self) -> Access:
        return fold_accesses(self.slide.node, self.fold.at, self.axis.position)[0]

    def _skipping_padded_lines(self, steps: Steps) -> Steps:
        """One branch spares a selection for each term."""
        lines = guards_of(i for d, i in enumerate(self._element.at) if d != self.slide.image)
        guards = [x for x in self._element.guards if x in lines and not at_level(x.digits, Level.REGISTER)]
        margins = [margin for x in guards for margin in _margins(unguarded(x.value), 1, x.size)]
        return (When(tuple(margins), (Assume(tuple(guards), ()), *steps)),) if margins else steps

    def _with_fast_path(self, steps: Steps) -> Steps:
        """A step tests nothing if it has all its taps and meets no padding."""
        slide, window = self.slide, self.slide.window
        first_tap = number(self.piece, self.step) * self.tap.size
        start, threads = self.thread_start, 1
        if self.portion.is_staged:  # A warp's lanes agree.
            start, threads = self.thread.expr // WARP_SIZE * (WARP_SIZE * self.neighbour.size), WARP_SIZE
        first = (self.block_start + unguarded(start)) * window.stride + first_tap * window.window_dilation
        run = slide.run(threads * self.neighbour.size, self.tap.size)
        margins = (
            *_margins(first - window.pad_low, run, slide.elements),
            *_margins(first_tap, self.tap.size, window.size),
        )
        guards = tuple(guard for guard in self._element.guards if guard in self._element.at[slide.image].guards)
        return (When(margins, (Assume(guards, ()), *steps), steps),) if guards else steps


def _margins(first: Expr, length: int, size: int) -> list[Expr]:
    """None is negative if a run lies inside a dimension."""
    return [margin for margin in (first, first * -1 + (size - length)) if margin.lo < 0]
