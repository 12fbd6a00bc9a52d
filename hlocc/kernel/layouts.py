"""Where each element of a tile lies: in shared memory, or in the registers of the threads that multiply."""

import math

from hlocc.hardware.atoms import SQUARE
from hlocc.index.digits import ceil_div, hardware_digits, number, register_digit
from hlocc.index.expr import Digit, Expr, Index, Level, linearize
from hlocc.ir.dtypes import DType
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE

PANEL_BYTES = 128
SWIZZLE_PERIOD = 1024

LOWER = register_digit("lower", 2)  # Which half of a square's rows.
PAIR = register_digit("pair", 2)  # Which of two neighbouring columns.


@frozen
class TileLayout:
    """An operand's tile, in panels at most 128 bytes wide, whose 16-byte chunks are then swizzled by row."""

    dtype: DType
    side: int  # Along m or n.
    depth: int  # Along k.
    k_major: bool

    @property
    def bytes(self) -> int:
        return ceil_div(self.side * self.depth * self.dtype.bytes, SWIZZLE_PERIOD) * SWIZZLE_PERIOD

    @property
    def rows(self) -> int:
        return self.side if self.k_major else self.depth

    @property
    def columns(self) -> int:
        """They run along memory."""
        return self.depth if self.k_major else self.side

    @property
    def panel_width(self) -> int:
        """In elements."""
        return math.gcd(self.columns, PANEL_BYTES // self.dtype.bytes)

    def slot(self, i: Expr, k: Expr) -> Expr:
        row, column = (i, k) if self.k_major else (k, i)
        return (column // self.panel_width * self.rows + row) * self.panel_width + column % self.panel_width

    @property
    def swizzle(self) -> tuple[int, int]:
        """A shift and a mask: a byte address `a` becomes `a ^ (a >> shift & mask)`."""
        width = self.panel_width * self.dtype.bytes
        # TF32 has no transposing ldmatrix, and f64 none at all. Plain loads take 32 bytes from each of four rows.
        is_plain = self.dtype.bytes == 8 or (self.dtype.bytes == 4 and not self.k_major)
        return (2, width - 32) if is_plain else (3, width - 16)


@frozen
class RegisterLayout:
    """An accumulator, which lies alike for every matrix atom.

    In a square of 16 by 16, lane 6 (line 1, quad 2) holds columns 4, 5, 12 and 13 of rows 1 and 9. Its values, packed
    in pairs in the order of `digits`, are therefore also a 16-bit left operand.
    """

    rows: int
    columns: int
    warps_m: int
    warps_n: int = 1
    groups: int = 1  # Equal runs of columns that are reduced separately.

    @property
    def digits(self) -> tuple[Digit, Digit, Digit, Digit, Digit]:
        """In the order of a thread's registers."""
        down = register_digit("square", self.rows // (self.warps_m * SQUARE))
        eight = register_digit("eight", self.columns // (self.warps_n * self.groups * 8))
        return down, register_digit("group", self.groups), eight, LOWER, PAIR

    @property
    def threads(self) -> tuple[Digit, ...]:
        return hardware_digits(Level.THREAD, warp_m=self.warps_m, warp_n=self.warps_n, line=8, quad=4)

    @property
    def first_row(self) -> Expr:
        """Of a square."""
        return number(self.threads[0], self.digits[0]) * SQUARE

    @property
    def first_column(self) -> Expr:
        """Of a run of eight."""
        return number(self.threads[1], *self.digits[1:3]) * 8

    @property
    def row(self) -> Expr:
        return self.first_row + number(LOWER, self.threads[2])

    @property
    def column(self) -> Expr:
        return self.first_column + number(self.threads[3], PAIR)

    @property
    def along_group(self) -> tuple[Digit, ...]:
        """The digits of a column's place in its group, where warps have whole rows."""
        return self.digits[2], self.threads[3], PAIR

    def matrix_row(self, transposed: bool) -> tuple[Expr, Expr]:
        """The row and column at which the eight elements start whose address a lane gives to stmatrix."""
        lane = hardware_digits(Level.THREAD, lane=WARP_SIZE)[0].expr
        if transposed:
            return self.first_row + lane // 8 % 2 * 8, self.first_column + lane // 16 * 8 + lane % 8
        return self.first_row + lane % SQUARE, self.first_column + lane // SQUARE * 8


@frozen
class ArrayLayout:
    """A thread's or a block's part of an array, row-major."""

    dims: tuple[int, ...]
    axis: int | None = None  # Along which the whole is cut into such parts.
    padding: int = 0  # After each row.

    @property
    def _padded(self) -> tuple[int, ...]:
        return (*self.dims[:-1], self.dims[-1] + self.padding) if self.padding else self.dims

    @property
    def size(self) -> int:
        return math.prod(self._padded)

    def slot(self, at: Index) -> Expr:
        """Of an element of the whole array."""
        return linearize(tuple(i % self.dims[d] if d == self.axis else i for d, i in enumerate(at)), self._padded)
