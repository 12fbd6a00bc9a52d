"""Warp specialisation: rings with mbarriers cut the steps into roles that run side by side.

persist:                    role consumer:                      role producer:
  for k in 0..n:              persist:                            persist:
    stage a[k] by tma   ->      for k in 0..n:                      for k in 0..n:
    mma a                         wait full; mma a; signal empty      wait empty; signal full; stage a[k]
  epilogue                      epilogue

If the results are staged into such a ring too, all that follows goes to a third role.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from hlocc.hardware.atoms import WIDEST_TILE
from hlocc.kernel.steps import (
    Advance,
    Barrier,
    InitRing,
    Let,
    Loop,
    Mma,
    Persist,
    ProxyFence,
    Role,
    Signal,
    Stage,
    Step,
    Steps,
    Wait,
    WaitMma,
    flattened,
    steps_of,
    with_bodies,
)
from hlocc.kernel.storage import Ring
from hlocc.target import WARP_SIZE, WARPGROUP_SIZE

# With two consumer warpgroups, a block starts with equal shares of 512 registers a lane: 3 * 168 or 4 * 128.
PRODUCER_REGISTERS = 40
CONSUMER_REGISTERS = 232
CONSUMER_REGISTERS_BESIDE_EPILOGUE = 168
EPILOGUE_REGISTERS = 136
SPARE_REGISTERS = 16  # What the producer gives up to consumers with more accumulators than one wide tile has.
LIGHT_COLUMNS = 128  # With no more accumulators than this, 128 registers are enough.


def specialise(steps: Steps, threads: int) -> Steps:
    """`threads` are those that multiply. Each further role is a warpgroup."""
    producer = tuple(_produce(steps))
    if not producer:
        return steps
    consumer, epilogue = tuple(_consume(steps, is_repeated=False)), tuple(_finish(steps))
    roles = [Role("consumer", threads, consumer), Role("producer", WARPGROUP_SIZE, producer, elects=True)]
    shares = [CONSUMER_REGISTERS, PRODUCER_REGISTERS]
    if epilogue:
        roles.append(Role("epilogue", WARPGROUP_SIZE, epilogue))
        shares = [CONSUMER_REGISTERS_BESIDE_EPILOGUE, PRODUCER_REGISTERS, EPILOGUE_REGISTERS]
    columns = sum(accumulator.layout.columns for accumulator in {mma.accumulator for mma in steps_of(Mma, steps)})
    if columns > WIDEST_TILE and not epilogue:
        shares = [CONSUMER_REGISTERS + SPARE_REGISTERS // 2, PRODUCER_REGISTERS - SPARE_REGISTERS]
    if threads > WARPGROUP_SIZE and not (epilogue and columns <= LIGHT_COLUMNS):  # Else all start with enough.
        roles = [replace(role, registers=share) for role, share in zip(roles, shares)]
    return *_initialisations(roles), ProxyFence(), Barrier(sum(role.threads for role in roles)), *roles


def _initialisations(roles: list[Role]) -> Iterator[InitRing]:
    arrivals: dict[Ring, dict[str, int]] = {}
    for role in roles:
        for signal in steps_of(Signal, role.steps):
            count = 1 if role.elects else role.threads // signal.threads
            arrivals.setdefault(signal.ring, {"empty": 1})[signal.state] = count
    return (InitRing(ring, counts["full"], counts["empty"]) for ring, counts in arrivals.items())


def _by_tma(step: Step) -> Ring | None:
    """The ring that the step fills by TMA."""
    return step.buffer.ring if isinstance(step, Stage) and step.copy.uses_mbarrier else None


def _handed_over(step: Step) -> Ring | None:
    """The ring through which the step hands results to another role."""
    if isinstance(step, Stage) and not step.copy.uses_mbarrier and step.buffer.ring:
        return step.buffer.ring if step.buffer.ring.has_mbarriers else None
    return None


def _produce(steps: Steps) -> Iterator[Step]:
    if not any(map(_by_tma, steps_of(Stage, steps))):
        return
    for ring, group in groupby(steps, _by_tma):
        if ring:
            stages = steps_of(Stage, group)
            size = sum(stage.buffer.bytes for stage in stages)
            yield from (Advance(ring), Wait(ring, "empty"), Signal(ring, "full", bytes=size), *stages)
            continue
        for step in group:
            if isinstance(step, Let):
                yield step
            elif isinstance(step, Loop | Persist) and (body := tuple(_produce(step.steps))):
                yield replace(step, steps=body)


def _consume(steps: Steps, is_repeated: bool) -> Iterator[Step]:
    filled = next(filter(None, map(_by_tma, steps)), None)
    readers = [step for step in steps if any(x.ring is filled for inner in flattened([step]) for x in inner.loads)]
    for ring, group in groupby(steps, lambda step: _by_tma(step) or _handed_over(step)):
        if ring and ring is filled:
            yield from (Advance(ring), Wait(ring, "full"))
        elif ring:
            yield from (Advance(ring), Wait(ring, "empty"), *group, Signal(ring, "full"))
            return
        else:
            for step in group:
                yield with_bodies(step, lambda body: _consume(body, is_repeated=True))
                if filled and is_repeated and step is readers[-1]:
                    yield from (WaitMma(0), Signal(filled, "empty", WARP_SIZE))  # `overlap` looks for these.


def _finish(steps: Steps) -> Iterator[Step]:
    for position in reversed(range(len(steps))):
        if ring := _handed_over(step := steps[position]):
            yield from (Advance(ring), Wait(ring, "full"), *steps[position + 1 :], Signal(ring, "empty"))
            return
        if isinstance(step, Loop | Persist) and (body := tuple(_finish(step.steps))):
            yield replace(step, steps=body)
            return
