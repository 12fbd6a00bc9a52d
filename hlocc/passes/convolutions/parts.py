"""Split-K for convolutions: the sum is cut into parts, each of which is a batch group."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hlocc.index.digits import ceil_div, divisors
from hlocc.index.folds import TILE_DEPTH, accumulator_types, has_images_minor
from hlocc.ir import build
from hlocc.ir.attrs import Convolution, Gather, WindowDim
from hlocc.ir.dimensions import others
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.passes.convolutions.axes import absorbed, split

ALIGNMENT = 8  # Of parts of a minor dimension, so that vectors stay whole.
WORTH_EDGES = 8  # Fewer further parts are not worth the launches for the taps that meet padding.


def split_convolution(
    node: Instruction, wanted: int, multiplies_padding: bool
) -> tuple[Instruction, Instruction] | None:
    """The convolution of all the parts, and their sum.

    The input features are cut first. In a filter's gradient they are the images, and where those are too few, or where
    a tile takes one pixel of them all, the window is cut. Tensor cores multiply padding as zeros, and other kernels
    skip it, which differs where a weight is not finite. The parts must do as the whole would.
    """
    if node.attrs_as(Convolution).feature_group_count > 1:
        return None
    whole = partial = _widened(node)
    if multiplies_padding and (features := even_cuts(node).get(wanted)):
        partial = _with_features_cut(partial, features)
    elif not has_images_minor(node):
        partial = _with_features_cut(partial, wanted)
    wanted_of_each = wanted * whole.shape.size // partial.shape.size
    rests: list[Instruction] = []
    if multiplies_padding or partial is whole or wanted_of_each > WORTH_EDGES:
        partial, *rests = _with_window_cut(partial, wanted_of_each, multiplies_padding)
    if partial is whole:
        return split_by_features(node, wanted)
    return partial, _total([partial, *rests], node)


def even_cuts(node: Instruction) -> dict[int, int]:
    """The counts of parts that leave nothing over on tensor cores, each with how many of them the features make."""
    conv, (image, weights) = node.attrs_as(Convolution), node.operands
    labels = conv.dim_labels
    features = _units(image, labels.lhs[1])
    if has_images_minor(node):
        features = image.shape.dims[labels.lhs[1]] // TILE_DEPTH
    taps = [_units(weights, axis) for axis in sorted(labels.rhs[2 + d] for d in _plain_dims(conv))]
    rows = next((count for count in taps if count > 1), 1)
    return {a * b: a for a in divisors(features) for b in divisors(rows)}


def _units(x: Instruction, axis: int) -> int:
    """Into how many equal parts at most the axis can be cut."""
    length = x.shape.dims[axis]
    if axis < x.shape.rank - 1:
        return length
    return 1 if length % ALIGNMENT else length // ALIGNMENT


def _plain_dims(conv: Convolution) -> list[int]:
    return [d for d, dim in enumerate(conv.window) if dim.base_dilation == 1 and not dim.reversed]


def split_by_features(node: Instruction, wanted: int) -> tuple[Instruction, Instruction] | None:
    """As `split_convolution`, but never by the window. The first release's tuning records hold such parts."""
    whole = _widened(node)
    if node.attrs_as(Convolution).feature_group_count > 1 or (partial := _with_features_cut(whole, wanted)) is whole:
        return None
    return partial, _total([partial], node)


def _widened(node: Instruction) -> Instruction:
    image, weights = node.operands
    return build.convolution(image, weights, node.attrs_as(Convolution), accumulator_types(node)[0])


def _total(partials: Sequence[Instruction], whole: Instruction) -> Instruction:
    total = _sum(partials[0], whole)
    for partial in partials[1:]:
        total = build.elementwise(Op.ADD, total, _sum(partial, whole))
    return build.convert(total, whole.shape.dtype)


