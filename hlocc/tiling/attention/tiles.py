"""The size of attention's tiles, and where in a block each score and each total is held."""

from collections.abc import Iterator

from hlocc.index.digits import ceil_div, hardware_digits, loop_digit, number, power_of_two_above, register_digit
from hlocc.index.expr import Digit, Expr, Index, Level, Within
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE, WARPGROUP_SIZE, Target
from hlocc.tiling.attention.chain import Chain
from hlocc.tiling.tiles import BUSY_SHARE

WARP_ROWS = 16
MOST_ROWS = 128
PANEL = 64  # Head sizes are padded to a multiple of this, or to a smaller power of two.
ACCUMULATORS = 128  # Registers of a thread, for scores and totals together,
LEAST_SCORES = 32  # but for so many scores where the totals take them all.
MOST_TOTALS = 128
LARGEST_HEAD = 256

# An accumulator's registers, after the digit that counts eights of columns.
LOWER, PAIR = register_digit("lower", 2), register_digit("pair", 2)
_, LINE, QUAD = hardware_digits(Level.THREAD, warp=1, line=8, quad=4)


def padded(size: int) -> int:
    return max(power_of_two_above(size), WARP_ROWS) if size < PANEL else ceil_div(size, PANEL) * PANEL


@frozen
class Tiles:
    """A block takes some rows of the scores, 16 to a warp, and steps along them."""

    dims: tuple[int, ...]  # Of the scores.
    rows: int
    columns: int
    stages: int
    specialised: bool  # Whether a further warpgroup feeds wgmma by TMA. Else all threads copy, for mma.sync.
    backwards: bool  # Whether the last rows go first. Under a causal mask they take longest.

    @property
    def warps(self) -> int:
        return self.rows // WARP_ROWS

    @property
    def threads(self) -> int:
        return self.warps * WARP_SIZE + WARPGROUP_SIZE * self.specialised

    @property
    def grid(self) -> tuple[Digit, ...]:
        return hardware_digits(Level.BLOCK, batch=self.dims[0], band=ceil_div(self.dims[1], self.rows))

    @property
    def blocks(self) -> int:
        return self.grid[0].size * self.grid[1].size

    @property
    def step(self) -> Digit:
        return loop_digit("step", ceil_div(self.dims[2], self.columns))

    @property
    def ahead(self) -> Digit:
        """The step whose operands are being fetched."""
        return loop_digit("ahead", self.step.size)

    @property
    def batch(self) -> Expr:
        return self.grid[0].expr

    @property
    def warp_row(self) -> Expr:
        return hardware_digits(Level.THREAD, warp=self.warps, lane=WARP_SIZE)[0].expr * WARP_ROWS

    @property
    def own_row(self) -> Expr:
        return self.warp_row + number(LOWER, LINE)

    def row(self, local: Expr) -> Expr:
        band = self.grid[1]
        if self.backwards and band.size > 1:  # Guarded even if in range, so that no address has a negative stride.
            return Within.of((band.expr * -1 + band.hi) * self.rows + local, self.dims[1]).expr
        return (band.expr * self.rows + local).within(self.dims[1])

    def column(self, step: Digit, local: Expr) -> Expr:
        return (step.expr * self.columns + local).within(self.dims[2])

    def accumulated(self, size: int) -> int:
        """How many columns an accumulator needs for a result that has so many."""
        return padded(size) if self.specialised else ceil_div(size, WARP_ROWS) * WARP_ROWS

    @property
    def row_index(self) -> Index:
        return self.batch, self.row(self.own_row)

    @property
    def score_index(self) -> Index:
        return *self.row_index, self.column(self.step, own_column(self.columns))

    def product_index(self, width: int) -> Index:
        return *self.row_index, own_column(self.accumulated(width)).within(width)


def accumulator_digits(columns: int) -> tuple[Digit, ...]:
    """In the order of the registers that mma.sync and wgmma share."""
    return register_digit("eight", columns // 8), LOWER, PAIR


def own_column(columns: int) -> Expr:
    return number(accumulator_digits(columns)[0], QUAD, PAIR)


def candidates(chain: Chain, target: Target) -> Iterator[Tiles]:
    """Best first. The first whose operands can be brought into shared memory is taken."""
    batch, rows, columns = chain.dims
    totals = sum(padded(product.shape.dims[2]) for product in chain.products) // 2
    if totals > MOST_TOTALS or any(dot.operands[0].shape.dims[2] > LARGEST_HEAD for dot in chain.scores):
        return
    most_columns = 2 * max(ACCUMULATORS - totals, LEAST_SCORES) // len(chain.scores)
    widths = [n for n in (128, 64, 32, 16) if n <= most_columns and n < 2 * max(columns, WARP_ROWS)]
    heights = [m for m in (MOST_ROWS, 64, 32, 16) if m < 2 * max(rows, WARP_ROWS)]
    if heights[0] == MOST_ROWS and batch * ceil_div(rows, MOST_ROWS) < BUSY_SHARE * target.multiprocessors:
        del heights[0]
    backwards = chain.softmax is not None
    if target.has_wgmma and heights[0] >= 64:
        for n in widths[:2]:  # Two stages are in use at once.
            yield from (Tiles(chain.dims, heights[0], n, stages, True, backwards) for stages in (4, 3))
    for m in heights:
        for n in widths:
            if n <= 64:
                yield from (Tiles(chain.dims, m, n, stages, False, backwards) for stages in (3, 2))
