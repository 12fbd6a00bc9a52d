"""The tilings that a product could have on a target, and which of them is likely to be fastest."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from itertools import product

from hlocc.diagnostics import InputError
from hlocc.index.digits import ceil_div, power_of_two_above
from hlocc.ir.dtypes import DType
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.support.memo import memo
from hlocc.target import KIB, WARP_SIZE, WARPGROUP_SIZE, Target
from hlocc.tiling.boxes import ring_bytes
from hlocc.tiling.cost import L2_SPEEDUP
from hlocc.tiling.operands import FRAGMENT_BYTES, PANEL_BYTES, Feed, suits_wgmma
from hlocc.tiling.schedule import Refusal

FRAGMENT = 16  # A warp's tile is made of squares of this side.
ROW_PADDING = 8  # It keeps the rows of the result that a warp stores in different banks.
WGMMA_ROWS = 64
WIDEST_TILE = 256
NARROW_WGMMA = 128  # Columns.
MOST_PADDING = 1.2  # Of k, to a whole number of steps.
BUSY_SHARE = 0.965  # Of the multiprocessors: 128 of 132 will do.
SHORTEST_PIPELINE = 4  # In steps. Shorter products are mostly epilogue, which several blocks at a time hide better.
MOST_STAGES = 8


class Engine(Enum):
    MMA = "mma"  # All warps stage the operands, and multiply with mma.sync.
    WGMMA = "wgmma"  # The same with wgmma.
    TMA = "tma"  # Persistent blocks, in which a producer feeds wgmma by TMA.
    RELAY = "relay"  # The same, and a further warpgroup runs each tile's epilogue during the next tile's product.

    @property
    def is_persistent(self) -> bool:
        return self in (Engine.TMA, Engine.RELAY)


# Guesses at how much longer the tensor cores take than their peak, where wgmma exists.
SLOWDOWN = {Engine.MMA: 1.6, Engine.WGMMA: 1.2, Engine.TMA: 1.0, Engine.RELAY: 1.0}
SPLIT_SLOWDOWN = 1.08  # Two narrow instructions read the left operand twice.
FEWEST_STAGES = {Engine.TMA: 4, Engine.RELAY: 3}  # A relay gives up a stage to hand over its whole tile at once.


@frozen
class Tiles:
    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    stages: int
    chunk: int  # The columns of the result that pass through shared memory at a time.
    engine: Engine

    def __str__(self) -> str:
        return f"{self.engine.value} {self.m}x{self.n}x{self.k} in {self.stages} stages"

    @property
    def threads(self) -> int:
        """Those that multiply."""
        return self.warps_m * self.warps_n * WARP_SIZE

    @property
    def pitch(self) -> int:
        """Of the result in shared memory."""
        return self.chunk + ROW_PADDING


@frozen
class Problem:
    """All that the choice of tiles depends on. Its text is the key of `Options.tiles`."""

    batch: int
    m: int
    n: int
    k: int
    sections: int
    result: DType
    left: Feed
    right: Feed
    boxed: bool  # Whether TMA may be able to fetch both operands.

    def __str__(self) -> str:
        feeds = " ".join(
            f"{'k' if feed.k_major else 'mn'}{feed.vector}{'' if feed.direct else f'r{feed.held_bytes}'}"
            for feed in (self.left, self.right)
        )
        sizes = f"{self.batch}x{self.m}x{self.n}x{self.k}/{self.sections}"
        return f"{self.dtype.spelling}>{self.result.spelling} {sizes} {feeds}{' boxed' * self.boxed}"

    @property
    def dtype(self) -> DType:
        return self.left.dtype

    def stage_bytes(self, tiles: Tiles) -> int:
        return (tiles.m + tiles.n) * tiles.k * self.dtype.bytes

    def result_bytes(self, tiles: Tiles) -> int:
        return tiles.m * tiles.pitch * self.result.bytes

    def wgmma_columns(self, tiles: Tiles) -> int:
        """Of one instruction. Integers have no widest form, and ptxas refuses it in a block of 512 threads."""
        is_narrow = self.dtype.is_integer or (tiles.engine is Engine.RELAY and tiles.m > WGMMA_ROWS)
        return min(tiles.n, NARROW_WGMMA) if is_narrow else tiles.n

    def tensor_us(self, tiles: Tiles, target: Target) -> float:
        """For one block, at the peak rate."""
        flops = 2 * tiles.m * tiles.n * ceil_div(self.k, tiles.k) * tiles.k
        return flops * self.dtype.bytes / 2 * target.multiprocessors / target.tensor_flops_per_us


def choose_tiles(problem: Problem, options: Options) -> Tiles:
    """The candidate that the options name for this problem, or else the first."""
    candidates = ranked_tiles(problem, options.target)
    if not candidates:
        raise Refusal("the product's operands are computed from more data than a tile's threads have registers for")
    if not options.tiles or (wanted := dict(options.tiles).get(str(problem))) is None:
        return candidates[0]
    for tiles in candidates:
        if str(tiles) == wanted:
            return tiles
    raise InputError(f"'{wanted}' is not a tiling of '{problem}' on {options.target.arch}; one is '{candidates[0]}'")


@memo
def ranked_tiles(problem: Problem, target: Target) -> tuple[Tiles, ...]:
    """Every tiling that fits, the fastest first, but those that leave multiprocessors idle last."""

    def badness(tiles: Tiles) -> tuple[bool, float]:
        blocks = problem.batch * ceil_div(problem.m, tiles.m) * ceil_div(problem.n, tiles.n)
        loaded = (tiles.m + tiles.n) * problem.k * problem.dtype.bytes + tiles.m * tiles.n * problem.result.bytes
        cache_us = loaded * target.multiprocessors / (L2_SPEEDUP * target.bytes_per_us)
        waves = ceil_div(blocks, target.multiprocessors)
        us = waves * (problem.tensor_us(tiles, target) + cache_us)
        if target.has_wgmma:
            us += _hopper_overhead_us(problem, tiles, waves, target)
        return blocks < BUSY_SHARE * target.multiprocessors, us

    return tuple(sorted(_candidates(problem, target), key=badness))


def _hopper_overhead_us(problem: Problem, tiles: Tiles, waves: int, target: Target) -> float:
    """What tells the engines apart: how far from their peak the tensor cores run, and how long epilogues stop them."""
    slowdown = SLOWDOWN[tiles.engine] * (SPLIT_SLOWDOWN if problem.wgmma_columns(tiles) < tiles.n else 1)
    epilogues = tiles.threads // WARPGROUP_SIZE if tiles.engine is Engine.RELAY else waves  # Its last one is slower.
    epilogue_us = tiles.m * tiles.n * problem.result.bytes * target.multiprocessors / target.bytes_per_us
    return waves * problem.tensor_us(tiles, target) * (slowdown - 1) + epilogues * epilogue_us


def _candidates(problem: Problem, target: Target) -> Iterator[Tiles]:
    dtype, narrowest = problem.dtype, FRAGMENT * problem.sections
    has_wgmma = target.has_wgmma and all(suits_wgmma(dtype, feed.k_major) for feed in (problem.left, problem.right))
    for m, n in product((128, 64, 32, 16), (WIDEST_TILE, 128, 64, 32, 16)):
        if m >= 2 * max(problem.m, FRAGMENT) or not narrowest <= n < 2 * max(problem.n, narrowest):
            continue
        if has_wgmma and m >= WGMMA_ROWS:
            tiles = Tiles(m, n, _depth(problem, m, n), m // FRAGMENT, 1, 0, n, Engine.WGMMA)
            yield from _staged(problem, tiles, target)
            if problem.boxed and problem.k >= SHORTEST_PIPELINE * PANEL_BYTES // dtype.bytes:
                yield from (_persistent(problem, replace(tiles, engine=engine), target) for engine in FEWEST_STAGES)
        elif not (dtype.is_float and dtype.bytes == 1):  # Only wgmma takes those.
            warps = 8 if m * n >= 128 * 64 else min(4, m * n // FRAGMENT**2)
            splits = [(rows, warps // rows) for rows in (1, 2, 4, 8) if rows <= warps]
            fitting = [(rows, columns) for rows, columns in splits if min(m // rows, n // columns) >= FRAGMENT]
            warps_m, warps_n = min(fitting, key=lambda split: m // split[0] + n // split[1])
            yield from _staged(problem, Tiles(m, n, _depth(problem, m, n), warps_m, warps_n, 0, n, Engine.MMA), target)


def _depth(problem: Problem, m: int, n: int) -> int:
    """Thin tiles go deeper, to keep enough bytes in flight."""
    width = problem.dtype.bytes
    k = min(max(power_of_two_above(8 * KIB // (m + n)), PANEL_BYTES), 4 * PANEL_BYTES) // width
    while k * width > FRAGMENT_BYTES and ceil_div(problem.k, k) * k > MOST_PADDING * problem.k:
        k //= 2
    return k


def _staged(problem: Problem, tiles: Tiles, target: Target) -> Iterator[Tiles]:
    """The threads that multiply also hold operands in flight. The result later takes the stages' place."""

    def busy(k: int) -> int:
        return problem.left.registers(tiles.m * k, tiles.threads) + problem.right.registers(tiles.n * k, tiles.threads)

    while tiles.k * problem.dtype.bytes > FRAGMENT_BYTES and busy(tiles.k) > 64:
        tiles = replace(tiles, k=tiles.k // 2)
    stage_bytes = problem.stage_bytes(tiles)
    most = 3 if stage_bytes == 32 * KIB else 4  # Then two blocks fit on a multiprocessor.
    stages = min(most, ceil_div(problem.k, tiles.k) + 1, target.shared_bytes // stage_bytes)
    registers = tiles.m * tiles.n // tiles.threads + 2 * busy(tiles.k)
    if stages >= 2 and problem.result_bytes(tiles) <= target.shared_bytes and registers <= 192:
        yield replace(tiles, stages=stages)


def _persistent(problem: Problem, tiles: Tiles, target: Target) -> Tiles:
    """The stages refill during the epilogue, so the result needs shared memory of its own."""
    room = target.shared_bytes - ring_bytes(MOST_STAGES + 1)
    while (stages := (room - problem.result_bytes(tiles)) // problem.stage_bytes(tiles)) < FEWEST_STAGES[tiles.engine]:
        tiles = replace(tiles, chunk=tiles.chunk // 2)
    return replace(tiles, stages=min(stages, MOST_STAGES))
