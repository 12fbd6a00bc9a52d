"""An array that a loop only slices is not made before the loop: each trip makes the slice that it takes."""

import math
from dataclasses import dataclass, field

from hlocc.ir import build
from hlocc.ir.attrs import Dims, Iota, Slice
from hlocc.ir.dimensions import reshape_groups
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import scalar_constant, trip_count, without_reshapes
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.passes.driver import ELEMENTWISE, rule
from hlocc.passes.loops.state import Imports, WhileLoop, restated
from hlocc.passes.simplify.values import limits

SHORTEST_RUN_BYTES = 64  # Memory gives this much at a time, so a slice in shorter pieces loads more than it takes.
SMALLEST_WORK_BYTES = 2**16  # A trip with a smaller slice waits for its arithmetic, which is better done all at once.
MOST_STEPS = 24


def run_bytes(shape: Shape, axis: int, size: int) -> int:
    """The length of the contiguous pieces of a window along an axis."""
    return size * math.prod(shape.dims[axis + 1 :]) * shape.dtype.bytes


def sliced_axis(node: Instruction) -> int | None:
    """The one dimension of which a dynamic slice or update takes only a part."""
    if node.op not in (Op.DYNAMIC_SLICE, Op.DYNAMIC_UPDATE_SLICE):
        return None
    whole, part = node.operands[0].shape, window_shape(node)
    axes = [d for d in range(whole.rank) if part.dims[d] != whole.dims[d]]
    return axes[0] if len(axes) == 1 and part.size and not node.operands[-1].shape.dims else None


def window_shape(node: Instruction) -> Shape:
    return node.operands[1].shape if node.op is Op.DYNAMIC_UPDATE_SLICE else node.shape


def start_along(node: Instruction, axis: int) -> Instruction:
    return node.operands[axis - node.shape.rank]


@rule(Op.WHILE)
def sink_sliced(node: Instruction) -> Instruction | None:
    """Transposes, conversions and other cheap work on a scan's inputs, such as weights stacked on their second axis."""
    loop = WhileLoop.of(node)
    if loop is None or Op.DYNAMIC_SLICE not in loop.body.ops:
        return None
    values: dict[Instruction, Instruction] = {}
    carried: dict[Instruction, None] = {}
    for index, array in enumerate(loop.initial):
        if not loop.is_invariant(index) or not array.shape.is_array or _is_in_memory(array):
            continue
        takers = loop.readers(index)
        recipes = [_Recipe.of(taker, array) for taker in takers if loop.reads.get(taker.operands[0]) == index]
        if len(recipes) == len(takers) and all(recipe and recipe.pays(array, trip_count(node)) for recipe in recipes):
            for taker, recipe in zip(takers, filter(None, recipes)):
                values[taker] = build.inherit(recipe.result, taker)
                carried |= dict.fromkeys([*recipe.sliced, *recipe.whole])
    return restated(loop, loop.varying(), Imports(values, list(carried))) if values else None


def _is_in_memory(node: Instruction) -> bool:
    return without_reshapes(node).op in (Op.PARAMETER, Op.GET_TUPLE_ELEMENT, Op.CONSTANT)


