"""Jacobi's method: plane rotations that make a Hermitian matrix diagonal, or a matrix's columns orthogonal.

A round rotates each column with its mirror image, all at once, and then moves every column but the first along by one.
With four columns the rounds see 0123, 0312 and 0231, so that after this sweep all have met and are back in place. A
large matrix does the same with blocks of columns: each pair is a small problem, whose rotations a dot applies.
"""

from collections.abc import Callable

from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.term import Term, concatenate
from hlocc.passes.legalise.linear_algebra.matrices import (
    COLUMN,
    ROW,
    adjoint,
    anywhere,
    block_size,
    diagonal,
    epsilon,
    filled,
    identity,
    index,
    loop,
    on_diagonal,
    partwise,
    per_column,
    per_matrix,
    per_row,
    product,
    real,
    resized,
    rounded_up,
    squared_size,
)
from hlocc.support.frozen import frozen

MAX_SWEEPS = 60  # Ten or so are usual.
SETTLED = 4  # Times what is too small to rotate away: rounding leaves about as much.

# From a matrix, the rotations so far and the floor, to the first two after one more sweep.
Sweep = Callable[[Term, Term, Term], list[Term]]


def diagonalised(a: Term) -> tuple[Term, Term, Term]:
    """For Hermitian matrices scaled to about 1: the diagonal of `V* a V`, V, and which did not converge."""
    size = a.dims[ROW]
    floor = squared_size(a).sum([ROW, COLUMN]).apply(Op.SQRT) / size
    padded, is_small = _padded_size(a)
    sweep = _two_sided_sweep if is_small else _two_sided_block_sweep
    _, v, failed = _converged(resized(a, padded, padded), floor, sweep, lambda a: a)
    v = _polished(resized(v, size, size))
    # Computed afresh, since every round has rounded the diagonal.
    return real(v.conjugate() * product(a, v)).sum([ROW]), v, failed


def orthogonalised(a: Term) -> tuple[Term, Term, Term]:
    """For square matrices scaled to about 1: `a V`, whose columns are orthogonal, V, and which did not converge."""
    size = a.dims[ROW]
    floor = squared_size(a).sum([ROW, COLUMN]) * (epsilon(a.dtype) / size) ** 2
    padded, is_small = _padded_size(a)
    sweep = _one_sided_sweep if is_small else _one_sided_block_sweep
    a, v, failed = _converged(resized(a, size, padded), floor, sweep, _gram)
    return resized(a, size, size), _polished(resized(v, size, size)), failed


def _pair_size(dtype: DType) -> int:
    """Of the largest unblocked problem. Its state is two matrices, before and after a sweep."""
    return block_size(dtype) // 2


def _padded_size(a: Term) -> tuple[int, bool]:
    """And whether it is unblocked. Zeros are coupled to nothing, so the padding is never rotated."""
    is_small = a.dims[COLUMN] <= _pair_size(a.dtype)
    return rounded_up(a.dims[COLUMN], 2 if is_small else _pair_size(a.dtype)), is_small


def _gram(a: Term) -> Term:
    return product(adjoint(a), a)


def _polished(v: Term) -> Term:
    """One Newton step towards the nearest unitary matrix, which undoes what rounding has added up to."""
    return v + product(v, (identity(v.dims, v.dtype) - _gram(v)) * 0.5)


def _converged(a: Term, floor: Term, sweep: Sweep, couplings: Callable[[Term], Term]) -> tuple[Term, Term, Term]:
    """Each matrix stops on its own, as in JAX's `vmap` of a `while`. A NaN stops it at once."""

    def is_coupled(a: Term, floor: Term, slack: float) -> Term:
        matrix = couplings(a)
        weights = _weights(diagonal(real(matrix)), floor)
        limit = per_row(weights, matrix) * per_column(weights, matrix) * (slack * epsilon(a.dtype))
        return anywhere((abs(matrix) > limit) & ~on_diagonal(matrix))

    def goes_on(state: Instruction) -> Instruction:
        return (Term(build.element(state, 0)) > 0).reduce(Op.OR, False, [0]).node

    def advance(state: Instruction) -> Instruction:
        sweeps_left, a, v, floor = map(Term, build.elements(state))
        rotated, rotations = sweep(a, v, floor)
        after = (sweeps_left - 1).where(is_coupled(rotated, floor, SETTLED), 0), rotated, rotations
        kept = (new.where(per_matrix(sweeps_left > 0, new), old) for new, old in zip(after, (sweeps_left, a, v)))
        return build.tuple_(x.node for x in (*kept, floor))

    batch, _, size = a.dims
    initial = filled(MAX_SWEEPS, [batch], DType.S32), a, identity((batch, size, size), a.dtype), floor
    start = build.tuple_(x.node for x in initial)
    condition = build.computation("jacobi_condition", [start.shape], goes_on)
    _, a, v, _ = map(
        Term, build.elements(build.while_(start, condition, build.computation("jacobi", [start.shape], advance)))
    )
    return a, v, is_coupled(a, floor, SETTLED * size)


