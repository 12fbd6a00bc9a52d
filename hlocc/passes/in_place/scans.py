"""A scan that writes slice `i` of an output on the trip on which it reads slice `i` of an input can use one buffer."""

from collections.abc import Iterable, Mapping

from hlocc.ir import build
from hlocc.ir.attrs import Alias, TupleIndex
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import without_reshapes
from hlocc.ir.rewrite import rebuild, rebuild_from_originals
from hlocc.passes.fusion.groups import is_view
from hlocc.passes.loops.counting import proven_trips
from hlocc.passes.loops.induction import Course, courses
from hlocc.passes.loops.sinking import sliced_axis, start_along, window_shape
from hlocc.passes.loops.state import WhileLoop
from hlocc.passes.manager import note_fired
from hlocc.passes.simplify.updates import history

SMALLEST_STACK_BYTES = 2**20  # Sharing orders the body's kernels, which a smaller saving is not worth.

Sweep = tuple[int, Course]  # An axis, and the position along it on each trip.


def donated_results(entry: Computation, aliases: Iterable[Alias]) -> dict[Instruction, Instruction]:
    """For each result that is to take a parameter's buffer, that parameter."""
    pairs = (alias for alias in aliases if len(alias.output) == (entry.root.op is Op.TUPLE) and not alias.index)
    return {without_reshapes(entry.results[sum(alias.output)]): entry.parameters[alias.operand] for alias in pairs}


def share_scan_buffers(computation: Computation, donated: Mapping[Instruction, Instruction]) -> Computation:
    if Op.WHILE not in computation.ops:
        return computation

    def shared(original: Instruction, current: Instruction) -> Instruction | None:
        if original.op is not Op.WHILE or not original.shape.is_tuple or not (loop := WhileLoop.of(original)):
            return None
        pairs = _pairs(loop, computation, donated)
        return _sharing(current, loop, pairs) if pairs else None

    return rebuild_from_originals(computation, shared)


def _pairs(loop: WhileLoop, computation: Computation, donated: Mapping[Instruction, Instruction]) -> dict[int, int]:
    """For some outputs among the elements of the state, the input whose buffer each is to take."""
    if Op.DYNAMIC_UPDATE_SLICE not in loop.body.ops or not (trips := proven_trips(loop.node)):
        return {}
    outputs, inputs = _sweeps(loop, trips)
    users = computation.users
    results = {x.attrs.index: x for x in users[loop.node] if isinstance(x.attrs, TupleIndex)}

    def is_patched(output: int, source: int) -> bool:
        """Then a copy of the input, if it needs one, moves no more than the trips did."""
        taken = history(loop.updates[output].operands[1])[0]
        return taken.op is Op.DYNAMIC_SLICE and loop.reads.get(taken.operands[0]) == source

    def is_donated(output: int, source: int) -> bool:
        return output in results and donated.get(results[output]) is without_reshapes(loop.initial[source])

    def is_last_use(output: int, source: int) -> bool:
        array, is_large = loop.initial[source], loop.initial[source].shape.bytes >= SMALLEST_STACK_BYTES
        if not is_large or results.get(output) in donated or loop.initial.count(array) > 1:
            return False
        while array.op is Op.RESHAPE and len(users[array]) == 1:
            array = array.operands[0]
        is_given = Op.PARAMETER in (array.op, array.op is Op.GET_TUPLE_ELEMENT and array.operands[0].op)
        return len(users[array]) == 1 and not (is_given or is_view(array) or array.op is Op.CONSTANT)

    pairs: dict[int, int] = {}
    for suits in (is_patched, is_donated, is_last_use):
        for output in outputs.keys() - pairs.keys():
            for source, sweep in inputs.items():
                fits = sweep == outputs[output] and loop.initial[source].shape.compatible(loop.initial[output].shape)
                if fits and suits(output, source):
                    pairs[output] = source
                    del inputs[source]
                    break
    return pairs


def _sweeps(loop: WhileLoop, trips: int) -> tuple[dict[int, Sweep], dict[int, Sweep]]:
    """The elements that are only written, and those that are only read, each slice on one trip."""
    known = courses(loop, trips)

    def sweep(node: Instruction, index: int) -> Sweep | None:
        axis = sliced_axis(node)
        if axis is None or [loop.reads.get(x) == index for x in node.operands[:2]] != [True, False]:
            return None
        size, length = window_shape(node).dims[axis], node.operands[0].shape.dims[axis]
        course = known.get(start_along(node, axis))
        return (axis, course) if course and sorted(course) == [0, length - size] and size * trips == length else None

    outputs, inputs = {}, {}
    for index, update in enumerate(loop.updates):
        readers = loop.readers(index)
        sweeps = {sweep(reader, index) for reader in readers}
        if len(sweeps) != 1 or (only := sweeps.pop()) is None:
            continue
        if loop.is_invariant(index) and all(reader.op is Op.DYNAMIC_SLICE for reader in readers):
            inputs[index] = only
        elif readers == [update] and loop.body.users[update] == [loop.body.root] and loop.updates.count(update) == 1:
            outputs[index] = only
    return outputs, inputs


def _sharing(node: Instruction, loop: WhileLoop, pairs: Mapping[int, int]) -> Instruction:
    """Each output starts as its input, which the trips then read from there. The input is left with no reader."""
    sources = {source: loop.updates[output].operands[0] for output, source in pairs.items()}

    def redirected(inner: Instruction) -> Instruction | None:
        if inner.op is Op.DYNAMIC_SLICE and (source := loop.reads.get(inner.operands[0])) in sources:
            return inner.with_inputs((sources[source], *inner.operands[1:]))
        return None

    note_fired("share_scan_buffer")
    initial = build.elements(node.operands[0])
    start = build.inherit(build.tuple_(initial[pairs.get(i, i)] for i in range(len(initial))), node.operands[0])
    return node.replace(operands=(start,), calls=(loop.condition, rebuild(loop.body, redirected)))
