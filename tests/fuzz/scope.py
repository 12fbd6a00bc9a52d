"""A computation under construction, with the values that it has so far. All its choices come from one seed."""

import math

import ml_dtypes
import numpy as np

from hlocc.ir import build
from hlocc.ir.dtypes import DTYPES, DType
from hlocc.ir.graph import Computation, post_order
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import instantiate
from hlocc.ir.shapes import Layout, Shape
from hlocc.reference.numbers import convert, from_bits
from tests.fuzz.bounds import Bounds, bound, leaves


def types(names):
    return [DTYPES[name] for name in names.split()]


FLOATS = types("f32 f32 f32 f32 bf16 bf16 f16 f64")
INTEGERS = types("s32 s32 s32 u32 s8 u8 s16 u16 s64 u64")
COMMON = [*FLOATS, *FLOATS, *INTEGERS, DType.PRED, DType.PRED]
ALL_TYPES = [dtype for dtype in DType if dtype.numpy_name and dtype not in (DType.S1, DType.U1)]
SIZES = (
    1,
    1,
    2,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    8,
    12,
    15,
    16,
    16,
    17,
    24,
    31,
    32,
    32,
    33,
    48,
    64,
    64,
    65,
    96,
    127,
    128,
    129,
    256,
)
LONG_SIZES = (257, 384, 512, 1000, 1024, 1025, 2048, 4099, 8192, 20000, 65536)


class Unfit(Exception):
    """This operation does not suit these operands; the generator tries another."""


def require(condition):
    if not condition:
        raise Unfit


