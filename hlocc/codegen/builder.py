"""Writes one LLVM function as text. Only this module sees basic blocks."""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import TypeVar, cast

import numpy as np

from hlocc.ir.attrs import Array
from hlocc.ir.dtypes import DType, integer_type
from hlocc.options import Options
from hlocc.support.frozen import frozen

T = TypeVar("T")
Number = bool | int | float | complex | np.generic | Array  # An array of rank 0.

NEWLINE = r"\0A\09"  # Between lines of inline PTX.
NATIVE_TYPES = {
    DType.BF16: "bfloat",
    DType.F16: "half",
    DType.F32: "float",
    DType.F64: "double",
    DType.C64: "<2 x float>",
    DType.C128: "<2 x double>",
}
CONSTRAINTS = {"i1": "b", "i16": "h", "half": "h", "bfloat": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
# Each comparison for floats, signed and unsigned integers. Only `!=` holds for a NaN.
PREDICATES = {
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
}
NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "lshr": 0, "ashr": 0, "mul": 1, "udiv": 1, "sdiv": 1}


@cache
def llvm_type(dtype: DType) -> str:
    """Floats narrower than 16 bits have no LLVM type, so their bits are held in a byte."""
    return NATIVE_TYPES.get(dtype) or f"i{8 if dtype.is_float else dtype.bits}"


@frozen
class Lane:
    pair: str
    position: int


@dataclass(slots=True, eq=False)
class Value:
    """A scalar in a register. An operator is the one machine instruction for its type: HLO's rules come on top."""

    builder: "Builder"
    ref: str
    dtype: DType
    lane: Lane | None = None  # Where a 16-bit float also lies in a vector of two.

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype)} {self.ref}"

    @property
    def is_constant(self) -> bool:
        return not self.ref.startswith("%")

    def like(self, other: "Value | Number") -> "Value":
        return other if isinstance(other, Value) else self.builder.constant(other, self.dtype)

    def _binary(self, other: "Value | Number", forms: tuple[str, str, str], result: DType | None = None) -> "Value":
        dtype = self.dtype
        form = forms[0 if dtype.is_float else 1 if dtype.is_signed else 2]
        if type(other) is int and NEUTRAL.get(form) == other:
            return self
        ref = other.ref if isinstance(other, Value) else _constant_text(other, dtype)
        return self.builder.compute(f"{form} {llvm_type(dtype)} {self.ref}, {ref}", result or dtype)

    def __add__(self, other: "Value | Number") -> "Value":
        return self._binary(other, ("fadd", "add", "add"))

    def __sub__(self, other: "Value | Number") -> "Value":
        return self._binary(other, ("fsub", "sub", "sub"))

    def __mul__(self, other: "Value | Number") -> "Value":
        return self._binary(other, ("fmul", "mul", "mul"))

    def __truediv__(self, other: "Value | Number") -> "Value":
        return self._binary(other, ("fdiv", "sdiv", "udiv"))

    def __mod__(self, other: "Value | Number") -> "Value":
        return self._binary(other, ("", "srem", "urem"))

    def __and__(self, other: "Value | Number") -> "Value":
        return self._binary(other, ("", "and", "and"))

    def __or__(self, other: "Value | Number") -> "Value":
        return self._binary(other, ("", "or", "or"))

    def __xor__(self, other: "Value | Number") -> "Value":
        return self._binary(other, ("", "xor", "xor"))

    def __lshift__(self, other: "Value | Number") -> "Value":
        return self._binary(other, ("", "shl", "shl"))

    def __rshift__(self, other: "Value | Number") -> "Value":
        return self._binary(other, ("", "ashr", "lshr"))

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Number) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: Number) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.builder.emit(f"fneg {self}", self.dtype) if self.dtype.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def compare(self, relation: str, other: "Value | Number") -> "Value":
        return self._binary(other, PREDICATES[relation], DType.PRED)

    def eq(self, other: "Value | Number") -> "Value":
        return self.compare("==", other)

    def ne(self, other: "Value | Number") -> "Value":
        return self.compare("!=", other)

    def __lt__(self, other: "Value | Number") -> "Value":
        return self.compare("<", other)

    def __le__(self, other: "Value | Number") -> "Value":
        return self.compare("<=", other)

    def __gt__(self, other: "Value | Number") -> "Value":
        return self.compare(">", other)

    def __ge__(self, other: "Value | Number") -> "Value":
        return self.compare(">=", other)

    def select(self, chosen: "Value | Number", otherwise: "Value | Number") -> "Value":
        """One of two values by this predicate. At least one must be a Value, to give the type."""
        model = chosen if isinstance(chosen, Value) else otherwise
        assert isinstance(model, Value)
        return self.builder.compute(f"select {self}, {model.like(chosen)}, {model.like(otherwise)}", model.dtype)

    def cast(self, instruction: str, dtype: DType) -> "Value":
        if llvm_type(dtype) == llvm_type(self.dtype):
            return Value(self.builder, self.ref, dtype)
        return self.builder.compute(f"{instruction} {self} to {llvm_type(dtype)}", dtype)

    def bitcast(self, dtype: DType) -> "Value":
        return self.cast("bitcast", dtype)

    def resize(self, dtype: DType) -> "Value":
        """An integer at another width: cut short, or extended as its own type says."""
        return self.cast("trunc" if dtype.bits < self.dtype.bits else "sext" if self.dtype.is_signed else "zext", dtype)

    def in_ring(self, size: int) -> "Value":
        """The place, as an s32, of a count of any width in a ring. An unsigned remainder is the cheaper one."""
        return (self.bitcast(integer_type(self.dtype.bits, signed=False)) % size).resize(DType.S32)


