"""A fusion's loops and conditionals as one graph of arrays, with no tuples and no calls.

What control flow carries is a parameter of that graph. What a loop only hands on is the value from outside it.
"""

from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from hlocc.ir import build
from hlocc.ir.attrs import TupleIndex
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import constant_array, operation_key, trip_count
from hlocc.ir.shapes import Shape
from hlocc.support.memo import memo
from hlocc.tiling.control.scatters import scatter_as_selects, scatter_obstacle
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Refusal

LARGEST_LITERAL = 64  # Elements of a constant that a kernel has in its code.
DEEPEST_NESTING = 6  # Barriers are placed by going through each loop twice.
ON_DEMAND = (Kind.ELEMENTWISE, Kind.REINDEX, Kind.MOVE, Kind.REDUCTION, Kind.CONTRACTION)
_PLUMBING = (Op.PARAMETER, Op.TUPLE, Op.GET_TUPLE_ELEMENT, Op.OPT_BARRIER)


@dataclass(eq=False)
class Carried:
    """An array of a loop's state."""

    initial: Instruction
    current: Instruction
    update: Instruction
    final: Instruction


@dataclass(eq=False)
class Repetition:
    state: list[Carried]
    test: list["Item"]
    condition: Instruction
    body: list["Item"]
    trips: int | None


@dataclass(eq=False)
class Arm:
    condition: Instruction | None  # The last arm has none.
    body: list["Item"]
    values: list[Instruction]


@dataclass(eq=False)
class Fork:
    arms: list[Arm]
    results: list[Instruction]


Item = Instruction | Repetition | Fork
Nested = Instruction | tuple["Nested", ...]  # Like a shape.


@dataclass(eq=False)
class Nest:
    """Only what the outputs need."""

    items: list[Item]
    region: Region
    scatters: dict[Instruction, Instruction]  # The scatter that each of some selects stands for.
    loops: list[Repetition] = field(default_factory=list)
    flows: list[tuple[Instruction, Instruction]] = field(default_factory=list)  # A value, and the parameter it becomes.
    conditions: list[Instruction] = field(default_factory=list)
    users: dict[Instruction, list[Instruction]] = field(default_factory=lambda: defaultdict(list))  # With the flows.
    depth: dict[Instruction, int] = field(default_factory=lambda: defaultdict(int))  # In loops.


def is_literal(node: Instruction) -> bool:
    return node.op is Op.CONSTANT and constant_array(node) is not None and node.shape.size <= LARGEST_LITERAL


def obstacle(node: Instruction) -> str | None:
    """Why the instruction, apart from those that it calls, cannot be in a kernel with a loop."""
    if node.has_effect:
        return f"'{node.name}' has a side effect"
    if any(not leaf.is_array or not leaf.size or leaf.dynamic for _, leaf in node.shape.leaves()):
        return f"'{node.name}' has a token or an empty array"
    if _nesting(node) > DEEPEST_NESTING:
        return f"'{node.name}' nests loops and conditionals over {DEEPEST_NESTING} deep"
    if node.op is Op.SCATTER:
        return scatter_obstacle(node)
    if node.op.kind in ON_DEMAND or node.op in (*_PLUMBING, Op.IOTA, Op.CONSTANT, Op.WHILE, Op.CONDITIONAL):
        return None
    return f"'{node.name}' is a {node.op}, which needs a launch of its own"


@memo
def _nesting(node: Instruction) -> int:
    if node.op not in (Op.WHILE, Op.CONDITIONAL):
        return 0
    return 1 + max([_nesting(inner) for callee in node.calls for inner in callee.callers], default=0)


def nest_of(fused: Computation) -> Nest:
    unnester = _Unnester()
    items: list[Item] = []
    outputs = tuple(_leaves(unnester.inline(fused, fused.parameters, items)))
    live = set(post_order(outputs, lambda node: unnester.needs.get(node, node.operands)))
    items = _pruned(items, live)
    nest = Nest(items, Region((), (), ()), unnester.scatters)
    nest.region = Region(tuple(_surveyed(nest, items, 0)), fused.parameters, outputs)
    for node in nest.region.nodes:
        for operand in dict.fromkeys(node.operands):
            nest.users[operand].append(node)
    for value, parameter in nest.flows:
        nest.users[value].append(parameter)
    return nest


