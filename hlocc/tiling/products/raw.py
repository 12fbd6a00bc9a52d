"""An operand that is staged as one input holds it, and is worked out in the registers that the tensor cores take.

Quantised weights so arrive by asynchronous copy. And wgmma, which reads TF32 from shared memory only along k, gets an
f32 operand of any layout. Only the left operand can be in registers, so for the right one the product is transposed.
"""

from collections.abc import Callable

from hlocc.index.digits import ceil_div, hardware_digits, register_digit, vector_run
from hlocc.index.expr import Expr, Level, digits_of, guards_of, step_of
from hlocc.index.folds import FOLDS, Axis, Matmul
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.kernel.layouts import LOWER, PAIR, RegisterLayout
from hlocc.kernel.storage import VECTOR_BYTES
from hlocc.tiling.cost import instructions_of
from hlocc.tiling.products.problem import SMALLEST_COPY, Feed, Raw
from hlocc.tiling.region import Region
from hlocc.tiling.trace import trace

MOST_PACKED = 8  # Elements of the operand in one of the input.
LEAST_SHARING = 8  # Elements of the operand for each of any other input, such as a scale.
FETCHING_INSTRUCTIONS = 2  # For each element: its share of a load, a conversion and a packing.


def loads_of(region: Region, value: Access) -> list[Access]:
    """The inputs' elements that it is computed from, those of the largest input first."""
    found = [load for load in trace(region, [value]) if load.node not in region]
    return sorted(found, key=lambda load: -load.node.shape.size)


def only_load(region: Region, value: Access, source: Instruction) -> Access | None:
    loads = [load for load in loads_of(region, value) if load.node is source]
    if len(loads) != 1:
        return None
    return Access(source, loads[0].at, tuple(dict.fromkeys((*value.guards, *guards_of(loads[0].at)))))


def find_raw(region: Region, matmul: Matmul, feed: Feed) -> Raw | None:
    """For the left operand. `region` is its prologue."""
    if feed.direct:
        return Raw(feed, is_operand=True) if feed.dtype is DType.F32 and not feed.k_major else None
    if feed.dtype.bytes in (1, 8) or any(node.op.kind in FOLDS for node in region.nodes):
        return None
    batch, row, position = hardware_digits(Level.BLOCK, batch=matmul.batch, row=matmul.m, position=matmul.k)
    loads = loads_of(region, matmul.left(batch.expr, row.expr, position.expr))
    if not loads or (source := loads[0].node).shape.dtype.bytes > 4 or source.shape.dtype is DType.PRED:
        return None
    if not {row, position} <= digits_of(loads[0].at):
        return None  # It is repeated, not packed.
    others = [load for load in loads if load.node is not source]
    if any(load.node.shape.size * LEAST_SHARING > source.shape.size for load in others):
        return None

    along_side, along_k = _packing(region, matmul, source)

    def load(batch: Expr, i: Expr, k: Expr) -> Access | None:
        return only_load(region, matmul.left(batch, i * along_side, k * along_k), source)

    for k_major in (True, False):
        vector = _vector(load, matmul.batch, matmul.m // along_side, matmul.k // along_k, k_major)
        if vector * source.shape.dtype.bytes >= SMALLEST_COPY and vector > 1:
            staged = Feed(source.shape.dtype, k_major, vector, True, 0, packing=along_side * along_k)
            whole = [node for node in region.nodes if node.shape.size * LEAST_SHARING > source.shape.size]
            work = FETCHING_INSTRUCTIONS + sum(instructions_of(node) * node.shape.size for node in whole) // (
                source.shape.size * staged.packing
            )
            return Raw(staged, along_side, work, any(position in digits_of(load.at) for load in others))
    return None


def _packing(region: Region, matmul: Matmul, source: Instruction) -> tuple[int, int]:
    """How many neighbours along the side, or else along k, come from one element of the source."""

    def share_one(rows: int, positions: int) -> bool:
        if matmul.m % rows or matmul.k % positions:
            return False
        batch, i, k = hardware_digits(Level.BLOCK, batch=matmul.batch, i=matmul.m // rows, k=matmul.k // positions)
        places = ((i.expr * rows + a, k.expr * positions + b) for a in range(rows) for b in range(positions))
        loads = {only_load(region, matmul.left(batch.expr, *place), source) for place in places}
        return len(loads) == 1 and None not in loads

    rows = positions = 1
    if source.shape.dtype.is_integer:
        while positions < MOST_PACKED and share_one(1, 2 * positions):
            positions *= 2
        while positions == 1 and rows < MOST_PACKED and share_one(2 * rows, 1):
            rows *= 2
    return rows, positions


def _vector(load: Callable[[Expr, Expr, Expr], Access | None], batches: int, m: int, k: int, k_major: bool) -> int:
    """How many of the source's elements can move together, along k or else along the side."""
    run, other = (k, m) if k_major else (m, k)
    batch, across, along = hardware_digits(Level.BLOCK, batch=batches, across=other, along=ceil_div(run, VECTOR_BYTES))
    vector = register_digit("vector", VECTOR_BYTES)
    minor = Axis((along, vector), run).position
    found = load(batch.expr, *((across.expr, minor) if k_major else (minor, across.expr)))
    if found is None or step_of(found.offset, vector) != 1:
        return 1
    return vector_run(found.offset, found.guards, VECTOR_BYTES // found.node.shape.dtype.bytes)[1]


def held_row(layout: RegisterLayout, raw: Raw) -> Expr:
    """Which row of the operand's tile a register takes, and so which row of the result its accumulator is.

    Any order will do. Where rows run along memory, a thread takes two neighbours in one load.
    """
    warp, _, line, _ = (digit.expr for digit in layout.threads)
    if raw.feed.k_major:
        return layout.row
    if not raw.is_operand:
        return layout.first_row + line * 2 + LOWER.expr
    # Half a warp loads at once, from four positions. Their swizzle moves them within 64 bytes, so lines lie 64 apart.
    return warp // 2 * 32 + line // 2 % 2 * 16 + warp % 2 * 8 + line // 4 * 4 + line % 2 * 2 + LOWER.expr


def held_position(layout: RegisterLayout, dtype: DType) -> Expr:
    """Along k, for a register of a left operand. TF32's two neighbours are four apart."""
    quad = layout.threads[3].expr
    return layout.first_column + quad + PAIR.expr * 4 if dtype is DType.F32 else layout.column
