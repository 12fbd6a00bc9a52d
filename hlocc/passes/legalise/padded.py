"""A value of dynamic shape, held at its bound. What lies past its sizes is arbitrary."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from functools import reduce
from operator import and_

from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.support.frozen import frozen

Place = tuple[int, ...]  # The path to an array in nested tuples, and then one of its dimensions.


def static_shape(shape: Shape) -> Shape:
    return Shape.tuple_of(map(static_shape, shape.elements)) if shape.is_tuple else shape.with_dims(shape.dims)


@frozen
class Padded:
    node: Instruction
    sizes: Mapping[Place, Term] = field(default_factory=dict)  # s32 scalars, for the dynamic dimensions only.

    @staticmethod
    def of(node: Instruction, sizes: Mapping[int, Term]) -> "Padded":
        """An array, or a tuple of arrays, with these sizes by dimension."""
        return Padded(node, {(*path, d): size for path, _ in node.shape.leaves() for d, size in sizes.items()})

    @property
    def dynamic(self) -> dict[int, Term]:
        """An array's dynamic sizes by dimension."""
        return {place[-1]: size for place, size in self.sizes.items()}

    def size(self, *place: int) -> Term:
        return self.sizes.get(place) or Term.constant(self.node.shape.at(place[:-1]).dims[place[-1]], DType.S32)

    def element(self, index: int) -> "Padded":
        sizes = {place[1:]: size for place, size in self.sizes.items() if place[0] == index}
        return Padded(build.element(self.node, index), sizes)

    def valid(self, dimensions: Iterable[int]) -> Term | None:
        """Which elements lie inside the sizes of these dimensions, if any of them is dynamic."""
        dims, dynamic = self.node.shape.dims, self.dynamic
        inside = [Term.iota(dims, d) < dynamic[d] for d in dimensions if d in dynamic]
        return reduce(and_, inside) if inside else None

    def masked(self, dimensions: Iterable[int], fill: Term | int) -> Instruction:
        valid = self.valid(dimensions)
        return Term(self.node).where(valid, fill).node if valid else self.node

    def zero_filled(self) -> Instruction:
        if self.sizes and self.node.shape.is_tuple:
            return build.tuple_(self.element(i).zero_filled() for i in range(len(self.node.shape.elements)))
        return self.masked(self.dynamic, 0)

    def packed(self, places: Sequence[Place]) -> Instruction:
        """One value that also holds these sizes, to pass to another computation."""
        return build.tuple_([self.node, *(self.size(*place).node for place in places)]) if places else self.node

    @staticmethod
    def unpacked(packed: Instruction, places: Sequence[Place]) -> "Padded":
        if not places:
            return Padded(packed)
        node, *sizes = build.elements(packed)
        return Padded(node, dict(zip(places, map(Term, sizes))))