def _pruned(items: Sequence[Item], live: set[Instruction]) -> list[Item]:
    kept: list[Item] = []
    for item in items:
        match item:
            case Repetition() if any(x.final in live for x in item.state):
                item.state = [x for x in item.state if x.current in live]
                item.test, item.body = _pruned(item.test, live), _pruned(item.body, live)
                kept.append(item)
            case Fork(arms, results) if not live.isdisjoint(results):
                for arm in arms:
                    arm.body = _pruned(arm.body, live)
                    arm.values = [value for value, result in zip(arm.values, results) if result in live]
                item.results = [result for result in results if result in live]
                kept.append(item)
            case Instruction() if item in live:
                kept.append(item)
    return kept


def _surveyed(nest: Nest, items: Sequence[Item], depth: int) -> Iterator[Instruction]:
    """All the nodes in order. The nest's lists are filled on the way."""

    def placed(nodes: Sequence[Instruction], depth: int) -> Sequence[Instruction]:
        nest.depth.update(dict.fromkeys(nodes, depth))
        return nodes

    for item in items:
        match item:
            case Repetition(state):
                nest.loops.append(item)
                nest.conditions.append(item.condition)
                nest.flows += [(value, x.current) for x in state for value in (x.initial, x.update)]
                nest.flows += [(x.current, x.final) for x in state]
                yield from placed([x.current for x in state], depth + 1)
                yield from _surveyed(nest, item.test + item.body, depth + 1)
                yield from placed([x.final for x in state], depth)
            case Fork(arms, results):
                for arm in arms:
                    nest.conditions += [arm.condition] if arm.condition else []
                    nest.flows += zip(arm.values, results)
                    yield from _surveyed(nest, arm.body, depth)
                yield from placed(results, depth)
            case _:
                yield from placed([item], depth)


