"""What each operation does with dynamic sizes.

A rule gets the instruction at its bounds, its operands, and the shape that the text declared.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import add, mul

from hlocc.index.folds import identity
from hlocc.index.scatters import window_dims, window_sizes
from hlocc.ir import attrs, build
from hlocc.ir.attrs import Ints, WindowDim
from hlocc.ir.dimensions import others
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.inference.checks import need
from hlocc.ir.ops import Kind, Op, OpTable, ops_of
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term, stack
from hlocc.passes.legalise.driver import packed_like
from hlocc.passes.legalise.mapping import call
from hlocc.passes.legalise.padded import Padded

Sizes = dict[int, Term]
rules = OpTable[Callable[[Instruction, list[Padded], Shape], Padded]]()

OUT_OF_BOUNDS = -(2**62)


def _shared(operands: Iterable[Padded]) -> Sizes:
    """The sizes of operands that have equal dimensions."""
    return {d: size for x in operands for d, size in x.dynamic.items()}


def _moved(sizes: Mapping[int, Term], sources: Iterable[int], targets: Iterable[int] | None = None) -> Sizes:
    """The sizes of the dimensions `sources`, as those of `targets`, or else counting from 0."""
    sources = list(sources)
    targets = range(len(sources)) if targets is None else targets
    return {target: sizes[source] for source, target in zip(sources, targets) if source in sizes}


def _on(node: Instruction, operands: Iterable[Instruction]) -> Instruction:
    return node.replace(operands=tuple(operands))


@rules.of(Op.SET_DIMENSION_SIZE)
def set_size(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    (x, size), (d,) = operands, node.attrs_as(attrs.Dims).dimensions
    return Padded.of(x.node, x.dynamic | {d: Term(size.node)})


@rules.of(Op.GET_DIMENSION_SIZE)
def get_size(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    return Padded(operands[0].size(*node.attrs_as(attrs.Dims).dimensions).node)


@rules.of(Op.TUPLE)
def tuple_(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    return Padded(node, {(i, *place): size for i, x in enumerate(operands) for place, size in x.sizes.items()})


@rules.of(Op.GET_TUPLE_ELEMENT)
def element(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    return operands[0].element(node.attrs_as(attrs.TupleIndex).index)


@rules.of(Op.ADD_DEPENDENCY, Op.OPT_BARRIER)
def unchanged(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    return Padded(node, operands[0].sizes)


@rules.of(Op.MAP, *ops_of(Kind.ELEMENTWISE))
def elementwise(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    return Padded.of(node, _shared(operands))


@rules.of(Op.BROADCAST, Op.TRANSPOSE)
def rearranged(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    listed, sizes = node.attrs_as(attrs.Dims).dimensions, operands[0].dynamic
    return Padded.of(
        node, _moved(sizes, listed) if node.op is Op.TRANSPOSE else _moved(sizes, range(len(listed)), listed)
    )


@rules.of(Op.REVERSE)
def reverse(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    result, sizes = node, operands[0].dynamic
    for d in node.attrs_as(attrs.Dims).dimensions:
        if d in sizes:
            result = _shifted(result, d, sizes[d] - node.shape.dims[d])
    return Padded.of(result, sizes)


def _shifted(x: Instruction, axis: int, distance: Term, length: int | None = None) -> Instruction:
    """Moved towards higher indices along an axis, whose length may change."""
    return build.take(x, (Term.iota([length or x.shape.dims[axis]], 0) - distance).node, axis) if x.shape.size else x


@rules.of(Op.SLICE)
def slice_(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    """A part of a dynamic dimension is static, unless it is declared otherwise."""
    (x,), ranges = operands, node.attrs_as(attrs.Slice).slice
    sizes = {
        d: (size.apply(Op.MINIMUM, part.stop) - part.start + (part.step - 1)).apply(Op.MAXIMUM, 0) / part.step
        for d, size in x.dynamic.items()
        for part in [ranges[d]]
        if d in declared.dynamic or len(part) == x.node.shape.dims[d]
    }
    return Padded.of(_on(node, [_zero_past_sizes(x, sizes)]), sizes)


def _zero_past_sizes(x: Padded, kept: Sizes) -> Instruction:
    """For windows of static length, which may be longer than the size. Dimensions that stay dynamic need no mask."""
    return x.masked([d for d in x.dynamic if d not in kept], 0)


def _whole(x: Padded, taken: Ints) -> Sizes:
    """The sizes of those dimensions that a slice takes whole."""
    return {d: size for d, size in x.dynamic.items() if taken[d] == x.node.shape.dims[d]}


def _last_start(x: Padded, d: int, length: int) -> Term:
    """Where the last window of that length begins that lies inside the size."""
    return (x.size(d) - length).apply(Op.MAXIMUM, 0)


def _widened(indices: Instruction) -> Term:
    return Term(indices).to(DType.S64 if indices.shape.dtype.is_signed else DType.U64)


def _clamped(starts: Sequence[Instruction], x: Padded, window: Ints) -> list[Instruction]:
    """The operation itself would clamp them only by the bounds."""
    return [
        start.apply(Op.MINIMUM, _last_start(x, d, window[d]).to(start.dtype)).node
        for d, start in enumerate(map(_widened, starts))
    ]


def _last_starts(x: Padded, indexed: Ints, window: Sequence[int], indices: Term, vector_dim: int) -> Term:
    """`_last_start` for each entry of the index vectors of a gather or a scatter."""
    limits = [_last_start(x, d, window[d]).to(indices.dtype) for d in indexed]
    return limits[0] if len(limits) == 1 else stack(limits, 0).broadcast(indices.dims, [vector_dim])


@rules.of(Op.DYNAMIC_SLICE)
def dynamic_slice(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    x, dims = operands[0], node.shape.dims
    sizes = _whole(x, dims)
    return Padded.of(_on(node, [_zero_past_sizes(x, sizes), *_clamped(node.operands[1:], x, dims)]), sizes)


@rules.of(Op.DYNAMIC_UPDATE_SLICE)
def dynamic_update_slice(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    """The update's padding overwrites nothing. Starts are clamped by its size, not by its bound."""
    x, update, *starts = operands
    if not update.sizes:
        clamped = _clamped(node.operands[2:], x, update.node.shape.dims)
        return Padded.of(_on(node, [x.node, update.node, *clamped]), x.dynamic)
    placed, inside = update.node, Term.constant(True, DType.PRED)
    for d, (start, length) in enumerate(zip(starts, node.shape.dims)):
        last = (x.size(d) - update.size(d)).to(DType.S64)
        first = Term(start.node).to(DType.S64).apply(Op.MINIMUM, last).apply(Op.MAXIMUM, 0).to(DType.S32)
        position = Term.iota(node.shape.dims, d) - first
        placed, inside = _shifted(placed, d, first, length), inside & (position >= 0) & (position < update.size(d))
    return Padded.of(Term(placed).where(inside, Term(x.node)).node if update.node.shape.size else x.node, x.dynamic)


