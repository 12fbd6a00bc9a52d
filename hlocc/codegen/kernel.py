"""The generator's core: the value of any instruction at any symbolic index, computed on demand by one thread."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from hlocc.codegen.builder import Builder, Value
from hlocc.codegen.folds import FoldRegisters
from hlocc.codegen.indices import Condition, Indices, choose
from hlocc.codegen.locals import pick
from hlocc.codegen.memory import GlobalBuffer, load
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.scalar.elementwise import elementwise
from hlocc.codegen.scalar.exponential import quick_exp
from hlocc.codegen.shared import SharedAddresses
from hlocc.codegen.tile import Tile, each, registers
from hlocc.index.expr import Index, Level, Within, guards_of
from hlocc.index.folds import FOLDS, Axis, SlidingAxis, fold_accesses, initial_values
from hlocc.index.moves import Access, alternatives
from hlocc.ir.attrs import Iota, TupleIndex
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import SOFTMAX, constant_array, is_marked
from hlocc.kernel.steps import View
from hlocc.kernel.storage import Total
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Part
from hlocc.tiling.trace import own_axis

TensorMaps = dict[tuple[View, bool], int]  # The number of each that a kernel has asked for, and whether it rounds.


class Kernel:
    """Emits one part of a kernel."""

    def __init__(
        self,
        builder: Builder,
        region: Region,
        part: Part,
        block: Value,
        inputs: Mapping[Instruction, GlobalBuffer],
        outputs: Sequence[GlobalBuffer],
        tensor_maps: TensorMaps,
    ) -> None:
        self.builder, self.region, self.threads = builder, region, part.block_threads
        self.inputs, self.outputs = inputs, outputs
        self.shared, self.tensor_maps = SharedAddresses(builder, part.memory), tensor_maps
        self.indices = Indices(builder, block, part.blocks, self.threads, self.read)
        self.residents: dict[Instruction, Callable[[Index], Tile[Any]]] = {}  # In shared memory or in a `Local`.

    def read(self, node: Instruction, at: Index) -> Tile[Any]:
        """Values, or tuples of them where the node is a tuple. They are arbitrary where the index's guards fail."""
        return self.builder.memoised((node, at), lambda: self._element(node, at))

    def know(self, access: Access, tile: Tile[Any]) -> None:
        """Record what the threads have computed together, so that none does it again alone."""
        self.builder.scopes[-1][access.node, access.at] = tile

    def holds(self, guards: Sequence[Within]) -> Tile[Condition]:
        return Tile.of(registers(guards), partial(self.indices.holds, guards))

    def _element(self, node: Instruction, at: Index) -> Tile[Any]:
        if node in self.residents:
            return self.residents[node](at)
        if node in self.inputs:
            return load(self.indices, self.inputs[node], Access(node, at).offset, guards_of(at))
        match node.op, node.attrs:
            case Op.CONSTANT, _:
                literal, dtype = constant_array(node), node.shape.dtype
                assert literal is not None, "only constants that have values are fused"
                values = literal.reshape(-1, 1)
                slot = Access(node, at).offset
                return pick(
                    self.indices, lambda i: self.builder.constant(values[i].reshape(()), dtype), len(values), slot
                )
            case Op.IOTA, Iota(dimension):
                i = at[dimension]
                return Tile.of(registers([i]), lambda point: convert(self.indices.value(i, point), node.shape.dtype))
            case Op.GET_TUPLE_ELEMENT, TupleIndex(index):
                return each(itemgetter(index), self.read(node.operands[0], at))
            case Op.EXP, _ if node.shape.dtype is DType.F32 and is_marked(node, SOFTMAX):
                return each(quick_exp, self.read(node.operands[0], at))
            case op, _ if op.kind is Kind.ELEMENTWISE:
                return each(lambda *values: elementwise(node, values), *[self.read(x, at) for x in node.operands])
            case op, _ if op.kind in FOLDS:
                return self._fold_alone(Access(node, at))
        *guarded, last = alternatives(node, at)
        result = self.read(last.node, last.at)
        for choice in reversed(guarded):
            result = each(choose, self.holds(choice.guards), self.read(choice.node, choice.at), result)
        return result

    def _fold_alone(self, fold: Access) -> Tile[Any]:
        axis, total = own_axis(self.region, fold), self.start_fold(Total(fold, starts_at_initial=True))
        with self.indices.each(axis.digits[0]):
            self.accumulate(total, fold, axis)
        return total.result()

    def start_fold(self, total: Total) -> FoldRegisters:
        initial = tuple(self.read(x, ()).values[0] for x in initial_values(total.fold.node))
        return FoldRegisters(self.builder, total.fold, initial, total.starts_at_initial)

    def accumulate(self, total: FoldRegisters, fold: Access, axis: Axis) -> None:
        """Fold in the positions that the thread holds."""
        accesses = fold_accesses(fold.node, fold.at, axis.position)
        elements = [
            self._from_run(access, axis)
            if isinstance(axis, SlidingAxis) and axis.slides(fold.node, i)
            else self.read(access.node, access.at)
            for i, access in enumerate(accesses)
        ]
        guards = tuple(dict.fromkeys(guard for access in accesses for guard in access.guards))
        total.absorb(axis.at_level(Level.REGISTER), elements, self.holds(guards))

    def _from_run(self, element: Access, axis: SlidingAxis) -> Tile[Value]:
        run = self.read(element.node, axis.covering(element).at)
        digits = registers([*element.at, axis.in_run])
        return Tile.of(digits, lambda point: run[{**point, axis.run: self.indices.split(axis.in_run, point)[1]}])
