"""Ways to go on from a value. Each takes a scope and an array, and gives a new instruction or raises `Unfit`.

Reducers are associative and commutative and start from their identity, since HLO promises nothing otherwise.
"""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from hlocc.ir import attrs, build
from hlocc.ir.attrs import PadDim, WindowDim
from hlocc.ir.dtypes import DType, integer_type
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.reference.values import other_dims
from hlocc.reference.windows import window_counts
from tests.fuzz.bounds import MATH
from tests.fuzz.scope import ALL_TYPES, COMMON, FLOATS, INTEGERS, require, types

ARITHMETIC = (Op.ADD, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.MULTIPLY, Op.NEGATE)
ORDERED = (*ARITHMETIC, Op.MAXIMUM, Op.MINIMUM, Op.ABS, Op.CLAMP, Op.DIVIDE, Op.SIGN, Op.REMAINDER)
LOGIC = (Op.AND, Op.OR, Op.XOR, Op.NOT)
BITS = (Op.SHIFT_LEFT, Op.SHIFT_RIGHT_LOGICAL, Op.SHIFT_RIGHT_ARITHMETIC, Op.POPCNT, Op.CLZ, Op.POWER)
ROUNDING = (Op.FLOOR, Op.CEIL, Op.ROUND_NEAREST_AFZ, Op.ROUND_NEAREST_EVEN, Op.SQRT, Op.FMA, Op.IS_FINITE)


def common(s, x, choices=COMMON):
    return x if x.shape.dtype in choices else build.convert(x, s.pick(*choices))


def axis_of(s, x):
    require(x.shape.rank)
    return s.between(0, x.shape.rank - 1)


def with_size(dims, axis, size):
    return (*dims[:axis], size, *dims[axis + 1 :])


# Elementwise operations.


def arithmetic(s, x):
    dtype = x.shape.dtype
    if dtype is DType.PRED:
        op = s.pick(*LOGIC)
    elif dtype.is_complex:
        op = s.pick(*ARITHMETIC, Op.REAL, Op.IMAG)
    else:
        op = s.pick(*ORDERED, *ORDERED, *(LOGIC + BITS if dtype.is_integer else ROUNDING * (dtype in FLOATS)))
    return applied(s, op, x)


def applied(s, op, x):
    others = [s.like(x.shape.dtype, x.shape.dims) for _ in range(op.value.arity - 1)]
    return build.elementwise(op, *s.shuffled([x, *others]))


def math_function(s, x):
    return applied(s, s.pick(*sorted(MATH, key=str)), common(s, x, FLOATS))


