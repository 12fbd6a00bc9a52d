"""A computation as a graph of groups, each of which is to be one launch."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from operator import attrgetter

from hlocc.ir import build
from hlocc.ir.attrs import TupleIndex
from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import scalar_constant, without_reshapes
from hlocc.ir.rewrite import rebuild
from hlocc.passes.fusion.seeds import open_seeds
from hlocc.passes.fusion.updates import SMALLEST_BYTES, contested_updates, readers_of, updates_of_state
from hlocc.tiling.ffts import has_kernel
from hlocc.tiling.region import Region, operands_of

COMPUTED = (Kind.ELEMENTWISE, Kind.REINDEX, Kind.MOVE, Kind.REDUCTION, Kind.CONTRACTION, Kind.ALGORITHM)
VIEWS = (Op.BROADCAST, Op.RESHAPE, Op.CONSTANT, Op.SLICE, Op.IOTA)
LONGEST_CHAIN = 200
LONGEST_VIEW = 24  # Views are fused without asking the planner, which refuses indices that nest too deep.
SEARCH_LIMITS = (8, 32)  # Groups further apart are taken to depend on each other, so that time stays linear.

Nodes = dict[Instruction, None]  # A set that keeps its order.


def is_fusable(node: Instruction) -> bool:
    if node.op is Op.GET_TUPLE_ELEMENT:
        return node.operands[0].op.kind in COMPUTED and is_fusable(node.operands[0])
    if node.op is not Op.IOTA and (node.op.kind not in COMPUTED or (node.op is Op.FFT and not has_kernel(node))):
        return False
    # Core HLO has none of what follows, but a user can run the fusion pass alone.
    if node.op.kind is Kind.ELEMENTWISE and node.any_operand(lambda x: x.shape.dims != node.shape.dims):
        return False
    shapes = [*(node.shape.elements or [node.shape]), *[operand.shape for operand in node.operands]]
    return all(shape.is_array and shape.size > 0 and not shape.dynamic for shape in shapes)


def is_view(node: Instruction) -> bool:
    """Whether it costs nothing where it is used, so that every user gets a copy."""
    return node.op in VIEWS and (scalar_constant(node) is not None if node.op is Op.CONSTANT else is_fusable(node))


def _views(computation: Computation, overwritten: Iterable[Instruction]) -> Collection[Instruction]:
    """Not the slices of an array that is overwritten, since they may have to be taken before their users can run."""
    early = {node for array in overwritten for node in readers_of(array, computation) if node.op is Op.SLICE}
    lengths: dict[Instruction, int] = {}
    for node in filter(is_view, computation.instructions):
        length = 1 + sum(lengths.get(operand, 0) for operand in node.operands)
        if length <= LONGEST_VIEW and node not in early:
            lengths[node] = length
    return lengths


@dataclass(eq=False)
class Group:
    members: Nodes  # Empty for what cannot be fused.
    inputs: Nodes
    owned: Nodes  # What other groups get from here. Other members are copies, or have no users outside.
    position: int  # Of its last instruction.
    level: int = 0  # Greater than that of every group that it depends on.
    us: float | None = field(default=None, repr=False)  # Its estimated time, once asked for.
    promised: Collection[Instruction] = ()  # What it is to store for groups that are not yet among the readers.


class Groups:
    def __init__(
        self, computation: Computation, join_chains: bool = False, borrowed: Collection[Instruction] = ()
    ) -> None:
        """`borrowed` are the parameters that the computation may not overwrite."""
        computation, seeds = open_seeds(_prepared(computation))
        self.computation = computation
        self._seeds = {node: seed for seed in seeds for node in seed}
        self.position = computation.position
        self.owner: dict[Instruction, Group] = {}
        self.readers: dict[Instruction, dict[Group, None]] = {node: {} for node in computation.instructions}
        self.alive: dict[Group, None] = {}
        self._producers: dict[Group, list[Group]] = {}  # These two remember answers until a neighbour changes.
        self._consumers: dict[Group, list[Group]] = {}
        self._updates: dict[Instruction, Instruction] = {}  # By array. Each waits for the array's other readers.
        self.updates_of_state = updates_of_state(computation, borrowed)
        updates = contested_updates(computation)
        self._views = _views(computation, updates)
        previous_effect: list[Instruction] = []
        for node in computation.instructions:
            if node in self._views:
                continue
            if seed := self._seeds.get(node):
                if node is seed[-1]:
                    self._add_seed(seed)
            elif not is_fusable(node):
                self._add_opaque(node, [*node.operands, *previous_effect * node.has_effect])
                previous_effect = [node] if node.has_effect else previous_effect
            elif node.op is Op.GET_TUPLE_ELEMENT:
                self.owner[node] = group = self.owner[node.operands[0]]
                group.members[node] = group.owned[node] = None
            else:
                self._add_fusable(node, join_chains)
        self._add_opaque(None, [computation.root])
        for array, update in updates.items():
            self._make_wait(update, array)

    def _make_wait(self, update: Instruction, array: Instruction) -> None:
        """The update is to follow the array's other readers, unless one of them needs it."""
        readers = list(self.readers[array])
        if update not in self.owner or not any(self._depends(reader, self.owner[update]) for reader in readers):
            self._updates[array] = update
            self._forget_waits([array])
            self._raise_levels(readers)

    def _add_opaque(self, node: Instruction | None, needs: Iterable[Instruction]) -> None:
        inputs: Nodes = {}
        for need in needs:
            while need.op is Op.RESHAPE and need in self._views:
                need = need.operands[0]
            if need not in self.owner and need.op is Op.CONSTANT:
                self._add_opaque(need, [])
            elif need not in self.owner:
                self._add_fusable(need, join_chains=False)
            inputs[need] = None
        self._insert(Group({}, inputs, {node: None} if node else {}, self.position[node or self.computation.root]))

    def _add_group(self, nodes: Sequence[Instruction], owned: Iterable[Instruction]) -> Group:
        """With its own copies of the views that the nodes use."""
        group = Group(dict.fromkeys(nodes), {}, dict.fromkeys(owned), self.position[nodes[-1]])
        pending = [operand for node in nodes for operand in node.operands]
        for operand in pending:
            if operand in group.members:
                continue
            if operand in self._views:
                group.members[operand] = None
                pending += operand.operands
            else:
                group.inputs[operand] = None
        self._insert(group)
        return group

    def _add_seed(self, seed: Sequence[Instruction]) -> None:
        users, root = self.computation.users, self.computation.root
        self._add_group(seed, (node for node in seed if node is root or not set(seed).issuperset(users[node])))

    def _add_fusable(self, node: Instruction, join_chains: bool) -> None:
        group = self._add_group([node], [node])
        if join_chains and node.op.kind is Kind.ELEMENTWISE:
            # An elementwise value with one elementwise user is always better fused, so the cost model is not asked.
            for operand in filter(self._is_link, dict.fromkeys(node.operands)):
                earlier = self.owner[operand]
                if earlier.members and len(group.members) + len(earlier.members) <= LONGEST_CHAIN:
                    pair = group, earlier
                    self.replace(pair, [group := self.union(pair)])

    def _is_link(self, node: Instruction) -> bool:
        return node.op.kind is Kind.ELEMENTWISE and len(self.computation.users[node]) == 1 and node not in self._seeds

    def _insert(self, group: Group) -> None:
        self.alive[group] = None
        for node in group.owned:
            self.owner[node] = group
        for node in group.inputs:
            self.readers[node][group] = None
        group.level = 0
        for producer in self.producers(group):
            self._consumers.pop(producer, None)
            group.level = max(group.level, producer.level + 1)

    def producers(self, group: Group) -> list[Group]:
        if group not in self._producers:
            found = dict.fromkeys(map(self.owner.__getitem__, group.inputs))
            for array, writer in self._writers(group):
                found |= {reader: None for reader in self.readers[array] if writer is group is not reader}
            self._producers[group] = list(found)
        return self._producers[group]

    def consumers(self, group: Group) -> list[Group]:
        if group not in self._consumers:
            found = {reader: None for node in group.owned for reader in self.readers[node]}
            found |= {writer: None for _, writer in self._writers(group) if writer is not group}
            self._consumers[group] = list(found)
        return self._consumers[group]

    def is_overwritten(self, array: Instruction) -> bool:
        """Whether an update waits for its readers."""
        return array in self._updates

    def _writers(self, group: Group) -> list[tuple[Instruction, Group]]:
        """Each of the group's inputs that is to be overwritten, and the group that does that."""
        found = []
        for array in filter(self._updates.__contains__, group.inputs) if self._updates else ():
            writer = self.owner.get(self._updates[array])
            if writer and writer in self.readers[array] and self._updates[array] in writer.owned:
                found.append((array, writer))
        return found

    def _forget_waits(self, arrays: Iterable[Instruction]) -> None:
        for array in filter(self._updates.__contains__, arrays) if self._updates else ():
            for reader in self.readers[array]:
                self._producers.pop(reader, None)
                self._consumers.pop(reader, None)

    def union(self, parts: Sequence[Group], copied: Group | None = None) -> Group:
        """The group that the parts would make, with its own copy of another."""
        everything = [*parts, copied] if copied else parts
        members: Nodes = {}
        inputs: Nodes = {}
        for part in everything:
            members |= part.members
            inputs |= part.inputs
        for node in inputs.keys() & members.keys():
            del inputs[node]
        # While groups are still being added, a node with no reader yet may get one.
        readers, inside = self.readers, set(parts).issuperset
        owned = {node: None for part in parts for node in part.owned if not (readers[node] and inside(readers[node]))}
        return Group(members, inputs, owned, max([part.position for part in parts]))

    def region(self, group: Group) -> Region:
        nodes = tuple(sorted(group.members, key=self.position.__getitem__))
        inputs = dict.fromkeys(filter(group.inputs.__contains__, operands_of(nodes)))
        outputs = [x for x in filter(group.owned.__contains__, nodes) if self.readers[x] or x in group.promised]
        return Region(nodes, tuple(inputs), tuple(outputs))

    def replace(self, old: Iterable[Group], new: Iterable[Group]) -> None:
        for group in old:
            self._forget_waits(group.inputs)
            del self.alive[group]
            self._producers.pop(group, None)
            self._consumers.pop(group, None)
            for node in group.inputs:
                del self.readers[node][group]
                self._consumers.pop(self.owner[node], None)
        new = list(new)
        for group in new:
            self.owner.update(dict.fromkeys(group.owned, group))
            for node in group.owned:
                for reader in self.readers[node]:
                    self._producers.pop(reader, None)
        for group in new:
            self._insert(group)
        for group in new:
            self._forget_waits(group.inputs)
        self._raise_levels(new)

    def _raise_levels(self, changed: list[Group]) -> None:
        for group in changed:  # The list grows as levels rise.
            for consumer in self.consumers(group):
                if consumer.level <= group.level:
                    consumer.level = group.level + 1
                    changed.append(consumer)

    def _depends(self, later: Group, earlier: Group) -> bool:
        is_above = later.level > earlier.level
        return is_above and (earlier in self.producers(later) or not self.can_merge((earlier, later)))

    def can_copy(self, copied: Group, takers: Collection[Group]) -> bool:
        """Whether each taker can still run before the copied group's inputs are overwritten."""
        writers = {writer for _, writer in self._writers(copied) if writer is not copied}
        if len(writers.intersection(takers)) > 1:
            return False
        return not any(self._depends(taker, writer) for writer in writers for taker in takers)

    def can_merge(self, parts: Collection[Group]) -> bool:
        """Whether no third group needs one of the two and is needed by the other."""
        earlier, later = sorted(parts, key=attrgetter("level"))
        if not (between := range(earlier.level + 1, later.level)):
            return True
        searches = (earlier, later, self.consumers), (later, earlier, self.producers)
        for limit, search in product(SEARCH_LIMITS, searches):  # From one end, it is often much shorter.
            if (found := _reaches(*search, between, limit)) is not None:
                return not found
        return False


