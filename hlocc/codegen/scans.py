"""Each thread scans its runs, then lanes scan the runs' totals by shuffles, then warps meet in shared memory."""

from collections.abc import Callable
from itertools import accumulate
from operator import itemgetter

from hlocc.codegen.builder import Value
from hlocc.codegen.folds import Values, call, shuffle
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import barrier, load, store
from hlocc.codegen.tile import Tile, each
from hlocc.index.digits import register_digit
from hlocc.index.expr import Expr, linearize
from hlocc.ir.attrs import Scan
from hlocc.tiling.scans import Prefixes, sources


def emit_prefixes(k: Kernel, step: Prefixes, write: Callable[[], None]) -> None:
    scanner = _WarpScan(k, step)
    stretch, run, element = step.stretches.stretch, step.stretches.run, step.stretches.element
    inputs, initial = sources(step.node, step.at)
    order = range(element.size)[:: -1 if step.node.attrs_as(Scan).is_reverse else 1]
    carry = [k.builder.variable(k.read(x.node, x.at).values[0]) for x in initial]
    with k.indices.each(stretch):
        values = each(lambda *parts: parts, *(k.read(x.node, x.at) for x in inputs))
        runs = [list(accumulate((values[{run: r, element: e}] for e in order), scanner.join)) for r in range(run.size)]
        starts, total = scanner.starts(tuple(part.value for part in carry), [prefixes[-1] for prefixes in runs])
        for part, value in zip(carry, total):
            part.value = value
        results = [
            scanner.join(start, prefixes[order[e]])
            for start, prefixes in zip(starts, runs)
            for e in range(element.size)
        ]
        for access in step.wanted:
            k.know(access, Tile(tuple(digit for digit in (run, element) if digit.size > 1), results))
        write()


def _select(condition: Value, chosen: Values, otherwise: Values) -> Values:
    return tuple(map(condition.select, chosen, otherwise))


class _WarpScan:
    def __init__(self, k: Kernel, step: Prefixes) -> None:
        self.k, self.body, self.stretches = k, step.node.calls[0], step.stretches
        self.buffers = [k.shared.buffer(buffer) for buffer in step.buffers]
        lane = self.stretches.team.lane.expr
        self.warp, self.lane = lane // self.stretches.lanes_in_warp, lane % self.stretches.lanes_in_warp

    def join(self, earlier: Values, later: Values) -> Values:
        return call(self.body, later + earlier)[: len(earlier)]

    def starts(self, carry: Values, totals: list[Values]) -> tuple[list[Values], Values]:
        """From the total of each of this thread's runs: what comes before each run, and the next carry."""
        warp, lane = self.k.indices.value(self.warp, {}), self.k.indices.value(self.lane, {})
        up_to_lane = [self._scan_warp(total, lane) for total in totals]
        starts = []
        for own, warp_totals in zip(up_to_lane, self._exchange(up_to_lane)):
            start = carry
            for number, total in enumerate(warp_totals):
                start, carry = _select(warp.eq(number), carry, start), self.join(carry, total)
            starts.append(self._after_lane(start, own, lane))
        return starts, carry

    def _from_below(self, values: Values, distance: int) -> Values:
        return tuple(shuffle(value, "up", distance * self.stretches.team.lane.stride) for value in values)

    def _scan_warp(self, total: Values, lane: Value) -> Values:
        for level in range(self.stretches.lanes_in_warp.bit_length() - 1):
            total = _select(lane >= 2**level, self.join(self._from_below(total, 2**level), total), total)
        return total

    def _after_lane(self, start: Values, up_to_lane: Values, lane: Value) -> Values:
        if self.stretches.lanes_in_warp == 1:
            return start
        return _select(lane > 0, self.join(start, self._from_below(up_to_lane, 1)), start)

    def _exchange(self, up_to_lane: list[Values]) -> list[list[Values]]:
        """For each run, the total of each of the team's warps."""
        stretches, k = self.stretches, self.k
        team, run, other = stretches.team, stretches.run, register_digit("warp", stretches.warps)
        if team.lane.size == 1:
            return [[total] for total in up_to_lane]

        def slot(warp: Expr) -> Expr:
            dims = team.row.size, run.size, other.size, team.column.size
            return linearize((team.row.expr, run.expr, warp, team.column.expr), dims)

        is_last = (self.lane - (stretches.lanes_in_warp - 1)).within(1).guards
        for i, buffer in enumerate(self.buffers):
            store(k.indices, buffer, slot(self.warp), Tile((run,), list(map(itemgetter(i), up_to_lane))), is_last)
        barrier(k.builder)
        totals = each(lambda *parts: parts, *(load(k.indices, buffer, slot(other.expr)) for buffer in self.buffers))
        if stretches.stretch.size > 1:
            barrier(k.builder)  # The next stretch writes the same slots.
        return [[totals[{run: r, other: w}] for w in range(other.size)] for r in range(run.size)]
