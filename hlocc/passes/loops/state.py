"""A `while` seen element by element, and making one with a different state."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field

from hlocc.ir import build
from hlocc.ir.attrs import TupleIndex
from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Op
from hlocc.ir.queries import trip_count, with_trip_count
from hlocc.passes.relink import relink
from hlocc.passes.safety import is_regular
from hlocc.support.frozen import frozen


@frozen
class WhileLoop:
    node: Instruction
    condition: Computation
    body: Computation
    initial: Sequence[Instruction]  # For each element of the state, its value before the loop,
    updates: Sequence[Instruction]  # and what the body makes of it.
    reads: Mapping[Instruction, int]  # The instructions of the condition and the body that are an element.

    @staticmethod
    def of(node: Instruction) -> "WhileLoop | None":
        """None if the state is a tuple that the loop handles as a whole, or has no element to keep effects alive."""
        (condition, body), [start] = node.calls, node.operands
        if not (is_regular(condition) and is_regular(body)):
            return None
        if not node.shape.is_tuple:
            reads = {condition.parameters[0]: 0, body.parameters[0]: 0}
            return WhileLoop(node, condition, body, [start], [body.root], reads)
        if node.has_effect and not node.shape.elements:
            return None
        users = [user for part in node.calls for user in part.users[part.parameters[0]]]
        if body.root.op is not Op.TUPLE or any(user.op is not Op.GET_TUPLE_ELEMENT for user in users):
            return None
        reads = {user: user.attrs_as(TupleIndex).index for user in users}
        return WhileLoop(node, condition, body, build.elements(start), body.root.operands, reads)

    def is_invariant(self, index: int) -> bool:
        return self.reads.get(self.updates[index]) == index

    def needed(self, results: Iterable[int], imports: "Imports | None" = None) -> list[int]:
        """The elements that the condition, the effects and some results depend on, once the imports are made."""
        values, ends = (imports.values, set(imports.carried)) if imports else ({}, set())

        def inputs(item: Instruction | int) -> Sequence[Instruction | int]:
            if isinstance(item, int):
                return [self.updates[item]]
            if item in values:
                return [values[item]]
            if item in ends:
                return []
            return [self.reads[item]] if item in self.reads else item.operands

        roots: list[Instruction | int] = [self.condition.root, *self.condition.effects, *self.body.effects, *results]
        if self.node.has_effect:
            roots.append(0)  # Only through an element does what replaces the loop still refer to it.
        return sorted(item for item in post_order(roots, inputs) if isinstance(item, int))

    def readers(self, index: int) -> list[Instruction]:
        """What uses an element in the condition or the body, other than to hand it on in its place."""
        found: list[Instruction] = []
        for read in (read for read, own in self.reads.items() if own == index):
            users = self.body.users[read] if read in self.body.users else self.condition.users[read]
            is_handed_on = self.updates[index] is read and self.updates.count(read) == 1
            found += [user for user in users if not (is_handed_on and user is self.body.root)]
        return found

    def varying(self) -> list[int]:
        return [index for index in range(len(self.updates)) if not self.is_invariant(index)]


@frozen
class Imports:
    """Values from outside a loop that are to stand for instructions inside it."""

    values: Mapping[Instruction, Instruction] = field(default_factory=dict)
    carried: Sequence[Instruction] = ()  # These join the state. The rest of each value is computed again inside.


def restated(loop: WhileLoop, results: Iterable[int], imports: Imports) -> Instruction:
    """A replacement for the loop that carries only what it needs for some elements of its result.

    The other elements keep their initial values.
    """
    kept = loop.needed(results, imports)
    start = build.tuple_([*(loop.initial[index] for index in kept), *imports.carried])

    def rebuilt(old: Computation, outputs: Sequence[Instruction], is_body: bool) -> Computation:
        state = build.parameter(0, start.shape, old.parameters[0].name)
        elements = build.elements(state)
        own, carried = dict(zip(kept, elements)), elements[len(kept) :]
        new = dict(zip(imports.carried, carried))

        def inputs(node: Instruction) -> Sequence[Instruction]:
            if node in imports.values:
                return [imports.values[node]]
            return () if node in new or node in loop.reads else node.operands

        # Everything is copied, since other loops may share the old computation.
        for node in post_order([*old.effects, *outputs], inputs):
            if node in imports.values:
                new[node] = new[imports.values[node]]
            elif node in loop.reads:
                new[node] = build.inherit(own[loop.reads[node]], node)
            elif node not in new:
                new[node] = relink(node.replace(after=()), new)
        values = [new[output] for output in outputs]
        root = build.inherit(build.tuple_([*values, *carried]), old.root) if is_body else values[0]
        return Computation.of(old.name, [state], root, [new[effect] for effect in old.effects])

    condition = rebuilt(loop.condition, [loop.condition.root], is_body=False)
    body = rebuilt(loop.body, [loop.updates[index] for index in kept], is_body=True)
    node = build.while_(start, condition, body)
    if (trips := trip_count(loop.node)) is not None:
        node = with_trip_count(node, trips)
    final = dict(zip(kept, build.elements(build.inherit(node, loop.node))))
    values = [final.get(index, initial) for index, initial in enumerate(loop.initial)]
    return build.tuple_(values) if loop.node.shape.is_tuple else values[0]