def _weights(diagonal: Term, floor: Term) -> Term:
    """A coupling is negligible below epsilon times the weights of its row and its column."""
    return abs(diagonal).apply(Op.MAXIMUM, per_matrix(floor, diagonal)).apply(Op.SQRT)


@frozen(eq=False)
class _Rotation:
    """For each column, what it takes from its mirror image and what it loses of itself."""

    sine: Term
    versine: Term  # 1 - cosine. The cosine of a small angle rounds to 1, and would lengthen the columns.
    shift: Term  # Of the diagonal.
    is_made: Term

    @staticmethod
    def that_uncouples(diagonal: Term, coupling: Term, floor: Term) -> "_Rotation":
        """By at most 45 degrees. `coupling` is each column's element in the row of its mirror image."""
        is_first = index(diagonal, 1) < diagonal.dims[1] // 2
        coupling = coupling.where(is_first, coupling.reverse(1).conjugate())  # The two must agree exactly.
        size, weights = abs(coupling), _weights(diagonal, floor)
        is_made = size > weights * weights.reverse(1) * epsilon(size.dtype)
        gap = (diagonal - diagonal.reverse(1)) / (size * 2)
        tangent = 1 / (abs(gap) + abs(gap.apply(Op.COMPLEX, 1)))
        tangent = tangent.where((gap > 0) | (gap.equals(0) & is_first), -tangent).where(is_made, 0)
        secant = (1 + tangent * tangent).apply(Op.SQRT)
        sine = partwise(Op.MULTIPLY, partwise(Op.DIVIDE, coupling, size.where(is_made, 1)), tangent / secant)
        return _Rotation(sine, tangent * tangent / (secant * (1 + secant)), tangent * size, is_made)

    def of(self, x: Term, axis: int) -> Term:
        """Rotates the columns, or by its adjoint the rows."""
        sine = (self.sine if axis == COLUMN else self.sine.conjugate()).broadcast(x.dims, [0, axis])
        return x + (sine * x.reverse(axis) - partwise(Op.MULTIPLY, x, self.versine.broadcast(x.dims, [0, axis])))


def _moved_along(x: Term, axis: int) -> Term:
    size = x.dims[axis]
    if size == 2:
        return x
    pieces = (0, 1), (size - 1, size), (1, size - 1)
    return concatenate((x.slice(axis, start, stop) for start, stop in pieces), axis)


def _two_sided_sweep(a: Term, v: Term, floor: Term) -> list[Term]:
    def rotate(_: Term, a: Term, v: Term, floor: Term) -> list[Term]:
        values = diagonal(real(a))
        rotation = _Rotation.that_uncouples(values, diagonal(a.reverse(ROW)), floor)
        a = rotation.of(rotation.of(a, COLUMN), ROW)
        # What is known exactly is set exactly, or rounding would keep equal eigenvalues coupled for ever.
        a = a.where(~(on_diagonal(a).reverse(ROW) & per_column(rotation.is_made, a)), 0)
        a = per_column(values + rotation.shift, a).to(a.dtype).where(on_diagonal(a), a)
        return [_moved_along(_moved_along(a, COLUMN), ROW), _moved_along(rotation.of(v, COLUMN), COLUMN)]

    return loop("jacobi_rounds", a.dims[COLUMN] - 1, [a, v], rotate, [floor])


