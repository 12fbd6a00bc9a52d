"""What sorts, scans and FFTs have in common: arrays seen as [outer, length, inner], and threads that share a line."""

import math
from collections.abc import Sequence

from hlocc.index.digits import ceil_div, hardware_digits, loop_digit, number, power_of_two_above, register_digit
from hlocc.index.expr import Digit, Expr, Index, Level, delinearize, guards_of, linearize
from hlocc.index.folds import Axis
from hlocc.index.moves import reshaped
from hlocc.ir.attrs import Scan, Sort
from hlocc.ir.graph import Instruction
from hlocc.kernel.steps import Custom, Write
from hlocc.kernel.storage import Buffer
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE
from hlocc.tiling.region import Piece
from hlocc.tiling.schedule import Refusal

MOST_THREADS = 512  # More would leave a thread only 64 registers.
USUAL_THREADS = 128  # Short lines share a block until it has so many.
RESIDENT_BYTES = 96 * 1024  # Of shared memory, which every target has.
WALK_UNROLL = 8


@frozen
class Lines:
    """An operation's arrays, and the dimension along which it works."""

    dims: tuple[int, ...]
    axis: int

    @staticmethod
    def of(node: Instruction) -> "Lines":
        dims = node.operands[0].shape.dims
        return Lines(dims, node.attrs.dimensions[0] if isinstance(node.attrs, Sort | Scan) else len(dims) - 1)

    @property
    def outer(self) -> int:
        return math.prod(self.dims[: self.axis])

    @property
    def length(self) -> int:
        return self.dims[self.axis]

    @property
    def inner(self) -> int:
        return math.prod(self.dims[self.axis + 1 :])


@frozen
class Team:
    """The threads that share a line. A block has `rows` by `columns` teams, and `lane` tells the members apart."""

    rows: Axis
    lane: Digit
    columns: Axis

    @staticmethod
    def of(lines: Lines, lanes: int, most_lines: int = MOST_THREADS) -> "Team":
        """With as many lanes as asked, if the block can then still read whole sectors across the lines."""
        columns = min(power_of_two_above(lines.inner), max(USUAL_THREADS // lanes, 8), most_lines)
        lanes = min(lanes, MOST_THREADS // columns)
        rows = min(power_of_two_above(lines.outer), max(USUAL_THREADS // (lanes * columns), 1), most_lines // columns)
        lanes = max(lanes, WARP_SIZE // (rows * columns))
        down, across = hardware_digits(
            Level.BLOCK, down=ceil_div(lines.outer, rows), across=ceil_div(lines.inner, columns)
        )
        row, lane, column = hardware_digits(Level.THREAD, row=rows, lane=lanes, column=columns)
        return Team(Axis((down, row), lines.outer), lane, Axis((across, column), lines.inner))

    @property
    def row(self) -> Digit:
        return self.rows.digits[1]

    @property
    def column(self) -> Digit:
        return self.columns.digits[1]

    @property
    def blocks(self) -> int:
        return self.rows.digits[0].size * self.columns.digits[0].size

    @property
    def threads(self) -> int:
        return self.row.size * self.lane.size * self.column.size

    def index(self, lines: Lines, position: Expr) -> Index:
        before, after = lines.dims[: lines.axis], lines.dims[lines.axis + 1 :]
        return *delinearize(self.rows.position, before), position, *delinearize(self.columns.position, after)

    def owns(self, lines: Lines, at: Index) -> bool:
        """Whether the index is on this team's line."""
        own = self.index(lines, at[lines.axis])
        return linearize(at, lines.dims) is linearize(own, lines.dims)

    def walk(self, length: int) -> Axis:
        """Through a line, with neighbouring lanes on neighbouring elements."""
        steps = ceil_div(length, WALK_UNROLL * self.lane.size)
        unroll = register_digit("unroll", ceil_div(length, steps * self.lane.size))
        return Axis((loop_digit("step", steps), unroll, self.lane), length)

    def length_of(self, piece: Piece) -> int:
        length, rest = divmod(piece.size, self.rows.size * self.columns.size)
        if rest:
            raise Refusal(f"'{piece.node.name}' does not have a part for each line that is sorted or transformed")
        return length

    def write(self, piece: Piece, position: Expr) -> Write:
        at = self.rows.position, position, self.columns.position
        dims = self.rows.size, self.length_of(piece), self.columns.size
        return piece.write(reshaped(at, dims, piece.node.shape.dims), guards_of(at))


@frozen
class Resident(Custom):
    """Compute a block's lines of an operation, and leave them in shared memory for whatever reads them later."""

    node: Instruction
    team: Team
    buffers: tuple[Buffer, ...]  # One for each operand.
    capacity: int  # Slots for one line.
    # Against bank conflicts, a slot's low bits are mixed with those so many places higher, or else slots are `skewed`.
    swizzle: int | None
    source: Expr  # The positions at which it reads its operands.
    instructions: int  # Roughly, for each thread.

    @property
    def title(self) -> str:
        return f"{self.node.op} {self.node.name}"

    @property
    def stores(self) -> Sequence[Buffer]:
        return self.buffers

    @property
    def origin(self) -> Expr:
        """The slot of the team's first element. The others follow at intervals of `team.column.size`."""
        return number(self.team.row) * (self.capacity * self.team.column.size) + self.team.column.expr


def line_buffers(node: Instruction, team: Team, capacity: int) -> tuple[Buffer, ...]:
    slots = ceil_div(team.row.size * capacity * team.column.size, WARP_SIZE) * WARP_SIZE
    return tuple(Buffer(f"{node.name}.{i}", x.shape.dtype, slots) for i, x in enumerate(node.operands))


def skewed(position: int) -> int:
    """Its slot, where one is left out after each 32."""
    return position + position // WARP_SIZE


def element_bytes(arrays: Sequence[Instruction]) -> int:
    return sum(array.shape.dtype.bytes for array in arrays)


def power_of_two_below(size: int) -> int:
    """The greatest power of two that is at most `size`, or else 1."""
    return 1 << max(size.bit_length() - 1, 0)
