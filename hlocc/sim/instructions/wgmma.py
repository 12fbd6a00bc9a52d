"""wgmma. Each warp computes its own 16 rows at once; the sanitizer sees to it that nobody could tell.

A descriptor locates the same 8x8 matrices that ldmatrix reads, so the product is that of mma, one 8 columns at a time.
"""

from hlocc.sim import sanitizer
from hlocc.sim.forms import Kind, Op, family
from hlocc.sim.instructions.tensor import (
    ELEMENTS,
    ROW_BYTES,
    ROWS,
    accumulate,
    accumulator_type,
    per_word,
    read_matrix,
    spread_columns,
    spread_rows,
)
from hlocc.sim.native.control import counting, each_bit, loop, propagate, when
from hlocc.sim.native.jit import routine
from hlocc.sim.native.records import Array
from hlocc.sim.native.values import BOOL, U32, U64, Value, select
from hlocc.sim.ptx import Malformed
from hlocc.sim.state import (
    LANE_IDS,
    QUEUE_LENGTH,
    SLOT_BYTES,
    WINDOWS,
    Space,
    Status,
    Touch,
    Warp,
    fault_if,
    shared_region,
)
from hlocc.target import WARP_SIZE

WARPS = 4
A_REGISTERS = 4
SHAPES = {f"m64n{n}k{k}": (n, k) for n in range(8, 257, 8) for k in (8, 16, 32)}


def _row_addresses(descriptor: Value, outer: Value, inner: Value, transposed: bool) -> Value:
    """Where each lane's row is, in the 8x8 matrix that is `outer` along M or N and `inner` along K."""
    start, leading, stride = (U32(descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    mode = U32(descriptor >> 62)
    swizzled = mode != 0
    pitch = select(swizzled, U32(256) >> mode, ROW_BYTES)  # 128, 64 or 32 bytes.
    chunks = pitch / ROW_BYTES
    if transposed:
        within_atom = outer % chunks * ROW_BYTES + outer / chunks * leading + inner * stride
        offset = select(swizzled, within_atom, outer * stride + inner * leading)
    else:
        offset = outer * stride + inner * select(swizzled, ROW_BYTES, leading)
    address = start + offset + LANE_IDS % ROWS * pitch
    return U64(address ^ (address >> 7 & chunks - 1) * ROW_BYTES) + WINDOWS[Space.SHARED]


def _read_matrices(op: Op, descriptor: Value, outer: Value, inner: Value, transposed: bool, count: int) -> list[Value]:
    warp, lanes = op.warp, U32((1 << ROWS * count) - 1)
    fault_if((descriptor >> 49 & 7) != 0, Status.BAD_DESCRIPTOR, op.block)
    rows = _row_addresses(descriptor, outer, inner, transposed)
    hosts = op.locate(rows, Space.SHARED, ROW_BYTES, Touch.PROXY_READ, lanes)
    if op.options.sanitize:
        with each_bit(lanes) as lane:
            op.observe(lane, ROW_BYTES, Touch.PROXY_READ)
        with when(warp.reads_issued - warp.reads_ended == QUEUE_LENGTH):
            propagate(_end_oldest_read(warp))
        read = warp.matrix_reads[warp.reads_issued % QUEUE_LENGTH]
        read.rows.write(rows)
        read.mask, read.group, read.issued, read.pc = lanes, warp.wgmma_groups + 1, op.block.now, op.step.pc
        warp.reads_issued += 1
    return [read_matrix(hosts, index, transposed) for index in range(count)]


@routine(Warp)
def _end_oldest_read(warp: Warp) -> None:
    read, region = warp.matrix_reads[warp.reads_ended % QUEUE_LENGTH], shared_region(warp.block)
    warp.reads_ended += 1
    warp.block.now += 1
    with each_bit(read.mask) as lane:
        propagate(sanitizer.end_proxy_read(warp, warp.thread(lane), read.pc, region, read.rows[lane], read.issued))


@family("wgmma.mma_async", literals=True, since=90)
def multiply_accumulate(op: Op) -> None:
    _whole_warp(op)
    columns, depth = op.choose(SHAPES)
    saturate = op.flag("satfinite")
    result = op.require("f32", "s32", "f16")
    a_type, b_type = op.choose(ELEMENTS), op.choose(ELEMENTS)
    name, kind = accumulator_type(a_type, b_type)
    if result != name or depth != ROWS * per_word(a_type):
        raise Malformed("the simulator does not have this combination of shape and types")
    for part in op[0].parts(columns // 2):
        if part.lanes(32, writing=True).type.bits != 32:
            raise Malformed("its accumulators must be 32-bit registers")
    a_in_registers = op[1].shape.kind is Kind.GROUP
    negate = name == "f32" and op[4].literal(1, -1) != op[5].literal(1, -1)
    transposable = per_word(a_type) == 2
    transpose_a = transposable and not a_in_registers and bool(op[6].literal(0, 1))
    transpose_b = transposable and bool(op[6 if a_in_registers else 7].literal(0, 1))
    keep, b_descriptor = op[3].uniform(BOOL), op[2].uniform(U64)
    if op.options.sanitize:
        _claim_registers(op, columns // 2 + (A_REGISTERS if a_in_registers else 0))

    matrix = LANE_IDS / ROWS
    if a_in_registers:
        a = [part.read(U32) for part in op[1].parts(A_REGISTERS)]
    else:
        a = _read_matrices(op, op[1].uniform(U64), op.warp.index % WARPS * 2 + matrix % 2, matrix / 2, transpose_a, 4)
    rows = [[-x if negate else x for x in spread_rows(a_type, a[half::2])] for half in range(2)]
    with counting(columns // ROWS) as tile:
        b = spread_columns(b_type, _read_matrices(op, b_descriptor, tile, matrix, transpose_b, 2))
        for n in range(4):
            total = Array(kind.times(WARP_SIZE), op.registers + U64(op.words[tile * 4 + n]))
            total.write(accumulate(select(keep, total.read(), 0), rows[n // 2], b[n % 2], saturate))
    op.block.tensor_flops += 2 * 16 * columns * depth


def _claim_registers(op: Op, count: int) -> None:
    """The accumulators and, right after them among the operands, a fragment of A."""
    warp = op.warp
    with counting(count) as n:
        use = warp.register_uses[op.words[n] / SLOT_BYTES]
        fault_if(use.fences == warp.wgmma_fences, Status.NO_WGMMA_FENCE, op.block)
        use.group = warp.wgmma_groups + 1


def _whole_warp(op: Op) -> None:
    op.require("sync")
    op.require("aligned")
    op.converge()


@family("wgmma.fence", since=90)
def fence(op: Op) -> None:
    _whole_warp(op)
    op.warp.wgmma_fences += 1


@family("wgmma.commit_group", since=90)
def commit(op: Op) -> None:
    _whole_warp(op)
    op.warp.wgmma_groups += 1


@family("wgmma.wait_group", since=90)
def wait(op: Op) -> None:
    _whole_warp(op)
    warp, may_stay = op.warp, op[0].uniform(U32)
    with when(warp.wgmma_groups - warp.wgmma_groups_ended > may_stay):
        warp.wgmma_groups_ended = warp.wgmma_groups - may_stay
    if op.options.sanitize:
        with loop() as queue:
            queue.stop_if(warp.reads_ended == warp.reads_issued)
            queue.stop_if(warp.matrix_reads[warp.reads_ended % QUEUE_LENGTH].group > warp.wgmma_groups_ended)
            propagate(_end_oldest_read(warp))
