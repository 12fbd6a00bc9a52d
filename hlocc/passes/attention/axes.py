"""Named axes, which follow the dimensions of the scores through reshapes, transposes, broadcasts and dots."""

import math
from collections.abc import Iterable, Sequence

from hlocc.ir import build
from hlocc.ir.attrs import Dims
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.passes.dots import Side, sides
from hlocc.support.frozen import frozen


@frozen(eq=False)
class NamedAxis:
    size: int  # Over 1: a dimension of size 1 has no axes.


Order = tuple[NamedAxis, ...]  # Most significant first.


class Mismatch(Exception):
    """This is not attention, or none that can be fused. It says why, for `explain`."""


class TooCoarse(Exception):
    """A dimension ends inside an axis, which must become two."""

    def __init__(self, axis: NamedAxis, outer: int) -> None:
        self.axis, self.outer = axis, outer


def fresh(*sizes: int) -> Order:
    return tuple(NamedAxis(size) for size in sizes if size > 1)


def size_of(order: Iterable[NamedAxis]) -> int:
    return math.prod(axis.size for axis in order)


def joined(groups: Iterable[Order]) -> Order:
    return tuple(axis for group in groups for axis in group)


def among(order: Order, others: Iterable[NamedAxis]) -> Order:
    return tuple(filter(set(others).__contains__, order))


def without(order: Order, others: Iterable[NamedAxis]) -> Order:
    dropped = set(others)
    return tuple(axis for axis in order if axis not in dropped)


def grouped(order: Order, dims: Sequence[int]) -> list[Order]:
    """The axes of each dimension."""
    groups, axes = [], iter(order)
    for size in dims:
        group: Order = ()
        while size > 1:
            axis = next(axes)
            if size % axis.size:
                raise TooCoarse(axis, size) if axis.size % size == 0 else Mismatch("a reshape mixes its axes")
            group, size = (*group, axis), size // axis.size
        groups.append(group)
    return groups


@frozen
class Labelled:
    """An array whose elements lie in the row-major order of some axes."""

    node: Instruction
    order: Order

    @property
    def groups(self) -> list[Order]:
        return grouped(self.order, self.node.shape.dims)

    def user(self, node: Instruction) -> "Labelled":
        """For an elementwise operation, a reshape or a transpose of this array."""
        if node.op is not Op.TRANSPOSE:
            return Labelled(node, self.order)
        return Labelled(node, joined(self.groups[d] for d in node.attrs_as(Dims).dimensions))

    def operand(self, number: int = 0) -> "Labelled":
        """Of an elementwise operation, a reshape, a transpose or a broadcast."""
        source = self.node.operands[number]
        if self.node.op not in (Op.TRANSPOSE, Op.BROADCAST):
            return Labelled(source, self.order)
        dims, groups = self.node.attrs_as(Dims).dimensions, self.groups
        if self.node.op is Op.TRANSPOSE:
            return Labelled(source, joined(groups[dims.index(d)] for d in range(len(dims))))
        return Labelled(source, joined(groups[d] for d, size in zip(dims, source.shape.dims) if size > 1))

    def source(self) -> "Labelled":
        """The smallest array of which this is a view."""
        array = self
        while array.node.op in (Op.RESHAPE, Op.TRANSPOSE, Op.BROADCAST):
            try:
                array = array.operand()
            except Mismatch:
                break
        return array

    def arranged(self, *groups: Order) -> Instruction:
        """With a dimension for each group of axes, repeated along those that it lacks."""
        kept = [d for d, group in enumerate(groups) if among(group, self.order)]
        wanted = joined(groups[d] for d in kept)
        x = self.node
        if wanted != self.order:
            own = among(wanted, self.order)
            x = build.transpose(build.reshape(x, (axis.size for axis in self.order)), map(self.order.index, own))
            x = build.broadcast(x, (axis.size for axis in wanted), map(wanted.index, own))
        if all(d in kept or not group for d, group in enumerate(groups)):
            kept = list(range(len(groups)))
        return build.broadcast(build.reshape(x, (size_of(groups[d]) for d in kept)), map(size_of, groups), kept)


@frozen
class LabelledDot:
    """A dot, with the axes of each dimension of its operands."""

    node: Instruction
    groups: tuple[list[Order], list[Order]]

    @staticmethod
    def of_result(result: Labelled) -> "LabelledDot":
        (left, right), known = sides(result.node), iter(result.groups)
        batch = [next(known) for _ in left.batch]
        shared = batch + [fresh(left.operand.shape.dims[d]) for d in left.contracting]
        return LabelledDot(result.node, (_groups(left, shared, known), _groups(right, shared, known)))

    @staticmethod
    def of_operand(dot: Instruction, side: int, known: list[Order]) -> "LabelledDot":
        own, other = sides(dot)[side], sides(dot)[1 - side]
        shared = [known[d] for d in own.batch + own.contracting]
        groups = _groups(other, shared, [fresh(other.operand.shape.dims[d]) for d in other.free])
        return LabelledDot(dot, (groups, known) if side else (known, groups))

    def operand(self, side: int) -> Labelled:
        return Labelled(self.node.operands[side], joined(self.groups[side]))

    def free(self, side: int) -> Order:
        return joined(self.groups[side][d] for d in sides(self.node)[side].free)

    @property
    def contracted(self) -> Order:
        return joined(self.groups[0][d] for d in sides(self.node)[0].contracting)

    @property
    def result(self) -> Labelled:
        batch = joined(self.groups[0][d] for d in sides(self.node)[0].batch)
        return Labelled(self.node, batch + self.free(0) + self.free(1))


def _groups(side: Side, shared: Sequence[Order], free: Iterable[Order]) -> list[Order]:
    """The axes of each of an operand's dimensions. Of `free`, it takes only as many as it needs."""
    groups = dict(zip(side.batch + side.contracting, shared)) | dict(zip(side.free, free))
    return [groups[d] for d in sorted(groups)]
