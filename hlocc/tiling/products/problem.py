"""What the choice of tiles depends on, what is chosen, and the sizes that follow."""

import math
from functools import cache, cached_property
from itertools import pairwise
from typing import Literal

from hlocc.hardware.atoms import FRAGMENT_BYTES, SQUARE, MatrixAtom, total_type
from hlocc.index.digits import ceil_div, power_of_two_above
from hlocc.ir.dtypes import DType
from hlocc.kernel.storage import VECTOR_BYTES
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE, WARPGROUP_SIZE

ROW_PADDING = 8  # It keeps the rows of a result that a warp stores in different banks.
PANEL = 64  # In elements of 16 bits.
NARROW_COLUMNS = 128
SMALLEST_COPY = 4  # Bytes that cp.async can move.


@cache
def padded(size: int) -> int:
    """The side of a tile that covers a whole dimension: whole panels, or a smaller power of two."""
    return max(power_of_two_above(size), SQUARE) if size < PANEL else ceil_div(size, PANEL) * PANEL


@frozen
class Feed:
    """What an operand's index map allows, whatever the tile."""

    dtype: DType  # In shared memory.
    k_major: bool
    vector: int  # Elements that move together.
    direct: bool  # Whether it is copied as it is, without passing through registers.
    held_bytes: int  # Otherwise, the register bytes that each element takes while it is in flight.
    packing: int = 1  # Elements of the operand in each that is staged.
    raw: "Raw | None" = None  # The way to take it from registers, if there is one.

    def __str__(self) -> str:
        held = "" if self.direct else f"r{self.held_bytes}"
        raw = f"<{self.raw.feed.dtype.spelling}/{self.raw.feed.packing} {self.raw.feed}" if self.raw else ""
        return f"{'k' if self.k_major else 'mn'}{self.vector}{held}{raw}"

    def registers(self, elements: int, threads: int) -> int:
        """An estimate. Even a direct copy takes some for its addresses."""
        each = ceil_div(elements, threads * self.packing)
        return each // self.vector if self.direct else each * self.held_bytes // 4

    def bytes(self, elements: int) -> int:
        return elements * self.dtype.bytes // self.packing

    @property
    def may_be_boxed(self) -> bool:
        return self.direct and self.vector * self.dtype.bytes == VECTOR_BYTES


@frozen
class Raw:
    """An operand as its largest input holds it. `raw.py` says why."""

    feed: Feed
    along_side: int = 1  # The part of the packing that is not along k.
    work: int = 1  # Instructions for each element of the operand.
    reads_more: bool = False  # Whether each step of k needs other inputs too, such as the scales of groups.
    is_operand: bool = False  # Whether there is nothing to work out.

    @property
    def along_k(self) -> int:
        return self.feed.packing // self.along_side

    def tile(self, side: int, depth: int) -> tuple[int, int]:
        """The rows and columns of what is staged. The columns run along memory."""
        i, k = side // self.along_side, depth // self.along_k
        return (i, k) if self.feed.k_major else (k, i)


@frozen
class ProductShape:
    n: int | None  # None if it has the lead columns. Else one tile takes them all.
    k: int | None  # None if it folds the lead columns.
    left: Feed | None  # None if it is computed from other products, in registers.
    right: Feed
    level: int = 0  # How many products come before it in a chain.
    shares_left: bool = False  # Whether an earlier product has staged that operand.
    shares_right: bool = False
    pieces: int = 1  # Of the left operand, each of which is multiplied.

    def __str__(self) -> str:
        sizes = "".join(f"{name}{size} " for name, size in (("n", self.n), ("k", self.k)) if size)
        return f"{self.right.dtype.spelling} {sizes}{self.left or 'held'} {self.right}"

    @property
    def words(self) -> int:
        """Registers for each element of its accumulator."""
        return total_type(self.right.dtype).bytes // 4


