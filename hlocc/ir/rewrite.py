"""Making changed copies of immutable graphs. What does not change keeps its identity."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from hlocc.ir.graph import Computation, Instruction, Module, post_order
from hlocc.ir.ops import Op
from hlocc.ir.queries import structural_key

Rewrite = Callable[[Instruction], Instruction | None]


def relinked(node: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction:
    """The node with its operands and control predecessors replaced as `new` says."""
    operands = tuple(map(new.get, node.operands, node.operands))
    after = node.after and tuple(map(new.get, node.after, node.after))
    return node if operands == node.operands and after == node.after else node.with_inputs(operands, after)


def rebuild(computation: Computation, rewrite: Rewrite) -> Computation:
    """Offer each instruction, its operands already rewritten, to `rewrite`, which returns a replacement or None.

    If anything changes, what has become dead is dropped.
    """
    new: dict[Instruction, Instruction] = {}
    for node in computation.instructions:
        current = relinked(node, new) if new else node
        current = rewrite(current) or current
        if current is not node:
            new[node] = current
    if not new:
        return computation
    parameters = [new.get(parameter, parameter) for parameter in computation.parameters]
    root = new.get(computation.root, computation.root)
    if computation.effects or (rebuilt := Computation.of(computation.name, parameters, root)).effects:
        # A replacement may bring in effects of its own, and the one for an effect may have none.
        everything = post_order([new.get(node, node) for node in computation.instructions], lambda node: node.operands)
        rebuilt = Computation.of(computation.name, parameters, root, [node for node in everything if node.has_effect])
    return replace(rebuilt, extras=computation.extras) if computation.extras else rebuilt


def rebuild_from_originals(
    computation: Computation, rewrite: Callable[[Instruction, Instruction], Instruction | None]
) -> Computation:
    """As `rebuild`, for a rewrite that has analysed the computation: it gets the original, then what is offered."""
    originals = iter(computation.instructions)
    return rebuild(computation, lambda current: rewrite(next(originals), current))


def map_computations(
    module: Module,
    transform: Callable[[Computation], Computation],
    enter: Callable[[Instruction], bool] = lambda caller: True,
) -> Module:
    """Transform the entry and what it reaches through callers that `enter` accepts, callees first."""

    def callees(computation: Computation) -> list[Computation]:
        return [callee for node in computation.callers if enter(node) for callee in node.calls]

    done: dict[Computation, Computation] = {}
    for computation in post_order([module.entry], callees):
        calls = {node: tuple([done[callee] for callee in node.calls]) for node in filter(enter, computation.callers)}
        changed = {node: new for node, new in calls.items() if new != node.calls}
        done[computation] = transform(_with_calls(computation, changed) if changed else computation)
    return module if done[module.entry] is module.entry else module.replace(entry=done[module.entry])


def _with_calls(computation: Computation, calls: Mapping[Instruction, tuple[Computation, ...]]) -> Computation:
    new: dict[Instruction, Instruction] = {}
    for node in computation.instructions:
        current = relinked(node, new)
        new[node] = current.replace(calls=calls[node]) if node in calls else current
    return replace(computation, root=new[computation.root], instructions=tuple(new.values()))


def with_shared_callees(node: Instruction, first: dict[Hashable, Computation]) -> Instruction:
    """The node calling, for each of its computations, the first of that structure that has been seen."""
    calls = tuple([first.setdefault(structural_key(callee), callee) for callee in node.calls])
    return node if calls == node.calls else node.replace(calls=calls)


def runs_launches(caller: Instruction) -> bool:
    """Whether the caller's computations are sequences of launches, as opposed to parts of a kernel."""
    return caller.op in (Op.WHILE, Op.CONDITIONAL, Op.CALL)


def instantiate(computation: Computation, arguments: Sequence[Instruction]) -> dict[Instruction, Instruction]:
    """A fresh copy of each instruction, with the arguments in place of the parameters."""
    new = dict(zip(computation.parameters, arguments))
    for node in computation.instructions:
        if node not in new:
            copy = relinked(node, new)
            new[node] = node.with_inputs(node.operands, node.after) if copy is node else copy
    return new


def cloned(computation: Computation) -> Computation:
    new = instantiate(computation, [parameter.replace() for parameter in computation.parameters])
    parameters = tuple([new[node] for node in computation.parameters])
    instructions = tuple([new[node] for node in computation.instructions])
    return replace(computation, parameters=parameters, root=new[computation.root], instructions=instructions)
