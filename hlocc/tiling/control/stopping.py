"""Proof that a member of a loop under `vmap` may stop on its own.

Such a loop goes on while any lane wants to. A lane may leave at once if, from then on, the trips would change nothing
that it wants to go on by or that is used after the loop. That is shown by simplifying the body for such a lane.
"""

from collections.abc import Hashable, Iterator, Mapping

from hlocc.index.digits import loop_digit
from hlocc.index.expr import Expr, Lookup, Within
from hlocc.index.moves import Access, alternatives
from hlocc.index.scatters import scattered_index
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import operation_key, reducer_op, scalar_constant
from hlocc.tiling.control.nest import Nest, Repetition
from hlocc.tiling.schedule import Refusal

Known = Instruction | bool  # A bool if all of the lane's elements have that value.


def lane_votes(nest: Nest) -> dict[Instruction, Repetition]:
    """Each `any` of a vector that nothing but a loop's condition uses, and without which that is false."""
    votes = {}
    for loop in nest.loops:
        is_own = not nest.users[loop.condition] and nest.conditions.count(loop.condition) == 1
        found = [term for term in _terms(nest, loop.condition) if _is_any(term) and term in loop.test]
        if is_own and len(found) == 1 and all(isinstance(item, Instruction) for item in loop.test):
            votes[found[0]] = loop
    return votes


def _terms(nest: Nest, condition: Instruction) -> Iterator[Instruction]:
    yield condition
    for term in condition.operands if condition.op is Op.AND else ():
        if len(nest.users[term]) == 1 and term not in nest.conditions:
            yield from _terms(nest, term)


def _is_any(node: Instruction) -> bool:
    if node.op is not Op.REDUCE or len(node.operands) != 2 or node.operands[0].shape.rank != 1:
        return False
    return reducer_op(node.calls[0]) is Op.OR and scalar_constant(node.operands[1]) == 0


def prove_stopping(nest: Nest, loop: Repetition, vote: Instruction) -> None:
    lane, wish = _LaneSimplifier(nest, loop), vote.operands[0]
    stopped = _implied(wish, False) | {x.current: False for x in loop.state if lane.always_equals(wish, x.current)}
    deciding = set(post_order([wish], lane.inside))
    after = lane.simplified([x.update for x in loop.state], stopped)
    for x in loop.state:
        is_used = nest.users[x.final] or x.final in (*nest.region.outputs, *nest.conditions)
        matters = is_used or x.current in deciding or x.current in stopped
        if matters and after[x.update] is not stopped.get(x.current, x.current):
            raise Refusal(f"a lane that has finished might still change '{x.update.name}' while others go on")


def _implied(flag: Instruction, value: bool) -> dict[Instruction, bool]:
    """The simplifier may have turned `select(not x, ...)` round."""
    return {flag: value} | (_implied(flag.operands[0], not value) if flag.op is Op.NOT else {})


class _LaneSimplifier:
    """Equal expressions come out as one instruction."""

    def __init__(self, nest: Nest, loop: Repetition) -> None:
        self._nest, self._loop = nest, loop
        self._own = {item for item in loop.test + loop.body if isinstance(item, Instruction)}
        self._known: dict[Hashable, Instruction] = {}
        self._flags: dict[Hashable, Instruction] = {}

    def inside(self, node: Instruction) -> tuple[Instruction, ...]:
        return node.operands if node in self._own else ()

    def always_equals(self, wish: Instruction, flag: Instruction) -> bool:
        """Whether the state carries the wish as a flag: it does at the start, and each trip keeps it so."""
        if flag.shape != wish.shape or flag is wish:
            return False
        state = self._loop.state
        (carried,) = (x for x in state if x.current is flag)

        def wish_of(values: Mapping[Instruction, Known]) -> Known:
            return self.simplified([wish], values)[wish]

        first = self.simplified([x.initial for x in state], {})
        if wish_of({x.current: first[x.initial] for x in state}) is not first[carried.initial]:
            return False
        going = self.simplified([x.update for x in state], {flag: True})
        # For a flag that is clear, the caller shows that neither it nor what the wish depends on changes.
        return wish_of({x.current: going[x.update] for x in state}) is going[carried.update]

    def simplified(self, roots: list[Instruction], given: Mapping[Instruction, Known]) -> dict[Instruction, Known]:
        new = dict(given)

        def operands(node: Instruction) -> tuple[Instruction, ...]:
            return () if node in given else self._nest.scatters.get(node, node).operands

        for node in post_order(roots, operands):
            if node not in new:
                new[node] = self._simplest(self._nest.scatters.get(node, node), [new[x] for x in operands(node)])
        return new

    def _simplest(self, node: Instruction, operands: list[Known]) -> Known:
        match node.op, operands:
            case Op.PARAMETER, _:
                return node
            case Op.CONSTANT, _ if node.shape.dtype is DType.PRED and (value := scalar_constant(node)) is not None:
                return bool(value)
            case op, [bool(flag)] if op.kind is Kind.REINDEX:
                return flag
            case Op.NOT, [bool(flag)]:
                return not flag
            case ((Op.AND | Op.OR), ([bool(flag), other] | [other, bool(flag)])):
                return other if flag == (node.op is Op.AND) else flag
            case Op.SELECT, [bool(flag), chosen, otherwise]:
                return chosen if flag else otherwise
            case Op.SELECT, [_, chosen, otherwise] if chosen is otherwise:
                return chosen
        arrays = tuple(
            x if isinstance(x, Instruction) else self._flag(x, old) for x, old in zip(operands, node.operands)
        )
        copy = self._known.setdefault((operation_key(node), arrays), node.with_inputs(arrays))
        return operands[0] if _writes_back(copy) else copy

    def _flag(self, value: bool, like: Instruction) -> Instruction:
        return self._flags.setdefault((value, like.shape), Instruction(Op.PARAMETER, (), shape=like.shape))


def _writes_back(node: Instruction) -> bool:
    """Whether a scatter or an update puts each element where it was taken from."""
    if node.op is Op.DYNAMIC_UPDATE_SLICE:
        target, update, *starts = node.operands
        return update.op is Op.DYNAMIC_SLICE and update.operands == (target, *starts)
    if node.op is not Op.SCATTER or node.calls[0].root is not node.calls[0].parameters[1]:
        return False
    target, _, update = node.operands
    at = tuple(loop_digit(f"position{d}", size).expr for d, size in enumerate(update.shape.dims))
    taken = _origin(Access(update, at))
    if taken.node.op is not Op.GATHER or taken.node.operands[0] is not target:
        return False
    (source,) = alternatives(taken.node, taken.at)
    return list(map(_form, source.at)) == list(map(_form, scattered_index(node, at)))


def _origin(access: Access) -> Access:
    while access.node.op.kind is Kind.REINDEX or access.node.op is Op.CONCATENATE:
        first, *others = alternatives(access.node, access.at)
        if others or first.guards:
            break
        access = first
    return access


def _form(index: Expr) -> Hashable:
    """Equal for a gather's index and a scatter's if they agree wherever the scatter's is in bounds."""
    terms: set[Hashable] = set()
    for atom, scale in index.terms:
        start = atom.value.terms[0][0] if isinstance(atom, Within) else atom
        terms.add(
            (_origin(Access(start.node, start.at)), atom.hi, scale) if isinstance(start, Lookup) else (atom, scale)
        )
    return frozenset(terms), index.constant
