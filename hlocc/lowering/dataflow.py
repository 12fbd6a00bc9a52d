"""Which array each part of each instruction stands for, seen through tuples, bitcasts, loops and branches."""

from collections.abc import Iterator, Mapping
from dataclasses import field

from hlocc.ir.attrs import Fft, Fusion, TupleIndex
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.shapes import Shape, ShapeIndex
from hlocc.support.frozen import frozen
from hlocc.support.memo import memo


@frozen(eq=False)
class Value:
    """An array that needs memory, and the instruction that first gives it."""

    node: Instruction
    shape: Shape
    size: int


Leaf = Value | None  # Tokens and empty arrays need no memory.
Tree = Leaf | tuple["Tree", ...]  # Nested like a shape.


@frozen
class Convention:
    """What a computation's caller expects. Parameters and results are counted by leaf, depth first."""

    homes: Mapping[int, int] = field(default_factory=dict)  # The results that must take a parameter's buffer.
    delivers: bool = True  # False if the caller will read the result wherever it is.


@frozen
class Overwrite:
    """An instruction has to write to an operand's buffer."""

    operand: int
    leaf: int
    old: Value
    new: Leaf  # None if it only destroys the contents.


def flatten(tree: Tree) -> list[Leaf]:
    return [leaf for part in tree for leaf in flatten(part)] if isinstance(tree, tuple) else [tree]


def leaf_numbers(shape: Shape) -> dict[ShapeIndex, int]:
    return {index: number for number, (index, _) in enumerate(shape.leaves())}


class Dataflow:
    """The values of one computation. `conventions` has those of the branches that are already scheduled."""

    def __init__(
        self, computation: Computation, convention: Convention, conventions: Mapping[Computation, Convention]
    ) -> None:
        self.computation, self.convention, self._conventions = computation, convention, conventions
        self.trees: dict[Instruction, Tree] = {}
        self.defines: dict[Instruction, list[Value]] = {}
        self.reads: dict[Instruction, list[Value]] = {}  # Distinct. Only what does work reads.
        self.overwrites: dict[Instruction, list[Overwrite]] = {}
        for node in computation.instructions:
            self._add(node)
        self.parameters = [leaf for node in computation.parameters for leaf in self.leaves(node)]
        self.results = self.leaves(computation.root)
        self._owned = {self.parameters[number] for number in convention.homes.values()}
        self._replaced = {write.new: write.old for writes in self.overwrites.values() for write in writes}

    def leaves(self, node: Instruction) -> list[Leaf]:
        return flatten(self.trees[node])

    def is_writable(self, value: Value) -> bool:
        return value.node.op not in (Op.CONSTANT, Op.PARAMETER) or value in self._owned

    def origin(self, value: Value) -> Value:
        """The first value in the series of in-place updates that gives this one."""
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def last_reads(self) -> dict[Value, int]:
        """The position of each value's last reader, or else of its definition. Results are read after the end."""
        nodes = self.computation.instructions
        last = {value: i for i, node in enumerate(nodes) for value in self.defines[node] + self.reads[node]}
        return last | {value: len(nodes) for value in self.results if value}

    def _add(self, node: Instruction) -> None:
        self.defines[node], self.reads[node], self.overwrites[node] = [], [], []
        if node.op.kind is Kind.STRUCTURE:
            self.trees[node] = self._renamed(node)
            return
        operands = [self.leaves(operand) for operand in node.operands]
        self.reads[node] = list(dict.fromkeys(value for leaves in operands for value in leaves if value))
        if node.op is Op.ASYNC_DONE:  # It reads the whole handle, so that the start's arrays live until now.
            self.trees[node] = self._element(node.operands[0], 1)
            return
        kept = invariant_state(node.calls[1]) if node.op is Op.WHILE else frozenset()
        if node.op is Op.ASYNC_START:  # Its handle holds the operands, then the results.
            operands = [[leaf for leaves in operands for leaf in leaves]]
            kept = frozenset(range(len(operands[0])))
        results: list[Leaf] = []
        for number, (_, shape) in enumerate(node.shape.leaves()):
            if number in kept:
                results.append(operands[0][number])
            elif size := shape.bytes:
                self.defines[node].append(Value(node, shape, size))
                results.append(self.defines[node][-1])
            else:
                results.append(None)
        self.trees[node] = _nest(node.shape, iter(results))
        for result, operand, leaf in self._in_place(node, len(results)):
            if result not in kept and (old := operands[operand][leaf]):
                self.overwrites[node].append(Overwrite(operand, leaf, old, None if result is None else results[result]))

    def _renamed(self, node: Instruction) -> Tree:
        match node.op:
            case Op.TUPLE:
                return tuple([self.trees[operand] for operand in node.operands])
            case Op.GET_TUPLE_ELEMENT:
                return self._element(node.operands[0], node.attrs_as(TupleIndex).index)
            case Op.AFTER_ALL:
                return None
        return self.trees[node.operands[0]]

    def _element(self, whole: Instruction, index: int) -> Tree:
        parts = self.trees[whole]
        assert isinstance(parts, tuple)
        return parts[index]

    def _in_place(self, node: Instruction, leaf_count: int) -> list[tuple[int | None, int, int]]:
        """Each result that takes an operand's buffer, that operand, and which of its leaves."""
        match node:
            case Instruction(Op.WHILE):
                return [(leaf, 0, leaf) for leaf in range(leaf_count)]
            case Instruction(Op.FUSION, _, Fusion(_, aliases)) if aliases:
                return [(alias.output[0] if alias.output else 0, alias.operand, 0) for alias in aliases]
            case Instruction(Op.FFT, _, Fft("IRFFT")):
                return [(None, 0, 0)]
            case Instruction(Op.CONDITIONAL):
                sources = {
                    result: (operand, leaf)
                    for operand, branch in enumerate(node.calls, 1)
                    for result, leaf in self._conventions.get(branch, Convention()).homes.items()
                }
                return [(result, operand, leaf) for result, (operand, leaf) in sources.items()]
        return []


def _nest(shape: Shape, leaves: Iterator[Leaf]) -> Tree:
    return tuple([_nest(element, leaves) for element in shape.elements]) if shape.is_tuple else next(leaves)


@memo
def invariant_state(body: Computation) -> frozenset[int]:
    """The leaves that a loop body hands on unchanged. The loop only reads their buffers."""
    flow = Dataflow(body, Convention(), {})
    return frozenset(i for i, (a, b) in enumerate(zip(flow.parameters, flow.results)) if a is b)
