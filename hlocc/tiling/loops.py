"""Loop kernels: each thread computes a few vectors of the outputs, alone."""

import math
from collections import Counter
from collections.abc import Sequence

from hlocc.index.digits import ceil_div, hardware_digits, register_digit
from hlocc.index.expr import Level
from hlocc.index.folds import FOLDS, Axis
from hlocc.kernel.steps import Steps, When
from hlocc.kernel.storage import VECTOR_BYTES
from hlocc.options import Options
from hlocc.tiling.cost import instructions_of
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Part
from hlocc.tiling.trace import trace, written

THREADS = 256
UNROLLED_INSTRUCTIONS = 640  # Past this, unrolling only costs registers and time to compile.
SPREAD_INSTRUCTIONS = 96  # While multiprocessors are idle, more than this is shared among more threads.
UNROLLED_VECTORS = 8  # Loads in flight for each thread that are enough to hide their latency.


def plan_loop(region: Region, pieces: Sequence[Piece], options: Options, threads: int = THREADS) -> Part:
    """The pieces have one size."""
    size = pieces[0].size
    nodes = region.behind(piece.node for piece in pieces)
    work = max(sum(instructions_of(node) for node in nodes if node in region), 1)
    busy = threads * options.target.multiprocessors
    vector = math.gcd(vector_width(region, pieces, size), size)
    while vector > 1 and vector * work > SPREAD_INSTRUCTIONS and size < vector * busy:
        vector //= 2
    unroll = 1
    if not any(node.op.kind in FOLDS for node in nodes if node in region):
        loads = max(sum(node not in region and node.shape.size >= size for node in nodes), 1)
        most = min(4, size // (4 * vector * busy), UNROLLED_INSTRUCTIONS // (vector * work), UNROLLED_VECTORS // loads)
        while 2 * unroll <= most:
            unroll *= 2
    (block,) = hardware_digits(Level.BLOCK, block=ceil_div(size, unroll * threads * vector))
    (thread,) = hardware_digits(Level.THREAD, thread=threads)
    axis = Axis((block, register_digit("unroll", unroll), thread, register_digit("vector", vector)), size)
    writes = tuple(piece.write_flat(axis.position) for piece in pieces)
    # A load of a lone element has no index to guard it, and would race with the store that updates it.
    steps: Steps = (When((thread.expr * -1,), writes),) if size == 1 else writes
    return Part("loop", block.size, threads, steps, trace(region, written(writes)))


def vector_width(region: Region, pieces: Sequence[Piece], size: int) -> int:
    """Elements in 128 bits of the type that moves the most bytes, when a kernel goes through `size` elements."""
    results = [piece.node for piece in pieces]
    traffic: Counter[int] = Counter()
    for node in results + [node for node in region.behind(results) if node not in region]:
        traffic[node.shape.dtype.bytes] += min(node.shape.size, size) * node.shape.dtype.bytes
    width = max(traffic, key=lambda width: (traffic[width], width))
    return VECTOR_BYTES // width
