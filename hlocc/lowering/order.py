"""An order of execution with a low peak of memory, by list scheduling.

An instruction that would overwrite a value also waits, where it can, for the value's other readers: that saves a copy.
"""

import heapq
from collections.abc import Callable, Iterator
from itertools import pairwise

from hlocc.ir.attrs import Collective
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.lowering.dataflow import Dataflow, Value

LONGEST_CYCLE = 256  # How far to search for the wait that cannot be honoured.

Priority = Callable[[int], int]  # From the bytes by which a step grows memory. Lowest first, then the given order.
PRIORITIES: tuple[Priority, ...] = (
    lambda growth: growth > 0,  # Keep the order, but do at once whatever takes no more memory.
    lambda growth: growth,
)


def order(flow: Dataflow) -> tuple[Instruction, ...]:
    """The best order that a priority gives. Parameters come first: their buffers are in use from the start."""
    graph = Graph(flow)
    _, steps = min(_ListScheduler(graph, priority).run() for priority in PRIORITIES)
    return tuple(sorted((graph.nodes[step] for step in steps), key=lambda node: node.op is not Op.PARAMETER))


class Graph:
    """A computation with its instructions as numbers."""

    def __init__(self, flow: Dataflow) -> None:
        self.nodes = nodes = flow.computation.instructions
        number = flow.computation.position
        self.inputs = [[number[earlier] for earlier in dict.fromkeys(node.operands + node.after)] for node in nodes]
        in_order = [i for i, node in enumerate(nodes) if node.has_effect or _starts_exchange(node)]
        for earlier, later in pairwise(in_order):
            self.inputs[later].append(earlier)
        self.users: list[list[int]] = [[] for _ in nodes]
        for user, inputs in enumerate(self.inputs):
            for earlier in inputs:
                self.users[earlier].append(user)

        results = set(flow.results)
        self.readers: dict[Value, list[int]] = {  # Of the values whose memory becomes free.
            value: []
            for node in nodes
            for value in flow.defines[node]
            if flow.is_writable(value) and value not in results
        }
        self.reads = [[value for value in flow.reads[node] if value in self.readers] for node in nodes]
        for reader, values in enumerate(self.reads):
            for value in values:
                self.readers[value].append(reader)

        self.defined = [
            sum(value.size for value in flow.defines[node]) if node.op not in (Op.PARAMETER, Op.CONSTANT) else 0
            for node in nodes
        ]
        self.in_place = [sum(write.old.size for write in flow.overwrites[node] if write.new) for node in nodes]
        self.unread = [
            sum(value.size for value in flow.defines[node] if self.readers.get(value) == []) for node in nodes
        ]

        self.writers: dict[Value, set[int]] = {}
        for node, value in _writes(flow):
            if value in self.readers:
                self.writers.setdefault(value, set()).add(number[node])


def _starts_exchange(node: Instruction) -> bool:
    """These keep their order, so that ranks in different branches still meet."""
    return node.op is Op.ASYNC_START or isinstance(node.attrs, Collective)


def _writes(flow: Dataflow) -> Iterator[tuple[Instruction, Value]]:
    """Each instruction that must overwrite a value, or whose result belongs where a parameter is."""
    for node, writes in flow.overwrites.items():
        for write in writes:
            yield node, write.old
    for result, parameter in flow.convention.homes.items():
        new, old = flow.results[result], flow.parameters[parameter]
        if new and old and (first := flow.origin(new)).node.op is not Op.PARAMETER:
            yield first.node, old


class _ListScheduler:
    def __init__(self, graph: Graph, priority: Priority) -> None:
        self.graph, self.priority = graph, priority
        self.missing = [set(inputs) for inputs in graph.inputs]
        self.readers = {value: set(readers) for value, readers in graph.readers.items()}
        self.growth = [defined - unread for defined, unread in zip(graph.defined, graph.unread)]
        for value, readers in graph.readers.items():
            if len(readers) == 1:
                self.growth[readers[0]] -= value.size

        # The readers that a value's writers wait for, and the values that each writer waits on.
        self.ahead = {value: self.readers[value] - writers for value, writers in graph.writers.items()}
        self.waits: list[dict[Value, None]] = [{} for _ in graph.nodes]
        for value, writers in graph.writers.items():
            for writer in writers if self.ahead[value] else ():
                self.waits[writer][value] = None

        self.ready: list[tuple[int, int]] = []
        self.done = [False] * len(graph.nodes)

    def run(self) -> tuple[int, list[int]]:
        """The peak of live bytes, and the order."""
        steps: list[int] = []
        live = peak = first_undone = 0
        for step in range(len(self.done)):
            self._offer(step)
        while len(steps) < len(self.done):
            if not self.ready:
                while self.done[first_undone]:
                    first_undone += 1
                self._give_up_a_wait(first_undone)
                continue
            _, step = heapq.heappop(self.ready)
            if not self.done[step]:
                peak = max(peak, live + self.graph.defined[step] - self.graph.in_place[step])
                live += self.growth[step]
                steps.append(step)
                self._finish(step)
        return peak, steps

    def _offer(self, step: int) -> None:
        """A step is offered again whenever its priority improves."""
        if not (self.done[step] or self.missing[step] or self.waits[step]):
            heapq.heappush(self.ready, (self.priority(self.growth[step]), step))

    def _finish(self, step: int) -> None:
        self.done[step] = True
        for value in self.graph.reads[step]:
            readers = self.readers[value]
            readers.remove(step)
            if len(readers) == 1:
                (last,) = readers
                self.growth[last] -= value.size
                self._offer(last)
            if step in (ahead := self.ahead.get(value, set())):
                ahead.remove(step)
                for writer in () if ahead else self.graph.writers[value]:
                    self.waits[writer].pop(value, None)
                    self._offer(writer)
        for user in self.graph.users[step]:
            self.missing[user].discard(step)
            self._offer(user)

    def _give_up_a_wait(self, start: int) -> None:
        """Nothing is ready, so waits form a cycle. Break it where the copy is smallest."""
        path: dict[int, Value | None] = {}
        step = start
        while step not in path and len(path) < LONGEST_CYCLE:
            value = None if self.missing[step] else next(iter(self.waits[step]))
            path[step] = value
            step = _any(self.ahead[value] if value else self.missing[step])
        cycle = list(path.items())[list(path).index(step) if step in path else 0 :]
        step, value = min(((step, value) for step, value in cycle if value), key=lambda wait: wait[1].size)
        del self.waits[step][value]
        self._offer(step)


def _any(steps: set[int]) -> int:
    """Sets of integers iterate alike under every hash seed, and `pop` does not rescan what was removed."""
    steps.add(step := steps.pop())
    return step