def _reaches(
    start: Group, goal: Group, neighbours: Callable[[Group], list[Group]], levels: range, limit: int
) -> bool | None:
    """Whether a path leads through other groups, which are at these levels. None if the search takes too long."""
    low, high = levels.start, levels.stop
    pending = [group for group in neighbours(start) if low <= group.level < high]
    seen = set(pending)
    for group in pending:
        if len(seen) > limit:
            return None
        for neighbour in neighbours(group):
            if neighbour is goal:
                return True
            if low <= neighbour.level < high and neighbour not in seen:
                seen.add(neighbour)
                pending.append(neighbour)
    return False


def _prepared(computation: Computation) -> Computation:
    """Without dead code, which no group would own."""
    live = computation.ending_in(computation.root, computation.effects)
    return rebuild(computation if len(live.instructions) == len(computation.instructions) else live, _prepare)


def _prepare(node: Instruction) -> Instruction | None:
    if node.op is Op.SCATTER and is_fusable(node):
        node = _with_own_targets(node)
    if node.op is Op.TUPLE and node.any_operand(_is_large_fill):
        # Loops overwrite their state, and filling each array is cheaper than copying the first.
        return node.with_inputs(tuple(x.replace() if _is_large_fill(x) else x for x in node.operands), node.after)
    return _expose_elements(node) or node