def _sum(partial: Instruction, whole: Instruction) -> Instruction:
    axis = whole.attrs_as(Convolution).dim_labels.result[1]
    if (parts := partial.shape.size // whole.shape.size) == 1:
        return partial
    return build.reduce_sum(split(partial, axis, [parts, whole.shape.dims[axis]]), [axis])


def _even_part(length: int, wanted: int, alignment: int) -> int | None:
    """The length of aligned parts that leave nothing over, and are about as many as wanted."""
    unit = math.gcd(alignment, length)
    counts = [n for n in range(max(wanted // 2, 2), 2 * wanted + 1) if length % (n * unit) == 0]
    return length // min(counts, key=lambda n: abs(n - wanted)) if counts else None


def _with_features_cut(node: Instruction, wanted: int) -> Instruction:
    conv, (image, weights) = node.attrs_as(Convolution), node.operands
    (batch, feature, *_), (output, input_, *_) = conv.dim_labels.lhs, conv.dim_labels.rhs
    length, alignment = image.shape.dims[feature], ALIGNMENT if feature == image.shape.rank - 1 else 1
    if (wanted := min(wanted, length // alignment)) < 2:
        return node
    each = _even_part(length, wanted, alignment) or ceil_div(length, wanted * alignment) * alignment
    parts = ceil_div(length, each)

    def grouped(x: Instruction, folded: int, kept: int) -> Instruction:
        return absorbed(
            split(build.zero_padded(x, folded, high=parts * each - length), folded, [parts, each]), folded, kept
        )

    conv = replace(conv, batch_group_count=parts * conv.batch_group_count)
    return build.convolution(grouped(image, feature, batch), grouped(weights, input_, output), conv, node.shape.dtype)


def _with_window_cut(node: Instruction, wanted: int, multiplies_padding: bool) -> list[Instruction]:
    """And convolutions with the taps that are left over: zeros to fill a last part could meet an infinite element."""
    conv, (image, weights) = node.attrs_as(Convolution), node.operands
    labels = conv.dim_labels
    d = max(_plain_dims(conv), key=lambda d: (min(conv.window[d].size, wanted), -labels.rhs[2 + d]), default=None)
    if d is None:
        return [node]
    dim, image_axis, filter_axis = conv.window[d], labels.lhs[2 + d], labels.rhs[2 + d]
    step, slide = dim.window_dilation, (node.shape.dims[labels.result[2 + d]] - 1) * dim.stride
    first, end = 0, dim.size
    if not multiplies_padding:
        first = max(ceil_div(dim.pad_low, step), 0)
        end = min(ceil_div(dim.pad_low + image.shape.dims[image_axis] - slide, step), end)
    alignment = ALIGNMENT if filter_axis == weights.shape.rank - 1 else 1
    if (wanted := min(wanted, (end - first) // alignment)) < 2:
        return [node]
    each = _even_part(end - first, wanted, alignment) or (end - first) // (wanted * alignment) * alignment
    parts = (end - first) // each
    end = first + parts * each

    def convolved(image: Instruction, weights: Instruction, dim: WindowDim, groups: int) -> Instruction:
        window = *conv.window[:d], dim, *conv.window[d + 1 :]
        record = replace(conv, window=window, batch_group_count=groups * conv.batch_group_count)
        return build.convolution(image, weights, record, node.shape.dtype)

    def left_over(start: int, stop: int) -> Instruction:
        low, high = dim.pad_low - start * step, dim.pad_high - (dim.size - stop) * step
        taps = build.slice_along(weights, filter_axis, start, stop)
        return convolved(image, taps, replace(dim, size=stop - start, pad_low=low, pad_high=high), 1)

    padded = build.zero_padded(image, image_axis, dim.pad_low - first * step, max(dim.pad_high, 0))
    frames = _frames(padded, image_axis, parts, each * step, slide + (each - 1) * step + 1)
    taps = split(build.slice_along(weights, filter_axis, first, end), filter_axis, [parts, each])
    images, filters = absorbed(frames, image_axis, labels.lhs[0]), absorbed(taps, filter_axis, labels.rhs[0])
    partial = convolved(images, filters, replace(dim, size=each, pad_low=0, pad_high=0), parts)
    return [partial, *(left_over(start, stop) for start, stop in ((0, first), (end, dim.size)) if start < stop)]


def _frames(x: Instruction, axis: int, count: int, step: int, length: int) -> Instruction:
    """With two dimensions in place of the axis: frames, which may overlap, and their elements."""
    end = (count - 1) * step + 1
    starts = build.slice_along(build.iota(Shape(DType.S32, (end,)), 0), 0, 0, end, step)
    sizes = tuple(length if d == axis else size for d, size in enumerate(x.shape.dims))
    return build.gather(x, starts, Gather(others(x.shape.rank + 1, [axis]), (), (axis,), 1, sizes))
