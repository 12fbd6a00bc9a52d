"""Factorisations by reflectors `I - tau v v*`, in LAPACK's form: v begins with an unstored 1, and lies below R."""

import math

from hlocc.ir import attrs
from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Op
from hlocc.ir.term import Term, concatenate
from hlocc.passes.legalise.linear_algebra.matrices import (
    COLUMN,
    ROW,
    adjoint,
    block_size,
    corner,
    diagonal,
    filled,
    first_largest,
    fits_block,
    hermitian,
    identity,
    index,
    loop,
    lowered,
    normalised,
    on_diagonal,
    panel_width,
    partwise,
    per_column,
    per_matrix,
    per_row,
    product,
    raised,
    real,
    resized,
    rounded_up,
    spliced,
    squared_size,
    stages,
    swapped,
    with_part,
)
from hlocc.passes.legalise.linear_algebra.triangular import solve

_UNIT_UPPER = attrs.TriangularSolve(left_side=True, lower=False, unit_diagonal=True, transpose_a="NO_TRANSPOSE")


def qr(a: Term) -> tuple[Term, Term]:
    """R with the reflectors below it, and their taus."""
    (batch, rows, columns), width = a.dims, panel_width(a)
    steps = min(rows, columns)
    if columns <= width:
        a, taus = loop("qr", steps, [a, filled(0, (batch, steps), a.dtype)], lambda j, *state: _eliminate(j, j, *state))
        return a, taus

    def eliminate_block(k: Term, a: Term, taus: Term) -> list[Term]:
        start = k * width
        panel, found = qr(raised(a.window(COLUMN, start, width), start))
        rest = _reflected_at_once(lowered(_vectors(panel), start), found, a, inverse=True)
        a = a.where(index(a, ROW) < start, spliced(a, lowered(panel, start), rest, COLUMN, start))
        return [a, spliced(taus, found, taus, ROW, start)]

    a, all_taus = resized(a, max(rows, rounded_up(steps, width)), rounded_up(columns, width)), []
    for stage in stages(rounded_up(steps, width), a.dtype):
        state = [corner(a, stage.start), filled(0, (batch, len(stage)), a.dtype)]
        rest, taus = loop("qr_blocks", len(stage) // width, state, eliminate_block)
        a = with_part(a, rest, stage.start, stage.start)
        all_taus.append(taus)
    return resized(a, rows, columns), resized(concatenate(all_taus, ROW), steps)


def pivoted_qr(a: Term, leading: Term) -> tuple[Term, Term, Term]:
    """Also the order of the columns: first those flagged as leading, then always the longest that remains."""

    def eliminate(j: Term, a: Term, taus: Term, order: Term, leading: Term) -> list[Term]:
        remaining, _ = normalised(a.where((index(a, ROW) >= j) & (index(a, COLUMN) >= j), 0))
        best = first_largest(squared_size(remaining).sum([ROW]).where(leading.equals(0), math.inf), 1, j)
        a, taus = _eliminate(j, j, swapped(a, COLUMN, j, best), taus)
        return [a, taus, swapped(order, 1, j, best), swapped(leading, 1, j, best)]

    batch, rows, columns = a.dims
    steps = min(rows, columns)
    state = [a, filled(0, (batch, steps), a.dtype), Term.iota((batch, columns), 1), leading.to(DType.S32)]
    a, taus, order, _ = loop("pivoted_qr", steps, state, eliminate)
    return a, order, taus


def hessenberg(a: Term) -> tuple[Term, Term]:
    """`Q* a Q`, which is zero below its first subdiagonal, with the reflectors there; and their taus."""

    def eliminate(j: Term, a: Term, taus: Term) -> list[Term]:
        a, taus = _eliminate(j, j + 1, a, taus)
        v = _vector(a.at(COLUMN, j), j + 1)
        image = (a * per_column(v, a)).where(index(a, COLUMN) > j, 0).sum([COLUMN]) * per_matrix(taus.at(1, j), v)
        return [(a - per_row(image, a) * per_column(v.conjugate(), a)).where(index(a, COLUMN) > j, a), taus]

    batch, size, _ = a.dims
    a, taus = loop("hessenberg", size - 1, [a, filled(0, (batch, size - 1), a.dtype)], eliminate)
    return a, taus


def tridiagonal(a: Term, lower: bool) -> tuple[Term, Term, Term, Term]:
    """The Hessenberg form of a Hermitian matrix, in its stored triangle; its two real diagonals; and the taus."""
    if not lower:
        a, middle, beside, taus = tridiagonal(a.reverse(ROW, COLUMN), lower=True)
        return a.reverse(ROW, COLUMN), middle.reverse(1), beside.reverse(1), taus.reverse(1)
    size, (reduced, taus) = a.dims[ROW], hessenberg(hermitian(a, lower))
    stored = real(reduced).to(a.dtype).where(on_diagonal(a), reduced.where(index(a, ROW) > index(a, COLUMN), a))
    beside = diagonal(real(reduced).slice(ROW, 1, size).slice(COLUMN, 0, size - 1))
    return stored, diagonal(real(reduced)), beside, taus


def reflected(packed: Term, taus: Term, c: Term, inverse: bool = False) -> Term:
    """`Q c`, or `Q* c`, where Q is the product of the reflectors."""
    rows, count = c.dims[ROW], taus.dims[1]
    vectors = _vectors(resized(packed, rows, count))
    is_small = fits_block(c) and count <= block_size(c.dtype)
    width = 1 if is_small else min(block_size(c.dtype), max(count, 1))
    padded = rounded_up(count, width)

    def reflect(k: Term, c: Term, vectors: Term, taus: Term) -> list[Term]:
        start = k * width if inverse else padded - width - k * width
        if width > 1:
            return [_reflected_at_once(vectors.window(COLUMN, start, width), taus.window(1, start, width), c, inverse)]
        tau = taus.at(1, start)
        return [_reflected_by(vectors.at(COLUMN, start), tau.conjugate() if inverse else tau, c)]

    return loop("reflect", padded // width, [c], reflect, [resized(vectors, rows, padded), resized(taus, padded)])[0]


def orthogonal_factor(packed: Term, taus: Term) -> Term:
    """As many of Q's columns as `packed` has."""
    return reflected(packed, taus, identity(packed.dims, packed.dtype))


def _eliminate(j: Term, head: Term, a: Term, taus: Term) -> list[Term]:
    """Reflects the rows from `head` on so that column j is zero below it, and stores the reflector there."""
    column = a.at(COLUMN, j)
    place = index(column, ROW)
    x, scale = normalised(column.where(place >= head, 0))
    alpha, tail = x.at(ROW, head), squared_size(x).where(place > head, 0).sum([ROW])
    length = (squared_size(alpha) + tail).apply(Op.SQRT)
    is_negative = (real(alpha) < 0) | (1 / real(alpha) < 0)
    beta = length.where(is_negative, -length)  # Away from alpha, so that nothing cancels.
    is_done = tail.equals(0) & alpha.equals(real(alpha).to(a.dtype))
    tau = partwise(Op.DIVIDE, beta.to(a.dtype) - alpha, beta).where(~is_done, 0)
    stored = per_matrix((beta * scale).to(a.dtype), x).where(
        place.equals(head), x / per_matrix(alpha - beta.to(a.dtype), x)
    )
    stored = column.where((place < head) | per_matrix(is_done, x), stored)

    rest = _reflected_by(_vector(stored, head), tau.conjugate(), a)
    is_changed = (index(a, COLUMN) > j) & (index(a, ROW) >= head) & ~per_matrix(is_done, a)
    a = per_row(stored, a).where(index(a, COLUMN).equals(j), rest.where(is_changed, a))
    return [a, per_matrix(tau, taus).where(index(taus, 1).equals(j), taus)]


def _vector(stored: Term, head: Term) -> Term:
    place = index(stored, ROW)
    return stored.where(place > head, place.equals(head).to(stored.dtype))


def _vectors(packed: Term) -> Term:
    return packed.where(index(packed, ROW) > index(packed, COLUMN), identity(packed.dims, packed.dtype))


def _reflected_by(v: Term, tau: Term, c: Term) -> Term:
    overlap = (per_row(v.conjugate(), c) * c).sum([ROW])
    return c - per_row(v, c) * per_column(overlap * per_matrix(tau, overlap), c)


def _reflected_at_once(vectors: Term, taus: Term, c: Term, inverse: bool) -> Term:
    """The product of the reflectors is `I - V T V*`, where `(I + diag(taus) U) T = diag(taus)` and U is the part of
    `V* V` above the diagonal."""
    overlaps = product(adjoint(vectors), vectors)
    scales = per_row(taus, overlaps)
    t = solve(scales * overlaps, scales.where(on_diagonal(scales), 0), _UNIT_UPPER)
    return c - product(vectors, product(adjoint(t) if inverse else t, product(adjoint(vectors), c)))
