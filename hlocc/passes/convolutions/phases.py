"""A transposed convolution as plain ones, which never meet the holes that `lhs_dilate` puts in the image.

Results that are a period apart are a *phase*: the same few taps of the filter meet elements there. So each phase is a
convolution with those taps, and the result interleaves them. Neighbouring phases that read the same elements are one
convolution with more features. No tap is added to even them out, since zero times an infinite element would be NaN.
"""

import math
from dataclasses import replace

from hlocc.index.digits import ceil_div
from hlocc.ir import build
from hlocc.ir.attrs import Convolution, WindowDim
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.passes.convolutions.axes import absorbed, released, split
from hlocc.support.frozen import frozen

MOST_CONVOLUTIONS = 27  # Each is a launch. An ordinary window makes one or two in each dimension.


@frozen
class PhaseRun:
    """Neighbouring phases that read the same elements. Each one's taps come just before those of the one before it."""

    phases: int
    taps: int  # Of each phase.
    first_tap: int = 0  # Of the last phase.
    first_element: int = 0  # That the first result of each phase reads. It may lie in the padding.


@frozen
class Phases:
    """Of one spatial dimension."""

    early: int  # The first phase starts so many results before the first that is wanted.
    runs: tuple[PhaseRun, ...]

    @staticmethod
    def of(dim: WindowDim) -> "Phases":
        plain = Phases(0, _runs(dim, 0))
        # The last run and the first may be one, once the period starts with it.
        early = plain.runs[-1].phases
        return min(plain, Phases(early, _runs(dim, early)), key=lambda phases: phases.convolutions)

    @property
    def convolutions(self) -> int:
        return sum(run.taps > 0 for run in self.runs)


def _period(dim: WindowDim) -> int:
    return dim.base_dilation // math.gcd(dim.stride, dim.base_dilation)


def _tap_step(dim: WindowDim) -> int:
    """Between the taps of one phase."""
    return dim.base_dilation // math.gcd(dim.window_dilation, dim.base_dilation)


def _runs(dim: WindowDim, early: int) -> tuple[PhaseRun, ...]:
    first_taps = {tap * dim.window_dilation % dim.base_dilation: tap for tap in range(min(_tap_step(dim), dim.size))}
    runs: list[PhaseRun] = []
    for result in range(-early, _period(dim) - early):
        start = result * dim.stride - dim.pad_low
        run = PhaseRun(1, 0)
        if (tap := first_taps.get(-start % dim.base_dilation)) is not None:
            taps = ceil_div(dim.size - tap, _tap_step(dim))
            run = PhaseRun(1, taps, tap, (start + tap * dim.window_dilation) // dim.base_dilation)
        if runs and _continues(runs[-1], run):
            run = replace(run, phases=runs.pop().phases + 1)
        runs.append(run)
    return tuple(runs)


def _continues(run: PhaseRun, phase: PhaseRun) -> bool:
    is_alike = (run.taps, run.first_element) == (phase.taps, phase.first_element)
    return is_alike and (run.taps == 0 or run.first_tap == phase.first_tap + 1)


def by_phases(node: Instruction) -> Instruction | None:
    """It reorders the sums."""
    (image, weights), conv = node.operands, node.attrs_as(Convolution)
    phases = {d: Phases.of(dim) for d, dim in enumerate(conv.window) if dim.base_dilation > 1}
    if not phases or math.prod(each.convolutions for each in phases.values()) > MOST_CONVOLUTIONS:
        return None
    if not all(each.convolutions for each in phases.values()):
        return build.full(0, node.shape)
    weights = build.reverse(weights, (conv.dim_labels.rhs[2 + d] for d in phases if conv.window[d].reversed))
    counts = [node.shape.dims[axis] for axis in conv.dim_labels.result[2:]]
    return _interleaved(image, weights, conv, node.shape.dtype, [(d, each, counts[d]) for d, each in phases.items()])


def _interleaved(
    image: Instruction, weights: Instruction, conv: Convolution, dtype: DType, pending: list[tuple[int, Phases, int]]
) -> Instruction:
    """`pending` has the spatial dimensions that still have holes, each with its phases and its number of results."""
    if not pending:
        return build.convolution(image, weights, conv, dtype)
    (d, phases, wanted), *rest = pending
    dim, labels, groups = conv.window[d], conv.dim_labels, conv.feature_group_count * conv.batch_group_count
    axis, count = labels.result[2 + d], ceil_div(phases.early + wanted, _period(dim))

    parts: dict[int, Instruction] = {}
    for number, run in enumerate(phases.runs):
        if run.taps:
            window = (
                *conv.window[:d],
                _window(dim, run, count, image.shape.dims[labels.lhs[2 + d]]),
                *conv.window[d + 1 :],
            )
            taps = _taps(weights, labels.rhs[2 + d], run, _tap_step(dim))
            taps = absorbed(taps, labels.rhs[2 + d] + 1, labels.rhs[0], groups)
            result = _interleaved(image, taps, replace(conv, window=window), dtype, rest)
            parts[number] = released(result, axis + 1, run.phases, labels.result[1], groups)

    dims = list(next(iter(parts.values())).shape.dims)
    for number, run in enumerate(phases.runs):
        if not run.taps:
            dims[axis + 1] = run.phases
            parts[number] = build.broadcast(build.constant(0, dtype), dims)
    joined = build.concatenate([parts[number] for number in sorted(parts)], axis + 1)
    joined = build.reshape(joined, [*dims[:axis], count * _period(dim), *dims[axis + 2 :]])
    return build.slice_along(joined, axis, phases.early, phases.early + wanted)


def _window(dim: WindowDim, run: PhaseRun, count: int, size: int) -> WindowDim:
    """That gives `count` results for each phase of the run, from an image of that size."""
    stride = dim.stride * _period(dim) // dim.base_dilation
    dilation = dim.window_dilation * _tap_step(dim) // dim.base_dilation
    end = run.first_element + (count - 1) * stride + (run.taps - 1) * dilation + 1
    return WindowDim(run.taps, stride, -run.first_element, end - size, window_dilation=dilation)


def _taps(weights: Instruction, axis: int, run: PhaseRun, step: int) -> Instruction:
    """With the axis cut down to the taps of one phase, and followed by one for the run's phases."""
    end = run.first_tap + (run.taps - 1) * step + run.phases
    if run.phases == 1:
        return split(build.slice_along(weights, axis, run.first_tap, end, step), axis, [run.taps, 1])
    taken = build.zero_padded(build.slice_along(weights, axis, run.first_tap, end), axis, high=step - run.phases)
    return build.reverse(build.slice_along(split(taken, axis, [run.taps, step]), axis + 1, 0, run.phases), [axis + 1])
