"""Typed scalars and vectors. Using an operator appends an LLVM instruction to the function being traced."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from hlocc.support.frozen import frozen


@dataclass(slots=True)
class Trace:
    """The text of one LLVM function, as far as it has been written."""

    variables: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    declarations: dict[str, None] = field(default_factory=dict)
    names: int = 0

    def fresh_name(self) -> str:
        self.names += 1
        return f"v{self.names}"


TRACE: ContextVar[Trace] = ContextVar("trace")


@frozen
class Type:
    kind: Literal["signed", "unsigned", "float"]
    bits: int
    lanes: int = 0  # A scalar has none.

    def __str__(self) -> str:
        scalar = {32: "float", 64: "double"}[self.bits] if self.kind == "float" else f"i{self.bits}"
        return f"<{self.lanes} x {scalar}>" if self.lanes else scalar

    @property
    def size(self) -> int:
        return self.bits // 8 * max(self.lanes, 1)

    @property
    def suffix(self) -> str:
        """How the name of an overloaded intrinsic spells this type."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f" if self.kind == "float" else "i") + str(self.bits)

    @property
    def lowest(self) -> int:
        return -(1 << (self.bits - 1)) if self.kind == "signed" else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    @property
    def unsigned(self) -> Type:
        return Type("unsigned", self.bits, self.lanes)

    @property
    def doubled(self) -> Type:
        return Type(self.kind, 2 * self.bits, self.lanes)

    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    def __call__(self, x: Number) -> Value:
        """`x` converted to this type as C would. A vector stays one; a scalar is repeated if this type has lanes."""
        if not isinstance(x, Value):
            return self._constant(x)
        converted = _convert(x, self.times(x.type.lanes))
        if x.type.lanes or not self.lanes:
            return converted
        single = emit(self.times(1), f"insertelement {self.times(1)} poison, {converted}, i32 0")
        return single.shuffle([0] * self.lanes)

    def _constant(self, x: float) -> Value:
        text = "0x" + struct.pack(">d", x).hex() if self.kind == "float" else str(int(x) % (1 << self.bits))
        return Value(self, f"splat ({self.times(0)} {text})" if self.lanes else text)


BOOL, U8, U16, U32, U64 = (Type("unsigned", bits) for bits in (1, 8, 16, 32, 64))
S8, S16, S32, S64 = (Type("signed", bits) for bits in (8, 16, 32, 64))
F32, F64 = Type("float", 32), Type("float", 64)


