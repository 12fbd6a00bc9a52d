"""Constructors of instructions, which infer the shape and check the operands.

New instructions have no name until `inherit` gives them one. A constructor whose work is nothing, such as a reshape
to the same dimensions, returns its operand. `hlocc.ir.term` puts operators on top of these.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hlocc.ir import attrs
from hlocc.ir.attrs import NO_ATTRS, Attrs, PadDim, WindowDim
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.inference import infer
from hlocc.ir.ops import Op
from hlocc.ir.queries import with_trip_count
from hlocc.ir.shapes import TOKEN, Shape

Nodes = Sequence[Instruction]


def make(
    op: Op,
    operands: Iterable[Instruction],
    attrs: Attrs = NO_ATTRS,
    *,
    calls: Iterable[Computation] = (),
    like: Shape = TOKEN,
) -> Instruction:
    """Any instruction. `like` supplies what the operands leave open about the result's shape."""
    operands, calls = tuple(operands), tuple(calls)
    shape = infer(draft := Instruction(op, operands, attrs, shape=like, calls=calls))
    return draft if shape is like else Instruction(op, operands, attrs, shape=shape, calls=calls)


def inherit(replacement: Instruction, original: Instruction) -> Instruction:
    """Give the replacement, and the nameless instructions behind it, the original's name, span and metadata.

    Labels are filled in place, once: they mean nothing, and copies would undo the sharing in the graph.
    """

    def nameless(node: Instruction) -> list[Instruction]:
        parts = node.operands
        for callee in node.calls:
            parts += () if callee.root.name else callee.instructions
        return [part for part in parts if not part.name]

    if replacement.name or not original.name:
        return replacement
    stem = original.name.partition(".")[0]
    metadata = tuple(pair for pair in original.extras if pair[0] == "metadata")
    for node in post_order([replacement], nameless):
        name = original.name if node is replacement or not stem else f"{stem}.{node.op}"
        extras = node.extras + metadata if node.extra("metadata") is None else node.extras
        node.label_once(name, node.span or original.span, extras)
    return replacement


# Sources.


def parameter(number: int, shape: Shape, name: str = "") -> Instruction:
    return Instruction(Op.PARAMETER, (), attrs.Parameter(number), shape=shape, name=name or f"p{number}")


def constant(value: Any, dtype: DType) -> Instruction:
    """A constant of a number, a nested list or an array, cast as NumPy casts."""
    array = np.asarray(value).astype(dtype.numpy)
    array.flags.writeable = False
    return Instruction(Op.CONSTANT, (), attrs.Literal((array,)), shape=Shape(dtype, array.shape))


def full(value: Any, shape: Shape) -> Instruction:
    return broadcast(constant(value, shape.dtype), shape.dims)


def iota(shape: Shape, dimension: int) -> Instruction:
    return make(Op.IOTA, (), attrs.Iota(dimension), like=shape.with_dims(shape.dims))


# Elementwise operations.


def elementwise(op: Op, *operands: Instruction, attrs: Attrs = NO_ATTRS) -> Instruction:
    """Scalars among the operands are broadcast."""
    dims = max((operand.shape.dims for operand in operands), key=len)
    return make(op, (x if x.shape.dims else broadcast(x, dims) for x in operands), attrs)


def compare(direction: str, a: Instruction, b: Instruction, *, total_order: bool = False) -> Instruction:
    return elementwise(Op.COMPARE, a, b, attrs=attrs.Comparison(direction, total_order))


def select(flag: Instruction, on_true: Instruction, on_false: Instruction) -> Instruction:
    return elementwise(Op.SELECT, flag, on_true, on_false)


def convert(x: Instruction, dtype: DType) -> Instruction:
    return x if x.shape.dtype is dtype else make(Op.CONVERT, [x], like=Shape(dtype))


def bitcast_convert(x: Instruction, dtype: DType) -> Instruction:
    return x if x.shape.dtype is dtype else make(Op.BITCAST_CONVERT, [x], like=Shape(dtype))


# Data movement.


def broadcast(x: Instruction, dims: Iterable[int], dimensions: Iterable[int] = ()) -> Instruction:
    """An array of sizes `dims`, in which `dimensions` are the operand's."""
    dims, dimensions = tuple(dims), tuple(dimensions)
    if dims == x.shape.dims and dimensions == tuple(range(len(dims))):
        return x
    return make(Op.BROADCAST, [x], attrs.Dims(dimensions), like=x.shape.with_dims(dims))


