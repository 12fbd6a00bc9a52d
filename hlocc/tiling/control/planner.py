"""The steps of a kernel that runs loops. A thread takes one member of the batch, or a block takes one or a few."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hlocc.index.digits import ceil_div, hardware_digits, loop_digit, only_first, power_of_two_above, register_digit
from hlocc.index.expr import Index, Level, delinearize, digits_of, linearize
from hlocc.index.folds import FOLDS, Axis, fold_needs, fold_size, initial_values, kept_minor_size
from hlocc.index.moves import Access, window_start
from hlocc.ir.graph import Instruction
from hlocc.kernel import steps as s
from hlocc.kernel.layouts import ArrayLayout
from hlocc.kernel.storage import VECTOR_BYTES, Buffer, Local, Total
from hlocc.support.frozen import frozen
from hlocc.tiling.control.keeping import is_filled, is_stack, updates_a_window, worth_keeping
from hlocc.tiling.control.nest import Arm, Carried, Fork, Item, Nest, Repetition
from hlocc.tiling.control.pricing import ASSUMED_TRIPS, CACHED_BYTES, Effort
from hlocc.tiling.control.split import Batch
from hlocc.tiling.cost import instructions_of
from hlocc.tiling.reducer import reduce_and_take
from hlocc.tiling.schedule import Part, Reads, Refusal
from hlocc.tiling.trace import extents, trace

THREAD_ELEMENTS = 64  # Of an array in the registers of a thread that works alone,
COPIED_ELEMENTS = 4  # and of one that each thread of a block has a copy of.
TILE_ELEMENTS = 16  # That a thread computes in one step of a sweep.
UNROLLED_FOLD = 512  # Terms.
SHORT_FOLD = 8  # Threads do not share fewer terms.
MOST_READS = 4000  # Different elements for one step.
BANK_BYTES = 128
SHUFFLE_INSTRUCTIONS = 40  # For the threads to finish a fold together.


@frozen
class Crew:
    threads: int  # Of a block.
    members: int | None = None  # That they work on together. If None, each has one to itself.


@frozen
class _Coverage:
    """How the threads go through their part of an array."""

    at: Index
    axis: Axis


class NestPlanner:
    def __init__(self, nest: Nest, batch: Batch, crew: Crew, largest_kept: int) -> None:
        self.nest, self.batch, self.threads = nest, batch, crew.threads
        self.is_alone, self.members = crew.members is None, crew.members or 1
        self.in_registers = THREAD_ELEMENTS if self.is_alone else COPIED_ELEMENTS
        (self.block,) = hardware_digits(Level.BLOCK, block=ceil_div(batch.size, crew.members or crew.threads))
        (self.thread,) = hardware_digits(Level.THREAD, thread=crew.threads)
        self.lanes = Axis((self.block, self.thread), batch.size)
        self.first = self.lanes.position if self.is_alone else self.block.expr * self.members
        self.kept = worth_keeping(nest, batch, self.members, self.in_registers, 0 if self.is_alone else largest_kept)
        self.homes: dict[Instruction, s.Keep] = {}
        self.reads: Reads = {}
        self.effort, self._times = Effort(), 1.0
        self.overwritable: frozenset[tuple[int, Instruction]] = frozenset()
        self._stacks: set[Instruction] = set()

    def part(self) -> Part:
        region = self.nest.region
        steps = [*self._items([*region.inputs, *self.nest.items])]
        steps += self._results()
        if self.is_alone and self.lanes.guards:
            margin = (self.block.expr * self.threads + self.thread.expr) * -1 + (self.batch.size - 1)
            steps = [s.When((margin,), (s.Assume(self.lanes.guards, ()), *steps))]
        title = f"loop in a {'thread' if self.is_alone else 'block'}"
        return Part(title, self.block.size, self.threads, tuple(steps), self.reads)

    def _results(self) -> s.Steps:
        """If registers allow, all are computed before any is written, and may then take their inputs' buffers."""
        region, axes = self.nest.region, self.batch.axes
        outputs = {output: node for output, node in enumerate(region.outputs) if node not in self._stacks}
        sweeps = [self._sweep(node, node, self.is_alone) for node in outputs.values()]
        writes = tuple(step for output, node in outputs.items() for step in self._write(output, node, node))
        if any(sweep.axis.at_level(Level.LOOP) for sweep in sweeps):
            return writes
        self.overwritable = frozenset(
            (output, source)
            for output, node in outputs.items()
            for source in region.inputs
            if source.shape.dims == node.shape.dims
            and (self.batch.size == 1 or (node in axes and axes[node] == axes.get(source)))
        )
        computes = s.steps_of(s.Compute, writes)
        return *computes, *[s.Barrier(self.threads)] * (not self.is_alone), *(x for x in writes if x not in computes)

    # Control.

    def _items(self, items: Sequence[Item]) -> s.Steps:
        steps: list[s.Step] = []
        for item in items:
            match item:
                case Repetition():
                    steps += self._loop(item)
                case Fork(arms, results):
                    homes = [self._home(result) for result in results]
                    steps += [*self._arms(arms, homes), *map(self._keep, homes)]
                case _ if item in self.batch.votes:
                    home, wish = self._home(item), Access(item.operands[0], (self.first,))
                    steps += [self._compute([wish]), self._put(wish, home, ()), self._keep(home)]
                case _ if item.op.kind in FOLDS:
                    steps += self._fold(item)
                case _ if item in self.kept and item not in self.homes:
                    home = self._home(item)
                    steps += [*self._fill(home, item), self._keep(home)]
        return tuple(steps)

    def _arms(self, arms: Sequence[Arm], homes: Sequence[s.Keep]) -> s.Steps:
        arm, *others = arms
        with self._repeated(1 / len(arms)):
            steps = self._items(arm.body)
            steps += tuple(step for home, value in zip(homes, arm.values) for step in self._fill(home, value))
        if arm.condition is None:
            return steps
        condition = Access(arm.condition, ())
        with self._repeated(len(others) / len(arms)):
            return self._compute([condition]), s.If(condition, steps, self._arms(others, homes))

    def _loop(self, loop: Repetition) -> Iterator[s.Step]:
        stacks = [x for x in loop.state if is_stack(self.nest, x)]
        homes = {x: self._home(x.current) for x in loop.state if x not in stacks}
        for x in stacks:
            self._stacks.add(x.final)
            if not is_filled(loop, x):
                yield from self._write(self.nest.region.outputs.index(x.final), x.initial, x.current)
        for x, home in homes.items():
            yield from (*self._fill(home, x.initial), self._keep(home))
        with self._repeated(ASSUMED_TRIPS if loop.trips is None else loop.trips):
            condition = Access(loop.condition, ())
            test = (*self._items(loop.test), self._compute([condition]))
            body = [*self._items(loop.body)]
            for x in stacks:
                body += [] if self.is_alone else [s.Barrier(self.threads)]  # Trips may write to one place.
                output, update = self.nest.region.outputs.index(x.final), x.update.operands[1]
                body += self._write(output, update, x.current, window_start(x.update))
            yield s.While(test, condition, (*body, *self._advance(homes)))
        for x, home in homes.items():
            yield self._keep(replace(home, node=x.final))

    def _advance(self, homes: dict[Carried, s.Keep]) -> Iterator[s.Step]:
        """All of the next state is computed before any of it is stored."""
        needs: list[Access] = []
        puts: list[s.Step] = []
        for x, home in homes.items():
            in_place = isinstance(home.storage, Buffer) and updates_a_window(self.nest, x)
            value = x.update.operands[1] if in_place else x.update
            sweep = self._sweep(value, x.current, isinstance(home.storage, Local), at_once=True)
            place = _shifted(sweep.at, window_start(x.update)) if in_place else sweep.at
            needs += [Access(value, sweep.at), *(Access(i.node, i.at) for i in home.layout.slot(place).lookups)]
            if in_place and s.Barrier(self.threads) not in puts:
                puts.insert(0, s.Barrier(self.threads))  # Another thread may have stored there last.
            puts.append(self._put(Access(value, sweep.at), home, place, sweep.axis))
        self.effort.barriers += 2 * self._times * any(isinstance(put, s.Stage) for put in puts)
        yield from (self._compute(needs), *puts)

    @contextmanager
    def _repeated(self, times: float) -> Iterator[None]:
        before, self._times = self._times, self._times * times
        yield
        self._times = before

    # Arrays.

    def _home(self, node: Instruction) -> s.Keep:
        dims, dtype = self.batch.dims(node, self.members), node.shape.dtype
        if (size := math.prod(dims)) <= self.in_registers:
            return s.Keep(node, Local(node.name, dtype, size), ArrayLayout(dims, self.batch.axes.get(node)))
        if self.is_alone:
            raise Refusal(f"a thread has no room for {size} elements of '{node.name}'")
        # Rows are padded where a column would otherwise lie in one bank.
        is_aligned = size > dims[-1] and dims[-1] * dtype.bytes % BANK_BYTES == 0
        layout = ArrayLayout(dims, self.batch.axes.get(node), is_aligned * VECTOR_BYTES // dtype.bytes)
        return s.Keep(node, Buffer(node.name, dtype, layout.size), layout)

    def _keep(self, home: s.Keep) -> s.Keep:
        self.homes[home.node] = home
        return home

    def _index(self, like: Instruction, local: Index) -> Index:
        axis = self.batch.axes.get(like)
        return tuple(self.first + i if d == axis else i for d, i in enumerate(local))

    def _sweep(self, node: Instruction, like: Instruction, by_each: bool, *, at_once: bool = False) -> _Coverage:
        """Through a node that is split as `like` is. Either each thread goes through all of it, or they share it."""
        axis = self.batch.axes.get(like)
        dims = tuple(self.members if d == axis else size for d, size in enumerate(node.shape.dims))
        size = math.prod(dims)
        if by_each and size <= THREAD_ELEMENTS:
            digits = tuple(register_digit(f"element{d}", length) for d, length in enumerate(dims))
            return _Coverage(self._index(like, tuple(digit.expr for digit in digits)), Axis(digits, size))
        lanes = () if by_each else (self.thread,)
        each = ceil_div(size, 1 if by_each else self.threads)
        vector = math.gcd(4, dims[-1], each) if dims else 1
        steps = 1 if at_once else ceil_div(each, TILE_ELEMENTS)
        unroll = register_digit("unroll", ceil_div(each, steps * vector))
        along = Axis((loop_digit("step", steps), unroll, *lanes, register_digit("vector", vector)), size)
        return _Coverage(self._index(like, delinearize(along.position, dims)), along)

    def _put(self, value: Access, home: s.Keep, place: Index, axis: Axis | None = None) -> s.Step:
        if isinstance(home.storage, Local):
            return s.Assign(value, home.storage, home.layout.slot(place))
        self.effort.near_bytes += self._times * math.prod(extents(place)) * home.storage.dtype.bytes
        return s.Stage(value, home.storage, home.layout.slot(place), axis.guards if axis else ())

    def _fill(self, home: s.Keep, node: Instruction) -> s.Steps:
        sweep = self._sweep(node, home.node, isinstance(home.storage, Local))
        value = Access(node, sweep.at)
        self.effort.barriers += self._times * isinstance(home.storage, Buffer)
        return s.along(sweep.axis, [self._compute([value]), self._put(value, home, sweep.at, sweep.axis)])

    def _write(self, output: int, node: Instruction, like: Instruction, start: Index = ()) -> s.Steps:
        sweep = self._sweep(node, like, self.is_alone)
        place = _shifted(sweep.at, start) if start else sweep.at
        write = s.Write(output, Access(node, sweep.at, sweep.axis.guards), linearize(place, like.shape.dims))
        self.effort.far_bytes += self._times * math.prod(extents(sweep.at)) * node.shape.dtype.bytes
        steps = s.along(sweep.axis, [self._compute(write.needs), write])
        if like in self.batch.axes or self.batch.size == 1:
            return steps
        writer = self.block.expr + self.thread.expr if self.is_alone else self.block.expr
        return (s.When((writer * -1,), steps),)

    # Folds.

    def _fold(self, node: Instruction) -> Iterator[s.Step]:
        results = self.nest.users[node] if node.shape.is_tuple else [node]
        homes = [self._home(result) for result in results]
        # The results of one fold are split alike, or else computed whole.
        like = results[0] if len({self.batch.axes.get(result) for result in results}) == 1 else None
        if like is None or (node.shape.is_tuple and self.batch.axes.get(node) != self.batch.axes.get(like)):
            raise Refusal(f"the results of '{node.name}' are needed in different places")
        sweep, along = self._share(node, like, isinstance(homes[0].storage, Local))
        fold, steps = Access(node, sweep.at), list[s.Step]()
        if along:
            total = Total(fold, starts_at_initial=not along.at_level(Level.THREAD))
            steps += [self._compute([Access(x, ()) for x in initial_values(node)]), s.Clear(total)]
            buffers = self._compute(fold_needs(fold, along)).buffers
            steps += s.along(along, [s.Accumulate(total, along, buffers)])
            steps += reduce_and_take([total], along, self.threads)
            self._count(instructions_of(node), (*sweep.at, along.position))
            self.effort.instructions += self._times * SHUFFLE_INSTRUCTIONS * (not total.starts_at_initial)
        else:
            steps.append(self._compute([fold]))
        for home in homes:
            put = self._put(Access(home.node, sweep.at), home, sweep.at, sweep.axis)
            if along and isinstance(put, s.Stage):
                put = replace(put, guards=put.guards + only_first(*along.at_level(Level.THREAD)))
            steps.append(put)
        self.effort.barriers += self._times * any(step.stores for step in steps)
        yield from s.along(sweep.axis, steps)
        yield from map(self._keep, homes)

    def _share(self, node: Instruction, like: Instruction, by_each: bool) -> tuple[_Coverage, Axis | None]:
        """The results that a thread has, and its terms of them, unless it folds them alone in a loop."""
        terms, dims = fold_size(node), self.batch.dims(like, self.members)
        size = math.prod(dims)
        room = 1 if self.is_alone else self.threads if by_each else self.threads // power_of_two_above(size)
        lanes = min(room, power_of_two_above(terms)) if terms >= SHORT_FOLD else 1
        sweep = self._sweep(like, like, by_each)
        if lanes <= 1:
            is_short = by_each and size * terms <= UNROLLED_FOLD
            return sweep, Axis((register_digit("term", terms),), terms) if is_short else None
        if by_each or kept_minor_size(node) == 1:
            result, lane = hardware_digits(Level.THREAD, result=self.threads // lanes, lane=lanes)
        else:
            lane, result = hardware_digits(Level.THREAD, lane=lanes, result=self.threads // lanes)
        if not by_each:
            results = Axis((result,), size)
            sweep = _Coverage(self._index(like, delinearize(results.position, dims)), results)
        steps = ceil_div(terms, lanes * SHORT_FOLD)
        unroll = register_digit("term", ceil_div(terms, lanes * steps))
        return sweep, Axis((loop_digit("terms", steps), unroll, lane), terms)

    # The dry run.

    def _compute(self, values: Sequence[Access]) -> s.Compute:
        """Finds the buffers that the values come from, and counts the work."""
        reads = trace(self.nest.region, values, lambda x: [] if x.node in self.homes else None, MOST_READS)
        self.reads |= reads
        buffers: dict[Buffer, None] = {}
        waits = 0
        for (node, at, _), needs in reads.items():
            home, (unrolled, repeats) = self.homes.get(node), extents(at)
            if home and isinstance(home.storage, Local):
                is_known = all(x.level is Level.REGISTER for x in home.layout.slot(at).digits)
                self._count(0 if is_known and not home.layout.slot(at).lookups else 2 * home.storage.size, at)
            elif home or node not in self.nest.region:
                size = self._times * unrolled * repeats * node.shape.dtype.bytes
                is_near = home or (node not in self.batch.axes and node.shape.bytes <= CACHED_BYTES)
                is_spread = any(digit.level is Level.THREAD for digit in digits_of(at))
                self.effort.near_bytes += size * bool(is_near and is_spread) / 2
                self.effort.far_bytes += size * (not is_near and is_spread)
                waits = max(waits, 0 if is_near else repeats)
                self._count(0.5, at)
                buffers |= {home.storage: None} if home and isinstance(home.storage, Buffer) else {}
            elif node.op.kind in FOLDS:
                self._count(instructions_of(node), tuple(i for need in needs for i in need.at) + at)
            else:
                self._count(instructions_of(node), at)
        self.effort.waits += self._times * waits
        return s.Compute(tuple(value.element for value in values), tuple(buffers))

    def _count(self, instructions: float, at: Index) -> None:
        unrolled, repeats = extents(at)
        self.effort.code_size += int(instructions * unrolled)
        self.effort.instructions += self._times * instructions * unrolled * repeats


def _shifted(at: Index, start: Index) -> Index:
    return tuple(i + offset for i, offset in zip(at, start))
