"""How threads bring a product's operand into shared memory."""

import math
from collections.abc import Callable
from dataclasses import replace

from hlocc.hardware.atoms import CP_ASYNC
from hlocc.index.digits import ceil_div, hardware_digits, number, register_digit, vector_run
from hlocc.index.expr import ZERO, Expr, Level, Within, delinearize, digits_of, guards_of, step_of
from hlocc.index.folds import Axis, Matmul
from hlocc.index.moves import Access, alternatives
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.kernel.layouts import TileLayout
from hlocc.kernel.steps import Stage
from hlocc.kernel.storage import VECTOR_BYTES, Buffer
from hlocc.support.memo import memo
from hlocc.tiling.products.problem import SMALLEST_COPY, Feed
from hlocc.tiling.products.raw import find_raw
from hlocc.tiling.products.zeros import as_guards, is_zero_bits, zeroing
from hlocc.tiling.region import Region
from hlocc.tiling.trace import trace

Element = Callable[[Expr, Expr], Access]  # An operand's element, at a place along its tile's side and along k.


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
    # A run that is shorter than the probe, such as a pixel's few channels, shows only to a shorter probe.
    for length in (VECTOR_BYTES, 8, 4, 2):
        access = read(k_major, length)
        sources = sources_of(region, access) if access.node.shape.dtype is dtype else None
        big = sources or loads(access)[:1]
        vector = min((_vector(load, access) for load in big), default=VECTOR_BYTES // dtype.bytes)
        if vector > 1:
            break
    vector = math.gcd(vector, matmul.k if k_major else section or matmul.m)
    moving = [load for load in loads(access) if load.node.shape.size >= matmul.m * matmul.k // 4]
    held_bytes = sum(max(load.node.shape.dtype.bytes, 4 // vector) for load in moving) or 4
    feed = Feed(dtype, k_major, vector, sources is not None and vector * dtype.bytes >= SMALLEST_COPY, held_bytes)
    return feed if section else replace(feed, raw=find_raw(region, matmul, feed))


def _vector(load: Access, operand: Access) -> int:
    guards = (*guards_of(load.at), *load.guards, *operand.guards)
    return vector_run(load.offset, guards, VECTOR_BYTES // load.node.shape.dtype.bytes)[1]


def sources_of(region: Region, access: Access) -> list[Access] | None:
    """The inputs' elements that an element merely is, each with the conditions for being the one."""
    node = access.node
    if node not in region:
        return [Access(node, access.at, tuple(dict.fromkeys((*access.guards, *guards_of(access.at)))))]
    if node.op is Op.SELECT and (zeroed := zeroing(region, access)):
        guards = as_guards(zeroed[1])
        # A bound that can fall inside a vector is better applied in registers.
        if not any(digit.name.endswith("vector") for digit in digits_of(guards)):
            return sources_of(region, zeroed[0]._replace(guards=access.guards + guards))
    if node.op.kind is not Kind.REINDEX and node.op not in (Op.CONCATENATE, Op.DYNAMIC_SLICE, Op.GATHER, Op.PAD):
        return None
    sources: list[Access] = []
    for choice in alternatives(node, access.at):
        if node.op is Op.PAD and choice.node is node.operands[1]:  # A copy leaves zeros where it has no source.
            return sources if sources and is_zero_bits(choice) else None
        found = sources_of(region, choice._replace(guards=access.guards + choice.guards))
        if found is None:
            return None
        sources += found
    return sources


@memo
def _spread(layout: TileLayout, vector: int, threads: int) -> tuple[Expr, Expr, Expr, tuple[Within, ...]]:
    """A thread's places in the tile, along its side and along k; their slots; and whether it has any."""
    vectors = layout.side * layout.depth // vector
    (thread,) = hardware_digits(Level.THREAD, thread=threads)
    share = number(register_digit("tile_unroll", ceil_div(vectors, threads)), thread).within(vectors)
    lanes = layout.panel_width // vector
    panel, row, lane = delinearize(share, (vectors // (layout.rows * lanes), layout.rows, lanes))
    column = panel * layout.panel_width + lane * vector + register_digit("tile_vector", vector).expr
    i, k = (row, column) if layout.k_major else (column, row)
    return i, k, layout.slot(i, k), share.guards


def stage_by_threads(
    region: Region, buffer: Buffer, layout: TileLayout, feed: Feed, threads: int, element: Element
) -> Stage:
    """Spread a tile over the threads: by cp.async where it is a plain copy, else through registers."""
    vector = min(feed.vector, layout.panel_width)
    i, k, slot, guards = _spread(layout, vector, threads)
    value = element(i, k)
    sources = sources_of(region, value) if feed.direct else None
    if sources and all(_vector(source, value) >= vector for source in sources):
        return Stage(value, buffer, slot, guards, CP_ASYNC, vector, tuple(sources))
    # A load with digits of its own is inside the loop of some fold, and cannot be made ahead.
    loads = [load for load in trace(region, [value]) if load.node not in region]
    ahead = tuple(load for load in loads if digits_of(load.at) <= digits_of(value.at))
    return Stage(value, buffer, slot, guards, vector=vector, inputs=ahead)
