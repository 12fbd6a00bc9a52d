"""Transposes that change the minor dimension go through shared memory, so that both sides are coalesced."""

import math
from collections.abc import Sequence

from hlocc.index.digits import ceil_div, hardware_digits, number, register_digit
from hlocc.index.expr import Expr, Index, Level, guards_of
from hlocc.index.moves import Access, reshaped
from hlocc.ir.attrs import Dims
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.kernel.steps import Fetch, Stage
from hlocc.kernel.storage import Buffer
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.tiling.loops import THREADS, vector_width
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Part
from hlocc.tiling.trace import trace, written

SHORTEST_SIDE = 8  # Of a tile that is worth staging. The cache serves narrower ones as well.
BANK_BYTES = 4


@frozen
class Shuffle:
    """A transpose without unit dimensions, and with the dimensions that stay together merged."""

    dims: tuple[int, ...]  # The operand's.
    order: tuple[int, ...]

    @staticmethod
    def of(node: Instruction) -> "Shuffle":
        dims = node.operands[0].shape.dims
        real = [d for d, size in enumerate(dims) if size > 1]
        runs: list[list[int]] = []
        for d in (real.index(d) for d in node.attrs_as(Dims).dimensions if d in real):
            if runs and runs[-1][-1] + 1 == d:
                runs[-1].append(d)
            else:
                runs.append([d])
        sizes = tuple(math.prod(dims[real[d]] for d in run) for run in sorted(runs))
        return Shuffle(sizes, tuple(sorted(runs).index(run) for run in runs))

    @property
    def needs_staging(self) -> bool:
        if not self.order or self.order[-1] == len(self.dims) - 1:
            return False
        return min(self.dims[-1], self.dims[self.order[-1]]) >= SHORTEST_SIDE

    def before(self, at: Index, node: Instruction) -> Index:
        return reshaped(at, self.dims, node.shape.dims)

    def after(self, at: Index, node: Instruction) -> Index:
        return reshaped(tuple(at[d] for d in self.order), tuple(self.dims[d] for d in self.order), node.shape.dims)


def plan_transpose(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    sizes = {piece.size for piece in pieces}
    shuffles = {
        node: Shuffle.of(node)
        for node in region.behind(piece.node for piece in pieces)
        if node.op is Op.TRANSPOSE and node in region and node.shape.size in sizes
    }
    hero = max((node for node in shuffles if shuffles[node].needs_staging), key=lambda n: n.shape.bytes, default=None)
    if hero is None:
        return None
    shuffle = shuffles[hero]
    alike = {node for node in shuffles if shuffles[node] == shuffle}
    pieces = [piece for piece in pieces if piece.size == hero.shape.size]
    rows, columns = shuffle.order[-1], len(shuffle.dims) - 1
    side = 64 if sum(_slot_bytes(node) for node in alike) <= 8 else 32
    tile = [1] * len(shuffle.dims)
    tile[rows], tile[columns] = (side if shuffle.dims[d] > 32 else 32 for d in (rows, columns))
    blocks = hardware_digits(Level.BLOCK, **{f"tile{d}": ceil_div(n, tile[d]) for d, n in enumerate(shuffle.dims)})
    vector = vector_width(region, pieces, hero.shape.size)

    def layout(name: str, minor: int, major: int) -> tuple[Index, Expr]:
        """Where a thread is in the array and in the staged tile, when lanes run along one of the two dimensions."""
        local = _lanes_along(name, tile[minor], tile[major], math.gcd(vector, shuffle.dims[minor], tile[minor] // 8))
        inside = dict(zip((minor, major), local))
        at = tuple((blocks[d].expr * tile[d] + inside.get(d, 0)).within(n) for d, n in enumerate(shuffle.dims))
        # With this pitch and skew, the 32 lanes reach 32 banks from either side.
        return at, inside[rows] * (tile[columns] + 5) + inside[columns] + (
            inside[rows] // 32 + inside[columns] // 32
        ) * 4

    (source, stage_slot), (result, fetch_slot) = layout("in", columns, rows), layout("out", rows, columns)
    writes = tuple(
        piece.write(shuffle.after(result, piece.node), guards_of(result))
        if alike.intersection(region.behind([piece.node]))
        else piece.write(shuffle.before(source, piece.node), guards_of(source))
        for piece in pieces
    )
    stages: list[Stage] = []
    fetches: list[Fetch] = []

    def claim(access: Access) -> list[Access] | None:
        node = access.node
        if node not in alike or access.at != shuffle.after(result, node):
            return None
        operand = Access(node.operands[0], shuffle.before(source, node.operands[0]))
        spacing = _slot_bytes(node) // node.shape.dtype.bytes
        buffer = Buffer(node.name, node.shape.dtype, (stage_slot.hi + 1) * spacing)
        stages.append(Stage(operand, buffer, stage_slot * spacing))
        fetches.append(Fetch(access, buffer, fetch_slot * spacing))
        return [operand]

    reads = trace(region, written(writes), claim)
    if not stages:
        return None
    steps = (*stages, *fetches, *writes)
    return Part("transpose", math.prod(block.size for block in blocks), THREADS, steps, reads)


def _slot_bytes(node: Instruction) -> int:
    return max(node.shape.dtype.bytes, BANK_BYTES)


def _lanes_along(name: str, minor: int, major: int, vector: int) -> tuple[Expr, Expr]:
    """A thread's coordinates in a tile, the one that memory runs along first."""
    lanes = max(32 // vector, 8)
    row, lane = hardware_digits(Level.THREAD, **{f"{name}_row": THREADS // lanes, f"{name}_lane": lanes})
    across = register_digit(f"{name}_across", minor // (lanes * vector))
    down = register_digit(f"{name}_down", major // row.size)
    return number(across, lane, register_digit(f"{name}_vector", vector)), number(down, row)
