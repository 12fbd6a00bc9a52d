"""The one way in which threads finish a fold together, in whatever layout they hold it."""

from collections.abc import Iterator, Sequence

from hlocc.index.expr import Level
from hlocc.index.folds import Axis, accumulator_types
from hlocc.kernel.steps import Reduce, Share, Step, Take
from hlocc.kernel.storage import Buffer, Total
from hlocc.target import WARP_SIZE
from hlocc.tiling.trace import extents


def reduce_and_take(totals: Sequence[Total], axis: Axis, threads: int) -> Iterator[Step]:
    """Each thread has folded its own registers. Lanes now shuffle, and then warps meet in shared memory."""
    for digit in axis.at_level(Level.THREAD):
        if digit.stride < WARP_SIZE:
            yield from (Reduce(total, digit) for total in totals)
        if digit.stride * digit.size > WARP_SIZE:
            shares = [Share(total, _buffers(total, threads)) for total in totals]
            yield from shares  # All at once, so that one barrier serves them.
            yield from (Reduce(share.total, digit, share.buffers) for share in shares)
    yield from (Take(total, total.fold) for total in totals)


def _buffers(total: Total, threads: int) -> tuple[Buffer, ...]:
    node, at, _ = total.fold
    unrolled, _ = extents(at)
    types = accumulator_types(node)
    return tuple(Buffer(f"{node.name}.{i}", dtype, unrolled * threads) for i, dtype in enumerate(types))
