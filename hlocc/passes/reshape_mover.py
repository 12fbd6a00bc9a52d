"""Sinks reshapes and transposes through elementwise operations, where they meet others and merge or cancel."""

from collections.abc import Iterator

from hlocc.ir import build
from hlocc.ir.attrs import Dims, Ints
from hlocc.ir.dimensions import inverse
from hlocc.ir.graph import Computation, Instruction, Module, post_order
from hlocc.ir.ops import Op
from hlocc.ir.queries import constant_array
from hlocc.ir.rewrite import map_computations
from hlocc.options import Options
from hlocc.passes.driver import ELEMENTWISE, apply_rules
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.relink import relink
from hlocc.passes.safety import is_regular
from hlocc.passes.simplify import reshapes
from hlocc.support.frozen import frozen

_MERGING = (reshapes.needless_reshape, reshapes.merge_reshapes, reshapes.merge_transposes)
_ELEMENTWISE = frozenset(ELEMENTWISE)


@frozen
class _Move:
    """A reshape or a transpose, apart from what it is applied to."""

    source: Ints
    result: Ints
    order: Ints | None  # None for a reshape.

    @staticmethod
    def of(node: Instruction) -> "_Move | None":
        if node.op not in (Op.RESHAPE, Op.TRANSPOSE):
            return None
        order = node.attrs_as(Dims).dimensions if node.op is Op.TRANSPOSE else None
        return _Move(node.operands[0].shape.dims, node.shape.dims, order)

    def inverted(self) -> "_Move":
        return _Move(self.result, self.source, None if self.order is None else inverse(self.order))

    def apply(self, x: Instruction) -> Instruction:
        return build.reshape(x, self.result) if self.order is None else build.transpose(x, self.order)


def move_reshapes(module: Module, options: Options) -> Module:
    moved = map_computations(module, lambda c: _Mover(c).run() if is_regular(c) else c)
    return module if moved is module else apply_rules(moved, _MERGING, options)


class _Mover:
    """Decides for a connected region of operations at a time: a value with two users blocks a move step by step."""

    def __init__(self, computation: Computation) -> None:
        self.computation, self.users = computation, computation.users
        self.entries: dict[Instruction, _Move] = {}  # The reshapes and transposes that may sink.
        self.inside: dict[Instruction, _Move] = {}  # The operations that could be done before such a move.
        for node in computation.instructions:
            if (move := _Move.of(node)) and self.inside.get(node.operands[0]) != move.inverted():
                self.entries[node] = move
            elif node.op in _ELEMENTWISE and (move := self._common_move(node)):
                self.inside[node] = move

    def run(self) -> Computation:
        moving = {node for region in self._regions() if self._pays(region) for node in region}
        if not moving:
            return self.computation
        old = self.computation
        new: dict[Instruction, Instruction] = {}
        early: dict[Instruction, Instruction] = {}  # Each value of a region, before the move.
        for node in old.instructions:
            if node in moving and node in self.inside:
                move = self.inside[node]
                operands = tuple(early.get(x) or _unmoved(new[x], move) for x in node.operands)
                early[node] = node.replace(operands=operands, shape=node.shape.with_dims(move.source), after=())
                new[node] = build.inherit(move.apply(early[node]), node)
                note_fired("sink_reshape" if move.order is None else "sink_transpose")
            else:
                new[node] = relink(node, new)
                if node in moving:
                    early[node] = new[node].operands[0]
        effects = [new[node] for node in old.effects]
        return old.ending_in(new[old.root], effects)

    def _common_move(self, node: Instruction) -> _Move | None:
        if node.any_operand(lambda x: x.shape.dims != node.shape.dims):
            return None
        moves = {self.entries.get(x) or self.inside.get(x) for x in node.operands if not self._takes_any_shape(x)}
        return moves.pop() if len(moves) == 1 else None

    def _takes_any_shape(self, node: Instruction) -> bool:
        if node.op is Op.RNG:  # Which number lands where is arbitrary, but another user would see the change.
            return len(self.users[node]) == 1 and node is not self.computation.root
        return node.op is Op.CONSTANT or (node.op is Op.BROADCAST and node.operands[0].shape.is_scalar())

    def _regions(self) -> Iterator[list[Instruction]]:
        def neighbours(node: Instruction) -> list[Instruction]:
            operands = (
                [x for x in node.operands if x in self.inside or x in self.entries] if node in self.inside else []
            )
            return operands + [user for user in self.users[node] if user in self.inside]

        seen: set[Instruction] = set()
        for node in self.inside:
            if node not in seen:
                region = post_order([node], neighbours)
                seen.update(region)
                yield region

    def _pays(self, region: list[Instruction]) -> bool:
        """Whether there are no more moves afterwards than before."""
        before = after = 0
        for node in region:
            outsiders = [user for user in self.users[node] if user not in self.inside]
            undoing = self.inside[node].inverted() if node in self.inside else None
            cancelled = sum(_Move.of(user) == undoing for user in outsiders) if undoing else 0
            before += (node in self.entries) + cancelled
            after += node is self.computation.root or len(outsiders) > cancelled
        return after <= before


def _unmoved(node: Instruction, move: _Move) -> Instruction:
    """What the move turns into this constant, broadcast scalar or `rng`."""
    shape = node.shape.with_dims(move.source)
    if node.op is not Op.CONSTANT:
        return node.replace(shape=shape)
    array = constant_array(node)
    if array is None:
        return build.inherit(move.inverted().apply(node), node)
    array = array.reshape(move.source) if move.order is None else array.transpose(inverse(move.order))
    return build.inherit(build.constant(array, shape.dtype), node)


RESHAPE_MOVER = Pass("reshape-mover", move_reshapes, "Sinks reshapes and transposes through elementwise operations.")