def _is_large_fill(node: Instruction) -> bool:
    return node.op is Op.BROADCAST and node.shape.bytes >= SMALLEST_BYTES and is_view(node)


def _with_own_targets(scatter: Instruction) -> Instruction:
    """A scatter works in place, so each target must be in memory, and be none of its other operands.

    Nor should they come from it through larger arrays, which would then have to be stored, as in `x.at[i].add(x[j])`.
    """
    operands = list(scatter.operands)

    def fused_operands(x: Instruction) -> Sequence[Instruction]:
        is_large = (x.op is Op.GATHER or x.op.kind is Kind.ELEMENTWISE) and x.shape.size > operands[0].shape.size
        return x.operands if is_large or is_view(x) else ()

    for i in range(len(operands) // 2):
        target = without_reshapes(operands[i])
        others = post_order(operands[:i] + operands[i + 1 :], fused_operands)
        if is_view(target) or target in others:
            operands[i] = build.inherit(build.elementwise(Op.COPY, operands[i]), target)
    return scatter if tuple(operands) == scatter.operands else scatter.replace(operands=tuple(operands))


def _expose_elements(node: Instruction) -> Instruction | None:
    """A kernel's outputs are arrays, so whatever uses a fusable tuple gets it through its elements."""
    if node.shape.is_tuple and is_fusable(node):
        return build.inherit(build.tuple_(build.elements(node)), node)
    if node.op is Op.GET_TUPLE_ELEMENT and node.operands[0].op is Op.TUPLE:
        return node.operands[0].operands[node.attrs_as(TupleIndex).index]
    return None
