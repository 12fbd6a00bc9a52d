"""Two trips of a loop in one body.

A kernel that reads all of a value, as a dot does, cannot write the next value over it, so each trip would end with a
copy. With two trips in the body, the value goes to a temporary and back.
"""

from hlocc.ir import build
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import trip_count, with_trip_count
from hlocc.ir.rewrite import instantiate, map_computations, rebuild, runs_launches
from hlocc.options import Options
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.simplify import SIMPLIFY

MIN_TRIPS = 8


def pair_trips(module: Module, options: Options) -> Module:
    paired = map_computations(module, lambda computation: rebuild(computation, _paired), runs_launches)
    return module if paired is module else SIMPLIFY.run(paired, options)


def _paired(loop: Instruction) -> Instruction | None:
    if loop.op is not Op.WHILE or (trips := trip_count(loop) or 0) < MIN_TRIPS:
        return None
    (state,), (condition, body) = loop.operands, loop.calls
    kinds = [node.op.kind for node in body.instructions]
    # With more than one product, the state is mostly dead before its successor is written.
    if Kind.CONTROL in kinds or kinds.count(Kind.CONTRACTION) != 1:
        return None

    def trip(before: Instruction) -> Instruction:
        return instantiate(body, [before])[body.root]

    note_fired("pair_trips")
    twice = build.computation(f"{body.name}.twice", [state.shape], lambda before: trip(trip(before)))
    paired = build.while_(trip(state) if trips % 2 else state, condition, twice)
    return with_trip_count(build.inherit(paired, loop), trips // 2)


PAIR_TRIPS = Pass("pair-trips", pair_trips, "Puts two trips of a recurrence in one body, so that it needs no copies.")
