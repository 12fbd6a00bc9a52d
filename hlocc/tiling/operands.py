"""How a product's operand gets into shared memory, and how it lies there."""

import math
from collections.abc import Callable

from hlocc.index.digits import ceil_div, hardware_digits, number, register_digit, vector_run
from hlocc.index.expr import ZERO, Expr, Level, Within, delinearize, digits_of, guards_of, step_of
from hlocc.index.folds import Axis, Matmul
from hlocc.index.moves import Access, alternatives
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.support.frozen import frozen
from hlocc.support.memo import memo
from hlocc.tiling.loops import VECTOR_BYTES
from hlocc.tiling.region import Region
from hlocc.tiling.trace import trace

PANEL_BYTES = 128
SWIZZLE_PERIOD = 1024
FRAGMENT_BYTES = 32  # What one tensor-core instruction takes along k.
SMALLEST_COPY = 4  # Bytes that cp.async can move.


def suits_wgmma(dtype: DType, k_major: bool) -> bool:
    """It transposes only 16-bit types."""
    return k_major or dtype.bytes == 2


@frozen
class TileLayout:
    """A tile in panels at most 128 bytes wide, whose 16-byte chunks are then swizzled by row."""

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
    def panel_width(self) -> int:
        """In elements."""
        return min(self.depth if self.k_major else self.side, PANEL_BYTES // self.dtype.bytes)

    @property
    def suits_wgmma(self) -> bool:
        return suits_wgmma(self.dtype, self.k_major)

    def slot(self, i: Expr, k: Expr) -> Expr:
        row, column = (i, k) if self.k_major else (k, i)
        return (column // self.panel_width * self.rows + row) * self.panel_width + column % self.panel_width

    @property
    def swizzle(self) -> tuple[int, int]:
        """A shift and a mask: a byte address `a` becomes `a ^ (a >> shift & mask)`."""
        width = self.panel_width * self.dtype.bytes
        # TF32 has no transposing ldmatrix. Its plain loads take 32 bytes from each of four rows.
        return (2, width - 32) if self.dtype.bytes == 4 and not self.k_major else (3, width - 16)


@frozen
class Feed:
    """What an operand's index map allows, whatever the tile."""

    dtype: DType  # In shared memory.
    k_major: bool
    vector: int  # Elements that move together.
    direct: bool  # Whether it is copied as it is, without passing through registers.
    held_bytes: int  # Otherwise, the register bytes that each element takes while it is in flight.

    def registers(self, elements: int, threads: int) -> int:
        """An estimate. Even a direct copy takes some for its addresses."""
        each = ceil_div(elements, threads)
        return each // self.vector if self.direct else each * self.held_bytes // 4


@frozen
class Staging:
    layout: TileLayout
    value: Access  # Zero where its guards fail.
    slot: Expr
    guards: tuple[Within, ...]  # Whether the thread has any of the tile to move.
    vector: int
    sources: tuple[Access, ...]  # For a direct copy, the inputs' elements of which at most one is there. Else empty.
    loads: tuple[Access, ...]  # Otherwise, what to load while the tensor cores work.


def probe(region: Region, matmul: Matmul, dtype: DType, section: int | None = None) -> Feed:
    """Look at the left operand, whose rows come in sections of the given length."""
    operand = matmul.left(ZERO, ZERO, ZERO).node
    return _probe(tuple(node for node in region.behind([operand]) if node in region), matmul, dtype, section)


@memo
def _probe(prologue: tuple[Instruction, ...], matmul: Matmul, dtype: DType, section: int | None) -> Feed:
    """The rest of the region does not matter, so the answer serves while an epilogue grows."""
    region = Region.of_nodes(prologue)

    def read(k_major: bool, vector: int) -> Access:
        run = matmul.k if k_major else section or matmul.m
        total, other = (matmul.k, matmul.m) if k_major else (matmul.m, matmul.k)
        batch, across, part, along = hardware_digits(
            Level.BLOCK, batch=matmul.batch, across=other, part=total // run, along=ceil_div(run, vector)
        )
        minor = part.expr * run + Axis((along, register_digit("vector", vector)), run).position
        return matmul.left(batch.expr, *((across.expr, minor) if k_major else (minor, across.expr)))

    def loads(access: Access) -> list[Access]:
        found = [load for load in trace(region, [access]) if load.node not in region]
        return sorted(found, key=lambda load: -load.node.shape.bytes)

    def runs_along_memory(k_major: bool) -> bool:
        offsets = [load.offset for load in loads(read(k_major, 2))[:1]]
        return any(step_of(x, register_digit("vector", 2)) == 1 for x in offsets)

    # 8-bit fragments cannot be transposed as they are loaded.
    k_major = dtype.bytes == 1 or runs_along_memory(True) or not runs_along_memory(False)
    access = read(k_major, VECTOR_BYTES)
    sources = sources_of(region, access) if access.node.shape.dtype is dtype else None
    big = sources or loads(access)[:1]
    vector = min((_vector(load, access) for load in big), default=VECTOR_BYTES // dtype.bytes)
    vector = math.gcd(vector, matmul.k if k_major else section or matmul.m)
    moving = [load for load in loads(access) if load.node.shape.size >= matmul.m * matmul.k // 4]
    held_bytes = sum(max(load.node.shape.dtype.bytes, 4 // vector) for load in moving) or 4
    return Feed(dtype, k_major, vector, sources is not None and vector * dtype.bytes >= SMALLEST_COPY, held_bytes)


def _vector(load: Access, operand: Access) -> int:
    guards = (*guards_of(load.at), *load.guards, *operand.guards)
    return vector_run(load.offset, guards, VECTOR_BYTES // load.node.shape.dtype.bytes)[1]


def sources_of(region: Region, access: Access) -> list[Access] | None:
    """The inputs' elements that an element merely is, each with the conditions for being the one."""
    node = access.node
    if node not in region:
        return [Access(node, access.at, tuple(dict.fromkeys((*access.guards, *guards_of(access.at)))))]
    if node.op.kind is not Kind.REINDEX and node.op not in (Op.CONCATENATE, Op.DYNAMIC_SLICE, Op.GATHER):
        return None
    sources: list[Access] = []
    for choice in alternatives(node, access.at):
        found = sources_of(region, choice._replace(guards=access.guards + choice.guards))
        if found is None:
            return None
        sources += found
    return sources


@memo
def _spread(name: str, layout: TileLayout, vector: int, threads: int) -> tuple[Expr, Expr, Expr, tuple[Within, ...]]:
    """A thread's places in the tile, along its side and along k; their slots; and whether it has any."""
    vectors = layout.side * layout.depth // vector
    (thread,) = hardware_digits(Level.THREAD, thread=threads)
    share = number(register_digit(f"{name}_unroll", ceil_div(vectors, threads)), thread).within(vectors)
    lanes = layout.panel_width // vector
    panel, row, lane = delinearize(share, (vectors // (layout.rows * lanes), layout.rows, lanes))
    column = panel * layout.panel_width + lane * vector + register_digit(f"{name}_vector", vector).expr
    i, k = (row, column) if layout.k_major else (column, row)
    return i, k, layout.slot(i, k), share.guards


def stage(
    region: Region, name: str, feed: Feed, side: int, depth: int, threads: int, element: Callable[[Expr, Expr], Access]
) -> Staging:
    """Spread a tile over the threads. `element` gives the operand's element at a place in the tile."""
    layout = TileLayout(feed.dtype, side, depth, feed.k_major)
    vector = min(feed.vector, layout.panel_width)
    i, k, slot, guards = _spread(name, layout, vector, threads)
    value = element(i, k)
    sources = sources_of(region, value) if feed.direct else None
    if sources and all(_vector(source, value) >= vector for source in sources):
        return Staging(layout, value, slot, guards, vector, tuple(sources), ())
    # A load with digits of its own is inside the loop of some fold, and cannot be made ahead.
    loads = [load for load in trace(region, [value]) if load.node not in region]
    ahead = tuple(load for load in loads if digits_of(load.at) <= digits_of(value.at))
    return Staging(layout, value, slot, guards, vector, (), ahead)
