"""Fills the time between each collective's start and its done, by the cost model, with work from further on."""

import heapq
from collections.abc import Sequence

from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.lowering.dataflow import Dataflow
from hlocc.lowering.order import Graph
from hlocc.options import Options
from hlocc.tiling.metrics import estimate_us

MOST_EARLY_BYTES = 1 << 30  # Of values computed before their turn. The peak of memory grows by no more.


def overlapped(flow: Dataflow, options: Options) -> tuple[Instruction, ...]:
    """The computation's order, but that a done gives way to whatever is ready until its collective has ended."""
    nodes = flow.computation.instructions
    if Op.ASYNC_START not in flow.computation.ops:
        return nodes
    graph = Graph(flow)
    missing = [set(inputs) for inputs in graph.inputs]
    for value, writers in graph.writers.items():  # Passing a reader of what it overwrites would cost a copy.
        for writer in writers:
            missing[writer].update(reader for reader in graph.readers[value] if reader < writer)
    return tuple(nodes[step] for step in _steps(nodes, missing, graph.defined, options))


def _steps(nodes: Sequence[Instruction], missing: list[set[int]], sizes: list[int], options: Options) -> list[int]:
    users: list[list[int]] = [[] for _ in nodes]
    for user, inputs in enumerate(missing):
        for earlier in inputs:
            users[earlier].append(user)

    ready = [step for step, inputs in enumerate(missing) if not inputs]
    under_way: list[tuple[float, int]] = []  # When each done is due.
    steps: dict[int, None] = {}
    clock = link_free = 0.0
    turn = early_bytes = 0  # The first step not yet taken, and the bytes that later steps have taken.
    while turn < len(nodes):
        can_go = bool(ready) and (ready[0] == turn or early_bytes + sizes[ready[0]] <= MOST_EARLY_BYTES)
        if under_way and (under_way[0][0] <= clock or not can_go):
            due, step = heapq.heappop(under_way)
            clock = max(clock, due)
        else:
            step = heapq.heappop(ready)
            if nodes[step].op is Op.ASYNC_START:
                link_free = max(link_free, clock) + estimate_us(nodes[step], options)
            elif nodes[step].op.kind not in (Kind.SOURCE, Kind.STRUCTURE):
                clock += estimate_us(nodes[step], options)
        steps[step] = None
        early_bytes += sizes[step]
        while turn in steps:
            early_bytes -= sizes[turn]
            turn += 1
        for user in users[step]:
            missing[user].remove(step)
            if not missing[user] and nodes[user].op is Op.ASYNC_DONE:
                heapq.heappush(under_way, (link_free, user))
            elif not missing[user]:
                heapq.heappush(ready, user)
    return list(steps)
