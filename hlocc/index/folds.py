"""Reductions, windows, dots and convolutions as one thing: each result element folds a run of positions."""

import math

from hlocc.index.digits import ceil_div, loop_digit, number, register_digit
from hlocc.index.expr import ZERO, Digit, Expr, Index, Level, Within, delinearize, digits_of, guards_of, linearize
from hlocc.index.moves import Access, undilated
from hlocc.ir.attrs import Convolution, Dims, Dot, WindowDim, Windowed
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import reducer_op
from hlocc.support.frozen import frozen
from hlocc.support.memo import memo

FOLDS = (Kind.REDUCTION, Kind.CONTRACTION)
SERIAL_TILE = 64  # The most elements that a thread reads in one step of a fold of its own.
UNEVEN_UNROLL = 4  # Of such a fold, where nothing divides its length.
TILE_DEPTH = 64  # The usual k of a tile for tensor cores.


def result_dims(node: Instruction) -> tuple[int, ...]:
    return (node.shape.elements[0] if node.shape.is_tuple else node.shape).dims


def folded_operands(node: Instruction) -> tuple[Instruction, ...]:
    return node.operands if node.op.kind is Kind.CONTRACTION else node.operands[: len(node.operands) // 2]


def initial_values(node: Instruction) -> tuple[Instruction, ...]:
    return node.operands[len(folded_operands(node)) :]


@memo
def folded_dims(node: Instruction) -> tuple[int, ...]:
    """The sizes of the digits of a position."""
    match node.attrs:
        case Dims(reduced):
            return tuple(node.operands[0].shape.dims[d] for d in sorted(reduced))
        case Windowed(window):
            return tuple(dim.size for dim in window)
        case Dot() as dot:
            return tuple(node.operands[0].shape.dims[d] for d in sorted(dot.lhs_contracting_dims))
        case Convolution():
            return tuple(node.operands[1].shape.dims[d] for d in folded_filter_dims(node))
    raise AssertionError(f"{node} folds nothing")


@memo
def has_images_minor(node: Instruction) -> bool:
    """Whether a filter's gradient sums over all images before the next pixel.

    One pixel of many images is a box, and has one guard. A run of pixels is a box only if nothing slides or strides.
    """
    conv, (image, weights) = node.attrs_as(Convolution), node.operands
    labels = conv.dim_labels
    outputs, images = (weights.shape.dims[d] for d in labels.rhs[:2])
    is_depthwise = outputs == conv.batch_group_count
    if not labels.lhs[0] == labels.rhs[0] == image.shape.rank - 1 or images % TILE_DEPTH or is_depthwise:
        return False
    return any(dim != WindowDim(image.shape.dims[d]) for dim, d in zip(conv.window, labels.lhs[2:]))


def folded_filter_dims(node: Instruction) -> list[int]:
    """Most significant first."""
    _, input_, *taps = node.attrs_as(Convolution).dim_labels.rhs
    return [*sorted(taps), input_] if has_images_minor(node) else sorted([input_, *taps])


@memo
def fold_size(node: Instruction) -> int:
    return math.prod(folded_dims(node))


@memo
def fold_accesses(node: Instruction, at: Index, position: Expr) -> list[Access]:
    """The element of each folded operand at a position. Where any of their guards fails, the position is skipped."""
    inner = delinearize(position, folded_dims(node))
    indices: list[Index]
    match node.attrs:
        case Dims(reduced):
            kept, folded = iter(at), iter(inner)
            index = tuple(next(folded if d in reduced else kept) for d in range(len(at) + len(inner)))
            indices = [index] * len(folded_operands(node))
        case Windowed(window):
            index = tuple(map(_windowed, at, inner, window, node.operands[0].shape.dims))
            indices = [index] * len(folded_operands(node))
        case Dot() as dot:
            indices = _dot_indices(node, dot, at, inner)
        case _:
            indices = _convolution_indices(node, node.attrs_as(Convolution), at, inner)
    known = guards_of(at)
    return [
        Access(operand, index, tuple(guard for guard in guards_of((position, *index)) if guard not in known))
        for operand, index in zip(node.operands, indices)
    ]


def _windowed(i: Expr, offset: Expr, dim: WindowDim, size: int) -> Expr:
    return undilated(i * dim.stride + offset * dim.window_dilation - dim.pad_low, size, dim.base_dilation)


def _dot_indices(node: Instruction, dot: Dot, at: Index, inner: Index) -> list[Index]:
    contracted = dict(zip(sorted(dot.lhs_contracting_dims), inner))
    shared = [*at[: len(dot.lhs_batch_dims)], *(contracted[d] for d in dot.lhs_contracting_dims)]
    free = iter(at[len(dot.lhs_batch_dims) :])
    roles = dot.lhs_batch_dims + dot.lhs_contracting_dims, dot.rhs_batch_dims + dot.rhs_contracting_dims
    return [
        tuple(shared[dims.index(d)] if d in dims else next(free) for d in range(operand.shape.rank))
        for operand, dims in zip(node.operands, roles)
    ]


def _convolution_indices(node: Instruction, conv: Convolution, at: Index, inner: Index) -> list[Index]:
    labels = conv.dim_labels
    image_dims, filter_dims = (operand.shape.dims for operand in node.operands)
    batch, feature, *place = (at[d] for d in labels.result)
    tap = dict(zip(folded_filter_dims(node), inner))
    features = filter_dims[labels.rhs[0]]
    batch += feature // (features // conv.batch_group_count) * node.shape.dims[labels.result[0]]
    channel = feature // (features // conv.feature_group_count) * filter_dims[labels.rhs[1]] + tap[labels.rhs[1]]
    image = {labels.lhs[0]: batch, labels.lhs[1]: channel}
    for i, dim, image_dim, filter_dim in zip(place, conv.window, labels.lhs[2:], labels.rhs[2:]):
        image[image_dim] = _windowed(i, tap[filter_dim], dim, image_dims[image_dim])
        if dim.reversed:
            tap[filter_dim] = tap[filter_dim] * -1 + (dim.size - 1)
    tap[labels.rhs[0]] = feature
    return [tuple(index[d] for d in range(len(index))) for index in (image, tap)]


@frozen
class Axis:
    """A run of positions, split into digits."""

    digits: tuple[Digit, ...]  # Most significant first.
    size: int

    @property
    def position(self) -> Expr:
        return number(*self.digits).within(self.size)

    @property
    def guards(self) -> tuple[Within, ...]:
        return self.position.guards

    def at_level(self, level: Level) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if digit.level is level and digit.size > 1)