def reshape(x: Instruction, dims: Iterable[int]) -> Instruction:
    shape = x.shape.with_dims(dims)
    return x if shape.dims == x.shape.dims else make(Op.RESHAPE, [x], like=shape)


def transpose(x: Instruction, order: Iterable[int]) -> Instruction:
    order = tuple(order)
    return x if order == tuple(range(x.shape.rank)) else make(Op.TRANSPOSE, [x], attrs.Dims(order))


def reverse(x: Instruction, dimensions: Iterable[int]) -> Instruction:
    dimensions = tuple(dimensions)
    return make(Op.REVERSE, [x], attrs.Dims(dimensions)) if dimensions else x


def slice(x: Instruction, ranges: Iterable[range]) -> Instruction:
    ranges = tuple(ranges)
    return x if ranges == tuple(map(range, x.shape.dims)) else make(Op.SLICE, [x], attrs.Slice(ranges))


def slice_along(x: Instruction, axis: int, start: int, stop: int, step: int = 1) -> Instruction:
    return slice(x, (range(start, stop, step) if d == axis else range(n) for d, n in enumerate(x.shape.dims)))


def pad(x: Instruction, fill: Instruction, padding: Iterable[PadDim]) -> Instruction:
    padding = tuple(padding)
    return x if padding == (PadDim(),) * x.shape.rank else make(Op.PAD, [x, fill], attrs.Padding(padding))


def pad_along(
    x: Instruction, fill: Instruction, axis: int, low: int = 0, high: int = 0, interior: int = 0
) -> Instruction:
    return pad(x, fill, (PadDim(low, high, interior) if d == axis else PadDim() for d in range(x.shape.rank)))


def zero_padded(x: Instruction, axis: int, low: int = 0, high: int = 0) -> Instruction:
    return pad_along(x, constant(0, x.shape.dtype), axis, low, high)


def concatenate(parts: Nodes, axis: int) -> Instruction:
    return parts[0] if len(parts) == 1 else make(Op.CONCATENATE, parts, attrs.Dims((axis,)))


def dynamic_slice(x: Instruction, starts: Nodes, sizes: Iterable[int]) -> Instruction:
    return make(Op.DYNAMIC_SLICE, [x, *starts], attrs.DynamicSlice(tuple(sizes)))


def dynamic_update_slice(x: Instruction, update: Instruction, starts: Nodes) -> Instruction:
    return make(Op.DYNAMIC_UPDATE_SLICE, [x, update, *starts])


def gather(x: Instruction, indices: Instruction, numbers: attrs.Gather) -> Instruction:
    return make(Op.GATHER, [x, indices], numbers)


def take(x: Instruction, indices: Instruction, axis: int) -> Instruction:
    """As `numpy.take`, with the indices clamped."""
    rank, count = x.shape.rank, indices.shape.rank
    offsets = (*range(axis), *range(axis + count, rank + count - 1))
    sizes = tuple(1 if d == axis else size for d, size in enumerate(x.shape.dims))
    return gather(x, indices, attrs.Gather(offsets, (axis,), (axis,), count, sizes))


def scatter(
    targets: Nodes, indices: Instruction, updates: Nodes, numbers: attrs.Scatter, combiner: Computation
) -> Instruction:
    return make(Op.SCATTER, [*targets, indices, *updates], numbers, calls=[combiner])


# Computations, and the operations that apply them.


def computation(name: str, shapes: Iterable[Shape], body: Callable[..., Instruction]) -> Computation:
    """The computation whose root `body` builds from parameters of these shapes."""
    parameters = [parameter(number, shape) for number, shape in enumerate(shapes)]
    return Computation.of(name, parameters, body(*parameters))


def extracted(name: str, parameters: Nodes, root: Instruction) -> Computation:
    """A copy of what computes `root` from these parameters alone, which are numbered afresh."""
    new = {old: parameter(number, old.shape) for number, old in enumerate(parameters)}
    for node in post_order([root], lambda node: node.operands):
        if node not in new:
            new[node] = node.replace(operands=tuple(new[operand] for operand in node.operands))
    return Computation.of(name, [new[old] for old in parameters], new[root])


def reducer(op: Op, dtype: DType) -> Computation:
    """The computation that applies a binary operation to two scalars."""
    return computation(f"{op}_{dtype}", [Shape(dtype)] * 2, lambda a, b: elementwise(op, a, b))


