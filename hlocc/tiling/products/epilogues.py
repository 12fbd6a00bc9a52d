"""From the accumulators' layout to the one that global memory wants, by way of shared memory.

Where nothing is folded, the products themselves make that trip, and the epilogue is computed after it: its loads are
then coalesced, it can mix any columns of the tile, and another role can run it. Else the finished outputs make it.
"""

import math
from collections.abc import Callable

from hlocc.hardware.atoms import SQUARE, STMATRIX
from hlocc.index.digits import ceil_div, hardware_digits, loop_digit, number, only_first, register_digit
from hlocc.index.expr import Digit, Expr, Index, Level, Within, guards_of
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.kernel.layouts import PANEL_BYTES, RegisterLayout
from hlocc.kernel.steps import Fetch, Stage, Step, Steps, looped
from hlocc.kernel.storage import VECTOR_BYTES, Buffer, Ring
from hlocc.support.frozen import frozen
from hlocc.target import WARPGROUP_SIZE, Target
from hlocc.tiling.cost import instructions_of
from hlocc.tiling.products.box_writes import may_leave_by_tma, tile_by_tma
from hlocc.tiling.products.dataflow import Held
from hlocc.tiling.products.follow import follow
from hlocc.tiling.products.outline import Outline, Output
from hlocc.tiling.products.places import Places
from hlocc.tiling.products.problem import ROW_PADDING, Tiles
from hlocc.tiling.schedule import Reads, Refusal
from hlocc.tiling.trace import trace, written

FEW_STREAMS = 3  # Arrays of the outputs' size, the products' sections among them.
LITTLE_WORK = 16  # Instructions for each element.
WORK_BESIDE_LOADS = 64  # More than this hides a load by itself, and would spill if it were unrolled far.