@frozen(eq=False)
class Value:
    """Operands must agree in type, but Python numbers adapt and a scalar meets a vector lane by lane."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known yet: use `when` or `select`")

    def _binary(self, other: Number, unsigned: str, signed: str = "", floating: str = "") -> Value:
        a, b = unify(self, other)
        opcode = {"unsigned": unsigned, "signed": signed or unsigned, "float": floating}[a.type.kind]
        result = BOOL.times(a.type.lanes) if "cmp" in opcode else a.type
        return emit(result, f"{opcode} {a}, {b.name}")

    def __add__(self, other: Number) -> Value:
        return self._binary(other, "add", floating="fadd")

    def __sub__(self, other: Number) -> Value:
        return self._binary(other, "sub", floating="fsub")

    def __rsub__(self, other: float) -> Value:
        return self.type(other) - self

    def __mul__(self, other: Number) -> Value:
        return self._binary(other, "mul", floating="fmul")

    def __truediv__(self, other: Number) -> Value:
        """Integers divide towards zero."""
        return self._binary(other, "udiv", "sdiv", "fdiv")

    def __mod__(self, other: Number) -> Value:
        return self._binary(other, "urem", "srem")

    def __and__(self, other: Number) -> Value:
        return self._binary(other, "and")

    def __or__(self, other: Number) -> Value:
        return self._binary(other, "or")

    def __xor__(self, other: Number) -> Value:
        return self._binary(other, "xor")

    def __lshift__(self, count: Number) -> Value:
        """The count, of any integer type, must be less than the width."""
        return self._binary(self.type(count), "shl")

    def __rshift__(self, count: Number) -> Value:
        return self._binary(self.type(count), "lshr", "ashr")

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return emit(self.type, f"fneg {self}") if self.type.kind == "float" else 0 - self

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.type.kind == "float" else select(self < 0, -self, self)

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return self._binary(other, "icmp eq", floating="fcmp oeq")

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return self._binary(other, "icmp ne", floating="fcmp une")

    def __lt__(self, other: Number) -> Value:
        return self._binary(other, "icmp ult", "icmp slt", "fcmp olt")

    def __le__(self, other: Number) -> Value:
        return self._binary(other, "icmp ule", "icmp sle", "fcmp ole")

    def __gt__(self, other: Number) -> Value:
        return self._binary(other, "icmp ugt", "icmp sgt", "fcmp ogt")

    def __ge__(self, other: Number) -> Value:
        return self._binary(other, "icmp uge", "icmp sge", "fcmp oge")

    def __getitem__(self, lane: Value | int) -> Value:
        return emit(self.type.times(0), f"extractelement {self}, {U32(lane)}")

    def shuffle(self, lanes: Iterable[int], following: Value | None = None) -> Value:
        """A vector of the given lanes of this one, and of a second whose lanes are numbered after them."""
        order = constants(U32, list(lanes))
        second = f"{self.type} poison" if following is None else following
        return emit(self.type.times(order.type.lanes), f"shufflevector {self}, {second}, {order}")

    def view(self, element: Type) -> Value:
        """The same bits, read as elements of another type."""
        count = self.type.bits * max(self.type.lanes, 1) // element.bits
        result = element.times(count if count > 1 else 0)
        return emit(result, f"bitcast {self} to {result}")


Number: TypeAlias = Value | float


def emit(result: Type, instruction: str) -> Value:
    trace = TRACE.get()
    name = f"%{trace.fresh_name()}"
    trace.lines.append(f"{name} = {instruction}")
    return Value(result, name)


def constants(element: Type, numbers: Sequence[int]) -> Value:
    return Value(element.times(len(numbers)), "<" + ", ".join(f"{element} {n}" for n in numbers) + ">")


def unify(*operands: Number) -> list[Value]:
    types = [x.type for x in operands if isinstance(x, Value)]
    assert len({(t.kind, t.bits) for t in types}) == 1, f"operands disagree: {types!r}"
    common = types[0].times(max(t.lanes for t in types))
    return [common(x) for x in operands]


def _convert(x: Value, to: Type) -> Value:
    source = x.type
    if source.kind != "float" and to.kind == "float":
        return emit(to, f"{source.kind[0]}itofp {x} to {to}")
    if source.kind == "float" and to.kind != "float":
        return call(to, f"llvm.fpto{to.kind[0]}i.sat.{to.suffix}.{source.suffix}", x)
    if source.bits == to.bits:
        return Value(to, x.name)
    if source.kind == "float":
        opcode = "fptrunc" if to.bits < source.bits else "fpext"
    else:
        opcode = "trunc" if to.bits < source.bits else "sext" if source.kind == "signed" else "zext"
    return emit(to, f"{opcode} {x} to {to}")


def call(result: Type, symbol: str, *arguments: Value) -> Value:
    TRACE.get().declarations[f"declare {result} @{symbol}({', '.join(str(x.type) for x in arguments)})"] = None
    return emit(result, f"call {result} @{symbol}({', '.join(map(str, arguments))})")


def intrinsic(name: str, *operands: Number) -> Value:
    """An LLVM intrinsic whose operands and result have one type."""
    values = unify(*operands)
    return call(values[0].type, f"llvm.{name}.{values[0].type.suffix}", *values)


def select(condition: Value, if_true: Number, if_false: Number) -> Value:
    a, b = unify(if_true, if_false)
    result = a.type.times(max(a.type.lanes, condition.type.lanes))
    return emit(result, f"select {condition}, {result(a)}, {result(b)}")


def minimum(a: Value, b: Number) -> Value:
    return select(a < b, a, b)


def maximum(a: Value, b: Number) -> Value:
    return select(a > b, a, b)


def clamp(x: Value, low: Number, high: Number) -> Value:
    """NaN becomes `low`."""
    return minimum(maximum(x, low), high)


def fold(operation: str, vector: Value) -> Value:
    """Reduce an integer vector by add, and, or, xor, smin, smax, umin or umax."""
    return call(vector.type.times(0), f"llvm.vector.reduce.{operation}.{vector.type.suffix}", vector)


def count_ones(x: Value) -> Value:
    return intrinsic("ctpop", x)


def leading_zeros(x: Value) -> Value:
    return call(x.type, f"llvm.ctlz.{x.type.suffix}", x, BOOL(False))


def trailing_zeros(x: Value) -> Value:
    return call(x.type, f"llvm.cttz.{x.type.suffix}", x, BOOL(False))