def conversion(s, x):
    dtype, style = x.shape.dtype, s.random.random()
    if style < 0.15 and dtype.bits >= 8 and not dtype.is_complex:
        return build.bitcast_convert(x, s.pick(*(t for t in ALL_TYPES if t.bits == dtype.bits and not t.is_complex)))
    if style < 0.2 and dtype.is_integer and dtype.bits >= 16:
        return build.bitcast_convert(x, integer_type(dtype.bits // 2, signed=False))
    if style < 0.25 and dtype in FLOATS:
        return build.elementwise(Op.REDUCE_PRECISION, x, attrs=attrs.ReducePrecision(s.between(3, 9), s.between(1, 12)))
    if style < 0.3 and dtype in (DType.F32, DType.F64):
        return applied(s, Op.COMPLEX, x)
    return build.convert(x, s.dtype())


def selection(s, x):
    dtype, dims = x.shape.dtype, x.shape.dims
    if x.shape.rank and s.chance(0.3):  # A mask by position.
        a, b = (build.iota(Shape(DType.S32, dims), axis_of(s, x)) for _ in "ab")
    else:
        a, b = x, s.like(dtype, dims)
    direction = s.pick("EQ", "NE") if a.shape.dtype.is_complex else s.pick("EQ", "NE", "LT", "LE", "GT", "GE")
    flag = build.compare(direction, a, b, total_order=a.shape.dtype in FLOATS and s.chance(0.1))
    return flag if s.chance(0.2) else build.select(flag, *s.shuffled([x, s.like(dtype, dims)]))


# Movement.


def transpose(s, x):
    return build.transpose(x, s.shuffled(range(x.shape.rank)))


def factored(s, size, rank):
    dims = []
    for _ in range(rank - 1):
        dims.append(s.pick(*(d for d in range(1, min(size, 512) + 1) if size % d == 0), 1))
        size //= dims[-1]
    return s.shuffled([*dims, size])


def reshape(s, x):
    """Refactors a run of dimensions."""
    dims, start = x.shape.dims, s.between(0, x.shape.rank)
    stop = s.between(start, len(dims))
    dims = (*dims[:start], *factored(s, math.prod(dims[start:stop]), s.between(1, 3)), *dims[stop:])
    require(len(dims) <= 6)
    return build.reshape(x, dims)


def bitcast(s, x):
    require(x.shape.dtype.bits >= 8)
    stored = build.make(Op.COPY, [x]).replace(shape=s.laid_out(x.shape))
    shape = s.laid_out(x.shape.with_dims(factored(s, x.shape.size, s.between(1, 3))))
    return build.make(Op.BITCAST, [stored], like=shape).replace(shape=shape)


def broadcast(s, x):
    require(x.shape.rank < 5)
    axis, dims = s.between(0, x.shape.rank), x.shape.dims
    dims = (*dims[:axis], s.size(s.limit // max(x.shape.size, 1)), *dims[axis:])
    return build.broadcast(x, dims, other_dims(len(dims), axis))


def slice_(s, x):
    def part(size):
        start = s.pick(0, size // 2, s.between(0, size // 2))
        stop = start if s.chance(0.02) else s.pick(size, s.between(min(start + 1, size), size))
        return range(start, stop, s.pick(1, 1, 1, 2, 3))

    return build.slice(x, (part(size) if s.chance(0.6) else range(size) for size in x.shape.dims))


def reverse(s, x):
    return build.reverse(x, s.subset(range(x.shape.rank)))


def pad(s, x):
    def edges(size):
        low, high = (s.between(-min(size // 2, 3), 8) * s.chance(0.7) for _ in "lh")
        return PadDim(low, high, s.pick(0, 0, 0, 1, 2))

    return build.pad(x, s.like(x.shape.dtype, ()), (edges(n) if s.chance(0.6) else PadDim() for n in x.shape.dims))


def concatenate(s, x):
    axis, dims = axis_of(s, x), x.shape.dims
    sizes = [s.pick(dims[axis], s.size(dims[axis] + 8)) for _ in range(s.between(1, 3))]
    return build.concatenate(s.shuffled([x, *(s.like(x.shape.dtype, with_size(dims, axis, n)) for n in sizes)]), axis)


def window_of(s, x):
    require(x.shape.rank and x.shape.size)
    return [s.pick(size, 1, s.size(size)) for size in x.shape.dims]


def starts_in(s, dims):
    """Some lie outside, and so are clamped. In a loop, the counter may be one of them."""
    counters = [x for x in s.pool if x.shape.is_scalar(DType.S32)]
    choices = (lambda n: build.constant(n, DType.S32), lambda n: s.given(n, DType.S32))
    starts = [s.pick(*choices)(s.pick(0, s.between(-1, size))) for size in dims]
    return [s.pick(*counters) if counters and s.chance(0.5) else start for start in starts]


def dynamic_slice(s, x):
    sizes = window_of(s, x)
    return build.dynamic_slice(x, starts_in(s, x.shape.dims), sizes)


def dynamic_update_slice(s, x):
    sizes = window_of(s, x)
    if s.chance(0.4):  # An update that is made from the array that it overwrites.
        update = arithmetic(s, build.dynamic_slice(x, starts_in(s, x.shape.dims), sizes))
    else:
        update = s.like(x.shape.dtype, sizes)
    return build.dynamic_update_slice(x, build.convert(update, x.shape.dtype), starts_in(s, x.shape.dims))


def indexing(s, x):
    """Indices into `x`, the dimensions of the windows that they select, and a gather's attributes for that."""
    sizes, dims = window_of(s, x), x.shape.dims
    indexed = s.shuffled(range(len(dims)))[: s.between(1, 2)]
    batching = [d for d in other_dims(len(dims), *indexed) if s.chance(0.2)][:1]
    sizes = [1 if d in batching or (d in indexed and s.chance(0.7)) else size for d, size in enumerate(sizes)]
    collapsed = [d for d in other_dims(len(dims), *batching) if sizes[d] == 1 and s.chance(0.8)]
    batch = [dims[d] for d in batching]
    batch += s.dims(s.between(0, 2), max(s.limit // math.prod(sizes + batch), 1))
    vector_dim = s.between(len(batching), len(batch))
    generator = np.random.default_rng(s.random.getrandbits(32))
    indices = np.stack([generator.integers(-1, dims[d] - sizes[d] + 2, batch) for d in indexed], vector_dim)
    window = [sizes[d] for d in other_dims(len(dims), *collapsed, *batching)]
    offsets = sorted(s.shuffled(range(len(batch + window)))[: len(window)])
    fields = map(tuple, (offsets, collapsed, indexed))
    numbers = attrs.Gather(*fields, vector_dim, tuple(sizes), tuple(batching), tuple(range(len(batching))))
    return s.given(indices, s.pick(*types("s32 s32 s32 s64 u32 s16"))), numbers


def gather(s, x):
    return build.gather(x, *indexing(s, x))


# Operations that combine elements.


def combiner(s, dtype):
    """A reducer and its identity."""
    if dtype is DType.PRED:
        return s.pick((Op.AND, True), (Op.OR, False))
    if dtype.is_float:
        return s.pick((Op.ADD, 0), (Op.ADD, 0), (Op.MAXIMUM, -math.inf), (Op.MINIMUM, math.inf))
    limits = ml_dtypes.iinfo(dtype.numpy)
    return s.pick((Op.ADD, 0), (Op.MULTIPLY, 1), (Op.XOR, 0), (Op.MAXIMUM, limits.min), (Op.MINIMUM, limits.max))


def reduced(x, dims, op, identity):
    return build.reduce(x, build.constant(identity, x.shape.dtype), dims, build.reducer(op, x.shape.dtype))


def reduce(s, x):
    x = common(s, x)
    return reduced(x, sorted({axis_of(s, x), *s.subset(range(x.shape.rank))}), *combiner(s, x.shape.dtype))


def spread(x, axis, op, identity):
    return build.broadcast(reduced(x, [axis], op, identity), x.shape.dims, other_dims(x.shape.rank, axis))


def normalise(s, x):
    """A reduction that is broadcast back over its own operand, as in a softmax or a layer norm."""
    x, axis = common(s, x, FLOATS), s.pick(axis_of(s, x), x.shape.rank - 1)
    if s.chance(0.4):
        powers = build.elementwise(Op.EXP, build.elementwise(Op.SUBTRACT, x, spread(x, axis, Op.MAXIMUM, -math.inf)))
        return build.elementwise(Op.DIVIDE, powers, spread(powers, axis, Op.ADD, 0))
    for _ in range(s.between(1, 2)):
        inner = build.elementwise(Op.MULTIPLY, x, x) if s.chance(0.3) else x
        op = s.pick(Op.SUBTRACT, Op.MULTIPLY, Op.ADD)
        x = build.elementwise(op, x, spread(inner, axis, *combiner(s, x.shape.dtype)))
    return x


def argmax(s, x):
    x, axis = common(s, x, FLOATS), axis_of(s, x)

    def better(a, i, b, j):
        earlier = build.elementwise(Op.AND, build.compare("EQ", a, b), build.compare("LT", i, j))
        wins = build.elementwise(Op.OR, build.compare("GT", a, b), earlier)
        return build.tuple_([build.select(wins, a, b), build.select(wins, i, j)])

    reducer = build.computation("argmax", [Shape(x.shape.dtype), Shape(DType.S32)] * 2, better)
    initial = [build.constant(-math.inf, x.shape.dtype), build.constant(0, DType.S32)]
    return build.reduce([x, build.iota(Shape(DType.S32, x.shape.dims), axis)], initial, [axis], reducer)


def sliding(s, size, most=4):
    dilations = (s.pick(1, 1, 1, 1, 2) for _ in "bw")
    return WindowDim(
        s.between(1, min(max(size, 1), most)), s.pick(1, 1, 2, 3), s.between(0, 2), s.between(0, 2), *dilations
    )


def reduce_window(s, x):
    x, axes = common(s, x), (axis_of(s, x), axis_of(s, x))
    window = [sliding(s, size) if d in axes else WindowDim() for d, size in enumerate(x.shape.dims)]
    if s.chance(0.3) and 0 < (size := x.shape.dims[axes[0]]) <= 300:  # How JAX writes a running total.
        window = with_size([WindowDim()] * x.shape.rank, axes[0], WindowDim(size, pad_low=size - 1))
    op, identity = combiner(s, x.shape.dtype)
    return build.reduce_window(x, build.constant(identity, x.shape.dtype), window, build.reducer(op, x.shape.dtype))


def select_and_scatter(s, x):
    x, axes = common(s, x, FLOATS), (axis_of(s, x), axis_of(s, x))
    require(x.shape.size)
    dtype, dims = x.shape.dtype, x.shape.dims
    window = [
        WindowDim(s.between(1, min(n, 3)), s.between(1, 3)) if d in axes else WindowDim() for d, n in enumerate(dims)
    ]
    counts = window_counts(window, dims)
    source = s.given(np.arange(math.prod(counts)).reshape(counts) % 7 + 1, dtype)  # Its sums are exact.
    calls = [build.computation("keeps", [Shape(dtype)] * 2, lambda a, b: build.compare("GE", a, b))]
    calls.append(build.reducer(Op.ADD, dtype))
    return build.make(
        Op.SELECT_AND_SCATTER, [x, source, build.constant(0, dtype)], attrs.Windowed(tuple(window)), calls=calls
    )


def scan(s, x):
    x, axis = common(s, x), axis_of(s, x)
    (op, identity), dims = combiner(s, x.shape.dtype), x.shape.dims
    require(x.shape.size and dims[axis] <= 2048)
    row = x.shape.with_dims(dims[:axis] + dims[axis + 1 :])
    body = build.computation("step", [row] * 2, lambda a, b: build.tuple_([build.elementwise(op, a, b)] * 2))
    how = attrs.Scan((axis,), 1, s.chance(0.3), is_associative=True)
    return build.make(Op.SCAN, [x, build.full(identity, row)], how, calls=[body])


def scatter(s, x):
    x = common(s, x)
    dtype, rank = x.shape.dtype, x.shape.rank
    if s.chance(0.3):  # Which of two writes to one place wins is open, so these places are distinct.
        axis = axis_of(s, x)
        places = s.shuffled(range(-1, x.shape.dims[axis] + 1))[: s.size(x.shape.dims[axis])]
        how = attrs.Scatter(tuple(other_dims(rank, axis)), (axis,), (axis,), 1, unique_indices=s.chance(0.5))
        updates = s.like(dtype, with_size(x.shape.dims, axis, len(places)))
        overwrite = build.computation("overwrite", [Shape(dtype)] * 2, lambda _, new: new)
        return build.scatter([x], s.given(places, DType.S32), [updates], how, overwrite)
    indices, g = indexing(s, x)
    updates = s.like(dtype, build.gather(x, indices, g).shape.dims)
    require(updates.shape.size <= 500 * x.shape.size)
    batching = g.operand_batching_dims, g.start_indices_batching_dims
    how = attrs.Scatter(g.offset_dims, g.collapsed_slice_dims, g.start_index_map, g.index_vector_dim, *batching)
    return build.scatter([x], indices, [updates], how, build.reducer(combiner(s, dtype)[0], dtype))


def segments(s, x):
    """Many rows into few, as `segment_sum` has them: perhaps gathered, under `vmap`, or with sorted ids."""
    dtype, batch = common(s, x).shape.dtype, s.pick((), (), (), (2,), (3,))
    width = s.pick((), (), (1,), (3,), (8,), (2, 4), (40,))
    bins, first = s.pick(1, 2, 5, 33, 300), len(batch)
    count = s.between(2, max(s.limit // math.prod(batch + width), 2))
    generator = np.random.default_rng(s.random.getrandbits(32))
    ids, is_sorted = generator.integers(-1, bins + 1, (*batch, count, 1)), s.chance(0.5)
    target = s.like(dtype, (*batch, bins, *width))
    if s.chance(0.3):
        updates = build.take(target, s.given(generator.integers(0, bins, count), DType.S32), first)
    else:
        updates = s.like(dtype, (*batch, count, *width))
    window, batching = tuple(range(first + 1, updates.shape.rank)), tuple(range(first))
    how = attrs.Scatter(window, (first,), (first,), first + 1, batching, batching, is_sorted and s.chance(0.7))
    indices = s.given(np.sort(ids, first) if is_sorted else ids, DType.S32)
    return build.scatter([target], indices, [updates], how, build.reducer(combiner(s, dtype)[0], dtype))


def sort(s, x):
    x, axis, direction = common(s, x), axis_of(s, x), s.pick("LT", "GT")
    operands = [x, *(s.like(s.dtype(), x.shape.dims) for _ in range(s.between(0, 2)))]

    def precedes(a, b, *_):
        return build.compare(direction, a, b, total_order=a.shape.dtype.is_float and s.chance(0.5))

    scalars = [Shape(operand.shape.dtype) for operand in operands for _ in "ab"]
    return build.sort(operands, axis, build.computation("precedes", scalars, precedes))


def top_k(s, x):
    require(x.shape.rank and x.shape.size)
    return build.make(Op.TOPK, [common(s, x)], attrs.TopK(s.size(x.shape.dims[-1]), s.chance(0.8)))


# Contractions.


def factor(s, x):
    """The operand in a type to multiply in, the result's type, and a precision."""
    x = (
        build.convert(x, s.pick(*types("f8e4m3fn s8 s32 bf16 f16")))
        if s.chance(0.2)
        else common(s, x, FLOATS + INTEGERS[:1])
    )
    wide = DType.S32 if x.shape.dtype.is_integer else DType.F32
    dtype = wide if x.shape.dtype.bits < 16 or (x.shape.dtype.bits == 16 and s.chance(0.5)) else x.shape.dtype
    return x, dtype, ("highest", "highest") if s.chance(0.25) else ()


def dot(s, x):
    require(x.shape.rank)
    (x, dtype, precision), order = factor(s, x), s.shuffled(range(x.shape.rank))
    count = min(s.pick(1, 1, 1, 1, 1, 2, 0), len(order))
    contracting = order[:count]
    batch = order[count:][: s.pick(0, 1, max(len(order) - count - 1, 0))]
    shared = [x.shape.dims[d] for d in batch + contracting]
    depth = math.prod(shared[len(batch) :])
    room = min(s.limit // max(math.prod(shared), 1), s.limit * depth // max(x.shape.size, 1))
    sizes = shared + list(s.dims(s.pick(1, 1, 1, 1, 2, 0), max(room, 1)))
    places = s.shuffled(range(len(sizes)))
    other = s.like(x.shape.dtype, [size for _, size in sorted(zip(places, sizes))])
    sides = [(x, batch, contracting), (other, places[: len(batch)], places[len(batch) : len(shared)])]
    (lhs, *left), (rhs, *right) = s.shuffled(sides)
    return build.dot(lhs, rhs, attrs.Dot(*map(tuple, left + right), precision), dtype)


def matmul(s, x):
    """A product with room for whole tiles, which an arbitrary operand seldom has."""
    m, k = (s.pick(16, 32, 64, 64, 72, 128, 128, 136, 200, 256) for _ in "mk")
    lhs = s.like(s.pick(*FLOATS[3:7]), (m, k))
    return dot(s, arithmetic(s, lhs) if s.chance(0.3) else lhs)


def convolution(s, x):
    if not 3 <= x.shape.rank <= 4 or s.chance(0.3):
        x = s.like(x.shape.dtype, (s.size(4), s.size(16), s.size(17), s.size(64)))
    x, dtype, precision = factor(s, x)
    require(x.shape.size)
    roles = [
        (0, x.shape.rank - 1, *range(1, x.shape.rank - 1)) if s.chance(0.5) else s.shuffled(range(x.shape.rank))
        for _ in "lrr"
    ]
    labels = attrs.DimLabels(*map(tuple, roles))
    batch, features, *spatial = (x.shape.dims[d] for d in labels.lhs)
    feature_groups = s.pick(1, 1, 1, features, math.gcd(features, 2))
    batch_groups = s.pick(1, 1, 1, 1, batch) if feature_groups == 1 else 1
    window = tuple(replace(sliding(s, size, 3), reversed=s.chance(0.1)) for size in spatial)
    groups = feature_groups * batch_groups
    sizes = (groups * s.size(64 // groups), features // feature_groups, *(w.size for w in window))
    weights = s.like(x.shape.dtype, [size for _, size in sorted(zip(labels.rhs, sizes))])
    return build.convolution(
        x, weights, attrs.Convolution(labels, window, feature_groups, batch_groups, precision), dtype
    )


ELEMENTWISE = {arithmetic: 12, math_function: 3, conversion: 4, selection: 3}
MOVEMENT = {transpose: 4, reshape: 4, broadcast: 3, slice_: 3, reverse: 1, pad: 2, concatenate: 2, bitcast: 1}
INDEXING = {dynamic_slice: 2, dynamic_update_slice: 3, gather: 2, scatter: 2, segments: 1}
REDUCING = {reduce: 6, normalise: 3, argmax: 1, reduce_window: 2}
ALGORITHMS = {scan: 2, sort: 2, top_k: 1, select_and_scatter: 1}
CONTRACTING = {dot: 4, matmul: 3, convolution: 3}
