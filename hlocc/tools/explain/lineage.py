"""Which launches do the work of each instruction of the user's file.

Passes keep an instruction's place in the file, so most are simply found again. For one that a pass removes, the module
before is compared with the module after: what its users read instead stands for it. So no pass has to keep a record.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.rewrite import runs_launches
from hlocc.lowering.launches import is_launch
from hlocc.lowering.schedule import callees_run
from hlocc.support.frozen import frozen
from hlocc.tools.explain.labels import Labels

MOST_HEIRS = 8  # A constant that is folded into a thousand users leads to the first few.

Place = int  # An offset in the user's file.


@frozen
class Written:
    """An instruction as the user has it."""

    name: str
    op: str
    sources: tuple[str, ...]  # Its Python lines, innermost first, and then its line of the HLO text.
    removed_by: str | None  # A pass.
    launches: tuple[str, ...]  # Or loops. For a parameter, those that read it.


class Lineage:
    def __init__(self) -> None:
        self._removed: dict[Place, tuple[str, list[Place]]] = {}  # In order: the pass, and what stands for it.

    def add(self, pass_name: str, before: Module, after: Module) -> None:
        for node, heirs in _heirs(before, after).items():
            if node.span:
                _, places = self._removed.setdefault(node.span.offset, (pass_name, []))
                made = (operand for heir in heirs if not heir.span for operand in heir.operands)
                places += [heir.span.offset for heir in (*heirs, *made) if heir.span]

    def index(self, written: Module, scheduled: Module, labels: Labels) -> list[Written]:
        launches: dict[Place | None, dict[str, None]] = defaultdict(dict)
        lines: dict[Place | None, dict[str, None]] = defaultdict(dict)
        for node, holders in _holders(scheduled.entry):
            launches[_place(node)] |= dict.fromkeys(map(labels.name, holders))
            lines[_place(node)] |= dict.fromkeys(labels.python_lines(node))
        for place, (_, heirs) in reversed(self._removed.items()):
            launches[place] = {name: None for heir in heirs for name in launches[heir]}

        order = {twin.name: n for n, twin in enumerate(x for c in labels.computations.values() for x in c.instructions)}

        def described(node: Instruction) -> Written:
            place = _place(node)
            sources = dict.fromkeys([*labels.python_lines(node), *lines[place], labels.hlo_line(node)])
            removed_by = self._removed[place][0] if place in self._removed else None
            return Written(
                node.name,
                str(node.op),
                tuple(sources),
                removed_by,
                tuple(sorted(launches[place], key=order.__getitem__)),
            )

        return list(map(described, _instructions(written)))


def _heirs(before: Module, after: Module) -> dict[Instruction, list[Instruction]]:
    """For each instruction of which nothing is left, those of the new module that give or absorb its value."""
    at: dict[Place | None, list[Instruction]] = defaultdict(list)
    for node in _instructions(after):
        if node.span:
            at[node.span.offset].append(node)
    heirs: dict[Instruction, list[Instruction]] = {}
    callers: dict[Computation, list[Instruction]] = defaultdict(list)

    def successors(node: Instruction) -> list[Instruction]:
        left = at.get(_place(node))
        return ([twin for twin in left if twin.name == node.name] or left)[:MOST_HEIRS] if left else heirs.get(node, [])

    def candidates(node: Instruction, computation: Computation) -> Iterator[Instruction]:
        for user in computation.users[node]:
            for twin in successors(user):
                is_alike = twin.op is user.op and len(twin.operands) == len(user.operands)
                read = twin.operands[user.operands.index(node)] if is_alike else None
                yield read if read and read.span and read.shape.compatible(node.shape) else twin
        if node is before.entry.root:
            yield after.entry.root
        elif node is computation.root or node.has_effect:
            yield from (twin for caller in callers[computation] for twin in successors(caller))

    for computation in before.computations[::-1]:
        for node in computation.instructions[::-1]:
            if _place(node) not in at:
                heirs[node] = list(islice(dict.fromkeys(candidates(node, computation)), MOST_HEIRS))
            for callee in node.calls:
                callers[callee].append(node)
    return heirs


def _holders(computation: Computation) -> Iterator[tuple[Instruction, Iterable[Instruction]]]:
    """Each instruction with its launch. One that does no work has those that write its value, or else read it."""
    holders: dict[Instruction, dict[Instruction, None]] = {}
    for node in computation.instructions:
        if is_launch(node) or runs_launches(node):
            holders[node] = {node: None}
        else:
            holders[node] = {holder: None for operand in node.operands for holder in holders[operand]}
    for node in computation.instructions[::-1]:
        if not holders[node]:
            holders[node] = {holder: None for user in computation.users[node] for holder in holders[user]}
        yield node, holders[node]
        for callee in node.calls:
            if callee in callees_run(node):
                yield from ((inner, found or [node]) for inner, found in _holders(callee))
            else:
                yield from ((inner, [node]) for inner in _instructions(Module("", callee)))


def _instructions(module: Module) -> Iterator[Instruction]:
    return (node for computation in module.computations[::-1] for node in computation.instructions)


def _place(node: Instruction) -> Place | None:
    return node.span.offset if node.span else None
