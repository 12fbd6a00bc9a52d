"""A dry run of the code generator: which elements a thread would compute, without emitting anything."""

import math
from collections.abc import Callable, Iterable

from hlocc.index.expr import Digit, Index, Level, Term, digits_of
from hlocc.index.folds import FOLDS, Axis, fold_needs, serial_axis
from hlocc.index.moves import Access, alternatives
from hlocc.ir.graph import post_order
from hlocc.ir.ops import Kind, Op
from hlocc.kernel.steps import Write
from hlocc.support.memo import memo
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Reads, Refusal

MAX_INDICES_PER_NODE = 8  # On average. Stencils of stencils would grow without bound.
MAX_INDEX_DEPTH = 128  # Simplifying an index recurses, and each reshape of a transpose can nest it deeper.

# A planner's say: what an element needs if the threads compute it together, or None if one thread does it alone.
Claim = Callable[[Access], list[Access] | None]


def trace(region: Region, roots: Iterable[Access], claim: Claim | None = None, limit: int = 0) -> Reads:
    reads: Reads = {}
    inside = region.position
    pending = [root.element for root in roots]
    if not limit:
        limit = MAX_INDICES_PER_NODE * (len(region.nodes) + len(region.inputs) + 8) + len(pending)
        limit += sum([len(node.operands) for node in region.nodes])
    while pending:
        if (access := pending.pop()) in reads:
            continue
        if len(reads) > limit:
            raise Refusal(f"'{access.node.name}' would be recomputed at too many different indices")
        if access.node not in inside:
            needs = _lookups(access.at)
        elif claim and (claimed := claim(access)) is not None:
            needs = _lookups(access.at) + [need.element for need in claimed]
        elif access.node.op.kind in FOLDS:
            needs = _lookups(access.at) + [need.element for need in fold_needs(access, own_axis(region, access))]
        else:
            needs = _needs(access)
        reads[access] = needs
        pending += needs
    return reads


@memo
def _lookups(terms: tuple[Term, ...]) -> list[Access]:
    return [Access(lookup.node, lookup.at) for term in terms for lookup in term.lookups]


@memo
def _needs(access: Access) -> list[Access]:
    """A growing region is traced again and again, mostly at the same indices."""
    node, at, _ = access
    if node.op.kind in (Kind.ELEMENTWISE, Kind.SOURCE) or node.op is Op.GET_TUPLE_ELEMENT:
        return _lookups(at) + [Access(operand, at) for operand in node.operands]
    if node.op.kind in (Kind.REINDEX, Kind.MOVE):
        if any(i.depth > MAX_INDEX_DEPTH for i in at):
            raise Refusal(f"'{node.name}' is read through too many rearrangements, one after another")
        choices = alternatives(node, at)
        guards = tuple(guard for choice in choices for guard in choice.guards)
        return _lookups(at) + [choice.element for choice in choices] + _lookups(guards)
    raise Refusal(f"'{node.name}' is a {node.op}, whose elements cannot be computed one by one where they are used")


def own_axis(region: Region, fold: Access) -> Axis:
    return serial_axis(fold.node, fold.at, f"fold{region.position[fold.node]}")


def repetitions(region: Region, reads: Reads) -> dict[Access, int]:
    """How many times over some elements are computed, because one thread's fold is inside another's loop.

    Work moves out of the innermost loops if it does not depend on them, but a loop never does.
    """
    loops: dict[Access, Digit] = {}
    for access, needs in reads.items():
        if access.node.op.kind in FOLDS and access.node in region:
            step = own_axis(region, access).digits[0]
            if step.size > 1 and any(step in digits_of(need.at) for need in needs):
                loops[access] = step
    if len(loops) < 2:
        return {}

    def trips(digits: Iterable[Digit]) -> int:
        return math.prod(digit.size for digit in digits)

    around: dict[Access, tuple[Digit, ...]] = {}  # Outermost first.
    found = {}
    for access in reversed(post_order(list(loops), reads.__getitem__)):
        outer, own = around.get(access, ()), digits_of(access.at)
        inner = (*outer, loops[access]) if access in loops else outer
        while outer and access not in loops and outer[-1] not in own:
            outer = outer[:-1]
        found[access] = trips(digit for digit in outer if digit not in own)
        for need in reads[access]:
            around[need] = max(around.get(need, ()), inner, key=trips)
    return found


def written(writes: Iterable[Write]) -> list[Access]:
    """What the writes need: their values, and the data that decides where they go."""
    return [access for write in writes for access in write.needs]


@memo
def extents(at: Index) -> tuple[int, int]:
    """How many elements an index runs through as its register digits do, and as its loop digits do."""
    digits = digits_of(at)
    unrolled, repeated = ([x.size for x in digits if x.level is level] for level in (Level.REGISTER, Level.LOOP))
    return math.prod(unrolled), math.prod(repeated)