@dataclass
class _Recipe:
    """How to make a window of an array from windows of what the array is made of."""

    size: int
    result: Instruction = field(init=False)
    sliced: dict[Instruction, int] = field(default_factory=dict)  # Arrays from outside, with the axis of the window,
    whole: list[Instruction] = field(default_factory=list)  # and those that every trip needs all of.
    has_arithmetic: bool = False
    made: dict[tuple[Instruction, int, Instruction], Instruction] = field(default_factory=dict)
    steps: int = 0

    @staticmethod
    def of(taker: Instruction, array: Instruction) -> "_Recipe | None":
        if taker.op is not Op.DYNAMIC_SLICE or (axis := sliced_axis(taker)) is None:
            return None
        recipe = _Recipe(taker.shape.dims[axis])
        recipe.result = recipe.window(array, axis, Term(start_along(taker, axis)))
        return recipe

    def pays(self, array: Instruction, trips: int | None) -> bool:
        if any(run_bytes(x.shape, axis, self.size) < SHORTEST_RUN_BYTES for x, axis in self._large()):
            return False
        if 2 * sum(x.shape.bytes for x in (*self.sliced, *self.whole) if not _is_in_memory(x)) > array.shape.bytes:
            return False
        if not self.has_arithmetic:
            return True
        # An enclosing loop may hoist a narrowing of its own state, and then loads fewer bytes on each of its trips.
        sources = [without_reshapes(x) for x in self.sliced]
        is_state = any(x.op is Op.GET_TUPLE_ELEMENT and x.operands[0].op is Op.PARAMETER for x in sources)
        if is_state and sum(x.shape.bytes for x in sources) > array.shape.bytes:
            return False
        is_taken_once = trips is not None and trips * self.result.shape.size <= array.shape.size
        return is_taken_once and (not sources or self.result.shape.bytes >= SMALLEST_WORK_BYTES)

    def _large(self) -> list[tuple[Instruction, int]]:
        """Not the scales and the like, of which a trip takes much less than it makes."""
        windows = {x: x.shape.size // x.shape.dims[axis] * self.size for x, axis in self.sliced.items()}
        return [(x, axis) for x, axis in self.sliced.items() if windows[x] >= self.result.shape.size]

    def window(self, node: Instruction, axis: int, start: Term) -> Instruction:
        if (key := (node, axis, start.node)) not in self.made:
            self.steps += 1
            made = None if _is_in_memory(node) or self.steps > MOST_STEPS else self._from_operands(node, axis, start)
            if made is None:
                self.sliced[node] = axis
            self.made[key] = made or Term(node).window(axis, start, self.size).node
        return self.made[key]

    def _from_operands(self, node: Instruction, axis: int, start: Term) -> Instruction | None:
        dims = (*node.shape.dims[:axis], self.size, *node.shape.dims[axis + 1 :])
        last = node.shape.dims[axis] - self.size
        if (node.operands[0] if node.op is Op.SLICE else node).shape.dims[axis] > limits(start.dtype)[1]:
            start = start.to(DType.S64)  # Else positions along the axis would wrap.
        clamped = start.lift(0).apply(Op.CLAMP, start, last)
        match node:
            case Instruction(Op.TRANSPOSE, [x], Dims(order)):
                return build.transpose(self.window(x, order[axis], start), order)
            case Instruction(Op.REVERSE, [x], Dims(flipped)):
                return build.reverse(self.window(x, axis, last - clamped if axis in flipped else start), flipped)
            case Instruction(Op.RESHAPE, [x]):
                for sources, targets in reshape_groups(x.shape.dims, node.shape.dims):
                    if targets == [axis] and len(sources) == 1:
                        return build.reshape(self.window(x, sources[0], start), dims)
            case Instruction(Op.SLICE, [x], Slice(ranges)) if ranges[axis].step == 1:
                taken = self.window(x, axis, clamped + ranges[axis].start)
                return build.slice(taken, (*ranges[:axis], range(self.size), *ranges[axis + 1 :]))
            case Instruction(Op.BROADCAST, [x], Dims(own)) if axis not in own:
                self.whole += [x] if scalar_constant(x) is None else []
                return build.broadcast(x, dims, own)
            case Instruction(Op.BROADCAST, [x], Dims(own)) if x.shape.dims[own.index(axis)] > 1:
                return build.broadcast(self.window(x, own.index(axis), start), dims, own)
            case Instruction(Op.IOTA, _, Iota(counted)) if counted != axis:
                return build.iota(node.shape.with_dims(dims), counted)
            case Instruction(Op.IOTA):
                return (Term.iota(dims, axis, start.dtype) + clamped).to(node.shape.dtype).node
            case Instruction(op, operands) if op in ELEMENTWISE:
                if all(x.shape.dims == node.shape.dims for x in operands):
                    self.has_arithmetic = True
                    windows = tuple(self.window(x, axis, start) for x in operands)
                    return node.replace(operands=windows, shape=node.shape.with_dims(dims), after=())
        return None