class Scope:
    def __init__(self, random, limit, specials, depth=0, keeps_rows=False):
        self.random, self.limit, self.specials, self.depth = random, limit, specials, depth
        self.keeps_rows = keeps_rows  # Whether it favours operations that do not mix the first dimension.
        self.parameters = []
        self.bounds = {}
        self.pool = []  # The arrays that later operations may use, oldest first.

    def inner(self):
        return Scope(self.random, self.limit, self.specials, self.depth + 1, self.keeps_rows)

    # Choices.

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def between(self, low, high):
        return self.random.randint(low, high)

    def shuffled(self, items):
        items = list(items)
        return self.random.sample(items, len(items))

    def subset(self, items):
        return [item for item in items if self.chance(0.5)]

    def dtype(self):
        return self.pick(*(ALL_TYPES if self.chance(0.15) else COMMON))

    def size(self, most):
        sizes = LONG_SIZES if most >= LONG_SIZES[0] and self.chance(0.15) else SIZES
        return self.pick(*(size for size in sizes if size <= max(most, 1)))

    def dims(self, rank=None, limit=None):
        dims = []
        for _ in range(self.pick(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5) if rank is None else rank):
            dims.append(self.size((limit or self.limit) // math.prod(dims)))
        return tuple(self.shuffled(dims))

    def data(self, dtype, dims):
        """Small integers most often: their sums are exact in any order."""
        generator = np.random.default_rng(self.random.getrandbits(32))
        if dtype is DType.PRED:
            return np.asarray(generator.random(dims) < 0.5)
        if dtype.is_complex:
            return np.stack([self.data(dtype.real, dims) for _ in "ri"], axis=-1).view(dtype.numpy).reshape(dims)
        if dtype.is_integer and self.chance(0.3):
            return from_bits(generator.integers(2**64, size=dims, dtype=np.uint64), dtype)
        whole = dtype.is_integer or self.chance(0.6)
        values = generator.integers(-4, 6, dims).astype(float) if whole else generator.standard_normal(dims)
        if dtype.is_float and self.specials:
            info = ml_dtypes.finfo(dtype.numpy)
            edges = [0.0, -0.0, math.inf, -math.inf, math.nan, float(info.max), -float(info.smallest_subnormal)]
            values = np.where(generator.random(dims) < self.pick(0.002, 0.05), generator.choice(edges, dims), values)
        return convert(np.asarray(values), dtype)

    # Values.

    def laid_out(self, shape):
        return Shape(shape.dtype, shape.dims, Layout(tuple(self.shuffled(range(shape.rank)))))

    def parameter(self, shape, value):
        node = build.parameter(len(self.parameters), shape)
        self.parameters.append(node)
        self.bounds[node] = value
        return node

    def given(self, array, dtype):
        """An array that the compiler cannot see."""
        shape = Shape(dtype, np.shape(array))
        value = Bounds.exactly(convert(np.asarray(array), dtype))
        return self.parameter(self.laid_out(shape) if self.chance(0.1) else shape, value)

    def fresh(self, dtype, dims):
        require(math.prod(dims) <= 2 * self.limit)
        return self.given(self.data(dtype, dims), dtype)

    def recent(self):
        """Mostly the newest value, which makes chains. An older one makes a diamond."""
        return self.pool[-1] if self.chance(0.6) else self.pick(*self.pool)

    def like(self, dtype, dims):
        """A value of this shape, which is often made of an existing one."""
        dims, style = tuple(dims), self.random.random()
        if style < 0.6:
            for x in self.shuffled(self.pool):
                if (fitted := self._fitted(x, dims)) and (x.shape.dtype is dtype or self.chance(0.4)):
                    return build.convert(fitted, dtype)
        if style < 0.12 or style > 0.92:
            splat = self.pick(0, 1, 1, 2, -1, 0.5, 3, -0.0)
            return build.broadcast(build.constant(convert(np.asarray(float(splat)), dtype), dtype), dims)
        if style > 0.88 and dims and (dtype.bits >= 16 or dtype.is_integer):
            return build.iota(Shape(dtype, dims), self.between(0, len(dims) - 1))
        if style > 0.84 and math.prod(dims) <= 64:
            return build.constant(self.data(dtype, dims), dtype)
        kept = self.subset(range(len(dims))) if style > 0.7 else range(len(dims))
        return build.broadcast(self.fresh(dtype, [dims[d] for d in kept]), dims, kept)

    def _fitted(self, x, dims):
        if x.shape.rank > len(dims) or (x.shape.size == math.prod(dims) and self.chance(0.2)):
            return build.reshape(x, dims) if x.shape.size == math.prod(dims) else None
        places = []
        for size in x.shape.dims:
            places += [d for d in range(len(dims)) if dims[d] == size and d not in places][:1]
        if len(places) == x.shape.rank:
            ordered = build.transpose(x, sorted(range(len(places)), key=places.__getitem__))
            return build.broadcast(ordered, dims, sorted(places))
        if x.shape.rank == len(dims) and all(size >= wanted for size, wanted in zip(x.shape.dims, dims)):
            starts = [self.between(0, size - wanted) for size, wanted in zip(x.shape.dims, dims)]
            return build.slice(x, (range(start, start + size) for start, size in zip(starts, dims)))
        return None

    def value_of(self, root):
        for node in post_order([root], lambda node: [x for x in node.operands if x not in self.bounds]):
            if node not in self.bounds:
                require(all(shape.size <= 2 * self.limit for shape in node.shape.arrays()))
                self.bounds[node] = bound(node, [self.bounds[x] for x in node.operands])
        return self.bounds[root]

    def adopt(self, node):
        """Put a result into the pool, unless it would test little: then much of it is free, or NaN."""
        if node.shape.is_array and node.op is not Op.BITCAST and node not in self.bounds and self.chance(0.08):
            node = node.replace(shape=self.laid_out(node.shape))
        for x in leaves(self.value_of(node)):
            require(2 * np.count_nonzero(x.low != x.low) <= x.low.size and 10 * np.count_nonzero(x.free) <= x.low.size)
        parts = build.leaves(node)
        for part in parts:
            self.value_of(part)
        self.pool += self.shuffled(parts)

    def close(self, name, root, fixed=0):
        """The computation of a root, and the values of its parameters. Unused ones go, but for the first few."""
        used = set(post_order([root], lambda node: node.operands))
        kept = [p for n, p in enumerate(self.parameters) if n < fixed or p in used]
        return renumbered(Computation.of(name, kept, root)), [self.bounds[p] for p in kept]


def renumbered(computation):
    parameters = [build.parameter(n, p.shape) for n, p in enumerate(computation.parameters)]
    return Computation.of(computation.name, parameters, instantiate(computation, parameters)[computation.root])
