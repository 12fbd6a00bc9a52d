"""What the factorisations share. Matrices are `[batch, row, column]`, and vectors are `[batch, position]`."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType, integer_type
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Operand, Term

ROW, COLUMN = 1, 2
BLOCK_BYTES = 64 * 1024  # Of one matrix in an unblocked loop, so that a thread block can hold it.
MIN_PANEL_WIDTH = 8
MAX_STAGES = 4
MIN_STAGE_BLOCKS = 8


# Loops and blocks.


def loop(
    name: str, count: int, state: Sequence[Term], step: Callable[..., Sequence[Term]], given: Sequence[Term] = ()
) -> list[Term]:
    """The state after `state = step(j, *state, *given)` for each `j` below `count`. `step` sees no other array."""

    def body(*values: Instruction) -> list[Instruction]:
        return [*(x.node for x in step(*map(Term, values))), *values[1 + len(state) :]]

    if not count:
        return list(state)
    return [Term(x) for x in build.for_loop(name, count, [x.node for x in (*state, *given)], body)[: len(state)]]


def block_size(dtype: DType) -> int:
    """The side of the largest square block, a power of two."""
    return _power_of_two_within(math.isqrt(BLOCK_BYTES // dtype.bytes))


def fits_block(a: Term) -> bool:
    return a.dims[ROW] * a.dims[COLUMN] * a.dtype.bytes <= BLOCK_BYTES


def panel_width(a: Term) -> int:
    """How many whole columns to factor at a time. Panels have two levels, since a tall one must be narrow to fit.

    The narrow ones may take twice the bytes of a block: each costs several launches, and there are many.
    """
    _, rows, columns = a.dims
    if fits_block(a):
        return columns
    fitting = max(_power_of_two_within(2 * BLOCK_BYTES // (rows * a.dtype.bytes)), MIN_PANEL_WIDTH)
    block = block_size(a.dtype)
    return block if columns > block else min(fitting, columns)


def _power_of_two_within(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)


def stages(size: int, dtype: DType) -> list[range]:
    """The columns that each loop over blocks is to finish.

    A loop's shapes are fixed, so it masks what is finished and works on it in vain. Starting afresh on the rest saves
    that work, and costs more kernels to compile.
    """
    width = block_size(dtype)
    span = width * max(math.ceil(size / (width * MAX_STAGES)), MIN_STAGE_BLOCKS)
    return [range(start, min(start + span, size)) for start in range(0, size, span)]


def rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


# Places.


def index(x: Term, axis: int) -> Term:
    return Term.iota(x.dims, axis)


def on_diagonal(a: Term) -> Term:
    return index(a, ROW).equals(index(a, COLUMN))


def filled(value: complex, dims: Sequence[int], dtype: DType) -> Term:
    return Term.constant(value, dtype).broadcast(dims)


def identity(dims: Sequence[int], dtype: DType) -> Term:
    ones = filled(1, dims, dtype)
    return ones.where(on_diagonal(ones), 0)


def per_matrix(values: Term, like: Term) -> Term:
    return values.broadcast(like.dims, [0])


def per_row(vector: Term, like: Term) -> Term:
    return vector.broadcast(like.dims, [0, ROW])


def per_column(vector: Term, like: Term) -> Term:
    return vector.broadcast(like.dims, [0, COLUMN])


def diagonal(a: Term) -> Term:
    """Of matrices with no more columns than rows."""
    return a.where(on_diagonal(a), 0).sum([ROW])


def resized(x: Term, *sizes: int) -> Term:
    """Cut, or padded with zeros, after the batch."""
    for axis, size in enumerate(sizes, ROW):
        x = x.slice(axis, 0, size) if size <= x.dims[axis] else x.pad(axis, 0, size - x.dims[axis])
    return x


def extended(a: Term, rows: int, columns: int) -> Term:
    """With a diagonal that goes on as ones."""
    larger = resized(a, rows, columns)
    if larger.dims == a.dims:
        return a
    return larger.where(~on_diagonal(larger) | (index(larger, ROW) < a.dims[ROW]), 1)


def corner(a: Term, start: int) -> Term:
    """What lies below and right of a place on the diagonal."""
    return a.slice(ROW, start, a.dims[ROW]).slice(COLUMN, start, a.dims[COLUMN])


def with_part(a: Term, part: Term, row: int, column: int) -> Term:
    if part.dims == a.dims:
        return part
    starts = [build.constant(start, DType.S32) for start in (0, row, column)]
    return Term(build.dynamic_update_slice(a.node, part.node, starts))


def raised(x: Term, distance: Term) -> Term:
    """With its rows moved up, and zeros below."""
    return x.pad(ROW, 0, x.dims[ROW]).window(ROW, distance, x.dims[ROW])


def lowered(x: Term, distance: Term) -> Term:
    """With its rows moved down, and zeros above."""
    return x.pad(ROW, x.dims[ROW], 0).window(ROW, x.dims[ROW] - distance, x.dims[ROW])


def spliced(before: Term, block: Term, after: Term, axis: int, start: Term) -> Term:
    """The block at `start`, a multiple of its size, between the others. Elementwise, to join a dot's kernel."""
    width, place = block.dims[axis], index(before, axis)
    repeated = block.repeat(axis, before.dims[axis] // width).reshape(before.dims)
    return before.where(place < start, repeated.where(place < start + width, after))


def stored(*values: Term) -> list[Term]:
    """Computed once and kept in memory, rather than fused into the kernels that use them."""
    return [Term(x) for x in build.elements(build.make(Op.OPT_BARRIER, [build.tuple_(x.node for x in values)]))]


def taken(x: Term, order: Term, axis: int) -> Term:
    """With the rows or columns of each in the batch chosen by its own vector."""
    numbers = attrs.Gather(
        offset_dims=tuple(d for d in range(1, x.rank) if d != axis),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        operand_batching_dims=(0,),
        start_indices_batching_dims=(0,),
        index_vector_dim=2,
        slice_sizes=tuple(1 if d in (0, axis) else size for d, size in enumerate(x.dims)),
    )
    return Term(build.gather(x.node, order.node, numbers))


def picked(x: Term, axis: int, places: Term) -> Term:
    """One row or column of each in the batch."""
    return x.where(index(x, axis).equals(per_matrix(places, x)), 0).sum([axis])


def swapped(x: Term, axis: int, j: Term, others: Term) -> Term:
    """With row or column `j` of each in the batch exchanged for another."""
    ours, theirs = (part.repeat(axis, x.dims[axis]) for part in (x.at(axis, j), picked(x, axis, others)))
    place = index(x, axis)
    return ours.where(place.equals(per_matrix(others, x)), theirs.where(place.equals(j), x))


def first_largest(sizes: Term, axis: int, start: Operand = 0) -> Term:
    """Where the largest of these sizes is, from `start` on. A NaN counts as zero."""

    def better(*pairs: Instruction) -> Instruction:
        size, place, other_size, other_place = map(Term, pairs)
        wins = (size > other_size) | (size.equals(other_size) & (place < other_place))
        return build.tuple_([size.where(wins, other_size).node, place.where(wins, other_place).node])

    places = index(sizes, axis)
    inputs = [sizes.where(sizes > 0, 0).where(places >= start, -1).node, places.node]
    combiner = build.computation("first_largest", [Shape(sizes.dtype), Shape(DType.S32)] * 2, better)
    return Term(build.element(build.reduce(inputs, [sizes.lift(-2).node, places.lift(0).node], [axis], combiner), 1))


def anywhere(flags: Term) -> Term:
    """For each in the batch."""
    return flags.reduce(Op.OR, False, range(1, flags.rank))


def nan_if(failed: Term, x: Term) -> Term:
    return x.where(~per_matrix(failed, x), math.nan)


# Arithmetic.


def product(a: Term, b: Term) -> Term:
    """Of the last two dimensions, at full precision."""
    batch = tuple(range(a.rank - 2))
    numbers = attrs.Dot(batch, (a.rank - 1,), batch, (a.rank - 2,), operand_precision=("highest", "highest"))
    return Term(build.dot(a.node, b.node, numbers))


def transposed(a: Term) -> Term:
    return a.transpose([0, COLUMN, ROW])


def adjoint(a: Term) -> Term:
    return transposed(a).conjugate()


def hermitian(a: Term, lower: bool) -> Term:
    """The matrix that one triangle stands for."""
    is_stored = index(a, ROW).compare("GT" if lower else "LT", index(a, COLUMN))
    return real(a).to(a.dtype).where(on_diagonal(a), a.where(is_stored, adjoint(a)))


def real(x: Term) -> Term:
    return x.apply(Op.REAL) if x.dtype.is_complex else x


def parts(x: Term) -> list[Term]:
    return [x.apply(Op.REAL), x.apply(Op.IMAG)] if x.dtype.is_complex else [x]


def partwise(op: Op, x: Term, factor: Term) -> Term:
    """Times or over a real number, which is cheaper and rounds less than a complex one."""
    first, *second = (part.apply(op, factor) for part in parts(x))
    return first.apply(Op.COMPLEX, *second) if second else first


def squared_size(x: Term) -> Term:
    first, *second = (part * part for part in parts(x))
    return sum(second, first)


def rough_size(x: Term) -> Term:
    """The sum of the parts' sizes, by which LAPACK chooses pivots."""
    first, *second = map(abs, parts(x))
    return sum(second, first)


def phase(x: Term) -> Term:
    """The number of size one that points the same way."""
    return x.lift(1).where(x.equals(0), x.apply(Op.SIGN))


def epsilon(dtype: DType) -> float:
    return float(np.finfo(dtype.numpy).eps)


def scale_of(x: Term) -> Term:
    """For each in the batch, a power of two near its largest element. It is infinite unless they are all finite."""
    first, *second = map(abs, parts(x))
    largest = (first.apply(Op.MAXIMUM, *second) if second else first).reduce(Op.MAXIMUM, 0, range(1, x.rank))
    facts = np.finfo(largest.dtype.numpy)
    exponent = largest.view(integer_type(facts.bits, signed=True)) & ((1 << facts.nexp) - 1 << facts.nmant)
    return exponent.view(largest.dtype).apply(Op.MAXIMUM, float(facts.smallest_normal))


def normalised(x: Term) -> tuple[Term, Term]:
    """Exactly scaled so that squares neither overflow nor underflow, and the scale that undoes it."""
    scale = scale_of(x)
    return partwise(Op.DIVIDE, x, per_matrix(scale, x)), scale
