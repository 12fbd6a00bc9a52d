"""Control flow as `with` blocks. The Python body runs once, to write the code that then runs many times."""

from collections.abc import Iterator
from contextlib import contextmanager

from hlocc.sim.native.values import TRACE, U32, Number, Value, emit, trailing_zeros
from hlocc.support.frozen import frozen


def statement(text: str) -> None:
    TRACE.get().lines.append(text)


class Variable:
    def __init__(self, initial: Value) -> None:
        trace = TRACE.get()
        self._type, self._name = initial.type, trace.fresh_name()
        trace.variables.append(f"%{self._name} = alloca {self._type}")
        self.value = initial

    @property
    def value(self) -> Value:
        return emit(self._type, f"load {self._type}, ptr %{self._name}")

    @value.setter
    def value(self, new: Number) -> None:
        statement(f"store {self._type(new)}, ptr %{self._name}")


def _end_block(terminator: str) -> None:
    statement(f"{terminator}\n{TRACE.get().fresh_name()}:")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    name = TRACE.get().fresh_name()
    statement(f"br {condition}, label %{name}.then, label %{name}.end\n{name}.then:")
    yield
    statement(f"br label %{name}.end\n{name}.end:")


def leave(result: Value | int) -> None:
    """Return from the native function. Every one of them returns a 32-bit word."""
    _end_block(f"ret {U32(result)}")


def leave_if(condition: Value, result: Value | int) -> None:
    with when(condition):
        leave(result)


def propagate(status: Value) -> None:
    """Pass a status other than zero on to the caller."""
    leave_if(status != 0, status)


@frozen
class Loop:
    name: str

    def stop_if(self, condition: Value) -> None:
        with when(condition):
            _end_block(f"br label %{self.name}.end")


@contextmanager
def loop() -> Iterator[Loop]:
    name = TRACE.get().fresh_name()
    statement(f"br label %{name}.top\n{name}.top:")
    yield Loop(name)
    statement(f"br label %{name}.top\n{name}.end:")


@contextmanager
def counting(count: Value | int) -> Iterator[Value]:
    """Loop from 0 up to `count`."""
    index = Variable(U32(0))
    with loop() as steps:
        steps.stop_if(index.value >= U32(count))
        yield index.value
        index.value += 1


@contextmanager
def each_bit(mask: Value) -> Iterator[Value]:
    """Loop over the positions of the ones in `mask`, lowest first."""
    left = Variable(mask)
    with loop() as steps:
        steps.stop_if(left.value == 0)
        yield trailing_zeros(left.value)
        left.value &= left.value - 1
