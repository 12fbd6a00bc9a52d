"""Dots and convolutions on tensor cores: a pipelined loop over tiles in shared memory, then the epilogue."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hlocc.index.digits import ceil_div, hardware_digits, loop_digit, number, register_digit
from hlocc.index.expr import Digit, Expr, Level, guards_of
from hlocc.index.folds import FOLDS, Axis, Matmul
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.target import WARPGROUP_SIZE, Target
from hlocc.tiling.boxes import Box, find_boxes, ring_bytes
from hlocc.tiling.epilogues import Epilogue, find_epilogue
from hlocc.tiling.loops import VECTOR_BYTES
from hlocc.tiling.operands import PANEL_BYTES, Staging, probe, stage
from hlocc.tiling.precision import tensor_type
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Fetch, Part, Reads, Refusal, Step, Sweep
from hlocc.tiling.tiles import ROW_PADDING, WIDEST_TILE, Engine, Problem, Tiles, choose_tiles
from hlocc.tiling.trace import trace, written

GROUPED_ROWS = 8  # Neighbouring blocks take this many tiles of a column, and so share their operands in L2.


@frozen
class Product(Step):
    """Multiply two operands, tile by tile along `step`, and leave the block's result at the start of shared memory."""

    problem: Problem
    tiles: Tiles
    step: Digit  # Without TMA it runs past the last tile as the pipeline drains. Guards then make zeros.
    left: Staging
    right: Staging

    @property
    def stage_bytes(self) -> int:
        return self.left.layout.bytes + self.right.layout.bytes


@frozen
class Pipeline(Step):
    """All the work of a persistent block: the products of its tiles by TMA, each with its epilogue in chunks.

    Shared memory holds the stages, then a chunk of the result, then the mbarriers.
    """

    product: Product  # Its `Staging`s give only the layouts, and tell the cost model what is read.
    boxes: tuple[tuple[Box, ...], tuple[Box, ...]]  # Of the left and of the right operand.
    chunk: Digit
    epilogue: Sweep
    grid: int

    @property
    def inner(self) -> tuple[Step, ...]:
        return self.product, self.epilogue

    @property
    def result_base(self) -> int:
        return self.product.tiles.stages * self.product.stage_bytes

    @property
    def ring_base(self) -> int:
        return self.result_base + self.product.problem.result_bytes(self.product.tiles)


def on_tensor_cores(region: Region, node: Instruction, options: Options) -> bool:
    if node.op.kind is not Kind.CONTRACTION or tensor_type(region, node, options) is None:
        return False
    matmul = Matmul.of(node)
    return min(matmul.m, matmul.n) > 1 and max(matmul.m, matmul.n) >= 8 and matmul.k >= 8


