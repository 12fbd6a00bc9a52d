"""Two 16-bit floats in one register, on which one instruction works. Packing them is slow work to leave to ptxas."""

from collections.abc import Callable

from hlocc.codegen.builder import Lane, Value, llvm_type

# The text of an operation on two vectors, given their type and their names.
PairForm = Callable[[str, str, str], str]


def pair_type(x: Value) -> str:
    return f"<2 x {llvm_type(x.dtype)}>"


def lane_of(pair: str, position: int, like: Value) -> Value:
    value = like.builder.emit(f"extractelement {pair_type(like)} {pair}, i32 {position}", like.dtype)
    value.lane = Lane(pair, position)
    return value


def _suits(value: Value, lane: Lane) -> bool:
    return value.lane.position == lane.position if value.lane else value.is_constant


def in_pairs(form: PairForm, x: Value, y: Value) -> Value | None:
    """The operation on whole pairs, if each operand is a constant or is at the same place in one.

    The other lane's operation comes to the same text, so the two share one instruction.
    """
    lane = x.lane or y.lane
    if not (lane and _suits(x, lane) and _suits(y, lane)):
        return None
    text = form(pair_type(x), *(value.lane.pair if value.lane else f"<{value}, {value}>" for value in (x, y)))
    return lane_of(x.builder.define_once(text), lane.position, x)
