"""The warp-level matrix instructions.

All share one layout. In an 8x8 matrix of 16-bit elements (8 rows of 16 bytes), lane `4 * row + n` holds the n-th word
of that row. A's registers go down, then across; B's go along K, with a row for each column of the product.
"""

import re
from collections.abc import Sequence

from hlocc.sim.floats import BFLOAT, E4M3, E5M2, HALF, TF32, FloatType
from hlocc.sim.forms import Op, family
from hlocc.sim.instructions.memory import store_lane
from hlocc.sim.instructions.operands import BYTES, state_space
from hlocc.sim.native.control import each_bit
from hlocc.sim.native.records import Array, load
from hlocc.sim.native.values import F32, F64, S32, S64, U16, U32, Type, Value, clamp, intrinsic
from hlocc.sim.ptx import Malformed
from hlocc.sim.state import Space, Touch
from hlocc.target import WARP_SIZE

ROWS = 8
ROW_BYTES = 16
ROW_WORDS = 4
LANES = range(WARP_SIZE)

Element = Type | FloatType
ELEMENTS: dict[str, Element] = {
    "f16": FloatType(HALF, 2),
    "bf16": FloatType(BFLOAT, 2),
    "tf32": FloatType(TF32),
    "e4m3": FloatType(E4M3, 4),
    "e5m2": FloatType(E5M2, 4),
    **BYTES,
}


def per_word(element: Element) -> int:
    return element.count if isinstance(element, FloatType) else 4


def unpack(element: Element, word: Value) -> list[Value]:
    if isinstance(element, FloatType):
        return element.unpack(word)
    if element is F64:
        return [word]
    return [S32(element(word >> 8 * n)) for n in range(4)]


def accumulator_type(a: Element, b: Element) -> tuple[str, Type]:
    if type(a) is not type(b) or per_word(a) != per_word(b):
        raise Malformed("the types of A and B do not go together")
    return ("f32", F32) if isinstance(a, FloatType) else ("s32", S32)


def spread_rows(element: Element, words: Sequence[Value]) -> list[Value]:
    """For each k, the element of A in each lane's row."""
    return [
        x.shuffle(lane - lane % 4 + n for lane in LANES)
        for word in words
        for numbers in [unpack(element, word)]
        for n in range(ROW_WORDS)
        for x in numbers
    ]


def spread_columns(element: Element, words: Sequence[Value]) -> list[list[Value]]:
    """For each of a lane's two columns and each k, the element of B."""
    unpacked = [unpack(element, word) for word in words]
    return [
        [
            x.shuffle(4 * (2 * (lane % 4) + column) + n for lane in LANES)
            for xs in unpacked
            for n in range(4)
            for x in xs
        ]
        for column in range(2)
    ]


def accumulate(total: Value, row: Sequence[Value], column: Sequence[Value], saturate: bool) -> Value:
    """Each product is exact, so it makes no difference whether the host fuses it with the sum."""
    if total.type.kind == "float":
        for a, b in zip(row, column):
            total = intrinsic("fmuladd", a, b, total)
        return total
    products = sum((a * b for a, b in zip(row, column)), S32(0))
    return S32(clamp(S64(total) + S64(products), S32.lowest, S32.highest)) if saturate else total + products


