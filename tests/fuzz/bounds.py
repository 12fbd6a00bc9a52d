"""Every result that the rules for numbers allow, as an interval for each element.

An operation that rounds as written maps points to points, so most elements must match to the bit. Intervals open
only where docs/guide/numbers.md gives freedom: at a math function, a sum that is not exact in every order, or a TF32
operand. An element that no interval describes, such as a comparison that could go either way, is `free`.

One demand goes beyond those rules: a reduce, dot or convolution must keep its sum in f32 at least.
"""

import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Kind, Op
from hlocc.ir.shapes import Shape
from hlocc.reference.evaluator import evaluate_instruction
from hlocc.reference.numbers import convert, order_key, to_bits, type_of, widest
from hlocc.reference.values import flatten

# Each of these is monotonic in each operand on either side of zero, so its extremes lie at corners.
MONOTONIC_MATH = {Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.LOGISTIC, Op.TANH, Op.ERF, Op.RSQRT, Op.CBRT, Op.COSH, Op.ASIN}
MATH = MONOTONIC_MATH | {Op.SIN, Op.COS, Op.TAN, Op.POWER, Op.ATAN2}
MONOTONIC = MONOTONIC_MATH | {Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.FMA, Op.SQRT, Op.NEGATE, Op.ABS, Op.SIGN}
MONOTONIC |= {Op.MAXIMUM, Op.MINIMUM, Op.CLAMP, Op.FLOOR, Op.CEIL, Op.ROUND_NEAREST_AFZ, Op.ROUND_NEAREST_EVEN}
MONOTONIC |= {Op.CONVERT, Op.REDUCE_PRECISION, Op.IS_FINITE, Op.COMPARE}
MATH_ULPS = 8  # In f32 and f64. Narrower types get one.

INDEX_OPERANDS = {Op.DYNAMIC_SLICE: slice(1, None), Op.DYNAMIC_UPDATE_SLICE: slice(2, None)}
INDEX_OPERANDS |= {Op.GATHER: slice(1, 2), Op.SCATTER: slice(1, 2)}
COMBINING = {Op.REDUCE, Op.REDUCE_WINDOW, Op.SCAN, Op.SCATTER}


class Bounds(NamedTuple):
    low: np.ndarray  # In the total order, where -0 is below +0. A NaN is a point.
    high: np.ndarray
    free: np.ndarray

    @staticmethod
    def exactly(array, free=False):
        array = np.asarray(array)
        return Bounds(array, array, np.broadcast_to(free, array.shape))

    @property
    def known(self):
        """Where only one value is allowed."""
        return ~self.free & _same(self.low, self.high)

    def allows(self, got):
        with np.errstate(all="ignore"):
            if not type_of(got).is_float:
                return self.free | _same(got, self.low)
            inside = (order_key(self.low) <= order_key(got)) & (order_key(got) <= order_key(self.high))
            return self.free | inside | _same(got, self.low)


def _is_nan(x):
    return np.isnan(widest(x))


def _same(a, b):
    if a.dtype.kind == "c":
        return _same(a.real, b.real) & _same(a.imag, b.imag)
    return (to_bits(a) == to_bits(b)) | (_is_nan(a) & _is_nan(b))


def leaves(value):
    """The bounds in a value, which is bounds or a tuple of values."""
    return [value] if isinstance(value, Bounds) else [leaf for element in value for leaf in leaves(element)]


def run(computation, arguments):
    """The value of each instruction."""
    values = dict(zip(computation.parameters, arguments))
    for node in computation.instructions:
        if node not in values:
            values[node] = bound(node, [values[operand] for operand in node.operands])
    return values


def _call(computation, *arguments):
    return run(computation, arguments)[computation.root]


@np.errstate(all="ignore")
def bound(node, operands):
    match node.op:
        case Op.TUPLE:
            return tuple(operands)
        case Op.GET_TUPLE_ELEMENT:
            return operands[0][node.attrs.index]
        case Op.COPY | Op.OPT_BARRIER:
            return operands[0]
        case Op.CALL | Op.FUSION:
            return _call(node.calls[0], *operands)
        case Op.WHILE:
            (state,), (condition, body) = operands, node.calls
            while (more := _call(condition, state)).known and more.low:
                state = _call(body, state)
            return state if more.known else _freed(state)
        case Op.CONDITIONAL:
            branch = chosen_branch(node, operands[0].low)
            result = _call(node.calls[branch], operands[1 + branch])
            return result if operands[0].known else _freed(result)
    results = _rule(node)(node, operands)
    if not all(index.known.all() for index in operands[INDEX_OPERANDS.get(node.op, slice(0))]):
        results = _freed(results)
    return tuple(results) if node.shape.is_tuple else results[0]


