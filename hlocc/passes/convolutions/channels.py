"""Channels go last in memory, and are padded to whole vectors, so that a tile of an image is copied and not gathered.

An image's channels are its features, except in a filter's gradient, where they are its batch and the sum runs over the
images. The new layout is kept through the operations that follow, so a network is transposed only at its ends.
"""

import math
from dataclasses import replace

from hlocc.index.digits import ceil_div
from hlocc.index.folds import Matmul
from hlocc.ir import build
from hlocc.ir.attrs import Convolution, DimLabels, Dims, Ints, PadDim, Windowed
from hlocc.ir.dimensions import inverse, is_rising, others
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.kernel.storage import VECTOR_BYTES
from hlocc.options import Options
from hlocc.tiling.cost import ideal_us
from hlocc.tiling.products.planner import on_tensor_cores
from hlocc.tiling.products.pricing import lone_problem
from hlocc.tiling.products.problem import NARROW_COLUMNS
from hlocc.tiling.region import Region

COPY_BYTES = (16, 8, 4)  # That cp.async can move.
MOST_PADDING = 4 / 3
GATHER_INSTRUCTIONS = 20  # For an element of a tile, with its index and its guards. Machine code has 15 to 35.


class ChannelsLast:
    """Rewrites the instructions of one computation, operands first."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._restoring: set[Instruction] = set()  # The transposes back to the layout that the program has.
        self._arranged: dict[tuple[Instruction, Ints], Instruction] = {}
        self._paddings: dict[tuple[Instruction, tuple[PadDim, ...]], Instruction] = {}

    def rewrite(self, node: Instruction) -> Instruction | None:
        if node.op is Op.CONVOLUTION:
            return self._convolution(node)
        restoring = next((operand for operand in node.operands if operand in self._restoring), None)
        return restoring and self._before(node, inverse(restoring.attrs_as(Dims).dimensions))

    def _convolution(self, node: Instruction) -> Instruction | None:
        conv, (image, weights) = node.attrs_as(Convolution), node.operands
        labels, is_gradient = conv.dim_labels, _is_filter_gradient(node)
        (batch, feature, *places), (output, input_, *taps) = labels.lhs, labels.rhs
        if is_gradient:
            orders = [(feature, *places, batch), (input_, *taps, output), (*labels.result[2:], *labels.result[:2])]
        else:
            orders = [
                (batch, *places, feature),
                (output, *taps, input_),
                (*labels.result[:1], *labels.result[2:], labels.result[1]),
            ]
            if max(taps, default=-1) < input_:
                orders[1] = tuple(range(weights.shape.rank))
        channels = image.shape.dims[orders[0][-1]]
        is_grouped = conv.feature_group_count * conv.batch_group_count > 1
        padding = 0 if is_grouped else _whole_vectors(channels, image.shape.dtype.bytes) - channels
        if (not padding and all(map(is_rising, orders))) or not self._pays(node, channels + padding):
            return None

        labels = DimLabels(
            *(_renumbered(roles, order) for roles, order in zip((labels.lhs, labels.rhs, labels.result), orders))
        )
        margins = [PadDim()] * len(conv.window)
        if padding and on_tensor_cores(Region.of_nodes((node,)), node, self.options):
            margins = _margins(node)  # The image is copied anyway, and with its margins a tile needs no guards.
        window = (
            replace(dim, pad_low=dim.pad_low - margin.low, pad_high=dim.pad_high - margin.high)
            for dim, margin in zip(conv.window, margins)
        )
        conv = replace(conv, dim_labels=labels, window=tuple(window))
        image = self._padded(self._arrange(image, orders[0]), (PadDim(), *margins, PadDim(0, padding)))
        weights = self._arrange(weights, orders[1])
        if not is_gradient:
            weights = build.zero_padded(weights, labels.rhs[1], high=padding)
        result = build.convolution(image, weights, conv, node.shape.dtype)
        if is_gradient and padding:
            result = build.slice_along(result, labels.result[0], 0, channels)
        return self._restored(result, orders[2])

    def _pays(self, node: Instruction, channels: int) -> bool:
        """Whether the elements that tiles would gather take longer than copies of the operands."""
        if node.any_operand(self._restoring.__contains__):
            return True
        if not on_tensor_cores(Region.of_nodes((node,)), node, self.options):
            return False
        conv, matmul, target = node.attrs_as(Convolution), Matmul.of(node), self.options.target
        instructions = GATHER_INSTRUCTIONS * matmul.batch * matmul.m * matmul.k * ceil_div(matmul.n, NARROW_COLUMNS)
        if instructions / (target.scalar_flops_per_us / 2) < ideal_us(2 * node.operands[0].shape.bytes, 0, target):
            return False
        problem = lone_problem(node, self.options)
        assert problem
        vector = math.gcd(channels // (conv.feature_group_count * conv.batch_group_count), VECTOR_BYTES)
        return any(
            feed.vector < vector and feed.vector * feed.dtype.bytes < VECTOR_BYTES // 2 for feed in problem.feeds
        )

    def _arrange(self, x: Instruction, order: Ints) -> Instruction:
        """A convolution and its filter's gradient share one copy of the image."""
        if (key := (x, order)) not in self._arranged:
            if x in self._restoring:
                x, order = x.operands[0], tuple(x.attrs_as(Dims).dimensions[d] for d in order)
            elif x.op is Op.BROADCAST and is_rising(kept := _renumbered(x.attrs_as(Dims).dimensions, order)):
                x, order = build.broadcast(x.operands[0], (x.shape.dims[d] for d in order), kept), tuple(sorted(order))
            self._arranged[key] = build.transpose(x, order)
        return self._arranged[key]

    def _padded(self, x: Instruction, padding: tuple[PadDim, ...]) -> Instruction:
        return self._paddings.setdefault((x, padding), build.pad(x, build.constant(0, x.shape.dtype), padding))

    def _restored(self, x: Instruction, order: Ints) -> Instruction:
        if (restored := build.transpose(x, inverse(order))) is not x:
            self._restoring.add(restored)
        return restored

    def _before(self, node: Instruction, order: Ints) -> Instruction | None:
        """The operation on arrays whose dimensions are in that order, and then the transpose."""
        if not all(x in self._restoring or x.op is Op.BROADCAST or not x.shape.dims for x in node.operands):
            return None
        attrs = node.attrs
        match node.op, attrs:
            case op, _ if op.kind is Kind.ELEMENTWISE:
                pass
            case Op.REDUCE_WINDOW, Windowed(window) if node.shape.is_array:
                attrs = Windowed(tuple(window[d] for d in order))
            case Op.CONCATENATE, Dims(axes):
                attrs = Dims(_renumbered(axes, order))
            case Op.REDUCE, Dims(axes) if is_rising(_renumbered(others(len(order), axes), order)):
                attrs = Dims(tuple(sorted(_renumbered(axes, order))))
            case _:
                return None
        operands = [self._arrange(x, order) if x.shape.dims else x for x in node.operands]
        result = build.make(node.op, operands, attrs, calls=node.calls, like=node.shape)
        return result if node.op is Op.REDUCE else self._restored(result, order)


