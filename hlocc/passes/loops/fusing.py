"""Putting a loop or a conditional, and the work around it, into one kernel where the cost model finds that faster."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import cache

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, Module, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import LOOP, marked, structural_key, with_reason_outside
from hlocc.ir.rewrite import relinked
from hlocc.options import Options
from hlocc.passes.loops.constants import large_constants, with_constants_passed
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.safety import is_regular
from hlocc.support.frozen import frozen
from hlocc.tiling.control.nest import is_literal, obstacle
from hlocc.tiling.control.plan import NestPlan, has_control, plan_nest
from hlocc.tiling.control.pricing import launches_us, outside_us
from hlocc.tiling.control.split import kept_axes
from hlocc.tiling.metrics import flops
from hlocc.tiling.plan import MAX_BUFFERS
from hlocc.tiling.schedule import Refusal

_CONTROL = (Op.WHILE, Op.CONDITIONAL)
_VIEWS = (Op.BROADCAST, Op.RESHAPE, Op.IOTA, Op.CONSTANT, Op.TUPLE)


@frozen(eq=False)
class _Candidate:
    nodes: list[Instruction]
    outputs: list[Instruction]
    fusion: Instruction
    plan: NestPlan


def fuse_loops(module: Module, options: Options) -> Module:
    if not any(map(has_control, module.computations)):
        return module
    fuser = _LoopFuser(options)
    for computation in module.computations:  # From the inside out, so that pricing a deep nest does not recurse.
        for node in computation.callers:
            if node.op in _CONTROL:
                fuser.best_us(computation, node)
    return module.replace(entry=fuser.fused(module.entry))


class _LoopFuser:
    def __init__(self, options: Options) -> None:
        self.target = options.target
        self._plans: dict[Hashable, NestPlan | str] = {}
        self.fused = cache(self._fused)
        self.best_us = cache(self._least_us)

    def _fused(self, computation: Computation) -> Computation:
        """Outer loops are tried first."""
        outside: dict[tuple[Computation, ...], str] = {}
        while loop := next((x for x in computation.callers if x.op in _CONTROL and x.calls not in outside), None):
            try:
                computation = _with_fusion(
                    computation, self._widened(computation, loop, self._alone(computation, loop))
                )
                note_fired("fuse_loop")
            except Refusal as refusal:
                outside[loop.calls] = str(refusal)
        new: dict[Instruction, Instruction] = {}
        for node in computation.instructions:
            new[node] = relinked(node, new)
            if node.op in _CONTROL:
                inside = new[node].replace(calls=tuple(map(self.fused, node.calls)))
                new[node] = with_reason_outside(inside, outside[node.calls])
        return replace(computation, root=new[computation.root], instructions=tuple(new.values()))

    def _alone(self, computation: Computation, loop: Instruction) -> _Candidate:
        """The loop, with what makes its initial state element by element."""
        if not all(map(is_regular, (computation, *loop.calls))):
            raise Refusal("it is not in core HLO")
        if reason := obstacle(loop):
            raise Refusal(reason)
        # Planning takes time, and large products need tensor cores.
        if loop.op is Op.WHILE and flops(loop) / self.target.scalar_flops_per_us > 2 * self._outside_us(loop):
            raise Refusal("its products are faster on tensor cores, in launches of their own")
        core = _with_elements(computation, loop)
        largest = max((leaf.size for leaf in loop.shape.arrays()), default=0)
        simple = (Kind.ELEMENTWISE, Kind.REINDEX, Kind.MOVE)
        cheap = {x for x in computation.instructions if x.op.kind in simple and x.shape.size <= largest}
        found = self._candidate(computation, _with_producers(computation, core, cheap))
        inside, outside = found.plan.estimate.us, self._launches_us(computation, found.nodes, loop)
        if inside > outside:
            raise Refusal(f"one kernel would take about {inside:.0f} us, and its launches take {outside:.0f}")
        return found

    def _widened(self, computation: Computation, loop: Instruction, alone: _Candidate) -> _Candidate:
        """With all before and after the loop that keeps the members apart, if that is faster still."""
        fitting = {node for node in computation.instructions if _keeps_apart(node, alone.plan.members)}
        nodes, later = {loop}, set[Instruction]()  # What needs the loop and cannot join it must wait for the kernel.
        for node in computation.instructions:
            if not later.isdisjoint(node.operands):
                later.add(node)
            elif not nodes.isdisjoint(node.operands):
                is_gathering = node.op is Op.TUPLE and not _feeds_control(computation, node)
                (nodes if node in fitting and not is_gathering else later).add(node)
        nodes = _with_producers(computation, nodes, fitting)
        if not (more := [node for node in computation.instructions if node in nodes and node not in alone.nodes]):
            return alone
        try:
            wide = self._candidate(computation, nodes)
        except Refusal:
            return alone
        apart_us = alone.plan.estimate.us + self._launches_us(computation, more)
        return wide if wide.plan.estimate.us < apart_us else alone

    def _launches_us(
        self, computation: Computation, nodes: Sequence[Instruction], outside: Instruction | None = None
    ) -> float:
        def control_us(node: Instruction) -> float:
            return self._outside_us(node) if node is outside else self.best_us(computation, node)

        return launches_us(nodes, control_us, self.target)

    def _outside_us(self, node: Instruction) -> float:
        homes = {inner: callee for callee in node.calls for inner in callee.callers}
        return outside_us(node, lambda inner: self.best_us(homes[inner], inner), self.target)

    def _least_us(self, computation: Computation, node: Instruction) -> float:
        try:
            return self._alone(computation, node).plan.estimate.us
        except Refusal:
            return self._outside_us(node)

    def _candidate(self, computation: Computation, chosen: Collection[Instruction]) -> _Candidate:
        # An element of a tuple from outside stays there, or the kernel would ask for the unused elements too.
        elements = {x for x in chosen if x.op is Op.GET_TUPLE_ELEMENT and x.shape.is_array}
        chosen = {node for node in chosen if node not in elements or node.operands[0] in chosen}
        nodes = [node for node in computation.instructions if node in chosen]
        users, after = computation.users, _downstream(nodes)
        outputs = [x for x in nodes if x in after and (x is computation.root or any(y not in chosen for y in users[x]))]
        if not outputs:
            raise Refusal("nothing uses it")
        fusion = _fusion(nodes, outputs)
        (body,) = fusion.calls
        if len(body.parameters) + len(body.results) > MAX_BUFFERS:
            raise Refusal(f"a kernel can take at most {MAX_BUFFERS} arrays")
        if (key := structural_key(body)) not in self._plans:
            try:
                self._plans[key] = plan_nest(body, self.target)
            except Refusal as refusal:
                self._plans[key] = str(refusal)
        if isinstance(plan := self._plans[key], str):
            raise Refusal(plan)
        return _Candidate(nodes, outputs, fusion, plan)


def _with_elements(computation: Computation, loop: Instruction) -> set[Instruction]:
    return set(post_order([loop], lambda x: [y for y in computation.users[x] if y.op is Op.GET_TUPLE_ELEMENT]))


def _feeds_control(computation: Computation, node: Instruction) -> bool:
    return node is not computation.root and all(user.op in _CONTROL for user in computation.users[node])


def _is_free(node: Instruction) -> bool:
    """Views, and arithmetic on counters. Each kernel that uses one has its own copy."""
    return node.op in _VIEWS or (node.op.kind is Kind.ELEMENTWISE and node.shape.is_scalar(DType.S32))


def _downstream(nodes: Sequence[Instruction]) -> set[Instruction]:
    """Those that are more than views of what comes from outside."""
    found: set[Instruction] = set()
    for node in nodes:
        if not _is_free(node) or not found.isdisjoint(node.operands):
            found.add(node)
    return found


def _with_producers(
    computation: Computation, nodes: set[Instruction], allowed: Collection[Instruction]
) -> set[Instruction]:
    """And the views that they use, and the allowed instructions that only they use."""
    nodes, private = set(nodes), set(nodes)
    for node in reversed(computation.instructions):
        users = computation.users[node]
        if node in nodes or nodes.isdisjoint(users) or node.op is Op.PARAMETER or obstacle(node):
            continue
        is_private = private.issuperset(users) and node is not computation.root
        if node.op is Op.CONSTANT and not is_literal(node):
            continue
        if _is_free(node) or (is_private and node in allowed):
            nodes.add(node)
            private |= {node} if is_private else set()
    return nodes


def _keeps_apart(node: Instruction, members: int) -> bool:
    """A guess, which takes each dimension of that size for the batch's."""
    if obstacle(node) or node.op is Op.PARAMETER:
        return False
    if node.op in _CONTROL:
        return all(x.op is Op.PARAMETER or _keeps_apart(x, 1) for callee in node.calls for x in callee.instructions)
    if members == 1 or not node.operands or node.op in (Op.TUPLE, Op.GET_TUPLE_ELEMENT, Op.OPT_BARRIER, Op.SCATTER):
        return True
    pairs = zip(node.operands, kept_axes(node))
    return all(members not in x.shape.dims or any(x.shape.dims[d] == members for d in axes) for x, axes in pairs)


