"""A fused computation taken apart again, so that one can ask what another fusion of it would have been.

A kernel may hold unrelated pieces of work side by side. Each such piece is a component.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hlocc.ir import build
from hlocc.ir.attrs import TupleIndex
from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import LOOP, is_marked
from hlocc.ir.rewrite import instantiate
from hlocc.passes.fusion.groups import is_view
from hlocc.support.frozen import frozen
from hlocc.support.grouping import grouped_by_use
from hlocc.tiling.region import Region


@frozen
class Origin:
    """Where an array comes from, seen through tuples and bitcasts."""

    node: Instruction
    bytes: int
    barrier: Instruction | None  # An `opt-barrier` or `add-dependency` on the way.


@dataclass(eq=False)
class Component:
    number: int  # Greater than that of every component that it depends on.
    holder: Instruction  # In the fused computation: its fusion, or else the one instruction that it is.
    nodes: tuple[Instruction, ...]
    outputs: tuple[Instruction, ...]
    origins: list[Origin] = field(default_factory=list)
    ancestors: int = 0  # A bit for each component that it depends on.


class Components:
    def __init__(self, computation: Computation) -> None:
        self.all: list[Component] = []
        self.owner: dict[Instruction, Component] = {}
        self._readers: dict[Instruction, set[Component | None]] = {}  # None is the caller.
        self.bitcasts: set[Instruction] = set()
        unfused: dict[Instruction, Instruction] = {}
        for node in computation.instructions:
            unfused[node] = self._unfuse(node, tuple(unfused[operand] for operand in node.operands))
        for origin in self.origins(unfused[computation.root]):
            self._readers[origin.node].add(None)

    def origins(self, value: Instruction) -> Iterator[Origin]:
        pending = [Origin(value, value.shape.bytes, None)]
        for origin in pending:
            node, size, barrier = origin.node, origin.bytes, origin.barrier
            if node in self.owner:
                yield origin
            elif node.op is Op.TUPLE:
                pending += [Origin(part, part.shape.bytes, barrier) for part in dict.fromkeys(node.operands)]
            elif size:
                is_barrier = node.op in (Op.OPT_BARRIER, Op.ADD_DEPENDENCY)
                pending.append(Origin(node.operands[0], size, node if is_barrier else barrier))

    def region(self, *components: Component) -> Region:
        """Of one kernel that does the work of all the components, which are given in order."""
        nodes = dict.fromkeys(node for component in components for node in component.nodes)
        inputs = dict.fromkeys(operand for node in nodes for operand in node.operands if operand not in nodes)
        outputs = [
            node for component in components for node in component.outputs if not self._stays_inside(node, components)
        ]
        return Region(tuple(nodes), tuple(inputs), tuple(outputs))

    def between(self, producer: Component, consumer: Component) -> Component | None:
        """A third component that needs the one and is needed by the other."""
        feeding = (self.owner[origin.node] for origin in consumer.origins)
        return next((component for component in feeding if component.ancestors >> producer.number & 1), None)

    def _stays_inside(self, output: Instruction, components: Sequence[Component]) -> bool:
        return bool(self._readers[output]) and self._readers[output].issubset(components)

    def _unfuse(self, node: Instruction, operands: tuple[Instruction, ...]) -> Instruction:
        if node.op is Op.FUSION and not is_marked(node, LOOP):
            new, region = instantiate(node.calls[0], operands), Region.of_fusion(node)
            members = {new[inner] for inner in region.nodes}
            for outputs in _unrelated(region):
                self._add(node, [new[output] for output in outputs], members)
            return new[node.calls[0].root]
        if node.op is Op.GET_TUPLE_ELEMENT and operands[0].op is Op.TUPLE:
            return operands[0].operands[node.attrs_as(TupleIndex).index]
        if node.op in (Op.OPT_BARRIER, Op.ADD_DEPENDENCY):
            return _barred(operands[0], node)
        twin = node.replace(operands=operands, after=())
        if node.op is Op.BITCAST:
            self.bitcasts.add(twin := twin.replace(op=Op.RESHAPE))
        elif node.op.kind is not Kind.STRUCTURE and node.op not in (Op.ASYNC_DONE, Op.SEND_DONE):
            self._add(node, [twin], {twin})
        return twin

    def _add(self, holder: Instruction, outputs: list[Instruction], members: set[Instruction]) -> None:
        """Each component has the bitcasts of its operands as reshapes of its own, as it had before it was fused."""

        def own_operands(node: Instruction) -> list[Instruction]:
            return [operand for operand in node.operands if operand in members or operand in self.bitcasts]

        component = Component(len(self.all), holder, tuple(post_order(outputs, own_operands)), tuple(outputs))
        inside = set(component.nodes)
        inputs = dict.fromkeys(
            operand for node in component.nodes for operand in node.operands if operand not in inside
        )
        component.origins = [origin for value in inputs for origin in self.origins(value)]
        for origin in component.origins:
            producer = self.owner[origin.node]
            component.ancestors |= producer.ancestors | 1 << producer.number
            self._readers[origin.node].add(component)
        for output in outputs:
            self.owner[output], self._readers[output] = component, set()
        self.all.append(component)


def _barred(value: Instruction, barrier: Instruction) -> Instruction:
    """A barrier for each part of a tuple, so that the parts can still be told apart."""
    if value.op is Op.TUPLE:
        return build.tuple_(_barred(part, barrier) for part in value.operands)
    return barrier.replace(operands=(value,), shape=value.shape, after=())


def _unrelated(region: Region) -> list[list[Instruction]]:
    """The outputs, in groups that share no work."""

    def work(output: Instruction) -> list[Instruction]:
        return [node for node in region.behind([output]) if node in region and not is_view(node)]

    return grouped_by_use(dict.fromkeys(region.outputs), work)
