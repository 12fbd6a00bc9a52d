"""An output that leaves by TMA: it is finished in the accumulators' layout, staged by stmatrix, and written as boxes.

No thread then waits for global memory, so the warps go on to the next tile's product while this one's result leaves.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hlocc.hardware.atoms import STMATRIX, WGMMA
from hlocc.index.digits import hardware_digits, register_digit
from hlocc.index.expr import ZERO, Expr, Level, guards_of, substituted
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.kernel.layouts import PANEL_BYTES, TileLayout
from hlocc.kernel.steps import Box, Stage, Step, Steps, WriteBoxes
from hlocc.kernel.storage import Buffer
from hlocc.target import WARPGROUP_SIZE
from hlocc.tiling.products.boxes import ALIGNMENT, MAX_BOX_SIDE, view_of
from hlocc.tiling.products.follow import follow
from hlocc.tiling.products.outline import Output
from hlocc.tiling.products.places import Places
from hlocc.tiling.schedule import Reads
from hlocc.tiling.trace import extents, trace

MOST_WORK = 8  # As `Problem.work` counts. All of the epilogue is unrolled.
MOST_LOADED_BYTES = 160  # That a thread holds beside its accumulators, such as its columns' biases.


def epilogue_by_tma(places: Places) -> tuple[Steps, Reads] | None:
    """For a lone product with a light epilogue, which loads nothing as large as the tile."""
    outline, tiling = places.outline, places.tiling
    if len(outline.products) > 1 or len(outline.outputs) > 1 or outline.mixing.count > 1:
        return None
    (output,), region = outline.outputs, outline.region
    if not may_leave_by_tma(places, output) or tiling.problem.work > MOST_WORK:
        return None
    product = places.accumulated(output.anchor)
    if (at := follow(region, product.node, product.at).get(output.piece.node)) is None:
        return None
    value = Access(output.piece.node, at)
    reads = trace(region, [value], lambda access: [] if access.node is product.node else None)
    if any(access.node is product.node and access != product for access in reads):
        return None
    loads = [access for access in reads if access.node not in region]
    is_scattered = any(load.node.shape.size >= value.node.shape.size for load in loads)
    if is_scattered or sum(extents(load.at)[0] * load.node.shape.dtype.bytes for load in loads) > MOST_LOADED_BYTES:
        return None
    steps = tile_by_tma(places, output, value, room=tiling.result_bytes)
    return (steps, reads) if steps else None


def may_leave_by_tma(places: Places, output: Output) -> bool:
    """Wider types would meet bank conflicts on their way into a swizzled tile."""
    tiles, layout = places.tiles, places.layout(None)
    has_own_rows = tiles.by_tma and not tiles.has_epilogue_role and places.held == (layout.row, layout.column)
    return has_own_rows and output.piece.node.shape.dtype in (DType.BF16, DType.F16)


def tile_by_tma(places: Places, output: Output, value: Access, room: float = math.inf) -> Steps:
    """No steps if the output is not made of boxes. A tile that exceeds the room goes through two buffers in turn."""
    rows, columns, dtype = places.tiles.m, places.tiling.columns(output.anchor.size), value.node.shape.dtype
    panel = math.gcd(columns, PANEL_BYTES // dtype.bytes)
    fitting = [x for x in range(panel, columns + 1, panel) if columns % x == 0 and rows * x * dtype.bytes <= room]
    if not fitting:
        return ()
    twice = [x for x in fitting if 2 * rows * x * dtype.bytes <= room and columns not in fitting]
    tile = TileLayout(dtype, rows, max(twice or fitting), k_major=not output.is_transposed)
    team = WARPGROUP_SIZE if rows > WGMMA.rows else None
    names = [value.node.name, f"{value.node.name}.other"][: 2 if twice else 1]
    buffers = [Buffer(name, dtype, rows * tile.depth, swizzle=tile.swizzle, team=team) for name in names]
    steps: list[Step] = []
    for chunk, write in enumerate(_writes(places, output, tile, buffers)):
        steps += [_stage(places, output, value, tile, chunk, write.buffer), write]
    return tuple(steps)


def _stage(places: Places, output: Output, value: Access, tile: TileLayout, chunk: int, buffer: Buffer) -> Stage:
    layout = places.layout(output.anchor.size)
    row, column = layout.matrix_row(output.is_transposed)
    guards = (layout.column // tile.depth - chunk).within(1).guards
    slot = tile.slot(row, column % tile.depth)
    return Stage(value, buffer, slot, guards, STMATRIX, layout=layout, transposed=output.is_transposed)


def _writes(places: Places, output: Output, tile: TileLayout, buffers: Sequence[Buffer]) -> Iterator[WriteBoxes]:
    """One for each chunk of columns, or none. Each warpgroup writes the rows that it has computed."""
    region, piece, anchor = places.outline.region, output.piece, output.anchor
    team, _ = hardware_digits(Level.THREAD, team=tile.side // WGMMA.rows, member=WARPGROUP_SIZE)
    lines, length = (WGMMA.rows, tile.depth) if tile.k_major else (tile.depth, WGMMA.rows)
    line, along = register_digit("box_row", lines), register_digit("box_column", tile.panel_width)
    chunk = register_digit("chunk", places.tiling.columns(anchor.size) // tile.depth)
    panel = register_digit("panel", length // tile.panel_width).expr * tile.panel_width

    def place(line: Expr, along: Expr) -> tuple[Expr, Expr]:
        row, column = (line, along) if tile.k_major else (along, line)
        return team.expr * WGMMA.rows + row, column

    local_row, local_column = place(line.expr, panel + along.expr)
    row, column = places.row(local_row), places.column(anchor, local_column + chunk.expr * tile.depth)
    at = follow(region, anchor.matmul.node, anchor.matmul.result_index(places.batch, row, column)).get(piece.node)
    if at is None or lines > MAX_BOX_SIDE:
        return
    whole, array = piece.write(at, guards_of([row, column])), region.outputs[piece.output]
    if whole.offset.lookups or not (found := view_of(array, whole.offset, whole.value.guards, line, along)):
        return
    view, corner = replace(found[0], output=piece.output), found[1]
    # TMA writes at no negative coordinate, and is not known to stop short within 16 bytes.
    if any(x.lo < 0 for x in corner) or view.dims[0] * tile.dtype.bytes % ALIGNMENT:
        return
    for number in range(chunk.size):
        own_at, own_corner = (tuple(substituted(x, chunk, ZERO + number) for x in index) for index in (at, corner))
        write, box = piece.write(own_at), Box(view, own_corner, tile.slot(*place(ZERO, panel)))
        yield WriteBoxes(write.output, write.value, write.offset, buffers[number % len(buffers)], box)
