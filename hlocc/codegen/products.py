"""The tensor-core main loop in which all warps fill a ring of tiles in shared memory, and multiply them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from hlocc.codegen.builder import Builder, Value
from hlocc.codegen.fragments import load_square, multiply_square, store_square
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import SharedBuffer, barrier, shared_pointer, store
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.staging import finish_staging, start_staging, tile_buffer
from hlocc.codegen.tile import Tile, points
from hlocc.codegen.warpgroups import warpgroup_index
from hlocc.codegen.wgmma import MatrixAccumulator, SharedMatrix, proxy_fence, wait_for_groups
from hlocc.codegen.words import to_words
from hlocc.index.digits import hardware_digits, number, register_digit
from hlocc.index.expr import Digit, Expr, Level
from hlocc.ir.dtypes import DType
from hlocc.target import WARP_SIZE
from hlocc.tiling.operands import FRAGMENT_BYTES, TileLayout
from hlocc.tiling.products import Product
from hlocc.tiling.tiles import FRAGMENT, WGMMA_ROWS, Engine, Tiles

T = TypeVar("T")


def emit_product(k: Kernel, product: Product) -> None:
    builder, tiles = k.builder, product.tiles
    is_asynchronous = tiles.engine is Engine.WGMMA
    ahead = tiles.stages - 1
    base = shared_pointer(builder)

    def pointers(step: Value) -> tuple[Value, Value]:
        left = base + step.in_ring(tiles.stages) * product.stage_bytes
        return left, left + product.left.layout.bytes

    def fetch(step: Value, meanwhile: Callable[[], None] = lambda: None) -> None:
        k.indices.bind(product.step, step)
        filling = [(x, tile_buffer(x, tile)) for x, tile in zip((product.left, product.right), pointers(step))]
        # The last step's wgmma may still be reading the stage, so copies into it wait. Loads into registers need not.
        late = [(x, buffer) for x, buffer in filling if is_asynchronous and x.sources]
        for operand, buffer in filling:
            if (operand, buffer) not in late:
                start_staging(k, operand, buffer)
        meanwhile()
        for operand, buffer in late:
            start_staging(k, operand, buffer)
        builder.asm("cp.async.commit_group;", [], ordered=True)
        for operand, buffer in filling:
            finish_staging(k, operand, buffer)

    def multiply(step: Value) -> None:
        cores.multiply(*pointers(step))
        if is_asynchronous:
            barrier(builder)  # Only now is every warp done with the step before.

    with builder.loop(ahead) as step:
        fetch(step)
    cores = Warpgroup(product, warpgroup_index(builder)) if is_asynchronous else _Warp(k, product)
    with builder.loop(product.step.size - ahead) as step:
        builder.asm(f"cp.async.wait_group {ahead - 1};", [], ordered=True)
        if is_asynchronous:
            proxy_fence(builder)
        barrier(builder)  # This step's tiles are there. With mma.sync, every warp is also done with the step before.
        fetch(step + ahead, lambda: multiply(step))
    totals = cores.finish()
    builder.asm("cp.async.wait_group 0;", [], ordered=True)
    barrier(builder)
    stash_result(k, tiles, totals, SharedBuffer(base, product.problem.result))
    barrier(builder)


def _squares(tiles: Tiles, columns: int) -> tuple[Digit, Digit, Expr, Expr, Expr]:
    """A warp's squares of 16 by 16: their digits down and across, their first row and column, and the lane."""
    row, column, lane = hardware_digits(Level.THREAD, warp_m=tiles.warps_m, warp_n=tiles.warps_n, lane=WARP_SIZE)
    down = register_digit("square_m", tiles.m // (row.size * FRAGMENT))
    across = register_digit("square_n", columns // (column.size * FRAGMENT))
    return down, across, number(row, down) * FRAGMENT, number(column, across) * FRAGMENT, lane.expr


def stash_result(k: Kernel, tiles: Tiles, totals: Sequence[Value], buffer: SharedBuffer) -> None:
    """Store a chunk of the result. Its values lie alike in the registers of mma.sync and of wgmma."""
    down, across, first_row, first_column, lane = _squares(tiles, tiles.chunk)
    if _is_packed(buffer.dtype, k.builder):
        slot = (first_row + lane % FRAGMENT) * tiles.pitch + first_column + lane // FRAGMENT * 8
        for i, square in enumerate(points((down, across))):
            store_square(buffer.address(k.indices, slot, square), totals[4 * i : 4 * i + 4])
        return
    half, lower, pair = (register_digit(name, 2) for name in ("half", "lower", "pair"))
    row = first_row + lower.expr * 8 + lane // 4
    column = first_column + half.expr * 8 + lane % 4 * 2 + pair.expr
    store(k.indices, buffer, row * tiles.pitch + column, Tile((down, across, half, lower, pair), list(totals)))


def _is_packed(result: DType, builder: Builder) -> bool:
    """Whether `finish` gives the result in words, for stmatrix, rather than in elements."""
    return result in (DType.BF16, DType.F16) and builder.options.target.has_stmatrix


def _finished(totals: Sequence[Value], result: DType) -> list[Value]:
    values = [convert(total, result) for total in totals]
    return to_words(values) if _is_packed(result, totals[0].builder) else values


def _flat(rows: list[list[list[T]]]) -> list[T]:
    return [total for squares in rows for square in squares for total in square]


def _total_type(product: Product) -> DType:
    return DType.S32 if product.problem.dtype.is_integer else DType.F32


class Warpgroup:
    """A warpgroup's share of the result: 64 whole rows."""

    def __init__(self, product: Product, index: Value) -> None:
        self.product, self.first_row = product, index * WGMMA_ROWS
        self.columns = product.problem.wgmma_columns(product.tiles)
        self.accumulators = [
            MatrixAccumulator(index.builder, self.columns, _total_type(product))
            for _ in range(product.tiles.n // self.columns)
        ]

    def multiply(self, left_tile: Value, right_tile: Value) -> None:
        """It leaves these tiles' product in flight, and returns when the one before is done."""
        left = SharedMatrix(self.product.left.layout, left_tile).from_row(self.first_row)
        right = SharedMatrix(self.product.right.layout, right_tile)
        for i, accumulator in enumerate(self.accumulators):
            accumulator.multiply(left, right.from_row(right_tile.like(i * self.columns)))
        wait_for_groups(left_tile.builder, pending=len(self.accumulators))

    def finish(self) -> list[Value]:
        wait_for_groups(self.first_row.builder)
        result, first = self.product.problem.result, self.accumulators[0]
        if _is_packed(result, first.builder) and first.dtype is DType.F32:
            return [word for accumulator in self.accumulators for word in accumulator.rounded_pairs(result)]
        return _finished([total for accumulator in self.accumulators for total in accumulator.values], result)


class _Warp:
    """A warp's share of the result: squares of 16 by 16, each the accumulators of two mma instructions."""

    def __init__(self, k: Kernel, product: Product) -> None:
        self.k, self.product, self.dtype = k, product, _total_type(product)
        self.down, self.across, self.first_row, self.first_column, _ = _squares(product.tiles, product.tiles.n)
        zero = k.builder.constant(0, self.dtype)
        self.squares = [
            [[k.builder.variable(zero) for _ in range(8)] for _ in range(self.across.size)]
            for _ in range(self.down.size)
        ]

    def multiply(self, left_tile: Value, right_tile: Value) -> None:
        left, right = tile_buffer(self.product.left, left_tile), tile_buffer(self.product.right, right_tile)
        left_layout, right_layout = self.product.left.layout, self.product.right.layout
        totals = [[[total.value for total in square] for square in squares] for squares in self.squares]
        for depth in range(0, left_layout.depth, FRAGMENT_BYTES // left.dtype.bytes):
            rows = self._fragments(left, left_layout, self.first_row, self.down, depth)
            columns = self._fragments(right, right_layout, self.first_column, self.across, depth)
            totals = [
                [multiply_square(left.dtype, square, a, b) for b, square in zip(columns, squares)]
                for a, squares in zip(rows, totals)
            ]
        for variable, total in zip(_flat(self.squares), _flat(totals)):
            variable.value = total

    def finish(self) -> list[Value]:
        totals = [total.value for total in _flat(self.squares)]
        return _finished(totals, self.product.problem.result)

    def _fragments(
        self, buffer: SharedBuffer, layout: TileLayout, first: Expr, squares: Digit, depth: int
    ) -> list[list[Value]]:
        origin = first - squares.expr * FRAGMENT
        return [load_square(self.k, buffer, layout, origin + i * FRAGMENT, depth) for i in range(squares.size)]