@rules.of(Op.CONCATENATE)
def concatenate(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    """Each part overwrites the padding of the one before."""
    (axis,), sizes = node.attrs_as(attrs.Dims).dimensions, _shared(operands)
    if axis not in sizes:
        return Padded.of(node, sizes)
    result, zero = node, build.constant(0, DType.S32)
    ends = list(accumulate((x.size(axis) for x in operands), add))
    for x, start in zip(operands[1:], ends):
        result = build.dynamic_update_slice(
            result, x.node, [start.node if d == axis else zero for d in range(declared.rank)]
        )
    return Padded.of(result, sizes | {axis: ends[-1]})


def _dilated(size: Term, dilation: int) -> Term:
    return size if dilation == 1 else size + (size - 1).apply(Op.MAXIMUM, 0) * (dilation - 1)


@rules.of(Op.PAD)
def pad(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    (x, fill), padding = operands, node.attrs_as(attrs.Padding).padding
    sizes = {
        d: _dilated(size, padding[d].interior + 1) + (padding[d].low + padding[d].high) for d, size in x.dynamic.items()
    }
    return Padded.of(_on(node, [x.masked(sizes, Term(fill.node)), fill.node]), sizes)


def _reshape_groups(old: Ints, new: Ints) -> list[tuple[range, range]]:
    """The shortest runs of old and new dimensions that hold the same elements."""
    before_old, before_new = ({size: d for d, size in enumerate(accumulate(dims, mul), 1)} for dims in (old, new))
    cuts = [(0, 0), *((d, before_new[size]) for size, d in before_old.items() if size in before_new)]
    cuts[max(1, len(cuts) - 1) :] = [(len(old), len(new))]
    return [(range(i, k), range(j, m)) for (i, j), (k, m) in pairwise(cuts)]


def _elements(x: Padded, dimensions: Iterable[int]) -> Term:
    return reduce(mul, (x.size(d) for d in dimensions), Term.constant(1, DType.S32))


@rules.of(Op.RESHAPE)
def reshape(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    """In each group of dimensions, the one declared dynamic, or else the first, takes up the operand's size."""
    (x,), dims, sizes = operands, node.shape.dims, {}
    for old, new in _reshape_groups(x.node.shape.dims, dims):
        if new and any(d in x.dynamic for d in old):
            marked = [d for d in new if d in declared.dynamic]
            need(len(marked) <= 1, node, "to be a dynamic-reshape, to split a size among several dynamic dimensions")
            axis = marked[0] if marked else next((d for d in new if dims[d] > 1), new[0])
            sizes[axis] = _elements(x, old) / max(1, math.prod(dims[d] for d in new if d != axis))
    return _repacked(x, Padded.of(node, sizes))


@rules.of(Op.DYNAMIC_RESHAPE)
def dynamic_reshape(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    x, *sizes = operands
    result = build.reshape(x.node, node.shape.dims)
    return _repacked(x, Padded.of(result, {d: Term(sizes[d].node) for d in declared.dynamic}))


def _repacked(x: Padded, reshaped: Padded) -> Padded:
    """The static reshape, if padding comes last on both sides; else a gather of the elements that count."""
    old, new = x.node.shape.dims, reshaped.node.shape.dims
    if not x.node.shape.size or all(d == 0 for d in (*x.dynamic, *reshaped.dynamic)):
        return reshaped
    zero = Term.constant(0, DType.S32).broadcast(new)
    number, position = reduce(lambda high, d: high * reshaped.size(d) + Term.iota(new, d), range(len(new)), zero), zero
    for d in reversed(range(len(old))):
        number, position = number / x.size(d), position + number % x.size(d) * math.prod(old[d + 1 :])
    return Padded(build.take(build.reshape(x.node, [math.prod(old)]), position.node, 0), reshaped.sizes)


def _with_neutral_padding(node: Instruction, operands: list[Padded], dimensions: Iterable[int]) -> Instruction:
    """Where the reducer's identity is not known, the initial values are taken for it."""
    count, dimensions = len(operands) // 2, list(dimensions)
    sizes, initial, dtype = _shared(operands), node.operands[count:], node.operands[0].shape.dtype
    neutral = identity(node) if dtype is node.shape.dtype is node.calls[0].root.shape.dtype else None
    fills = map(Term, initial) if neutral is None else [Term.constant(neutral, dtype)]
    inputs = (Padded.of(x.node, sizes).masked(dimensions, fill) for x, fill in zip(operands, fills))
    return _on(node, [*inputs, *initial])


@rules.of(Op.REDUCE)
def reduce_(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    reduced = node.attrs_as(attrs.Dims).dimensions
    sizes = _moved(_shared(operands), others(node.operands[0].shape.rank, reduced))
    return Padded.of(_with_neutral_padding(node, operands, reduced), sizes)


def _places(sizes: Sizes, window: Sequence[WindowDim]) -> Sizes:
    def places(size: Term, w: WindowDim) -> Term:
        slack = w.pad_low + w.pad_high - (w.size - 1) * w.window_dilation - 1
        return (_dilated(size, w.base_dilation) + (slack + w.stride)).apply(Op.MAXIMUM, 0) / w.stride

    return {d: places(size, window[d]) for d, size in sizes.items()}


@rules.of(Op.REDUCE_WINDOW)
def reduce_window(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    sizes = _places(_shared(operands), node.attrs_as(attrs.Windowed).window)
    return Padded.of(_with_neutral_padding(node, operands, sizes), sizes)


@rules.of(Op.SELECT_AND_SCATTER)
def select_and_scatter(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    window, sizes = node.attrs_as(attrs.Windowed).window, _shared(operands[:2])
    need(all(window[d] == WindowDim() for d in sizes), node, "static sizes along its windows")
    return Padded.of(node, sizes)


@rules.of(Op.DOT)
def dot(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    (lhs, rhs), a = operands, node.attrs_as(attrs.Dot)
    summed = _moved(lhs.dynamic, a.lhs_contracting_dims) | _moved(rhs.dynamic, a.rhs_contracting_dims)
    masked = (
        Padded.of(x.node, _moved(summed, range(len(dimensions)), dimensions)).masked(dimensions, 0)
        for x, dimensions in ((lhs, a.lhs_contracting_dims), (rhs, a.rhs_contracting_dims))
    )
    left = [*a.lhs_batch_dims, *others(lhs.node.shape.rank, a.lhs_batch_dims + a.lhs_contracting_dims)]
    right = others(rhs.node.shape.rank, a.rhs_batch_dims + a.rhs_contracting_dims)
    sizes = _moved(rhs.dynamic, a.rhs_batch_dims) | _moved(rhs.dynamic, right, range(len(left), declared.rank))
    return Padded.of(_on(node, masked), sizes | _moved(lhs.dynamic, left))


@rules.of(Op.CONVOLUTION)
def convolution(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    (lhs, rhs), a = operands, node.attrs_as(attrs.Convolution)
    labels = a.dim_labels
    need(not _moved(rhs.dynamic, labels.rhs[2:]), node, "a kernel of static size")
    grouped = [*labels.lhs[:1] * (a.batch_group_count > 1), *labels.lhs[1:2] * (a.feature_group_count > 1)]
    need(not _moved(lhs.dynamic, grouped), node, "a static size for the dimension that is split into groups")
    space = _places(_moved(lhs.dynamic, labels.lhs[2:]), a.window)
    sizes = _moved(lhs.dynamic, labels.lhs[:1], labels.result) | _moved(rhs.dynamic, labels.rhs[:1], labels.result[1:])
    sizes |= _moved(space, range(len(a.window)), labels.result[2:])
    return Padded.of(_on(node, [lhs.masked(labels.lhs[1:], 0), rhs.masked(labels.rhs[1:], 0)]), sizes)


@rules.of(Op.GATHER)
def gather(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    (x, indices), a = operands, node.attrs_as(attrs.Gather)
    window = others(x.node.shape.rank, a.collapsed_slice_dims + a.operand_batching_dims)
    batch = others(indices.node.shape.rank, [a.index_vector_dim])
    whole = {d: size for d, size in _whole(x, a.slice_sizes).items() if d in window}
    sizes, starts = _moved(whole, window, a.offset_dims), Term(indices.node)
    if _moved(x.dynamic, a.start_index_map):
        starts = _widened(indices.node)
        last = _last_starts(x, a.start_index_map, a.slice_sizes, starts, a.index_vector_dim)
        starts = starts.apply(Op.MINIMUM, last)
    node = _on(node, [_zero_past_sizes(x, whole), starts.node])
    return Padded.of(node, sizes | _moved(indices.dynamic, batch, others(declared.rank, a.offset_dims)))


@rules.of(Op.SCATTER)
def scatter(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    """Index vectors that are padding, or whose windows reach it, are sent out of bounds, where they are dropped."""
    count, a = len(operands) // 2, node.attrs_as(attrs.Scatter)
    indices, updates = operands[count], _shared(operands[count + 1 :])
    batch = others(indices.node.shape.rank, [a.index_vector_dim])
    sizes = indices.dynamic | _moved(updates, others(node.operands[-1].shape.rank, a.update_window_dims), batch)
    starts = Term(Padded.of(build.convert(indices.node, DType.S64), sizes).masked(batch, OUT_OF_BOUNDS))
    target = Padded.of(node.operands[0], _shared(operands[:count]))
    if _moved(target.dynamic, a.scatter_dims_to_operand_dims):
        last = _last_starts(target, a.scatter_dims_to_operand_dims, window_sizes(node), starts, a.index_vector_dim)
        starts = starts.where(starts <= last, OUT_OF_BOUNDS)
    result = _on(node, [*node.operands[:count], starts.node, *node.operands[count + 1 :]])
    window = {d: updates[along] for d, along in window_dims(node).items() if along in updates}
    need(not _moved(window, a.scatter_dims_to_operand_dims), node, "update windows of static size where it indexes")
    if reached := Padded.of(target.node, window).valid(window):  # The rest was written by the windows' padding.
        pairs = zip(map(Term, build.elements(result)), map(Term, node.operands))
        result = packed_like(node.shape, [new.where(reached, old).node for new, old in pairs])
    return Padded.of(result, target.dynamic)


@rules.of(Op.SORT)
def sort(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    """Padding sorts last."""
    (axis,), sizes = node.attrs_as(attrs.Sort).dimensions, _shared(operands)
    valid = Padded.of(node.operands[0], sizes).valid([axis])
    if valid is None:
        return Padded.of(node, sizes)

    def before(a_valid: Instruction, b_valid: Instruction, *scalars: Instruction) -> Instruction:
        return (Term(a_valid) & (~Term(b_valid) | Term(call(node.calls[0], scalars)))).node

    keys = [valid.node, *node.operands]
    comparator = build.computation(node.calls[0].name, [Shape(x.shape.dtype) for x in keys for _ in range(2)], before)
    return Padded.of(packed_like(node.shape, build.elements(build.sort(keys, axis, comparator))[1:]), sizes)


@rules.of(Op.TOPK, Op.FFT, Op.CHOLESKY, Op.TRIANGULAR_SOLVE)
def batched(node: Instruction, operands: list[Padded], declared: Shape) -> Padded:
    worked_on = len(node.attrs.fft_length) if isinstance(node.attrs, attrs.Fft) else 1 if node.op is Op.TOPK else 2
    sizes, rank = _shared(operands), node.operands[0].shape.rank
    need(max(sizes) < rank - worked_on, node, "static sizes in all but its batch dimensions")
    return Padded.of(node, sizes)
