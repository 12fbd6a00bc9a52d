"""Associative scans. A team goes along its line a stretch at a time, carrying the total of all that came before."""

import math
from collections.abc import Sequence

from hlocc.index.digits import ceil_div, loop_digit, number, power_of_two_above, register_digit
from hlocc.index.expr import Digit, Expr, Index, linearize
from hlocc.index.moves import Access
from hlocc.ir.attrs import Scan
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.kernel.steps import Custom, Step, Write
from hlocc.kernel.storage import Buffer
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE, Target
from hlocc.tiling.cost import instructions_of
from hlocc.tiling.lines import Lines, Team, element_bytes, power_of_two_below
from hlocc.tiling.loops import THREADS, vector_width
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Part, Refusal
from hlocc.tiling.trace import trace, written

HELD_BYTES = 64
MOST_RUNS = 4
COLUMN_LANES = 16  # Each is in a warp of its own, and every thread folds the totals of all warps.


@frozen
class Stretches:
    """A line in stretches, of several runs for each lane, of neighbouring elements."""

    team: Team
    stretch: Digit
    run: Digit
    element: Digit

    @staticmethod
    def of(node: Instruction, vector: int, target: Target) -> "Stretches":
        lines = Lines.of(node)
        held = power_of_two_below(HELD_BYTES // element_bytes(scanned(node)))
        if lines.inner == 1:
            size = math.gcd(vector, held, lines.length)
            runs = min(held // size, MOST_RUNS)
            lanes = min(max(ceil_div(lines.length, size * runs), min(lines.length // size, 8)), THREADS)
        else:
            size, runs = min(held, 16, lines.length), 1
            to_fill = ceil_div(4 * THREADS * target.multiprocessors, lines.outer * lines.inner)
            lanes = min(ceil_div(lines.length, size), to_fill, max(COLUMN_LANES, THREADS // lines.inner))
        team = Team.of(lines, power_of_two_above(lanes))
        runs = min(runs, ceil_div(lines.length, size * team.lane.size))
        stretch = loop_digit("stretch", ceil_div(lines.length, runs * team.lane.size * size))
        return Stretches(team, stretch, register_digit("run", runs), register_digit("vector", size))

    @property
    def lanes_in_warp(self) -> int:
        return min(self.team.lane.size, max(WARP_SIZE // self.team.lane.stride, 1))

    @property
    def warps(self) -> int:
        """How many a team is spread over."""
        return self.team.lane.size // self.lanes_in_warp

    @property
    def slots(self) -> int:
        """For the total of each run of each warp."""
        return ceil_div(self.team.threads // self.lanes_in_warp * self.run.size, 16) * 16

    def position(self, length: int, is_reverse: bool) -> Expr:
        """Positions off the line come last. A run is in the order of memory either way, so that it loads as one."""
        start = number(self.stretch, self.run, self.team.lane) * self.element.size
        return ((start * -1 + (length - self.element.size) if is_reverse else start) + self.element.expr).within(length)


@frozen
class Prefixes(Custom):
    node: Instruction
    stretches: Stretches
    at: Index
    wanted: tuple[Access, ...]  # The scan at that index, in each spelling that the writes use.
    writes: tuple[Write, ...]
    buffers: tuple[Buffer, ...]  # For the warps' totals.

    @property
    def title(self) -> str:
        return f"scan {self.node.name}"

    @property
    def stores(self) -> Sequence[Buffer]:
        return self.buffers

    @property
    def inner(self) -> tuple[Step, ...]:
        return self.writes


def scanned(node: Instruction) -> tuple[Instruction, ...]:
    return node.operands[: -node.attrs_as(Scan).num_carries]


def sources(node: Instruction, at: Index) -> tuple[list[Access], list[Access]]:
    """The elements at an index, and the initial carries of its line."""
    axis, inputs = Lines.of(node).axis, scanned(node)
    line = at[:axis] + at[axis + 1 :]
    return [Access(x, at) for x in inputs], [Access(x, line) for x in node.operands[len(inputs) :]]


def plan_scan(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    """The pass for scans has made the outputs the carries, and the body elementwise."""
    for node in region.nodes:
        if node.op is Op.SCAN and (ours := [piece for piece in pieces if node in region.behind([piece.node])]):
            return _plan(region, node, ours, options)
    return None


def _plan(region: Region, node: Instruction, pieces: Sequence[Piece], options: Options) -> Part:
    lines, size = Lines.of(node), node.operands[0].shape.size
    if any(piece.size != size for piece in pieces):
        raise Refusal(f"what follows '{node.name}' in its kernel must have an element for each of the scan's")
    stretches = Stretches.of(node, vector_width(region, pieces, size), options.target)
    team, position = stretches.team, stretches.position(lines.length, node.attrs_as(Scan).is_reverse)
    at, wanted = team.index(lines, position), []

    def claim(access: Access) -> list[Access] | None:
        if access.node is not node:
            return None
        if len(access.at) != len(at) or linearize(access.at, lines.dims) is not linearize(at, lines.dims):
            raise Refusal(f"a thread has only its own elements of '{node.name}', and others are needed")
        wanted.append(access)
        return [source for group in sources(node, at) for source in group]

    writes = tuple(team.write(piece, position) for piece in pieces)
    reads = trace(region, written(writes), claim)
    buffers = tuple(Buffer(f"{node.name}.{i}", x.shape.dtype, stretches.slots) for i, x in enumerate(scanned(node)))
    step = Prefixes(node, stretches, at, tuple(wanted), writes, buffers)
    folds = stretches.lanes_in_warp.bit_length() + stretches.warps + stretches.element.size
    instructions = stretches.stretch.size * stretches.run.size * folds * (instructions_of(node) + 1)
    return Part("scan", team.blocks, team.threads, (step,), reads, instructions=instructions)