@frozen
class Problem:
    """The products of one kernel, which all have the same rows. Its text is the key of `Options.tiles`.

    The lead columns are those of the first product. Blocks share them out, unless they are folded.
    """

    batch: int
    m: int
    n: int
    products: tuple[ProductShape, ...]
    results: tuple[tuple[int | None, int], ...]  # What is staged for the epilogue: columns, as above, and their bytes.
    boxed: bool  # Whether TMA may be able to fetch the operands.
    sections: int = 1  # Far-apart runs of the lead columns, of which a tile takes the same from each.
    unit: int = 1  # Neighbouring columns that must stay in one tile.
    span: int | None = None  # If the lead columns are folded, so many at a time.
    passes: int = 1  # Over the span, if it takes several tiles.
    loaded_bytes: int = 0  # For each lead element, of other arrays that are held beside the accumulators.
    work: int = 2  # Roughly, the instructions for each lead element after the products. It is not in the text.
    raw_boxed: bool = False  # As `boxed`, with an operand staged raw.

    def __str__(self) -> str:
        results = ",".join(str(width) for _, width in self.results)
        fold = f" folding {self.span} in {self.passes}" if self.span else ""
        sizes = f"{self.batch}x{self.m}x{self.n}/{self.sections}/{self.unit}>{results}{fold}"
        is_boxed = self.boxed or (self.raw_boxed and any(feed.raw for feed in self.feeds))
        return f"{sizes}: {', '.join(map(str, self.products))}{' boxed' * is_boxed}"

    @property
    def feeds(self) -> list[Feed]:
        return [feed for product in self.products for feed in (product.left, product.right) if feed]

    @property
    def needs_registers(self) -> bool:
        """Whether a staged operand is multiplied in pieces, which are cut there."""
        return any(product.left and product.pieces > 1 for product in self.products)

    @property
    def is_chained(self) -> bool:
        return any(product.left is None for product in self.products)


@frozen
class Tiles:
    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    atom: MatrixAtom
    stages: int = 0
    chunks: int = 1  # The results pass through shared memory in so many.
    by_tma: bool = False  # Then a further warpgroup fetches the operands.
    is_persistent: bool = False
    has_epilogue_role: bool = False  # Whether yet another runs each tile's epilogue during the next tile's product.
    is_ping_pong: bool = False  # Whether its two warpgroups take turns to start their products.
    in_registers: Literal["left", "right"] | None = None  # The operand that is staged raw. Warps share out its side.

    def __str__(self) -> str:
        """Tuning records hold this, so it must never change."""
        name = self.atom.name
        if self.by_tma:
            name = "relay" if self.has_epilogue_role else "tma" if self.is_persistent else "tma-once"
        if self.is_ping_pong:
            name = name.replace("tma", "ping-pong")
        raw = f", {self.in_registers} in registers" if self.in_registers else ""
        return f"{name} {self.m}x{self.n}x{self.k} in {self.stages} stages{raw}"

    @property
    def is_turned(self) -> bool:
        """Whether the accumulators hold the tile's transpose."""
        return self.in_registers == "right"

    @property
    def threads(self) -> int:
        """Those that multiply."""
        return self.warps_m * self.warps_n * WARP_SIZE

    @property
    def block_threads(self) -> int:
        return self.threads + WARPGROUP_SIZE * (self.by_tma + self.has_epilogue_role)


