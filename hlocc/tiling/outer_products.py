"""Products that tensor cores may not do: each thread folds a small tile of the result with FMA.

A thread's rows and columns are separate register digits, so each operand element that it loads is used across the tile.
"""

from collections.abc import Sequence

from hlocc.index.digits import ceil_div, hardware_digits, number, register_digit
from hlocc.index.expr import Level, guards_of, step_of
from hlocc.index.folds import Matmul
from hlocc.ir.ops import Kind
from hlocc.kernel.storage import VECTOR_BYTES
from hlocc.options import Options
from hlocc.tiling.loops import THREADS
from hlocc.tiling.products.follow import follow
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Part
from hlocc.tiling.trace import trace, written

SIDE = 16  # Threads along each side of a block's tile.


def plan_outer_product(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    nodes = region.behind(piece.node for piece in pieces)
    products = [Matmul.of(node) for node in nodes if node in region and node.op.kind is Kind.CONTRACTION]
    if len(products) != 1 or min(products[0].m, products[0].n) < SIDE:
        return None
    matmul = products[0]
    batch, row_digit, column_digit = hardware_digits(Level.BLOCK, batch=matmul.batch, row=matmul.m, column=matmul.n)
    at = follow(region, matmul.node, matmul.result_index(batch.expr, row_digit.expr, column_digit.expr))
    pieces = [piece for piece in pieces if piece.node in at and piece.size == matmul.node.shape.size]
    if not pieces:
        return None
    if step_of(pieces[0].write(at[pieces[0].node]).offset, row_digit) == 1:
        matmul = matmul.transposed()  # Columns are to run along the outputs' memory.

    def blocks(held: int) -> int:
        return matmul.batch * ceil_div(matmul.m, SIDE * held) * ceil_div(matmul.n, SIDE * held)

    width = max(matmul.node.shape.dtype.bytes, 4)
    held = 2 * VECTOR_BYTES // width
    while held > 1 and (blocks(held) < options.target.multiprocessors or SIDE * held > min(matmul.m, matmul.n)):
        held //= 2
    vector = min(held, VECTOR_BYTES // width)
    batch, tile_row, tile_column = hardware_digits(
        Level.BLOCK, batch=matmul.batch, row=ceil_div(matmul.m, SIDE * held), column=ceil_div(matmul.n, SIDE * held)
    )
    line, lane = hardware_digits(Level.THREAD, line=SIDE, lane=SIDE)
    row = number(tile_row, line, register_digit("down", held)).within(matmul.m)
    across = register_digit("across", held // vector)
    column = number(tile_column, across, lane, register_digit("vector", vector)).within(matmul.n)
    at = follow(region, matmul.node, matmul.result_index(batch.expr, row, column))
    writes = tuple(piece.write(at[piece.node], guards_of([row, column])) for piece in pieces)
    return Part("FMA matmul", blocks(held), THREADS, writes, trace(region, written(writes)))
