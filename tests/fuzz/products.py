"""Random products with what composes with them. Their data are small integers, so that most results are exact."""

import random

import numpy as np

from hlocc.tools.check.cases import Case
from tests.support import graph_of

SIZES = (8, 16, 24, 32, 40, 64, 64, 72, 96, 128, 128, 136, 192, 256)
ODD_SIZES = (9, 17, 33, 67, 130)
LONG_SIZES = (264, 320, 384, 520)


class Writer:
    """HLO text, a line at a time. An array is its name, its type and its dimensions."""

    def __init__(self, chooser):
        self.chooser, self.lines, self.reducers, self.parameters = chooser, [], {}, 0
        self.dtype = chooser.choice(["bf16", "bf16", "bf16", "f16", "f32"])
        self.batch = chooser.choice([(), (), (2,), (3,)])

    def size(self, long=0.0):
        draw = self.chooser.random()
        return self.chooser.choice(LONG_SIZES if draw < long else ODD_SIZES if draw > 0.88 else SIZES)

    def rows(self):
        """Mostly enough for wgmma."""
        return self.chooser.choice([64, 72, 128, 136, 200, 264]) if self.chooser.random() < 0.7 else self.size()

    def add(self, dtype, dims, operation):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {dtype}[{','.join(map(str, dims))}] {operation}")
        return name, dtype, tuple(dims)

    def parameter(self, dims, dtype=None):
        self.parameters += 1
        return self.add(dtype or self.dtype, dims, f"parameter({self.parameters - 1})")

    def apply(self, op, *arrays):
        _, dtype, dims = arrays[0]
        return self.add(dtype, dims, f"{op}({', '.join(self.to(x, dtype)[0] for x in arrays)})")

    def to(self, x, dtype):
        return x if x[1] == dtype else self.add(dtype, x[2], f"convert({x[0]})")

    def reshape(self, x, dims):
        return self.add(x[1], dims, f"reshape({x[0]})")

    def broadcast(self, x, dims, kept):
        return self.add(x[1], dims, f"broadcast({x[0]}), dimensions={{{','.join(map(str, kept))}}}")

    def slice(self, x, start, stop, step=1):
        """Along the last dimension."""
        ranges = [f"[0:{size}]" for size in x[2][:-1]] + [f"[{start}:{stop}:{step}]"]
        return self.add(
            x[1], (*x[2][:-1], len(range(start, stop, step))), f"slice({x[0]}), slice={{{','.join(ranges)}}}"
        )

    def operand(self, rows, depth):
        """A matrix, and which of its two last dimensions is k."""
        is_k_major = self.chooser.random() < 0.6
        dims = *self.batch, *((rows, depth) if is_k_major else (depth, rows))
        x = self.quantised(dims) if self.chooser.random() < 0.15 else self.parameter(dims)
        return self.apply("abs", x) if self.chooser.random() < 0.1 else x, int(is_k_major)

    def quantised(self, dims):
        """From bytes, each of which may hold two neighbours, and perhaps scaled along one dimension."""
        axis = len(dims) - self.chooser.choice([1, 2])
        if dims[axis] % 2 == 0 and self.chooser.random() < 0.4:
            x = self.parameter((*dims[:axis], dims[axis] // 2, 1, *dims[axis + 1 :]), "s8")
            pair = f"concatenate({x[0]}, {self.apply('sign', x)[0]}), dimensions={{{axis + 1}}}"
            x = self.reshape(self.add("s8", (*x[2][: axis + 1], 2, *dims[axis + 1 :]), pair), dims)
        else:
            x = self.parameter(dims, self.chooser.choice(["s8", "s8", "f8e4m3fn"]))
        x, axis = self.to(x, self.dtype), len(dims) - self.chooser.choice([1, 2])
        scale = self.broadcast(self.apply("sign", self.parameter([dims[axis]])), dims, [axis])
        return self.apply("multiply", x, scale) if self.chooser.random() < 0.5 else x

    def dot(self, left, right):
        (a, a_k), (b, b_k), rank = left, right, len(self.batch)
        numbers = f"lhs_contracting_dims={{{rank + a_k}}}, rhs_contracting_dims={{{rank + b_k}}}"
        numbers += ", lhs_batch_dims={0}, rhs_batch_dims={0}" * rank
        dims = *self.batch, a[2][rank + 1 - a_k], b[2][rank + 1 - b_k]
        return self.add(self.chooser.choice(["f32", "f32", self.dtype]), dims, f"dot({a[0]}, {b[0]}), {numbers}")

    def product(self, m, n, left=None):
        k = left[0][2][len(self.batch) + left[1]] if left else self.size(long=0.35)
        return self.dot(left or self.operand(m, k), self.operand(n, k))

    def reduce(self, x, axis, op):
        x, start = self.to(x, "f32"), {"add": "0", "maximum": "-inf", "minimum": "inf"}[op]
        self.reducers[op] = f"{op} {{\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] {op}(a, b)\n}}"
        initial = self.add("f32", (), f"constant({start})")
        dims = [size for d, size in enumerate(x[2]) if d != axis]
        return self.add("f32", dims, f"reduce({x[0]}, {initial[0]}), dimensions={{{axis}}}, to_apply={op}")

    def altered(self, x):
        """Element by element, and perhaps with other arrays."""
        dims = x[2]
        match self.chooser.randrange(6):
            case 0:
                return self.apply("add", x, self.parameter(dims, x[1]))
            case 1 | 2:
                axis = len(dims) - self.chooser.choice([1, 2])
                return self.apply("maximum", x, self.broadcast(self.parameter([dims[axis]], x[1]), dims, [axis]))
            case 3:
                return self.apply("sign", x)
        return x

    def text(self, results):
        body = "\n".join([*self.lines, f"ROOT all = tuple({', '.join(x[0] for x in results)})"])
        return "HloModule products\n" + "\n".join(self.reducers.values()) + f"\nENTRY main {{\n{body}\n}}"


def folded(w):
    """Along rows or columns, whole or in groups, and perhaps spread again."""
    is_columns, groups = w.chooser.random() < 0.3, w.chooser.choice([1, 1, 1, 2, 3, 5, 8])
    span = w.size(long=0.4) if groups == 1 else w.chooser.choice([4, 8, 16, 24, 32, 40, 64, 96])
    other = w.rows()
    x = whole = w.altered(w.product(*((groups * span, other) if is_columns else (other, groups * span))))
    axis = len(w.batch) + (not is_columns)
    if groups > 1:
        x, axis = w.reshape(x, (*x[2][:axis], groups, span, *x[2][axis + 1 :])), axis + 1
    total = w.reduce(x, axis, w.chooser.choice(["add", "maximum", "minimum"]))
    kept = [d for d in range(len(x[2])) if d != axis]
    centred = w.apply("subtract", w.to(x, "f32"), w.broadcast(total, x[2], kept))
    second = w.reduce(w.apply("abs", centred), axis, "maximum")
    return w.chooser.choice([[total], [total, whole], [w.to(centred, w.dtype)], [second], [second, centred]])


def argmin(w):
    x = w.to(w.altered(w.product(w.rows(), w.size(long=0.5))), "f32")
    w.reducers["least"] = """least {
        a = f32[] parameter(0)  i = s32[] parameter(1)  b = f32[] parameter(2)  j = s32[] parameter(3)
        less = pred[] compare(a, b), direction=LT
        same = pred[] compare(a, b), direction=EQ
        earlier = pred[] compare(i, j), direction=LT
        tie = pred[] and(same, earlier)
        wins = pred[] or(less, tie)
        value = f32[] select(wins, a, b)
        place = s32[] select(wins, i, j)
        ROOT both = (f32[], s32[]) tuple(value, place)
    }"""
    axis = len(x[2]) - w.chooser.choice([1, 1, 2])
    places = w.add("s32", x[2], f"iota(), iota_dimension={axis}")
    starts = w.add("f32", (), "constant(inf)")[0], w.add("s32", (), "constant(2147483647)")[0]
    w.lines.append(f"both = reduce({x[0]}, {places[0]}, {', '.join(starts)}), dimensions={{{axis}}}, to_apply=least")
    return [w.add("s32", [size for d, size in enumerate(x[2]) if d != axis], "get-tuple-element(both), index=1")]


def chain(w):
    m = w.rows()
    left = w.operand(m, w.size(long=0.25))
    x = w.altered(w.product(m, w.size(long=0.5), left))
    if w.chooser.random() < 0.3:
        x = w.apply("multiply", w.apply("sign", x), w.product(m, x[2][-1], left))
    results = [w.reduce(x, len(x[2]) - 1, "add")] * (w.chooser.random() < 0.25)
    for _ in range(w.chooser.choice([1, 1, 2])):
        weights, n = (w.to(w.apply("sign", x), w.dtype), 1), w.chooser.choice([w.size(), w.size(), 1])
        x = w.altered(w.product(m, n, weights))
    if w.chooser.random() < 0.2:  # With the result transposed.
        order = [*range(len(w.batch)), len(w.batch) + 1, len(w.batch)]
        x = w.add(x[1], [x[2][d] for d in order], f"transpose({x[0]}), dimensions={{{','.join(map(str, order))}}}")
    return [*results, w.reduce(x, len(x[2]) - 1, "maximum") if w.chooser.random() < 0.2 else x]


def several(w):
    m, n = w.rows(), w.size(long=0.2)
    left = w.operand(m, w.size(long=0.5))
    products = [w.product(m, n, left if w.chooser.random() < 0.4 else None) for _ in range(w.chooser.choice([2, 2, 3]))]
    x = w.altered(products[0])
    for other in products[1:]:
        x = w.apply(w.chooser.choice(["maximum", "subtract"]), x, other)
    return [x, *products[1:2] * (w.chooser.random() < 0.3)]


def mixed(w):
    """Runs of columns meet, as in gates and rotary embeddings."""
    count, run, periods = (
        w.chooser.choice(x) for x in ([2, 2, 3, 4, 5], [1, 4, 8, 16, 32, 40, 64, 136], [1, 1, 2, 3, 6])
    )
    periods *= 8 if run == 1 else 1
    m = w.rows()
    x = w.reshape(w.altered(w.product(m, periods * count * run)), (*w.batch, m, periods, count * run))
    parts = [w.slice(x, i * run, (i + 1) * run) for i in range(count)]
    if w.chooser.random() < 0.3:
        parts = [w.slice(x, i, count * run, count) for i in range(count)]
    joined = parts[0]
    for part in parts[1:]:
        joined = w.apply("subtract", joined, part)
    pieces = ", ".join(part[0] for part in [joined, *parts[:-1]])
    rolled = w.add(x[1], x[2], f"concatenate({pieces}), dimensions={{{len(x[2]) - 1}}}")
    return w.chooser.choice([[joined], [rolled], [w.apply("add", rolled, x)]])


def plain(w):
    return [w.altered(w.product(w.size(long=0.4), w.size(long=0.4)))]


def ragged(w):
    """Rows or a contraction, in groups of which some are empty."""
    length, m, n, groups = w.size(long=0.5), w.size(long=0.3), w.size(), w.chooser.randint(1, 9)
    sizes = [w.chooser.choice([0, w.chooser.randint(0, 3 * length // groups)]) for _ in range(groups)]
    x, given = w.parameter((length, m)), w.add("s32", [groups], f"constant({{{','.join(map(str, sizes))}}})")
    given = w.add("s32", [groups], f"opt-barrier({given[0]})")
    if w.chooser.random() < 0.5:
        y, dims, numbers = w.parameter((length, n)), (groups, m, n), "{0}, rhs_contracting_dims={0}"
    else:
        y, dims = w.quantised((groups, m, n)), (length, n)
        numbers = "{1}, rhs_contracting_dims={1}, rhs_group_dims={0}"
    operation = f"ragged-dot({x[0]}, {y[0]}, {given[0]}), lhs_ragged_dims={{0}}, lhs_contracting_dims={numbers}"
    return [w.altered(w.add("f32", dims, operation))]


def generate(seed):
    w = Writer(random.Random(f"products {seed}"))
    kinds = [folded, folded, argmin, chain, chain, chain, several, mixed, plain, plain, ragged]
    module = graph_of(w.text(w.chooser.choice(kinds)(w)))
    numbers = np.random.default_rng(seed)
    shapes = [parameter.shape for parameter in module.entry.parameters]
    return Case(module, [numbers.integers(-2, 3, shape.dims).astype(shape.dtype.numpy) for shape in shapes])
