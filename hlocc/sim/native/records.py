"""Memory as native code sees it. A record's layout is stated once, and NumPy gives Python a view of the same bytes."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from hlocc.sim.native.control import statement
from hlocc.sim.native.values import U8, U64, Number, Type, Value, emit
from hlocc.support.frozen import frozen

R = TypeVar("R", bound="Record")


def pointer(address: Value) -> str:
    """Addresses are plain 64-bit integers until the moment of use."""
    return "ptr " + emit(U64, f"inttoptr {address} to ptr").name


def load(kind: Type, address: Value) -> Value:
    return emit(kind, f"load {kind}, {pointer(address)}, align 1")


def store(address: Value, value: Value) -> None:
    statement(f"store {value}, {pointer(address)}, align 1")


def fill(address: Value, byte: int, size: Value) -> None:
    statement(f"call void @llvm.memset.p0.i64({pointer(address)}, {U8(byte)}, {U64(size)}, i1 false)")


def copy(destination: Value, source: Value, size: Value) -> None:
    statement(f"call void @llvm.memmove.p0.p0.i64({pointer(destination)}, {pointer(source)}, {U64(size)}, i1 false)")


def compare_and_swap(address: Value, expected: Value, new: Value) -> Value:
    """Atomic among the host's threads. Returns what was found."""
    pair = emit(new.type, f"cmpxchg {pointer(address)}, {expected}, {new} seq_cst seq_cst")
    return emit(new.type, f"extractvalue {{{new.type}, i1}} {pair.name}, 0")


def fetch_and_add(address: Value, amount: Value) -> Value:
    return emit(amount.type, f"atomicrmw add {pointer(address)}, {amount} seq_cst")


def host_fence() -> None:
    statement("fence seq_cst")


def address_of(array: NDArray[Any]) -> int:
    return array.ctypes.data


@frozen(eq=False)
class Array:
    """Scalars in memory. `read` and `write` move the lot as one vector."""

    type: Type
    address: Value

    def _place(self, index: Value | int) -> Value:
        return self.address + U64(index) * self.type.times(0).size

    def __getitem__(self, index: Value | int) -> Value:
        return load(self.type.times(0), self._place(index))

    def __setitem__(self, index: Value | int, value: Number) -> None:
        store(self._place(index), self.type.times(0)(value))

    def part(self, start: Value | int, count: int) -> Array:
        return Array(self.type.times(count), self._place(start))

    def read(self) -> Value:
        return load(self.type, self.address)

    def write(self, value: Number) -> None:
        store(self.address, self.type(value))


class Member:
    offset: int

    def __init__(self, kind: Type) -> None:
        self.type = kind

    @property
    def dtype(self) -> np.dtype[Any]:
        scalar = np.dtype(f"u{self.type.bits // 8}")
        return np.dtype((scalar, self.type.lanes)) if self.type.lanes else scalar


class Field(Member):
    def __get__(self, record: Record, owner: type) -> Value:
        return load(self.type, record.address + self.offset)

    def __set__(self, record: Record, value: Number) -> None:
        store(record.address + self.offset, self.type(value))


class ArrayField(Member):
    def __init__(self, element: Type, count: int) -> None:
        super().__init__(element.times(count))

    def __get__(self, record: Record, owner: type) -> Array:
        return Array(self.type, record.address + self.offset)


class Link(Member, Generic[R]):
    """The address of another record, or of the first of many."""

    def __init__(self, target: type[R]) -> None:
        super().__init__(U64)
        self.target = target

    def __get__(self, record: Record, owner: type) -> R:
        return self.target(load(U64, record.address + self.offset))


class Record:
    """The address of a structure whose members the subclass lists. `record[n]` is the n-th in a row of them."""

    dtype: ClassVar[np.dtype[np.void]]

    def __init__(self, address: Value) -> None:
        self.address = address

    def __init_subclass__(cls) -> None:
        members = {name: member for name, member in vars(cls).items() if isinstance(member, Member)}
        cls.dtype = np.dtype([(name, member.dtype) for name, member in members.items()], align=True)
        assert cls.dtype.fields
        for name, member in members.items():
            member.offset = cls.dtype.fields[name][1]

    def __getitem__(self, index: Value | int) -> Self:
        return type(self)(self.address + U64(index) * self.dtype.itemsize)

    @classmethod
    def zeros(cls, count: int) -> NDArray[Any]:
        return np.zeros(count, cls.dtype)