@frozen(slots=False)
class Tiling:
    problem: Problem
    tiles: Tiles

    @property
    def raw(self) -> Raw | None:
        side, product = self.tiles.in_registers, self.problem.products[0]
        feed = product.right if side == "right" else product.left
        return feed.raw if side and feed else None

    def feeds(self, product: ProductShape) -> tuple[Feed | None, Feed]:
        """What is staged for its left and its right operand."""
        if not (raw := self.raw):
            return product.left, product.right
        return (product.left, raw.feed) if self.tiles.is_turned else (raw.feed, product.right)

    @property
    def groups(self) -> int:
        """How many spans a tile holds."""
        span = self.problem.span
        is_shared = span and span < self.problem.n and span % 8 == self.tiles.n % span == 0
        return self.tiles.n // span if span and is_shared else 1

    @cached_property
    def trips(self) -> int:
        """The tiles that a block goes through along a span."""
        return ceil_div(self.problem.span or 1, self.tiles.n)

    @property
    def column_blocks(self) -> int:
        problem = self.problem
        if problem.span:
            return ceil_div(problem.n // problem.span, self.groups)
        return ceil_div(problem.n, self.tiles.n)

    @property
    def blocks(self) -> int:
        return self.problem.batch * ceil_div(self.problem.m, self.tiles.m) * self.column_blocks

    def columns(self, size: int | None) -> int:
        """Of the tile of a result that has so many."""
        return padded(size) if size else self.tiles.n

    def accumulated(self, size: int | None) -> int:
        """How many of those are multiplied. An asynchronous atom takes whole panels."""
        return self.columns(size) if self.tiles.atom.is_asynchronous or not size else ceil_div(size, SQUARE) * SQUARE

    def depth(self, product: ProductShape) -> int:
        """Of its operands' tiles."""
        if product.left is None:
            return self.columns(product.k)
        return min(self.tiles.k, max(padded(product.k or 0), FRAGMENT_BYTES // product.right.dtype.bytes))

    def depth_trips(self, product: ProductShape) -> int:
        return ceil_div(product.k or 0, self.depth(product)) if product.left else 1

    def runs(self, product: ProductShape) -> int:
        """How often a block goes through the product's k."""
        if self.trips == 1 or (product.n and product.k):
            return 1
        return self.trips * (self.problem.passes if product.left else 1)

    def instruction_columns(self, columns: int, dtype: DType) -> int:
        """Integers have no widest wgmma, and ptxas refuses it in a block of 512 threads."""
        is_narrow = dtype.is_integer or self.tiles.block_threads >= 4 * WARPGROUP_SIZE
        return math.gcd(columns, NARROW_COLUMNS) if is_narrow and columns > NARROW_COLUMNS else columns

    @cached_property
    def staged_bytes(self) -> tuple[int, int, int]:
        """Of the operands' tiles: those fetched once for a block, those for each trip, and those for each step of k."""
        once = each_trip = each_step = 0
        for product in self.problem.products:
            depth, (a, b) = self.depth(product), self.feeds(product)
            left = a.bytes(self.tiles.m * depth) if a and not product.shares_left else 0
            right = 0 if product.shares_right else b.bytes(self.columns(product.n) * depth)
            if self.depth_trips(product) > 1:
                each_step += left + right
            elif self.runs(product) > 1:
                once, each_trip = once + left, each_trip + right
            else:
                once += left + right
        return once, each_trip, each_step

    @property
    def ring_stages(self) -> tuple[int, int, int]:
        """For the same three. The innermost loop gets the tiles' stages."""
        _, each_trip, each_step = self.staged_bytes
        stages = self.tiles.stages
        streams_blocks = self.tiles.is_persistent and not (each_trip or each_step)
        return stages if streams_blocks else 1, 2 if each_step else stages, stages

    @property
    def result_bytes(self) -> int:
        tiles = self.tiles
        rows = ((self.columns(size) // tiles.chunks + ROW_PADDING) * width for size, width in self.problem.results)
        return tiles.m * sum(rows)

    @property
    def shared_bytes(self) -> int:
        """Without mbarriers. Unless the block goes on to another tile, the results take the operands' place."""
        operands = sum(size * stages for size, stages in zip(self.staged_bytes, self.ring_stages))
        return operands + self.result_bytes if self.tiles.is_persistent else max(operands, self.result_bytes)

    @cached_property
    def accumulator_registers(self) -> int:
        """At the worst time. Those of a chain are free again two products on."""
        by_level = [0] * (2 + max(product.level for product in self.problem.products))
        for product in self.problem.products:
            by_level[product.level] += self.tiles.m * self.accumulated(product.n) // self.tiles.threads * product.words
        return max(a + b for a, b in pairwise(by_level))

    @cached_property
    def staging_registers(self) -> int:
        """For the operands that are in flight during a loop."""
        if self.tiles.by_tma:
            return 0
        total = 0
        for product in self.problem.products:
            depth, threads, (left, right) = self.depth(product), self.tiles.threads, self.feeds(product)
            if left and not product.shares_left and (self.depth_trips(product) > 1 or not self.problem.span):
                total += left.registers(self.tiles.m * depth, threads)
            if not product.shares_right:
                total += right.registers(self.columns(product.n) * depth, threads)
        return total
