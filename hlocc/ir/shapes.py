"""Shapes and layouts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache

from hlocc.ir.dtypes import DType, Family
from hlocc.support.frozen import frozen

ShapeIndex = tuple[int, ...]  # A path into nested tuples.


@frozen
class Layout:
    minor_to_major: tuple[int, ...]
    details: str = ""  # What follows the colon (tiles, memory space), as written.

    def __str__(self) -> str:
        return "{" + ",".join(map(str, self.minor_to_major)) + (f":{self.details}" if self.details else "") + "}"


@frozen(slots=False)
class Shape:
    """An array, a token or a tuple. Values are logical: only `bitcast` gives a layout any meaning."""

    dtype: DType
    dims: tuple[int, ...] = ()  # The bound of a dynamic dimension; -1 for an unbounded one.
    layout: Layout | None = None  # None is row-major.
    dynamic: tuple[int, ...] = ()  # Which dimensions are dynamic.
    elements: tuple["Shape", ...] = ()  # Of a tuple.

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.dtype, self.dims, self.layout, self.dynamic, self.elements))

    @staticmethod
    def tuple_of(elements: Iterable["Shape"]) -> "Shape":
        return Shape(DType.TUPLE, elements=tuple(elements))

    @cached_property
    def is_tuple(self) -> bool:
        return self.dtype is DType.TUPLE

    @cached_property
    def is_array(self) -> bool:
        return self.dtype.family is not Family.OTHER

    @property
    def rank(self) -> int:
        return len(self.dims)

    @cached_property
    def size(self) -> int:
        """The number of elements of an array."""
        return math.prod(self.dims)

    @cached_property
    def bytes(self) -> int:
        if self.is_tuple:
            return sum(element.bytes for element in self.elements)
        return self.size * self.dtype.bytes

    @cached_property
    def minor_to_major(self) -> tuple[int, ...]:
        return self.layout.minor_to_major if self.layout else tuple(reversed(range(self.rank)))

    def is_scalar(self, dtype: DType | None = None) -> bool:
        return self.is_array and not self.dims and dtype in (None, self.dtype)

    def is_effective_scalar(self) -> bool:
        return self.is_array and self.size == 1

    def with_dtype(self, dtype: DType) -> "Shape":
        if self.layout or self.dynamic or self.elements:
            return Shape(dtype, self.dims, self.layout, self.dynamic, self.elements)
        return _row_major(dtype, self.dims)

    def with_dims(self, dims: Iterable[int]) -> "Shape":
        return _row_major(self.dtype, tuple(dims))

    def without_layout(self) -> "Shape":
        if self.is_tuple:
            return Shape.tuple_of(element.without_layout() for element in self.elements)
        if not self.layout:
            return self
        return replace(self, layout=None) if self.dynamic else _row_major(self.dtype, self.dims)

    def compatible(self, other: "Shape") -> bool:
        """Equal, but for layouts and for which dimensions are dynamic."""
        if self.dtype is not other.dtype or self.dims != other.dims or len(self.elements) != len(other.elements):
            return False
        return not self.elements or all(map(Shape.compatible, self.elements, other.elements))

    def at(self, index: ShapeIndex) -> "Shape":
        shape = self
        for position in index:
            shape = shape.elements[position]
        return shape

    def leaves(self) -> Iterator[tuple[ShapeIndex, "Shape"]]:
        """What is not a tuple, depth first, tokens included."""
        if not self.is_tuple:
            yield (), self
        for position, element in enumerate(self.elements):
            for index, leaf in element.leaves():
                yield (position, *index), leaf

    def arrays(self) -> list["Shape"]:
        return [self] if self.is_array else [leaf for _, leaf in self.leaves() if leaf.is_array]

    def __str__(self) -> str:
        if self.is_tuple:
            return f"({', '.join(map(str, self.elements))})"
        dims = (
            "?" if size < 0 else f"<={size}" if d in self.dynamic else str(size) for d, size in enumerate(self.dims)
        )
        return f"{self.dtype}[{','.join(dims)}]{self.layout or ''}"


@lru_cache(4096)
def _row_major(dtype: DType, dims: tuple[int, ...]) -> Shape:
    """Equal shapes that are one object work out their properties once, and compare at once."""
    return Shape(dtype, dims)


TOKEN = Shape(DType.TOKEN)