def chosen_branch(node, selector):
    branch = int(not selector) if selector.dtype == bool else int(selector)
    return branch if 0 <= branch < len(node.calls) else len(node.calls) - 1


def _freed(value):
    return Bounds.exactly(value.low, True) if isinstance(value, Bounds) else tuple(map(_freed, value))


def _rule(node):
    is_float = node.shape.arrays()[0].dtype.is_float
    if node.op is Op.SELECT:
        return _select
    if node.op.kind is Kind.ELEMENTWISE and all(x.shape.dims == node.shape.dims for x in node.operands):
        return _elementwise
    if node.op in (Op.DOT, Op.CONVOLUTION):
        return _contraction if is_float else _opaque
    if node.op in COMBINING and len(node.calls[0].parameters) == 2:
        return _sum if is_float and node.calls[0].results[0].op is Op.ADD else _monotonic
    return _monotonic if node.op.kind in (Kind.REINDEX, Kind.MOVE) or node.op is Op.BITCAST else _opaque


def _evaluate(node, arrays):
    return flatten(evaluate_instruction(node, [np.asarray(x) for x in arrays]))


def _opaque(node, operands):
    """All is known, or nothing. A NaN's sign may differ, and with it its place in an order."""
    known = all((x.known & ~_is_nan(x.low)).all() for x in operands)
    return [Bounds.exactly(x, not known) for x in _evaluate(node, [x.low for x in operands])]


def _select(node, operands):
    chosen, on_true, on_false = operands
    low, high, free = (np.where(chosen.low, *pair) for pair in zip(on_true, on_false))
    return [Bounds(low, high, free | ~chosen.known)]


def _corners(x):
    if _same(x.low, x.high).all():
        return [x.low]
    low, high = order_key(x.low), order_key(x.high)
    zeros = [convert(np.asarray(zero), type_of(x.low)) for zero in (-0.0, 0.0)]
    return [x.low, x.high, *(np.where((low < order_key(z)) & (order_key(z) < high), z, x.low) for z in zeros)]


def _elementwise(node, operands):
    dtype, how = node.shape.dtype, node.attrs
    monotonic = node.op in MONOTONIC and not dtype.is_complex and getattr(how, "direction", "") not in ("EQ", "NE")
    free = np.any([x.free if monotonic else ~x.known for x in operands], axis=0)
    if node.op is Op.BITCAST_CONVERT or getattr(how, "total_order", False):
        free = free | np.any([_is_nan(x.low) for x in operands], axis=0)
    points = list(itertools.product(*(_corners(x) if monotonic else [x.low] for x in operands)))
    wide = node.replace(shape=node.shape.with_dtype(DType.F64))
    if dtype.is_float and dtype.bits < 8:  # These have no NaN: it becomes a zero, of either sign.
        free = free | _is_nan(*_evaluate(wide, points[0]))
    if node.op in MATH and dtype.is_float:
        results = [end for point in points for end in _within_ulps(*_evaluate(wide, point), dtype)]
    else:
        results = [_evaluate(node, point)[0] for point in points]
    return [_hull(results, free)]


def _within_ulps(true, dtype):
    info, ulps = ml_dtypes.finfo(dtype.numpy), MATH_ULPS if dtype.bits >= 32 else 1
    error = ulps * np.maximum(abs(true) * float(info.eps), float(info.smallest_subnormal))
    error = np.where(np.isfinite(true) & (true != 0), error, 0)
    return [convert(np.copysign(np.maximum(abs(true) + change, 0), true), dtype) for change in (-error, error)]


def _hull(results, free):
    low = high = np.asarray(results[0])
    for x in results[1:]:
        if type_of(low).is_float:
            free = free | (_is_nan(x) != _is_nan(low))
            low, high = (
                np.where(order_key(x) < order_key(low), x, low),
                np.where(order_key(x) > order_key(high), x, high),
            )
        else:
            free = free | ~_same(x, low)
    return Bounds(low, np.where(_is_nan(low), low, high), np.asarray(free))


def _linear(node, operands, measure):
    """The instruction as a sum in f64, of a measure of each operand that is not an index."""
    indices = range(len(operands))[INDEX_OPERANDS.get(node.op, slice(0))]
    arrays = [x.low if n in indices else np.asarray(measure(x), float) for n, x in enumerate(operands)]
    shapes = [shape.with_dtype(DType.F64) for shape in node.shape.arrays()]
    twin = node.replace(
        shape=Shape.tuple_of(shapes) if node.shape.is_tuple else shapes[0],
        operands=tuple(x.replace(shape=x.shape.with_dtype(type_of(array))) for x, array in zip(node.operands, arrays)),
        calls=(build.reducer(Op.ADD, DType.F64),) * len(node.calls),
    )
    return _evaluate(twin, arrays)