@frozen
class SlidingAxis(Axis):
    """The positions of a window, of which a thread takes several neighbours. It reads the run that they cover once."""

    place: Expr
    dimension: int  # Of the image, along which the run lies.
    coordinate: Expr  # There, as the run's digit counts.
    run: Digit
    in_run: Expr  # Where a neighbour's tap is.

    @property
    def position(self) -> Expr:
        return self.place

    @staticmethod
    def slides(node: Instruction, operand: int) -> bool:
        return operand == 0 or node.op is Op.REDUCE_WINDOW

    def covering(self, element: Access) -> Access:
        return Access(element.node, (*element.at[: self.dimension], self.coordinate, *element.at[self.dimension + 1 :]))


def fold_needs(fold: Access, axis: Axis) -> list[Access]:
    node, at, _ = fold
    accesses = fold_accesses(node, at, axis.position)
    if isinstance(axis, SlidingAxis):
        accesses = [axis.covering(x) if axis.slides(node, i) else x for i, x in enumerate(accesses)]
    return accesses + [Access(initial, ()) for initial in initial_values(node)]


def serial_axis(node: Instruction, at: Index, name: str) -> Axis:
    """How a thread folds alone: a loop, unrolled as far as the registers allow. Nested folds need distinct names."""
    size = fold_size(node)
    held = math.prod(digit.size for digit in digits_of(at) if digit.level is Level.REGISTER)
    room = max(SERIAL_TILE // held, 4 if node.op is Op.DOT else 1)
    unroll = size if size <= min(room + 1, 16) else max(n for n in range(1, min(room, 8) + 1) if size % n == 0)
    if unroll == 1 and room >= UNEVEN_UNROLL and size in folded_dims(node) and size > UNEVEN_UNROLL:
        unroll = UNEVEN_UNROLL  # Guards in the last step cost less than waiting for each load in turn.
    return Axis((loop_digit(f"{name}_step", ceil_div(size, unroll)), register_digit(f"{name}_unroll", unroll)), size)


@frozen
class Matmul:
    """A dot or a convolution as `batch` products of an m-by-k and a k-by-n matrix."""

    node: Instruction
    batch: int
    m: int
    n: int
    k: int
    swapped: bool = False  # Whether it computes the transpose, with the second operand on the left.
    images_minor: bool = False  # Whether a convolution's rows go through all images before the next pixel.

    @staticmethod
    @memo
    def of(node: Instruction) -> "Matmul":
        if isinstance(conv := node.attrs, Convolution):
            groups = conv.feature_group_count * conv.batch_group_count
            features = node.shape.dims[conv.dim_labels.result[1]]
            return Matmul(node, groups, node.shape.size // features, features // groups, fold_size(node))
        batch, m, n = map(math.prod, _dot_result_dims(node))
        return Matmul(node, batch, m, n, fold_size(node))

    def transposed(self) -> "Matmul":
        return Matmul(self.node, self.batch, self.n, self.m, self.k, not self.swapped, self.images_minor)

    @memo
    def result_index(self, batch: Expr, row: Expr, column: Expr) -> Index:
        if self.swapped:
            return self.transposed().result_index(batch, column, row)
        if isinstance(conv := self.node.attrs, Convolution):
            dims, (image, feature, *_) = self.node.shape.dims, conv.dim_labels.result
            order = sorted(set(range(len(dims))) - {feature}, key=lambda d: (self.images_minor and d == image, d))
            at = dict(zip(order, delinearize(row, tuple(dims[d] for d in order))))
            at[feature] = batch * self.n + column
            return tuple(at[d] for d in range(len(dims)))
        parts = map(delinearize, (batch, row, column), _dot_result_dims(self.node))
        return tuple(i for part in parts for i in part)

    def column_of(self, at: Index) -> Expr:
        """The inverse of `result_index`, where the columns are the result's last dimensions."""
        return linearize(at, self.node.shape.dims) % self.n

    def left(self, batch: Expr, row: Expr, position: Expr) -> Access:
        return fold_accesses(self.node, self.result_index(batch, row, ZERO), position)[self.swapped]

    def right(self, batch: Expr, column: Expr, position: Expr) -> Access:
        return self.transposed().left(batch, column, position)


@memo
def _dot_result_dims(node: Instruction) -> tuple[tuple[int, ...], ...]:
    dot, dims = node.attrs_as(Dot), node.shape.dims
    batch_end, rows_end = len(dot.lhs_batch_dims), node.operands[0].shape.rank - len(dot.lhs_contracting_dims)
    return dims[:batch_end], dims[batch_end:rows_end], dims[rows_end:]


@memo
def kept_minor_size(node: Instruction) -> int:
    """How many neighbouring result elements read neighbouring memory: 1 if the fold itself runs along memory."""
    dims = node.operands[0].shape.dims
    match node.attrs:
        case Dims(reduced):
            return math.prod(dims[max((d + 1 for d in reduced if dims[d] > 1), default=len(dims)) :])
        case Windowed(window):
            return math.prod(result_dims(node)[max((d + 1 for d, w in enumerate(window) if w.size > 1), default=0) :])
        case Dot() as dot:
            _, rows, columns = map(math.prod, _dot_result_dims(node))
            side = columns >= rows
            dims = node.operands[side].shape.dims
            minor = max((d for d, size in enumerate(dims) if size > 1), default=None)
            contracted = dot.rhs_contracting_dims if side else dot.lhs_contracting_dims
            return 1 if minor in contracted else max(rows, columns)
        case Convolution(labels) if labels.result[1] == labels.rhs[0] == len(dims) - 1:
            return node.shape.dims[-1]
    return 1


def accumulator_types(node: Instruction) -> tuple[DType, ...]:
    """Sums of narrow floats accumulate in f32, and no product is narrower than its operands."""
    types = tuple(leaf.dtype for leaf in node.shape.arrays())
    if node.op.kind is Kind.CONTRACTION:
        operand = node.operands[0].shape.dtype
        if operand.family is types[0].family and operand.bits > types[0].bits:
            types = (operand,)
    elif reducer_op(node.calls[0]) is not Op.ADD:
        return types
    return (DType.F32,) if types[0].is_float and types[0].bits < 32 else types


def identity(node: Instruction) -> float | int | complex | None:
    """The value that changes nothing when folded in, where the reducer is one that we know."""
    dtype = accumulator_types(node)[0]
    if node.op.kind is Kind.CONTRACTION:
        return 0
    lowest = -(1 << dtype.bits - 1) if dtype.is_signed else 0
    highest = lowest + (1 << dtype.bits) - 1
    match reducer_op(node.calls[0]):
        case Op.ADD:
            return complex(-0.0, -0.0) if dtype.is_complex else -0.0 if dtype.is_float else 0
        case _ if dtype.is_complex or (dtype.is_float and dtype.bits < 16):
            return None
        case Op.MULTIPLY:
            return 1
        case Op.MAXIMUM:
            return -math.inf if dtype.is_float else lowest
        case Op.MINIMUM:
            return math.inf if dtype.is_float else highest
        case Op.AND:
            return -1 if dtype.is_signed else highest
        case Op.OR | Op.XOR:
            return 0
    return None
