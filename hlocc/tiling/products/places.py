"""Which rows and columns of the products a block has, and which of those each thread's accumulators hold."""

import math
from functools import cached_property

from hlocc.index.digits import ceil_div, hardware_digits, loop_digit, number
from hlocc.index.expr import ZERO, Expr, Level, Within
from hlocc.index.folds import Axis
from hlocc.index.moves import Access
from hlocc.kernel.layouts import RegisterLayout
from hlocc.tiling.products.dataflow import Frame, Held
from hlocc.tiling.products.outline import Outline
from hlocc.tiling.products.problem import Tiling
from hlocc.tiling.products.raw import held_row

GROUPED_ROWS = 8  # Neighbouring blocks take this many tiles of a column, and so share their operands in L2.


class Places:
    def __init__(self, outline: Outline, tiling: Tiling) -> None:
        self.outline, self.tiling, self.tiles = outline, tiling, tiling.tiles
        problem = tiling.problem
        rows = ceil_div(problem.m, self.tiles.m)
        grouped = math.gcd(rows, GROUPED_ROWS) if tiling.column_blocks > 1 else 1
        batch, band, column, row = hardware_digits(
            Level.BLOCK, batch=problem.batch, band=rows // grouped, tile=tiling.column_blocks, row=grouped
        )
        self.batch, self.column_block, self._row_block = batch.expr, column.expr, number(band, row)
        self.step = loop_digit("step", tiling.trips)

    def row(self, local: Expr) -> Expr:
        block, height, rows = self._row_block, self.tiles.m, self.tiling.problem.m
        if self.outline.softmax and block.hi:
            # Under a causal mask the last rows take longest, so they go first. The guard keeps the stride positive.
            return Within.of((block * -1 + block.hi) * height + local, rows).expr
        return (block * height + local).within(rows)

    def position(self, local: Expr) -> Expr:
        """Along a span."""
        return (self.step.expr * self.tiles.n + local).within(self.outline.span or 0)

    def column(self, held: Held, local: Expr) -> Expr:
        """The product's column, at a column of its tile."""
        outline, n = self.outline, held.matmul.n
        if not held.is_lead:
            return local.within(n)
        if outline.span and self.tiling.groups == 1:
            return self.column_block * outline.span + self.position(local)
        if outline.sections == 1:
            return (self.column_block * self.tiles.n + local).within(n)
        width = self.tiles.n // outline.sections
        first = outline.mixing.first_column((self.column_block * width + local % width).within(n // outline.sections))
        return first + local // width * outline.mixing.run

    def layout(self, size: int | None) -> RegisterLayout:
        """For the lead columns, or else for so many others."""
        tiles, groups = self.tiles, 1 if size else self.tiling.groups
        if tiles.is_turned:
            return RegisterLayout(tiles.n, tiles.m, tiles.warps_m)
        return RegisterLayout(tiles.m, self.tiling.accumulated(size), tiles.warps_m, tiles.warps_n, groups)

    @property
    def held(self) -> tuple[Expr, Expr]:
        """The row and the column of the tile that an accumulator has."""
        layout, raw = self.layout(None), self.tiling.raw
        row = held_row(layout, raw) if raw else layout.row
        return (layout.column, row) if self.tiles.is_turned else (row, layout.column)

    @cached_property
    def frame(self) -> Frame:
        """Of the accumulators, where columns are folded."""
        span, lead = self.outline.span or 0, self.layout(None)
        groups = self.tiling.problem.n // span
        group = (self.column_block * lead.groups + lead.digits[1].expr).within(groups) if groups > 1 else ZERO

        def whole(size: int) -> Axis:
            return Axis(self.layout(size).along_group, size)

        return Frame(self.batch, self.row(lead.row), group, Axis((self.step, *lead.along_group), span), whole)

    def accumulated(self, held: Held) -> Access:
        """The element that a thread's accumulators hold."""
        if self.outline.span:
            return held.element(self.frame)
        row, column = self.held
        at = held.matmul.result_index(self.batch, self.row(row), self.column(held, column))
        return Access(held.matmul.node, at)
