"""The waits and barriers that follow from who touches what. Rings have theirs already.

Both passes go through the steps in order, with a note of what is outstanding. A loop is gone through twice, since its
second trip starts with what the first has left.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from hlocc.kernel.allocate import SharedMemory
from hlocc.kernel.steps import (
    Barrier,
    Clear,
    Custom,
    If,
    Loop,
    Mma,
    Pack,
    Persist,
    Rescale,
    Role,
    Step,
    Steps,
    Take,
    WaitMma,
    When,
    While,
    flattened,
    steps_of,
)
from hlocc.kernel.storage import Accumulator, Buffer, Fragments
from hlocc.support.frozen import frozen

InFlight = dict[Accumulator | Fragments | Buffer, int]  # How many products were started after the last that uses each.


def registers_in_use(mma: Mma) -> list[Accumulator | Fragments]:
    """Those that nothing may touch until the product has been waited for."""
    if not mma.accumulator.atom.is_asynchronous:
        return []
    return [mma.accumulator, mma.left] if isinstance(mma.left, Fragments) else [mma.accumulator]


def registers_touched(step: Step) -> Accumulator | Fragments | None:
    if isinstance(step, Clear | Take | Rescale) and isinstance(step.registers, Accumulator):
        return step.registers
    return step.fragments if isinstance(step, Pack) else None


def wait_for_products(steps: Steps, memory: SharedMemory) -> Steps:
    """Waits as late, and for as few, as it can."""
    return _waited(steps, {}, memory)[0]


def _waited(steps: Steps, flying: InFlight, memory: SharedMemory) -> tuple[Steps, InFlight]:
    result: list[Step] = []
    for step in steps:
        if in_the_way := [later for used, later in flying.items() if _disturbs(step, used, memory)]:
            result.append(WaitMma(min(in_the_way)))
            flying = _after_wait(flying, min(in_the_way))
        match step:
            case WaitMma(0) if not flying:
                continue
            case WaitMma(pending):
                flying = _after_wait(flying, pending)
            case Mma() if registers := registers_in_use(step):
                flying = {used: later + 1 for used, later in flying.items()}
                flying |= dict.fromkeys((*registers, *step.loads), 0)
            case Loop() | Persist():
                flying = _either(flying, _waited(step.steps, flying, memory)[1])
                step = replace(step, steps=_waited(step.steps, flying, memory)[0])
            case Role():
                step = replace(step, steps=wait_for_products(step.steps, memory))
            case When():
                chosen, after = _waited(step.steps, flying, memory)
                otherwise, other = _waited(step.otherwise, flying, memory)
                step, flying = replace(step, steps=chosen, otherwise=otherwise), _either(after, other)
        result.append(step)
    return tuple(result), flying


def _disturbs(step: Step, used: Accumulator | Fragments | Buffer, memory: SharedMemory) -> bool:
    """Whether the step must wait for a product that uses those registers, or reads that buffer."""
    if isinstance(used, Buffer):
        return any(memory.are_aliased(used, stored) for inner in flattened([step]) for stored in inner.stores)
    return used == registers_touched(step)


def _after_wait(flying: InFlight, pending: int) -> InFlight:
    return {used: later for used, later in flying.items() if later < pending}


def _either(a: InFlight, b: InFlight) -> InFlight:
    return a | b | {used: min(a[used], b[used]) for used in a.keys() & b.keys()}


@frozen
class _Use:
    buffer: Buffer
    is_store: bool
    is_ordered_in_team: bool = False


def place_barriers(steps: Steps, threads: int, memory: SharedMemory) -> Steps:
    """A barrier goes wherever threads would otherwise store over, or load, what others have just used."""
    return _BarrierPlacer(threads, memory).placed(steps, frozenset())[0] if memory.addresses else steps


class _BarrierPlacer:
    def __init__(self, threads: int, memory: SharedMemory) -> None:
        self.threads, self.memory = threads, memory

    def placed(self, steps: Steps, open_uses: frozenset[_Use]) -> tuple[Steps, frozenset[_Use]]:
        """`open_uses` are those since the last barrier."""
        result: list[Step] = []
        for step in steps:
            uses = [] if isinstance(step, Custom) else list(_uses(step))
            if needed := max((self._threads_to_order(old, new) for old in open_uses for new in uses), default=0):
                result.append(Barrier(needed))
                open_uses = self._after_barrier(open_uses, needed)
            match step:
                case Barrier():
                    open_uses = self._after_barrier(open_uses, step.threads)
                case WaitMma():  # Products have gone on reading, past any barrier, until now.
                    uses = [use for mma in steps_of(Mma, result) for use in _uses(mma)]
                case Loop() | Persist():
                    body, after = self.placed(step.steps, frozenset())
                    body, after = self.placed(body, after)
                    if needed := self._needed_before(body, open_uses):
                        result.append(Barrier(needed))
                        open_uses = self._after_barrier(open_uses, needed)
                    step, open_uses = replace(step, steps=body), open_uses | after
                case Role():
                    step = replace(step, steps=place_barriers(step.steps, step.threads, self.memory))
                case While():
                    test, body, leaving, after = step.test, step.steps, open_uses, frozenset[_Use]()
                    for _ in range(2):
                        test, leaving = self.placed(test, open_uses | after)
                        body, after = self.placed(body, leaving)
                    step, open_uses = replace(step, test=test, steps=body), leaving
                case When() | If():
                    chosen, after = self.placed(step.steps, open_uses)
                    otherwise, other = self.placed(step.otherwise, open_uses)
                    step, open_uses = replace(step, steps=chosen, otherwise=otherwise), after | other
            open_uses = open_uses.union(uses)
            result.append(step)
        return tuple(result), open_uses

    def _needed_before(self, body: Steps, open_uses: frozenset[_Use]) -> int:
        """What only a loop's first trip needs is done once, before it."""
        added = Counter(steps_of(Barrier, self.placed(body, open_uses)[0])) - Counter(steps_of(Barrier, body))
        return max((barrier.threads for barrier in added), default=0)

    def _threads_to_order(self, old: _Use, new: _Use) -> int:
        """How many must meet between the two, or 0."""
        if new.buffer is not old.buffer:
            is_hazard = (old.is_store or new.is_store) and self.memory.are_aliased(old.buffer, new.buffer)
            return self.threads if is_hazard else 0
        if old.buffer.ring or old.is_store == new.is_store or old.is_ordered_in_team:
            return 0
        return old.buffer.team or self.threads

    def _after_barrier(self, uses: frozenset[_Use], threads: int) -> frozenset[_Use]:
        if threads >= self.threads:
            return frozenset()
        return frozenset(replace(use, is_ordered_in_team=True) if use.buffer.team == threads else use for use in uses)


def _uses(step: Step) -> Iterator[_Use]:
    yield from (_Use(buffer, is_store=False) for buffer in step.loads)
    yield from (_Use(buffer, is_store=True) for buffer in step.stores)