def _one_sided_sweep(a: Term, v: Term, floor: Term) -> list[Term]:
    """The sums are part of the state, so that they are made once: both matrices must get the very same rotation."""

    def sums(a: Term) -> list[Term]:
        return [squared_size(a).sum([ROW]), (a.reverse(COLUMN).conjugate() * a).sum([ROW])]

    def rotate(_: Term, a: Term, v: Term, lengths: Term, coupling: Term, floor: Term) -> list[Term]:
        rotation = _Rotation.that_uncouples(lengths, coupling, floor)
        a, v = (_moved_along(rotation.of(x, COLUMN), COLUMN) for x in (a, v))
        return [a, v, *sums(a)]

    return loop("jacobi_rounds", a.dims[COLUMN] - 1, [a, v, *sums(a)], rotate, [floor])[:2]


def _two_sided_block_sweep(a: Term, v: Term, floor: Term) -> list[Term]:
    (batch, size, _), pair = a.dims, _pair_size(a.dtype)
    pairs = size // pair

    def rotate(_: Term, a: Term, v: Term, floor: Term) -> list[Term]:
        grid = _paired(a).reshape((batch, pairs, pairs, pair, pair))
        is_own = index(grid, 1).equals(index(grid, 2))
        own = grid.reshape((batch, pairs * pairs, pair, pair)).slice(1, 0, pairs * pairs, pairs + 1)
        blocks, rotations = _swept_pairs(own.reshape((batch * pairs, pair, pair)), floor)
        # The rows of a Hermitian matrix are rotated as the columns of its adjoint.
        half = adjoint(_unpaired(product(_paired(a), rotations), batch))
        whole = product(_paired(half), rotations)
        grid = blocks.reshape((batch, pairs, pair, pair)).repeat(2, pairs).where(is_own, whole.reshape(grid.dims))
        a, v = _unpaired(grid.reshape(whole.dims), batch), _unpaired(product(_paired(v), rotations), batch)
        return [_new_partners(_new_partners(a, COLUMN), ROW), _new_partners(v, COLUMN)]

    return loop("jacobi_blocks", 2 * pairs - 1, [a, v], rotate, [floor])


def _one_sided_block_sweep(a: Term, v: Term, floor: Term) -> list[Term]:
    def rotate(_: Term, a: Term, v: Term, floor: Term) -> list[Term]:
        _, rotations = _swept_pairs(_gram(_paired(a)), floor)
        return [_new_partners(_unpaired(product(_paired(x), rotations), a.dims[0]), COLUMN) for x in (a, v)]

    return loop("jacobi_blocks", 2 * a.dims[COLUMN] // _pair_size(a.dtype) - 1, [a, v], rotate, [floor])


def _swept_pairs(blocks: Term, floor: Term) -> tuple[Term, Term]:
    """The small problems after one sweep, and their rotations."""
    count = blocks.dims[0]
    floor = floor.repeat(1, count // floor.dims[0]).reshape([count])
    blocks, rotations = _two_sided_sweep(blocks, identity(blocks.dims, blocks.dtype), floor)
    return blocks, _polished(rotations)


def _paired(x: Term) -> Term:
    """A larger batch, with each two neighbouring blocks of columns as one matrix."""
    (batch, rows, columns), pair = x.dims, _pair_size(x.dtype)
    split = x.reshape((batch, rows, columns // pair, pair))
    return split.transpose([0, 2, 1, 3]).reshape((batch * columns // pair, rows, pair))


def _unpaired(x: Term, batch: int) -> Term:
    count, rows, pair = x.dims
    return (
        x.reshape((batch, count // batch, rows, pair))
        .transpose([0, 2, 1, 3])
        .reshape((batch, rows, count // batch * pair))
    )


def _new_partners(x: Term, axis: int) -> Term:
    """Moves all blocks but the first along a ring: up the even places, and back down the odd ones."""
    width = _pair_size(x.dtype) // 2
    count = x.dims[axis] // width
    ring = [*range(2, count, 2), *range(count - 1, 0, -2)]
    sources = dict(zip(ring[1:] + ring[:1], ring))
    order = Term.constant([sources.get(place, place) for place in range(count)], DType.S32)
    blocks = x.reshape((*x.dims[:axis], count, width, *x.dims[axis + 1 :]))
    return Term(build.take(blocks.node, order.node, axis)).reshape(x.dims)
