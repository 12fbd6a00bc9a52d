"""Select-and-scatter with no scatter: each window finds its choice, then each element collects from its windows."""

import math
from collections.abc import Sequence

from hlocc.ir import attrs, build
from hlocc.ir.attrs import PadDim, WindowDim
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.passes.legalise.mapping import map_elements
from hlocc.support.frozen import frozen

MAX_UNROLLED = 32  # Windows over one element. With more, a loop visits them.
NOWHERE = -1  # The position of padding.


def select_and_scatter(node: Instruction) -> Instruction:
    (operand, source, initial), (select, scatter) = map(Term, node.operands), node.calls
    window = node.attrs_as(attrs.Windowed).window
    result = initial.to(scatter.root.shape.arrays()[0].dtype).broadcast(operand.dims)
    if not source.node.shape.size:
        return result.node
    axes = [_WindowAxis(size, w) for size, w in zip(operand.dims, window)]
    choices, values = (_spread(x, axes) for x in (_choices(operand, window, select), source))

    def collect(turn: int | Term, result: Term, choices: Term, values: Term) -> Term:
        chosen = _aligned(choices, axes, turn).equals(_positions(result.dims))
        combined = map_elements(scatter, [result.node, _aligned(values, axes, turn).node])[0]
        return Term(combined).where(chosen, result)

    def step(*state: Instruction) -> list[Instruction]:
        return [collect(*map(Term, state)).node, *state[2:]]

    turns = math.prod(axis.overlap for axis in axes)
    if turns > MAX_UNROLLED:
        return build.for_loop("select_and_scatter", turns, [result.node, choices.node, values.node], step)[0]
    for turn in range(turns):
        result = collect(turn, result, choices, values)
    return result.node


def _positions(dims: attrs.Ints) -> Term:
    size = math.prod(dims)
    return Term.iota([size], 0, DType.S32 if size < 2**31 else DType.S64).reshape(dims)


def _choices(operand: Term, window: Sequence[WindowDim], select: Computation) -> Term:
    """The position that each window selects."""
    positions = _positions(operand.dims)

    def choose(*scalars: Instruction) -> Instruction:
        a, i, b, j = map(Term, scalars)
        in_order = i < j  # `select` takes the earlier element first, whatever order the reduction runs in.
        first_stays = Term(map_elements(select, [a.where(in_order, b).node, b.where(in_order, a).node])[0])
        a_stays = j.equals(NOWHERE) | (~i.equals(NOWHERE) & first_stays.equals(in_order))
        return build.tuple_([a.where(a_stays, b).node, i.where(a_stays, j).node])

    chooser = build.computation(select.name, [Shape(operand.dtype), Shape(positions.dtype)] * 2, choose)
    initial = [operand.lift(0).node, positions.lift(NOWHERE).node]
    return Term(build.element(build.reduce_window([operand.node, positions.node], initial, window, chooser), 1))


@frozen
class _WindowAxis:
    size: int
    window: WindowDim

    @property
    def overlap(self) -> int:
        """How many windows can cover one element."""
        return (self.window.size - 1) * self.window.window_dilation // self.window.stride + 1

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.window.base_dilation + 1


def _spread(x: Term, axes: Sequence[_WindowAxis]) -> Term:
    """Each window's value over the stride that it begins, padded so that `_aligned` is a slice."""
    padding = []
    for d, axis in enumerate(axes):
        stride, dims = axis.window.stride, x.dims
        if stride > 1:
            x = x.repeat(d + 1, stride).reshape((*dims[:d], dims[d] * stride, *dims[d + 1 :]))
        reach = (axis.overlap - 1) * stride
        padding.append(PadDim(reach - axis.window.pad_low, axis.extent + axis.window.pad_low - x.dims[d]))
    return Term(build.pad(x.node, x.lift(NOWHERE).node, padding))


def _aligned(spread: Term, axes: Sequence[_WindowAxis], turn: int | Term) -> Term:
    """For each element, the value of one of the windows that can cover it. Turns take them in row-major order."""
    periods = [math.prod(later.overlap for later in axes[d + 1 :]) for d in range(len(axes))]
    if isinstance(turn, int):
        starts = [turn // period % axis.overlap * axis.window.stride for period, axis in zip(periods, axes)]
    else:
        moving = [(turn / period % axis.overlap * axis.window.stride).node for period, axis in zip(periods, axes)]
        spread, starts = Term(build.dynamic_slice(spread.node, moving, (axis.extent for axis in axes))), [0] * len(axes)
    ranges = (range(start, start + axis.extent, axis.window.base_dilation) for start, axis in zip(starts, axes))
    return Term(build.slice(spread.node, ranges))