def _is_filter_gradient(node: Instruction) -> bool:
    conv, image = node.attrs_as(Convolution), node.operands[0]
    batch, feature, *_ = conv.dim_labels.lhs
    if image.shape.rank - 1 in (batch, feature):
        return batch > feature
    results = math.prod(node.shape.dims[d] for d in conv.dim_labels.result[2:])
    return batch > feature and math.prod(dim.size for dim in conv.window) > results


def _margins(node: Instruction) -> list[PadDim]:
    """The padding that windows reach, which is the same for a convolution and its filter's gradient."""
    conv, image = node.attrs_as(Convolution), node.operands[0]
    margins = []
    for dim, axis, result_axis in zip(conv.window, conv.dim_labels.lhs[2:], conv.dim_labels.result[2:]):
        reach = (node.shape.dims[result_axis] - 1) * dim.stride + (dim.size - 1) * dim.window_dilation + 1
        low, high = max(dim.pad_low, 0), max(reach - dim.pad_low - image.shape.dims[axis], 0)
        is_narrow = low + high <= (MOST_PADDING - 1) * image.shape.dims[axis]
        margins.append(PadDim(low, high) if is_narrow and dim.base_dilation == 1 else PadDim())
    return margins


def _whole_vectors(channels: int, width: int) -> int:
    """The channels with as much padding as is worth its work."""
    vectors = (max(size // width, 1) for size in COPY_BYTES)
    sizes = (ceil_div(channels, vector) * vector for vector in vectors)
    return next((size for size in sizes if size <= MOST_PADDING * channels), channels)


def _renumbered(dimensions: Ints, order: Ints) -> Ints:
    return tuple(order.index(d) for d in dimensions)
