"""Refuses steps that race, lack a wait, deadlock or overfill shared memory.

It runs them, for a few warps of each role and the first and last trips of each loop, with no data. Each warp has a
vector clock, which barriers and mbarriers merge: an access is ordered before another if the second warp's clock has
reached its time. An asynchronous access has no time until it has been waited for.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from hlocc.diagnostics import InternalError
from hlocc.hardware.atoms import CP_ASYNC
from hlocc.index.expr import Digit, Expr, Within, evaluate
from hlocc.kernel.allocate import SharedMemory
from hlocc.kernel.steps import (
    Advance,
    Barrier,
    CommitCopies,
    Custom,
    If,
    InitRing,
    Let,
    Loop,
    Mma,
    PassTurn,
    Persist,
    ProxyFence,
    Role,
    Signal,
    Stage,
    State,
    Step,
    Steps,
    TakeTurn,
    Wait,
    WaitCopies,
    WaitMma,
    WaitWrites,
    When,
    While,
    WriteBoxes,
    flattened,
    steps_of,
)
from hlocc.kernel.storage import Accumulator, Buffer, Fragments, Ring
from hlocc.kernel.synchronise import registers_in_use, registers_touched
from hlocc.support.frozen import frozen
from hlocc.target import REGISTERS, WARP_SIZE, WARPGROUP_SIZE, Target

REGISTER_STEP = 8
TILES = 2  # That a persistent block is taken to have.

Clock = dict[Hashable, int]  # By warp, or by the ring into which TMA copies.
Running = Iterator[bool]  # It yields whenever its warp has to wait, saying whether it got any further.


class Unsound(InternalError):
    """A schedule that hardware would not run as it is meant."""


@dataclass(eq=False)
class _Event:
    who: Hashable
    time: int | None  # None while it is in flight.
    fenced: int | None = None  # For a store: when it became visible to the async proxy.


@frozen
class _Location:
    """One stage of one team's part of a buffer, or a ring's mbarriers."""

    owner: Buffer | Ring
    stage: int = 0
    team: int = 0


@dataclass(eq=False)
class _Phase:
    """Of a barrier or an mbarrier."""

    arrived: set["_Warp"] = field(default_factory=set)
    awaited_bytes: int = 0
    clock: Clock = field(default_factory=dict)


@dataclass(eq=False)
class _Warp:
    first_thread: int
    role: Role | None
    clock: Clock = field(default_factory=dict)
    values: dict[Digit, int] = field(default_factory=dict)
    turns: Counter[Hashable] = field(default_factory=Counter)  # How often it has passed each ring and barrier.
    copies: list[list[_Event]] = field(default_factory=lambda: [[]])  # In groups. The last is still open.
    products: list[tuple[list[_Event], list[Accumulator | Fragments]]] = field(default_factory=list)
    writes: list[_Event] = field(default_factory=list)  # By TMA, which is still reading their buffers.
    unfenced: list[_Event] = field(default_factory=list)

    def tick(self) -> int:
        self.clock[self] = self.clock.get(self, 0) + 1
        return self.clock[self]

    def has_seen(self, who: Hashable, time: int | None) -> bool:
        return time is not None and self.clock.get(who, 0) >= time


def verify(steps: Steps, threads: int, memory: SharedMemory, target: Target) -> None:
    if memory.bytes > target.shared_bytes:
        raise Unsound(f"it needs {memory.bytes} bytes of shared memory, and {target.arch} has {target.shared_bytes}")
    if not memory.addresses:
        return
    _check_arrivals(steps)
    _check_turns(steps)
    _check_registers(steps_of(Role, steps), threads)
    enough = 1 + max((ring.stages for ring in memory.stage_bytes), default=1)  # Trips, to go round every ring.
    data_decides = any(isinstance(x, While | If) or (isinstance(x, Loop) and x.stop.terms) for x in flattened(steps))
    for trips in (0, 1, enough + 1) if data_decides else (0,):
        _Run(steps, threads, memory, enough, trips).finish()


def _check_arrivals(steps: Steps) -> None:
    counts = {init.ring: {"full": init.full, "empty": init.empty} for init in steps_of(InitRing, steps)}
    for role in steps_of(Role, steps):
        for signal in steps_of(Signal, role.steps):
            arrivals = 1 if role.elects else role.threads // signal.threads
            if counts.get(signal.ring, {}).get(signal.state) != arrivals:
                raise Unsound(f"the mbarriers of '{signal.ring.name}' are not made for {arrivals} arrivals")


def _check_turns(steps: Steps) -> None:
    """A warpgroup that does not wait for its turn may signal twice in one phase."""
    turns = [type(step) for step in flattened(steps) if isinstance(step, TakeTurn | PassTurn)]
    if turns != [TakeTurn, PassTurn] * (len(turns) // 2):
        raise Unsound("a turn is not both taken and passed on")


def _check_registers(roles: list[Role], threads: int) -> None:
    """A role that asks for more than the others have given up would wait for ever."""
    start = REGISTERS // threads // REGISTER_STEP * REGISTER_STEP
    if sum(role.threads * (role.registers or start) for role in roles) > threads * start:
        raise Unsound(f"its roles ask for more than the {start} registers a thread that the block starts with")


def _turn_states(warp: _Warp) -> tuple[State, State]:
    """What it waits for to take its turn, and what it signals to pass it on."""
    return ("empty", "full") if warp.first_thread < WARPGROUP_SIZE else ("full", "empty")


def _merge(into: Clock, other: Clock) -> None:
    for who, time in other.items():
        if time > into.get(who, 0):
            into[who] = time


class _Run:
    def __init__(self, steps: Steps, threads: int, memory: SharedMemory, edge: int, trips: int) -> None:
        self.steps, self.edge, self.trips = steps, edge, trips
        self.warps: list[_Warp] = []
        first = 0
        roles: list[Role | None] = [*steps_of(Role, steps)]
        for role in roles or [None]:
            size = role.threads if role else threads
            offsets = [0] if role and role.elects else [x for x in (0, WARP_SIZE, WARPGROUP_SIZE) if x < size]
            self.warps += [_Warp(first + offset, role) for offset in offsets]
            first += size
        buffers = list(memory.addresses)
        self.aliases = {a: [b for b in buffers if memory.are_aliased(a, b)] for a in buffers}
        self.places: dict[Buffer | Ring, set[_Location]] = defaultdict(set)
        self.stores: dict[_Location, dict[Hashable, _Event]] = defaultdict(dict)
        self.loads: dict[_Location, dict[Hashable, _Event]] = defaultdict(dict)
        self.phases: dict[Hashable, _Phase] = defaultdict(_Phase)
        self.signallers = {
            (signal.ring, signal.state): {warp for warp in self.warps if warp.role is role}
            for role in steps_of(Role, steps)
            for signal in steps_of(Signal, role.steps)
        }
        for role in steps_of(Role, steps):
            for turn in steps_of(TakeTurn, role.steps):
                for warp in [warp for warp in self.warps if warp.role is role]:
                    self.signallers.setdefault((turn.ring, _turn_states(warp)[1]), set()).add(warp)
        self.tma_time = 0

    def finish(self) -> None:
        running = [self._run(warp, self.steps) for warp in self.warps]
        while running:
            outcomes = [next(warp, None) for warp in running]
            if all(outcome is False for outcome in outcomes):
                raise Unsound("its warps wait for one another for ever")
            running = [warp for warp, outcome in zip(running, outcomes) if outcome is not None]
        if any(warp.writes for warp in self.warps):
            raise Unsound("it ends while TMA may still be reading its shared memory")

    def _run(self, warp: _Warp, steps: Steps) -> Running:
        for step in steps:
            match step:
                case Loop(digit):
                    first, end = self._value(warp, step.first) or 0, self._value(warp, step.stop) or 0
                    for trip in self._sampled(digit, first, end):
                        warp.values[digit] = trip
                        yield from self._run(warp, step.steps)
                case Persist():
                    for _ in range(TILES):
                        yield from self._run(warp, step.steps)
                case When():
                    margins = [self._value(warp, margin) for margin in step.margins]
                    may_hold = all(margin is None or margin >= 0 for margin in margins)
                    yield from self._run(warp, step.steps if may_hold else ())
                    yield from self._run(warp, step.otherwise if None in margins or not may_hold else ())
                case While():
                    yield from self._run(warp, step.inner * min(self.trips, 2) + step.test)
                case If():
                    warp.turns[id(step)] += 1  # The branches take turns.
                    is_taken = (self.trips + warp.turns[id(step)]) % 2
                    yield from self._run(warp, step.steps if is_taken else step.otherwise)
                case Role():
                    yield from self._run(warp, step.steps if step is warp.role else ())
                case Barrier():
                    yield from self._meet(warp, step.threads)
                case TakeTurn(ring):
                    yield from self._wait(warp, Wait(ring, _turn_states(warp)[0]))
                case PassTurn(ring):
                    self._signal(warp, Signal(ring, _turn_states(warp)[1]))
                case Wait():
                    yield from self._wait(warp, step)
                case _:
                    self._take(warp, step)

    def _sampled(self, digit: Digit, first: int, end: int) -> list[int]:
        """The first few trips and the last. Rings go on as if there were no others."""
        early, late = range(min(self.edge, digit.size)), range(max(self.edge, digit.size - 1), digit.size)
        return [trip for trip in (*early, *late) if first <= trip < end]

    def _value(self, warp: _Warp, value: Expr) -> int | None:
        if value.lookups or not value.digits <= warp.values.keys():
            return None
        return evaluate(value, tuple((digit, warp.values[digit]) for digit in value.digits))

    def _fails(self, warp: _Warp, guard: Within) -> bool:
        value = self._value(warp, guard.value)
        return value is not None and not 0 <= value < guard.size

    def _take(self, warp: _Warp, step: Step) -> None:
        if (touched := registers_touched(step)) and any(touched in used for _, used in warp.products):
            raise Unsound(f"'{touched.name}' is used while a product on it is in flight")
        match step:
            case Let(digit, pick):
                warp.values[digit] = 0 if pick == "max" else min(self.trips, digit.size - 1)
            case Advance(ring):
                warp.turns[ring] += 1
            case InitRing(ring) if warp is self.warps[0]:
                self._store(warp, _Location(ring), _Event(warp, warp.tick()))
            case Signal() if not any(self._fails(warp, guard) for guard in step.guards):
                self._signal(warp, step)
            case CommitCopies():
                warp.copies.append([])
            case WaitCopies(pending):
                while len(warp.copies) - 1 > pending:
                    self._complete(warp, warp.copies.pop(0))
            case WaitMma(pending):
                while len(warp.products) > pending:
                    self._complete(warp, warp.products.pop(0)[0])
            case WriteBoxes(buffer=buffer):
                if warp.first_thread % WARPGROUP_SIZE == 0:
                    warp.writes.append(_Event(warp, None))
                    self._load(warp, self._place(warp, buffer), warp.writes[-1], through_proxy=True)
            case WaitWrites(pending):
                while len(warp.writes) > pending:
                    self._complete(warp, [warp.writes.pop(0)])
            case ProxyFence():
                for store in warp.unfenced:
                    store.fenced = None if store.time is None else warp.tick()
                warp.unfenced = [store for store in warp.unfenced if store.fenced is None]
            case Stage():
                self._stage(warp, step)
            case Mma():
                self._multiply(warp, step)
            case _ if not isinstance(step, Custom):
                for buffer in step.loads:
                    self._load(warp, self._place(warp, buffer), _Event(warp, warp.tick()))
                for buffer in step.stores:
                    self._store(warp, self._place(warp, buffer), _Event(warp, warp.tick()))

    @staticmethod
    def _complete(warp: _Warp, accesses: list[_Event]) -> None:
        for access in accesses:
            access.time = warp.tick()

    def _place(self, warp: _Warp, buffer: Buffer, lag: int = 0) -> _Location:
        stage = (warp.turns[buffer.ring] - 1 - lag) % buffer.ring.stages if buffer.ring else 0
        return _Location(buffer, stage, warp.first_thread // buffer.team if buffer.team else 0)

    def _stage(self, warp: _Warp, stage: Stage) -> None:
        place, ring = self._place(warp, stage.buffer, stage.lag), stage.buffer.ring
        if not stage.copy.uses_mbarrier:
            store = _Event(warp, None if stage.copy is CP_ASYNC else warp.tick())
            self._store(warp, place, store)
            warp.copies[-1] += [store] * (stage.copy is CP_ASYNC)
            return
        assert ring
        self._load(warp, _Location(ring), _Event(warp, warp.tick()), through_proxy=True)
        self.tma_time += 1
        self._store(warp, place, _Event(ring, self.tma_time, fenced=self.tma_time))
        full = self.phases[ring, "full", warp.turns[ring]]
        full.awaited_bytes -= stage.buffer.bytes
        full.clock[ring] = self.tma_time

    def _multiply(self, warp: _Warp, mma: Mma) -> None:
        is_asynchronous = mma.accumulator.atom.is_asynchronous
        loads = [_Event(warp, None if is_asynchronous else warp.tick()) for _ in mma.tiles]
        for tile, load in zip(mma.tiles, loads):
            self._load(warp, self._place(warp, tile.buffer, tile.lag), load, through_proxy=is_asynchronous)
        if is_asynchronous:
            warp.products.append((loads, registers_in_use(mma)))

    def _load(self, warp: _Warp, place: _Location, load: _Event, *, through_proxy: bool = False) -> None:
        name = place.owner.name
        if not self.stores[place]:
            raise Unsound(f"'{name}' is read before it is written")
        for store in self.stores[place].values():
            if not warp.has_seen(store.who, store.time):
                raise Unsound(f"'{name}' is read {'while a copy is in flight' if store.time is None else 'in a race'}")
            if through_proxy and not warp.has_seen(store.who, store.fenced):
                raise Unsound(f"'{name}' is read through the async proxy with no fence since it was written")
        if isinstance(place.owner, Buffer):
            self.loads[place][warp] = load

    def _store(self, warp: _Warp, place: _Location, store: _Event) -> None:
        """Each warp writes a part of its own, and so races with others' stores only where another buffer lay."""
        earlier = list(self.loads[place].values())
        if own := self.stores[place].get(store.who):
            earlier += [own] * (own.time is None)
        for other in self.aliases[place.owner] if isinstance(place.owner, Buffer) else ():
            for aliased in self.places[other]:
                earlier += [*self.loads[aliased].values(), *self.stores[aliased].values()]
        if not all(warp.has_seen(access.who, access.time) for access in earlier):
            raise Unsound(f"'{place.owner.name}' is written while what lay there may still be in use")
        self.places[place.owner].add(place)
        self.stores[place][store.who] = store
        warp.unfenced += [store] * (store.fenced is None)

    def _meet(self, warp: _Warp, threads: int) -> Running:
        group = threads, warp.first_thread // threads
        members = {other for other in self.warps if other.first_thread // threads == group[1]}
        warp.turns[group] += 1
        phase = self.phases[group, warp.turns[group]]
        phase.arrived.add(warp)
        _merge(phase.clock, warp.clock)
        yield True
        while phase.arrived != members:
            yield False
        _merge(warp.clock, phase.clock)

    def _signal(self, warp: _Warp, signal: Signal) -> None:
        self._load(warp, _Location(signal.ring), _Event(warp, warp.tick()))
        phase = self.phases[signal.ring, signal.state, warp.turns[signal.ring] - signal.lag]
        if warp in phase.arrived:
            raise Unsound(f"a stage of '{signal.ring.name}' is signalled {signal.state} twice")
        phase.arrived.add(warp)
        phase.awaited_bytes += signal.bytes
        _merge(phase.clock, warp.clock)

    def _wait(self, warp: _Warp, wait: Wait) -> Running:
        ring = wait.ring
        self._load(warp, _Location(ring), _Event(warp, warp.tick()))
        turn = warp.turns[ring] - (ring.stages if wait.state == "empty" else 0)
        if turn <= 0:
            return
        phase = self.phases[ring, wait.state, turn]
        yield True
        while not self._is_complete(phase, ring, wait.state):
            yield False
        _merge(warp.clock, phase.clock)

    def _is_complete(self, phase: _Phase, ring: Ring, state: State) -> bool:
        return phase.arrived == self.signallers.get((ring, state)) and phase.awaited_bytes == 0
