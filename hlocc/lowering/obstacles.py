"""Finding what will stop a module from running, though it compiles."""

from hlocc.ir.attrs import CustomCall, Literal
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.library_calls import library_routine
from hlocc.program.obstacles import elided_constant, unhandled_call
from hlocc.reference.host_routines import HANDLERS
from hlocc.support.machine import MIB

ON_THE_HOST = "eig and schur run on the host: the device waits while their matrices are copied and solved"


def elided_constants(module: Module) -> list[Instruction]:
    nodes = (node for computation in module.computations for node in computation.instructions)
    return [node for node in nodes if isinstance(node.attrs, Literal) and node.attrs.arrays is None]


def warnings(module: Module) -> list[str]:
    """One for each custom call's target, and one for all elided constants."""
    places = {elided_constant(node.name): node.span for node in elided_constants(module)[:1]}
    for computation in module.computations:
        for node in computation.instructions:
            if isinstance(node.attrs, CustomCall) and not library_routine(node):
                target = node.attrs.custom_call_target
                places.setdefault(ON_THE_HOST if target in HANDLERS else unhandled_call(target), node.span)
    return [span.report(message, "warning") if span else message for message, span in places.items()]


def over_the_limit(needed: int, limit: int | None) -> list[str]:
    if limit is None or needed <= limit:
        return []
    sizes = f"{needed / MIB:,.1f} MiB, over the limit of {limit / MIB:,.1f} MiB"
    return [f"the program needs {sizes}. 'hlocc explain' shows what is live"]
