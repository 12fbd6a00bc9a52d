"""The native handler of each instruction form, made once per process."""

import functools

import hlocc.sim.instructions  # noqa: F401  (fills the table of families)
from hlocc.diagnostics import suggestion
from hlocc.sim.forms import FAMILIES, Facts, Op, Shape
from hlocc.sim.native.jit import Function
from hlocc.sim.native.values import Value
from hlocc.sim.ptx import Malformed
from hlocc.sim.state import HANDLER, Options, Step, Warp
from hlocc.support.frozen import frozen

LONGEST_FAMILY = 7  # In dotted parts.


@frozen
class Handler:
    address: int
    facts: Facts


@functools.cache
def family_name(opcode: str) -> str:
    """The longest start of the opcode that names a family."""
    parts = opcode.split(".")
    if opcode.startswith(("barrier.cluster", "mapa.", "getctarank.")) or "multicast::cluster" in parts:
        raise Malformed("the simulator does not run clusters")
    for length in range(min(len(parts), LONGEST_FAMILY), 0, -1):
        if (name := ".".join(parts[:length])) in FAMILIES:
            return name
    raise Malformed(f"the simulator does not know this instruction{suggestion(parts[0], FAMILIES)}")


@functools.cache
def handler(opcode: str, shapes: tuple[Shape, ...], options: Options) -> Handler:
    name, facts = family_name(opcode), Facts()

    def body(warp: Warp, step: Step, mask: Value) -> None:
        op = Op(name, opcode.split(".")[name.count(".") + 1 :], shapes, options, facts, warp, step, mask)
        FAMILIES[name].semantics(op)
        op.check_all_used()

    return Handler(Function(HANDLER, body).address, facts)