@family("mma.sync.aligned")
def multiply_accumulate(op: Op) -> None:
    depth = op.choose({f"m16n8k{k}": k for k in (4, 8, 16, 32)})
    op.require("row")
    op.require("col")
    saturate = op.flag("satfinite")
    result = op.require("f32", "s32", "f16")
    a_type, b_type = op.choose(ELEMENTS), op.choose(ELEMENTS)
    name, kind = accumulator_type(a_type, b_type)
    words = depth // (ROW_WORDS * per_word(a_type))
    if result != name or words not in (1, 2):
        raise Malformed("the simulator does not have this combination of shape and types")
    op.require(name)
    op.converge()
    a = [part.read(U32) for part in op[1].parts(2 * words)]
    rows = [spread_rows(a_type, a[half::2]) for half in range(2)]
    columns = spread_columns(b_type, [part.read(U32) for part in op[2].parts(words)])
    totals = [part.read(kind) for part in op[3].parts(4)]
    totals = [accumulate(total, rows[n // 2], columns[n % 2], saturate) for n, total in enumerate(totals)]
    for part, total in zip(op[0].parts(4), totals):
        part.write(total)
    op.block.tensor_flops += 2 * 16 * 8 * depth


@family("mma.sync.aligned.m8n8k4.row.col.f64")
@family(*(f"mma.sync.aligned.m16n8k{k}.row.col.f64" for k in (4, 8, 16)), since=90)
def multiply_doubles(op: Op) -> None:
    """A register holds one element where the other types have a word."""
    height, depth = map(int, re.findall(r"[mk](\d+)", op.name))
    for _ in range(3):
        op.require("f64")
    op.flag("rn")
    halves, steps = height // ROWS, depth // ROW_WORDS
    op.converge()
    a = [part.read(F64) for part in op[1].parts(halves * steps)]
    rows = [spread_rows(F64, a[half::halves]) for half in range(halves)]
    columns = spread_columns(F64, [part.read(F64) for part in op[2].parts(steps)])
    totals = [part.read(F64) for part in op[3].parts(2 * halves)]
    for n, part in enumerate(op[0].parts(2 * halves)):
        total = totals[n]
        for x, y in zip(rows[n // 2], columns[n % 2]):
            total = intrinsic("fma", x, y, total)
        part.write(total)
    op.block.tensor_flops += 2 * height * 8 * depth


def transposed(matrix: Value) -> Value:
    return matrix.view(U16).shuffle(ROWS * (n % ROWS) + n // ROWS for n in range(ROWS * ROWS)).view(U32)


def read_matrix(hosts: Array, index: int, transpose: bool) -> Value:
    """The matrix whose rows are at the eight addresses from `8 * index` on."""
    parts = [load(U32.times(ROW_WORDS), hosts[ROWS * index + row]) for row in range(ROWS)]
    while len(parts) > 1:
        parts = [low.shuffle(range(2 * low.type.lanes), high) for low, high in zip(parts[::2], parts[1::2])]
    return transposed(parts[0]) if transpose else parts[0]


def _matrix_rows(op: Op, address: int, touch: Touch) -> tuple[int, Value, Array]:
    """How many matrices there are, which lanes name their rows, and where those are."""
    op.require("m8n8")
    op.require("b16")
    count = op.choose({"x1": 1, "x2": 2, "x4": 4})
    op.converge()
    lanes = U32((1 << ROWS * count) - 1)
    return count, lanes, op.locate(op[address].address(state_space(op)), Space.SHARED, ROW_BYTES, touch, lanes)


@family("ldmatrix.sync.aligned")
def load_matrices(op: Op) -> None:
    transpose = op.flag("trans")
    count, lanes, hosts = _matrix_rows(op, 1, Touch.READ)
    if op.options.sanitize:
        with each_bit(lanes) as lane:
            op.observe(lane, ROW_BYTES, Touch.READ)
    for index, part in enumerate(op[0].parts(count)):
        part.write(read_matrix(hosts, index, transpose))


@family("stmatrix.sync.aligned", since=90)
def store_matrices(op: Op) -> None:
    transpose = op.flag("trans")
    count, lanes, hosts = _matrix_rows(op, 0, Touch.WRITE)
    rows = Array(U32, op.block.request.address)
    for index, part in enumerate(op[1].parts(count)):
        rows.part(index * WARP_SIZE, WARP_SIZE).write(transposed(part.read(U32)) if transpose else part.read(U32))
    with each_bit(lanes) as lane:
        words = [rows[lane * ROW_WORDS + n] for n in range(ROW_WORDS)]
        store_lane(op, lane, Array(U32, hosts[lane]), words, Touch.WRITE)


@family("movmatrix.sync.aligned.m8n8.trans")
def transpose_matrix(op: Op) -> None:
    op.require("b16")
    op.converge()
    op[0].write(transposed(op[1].read(U32)))