class _Unnester:
    def __init__(self) -> None:
        self.needs: dict[Instruction, list[Instruction]] = {}  # Of each parameter that control flow gives a value.
        self.scatters: dict[Instruction, Instruction] = {}
        self._known: ChainMap[Hashable, Instruction] = ChainMap()  # A map for each open loop or arm.

    def inline(self, computation: Computation, arguments: Sequence[Nested], items: list[Item]) -> Nested:
        new: dict[Instruction, Nested] = dict(zip(computation.parameters, arguments))
        for node in computation.instructions:
            if reason := obstacle(node):
                raise Refusal(reason)
            if node not in new:
                new[node] = self._value(node, [new[operand] for operand in node.operands], items)
        return new[computation.root]

    def _value(self, node: Instruction, operands: list[Nested], items: list[Item]) -> Nested:
        match node.op:
            case Op.TUPLE:
                return tuple(operands)
            case Op.GET_TUPLE_ELEMENT:
                assert isinstance(operands[0], tuple)
                return operands[0][node.attrs_as(TupleIndex).index]
            case Op.OPT_BARRIER | Op.COPY:
                return operands[0]
            case Op.WHILE:
                return self._loop(node, operands[0], items)
            case Op.CONDITIONAL:
                return self._fork(node, operands, items)
            case Op.CONSTANT if not is_literal(node):
                raise Refusal(f"the constant '{node.name}' is too large for a kernel's code")
        arrays = tuple(_leaves(tuple(operands)))
        copy = node.with_inputs(arrays)
        if node.op is Op.SCATTER:
            selected = self._added(scatter_as_selects(copy), arrays, items)
            if selected not in arrays:
                self.scatters[selected] = copy
            return selected
        copy = self._once(copy, items)
        if not node.shape.is_tuple:
            return copy
        return tuple(self._once(x.replace(name=f"{node.name}.{i}"), items) for i, x in enumerate(build.elements(copy)))

    def _once(self, node: Instruction, items: list[Item]) -> Instruction:
        key = operation_key(node), node.operands
        if key not in self._known:
            self._known[key] = node
            items.append(node)
        return self._known[key]

    def _added(self, root: Instruction, given: Sequence[Instruction], items: list[Item]) -> Instruction:
        """Takes in what has been built on the given nodes."""
        new = {node: node for node in given}
        for node in post_order([root], lambda node: () if node in given else node.operands):
            if node not in new:
                copy = node.replace(operands=tuple(new[x] for x in node.operands), name=node.name or str(node.op))
                new[node] = self._once(copy, items)
        return new[root]

    def _loop(self, node: Instruction, start: Nested, items: list[Item]) -> Nested:
        condition, body = node.calls
        initial, handed_on = list(_leaves(start)), _handed_on(body)
        current = [x if i in handed_on else _parameter(x.shape, f"{body.name}.{i}") for i, x in enumerate(initial)]
        final = [x if i in handed_on else _parameter(x.shape, f"{node.name}.{i}") for i, x in enumerate(initial)]
        state = _nested(node.shape, iter(current))
        test: list[Item] = []
        trip: list[Item] = []
        self._known = self._known.new_child()
        (goes_on,) = _leaves(self.inline(condition, [state], test))
        updates = _leaves(self.inline(body, [state], trip))
        self._known = self._known.parents
        carried = [Carried(*x) for i, x in enumerate(zip(initial, current, updates, final)) if i not in handed_on]
        for x in carried:
            self.needs |= {x.current: [x.initial, x.update], x.final: [x.current, goes_on]}
        items.append(Repetition(carried, test, goes_on, trip, trip_count(node)))
        return _nested(node.shape, iter(final))

    def _fork(self, node: Instruction, operands: list[Nested], items: list[Item]) -> Nested:
        (selector,), arms = _leaves(operands[0]), []
        for number, (branch, argument) in enumerate(zip(node.calls, operands[1:])):
            condition: Instruction | None = None if number == len(node.calls) - 1 else selector
            if condition and selector.shape.dtype is not DType.PRED:
                is_chosen = build.compare("EQ", selector, build.constant(number, selector.shape.dtype))
                condition = self._added(is_chosen, [selector], items)
            body: list[Item] = []
            self._known = self._known.new_child()
            arms.append(Arm(condition, body, list(_leaves(self.inline(branch, [argument], body)))))
            self._known = self._known.parents
        results = [_parameter(x.shape, f"{node.name}.{i}") for i, x in enumerate(arms[0].values)]
        for result, *values in zip(results, *(arm.values for arm in arms)):
            self.needs[result] = [*values, *(arm.condition for arm in arms if arm.condition)]
        items.append(Fork(arms, results))
        return _nested(node.shape, iter(results))


def _parameter(shape: Shape, name: str) -> Instruction:
    return build.parameter(0, shape, name)


def _leaves(value: Nested) -> Iterator[Instruction]:
    if isinstance(value, tuple):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _nested(shape: Shape, leaves: Iterator[Instruction]) -> Nested:
    return tuple([_nested(element, leaves) for element in shape.elements]) if shape.is_tuple else next(leaves)


def _handed_on(body: Computation) -> set[int]:
    """The leaves of the state that a body returns as it got them."""
    (state,) = body.parameters
    before = [_parameter(leaf, "") for _, leaf in state.shape.leaves()]
    new = {state: _nested(state.shape, iter(before))}
    for node in body.instructions:
        if node.op is Op.TUPLE:
            new[node] = tuple(new[operand] for operand in node.operands)
        elif isinstance(node.attrs, TupleIndex) and isinstance(whole := new[node.operands[0]], tuple):
            new[node] = whole[node.attrs.index]
        elif node is not state:
            new[node] = _nested(node.shape, iter([node for _ in node.shape.leaves()]))
    return {i for i, (old, leaf) in enumerate(zip(before, _leaves(new[body.root]))) if old is leaf}