class Variable:
    """A value that changes in a loop or under a condition. LLVM puts it back in a register."""

    def __init__(self, builder: "Builder", slot: str, dtype: DType) -> None:
        self._builder, self._slot, self._dtype = builder, slot, dtype

    @property
    def value(self) -> Value:
        return self._builder.emit(f"load {llvm_type(self._dtype)}, ptr {self._slot}", self._dtype)

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.statement(f"store {value}, ptr {self._slot}")


class Builder:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.scopes: list[dict[object, object]] = [{}]  # What each open block has emitted, for its users to memoise.
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def body(self) -> str:
        return "\n".join(["entry:", *self._slots, *self._lines, "  ret void"])

    def memoised(self, key: Hashable, emit: Callable[[], T]) -> T:
        """Emit something unless an open scope already has."""
        scopes = self.scopes
        for scope in reversed(scopes):
            if key in scope:
                return cast(T, scope[key])
        scopes[-1][key] = value = emit()
        return value

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def statement(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def define(self, expression: str) -> str:
        """The name of an expression's result, for those whose type is not an element type."""
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(f"  {name} = {expression}")
        return name

    def define_once(self, expression: str) -> str:
        """As `define`, for what depends on its operands alone, and so need not be emitted twice."""
        return self.memoised(expression, partial(self.define, expression))

    def emit(self, expression: str, dtype: DType) -> Value:
        return Value(self, self.define(expression), dtype)

    def compute(self, expression: str, dtype: DType) -> Value:
        return Value(self, self.define_once(expression), dtype)

    def constant(self, number: Number, dtype: DType) -> Value:
        return Value(self, _constant_text(number, dtype), dtype)

    def call(self, intrinsic: str, dtype: DType, *arguments: Value | str) -> Value:
        return self.emit(f"call {llvm_type(dtype)} @{intrinsic}({', '.join(map(str, arguments))})", dtype)

    def asm(
        self, text: str, results: Sequence[DType], *arguments: Value, tied: int = 0, ordered: bool = False
    ) -> list[Value]:
        """Inline PTX, with `$0`, `$1`, ... for the results and then the arguments.

        The first `tied` arguments start out in the results' registers. An `ordered` instruction touches memory or
        other threads, so LLVM neither moves nor drops it.
        """
        types = [llvm_type(dtype) for dtype in results]
        constraints = [f"={CONSTRAINTS[name]}" for name in types]
        constraints += [str(i) if i < tied else CONSTRAINTS[llvm_type(x.dtype)] for i, x in enumerate(arguments)]
        returned = "void" if not types else types[0] if len(types) == 1 else "{" + ", ".join(types) + "}"
        call = (
            f'call {returned} asm {"sideeffect " * ordered}"{text}", "{",".join(constraints)}"'
            f"({', '.join(map(str, arguments))}) {'convergent' if ordered else 'nounwind willreturn memory(none)'}"
        )
        if not types:
            self.statement(call)
            return []
        name = self.define(call)
        if len(types) == 1:
            return [Value(self, name, results[0])]
        return [self.emit(f"extractvalue {returned} {name}, {i}", dtype) for i, dtype in enumerate(results)]

    def named_registers(self, count: int, dtype: DType) -> list[str]:
        """Registers that only `ordered` inline PTX uses. LLVM does not see them, and so takes no time over them."""
        name = self.fresh("named")
        self._slots.append(f'  call void asm sideeffect ".reg .{dtype} {name}_<{count}>;", ""() convergent')
        return [f"{name}_{i}" for i in range(count)]

    def variable(self, initial: Value) -> Variable:
        slot = self.fresh()
        self._slots.append(f"  {slot} = alloca {llvm_type(initial.dtype)}")
        variable = Variable(self, slot, initial.dtype)
        variable.value = initial
        return variable

    @contextmanager
    def _block(self, condition: Value, then: str | None = None) -> Iterator[None]:
        inside, after = self.fresh("b"), self.fresh("b")
        self._lines += [f"  br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        self.scopes.append({})
        yield
        self.scopes.pop()
        self._lines += [f"  br label %{then or after}", f"{after}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._block(condition):
            yield

    def either(self, condition: Value, chosen: Callable[[], None], otherwise: Callable[[], None]) -> None:
        end = self.fresh("b")
        with self._block(condition, then=end):
            chosen()
        with self._scope():
            otherwise()
        self._lines += [f"  br label %{end}", f"{end}:"]

    @contextmanager
    def repeat_while(self, going: Variable) -> Iterator[None]:
        head = self.fresh("b")
        self._lines += [f"  br label %{head}", f"{head}:"]
        with self._block(going.value, then=head):
            yield

    def repeat_after(self, test: Callable[[], Value], body: Callable[[], None]) -> None:
        """For as long as the test passes. It is emitted twice, so that a trip takes one branch, at its end."""
        with self._scope():
            going = self.variable(test())
        with self.when(going.value), self.repeat_at_least_once(going):
            with self._scope():
                body()
            going.value = test()

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self.scopes.append({})
        yield
        self.scopes.pop()

    @contextmanager
    def repeat_at_least_once(self, going: Variable) -> Iterator[None]:
        head, after = self.fresh("b"), self.fresh("b")
        self._lines += [f"  br label %{head}", f"{head}:"]
        self.scopes.append({})
        yield
        self.scopes.pop()
        self._lines += [f"  br {going.value}, label %{head}, label %{after}", f"{after}:"]

    @contextmanager
    def loop(self, count: Value | int) -> Iterator[Value]:
        """Run the body for 0, 1, ... up to `count`."""
        if count == 1:
            with self.when(self.constant(True, DType.PRED)):
                yield self.constant(0, DType.S32)
            return
        # A test at the bottom is cheaper. Behind a test at the top, though, it makes some products spill.
        repeat = self.repeat_at_least_once if isinstance(count, int) and count > 0 else self.repeat_while
        if isinstance(count, int):
            count = self.constant(count, DType.S32 if count < 2**31 else DType.S64)
        counter, going = self.variable(count.like(0)), self.variable(count > 0)
        with repeat(going):
            step = counter.value
            yield step
            counter.value = following = step + 1
            going.value = following < count


def _constant_text(number: Number, dtype: DType) -> str:
    if dtype.is_complex:
        parts = (_constant_text(part, dtype.real) for part in (complex(number).real, complex(number).imag))
        return "<" + ", ".join(f"{llvm_type(dtype.real)} {part}" for part in parts) + ">"
    if not dtype.is_float:
        assert not isinstance(number, complex)
        return str(int(number) % (1 << dtype.bits))
    if type(number) is float:
        return _known_float_text(struct.pack("d", number), dtype)
    return _float_text(number, dtype)


@lru_cache(1024)
def _known_float_text(bits: bytes, dtype: DType) -> str:
    """By its bits, since -0.0 equals 0.0, and no NaN equals itself."""
    return _float_text(struct.unpack("d", bits)[0], dtype)


def _float_text(number: Number, dtype: DType) -> str:
    with np.errstate(all="ignore"):
        rounded = np.asarray(number).astype(dtype.numpy)
        if dtype.bits > 16:  # LLVM wants the bits of the equal double.
            return "0x" + struct.pack(">d", float(rounded)).hex()
    bits = int.from_bytes(rounded.tobytes(), "little")
    return {DType.F16: f"0xH{bits:04X}", DType.BF16: f"0xR{bits:04X}"}.get(dtype, str(bits))