def _monotonic(node, operands):
    """Moves, and reducers such as `maximum`. Integers are never intervals, so any reducer of theirs will do."""
    lows, highs = _evaluate(node, [x.low for x in operands]), _evaluate(node, [x.high for x in operands])
    frees = _linear(node, operands, lambda x: x.free)
    return [Bounds(low, high, free > 0) for low, high, free in zip(lows, highs, frees)]


def _is_finite(x):
    return ~x.free & np.isfinite(widest(x.low)) & np.isfinite(widest(x.high))


def _middle(x):
    return np.where(_is_finite(x), widest(x.low) + (widest(x.high) - widest(x.low)) / 2, 0)


def _radius(x):
    return np.where(_is_finite(x), (widest(x.high) - widest(x.low)) / 2, 0)


def _reach(x):
    return abs(_middle(x)) + _radius(x)


def _quantum(*operands):
    """The largest power of two that divides every finite value, or zero if any value is uncertain."""
    if any(_radius(x).any() for x in operands):
        return 0.0
    values = np.concatenate([_middle(x).reshape(-1) for x in operands])
    fractions, exponents = np.frexp(values[values != 0])
    digits = np.ldexp(abs(fractions), 53).astype(np.int64)
    return np.ldexp((digits & -digits).astype(float), exponents - 53).min(initial=2.0**100)


def _rounded(centre, spread, magnitude, terms, quantum, accumulator, dtype):
    """A sum in any order. It is exact if every partial sum is a multiple of the quantum that the accumulator holds."""
    info = ml_dtypes.finfo(accumulator.numpy)
    epsilon, tiny = float(info.eps), float(info.smallest_normal)  # Atomics and tensor cores may flush subnormals.
    exact = (magnitude * epsilon <= quantum) & (quantum >= tiny)
    rounding = np.expm1((terms + 2) * epsilon) * magnitude + terms * tiny
    error = spread + np.where(exact | (magnitude == 0), 0, rounding)
    low, high = (convert(np.asarray(centre + change), dtype) for change in (-error, error))
    low = np.where(widest(low) == 0, convert(np.asarray(-0.0), dtype), low)  # The sign of a zero follows the order.
    high = np.where(widest(high) == 0, convert(np.asarray(0.0), dtype), high)
    return _hull([low, high], ~(magnitude + error < float(info.max)))


def _sum(node, operands):
    dtype = node.shape.arrays()[0].dtype
    accumulator = DType.F32 if node.op is Op.REDUCE and dtype.bits < 32 else dtype
    quantum = _quantum(*(x for x in operands if type_of(x.low).is_float))
    measures = (_middle, _radius, _reach, lambda x: np.ones(x.low.shape), lambda x: ~_is_finite(x) & ~x.known)
    infinite = _linear(node, operands, lambda x: np.where(_is_finite(x), 0, widest(x.low)))
    results = []
    for special, *sums, unknown in zip(infinite, *(_linear(node, operands, measure) for measure in measures)):
        low, high, free = _rounded(*sums, quantum, accumulator, dtype)
        low, high = (np.where(special == 0, end, convert(special, dtype)) for end in (low, high))
        results.append(Bounds(low, high, free | (unknown > 0)))
    return results


def _as_tf32(x):
    """The two neighbours of each value that has more than TF32's 11 digits."""
    bits = [to_bits(np.asarray(end)) for end in (x.low, x.high)]
    ends = [np.asarray(b + nudge & 0xFFFFE000).view(np.float32) for b in bits for nudge in (0, 0x1FFF)]
    return _hull(ends, x.free)


def _contraction(node, operands):
    dtype, how = node.shape.dtype, node.attrs
    if type_of(operands[0].low) is DType.F32 and "highest" not in how.operand_precision:
        operands = [_as_tf32(x) for x in operands]
    centre, magnitude, plain, terms = (
        _linear(node, operands, measure)[0]
        for measure in (_middle, _reach, lambda x: abs(_middle(x)), lambda x: np.ones(x.low.shape))
    )
    quantum, accumulator = _quantum(operands[0]) * _quantum(operands[1]), dtype if dtype is DType.F64 else DType.F32
    low, high, free = _rounded(centre, abs(magnitude - plain), magnitude, terms, quantum, accumulator, dtype)
    touched = _linear(node, operands, lambda x: np.where(_is_finite(x), 1, np.nan))[0]
    padding_counts = isinstance(how, attrs.Convolution) and not all(_is_finite(x).all() for x in operands)
    return [Bounds(low, high, free | np.isnan(touched) | padding_counts)]