def _several(nodes: Instruction | Nodes) -> Nodes:
    return [nodes] if isinstance(nodes, Instruction) else nodes


def reduce(
    inputs: Instruction | Nodes, initial: Instruction | Nodes, dimensions: Iterable[int], combiner: Computation
) -> Instruction:
    return make(Op.REDUCE, [*_several(inputs), *_several(initial)], attrs.Dims(tuple(dimensions)), calls=[combiner])


def reduce_sum(x: Instruction, dimensions: Iterable[int]) -> Instruction:
    return reduce(x, constant(0, x.shape.dtype), dimensions, reducer(Op.ADD, x.shape.dtype))


def reduce_window(
    inputs: Instruction | Nodes, initial: Instruction | Nodes, window: Iterable[WindowDim], combiner: Computation
) -> Instruction:
    operands = [*_several(inputs), *_several(initial)]
    return make(Op.REDUCE_WINDOW, operands, attrs.Windowed(tuple(window)), calls=[combiner])


def sort(operands: Nodes, axis: int, comparator: Computation, *, stable: bool = True) -> Instruction:
    return make(Op.SORT, operands, attrs.Sort((axis,), stable), calls=[comparator])


def dot(lhs: Instruction, rhs: Instruction, numbers: attrs.Dot, dtype: DType | None = None) -> Instruction:
    return make(Op.DOT, [lhs, rhs], numbers, like=Shape(dtype or lhs.shape.dtype))


def convolution(
    lhs: Instruction, rhs: Instruction, numbers: attrs.Convolution, dtype: DType | None = None
) -> Instruction:
    return make(Op.CONVOLUTION, [lhs, rhs], numbers, like=Shape(dtype or lhs.shape.dtype))


def fusion(operands: Nodes, body: Computation, record: attrs.Fusion | None = None) -> Instruction:
    return make(Op.FUSION, operands, record or attrs.Fusion(), calls=[body])


# Tuples and control flow.


def tuple_(parts: Iterable[Instruction]) -> Instruction:
    return make(Op.TUPLE, parts)


def element(x: Instruction, index: int) -> Instruction:
    return x.operands[index] if x.op is Op.TUPLE else make(Op.GET_TUPLE_ELEMENT, [x], attrs.TupleIndex(index))


def elements(x: Instruction) -> list[Instruction]:
    """The elements of a tuple, or else the value alone."""
    return [element(x, index) for index in range(len(x.shape.elements))] if x.shape.is_tuple else [x]


def one_or_tuple(parts: Nodes) -> Instruction:
    return parts[0] if len(parts) == 1 else tuple_(parts)


def leaves(x: Instruction) -> list[Instruction]:
    """The parts that are not tuples, depth first."""
    return [leaf for part in elements(x) for leaf in leaves(part)] if x.shape.is_tuple else [x]


def from_leaves(shape: Shape, parts: Iterable[Instruction]) -> Instruction:
    """The parts, nested in tuples as the shape's leaves are."""
    parts = iter(parts)
    return tuple_([from_leaves(inner, parts) for inner in shape.elements]) if shape.is_tuple else next(parts)


def token(*earlier: Instruction) -> Instruction:
    return make(Op.AFTER_ALL, earlier)


def while_(state: Instruction, condition: Computation, body: Computation) -> Instruction:
    return make(Op.WHILE, [state], calls=[condition, body])


def conditional(selector: Instruction, arguments: Nodes, branches: Sequence[Computation]) -> Instruction:
    return make(Op.CONDITIONAL, [selector, *arguments], calls=branches)


def for_loop(name: str, count: int, initial: Nodes, step: Callable[..., Nodes]) -> list[Instruction]:
    """The values after `values = step(i, *values)` for each s32 `i` below `count`. `step` sees nothing else."""

    def unfinished(state: Instruction) -> Instruction:
        return compare("LT", element(state, 0), constant(count, DType.S32))

    def advance(state: Instruction) -> Instruction:
        i, *values = elements(state)
        return tuple_([elementwise(Op.ADD, i, constant(1, DType.S32)), *step(i, *values)])

    start = tuple_([constant(0, DType.S32), *initial])
    condition = computation(f"{name}_condition", [start.shape], unfinished)
    loop = while_(start, condition, computation(f"{name}_body", [start.shape], advance))
    return elements(with_trip_count(loop, count))[1:]