@frozen
class _Walk:
    """How a team of threads goes through some lines of a tile, with neighbouring lanes along each."""

    turn: Digit
    sweep: Digit  # Along a line, where one that is no power of two has more vectors than a turn should take.
    line: Expr
    along: Expr

    @staticmethod
    def of(lines: int, length: int, vector: int, width: int, threads: int, unroll: int) -> "_Walk":
        """`width` is that of an element in shared memory, in bytes. A turn takes at most `unroll` vectors."""
        lanes = math.gcd(length // vector, threads)
        at_once = threads // lanes
        # Short lines that are read in one access are taken so far apart that their padding adds up to whole lines.
        together = math.gcd(max(PANEL_BYTES // (lanes * vector * width), 1), at_once)
        apart = math.gcd(max(length // ROW_PADDING, 1), at_once // together) if together > 1 else 1
        line, near, far, lane = hardware_digits(
            Level.THREAD, line=at_once // (apart * together), near=apart, far=together, lane=lanes
        )
        turns = ceil_div(lines, at_once)
        vectors = length // (lanes * vector)
        across = register_digit("across", vectors if vectors <= unroll else 1)
        sweep = loop_digit("sweep", vectors // across.size)
        down = register_digit("down", min(turns, unroll // across.size))
        turn = loop_digit("turn", ceil_div(turns, down.size))
        along = number(sweep, across, lane, register_digit("vector", vector))
        return _Walk(turn, sweep, number(turn, down, line, far, near).within(lines), along)

    def looped(self, steps: Steps) -> Steps:
        return looped(self.turn, looped(self.sweep, steps))


def _teams(tiles: Tiles) -> tuple[Digit, int]:
    """Which team a thread of the epilogue is in, and the size of one. A team writes the rows that it has computed."""
    has_own_rows = tiles.by_tma and not tiles.is_turned
    threads = WARPGROUP_SIZE if has_own_rows or tiles.has_epilogue_role else tiles.threads
    count = 1 if tiles.has_epilogue_role else tiles.threads // threads
    return hardware_digits(Level.THREAD, team=count, member=threads)[0], threads


Slot = Callable[[Expr, Expr], tuple[Expr, tuple[Within, ...]]]  # Where a row and column of a tile go, and whether.


def _stage(value: Access, buffer: Buffer, layout: RegisterLayout, slot: Slot, turned: bool, by_matrix: bool) -> Stage:
    place, guards = slot(layout.row, layout.column)
    if not (by_matrix and buffer.dtype in (DType.BF16, DType.F16)):
        return Stage(value, buffer, place, guards)
    return Stage(value, buffer, slot(*layout.matrix_row(turned))[0], guards, STMATRIX, layout=layout, transposed=turned)


def through_shared_memory(places: Places, target: Target) -> tuple[Steps, Reads]:
    """The tile goes in chunks, each with the same columns of every section."""
    outline, tiles, mixing = places.outline, places.tiles, places.outline.mixing
    chunk, chunk_columns = loop_digit("chunk", tiles.chunks), tiles.n // tiles.chunks
    section, taken = tiles.n // outline.sections, chunk_columns // outline.sections
    # In a transposed accumulator, neighbouring lanes are two rows apart.
    is_halved = tiles.is_turned and outline.lead.node.shape.dtype.bytes == 4
    pitch, (team, threads) = chunk_columns + ROW_PADDING // (1 + is_halved), _teams(tiles)

    def slot(row: Expr, column: Expr) -> tuple[Expr, tuple[Within, ...]]:
        is_now = (column % section // taken - chunk.expr).within(1).guards
        return row * pitch + column // section * taken + column % taken, is_now

    ring = Ring("results", 1, has_mbarriers=True) if tiles.has_epilogue_role else None
    buffers, stages = {}, []
    for held in outline.products:
        node, by_matrix = held.matmul.node, target.has_stmatrix and taken % SQUARE == 0
        buffers[held] = Buffer(
            node.name, node.shape.dtype, tiles.m * pitch, ring, team=threads if team.size > 1 else None
        )
        value, layout = places.accumulated(held), places.layout(None)
        if places.held == (layout.row, layout.column):
            stages.append(_stage(value, buffers[held], layout, slot, False, by_matrix))
        else:
            stages.append(Stage(value, buffers[held], *slot(*places.held)))

    shrinkage = mixing.count if mixing.shrinks else 1
    length, rows = chunk_columns // shrinkage, tiles.m // team.size
    width = max(buffer.dtype.bytes for buffer in buffers.values())
    widest = max(width, outline.outputs[0].piece.node.shape.dtype.bytes)
    vector = math.gcd(VECTOR_BYTES // widest, mixing.run if mixing.count > 1 else outline.lead.n, length)
    # A persistent block has no neighbour to hide the latency of its loads, so it makes as many as it can hold.
    is_deep = vector <= 2 or (tiles.is_persistent and _waits_for_loads(outline))
    is_crowded = tiles.has_epilogue_role and len(outline.outputs) > FEW_STREAMS  # That role has few registers.
    walk = _Walk.of(rows, length, vector, width, threads, unroll=1 if is_crowded else 4 if is_deep else 2)
    local_row = team.expr * rows + walk.line
    row, (column, local_column) = places.row(local_row), _first_column(places, chunk, walk.along)
    writes = [
        output.piece.write(_index(places, output, row, column), guards_of([row, column])) for output in outline.outputs
    ]
    by_node, fetches = {held.matmul.node: held for held in outline.products}, []

    def claim(access: Access) -> list[Access] | None:
        if held := by_node.get(access.node):
            beside = _distance(places, held, access, row, column, taken)
            fetches.append(Fetch(access, buffers[held], local_row * pitch + local_column + beside))
            return []
        return None

    reads = trace(outline.region, written(writes), claim)
    return looped(chunk, (*stages, *walk.looped((*fetches, *writes)))), reads


def _first_column(places: Places, chunk: Digit, along: Expr) -> tuple[Expr, Expr]:
    """For a place along the outputs: the first product column that goes there, and where in the chunk that lies."""
    outline, tiles, mixing = places.outline, places.tiles, places.outline.mixing
    if outline.sections > 1:
        taken = tiles.n // (outline.sections * tiles.chunks)
        return places.column(outline.products[0], chunk.expr * taken + along), along
    # The guard is on whole periods, so that the distance between two columns of one can be worked out.
    periods, inside = tiles.n // (tiles.chunks * mixing.period), mixing.run if mixing.shrinks else mixing.period
    period = (places.column_block * tiles.chunks + chunk.expr) * periods + along // inside
    column = period.within(outline.lead.n // mixing.period) * mixing.period + along % inside
    return column, along // inside * mixing.period + along % inside


def _distance(places: Places, held: Held, access: Access, row: Expr, column: Expr, taken: int) -> Expr | int:
    """How far along the chunk an element of the product lies from the thread's first one."""
    outline, matmul, mixing = places.outline, held.matmul, places.outline.mixing
    for section in range(mixing.count if mixing.shrinks else 1):
        if access.at == matmul.result_index(places.batch, row, column + section * mixing.run):
            return section * (taken if outline.sections > 1 else mixing.run)
    if mixing.count > 1 and not mixing.shrinks:
        other = matmul.column_of(access.at)
        is_near = other // mixing.period is column // mixing.period
        if is_near and access.at == matmul.result_index(places.batch, row, other):
            return other - column
    raise Refusal(f"the result of '{access.node.name}' is needed outside the tile that computes it")


def _index(places: Places, output: Output, row: Expr, column: Expr) -> Index:
    matmul = output.anchor.matmul
    return follow(places.outline.region, matmul.node, matmul.result_index(places.batch, row, column))[output.piece.node]


def _waits_for_loads(outline: Outline) -> bool:
    """Whether it has few loads and little arithmetic for each element, and so little to do during a load."""
    region, pieces = outline.region, [output.piece for output in outline.outputs]
    products: list[Instruction] = [held.matmul.node for held in outline.products]
    own = set(region.behind(piece.node for piece in pieces)).difference(region.behind(products))
    whole = [node for node in own if node.shape.size >= pieces[0].size]
    fetched = len(products) * outline.mixing.count
    streams = fetched + sum(node not in region for node in whole)
    most_work = WORK_BESIDE_LOADS if streams > fetched else LITTLE_WORK
    return streams <= FEW_STREAMS and sum(map(instructions_of, whole)) <= most_work


def from_accumulators(places: Places, target: Target) -> tuple[Steps, list[Access]]:
    """The steps, and the elements that they need."""
    outline, frame = places.outline, places.frame
    stats: list[Step] = []
    stages: list[Step] = []
    walks: list[Step] = []
    for output in outline.outputs:
        piece, anchor = output.piece, output.anchor
        at = follow(outline.region, anchor.matmul.node, places.accumulated(anchor).at).get(piece.node)
        if at is None:
            raise Refusal(f"'{piece.node.name}' does not lie as the tiles of '{anchor.matmul.node.name}' do")
        if output.is_tile:
            stage, *steps = _written_tile(places, output, Access(piece.node, at), target)
            stages.append(stage)
            walks += steps
        else:
            quad = places.layout(None).threads[3]
            stats.append(piece.write(at, (*guards_of([frame.row, frame.group]), *only_first(quad))))
    return (*stages, *stats, *walks), [need for step in stages + stats for need in step.needs]


def _written_tile(places: Places, output: Output, value: Access, target: Target) -> Steps:
    """A `Stage`, and then what writes it."""
    if may_leave_by_tma(places, output) and (steps := tile_by_tma(places, output, value)):
        return steps
    tiles, piece, anchor, turned = places.tiles, output.piece, output.anchor, output.is_transposed
    (team, threads), dtype = _teams(tiles), piece.node.shape.dtype
    rows, columns = tiles.m // team.size, places.tiling.columns(anchor.size)
    pitch = (tiles.m if turned else columns) + ROW_PADDING

    def slot(row: Expr, column: Expr) -> tuple[Expr, tuple[Within, ...]]:
        return column * pitch + row if turned else row * pitch + column, ()

    size = (columns if turned else tiles.m) * pitch
    buffer = Buffer(piece.node.name, dtype, size, team=threads if team.size > 1 else None)
    stage = _stage(value, buffer, places.layout(anchor.size), slot, turned, target.has_stmatrix)

    run = anchor.matmul.m if turned else (places.outline.span if anchor.is_lead else anchor.size) or 1
    vector = math.gcd(VECTOR_BYTES // dtype.bytes, ROW_PADDING, run)
    lines, length = (columns, rows) if turned else (rows, columns)
    walk = _Walk.of(lines, length, vector, dtype.bytes, threads, unroll=8)
    local_row, local_column = (walk.along, walk.line) if turned else (walk.line, walk.along)
    local_row += team.expr * rows
    row, column = places.row(local_row), places.column(anchor, local_column)
    write = piece.write(_index(places, output, row, column), guards_of([row, column]))
    # Columns that no accumulator has were not staged.
    place, _ = slot(local_row, local_column.within(places.tiling.accumulated(anchor.size)))
    return stage, *walk.looped((Fetch(write.value.element, buffer, place), write))
