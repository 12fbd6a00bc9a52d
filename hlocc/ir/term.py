"""Instructions with operators, so that an expansion reads like its formula: `(x - mean) * variance.apply(Op.RSQRT)`."""

import math
from collections.abc import Iterable, Sequence

from hlocc.ir import build
from hlocc.ir.attrs import Ints
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.support.frozen import frozen


@frozen(eq=False)
class Term:
    """An array. Python numbers beside it take its type, and scalars are broadcast."""

    node: Instruction

    @staticmethod
    def constant(value: object, dtype: DType) -> "Term":
        return Term(build.constant(value, dtype))

    @staticmethod
    def iota(dims: Iterable[int], axis: int, dtype: DType = DType.S32) -> "Term":
        return Term(build.iota(Shape(dtype, tuple(dims)), axis))

    @property
    def dtype(self) -> DType:
        return self.node.shape.dtype

    @property
    def dims(self) -> Ints:
        return self.node.shape.dims

    @property
    def rank(self) -> int:
        return self.node.shape.rank

    def lift(self, other: "Operand") -> "Term":
        return other if isinstance(other, Term) else Term.constant(other, self.dtype)

    def apply(self, op: Op, *others: "Operand") -> "Term":
        return Term(build.elementwise(op, self.node, *(self.lift(other).node for other in others)))

    def compare(self, direction: str, other: "Operand") -> "Term":
        return Term(build.compare(direction, self.node, self.lift(other).node))

    def where(self, flag: "Term", otherwise: "Operand") -> "Term":
        """Itself where the flag is set."""
        return Term(build.select(flag.node, self.node, self.lift(otherwise).node))

    def to(self, dtype: DType) -> "Term":
        return Term(build.convert(self.node, dtype))

    def view(self, dtype: DType) -> "Term":
        return Term(build.bitcast_convert(self.node, dtype))

    def conjugate(self) -> "Term":
        return self.apply(Op.REAL).apply(Op.COMPLEX, -self.apply(Op.IMAG)) if self.dtype.is_complex else self

    def broadcast(self, dims: Iterable[int], dimensions: Iterable[int] = ()) -> "Term":
        return Term(build.broadcast(self.node, dims, dimensions))

    def repeat(self, axis: int, count: int) -> "Term":
        """With a new dimension of that size at `axis`."""
        dims = (*self.dims[:axis], count, *self.dims[axis:])
        return self.broadcast(dims, (d for d in range(len(dims)) if d != axis))

    def reshape(self, dims: Iterable[int]) -> "Term":
        return Term(build.reshape(self.node, dims))

    def transpose(self, order: Iterable[int]) -> "Term":
        return Term(build.transpose(self.node, order))

    def grouped(self, *groups: Sequence[int]) -> "Term":
        """With each group of dimensions as one."""
        sizes = [math.prod(self.dims[d] for d in group) for group in groups]
        return self.transpose(d for group in groups for d in group).reshape(sizes)

    def reverse(self, *axes: int) -> "Term":
        return Term(build.reverse(self.node, axes))

    def pad(self, axis: int, low: int, high: int) -> "Term":
        """With zeros."""
        return Term(build.zero_padded(self.node, axis, low, high))

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> "Term":
        return Term(build.slice_along(self.node, axis, start, stop, step))

    def window(self, axis: int, start: "Term", size: int) -> "Term":
        """A slice whose start is known only at run time."""
        sizes = (*self.dims[:axis], size, *self.dims[axis + 1 :])
        return Term(build.dynamic_slice(self.node, self._starts(axis, start), sizes))

    def with_window(self, axis: int, start: "Term", value: "Term") -> "Term":
        """With `value` as what `window` gives."""
        return Term(build.dynamic_update_slice(self.node, value.node, self._starts(axis, start)))

    def at(self, axis: int, index: "int | Term") -> "Term":
        """One position along a dimension, which is dropped."""
        part = self.slice(axis, index, index + 1) if isinstance(index, int) else self.window(axis, index, 1)
        return part.reshape(self.dims[:axis] + self.dims[axis + 1 :])

    def updated(self, axis: int, index: "Term", value: "Term") -> "Term":
        """With `value` as what `at` gives."""
        return self.with_window(axis, index, value.reshape((*self.dims[:axis], 1, *self.dims[axis + 1 :])))

    def _starts(self, axis: int, index: "Term") -> list[Instruction]:
        zero = build.constant(0, index.dtype)
        return [index.node if d == axis else zero for d in range(self.rank)]

    def sum(self, dimensions: Iterable[int]) -> "Term":
        return Term(build.reduce_sum(self.node, dimensions))

    def reduce(self, op: Op, initial: complex, dimensions: Iterable[int]) -> "Term":
        return Term(build.reduce(self.node, self.lift(initial).node, dimensions, build.reducer(op, self.dtype)))

    def __abs__(self) -> "Term":
        return self.apply(Op.ABS)

    def __neg__(self) -> "Term":
        return self.apply(Op.NEGATE)

    def __invert__(self) -> "Term":
        return self.apply(Op.NOT)

    def __add__(self, other: "Operand") -> "Term":
        return self.apply(Op.ADD, other)

    def __sub__(self, other: "Operand") -> "Term":
        return self.apply(Op.SUBTRACT, other)

    def __rsub__(self, other: complex) -> "Term":
        return self.lift(other) - self

    def __mul__(self, other: "Operand") -> "Term":
        return self.apply(Op.MULTIPLY, other)

    def __truediv__(self, other: "Operand") -> "Term":
        """HLO's division, which truncates integers."""
        return self.apply(Op.DIVIDE, other)

    def __rtruediv__(self, other: complex) -> "Term":
        return self.lift(other) / self

    def __mod__(self, other: "Operand") -> "Term":
        """HLO's remainder, which has the dividend's sign."""
        return self.apply(Op.REMAINDER, other)

    def __and__(self, other: "Operand") -> "Term":
        return self.apply(Op.AND, other)

    def __or__(self, other: "Operand") -> "Term":
        return self.apply(Op.OR, other)

    def __xor__(self, other: "Operand") -> "Term":
        return self.apply(Op.XOR, other)

    def __lshift__(self, other: "Operand") -> "Term":
        return self.apply(Op.SHIFT_LEFT, other)

    def __rshift__(self, other: "Operand") -> "Term":
        return self.apply(Op.SHIFT_RIGHT_ARITHMETIC if self.dtype.is_signed else Op.SHIFT_RIGHT_LOGICAL, other)

    def __lt__(self, other: "Operand") -> "Term":
        return self.compare("LT", other)

    def __le__(self, other: "Operand") -> "Term":
        return self.compare("LE", other)

    def __gt__(self, other: "Operand") -> "Term":
        return self.compare("GT", other)

    def __ge__(self, other: "Operand") -> "Term":
        return self.compare("GE", other)

    def equals(self, other: "Operand") -> "Term":
        return self.compare("EQ", other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Term | complex


def concatenate(parts: Iterable[Term], axis: int) -> Term:
    return Term(build.concatenate([part.node for part in parts], axis))


def stack(parts: Iterable[Term], axis: int) -> Term:
    return concatenate((part.reshape((*part.dims[:axis], 1, *part.dims[axis:])) for part in parts), axis)
