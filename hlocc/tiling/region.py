"""What one kernel is to compute: a fusion, or a set of instructions that may become one."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import field
from functools import cached_property
from itertools import chain, count
from operator import attrgetter

from hlocc.index.expr import ZERO, Expr, Index, Lookup, Within, delinearize, guards_of, linearize
from hlocc.index.moves import Access, window_start
from hlocc.ir.attrs import Dims
from hlocc.ir.graph import Instruction, post_order
from hlocc.ir.ops import Op
from hlocc.ir.queries import covers_target, operation_key
from hlocc.kernel.steps import Write
from hlocc.support.frozen import frozen


def node_key(node: Instruction) -> Hashable:
    return operation_key(node), len(node.operands)


def operands_of(nodes: Iterable[Instruction]) -> Iterator[Instruction]:
    return chain.from_iterable(map(attrgetter("operands"), nodes))


@frozen(eq=False, slots=False)
class Region:
    nodes: tuple[Instruction, ...]  # Operands before users.
    inputs: tuple[Instruction, ...]  # What the nodes use but do not include.
    outputs: tuple[Instruction, ...]
    _behind: dict[tuple[Instruction, ...], Sequence[Instruction]] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def of_fusion(fusion: Instruction) -> "Region":
        body = fusion.calls[0]
        nodes = tuple(node for node in body.instructions if node.op not in (Op.PARAMETER, Op.TUPLE))
        return Region(nodes, body.parameters, body.results)

    @staticmethod
    def of_nodes(nodes: tuple[Instruction, ...]) -> "Region":
        """Its output is the last of them."""
        inside = set(nodes)
        inputs = dict.fromkeys(operand for node in nodes for operand in node.operands if operand not in inside)
        return Region(nodes, tuple(inputs), nodes[-1:])

    @cached_property
    def position(self) -> dict[Instruction, int]:
        return dict(zip(self.nodes, count()))

    @cached_property
    def _operands(self) -> dict[Instruction, tuple[Instruction, ...]]:
        return defaultdict(tuple, {node: node.operands for node in self.nodes})

    def __contains__(self, node: Instruction) -> bool:
        return node in self.position

    @cached_property
    def key(self) -> Hashable:
        """Equal for regions that one kernel can serve."""
        return self.key_by(attrgetter("shape"), node_key)

    def key_by(
        self, of_input: Callable[[Instruction], Hashable], of_node: Callable[[Instruction], Hashable]
    ) -> Hashable:
        """As `key`, given functions that tell inputs apart as their shapes do, and nodes as `node_key` does."""
        number = dict(zip(self.inputs + self.nodes, count())).__getitem__
        links = map(number, chain(operands_of(self.nodes), self.outputs))
        return tuple(map(of_input, self.inputs)), tuple(map(of_node, self.nodes)), tuple(links)

    def behind(self, nodes: Iterable[Instruction]) -> Sequence[Instruction]:
        """The nodes, and all that they are computed from as far as the inputs, operands first."""
        if (roots := tuple(nodes)) not in self._behind:
            self._behind[roots] = post_order(roots, self._operands.__getitem__)
        return self._behind[roots]

    def cone(self, outputs: tuple[Instruction, ...]) -> "Region":
        """The part of the region that these need."""
        behind = self.behind(outputs)
        return Region(tuple(x for x in behind if x in self), tuple(x for x in behind if x not in self), outputs)

    def input_behind(self, node: Instruction) -> Instruction | None:
        """The input that the node is, or is a reshape of."""
        while node in self and node.op is Op.RESHAPE:
            node = node.operands[0]
        return None if node in self else node


@frozen
class Piece:
    """An array to be written to an output: all of it, an operand of a concatenate, or an update made in place."""

    output: int
    node: Instruction
    whole: tuple[int, ...]  # The output's dimensions.
    start: Index
    rows: Instruction | None = None  # If given, it has the output's row for each of the array's. Others are dropped.

    @property
    def size(self) -> int:
        return self.node.shape.size

    def write(self, at: Index, guards: Iterable[Within] = ()) -> Write:
        place = tuple(i + start for i, start in zip(at, self.start))
        if self.rows:
            place = Within.of(Lookup.of(self.rows, at[:-1], -1, self.whole[0]).expr, self.whole[0]).expr, at[-1]
            guards = (*guards, *place[0].guards)
        offset = linearize(place, self.whole)
        return Write(self.output, Access(self.node, at, tuple(dict.fromkeys((*guards_of(at), *guards)))), offset)

    def write_flat(self, position: Expr, guards: Iterable[Within] = ()) -> Write:
        return self.write(delinearize(position, self.node.shape.dims), (*position.guards, *guards))


def pieces_of(region: Region, in_place: Collection[int]) -> Iterator[Piece]:
    for output, node in enumerate(region.outputs):
        dims = node.shape.dims
        origin = (ZERO,) * len(dims)
        if output in in_place and node.op is Op.DYNAMIC_UPDATE_SLICE:
            yield Piece(output, node.operands[1], dims, window_start(node))
        elif covers_target(node):
            yield Piece(output, node.operands[2], dims, origin, rows=node.operands[1])
        elif node.op is Op.CONCATENATE and node not in operands_of(region.nodes):
            (axis,), start = node.attrs_as(Dims).dimensions, 0
            for part in node.operands:
                yield Piece(output, part, dims, (*origin[:axis], ZERO + start, *origin[axis + 1 :]))
                start += part.shape.dims[axis]
        else:
            yield Piece(output, node, dims, origin)
