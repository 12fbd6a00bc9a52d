"""Fitting a program into less memory by running some kernels again, just before their results are next needed.

At the step where most is live, the array to let go is the one that frees most bytes for the longest, for the time that
it takes to make again. A kernel gives the same bits each time, so no result changes.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import accumulate

from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.rewrite import cloned
from hlocc.lowering.buffers import assign_buffers
from hlocc.lowering.dataflow import Value
from hlocc.lowering.schedule import Schedule, callees_run, schedule
from hlocc.options import Options
from hlocc.passes.safety import is_pure
from hlocc.tiling.metrics import estimate_us

ROUNDS = 6  # Buffers have fixed addresses, so a lower peak does not always save as much. Each round asks for the rest.
LONGEST_RERUN = 6  # Kernels that may be run for one array, since what it was made from is gone too.
MOST_GROWTH = 4  # Of the number of launches.
PATIENCE = 64  # Launches that may be added before the peak falls.


def fitted(original: Schedule, options: Options) -> Schedule:
    """A schedule within the limit on memory, or else the smallest that was found."""
    if (limit := options.memory_limit) is None:
        return original
    buffers = assign_buffers(original)
    least = buffers.total_bytes
    if not least - buffers.temp_bytes <= limit < least:  # It fits, or its parameters and results alone do not.
        return original
    timeline = _Timeline(original, original.module.entry, options)
    best, needed = original, least
    for _ in range(ROUNDS):
        before = timeline.peak
        timeline.lower_to(before - (needed - limit))
        if timeline.peak >= before:
            break
        attempt = schedule(original.module.replace(entry=timeline.computation()), options)
        if (needed := assign_buffers(attempt).total_bytes) < least:
            best, least = attempt, needed
        if needed <= limit:
            break
    return best


@dataclass
class _Rerun:
    """Kernels to be run again, in order, before a step."""

    before: int
    nodes: list[Instruction] = field(default_factory=list)
    held: set[Value] = field(default_factory=set)  # What they read, and would otherwise be gone by the peak.


class _Timeline:
    """The steps of one computation. An instruction may be there twice, and a step reads its latest run."""

    def __init__(self, whole: Schedule, computation: Computation, options: Options) -> None:
        chains = whole.chains[computation]
        self.flow = flow = chains.flow
        self.steps = [node for node in computation.instructions if node.op.kind is not Kind.STRUCTURE]
        self.most_steps = MOST_GROWTH * len(self.steps)
        self.inner = {callee: _Timeline(whole, callee, options) for node in self.steps for callee in callees_run(node)}
        # The caller has counted a callee's results, and a donated parameter its successor.
        is_entry = computation is whole.module.entry
        self.weights = {
            value: value.size
            for value, chain in chains.of.items()
            if chain.is_temporary
            or (is_entry and chain.result is not None and chain.result not in flow.convention.homes)
        }
        writes = [write for node in self.steps for write in flow.overwrites[node]]
        self.overwritten, self.in_place = {write.old for write in writes}, {write.new for write in writes}
        self.results = {value for value in flow.results if value}
        handed_on = {x for node in self.steps for x in flow.leaves(node) if x and x.node is not node}
        self.times = {  # Of the kernels that may run again.
            node: estimate_us(node, options)
            for node in self.steps
            if node.op is Op.FUSION and is_pure(node) and not (node.after or flow.overwrites[node])
            if self.results.isdisjoint(flow.defines[node]) and handed_on.isdisjoint(flow.defines[node])
        }
        self._survey()

    def _survey(self) -> None:
        """When each instruction runs and each value is read, and the bytes that are live at each step."""
        self.runs: dict[Instruction, list[int]] = defaultdict(list)
        self.reads: dict[Value, list[int]] = defaultdict(list)
        for step, node in enumerate(self.steps):
            self.runs[node].append(step)
            for value in self.flow.reads[node]:
                self.reads[value].append(step)
        for value in self.results:
            self.reads[value].append(len(self.steps))
        changes = [0] * (len(self.steps) + 2)
        for value, size in self.weights.items():
            for step in self.runs[value.node]:
                changes[step + (value in self.in_place)] += size
                changes[self._last_use(value, step) + 1] -= size
        self.live = list(accumulate(changes))
        self.needs = [live + self._needed_inside(node) for live, node in zip(self.live, self.steps)]
        self.peak = max(self.needs, default=0)

    def _needed_inside(self, node: Instruction) -> int:
        return max((self.inner[callee].peak for callee in callees_run(node)), default=0)

    def _last_use(self, value: Value, step: int) -> int:
        """Of what the value's latest run has made, as seen from a step."""
        runs, reads = self.runs[value.node], self.reads[value]
        following = bisect_right(runs, step)
        count = bisect_left(reads, runs[following]) if following < len(runs) else len(reads)
        return max(runs[following - 1], reads[count - 1] if count else 0)

    def lower_to(self, goal: int) -> None:
        """Or as near as it gets. A kernel outside a loop is tried before one that would run again on every trip."""
        best = self.peak, list(self.steps)
        while self.peak > goal and len(self.steps) < min(self.most_steps, len(best[1]) + PATIENCE):
            peak = self.needs.index(self.peak)
            if rerun := self._best_rerun(peak):
                self.steps[rerun.before : rerun.before] = rerun.nodes
            else:
                before = self._needed_inside(self.steps[peak])
                for callee in callees_run(self.steps[peak]):
                    self.inner[callee].lower_to(goal - self.live[peak])
                if self._needed_inside(self.steps[peak]) == before:
                    break
            self._survey()
            if self.peak < best[0]:
                best = self.peak, list(self.steps)
        self.steps = best[1]
        self._survey()

    def _best_rerun(self, peak: int) -> _Rerun | None:
        best, best_merit = None, 0.0
        for node in self.times:
            if self.runs[node][0] >= peak or node is self.steps[peak]:
                continue
            waiting = [value for value in self.flow.defines[node] if self._last_use(value, peak) > peak]
            if not waiting:
                continue
            rerun = _Rerun(min(self.reads[value][bisect_right(self.reads[value], peak)] for value in waiting))
            freed = sum(value.size for value in waiting if value not in self.flow.reads[self.steps[peak]])
            if freed and self._add(rerun, node, peak):
                freed -= sum(value.size for value in rerun.held)
                merit = freed * (rerun.before - peak) / sum(self.times[kernel] for kernel in rerun.nodes)
                if merit > best_merit:
                    best, best_merit = rerun, merit
        return best

    def _add(self, rerun: _Rerun, node: Instruction, peak: int, depth: int = 1) -> bool:
        """Whether all that the kernel reads can be had."""
        for value in self.flow.reads[node]:
            last = self._last_use(value, rerun.before - 1)
            if last >= rerun.before or not self.flow.is_writable(value) or value.node in rerun.nodes:
                continue
            can_be_held = value.node.op is not Op.PARAMETER and value not in self.overwritten
            if can_be_held and last >= peak:
                continue
            if value.node in self.times and len(rerun.nodes) + depth < LONGEST_RERUN:
                deeper = _Rerun(rerun.before, list(rerun.nodes), set(rerun.held))
                if self._add(deeper, value.node, peak, depth + 1):
                    is_smaller = sum(x.size for x in deeper.held - rerun.held) < value.size
                    is_slight = LONGEST_RERUN * value.size < node.shape.bytes
                    if not can_be_held or (is_smaller and not is_slight):
                        rerun.nodes, rerun.held = deeper.nodes, deeper.held
                        continue
            if not can_be_held:
                return False
            rerun.held.add(value)
        rerun.nodes.append(node)
        return True

    def computation(self) -> Computation:
        """The steps as instructions, in their order."""
        old = self.flow.computation
        latest: dict[Instruction, Instruction] = {}
        emitted: list[Instruction] = []

        def inputs(node: Instruction) -> tuple[tuple[Instruction, ...], tuple[Instruction, ...]]:
            return tuple(latest[x] for x in node.operands), tuple(latest[x] for x in node.after)

        def refresh(nodes: tuple[Instruction, ...]) -> None:
            """Tuples, their elements and bitcasts are made anew if what they stand for has been."""
            for node in post_order(nodes, lambda x: x.operands + x.after if x.op.kind is Kind.STRUCTURE else ()):
                if node.op.kind is not Kind.STRUCTURE:
                    continue
                if node not in latest or (latest[node].operands, latest[node].after) != inputs(node):
                    latest[node] = node.with_inputs(*inputs(node))
                    emitted.append(latest[node])

        for node in self.steps:
            refresh(node.operands + node.after)
            if node in latest:
                calls = tuple(map(cloned, node.calls))
            else:
                calls = tuple(self.inner[x].computation() if x in self.inner else x for x in node.calls)
            latest[node] = node.with_inputs(*inputs(node)).replace(calls=calls)
            emitted.append(latest[node])
        refresh((old.root,))
        parameters = tuple(latest[node] for node in old.parameters)
        root, effects = latest[old.root], [latest[node] for node in old.effects]
        used = set(post_order([*parameters, root, *effects], lambda node: node.operands + node.after))
        return replace(old, parameters=parameters, root=root, instructions=tuple(filter(used.__contains__, emitted)))