def _fusion(nodes: Sequence[Instruction], outputs: Sequence[Instruction]) -> Instruction:
    """Its operands and its results are arrays."""
    inside = set(nodes)
    operands: list[Instruction] = []
    parameters: list[Instruction] = []

    def taken(array: Instruction) -> Instruction:
        operands.append(array)
        parameters.append(build.parameter(len(parameters), array.shape, f"{array.name}.in"))
        return parameters[-1]

    new: dict[Instruction, Instruction] = {}
    for node in nodes:
        for operand in node.operands:
            if operand not in inside and operand not in new:
                new[operand] = build.from_leaves(operand.shape, [taken(x) for x in build.leaves(operand)])
        new[node] = node.with_inputs(tuple(new[operand] for operand in node.operands))
        if constants := large_constants(node):
            new[node] = with_constants_passed(
                new[node], {constant: taken(constant.replace()) for constant in constants}
            )
    root = build.one_or_tuple([leaf for output in outputs for leaf in build.leaves(new[output])])
    loop = next(node for node in nodes if node.op in _CONTROL)
    metadata = tuple(pair for pair in loop.extras if pair[0] == "metadata")
    fusion = build.fusion(operands, Computation.of(f"{loop.name}.fused", parameters, root), attrs.Fusion("kCustom"))
    return marked(fusion.replace(name=f"{loop.name}.fusion", span=loop.span, extras=metadata), LOOP)


def _with_fusion(computation: Computation, found: _Candidate) -> Computation:
    results = iter(build.elements(found.fusion))
    new = {}
    for output in found.outputs:
        value = build.from_leaves(output.shape, [next(results) for _ in output.shape.leaves()])
        new[output] = build.inherit(value, output)
    for node in computation.instructions:
        if node not in new:
            new[node] = relinked(node, new)
    effects = [new[node] for node in computation.effects]
    return computation.ending_in(new[computation.root], effects)


FUSE_LOOPS = Pass("fuse-loops", fuse_loops, "Runs a whole loop or conditional in one kernel, where that is faster.")
