"""A radix sort in shared memory, for a stable sort by one unsigned key. It takes a pass for each byte of the key."""

from collections.abc import Sequence

from hlocc.index.digits import ceil_div
from hlocc.ir.attrs import Comparison, Sort
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.kernel.storage import Buffer
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE, Target
from hlocc.tiling.lines import MOST_THREADS, Lines, Resident, Team, line_buffers, skewed

SHORTEST_RADIX_SORT = 384  # A network is quicker below this.
DIGIT_BITS = 8
COUNTS = 2**DIGIT_BITS + 2  # For each warp. The spare ones keep the scan free of bank conflicts.
POSITION = DType.U16  # The type of what goes with a key.
USUAL_HELD = 16
BUSY_THREADS = 1 << 16
INSTRUCTIONS_PER_PASS = 50  # For each element.


@frozen
class RadixSort(Resident):
    held: int  # Keys in one thread's registers.
    counts: Buffer  # Of each digit in each warp.
    totals: Buffer  # Of each warp, in the scan of those.

    @property
    def title(self) -> str:
        return f"sort {self.node.name}, by radix"

    @property
    def stores(self) -> Sequence[Buffer]:
        return *self.buffers, self.counts, self.totals


def is_radix_sort(node: Instruction) -> bool:
    """Whether it has the form that the pass for sorts gives it."""
    comparator, lines, dtype = node.calls[0], Lines.of(node), node.operands[0].shape.dtype
    root = comparator.root
    by_key = root.attrs == Comparison("LT") and root.operands == comparator.parameters[:2]
    is_unsigned = dtype.is_integer and not dtype.is_signed and dtype.bits >= DIGIT_BITS
    fits = lines.inner == 1 and SHORTEST_RADIX_SORT <= lines.length <= _most_held(dtype) * MOST_THREADS
    return node.attrs_as(Sort).is_stable and by_key and is_unsigned and fits


def _most_held(key: DType) -> int:
    """Each takes a register for its rank too."""
    return 32 if key.bits <= 32 else 24


def longest_radix_sort(key: DType, target: Target) -> int:
    room = target.shared_bytes - MOST_THREADS // WARP_SIZE * (COUNTS + 1) * DType.S32.bytes
    held = room // skewed(MOST_THREADS * (key.bytes + POSITION.bytes))
    return min(held - held % 4, _most_held(key)) * MOST_THREADS


def radix_capacity(node: Instruction) -> int:
    return Lines.of(node).length


def radix_share(node: Instruction) -> int:
    """While the GPU has room, a line gets more threads."""
    wanted = min(max(node.operands[0].shape.size // BUSY_THREADS, 4), USUAL_HELD)
    return min(wanted, Lines.of(node).length // WARP_SIZE)


def plan_radix_sort(node: Instruction, team: Team) -> RadixSort:
    length, warps = Lines.of(node).length, team.threads // WARP_SIZE
    held = ceil_div(length, team.lane.size)
    capacity = skewed(held * team.lane.size)
    counts = Buffer(f"{node.name}.counts", DType.S32, warps * COUNTS)
    totals = Buffer(f"{node.name}.totals", DType.S32, warps)
    instructions = node.operands[0].shape.dtype.bytes * (held + 1) * INSTRUCTIONS_PER_PASS
    buffers, source = line_buffers(node, team, capacity), team.walk(length).position
    return RadixSort(node, team, buffers, capacity, None, source, instructions, held, counts, totals)