def plan_product(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    nodes = region.behind(piece.node for piece in pieces)
    products = [node for node in nodes if node in region and on_tensor_cores(region, node, options)]
    if not products:
        return None
    node = products[0]
    if len(products) > 1:
        raise Refusal(f"'{node.name}' and '{products[1].name}' each need the tensor cores' pipeline to themselves")
    _check_prologues(region, node)
    epilogue = find_epilogue(region, node, pieces)
    if epilogue is None:
        raise Refusal(f"the result of '{node.name}' is reduced, repeated or moved across the tiles that compute it")
    dtype = tensor_type(region, node, options)
    assert dtype
    matmul, target = epilogue.matmul, options.target
    left, right = probe(region, matmul, dtype), probe(region, matmul.transposed(), dtype, epilogue.width)
    boxed = target.has_wgmma and all(x.direct and x.vector * dtype.bytes == VECTOR_BYTES for x in (left, right))
    problem = Problem(
        matmul.batch, matmul.m, matmul.n, matmul.k, epilogue.sections, node.shape.dtype, left, right, boxed
    )
    tiles = choose_tiles(problem, options)
    if tiles.engine.is_persistent:
        # One pixel of many images is a box. A run of pixels, which wraps at the image's edge, is not.
        by_pixel = replace(epilogue, matmul=replace(matmul, images_minor=node.op is Op.CONVOLUTION))
        if part := _Block(by_pixel, problem, tiles).persistent(target):
            return part
        problem = replace(problem, boxed=False)
        tiles = choose_tiles(problem, options)
    return _Block(epilogue, problem, tiles).staged(target)


def _check_prologues(region: Region, node: Instruction) -> None:
    matmul = Matmul.of(node)
    for operand, other_side in zip(node.operands, (matmul.n, matmul.m)):
        if other_side > WIDEST_TILE:
            for inner in region.behind([operand]):
                if inner.op.kind in FOLDS and inner in region:
                    raise Refusal(f"'{inner.name}' would be computed again for each tile of '{node.name}'")


class _Block:
    """One tile of the result, at a place that the block's digits give."""

    def __init__(self, epilogue: Epilogue, problem: Problem, tiles: Tiles) -> None:
        self.epilogue, self.problem, self.tiles = epilogue, problem, tiles
        self.region, self.matmul = epilogue.region, epilogue.matmul
        self.section = tiles.n // epilogue.sections
        rows, columns = ceil_div(problem.m, tiles.m), ceil_div(epilogue.width, self.section)
        grouped = math.gcd(rows, GROUPED_ROWS)
        batch, group, column, row = hardware_digits(
            Level.BLOCK, batch=problem.batch, group=rows // grouped, column=columns, row=grouped
        )
        self.count = problem.batch * rows * columns
        self.batch, self.first_row = batch.expr, number(group, row) * tiles.m
        self.first_column = column.expr * self.section
        draining = 0 if tiles.engine.is_persistent else tiles.stages - 1
        self.step = loop_digit("step", ceil_div(problem.k, tiles.k) + draining)
        self.chunk = loop_digit("chunk", tiles.n // tiles.chunk)

    def staged(self, target: Target) -> Part:
        product, tiles = self._product(self.tiles.threads), self.tiles
        sweep, reads = self._sweep(product, 0, 1, tiles.threads)
        shared_bytes = max(tiles.stages * product.stage_bytes, self.problem.result_bytes(tiles))
        tensor_us = self.problem.tensor_us(tiles, target)
        return Part(
            "matmul", self.count, tiles.threads, (product, sweep), reads, shared_bytes, tensor_us, pipelined=True
        )

    def persistent(self, target: Target) -> Part | None:
        """None if an operand's tiles are not boxes."""
        tiles = self.tiles
        finishers = WARPGROUP_SIZE if tiles.engine is Engine.RELAY else 0
        product = self._product(finishers or tiles.threads)
        left = find_boxes(self.region, product.left.layout, self._left)
        right = left and find_boxes(self.region, product.right.layout, self._right, self.epilogue.sections)
        if not right:
            return None
        teams = (finishers or tiles.threads) // WARPGROUP_SIZE
        sweep, reads = self._sweep(product, tiles.stages * product.stage_bytes, teams, WARPGROUP_SIZE)
        pipeline = Pipeline(product, (left, right), self.chunk, sweep, min(self.count, target.multiprocessors))
        return Part(
            "matmul",
            self.count,
            tiles.threads + WARPGROUP_SIZE + finishers,
            (pipeline,),
            reads,
            pipeline.ring_base + ring_bytes(tiles.stages + 1),
            self.problem.tensor_us(tiles, target),
            pipelined=True,
            resident=pipeline.grid,
            finishers=finishers,
        )

    def _row(self, local: Expr) -> Expr:
        return (self.first_row + local).within(self.problem.m)

    def _column(self, local: Expr) -> Expr:
        width = self.epilogue.width
        return local // self.section * width + (self.first_column + local % self.section).within(width)

    def _depth(self, local: Expr) -> Expr:
        return (self.step.expr * self.tiles.k + local).within(self.problem.k)

    def _left(self, i: Expr, k: Expr) -> Access:
        return self.matmul.left(self.batch, self._row(i), self._depth(k))

    def _right(self, j: Expr, k: Expr) -> Access:
        return self.matmul.right(self.batch, self._column(j), self._depth(k))

    def _product(self, threads: int) -> Product:
        problem, tiles = self.problem, self.tiles
        left = stage(self.region, "left", problem.left, tiles.m, tiles.k, threads, self._left)
        right = stage(self.region, "right", problem.right, tiles.n, tiles.k, threads, self._right)
        return Product(problem, tiles, self.step, left, right)

    def _sweep(self, product: Product, base: int, teams: int, threads: int) -> tuple[Sweep, Reads]:
        """The epilogue, a loop over a chunk in the layout that global memory wants. Teams of threads share its rows."""
        epilogue, tiles, node = self.epilogue, self.tiles, self.matmul.node
        rows, columns = tiles.m // teams, tiles.chunk // epilogue.sections
        widest = max(x.shape.dtype.bytes for x in (node, epilogue.pieces[0].node))
        vector = math.gcd(VECTOR_BYTES // widest, epilogue.width, columns)
        lanes = min(columns // vector, threads)
        lines = threads // lanes
        # Short rows that are read in one access are taken so far apart that their padding adds up to whole rows.
        together = math.gcd(max(PANEL_BYTES // (lanes * vector * node.shape.dtype.bytes), 1), lines)
        apart = math.gcd(max(columns // ROW_PADDING, 1), lines // together) if together > 1 else 1
        team, line, near, far, lane = hardware_digits(
            Level.THREAD, team=teams, line=lines // (apart * together), near=apart, far=together, lane=lanes
        )
        passes = ceil_div(rows, lines)
        # A persistent block has no neighbour to hide the latency of its loads, so it makes as many as it can hold.
        is_deep = vector <= 2 or (tiles.engine.is_persistent and epilogue.waits_for_loads)
        unroll = min(passes, 4 if is_deep else 2)
        down = Axis((loop_digit("pass", passes // unroll), register_digit("down", unroll), line, far, near), rows)
        across = number(register_digit("across", columns // (lanes * vector)), lane, register_digit("vector", vector))
        local_row = team.expr * rows + down.position
        row, column = self._row(local_row), self._column(self.chunk.expr * columns + across)
        writes = epilogue.writes(self.batch, row, column, guards_of([row, column]))
        slots = {
            Access(node, self.matmul.result_index(self.batch, row, column + s * epilogue.width)): (
                local_row * tiles.pitch + across + s * columns
            )
            for s in range(epilogue.sections)
        }

        def claim(access: Access) -> list[Access] | None:
            if access.node is node and access not in slots:
                raise Refusal(f"the result of '{node.name}' is needed outside the tile that computes it")
            return [product.left.value, product.right.value] if access.node is node else None

        reads = trace(self.region, written(writes), claim)
        fetches = [Fetch(access, base, slot) for access, slot in slots.items() if access in reads]
        return Sweep(down, (*fetches, *writes)), reads
